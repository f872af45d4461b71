"""Which samples of which stored caches a `Cache` stands for, and reading them as files change."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from materialize.cache.stored import StoredCache
from materialize.errors import CorruptCacheError, UsageError
from materialize.reading.arrays import ArrayReader
from materialize.sampling.indices import Indices
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import Unstorable
from materialize.storage.block import BlockReader, Span, cut
from materialize.storage.locks import Pin
from materialize.storage.sizes import decoded_sample_bytes
from materialize.storage.snapshots import CACHE_USE, Digest, Upstream, digest_at

_Result = TypeVar("_Result")

# Iteration opens this many files at its start, and so can finish if they are replaced.
_FILES_OPENED_EARLY = 128
# Iteration over a selection reads this much at a time.
_STEP_BYTES = 4 << 20
_STEP_ROWS = 1024
# After this many samples, the reader is taken for a loader's.
_MANY_SAMPLES = 1000


@dataclass(frozen=True, eq=False)
class View:
    """Stored caches end to end, and a choice among their samples.

    An index counts the view's own samples, and a position counts those of its parts. A view of a
    view holds positions too, so it costs no more to read than the first.
    """

    parts: tuple[StoredCache, ...]
    # The position of each sample, or None for all of them in order.
    selected: Indices | None = None
    # How many splits led to this view. A split of a split must not repeat the first one's draws.
    splits: int = 0

    @property
    def stored_count(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def count(self) -> int:
        return self.stored_count if self.selected is None else len(self.selected)

    @property
    def has_inputs(self) -> bool:
        return all(part.manifest.inputs for part in self.parts)

    @property
    def has_given_ids(self) -> bool:
        """Whether its inputs go back to a `for_each`, and were not made up by `derive`."""
        stages = filter(None, (Upstream.of(part.manifest) for part in self.parts))
        return self.has_inputs and not any(stage.has_made_up_ids for stage in stages)

    def by_part(self) -> Iterator[tuple[Indices, "View"]]:
        """The indices of the samples that come from each part, and a view of those alone."""
        positions, first = self.positions(), 0
        for part in self.parts:
            indices = np.flatnonzero((positions >= first) & (positions < first + part.count))
            if len(indices):
                selected = None if self.selected is None else positions[indices] - first
                yield indices, View((part,), selected)
            first += part.count

    def spans(self) -> list[Span]:
        return [span for part in self.parts for span in part.spans()]

    def positions(self) -> Indices:
        return np.arange(self.stored_count) if self.selected is None else self.selected

    def positions_of(self, indices: Indices) -> Indices:
        return indices if self.selected is None else self.selected[indices]

    def select(self, indices: Indices) -> "View":
        return replace(self, selected=self.positions_of(indices))

    def split_off(self, indices: Indices) -> "View":
        return replace(self.select(indices), splits=self.splits + 1)

    def reopened(self) -> "View":
        return replace(self, parts=tuple(part.reopened() for part in self.parts))

    def digest(self) -> Digest:
        if self.selected is not None:
            return digest_at(self.schema(), self.spans(), self.selected)
        return functools.reduce(Digest.followed_by, (part.digest() for part in self.parts))

    def per_sample(self, values_of: Callable[[StoredCache], NDArray[Any]]) -> NDArray[Any]:
        """Carries an array through the view. `values_of(part)` has an entry for each sample."""
        values = np.concatenate([values_of(part)[: part.count] for part in self.parts])
        return values if self.selected is None else values[self.selected]

    def schema(self) -> Schema:
        """The schema of every part. Raises `UsageError` if they have none in common."""
        # A dimension that varies in one cache may be fixed in another, as with few samples.
        # Starting from the one that varies most, the others then have nothing to add.
        widest = max(self.parts, key=lambda part: _varying_dimensions(part.schema))
        schema = widest.schema
        for part in self.parts:
            try:
                schema = _common_schema(schema, part.schema)
            except Unstorable:
                ours, theirs = _differences(widest.schema, part.schema)
                raise UsageError(
                    f"concat needs caches of one schema, but {widest.store.url} has "
                    f"({ours}) and {part.store.url} has ({theirs}). "
                    "Build them with the same fields, nesting, dtypes and shapes. "
                    "`materialize convert --codec` gives them the same codecs. "
                    "If a dimension may differ, declare it None in signature=."
                ) from None
        return schema


def _differences(one: Schema, other: Schema) -> tuple[str, str]:
    """The fields in which they differ, as each has them, or else the whole of each."""
    if one.tree != other.tree:
        return str(one), str(other)
    fields = zip(one.tree.names(), one.fields, other.fields, strict=True)
    differing = [(f"{name}: {a}", f"{name}: {b}") for name, a, b in fields if a != b]
    return ", ".join(a for a, _ in differing), ", ".join(b for _, b in differing)


def _varying_dimensions(schema: Schema) -> int:
    return sum(field.shape.count(None) for field in schema.fields)


def _common_schema(one: Schema, other: Schema) -> Schema:
    widened = one.widened(other)
    if not all(map(_sizes_agree, one.fields, other.fields)):
        raise Unstorable("a fixed dimension differs")
    return widened


def _sizes_agree(one: Field, other: Field) -> bool:
    sizes = zip(one.shape, other.shape, strict=True)
    return all(a == b or a is None or b is None for a, b in sizes)


def join(views: Sequence[View]) -> View:
    """The views' samples, end to end."""
    splits = max(view.splits for view in views)
    if all(view.selected is None for view in views):
        return View(tuple(part for view in views for part in view.parts), splits=splits)

    # Views of the same parts share them, so that a graph opens their files once.
    offsets: dict[tuple[StoredCache, ...], int] = {}
    stored_count = 0
    for view in views:
        if view.parts not in offsets:
            offsets[view.parts] = stored_count
            stored_count += view.stored_count
    selected = np.concatenate([view.positions() + offsets[view.parts] for view in views])
    return View(tuple(part for parts in offsets for part in parts), selected, splits)


class ViewReader:
    """Safe to share between threads, to use after a fork, and to pickle.

    A look at a few samples leaves no trace. Once it is read in earnest, it holds the files as a
    dataset does: mapped, and pinned so that `prune` and extending leave them in place.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.arrays = self._new_arrays(view.schema(), view.spans(), is_held=False)
        self._pin: Pin | None = None
        self._samples_read = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ViewReader, (self.view,)

    def _new_arrays(self, schema: Schema, spans: list[Span], is_held: bool) -> ArrayReader:
        return ArrayReader(schema, spans, for_many_reads=is_held)

    def reopen(self) -> ArrayReader:
        """Follows the same samples into new files, after a cache was extended or repaired."""
        sys.audit(CACHE_USE, "read", self.view.parts)
        view = self.view.reopened()
        schema, spans = view.schema(), view.spans()
        arrays = self.arrays
        if (schema, spans) != (arrays.schema, arrays.spans):
            arrays = self.arrays = self._new_arrays(schema, spans, is_held=False)
            self._pin = None
        self.view = view
        return arrays

    def hold(self) -> None:
        if self._pin is None:
            arrays = self.arrays
            schema, spans = arrays.schema, arrays.spans
            self._pin = Pin([span for span in spans if span.store.is_local])
            self.arrays = self._new_arrays(schema, spans, is_held=True)

    def read(self, method: Callable[..., _Result], *args: Any, samples: int = 0) -> _Result:
        """Calls `method(an ArrayReader, *args)`, which reads that many `samples`.

        It looks at the manifests again only if that fails, since they cost more than a read.
        """
        sys.audit(CACHE_USE, "read", self.view.parts)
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
        return self.reopen().spans != arrays.spans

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
        step = rows_in_a_step(size)
        for start in range(0, len(positions), step):
            reader.hold()
            yield from reader.read(ArrayReader.samples, positions[start : start + step])


def rows_in_a_step(sample_bytes: int) -> int:
    return min(_STEP_BYTES // sample_bytes + 1, _STEP_ROWS)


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
