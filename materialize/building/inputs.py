"""Names and hashes the inputs of a `for_each` source, each on its own and outside the key."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from materialize.errors import warn
from materialize.keys.code import short_hash
from materialize.keys.files import file_digests, files_in, folder_digests, tick_of
from materialize.keys.source_key import SourceKey
from materialize.sources.adapters import parts_of_input
from materialize.sources.for_each import ForEach, refuse_repeated
from materialize.storage.records import ABSENT, InputId, Inputs, Record, unsteady
from materialize.text import valid_unicode

_HASH_LENGTH = 16
_LABEL_LENGTH = 60
_ROWS_TYPED, _COLUMNS_TYPED = 100, 200


def columns_among(source: Any, names: Iterable[str]) -> set[str]:
    """Which of the names in `ignore=` are columns of a `for_each` source's table."""
    if not isinstance(source, ForEach):
        return set()
    return {
        name for name in names if any(type(row) is dict and name in row for row in source.inputs)
    }


def identify(
    source: ForEach, keyed: SourceKey, share: range, ignored: set[str]
) -> tuple[ForEach, Inputs]:
    """Returns the source with every input named and seeded, and what the cache records of them.

    Only the files of the inputs in `share` are read.
    """
    counted = [_counted_part(value, ignored) for value in source.inputs]
    values = keyed.value_digests(counted)
    # An id may be a path, which must seed alike in another checkout.
    id_digests = keyed.value_digests(source.ids)
    ids: list[InputId] = []
    seeds = []
    for value, digest, name, id_digest in zip(counted, values, source.ids, id_digests, strict=True):
        ids.append(_label(value, digest) if name is None else name)
        seeds.append(digest if name is None else id_digest)
    refuse_repeated(seeds, ids)
    recorded = Inputs(
        tuple(ids),
        _identities(seeds, values),
        tuple(source.file_hashes) or _file_hashes(source.files, share),
        _column_types(counted),
    )
    _warn_of_missing_files(source.inputs, ids, share, ignored)
    return replace(source, ids=ids, seeds=seeds, file_hashes=recorded.files), recorded


def _identities(seeds: Sequence[str], values: Sequence[str]) -> tuple[str, ...]:
    pairs = zip(seeds, values, strict=True)
    return tuple(short_hash(seed + value)[:_HASH_LENGTH] for seed, value in pairs)


def restated(
    held: Inputs,
    wanted: Inputs,
    source: ForEach,
    digests: Callable[[Iterable[Any]], list[str]],
    ignored: set[str],
) -> Inputs:
    """A cache's inputs as they would be had it been built with today's `ignore=` and `files=`.

    Neither changes a sample. An input without an id is seeded by its row, and so stays as it is.
    """
    values, files = held.values, held.files
    if counted_then := {name for name in ignored if ascii(name) in held.columns}:
        rows = [_counted_part(value, ignored - counted_then) for value in source.inputs]
        as_then = _identities(source.seeds, digests(rows))
        now = dict(zip(as_then, wanted.values, strict=True))
        values = tuple(now.get(value, value) for value in values)
    if values == held.values and (any(files) or not any(wanted.files)):
        return held
    if not any(files):
        listed = dict(zip(wanted.values, wanted.files, strict=True))
        files = tuple(listed.get(value, "") for value in values)
    columns = {name: kind for name, kind in held.columns.items() if name not in map(ascii, ignored)}
    return Inputs(held.ids, values, files, columns)


def _warn_of_missing_files(
    rows: Sequence[Any], ids: Sequence[InputId], share: range, ignored: set[str]
) -> None:
    """An ignored path may be wrong, and its input is then a hit as if its file were elsewhere."""
    for column in sorted(ignored):
        cells = {at: rows[at].get(column) for at in share if type(rows[at]) is dict}
        paths = {at: cell for at, cell in cells.items() if isinstance(cell, str | os.PathLike)}
        missing = [at for at, path in paths.items() if not os.path.exists(path)]
        if 0 < 2 * len(missing) <= len(paths):
            more = f", and so do {len(missing) - 1:,} more" if len(missing) > 1 else ""
            warn(
                f"Input {ids[missing[0]]!r} names a file that does not exist, "
                f"{os.fspath(paths[missing[0]])}{more}. Column {column!r} is in ignore=, so its "
                "stored samples are served all the same. Check that path."
            )


def _counted_part(value: Any, ignored: set[str]) -> Any:
    """A row counts without its ignored columns, and whatever the order of the rest."""
    if type(value) is not dict:
        return value
    return {name: value[name] for name in sorted(value, key=str) if name not in ignored}


def _column_types(rows: Sequence[Any]) -> dict[str, str]:
    """Goes by the first rows, which is enough to explain a change."""
    types: dict[str, set[str]] = {}
    for row in rows[:_ROWS_TYPED]:
        for name, value in row.items() if type(row) is dict else ():
            types.setdefault(ascii(name), set()).add(type(value).__name__)
    listed = itertools.islice(types.items(), _COLUMNS_TYPED)
    return {name: " or ".join(sorted(names)) for name, names in listed}


def _label(value: Any, digest: str) -> str:
    """A name for an input that has only its value: how that begins, and its hash."""
    fields = parts_of_input(value)
    words = [str(field) for field in fields if isinstance(field, str | int | float | os.PathLike)]
    text = (" ".join(words) or type(value).__name__)[:_LABEL_LENGTH]
    return valid_unicode(f"{text} #{digest[:12]}")


def _file_hashes(files: Sequence[tuple[str, ...]], share: range) -> tuple[str, ...]:
    paths = list({path: None for at in share for path in files[at]})
    hashes = {}
    for path, digest in zip(paths, file_digests(paths), strict=True):
        if digest is None and os.path.isdir(path):
            digest = short_hash(ascii(sorted(folder_digests(Path(path)).items())))
        hashes[path] = digest[:_HASH_LENGTH] if digest else ABSENT
    return tuple(",".join([hashes.get(path, ABSENT) for path in own]) for own in files)


class ListedFiles:
    """An input's `files=`, as they are while it is drawn. That may be days after the request."""

    def __init__(self, source: ForEach, position: int, requested_ns: int) -> None:
        self._position, self._hashes = position, source.file_hashes[position]
        paths = source.files[position]
        folders = [path for path in paths if os.path.isdir(path)]
        within = [file for folder in folders for file in files_in(folder)]
        statuses = {path: _status(path) for path in (*paths, *within)}
        if not all(_is_older(status, requested_ns) for status in statuses.values()):
            (self._hashes,) = _file_hashes([paths], range(1))
        self._files = {path: one for path, one in statuses.items() if path not in folders}

    def record(self) -> Record:
        if not self._hashes:
            return Record()
        is_steady = not any(_was_edited(path, then) for path, then in self._files.items())
        return Record(files={self._position: self._hashes if is_steady else unsteady(self._hashes)})


def _status(path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path)
    return None


def _is_older(status: os.stat_result | None, time_ns: int) -> bool:
    return status is not None and status.st_ctime_ns + tick_of(status) < time_ns


def _was_edited(path: str, then: os.stat_result | None) -> bool:
    """A function may fetch its own file, or delete it."""
    now = _status(path)
    if now is None or then is None:
        return False
    return (now.st_ino, now.st_size, now.st_mtime_ns) != (
        then.st_ino,
        then.st_size,
        then.st_mtime_ns,
    )
