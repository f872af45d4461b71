"""A running copy of a source, and the record of what it makes each item from.

Every copy is watched, whether it draws for the cache or for a check. A source may keep what it has
read, as under `functools.cache`, so a read counts for what this process draws afterwards too.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from materialize.building.inputs import ListedFiles
from materialize.building.owners import names_for, names_in, owners_in
from materialize.building.process import busy_with
from materialize.errors import warn
from materialize.keys.libraries.caches import names_a_cache
from materialize.keys.reads import Watcher, early_reads, listening
from materialize.keys.scope import ReadScope, unseen_reads
from materialize.schema.samples import Encoded
from materialize.sources.adapters import paths_in
from materialize.sources.for_each import ForEach
from materialize.sources.open_source import OpenSource, prepare_process
from materialize.sources.recipe import Recipe
from materialize.storage.records import ABSENT, Record, add_reads

# Every chunk repeats this many of its process's first reads, such as a model's weights, so that
# it does not rely on the chunk in which they were made.
_REPEATED_READS = 64
# Without inputs, the files of samples cannot be told from a model's, which come among the first.
_EARLY_READS = 8
_Result = TypeVar("_Result")
_Copy = TypeVar("_Copy", bound="Copy")


@dataclass
class _ProcessReads:
    """What all copies of one build's source have read in this process."""

    # Read by a check, or as a copy started. The next item that is stored takes these along.
    unclaimed: Record = field(default_factory=Record)
    first: dict[str, str] = field(default_factory=dict)
    # The latest input's own file that goes by each name, with its hash.
    by_name: dict[str, tuple[str, str]] = field(default_factory=dict)


@functools.lru_cache(maxsize=4)
def _process_reads(scope: ReadScope) -> _ProcessReads:
    """Each build has a scope of its own."""
    return _ProcessReads()


class Reads:
    """Sorts the files that one copy reads into the records of its items."""

    def __init__(self, scope: ReadScope, source: object) -> None:
        self._source = source
        self._scope, self._process = scope, _process_reads(scope)
        self._closing = contextlib.ExitStack()
        self._listener = self._closing.enter_context(listening(scope))
        self._watcher = Watcher(scope, self._listener)
        self._input: tuple[ForEach, int] | None = None
        # Both by item, until it is committed. A timer commits too, from a thread of its own.
        self._records: dict[int, Record] = {}
        self._listed: dict[int, ListedFiles | None] = {}
        self._lock = threading.Lock()
        self._has_warned = False

    def close(self) -> None:
        self._closing.close()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return self._watcher.watching()

    def begin_input(self, source: ForEach, item: int, *, is_unseen: bool = False) -> None:
        """Watches afresh: a file may be one input's own, and be read for others too.

        An input whose draw `is_unseen` counts as having read every file that it names.
        """
        position, scope = item % len(source.inputs), self._scope
        paths = paths_in(source, position)
        if is_unseen or scope.has_filled_memo or self._listener.is_deaf:
            scope = replace(scope, presumed=(*scope.presumed, *paths))
        # What was heard after the last input's end is still that input's.
        self.take()
        self._watcher, self._input = Watcher(scope, self._listener), (source, position)
        if paths:
            self._watcher.follow(paths)
        record, by_name = Record(), self._process.by_name
        if by_name:
            record.input_reads.update(by_name[n] for n in by_name.keys() & names_in(*self._input))
        has_files = source.files[position] or source.file_hashes[position]
        listed = ListedFiles(source, position, scope.started_ns) if has_files else None
        with self._lock:
            self._records[item], self._listed[item] = record, listed

    def note_absent_files(self) -> None:
        """For an input that failed: it is tried again once a file that it names arrives."""
        for path in paths_in(*self._input)[:_EARLY_READS] if self._input else ():
            if os.path.splitext(path)[1] and not os.path.lexists(path):
                self._process.unclaimed.add(self._sorted({self._scope.name_of(path): ABSENT}))

    def take(self) -> None:
        """Hashes the files that were opened since the last call."""
        if news := self._watcher.take():
            record, early = self._sorted(news), early_reads(self._scope)
            self._process.unclaimed.add(record)
            room = (_REPEATED_READS if self._input else _EARLY_READS) - len(early)
            for name in itertools.islice(record.reads, max(room, 0)):
                early[os.path.abspath(self._scope.path_of(name))] = None
        if self._listener.has_gap and self._scope.reader and not self._has_warned:
            self._has_warned = True
            warn(unseen_reads(self._scope.reader))

    def claim(self, item: int) -> None:
        """Puts all that was read since the last call in the record of an item."""
        process = self._process
        news = process.unclaimed
        if not news.reads and not news.input_reads:
            return
        process.unclaimed = Record()
        for file, entry in news.input_reads.items():
            process.by_name.update(dict.fromkeys(set().union(*names_for(file)), (file, entry)))
        room = _REPEATED_READS - len(process.first)
        with self._lock:
            self._records.setdefault(item, Record()).add(news)
            known = {name: news.reads[name] for name in news.reads.keys() & process.first.keys()}
            unknown = (read for read in news.reads.items() if read[0] not in known)
            add_reads(process.first, known | dict(itertools.islice(unknown, room)))

    def record_of(self, items: range) -> Record:
        """For a chunk with these items. It forgets all but the last, which may not have ended."""
        with self._lock:
            record = Record(reads=dict(self._process.first))
            for item in [item for item in self._records if item in items]:
                record.add(self._records[item])
                if listed := self._listed.get(item):
                    record.add(listed.record())
            for item in [item for item in self._records if item < items.stop - 1]:
                del self._records[item]
                self._listed.pop(item, None)
        return record

    def _sorted(self, news: dict[str, str]) -> Record:
        """Tells an input's own files from the rest, and leaves out those that `files=` covers."""
        source, position = self._input or (self._source, None)
        if not isinstance(source, ForEach):
            return Record(reads=news)
        # While this copy starts, other workers may already be opening their inputs' files.
        listed = () if position is None else tuple(map(_as_folder, source.files[position]))
        record = Record()
        for name, entry in news.items():
            path, is_certain = self._scope.path_of(name), name not in self._watcher.doubtful
            # The hash of a listed folder leaves out the files of a cache.
            if _as_folder(path).startswith(listed) and not names_a_cache(name):
                continue
            keys = owners_in(source).keys_if_own(path, name, position, is_certain)
            if keys is None:
                record.reads[name] = entry
                continue
            record.input_reads[name] = entry
            if keys:
                record.input_keys[name] = keys
        return record


def _as_folder(path: str) -> str:
    return os.path.join(os.path.abspath(path), "")


class Copy:
    """One running copy of a source. Close it, or use it in a `with` block."""

    def __init__(self, recipe: Recipe, scope: ReadScope, *, prepares: bool) -> None:
        """One that `prepares` first runs the user's `worker_setup`."""
        self.scope, self.reads = scope, Reads(scope, recipe.source)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.reads.close)
            with self.reads.watching():
                if prepares:
                    prepare_process(recipe)
                self.source = OpenSource(recipe)
            on_failure.pop_all()
        self.reads.take()

    def __enter__(self: _Copy) -> _Copy:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.source.close()
        self.reads.close()

    def samples(self, item: int) -> list[Encoded]:
        """Draws an item whole."""
        self._begin(item)
        return self._watched(item, lambda: list(self.source.each_sample(item)))

    def each_sample(self, item: int) -> Iterator[Encoded]:
        """Yields an input's samples as they are made."""
        self._begin(item)
        samples = self.source.each_sample(item)
        while sample := self._watched(item, lambda: next(samples, None)):
            yield sample
            while self.source.has_sample_ready(item):
                yield next(samples)

    def peek(self, item: int) -> Encoded | None:
        """An item's first sample. The next draw of that item goes on from here."""
        self._begin(item)
        return self._watched(item, lambda: self.source.peek(item))

    def _begin(self, item: int) -> None:
        if self.source.adapter.lazy and not self.source.holds(item):
            self.reads.begin_input(self.source.recipe.source, item)

    def _watched(self, item: int, run: Callable[[], _Result]) -> _Result:
        """Runs the source, noting what it is busy with and which files it reads."""
        try:
            with busy_with(item), self.reads.watching():
                result = run()
        except Exception:
            self.reads.take()
            raise
        self.reads.take()
        return result
