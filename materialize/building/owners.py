"""Which inputs of a `for_each` source a file belongs to, so that a change remakes only those.

That a file was opened while an input was drawn does not settle it: a model's weights are read for
the first input, and kept for all. So the input must also name the file, in one of three ways. The
first that any input uses decides:

    by its folder and name      "case_7/ct.nii" in a row
    by its name                 "7.wav" in a row, or the id 7
    by a key of its own         "masks/7_left.png" or "case_007/ct.nii", for a row that alone has 7,
                                if the other rows' keys give existing paths too
"""

import collections
import functools
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from materialize.sources.adapters import parts_of_input, paths_in
from materialize.sources.for_each import ForEach
from materialize.storage.records import Record

_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SUFFIXES = re.compile(r"(\.[A-Za-z]\w{0,11}){1,2}$")
_MOST_TOKENS, _MOST_FOLDERS, _LONGEST_KEY = 16, 2, 200
_OTHERS_TRIED = 8


def names_in(source: ForEach, position: int) -> set[str]:
    """The names by which an input may refer to a file: its id, and the ends of its paths."""
    paths = paths_in(source, position)
    return {*map(os.path.basename, paths), *map(_tail, paths), f"{source.ids[position]}.*"}


def names_for(file: str) -> list[set[str]]:
    """The names of the first way, and those of the second."""
    name = os.path.basename(file)
    by_name = {name, f"{name.partition('.')[0]}.*", f"{name.rpartition('.')[0]}.*"}
    return [{_tail(file)} - by_name, by_name]


def _tail(path: str) -> str:
    return "/".join(path.removeprefix("./").rsplit("/", 2)[-2:])


class _Match(NamedTuple):
    """An input's key in a path, with what stands around it up to the next slash."""

    position: int
    column: int
    before: str
    digits: int
    after: str


class Owners:
    """Get one from `owners_in`."""

    def __init__(self, source: ForEach) -> None:
        self._source = weakref.proxy(source)
        self._by_name: dict[str, list[int]] = collections.defaultdict(list)
        for position in range(len(source.inputs)):
            for name in names_in(source, position):
                self._by_name[name].append(position)
        self._families: dict[tuple[Any, ...], bool] = {}

    def of(self, file: str, keys: Iterable[str]) -> set[int]:
        """The positions of the inputs that a recorded file belongs to, given its recorded keys."""
        return self._naming(file).union(*(self._by_key.get(key, ()) for key in keys))

    def keys_if_own(
        self, path: str, file: str, position: int | None, is_certain: bool
    ) -> tuple[str, ...] | None:
        """The keys to record with a file that was opened while an input was drawn.

        None if it may concern every input. Unless it `is_certain` that this process opened it, it
        may be another worker's.
        """
        named = self._naming(file)
        if position in named:
            return ()
        matches = [match for match in self._matches(path) if self._has_family(match)]
        if any(match.position == position for match in matches):
            is_own = not named
        else:
            is_own = not is_certain and bool(named or matches)
        keys = {self._keys_of(match.position)[match.column] for match in matches}
        return tuple(sorted(keys)) if is_own else None

    def _naming(self, file: str) -> set[int]:
        for names in names_for(file):
            if found := {at for name in names for at in self._by_name.get(name, ())}:
                return found
        return set()

    @functools.cached_property
    def _by_key(self) -> dict[str, dict[int, int]]:
        """The column that holds each key, by the position of its input."""
        by_key: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for position in range(len(self._source.inputs)):
            for column, key in enumerate(self._keys_of(position)):
                if key:
                    by_key[key].setdefault(position, column)
        return by_key

    def _keys_of(self, position: int) -> list[str]:
        """For each cell, its name without suffixes, and the name of its folder."""
        keys: list[str] = []
        for cell in (self._source.ids[position], *parts_of_input(self._source.inputs[position])):
            is_key = isinstance(cell, str | os.PathLike) or hasattr(type(cell), "__index__")
            text = str(cell).rstrip("/") if is_key and not getattr(cell, "ndim", 0) else ""
            folder, _, name = text[-_LONGEST_KEY:].rpartition("/")
            keys += _SUFFIXES.sub("", name), os.path.basename(folder)
        return keys

    def _matches(self, path: str) -> list[_Match]:
        """Those keys in a path that one input alone has."""
        matches = []
        for start, stop, end in _pieces(path):
            piece = path[start:stop]
            digits = len(piece) if piece.isdecimal() and piece.startswith("0") else 0
            for key in {piece, str(int(piece)) if digits else piece}:
                if len(rows := self._by_key.get(key, {})) == 1:
                    ((position, column),) = rows.items()
                    matches.append(
                        _Match(position, column, path[:start], len(piece), path[stop:end])
                    )
        return matches

    def _has_family(self, match: _Match) -> bool:
        """`model_1.pt` is not input 1's own if there is no `model_2.pt` for input 2."""
        pattern = match[1:]
        if pattern not in self._families:
            last = len(self._source.inputs) - 1
            tried = {last * step // _OTHERS_TRIED for step in range(_OTHERS_TRIED + 1)}
            found = sum(self._exists_for(position, match) for position in tried)
            self._families[pattern] = found > 1 and found * 4 >= len(tried) * 3
        return self._families[pattern]

    def _exists_for(self, position: int, match: _Match) -> bool:
        keys = self._keys_of(position)[match.column : match.column + 1]
        spellings = (one for key in keys if key for one in (key, key.zfill(match.digits)))
        return any(os.path.exists(match.before + one + match.after) for one in spellings)


def _pieces(path: str) -> Iterator[tuple[int, int, int]]:
    """The start and stop of each run of words in a path's last names, and the end of its name."""
    end = len(path)
    for name in path.split("/")[: -_MOST_FOLDERS - 2 : -1]:
        tokens = [token.span() for token in _TOKEN.finditer(path, end - len(name), end)]
        for at, (start, _) in enumerate(tokens):
            yield from ((start, stop, end) for _, stop in tokens[at : at + _MOST_TOKENS])
        end -= len(name) + 1


_owners: dict[int, Owners] = {}


def owners_in(source: ForEach) -> Owners:
    if id(source) not in _owners:
        _owners[id(source)] = Owners(source)
        weakref.finalize(source, _owners.pop, id(source), None)
    return _owners[id(source)]


def narrowed(record: Record, source: Any, items: Iterable[int]) -> Record:
    """The record, with only those of its `input_reads` that belong to these inputs."""
    if not record.input_reads or not isinstance(source, ForEach):
        return record
    owners, positions = owners_in(source), {item % len(source.inputs) for item in items}
    reads = {
        file: entry
        for file, entry in record.input_reads.items()
        if not positions.isdisjoint(owners.of(file, record.input_keys.get(file, ())))
    }
    keys = {file: keys for file, keys in record.input_keys.items() if file in reads}
    return msgspec.structs.replace(record, input_reads=reads, input_keys=keys)
