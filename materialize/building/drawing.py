"""Draws items into the journal's chunks. The same code runs in a worker and in the caller."""

import bisect
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from materialize.building.watching import Copy
from materialize.keys.scope import ReadScope
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded, filled
from materialize.schema.tree import Unstorable
from materialize.sources.recipe import Recipe
from materialize.storage.journal import write_chunk
from materialize.storage.records import Record
from materialize.storage.table import cursor_of, item_at, items_before

COMMIT_SECONDS = 0.5
_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 4096
_IN_MEMORY_BYTES = 8 << 20


class Journal(NamedTuple):
    """Where chunks go, and whose they are."""

    path: Path
    lineage: str


class Committer:
    """Takes consecutive samples. `record_of(items)` says what they were made from.

    A timer commits them, so that finished samples do not wait behind a slow one.
    """

    def __init__(self, journal: Journal, record_of: Callable[[range], Record]) -> None:
        self._journal, self._record_of = journal, record_of
        self._first = self._stop = 0
        self._samples: list[Encoded] = []
        self._afters: list[int] = []
        self._schema: Schema | None = None
        self._last_schema: Schema | None = None
        self._bytes, self._opens_stream = 0, False
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._committed = time.monotonic()
        self._failure: OSError | None = None

    def __enter__(self) -> "Committer":
        threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._commit()

    def start_at(self, cursor: int) -> None:
        with self._lock:
            self._commit()
            self._first = self._stop = cursor

    def add(self, sample: Encoded, after: int, opens_stream: bool) -> None:
        """`after` is the cursor that follows the sample."""
        with self._lock:
            if opens_stream:
                self._commit()
                self._opens_stream = True
            try:
                schema, fits = self._schema, True
                if schema is None or sample.schema != self._last_schema:
                    sample = filled(sample, self._last_schema)
                    schema = schema.widened(sample.schema) if schema else sample.schema
            except Unstorable:
                # Either this sample or those before it may be the odd ones. Only assembly can
                # tell, so both are committed at once, in separate chunks.
                self._commit()
                schema, fits = sample.schema, False
            self._schema, self._last_schema, self._stop = schema, sample.schema, after
            self._samples.append(sample)
            self._afters.append(after)
            self._bytes += sum(map(len, sample.values))
            if not fits or self._is_due():
                self._commit()

    def advance_to(self, cursor: int) -> None:
        """Notes that the source gives nothing more before `cursor`."""
        with self._lock:
            self._stop = cursor

    def _is_due(self) -> bool:
        is_full = self._bytes >= _CHUNK_BYTES or len(self._samples) >= _CHUNK_ROWS
        is_late = time.monotonic() - self._committed >= COMMIT_SECONDS
        return is_full or is_late or self._failure is not None

    def _tick(self) -> None:
        while not self._closed.wait(COMMIT_SECONDS):
            try:
                self._commit()
            except OSError as error:
                self._failure = error
                return

    def _commit(self) -> None:
        with self._lock:
            if self._failure:
                raise self._failure
            # An unfinished item gets chunks of its own, which recovery can delete after a kill.
            item_start = cursor_of(item_at(self._stop))
            if self._first < item_start and not self._opens_stream:
                self._write_until(item_start)
            if self._first < self._stop:
                self._write_until(self._stop)
            self._schema, self._bytes, self._opens_stream = None, 0, False

    def _write_until(self, stop: int) -> None:
        count = bisect.bisect_right(self._afters, stop)
        schema = self._schema if count else None
        cursors = [self._first, *self._afters[:count]]
        samples = self._samples[:count]
        record = self._record_of(range(item_at(self._first), items_before(stop)))
        write_chunk(*self._journal, schema, samples, cursors, self._opens_stream, stop, record)
        self._first, self._committed = stop, time.monotonic()
        del self._samples[:count], self._afters[:count]


class Failure(NamedTuple):
    error: Exception
    trace: str = ""
    # The item that was being drawn, if any was.
    item: int | None = None
    kind: Literal["raised", "died", "timed out"] = "raised"
    # What the item was being made from, unless its worker could not say.
    record: Record | None = None


class _Abandoned(Exception):
    """The rest of the input in hand is not needed."""


class Producer(Copy):
    """A copy of the source whose samples go to the journal, each chunk with its record."""

    def __init__(self, recipe: Recipe, journal: Journal, scope: ReadScope) -> None:
        super().__init__(recipe, scope, prepares=True)
        self.journal = journal
        # The item in hand, or else the one after the last that was drawn whole.
        self.next_item = 0
        # The items of a rehearsal, until this copy draws in earnest.
        self.rehearsed: Sequence[int] = ()

    def draw(
        self,
        gaps: Sequence[range],
        enough: Callable[[int], bool],
        abandon: Callable[[], bool] = lambda: False,
    ) -> None:
        """Commits items until `enough(samples so far)`. `abandon()` stops it within an input."""
        self.rehearsed, rows = (), 0
        with Committer(self.journal, self.reads.record_of) as committer:
            for item in self._each_item(gaps, committer):
                try:
                    if self.source.adapter.lazy:
                        rows += self._draw_input(item, committer, abandon)
                    else:
                        rows += self._draw_item(item, committer)
                except _Abandoned:
                    return
                committer.advance_to(cursor_of(item + 1))
                self.next_item = item + 1
                if enough(rows):
                    return

    def failure(self, error: Exception, trace: str = "") -> Failure:
        """Of the item at which `draw` raised."""
        return Failure(error, trace, self.next_item, record=self.record_of_failure(self.next_item))

    def record_of_failure(self, item: int, *, is_unseen: bool = False) -> Record:
        """What a skip keeps. An item whose worker died `is_unseen`, as far as this copy goes."""
        if not self.source.recipe.may_skip:
            # An item that ends the build leaves no trace, so that its file can be mended.
            return Record()
        if is_unseen and self.source.adapter.lazy:
            self.reads.begin_input(self.source.recipe.source, item, is_unseen=True)
            self.reads.take()
        self.reads.note_absent_files()
        self.reads.claim(item)
        return self.reads.record_of(range(item, item + 1))

    def _each_item(self, gaps: Sequence[range], committer: Committer) -> Iterator[int]:
        for items in gaps:
            self.next_item = items.start
            committer.start_at(cursor_of(items.start))
            yield from items

    def _draw_item(self, item: int, committer: Committer) -> int:
        samples = self.samples(item)
        self.reads.claim(item)
        for taken, sample in enumerate(samples, 1):
            after = cursor_of(item + 1) if taken == len(samples) else cursor_of(item, taken)
            committer.add(sample, after, self._opens_stream(item))
        return len(samples)

    def _draw_input(self, item: int, committer: Committer, abandon: Callable[[], bool]) -> int:
        samples = self._samples_of_input(item, abandon)
        if self.source.recipe.may_skip:
            # If it fails halfway, it must leave none of its samples.
            samples = spooled(samples, self.journal.path)
        taken = 0
        for taken, sample in enumerate(samples, 1):
            committer.add(sample, cursor_of(item, taken), opens_stream=False)
        return taken

    def _samples_of_input(self, item: int, abandon: Callable[[], bool]) -> Iterator[Encoded]:
        for sample in self.each_sample(item):
            self.reads.claim(item)
            yield sample
            if abandon():
                raise _Abandoned
        self.reads.claim(item)

    def _opens_stream(self, item: int) -> bool:
        """Whether this is the first sample of its own that a newly started copy gives."""
        adapter = self.source.adapter
        if adapter.fresh and item >= adapter.first_own_item:
            adapter.fresh = False
            return True
        return False


def spooled(samples: Iterable[Encoded], folder: Path) -> Iterator[Encoded]:
    """Yields nothing until `samples` has ended without an error."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder)) as file:
        held: list[tuple[Encoded, list[int]]] = []
        for sample in samples:
            sizes = [file.write(value) for value in sample.values]
            if held and held[-1][0].schema == sample.schema:
                # Most samples have one schema, and can share one copy of it.
                sample = sample._replace(schema=held[-1][0].schema)
            held.append((sample._replace(values=[]), sizes))
        file.seek(0)
        for sample, sizes in held:
            yield sample._replace(values=[file.read(size) for size in sizes])
