"""Gathers samples into the chunks of the journal."""

import bisect
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.schema.tree import Unstorable
from materialize.storage.chunk import write_chunk
from materialize.storage.records import Record
from materialize.storage.table import cursor_of, item_at, items_before

COMMIT_SECONDS = 0.5
_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 4096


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
                schema = self._schema.widened(sample.schema) if self._schema else sample.schema
                fits = True
            except Unstorable:
                # Either this sample or those before it may be the odd ones. Only assembly can
                # tell, so both are committed at once, in separate chunks.
                self._commit()
                schema, fits = sample.schema, False
            self._schema, self._stop = schema, after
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
