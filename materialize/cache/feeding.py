"""The threads of one iteration of a loader, which fetch, read and finish its batches ahead."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.cache.added import AllFields, OnDisk
from materialize.cache.view import View, ViewReader
from materialize.errors import CorruptCacheError
from materialize.reading.arrays import ArrayReader, can_be_mapped
from materialize.reading.pieces import Claim, Grid, PieceReader
from materialize.sampling.indices import Indices
from materialize.sampling.options import ReadOptions
from materialize.schema.fields import Schema
from materialize.storage.block import Span, sample_bytes

# Small batches are read several at a time, which spreads the cost of each call.
_TASK_BYTES, _MOST_TASK_ROWS = 4 << 20, 4096
_FETCHED_AHEAD_BYTES = 96 << 20
_FETCHES_AT_ONCE = 16


class Task(NamedTuple):
    """Some consecutive batches of one epoch."""

    epoch: int
    first_batch: int
    # For each sample, its place in the epoch and its index in the view.
    places: Indices
    indices: Indices


# Makes one batch, given a task with that batch alone and its stacked fields.
Finish = Callable[[Task, list[NDArray[Any]]], Any]
# The batches that a task gave, and then what stopped it.
_Outcome = tuple[list[Any], Exception | None]


def is_far(view: View) -> bool:
    """Whether its samples can only be read well in pieces."""
    return any(part.mirror or not part.store.is_local for part in view.parts)


class _FetchingReader(ViewReader):
    arrays: PieceReader

    def __init__(self, view: View, fields: Sequence[int], threads: Executor) -> None:
        self._fields, self._threads = fields, threads
        self._mirrors = {part.store.url: part.mirror for part in view.parts if part.mirror}
        super().__init__(view)

    def _new_arrays(self, schema: Schema, spans: list[Span], is_held: bool) -> ArrayReader:
        is_same = is_held and spans is self.arrays.spans
        if is_same:
            return self.arrays
        return PieceReader(schema, spans, self._fields, self._mirrors, self._threads)

    def claim(self, indices: Indices) -> Claim:
        return self.arrays.claim(self.view.positions_of(indices))

    def fetched_bytes(self, in_any_order: bool) -> int:
        """About how much is fetched for each sample. A view may need little of each piece."""
        size, grid = sample_bytes(self.arrays.spans), Grid(self.arrays.spans)
        if self.view.selected is None:
            return size
        pieces = grid.pieces_at(self.view.selected)
        fetches = np.count_nonzero(np.diff(np.sort(pieces) if in_any_order else pieces)) + 1
        return int(size * self.view.stored_count * fetches // (grid.count * self.view.count))


class Feed:
    """Reads the fields with these `numbers`. With no `threads`, the caller does that work."""

    def __init__(
        self, whole: AllFields, numbers: list[int], options: ReadOptions, threads: int
    ) -> None:
        self._numbers, self._size, self._threads = numbers, options.element_size, threads
        self._fetching = ThreadPoolExecutor(_FETCHES_AT_ONCE, "materialize-fetch")
        self._reading = ThreadPoolExecutor(max(threads, 1), "materialize-read")
        self._far: list[_FetchingReader] = []
        sources, self._sample_bytes = dict(whole.sources), 1
        for path, own in whole.by_source(numbers).items():
            source = sources[path]
            size = sum(source.schema.fields[at].decoded.row_bytes for at in own)
            if not all(source.schema.fields[at].decoded.row_bytes for at in own):
                size = _typical_bytes(source)
            if isinstance(source, OnDisk):
                reader = source.reader
                is_too_large = options.in_blocks and not can_be_mapped(reader.arrays.spans)
                if is_far(reader.view) or is_too_large:
                    reader = _FetchingReader(reader.view, own, self._fetching)
                    size = max(size, reader.fetched_bytes(options.shuffle))
                    sources[path] = OnDisk(reader)
                    self._far.append(reader)
                reader.hold()
            self._sample_bytes += size
        self._fields = AllFields(sources)

    @property
    def task_batches(self) -> int:
        rows = min(_TASK_BYTES // self._sample_bytes, _MOST_TASK_ROWS)
        return max(rows // self._size, 1)

    def batches(self, tasks: Iterable[Task], finish: Finish) -> Generator[Any, None, None]:
        """In order. An error comes in the place of its batch. Closing this ends the threads."""
        is_finalizing = sys.is_finalizing
        try:
            for batches, error in self._outcomes(self._claimed(tasks), finish):
                yield from batches
                if error:
                    raise error
        finally:
            # At exit Python has ended them, and has emptied the modules that this needs.
            if not is_finalizing():
                self._fetching.shutdown(wait=False, cancel_futures=True)
                self._reading.shutdown(cancel_futures=True)
                self._fetching.shutdown()

    def _claimed(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, list[Claim]]]:
        """Runs ahead of the reading. Meanwhile, a piece's next task claims it, and so keeps it."""
        waiting: collections.deque[tuple[Task, list[Claim]]] = collections.deque()
        rows, most_rows = 0, _FETCHED_AHEAD_BYTES // self._sample_bytes if self._far else 0
        for task in tasks:
            waiting.append((task, [reader.claim(task.indices) for reader in self._far]))
            rows += len(task.indices)
            while rows > most_rows:
                rows -= len(waiting[0][0].indices)
                yield waiting.popleft()
        while waiting:
            yield waiting.popleft()

    def _outcomes(
        self, tasks: Iterator[tuple[Task, list[Claim]]], finish: Finish
    ) -> Iterator[_Outcome]:
        if not self._threads:
            yield from (self._outcome(finish, *task) for task in tasks)
            return
        begun = (self._reading.submit(self._outcome, finish, *task) for task in tasks)
        running: collections.deque[Future[_Outcome]]
        running = collections.deque(itertools.islice(begun, 2 * self._threads))
        while running:
            running.extend(itertools.islice(begun, 1))
            yield running.popleft().result()

    def _outcome(self, finish: Finish, task: Task, _claims: list[Claim]) -> _Outcome:
        batches, whole = [], None
        try:
            with contextlib.suppress(CorruptCacheError):
                whole = self._fields.stacked(task.indices, self._numbers)
            for number, start in enumerate(range(0, len(task.indices), self._size)):
                rows = slice(start, start + self._size)
                one = Task(
                    task.epoch, task.first_batch + number, task.places[rows], task.indices[rows]
                )
                columns = [array[rows] for array in whole] if whole else self._retried(one.indices)
                batches.append(finish(one, columns))
        except Exception as error:
            return batches, error
        return batches, None

    def _retried(self, indices: Indices) -> list[NDArray[Any]]:
        """Reads a batch of a task that met damage. If that is in here, it finds the sample."""
        try:
            return self._fields.stacked(indices, self._numbers)
        except CorruptCacheError as error:
            if len(indices) == 1:
                raise CorruptCacheError(f"Sample {indices[0]} cannot be read: {error}") from None
        halves = map(self._retried, np.array_split(indices, 2))
        return [np.concatenate(parts) for parts in zip(*halves, strict=True)]


def _typical_bytes(source: Any) -> int:
    """Working out the decoded size reads tables, which in a bucket would cost requests."""
    if isinstance(source, OnDisk) and is_far(source.reader.view):
        return sample_bytes(source.reader.arrays.spans)
    return int(source.sample_bytes())
