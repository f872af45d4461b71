"""Reads a view as NumPy values, and follows its samples when their files change."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from materialize.cache.view import View
from materialize.errors import CorruptCacheError
from materialize.reading.arrays import ArrayReader
from materialize.schema.fields import Schema
from materialize.storage.block import Block, BlockReader, Span, cut
from materialize.storage.locks import Pin
from materialize.storage.sizes import decoded_sample_bytes

_Result = TypeVar("_Result")

# Iteration opens this many files at its start, and so can finish if they are replaced.
_FILES_OPENED_EARLY = 128
# Iteration over a selection reads this much at a time.
_STEP_BYTES = 4 << 20
_STEP_ROWS = 1024
# After this many samples, the reader is taken for a loader's.
_MANY_SAMPLES = 1000


class ViewReader:
    """Safe to share between threads, to use after a fork, and to pickle.

    A look at a few samples leaves no trace. Once it is read in earnest, it holds the files as a
    dataset does: mapped, and pinned so that `prune` and extending leave them in place.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.arrays = ArrayReader(view.schema(), view.spans())
        self._pin: Pin | None = None
        self._samples_read = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ViewReader, (self.view,)

    def reopen(self) -> ArrayReader:
        """Follows the same samples into new files, after a cache was extended or repaired."""
        view = self.view.reopened()
        schema, spans = view.schema(), view.spans()
        arrays = self.arrays
        if (schema, _blocks(spans)) != (arrays.schema, _blocks(arrays.spans)):
            arrays = self.arrays = ArrayReader(schema, spans)
            self._pin = None
        self.view = view
        return arrays

    def hold(self) -> None:
        if self._pin is None:
            arrays = self.arrays
            schema, spans = arrays.schema, arrays.spans
            self._pin = Pin([span for span in spans if span.store.is_local])
            self.arrays = ArrayReader(schema, spans, for_many_reads=True)

    def read(self, method: Callable[..., _Result], *args: Any, samples: int = 0) -> _Result:
        """Calls `method(an ArrayReader, *args)`, which reads that many `samples`.

        It looks at the manifests again only if that fails, since they cost more than a read.
        """
        self._samples_read += samples
        if self._samples_read > _MANY_SAMPLES:
            self.hold()
        while True:
            arrays = self.arrays
            try:
                return method(arrays, *args)
            except CorruptCacheError:
                if not self._has_moved_from(arrays):
                    raise

    def _has_moved_from(self, arrays: ArrayReader) -> bool:
        return _blocks(self.reopen().spans) != _blocks(arrays.spans)

    @functools.cached_property
    def snapshot(self) -> str:
        return self.read(lambda _: self.view.snapshot())

    def __iter__(self) -> Iterator[Any]:
        self.reopen()
        return self._all_samples() if self.view.selected is None else self._selected_samples()

    def _all_samples(self) -> Iterator[Any]:
        done = 0
        while True:
            arrays = self.arrays
            try:
                for sample in _in_turn(arrays.schema, cut(arrays.spans, done, self.view.count)):
                    done += 1
                    yield sample
                return
            except CorruptCacheError:
                if not self._has_moved_from(arrays):
                    raise

    def _selected_samples(self) -> Iterator[Any]:
        # A reader of its own, so that it lets go of the files when the iteration ends.
        reader = ViewReader(self.view)
        positions = self.view.positions()
        size = reader.read(lambda arrays: decoded_sample_bytes(arrays.schema, arrays.spans))
        step = min(_STEP_BYTES // size + 1, _STEP_ROWS)
        for start in range(0, len(positions), step):
            reader.hold()
            yield from reader.read(ArrayReader.samples, positions[start : start + step])


def _in_turn(schema: Schema, spans: list[Span]) -> Iterator[Any]:
    _pin = Pin([span for span in spans if span.store.is_local])
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(BlockReader(span, schema)) for span in spans]
        files = [(reader, name) for reader in readers for name in reader.span.block.files]
        for reader, name in files[:_FILES_OPENED_EARLY]:
            reader.open(name)
        for reader in readers:
            with reader:
                yield from reader.samples()


def _blocks(spans: list[Span]) -> list[Block]:
    return [span.block for span in spans]
