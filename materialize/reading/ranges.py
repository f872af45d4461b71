"""Fetches rows that cannot be mapped in large ranges: from whole files, or the packs of 0.2."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from materialize.reading.fields import ServedFields
from materialize.reading.range_fetch import (
    PackRange,
    RowRange,
    fetch_pack,
    fetch_ranges,
    packings_to_read,
)
from materialize.reading.rows import RowGroups, reordered
from materialize.reading.stages import Traced, chain_epochs, fast_flat_map, fast_map
from materialize.sampling.indices import Positions, as_runs, count_runs
from materialize.sampling.options import Epochs
from materialize.sampling.range_order import Cut, RangeOrder, Ranges, even_step
from materialize.storage.block import Span, cut, sample_bytes
from materialize.storage.packs import PACKS, Packing

RANGE_BYTES = 32 << 20
# Without a batch size, rows are handed on in groups of this size.
_GATHERED_BYTES = 1 << 20
# Or of this many, if decoding may make them far larger.
_DECODED_ROWS = 16
# Each run of a view costs requests of its own, so there must be few runs, or long ones.
_FEW_RUNS = 256
_LONG_RUN_BYTES = 1 << 20

# Ranges that are shuffled together. Packs of a `for_each` cache need one for each row of a batch.
_MIXED_RANGES = 8
_MIXED_PACKS = 12
_LEAST_MIXED_INPUTS = 64
_MOST_MIXED_BYTES = 512 << 20
# Requests under way. One for a whole file takes a block of TensorFlow's client, so they are few.
_RANGES_AT_ONCE = 3
_PACK_BYTES_AT_ONCE = 64 << 20
_MOST_PACKS_AT_ONCE = 24

_Fetch = Callable[[Ranges, Callable[[Ranges], tf.Tensor]], tf.data.Dataset]


def can_read_in_ranges(
    fields: ServedFields, spans: list[Span], view: Positions | None, shuffles: bool
) -> bool:
    if any(one and one.bundles for one in packings_to_read(fields, spans, shuffles)):
        return False
    if view is None:
        return True
    run_count = count_runs(view)
    run_bytes = len(view) * sample_bytes(spans) // run_count
    return run_count <= _FEW_RUNS or run_bytes >= _LONG_RUN_BYTES


def group_rows(fields: ServedFields, sample_size: int, epochs: Epochs) -> int:
    """How many rows are handed on at a time."""
    rows = _GATHERED_BYTES // (sample_size + fields.added_bytes) + 1
    if any(served.field.codec for served in fields.served):
        rows = min(rows, _DECODED_ROWS)
    return epochs.options.batch_size or rows


class RangeReader:
    def __init__(
        self, fields: ServedFields, spans: list[Span], view: Positions | None, epochs: Epochs
    ) -> None:
        self._epochs, self._has_added = epochs, bool(fields.added_bytes)
        size = sample_bytes(spans)
        spans = spans if view is None else _spans_of_view(spans, view)
        self._rows_at_once = group_rows(fields, size, epochs)
        step = even_step(epochs.count, RANGE_BYTES // size)
        self._source = _RangeSource(fields, spans, step, bool(epochs.options.shuffle))
        self._firsts = np.cumsum([0, *(span.rows for span in spans)])
        mixed = self._source.ranges_to_mix(epochs.options.batch_size)
        self._order = RangeOrder(epochs, self._source.cuts, mixed)

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        groups = self._groups(self._source.fetch, seed)
        return RowGroups(groups, are_batches=self._epochs.options.batch_size is not None)

    def samples(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        """Gives, for an iteration's seed, the view's indices of the samples in each group."""

        def fetch(ranges: Ranges, order_of: Callable[[Ranges], tf.Tensor]) -> tf.data.Dataset:
            def indices(part: Ranges) -> tuple[tf.Tensor]:
                return (tf.gather(self._firsts, part.span) + part.first_row + order_of(part),)

            return fast_map(tf.data.Dataset.from_tensor_slices(ranges), indices)

        return lambda seed: fast_map(self._groups(fetch, seed), lambda indices: indices)

    def _groups(self, fetch: _Fetch, seed: tf.Tensor) -> tf.data.Dataset:
        return chain_epochs(self._epochs, seed, functools.partial(self._read_epoch, fetch))

    def _read_epoch(self, fetch: _Fetch, seed: tf.Tensor, skipped: tf.Tensor) -> tf.data.Dataset:
        ranges, group_size = self._order.groups(seed, skipped)
        if self._epochs.options.shuffle:
            fetched = fetch(ranges, lambda part: self._order.within(part, seed))
            # A window holds its ranges as they are, so a row is copied only into its batch.
            groups = fetched.window(group_size).prefetch(1)
            rows = fast_flat_map(groups, lambda *group: _in_turns(group, group_size))
            # The skipped rows of the first group. There are none if no group is left.
            left_to_skip = tf.reduce_sum(skipped - ranges.place[:1])
            rows = rows.skip(left_to_skip).batch(self._rows_at_once)
        else:
            rows = fetch(
                ranges, lambda part: self._order.within(part, seed)[_rows_before(part, skipped) :]
            )
        if self._epochs.padding:
            rows = rows.concatenate(self._padding(fetch))
        # A whole range would be too many rows of a large added field.
        is_cut = self._epochs.options.batch_size or self._has_added
        return rows.rebatch(self._rows_at_once) if is_cut else rows

    def _padding(self, fetch: _Fetch) -> tf.data.Dataset:
        """The first sample, as often as it takes to fill the last batch."""
        zero, one = tf.zeros([1], tf.int64), tf.ones([1], tf.int64)
        first_sample = Ranges(span=zero, first_row=zero, rows=one, place=zero)
        return fetch(first_sample, lambda _: tf.zeros(self._epochs.padding, tf.int64))


def _rows_before(part: Ranges, place: tf.Tensor) -> tf.Tensor:
    return tf.maximum(place - part.place, 0)


def _in_turns(group: tuple[Any, ...], size: tf.Tensor) -> tf.data.Dataset:
    """One row from each range in turn, so that a batch draws on as many of them as it can."""
    return tf.data.Dataset.zip(group).interleave(_single_rows, cycle_length=size)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _single_rows(*raw: Any) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(raw)


def _spans_of_view(spans: list[Span], view: Positions) -> list[Span]:
    """The view's runs of neighbouring samples, each as spans of its own."""
    firsts = np.cumsum([0, *(span.rows for span in spans)])
    runs = as_runs(view)
    kept = []
    for start, length in zip(runs.starts.tolist(), runs.lengths.tolist(), strict=True):
        low = int(np.searchsorted(firsts, start, "right")) - 1
        high = int(np.searchsorted(firsts, start + length))
        offset = start - int(firsts[low])
        kept += cut(spans[low:high], offset, offset + length)
    return kept


class _RangeSource:
    """Knows where each range of some spans lies, in a pack or in whole files, and fetches it."""

    def __init__(self, fields: ServedFields, spans: list[Span], step: int, shuffles: bool) -> None:
        """A range is one pack's rows, or at most `step` rows of a span that is in whole files."""
        self._fields = fields
        packings = packings_to_read(fields, spans, shuffles)
        self.cuts = [_cut(span, one, step) for span, one in zip(spans, packings, strict=True)]
        self._by_input = any(packing and packing.by_input for packing in packings)
        self._is_packed = np.array([packing is not None for packing in packings])
        self._steps = np.array([cut.step for cut in self.cuts])
        self._salts = np.array([span.block.salt for span in spans])
        self._lows = np.array([span.low for span in spans])
        self._table_offsets = np.array([span.block.table_offset for span in spans])
        self._urls = [[*map(span.url, (span.block.table, *span.block.fields))] for span in spans]
        self._index_packs(spans, packings)

    def _index_packs(self, spans: list[Span], packings: list[Packing | None]) -> None:
        """Lists the size of each pack once, however many spans share its shard."""
        self._prefixes: list[str] = []
        sizes: list[int] = []
        first_of_prefix = {"": 0}
        for span, packing in zip(spans, packings, strict=True):
            prefix = span.url(f"{PACKS}/{packing.prefix}") if packing else ""
            if packing and prefix not in first_of_prefix:
                first_of_prefix[prefix] = len(sizes)
                sizes += packing.pack_sizes().tolist()
            self._prefixes.append(prefix)
        self._first_packs = np.array([first_of_prefix[prefix] for prefix in self._prefixes])
        self._pack_sizes = np.array(sizes, np.int64)

    def ranges_to_mix(self, batch_size: int | None) -> int:
        if not self._is_packed.all():
            return _MIXED_RANGES
        if not self._by_input:
            return _MIXED_PACKS
        wanted = max(batch_size or 1, _LEAST_MIXED_INPUTS)
        return max(min(wanted, _MOST_MIXED_BYTES // self._pack_bytes()), 1)

    def _pack_bytes(self) -> int:
        return int(self._pack_sizes.mean())

    def fetch(self, ranges: Ranges, order_of: Callable[[Ranges], tf.Tensor]) -> tf.data.Dataset:
        """One element for each range: its raw rows at `order_of(it)`. It fetches ahead."""
        read, at_once = self._from_files, _RANGES_AT_ONCE
        if self._is_packed.all():
            packs = min(_PACK_BYTES_AT_ONCE // self._pack_bytes(), _MOST_PACKS_AT_ONCE)
            read, at_once = self._from_pack, max(packs, _RANGES_AT_ONCE)
        elif self._is_packed.any():
            read = self._from_either
        parts = tf.data.Dataset.from_tensor_slices(ranges)
        return side_by_side(parts, lambda part: read(part, order_of(part)), 1, ahead=at_once)

    def _from_either(self, part: Ranges, order: tf.Tensor) -> tf.data.Dataset:
        one = tf.data.Dataset.from_tensors((part, order))
        packs = tf.cast(tf.gather(self._is_packed, part.span), tf.int64)
        from_pack = fast_flat_map(one.take(packs), self._from_pack)
        return from_pack.concatenate(fast_flat_map(one.take(1 - packs), self._from_files))

    def _from_pack(self, part: Ranges, order: tf.Tensor) -> tf.data.Dataset:
        first_row = tf.gather(self._lows, part.span) + part.first_row
        rows_per_pack = tf.gather(self._steps, part.span)
        number = first_row // rows_per_pack
        in_pack = PackRange(
            url=tf.gather(self._prefixes, part.span) + tf.strings.as_string(number),
            size=tf.gather(self._pack_sizes, tf.gather(self._first_packs, part.span) + number),
            first_in_pack=first_row % rows_per_pack,
            salted_first_row=tf.gather(self._salts, part.span) + first_row,
        )
        return fetch_pack(self._fields, in_pack, order)

    def _from_files(self, part: Ranges, order: tf.Tensor) -> tf.data.Dataset:
        span = part.span[None]
        in_files = RowRange(
            urls=tf.gather(self._urls, span),
            salt=tf.gather(self._salts, span),
            table_offset=tf.gather(self._table_offsets, span),
            first_row=tf.gather(self._lows, span) + part.first_row,
            rows=part.rows[None],
        )
        rows = fetch_ranges(self._fields, in_files, at_once=None)
        return fast_map(rows, lambda *raw: reordered(raw, order))


def _cut(span: Span, packing: Packing | None, step: int) -> Cut:
    if packing is None:
        return Cut(span.rows, step)
    return Cut(span.rows, packing.rows_per_pack, before=span.low % packing.rows_per_pack)


def side_by_side(
    parts: tf.data.Dataset, fetch: Callable[..., tf.data.Dataset], in_turns: int, ahead: int
) -> tf.data.Dataset:
    """An `interleave` of so many parts, which starts so many more, on threads of its own.

    Those of a parallel `map` are as few as the cores, and these mostly wait for the network.
    """
    traced = Traced(fetch, parts.element_spec)
    spec = traced.output_spec.element_spec
    variant = tf.raw_ops.ParallelInterleaveDatasetV4(
        input_dataset=tf.data.experimental.to_variant(parts),
        other_arguments=traced.other_arguments,
        f=traced.function,
        cycle_length=in_turns,
        block_length=1,
        # With room for a second element, each fetch runs to its end and lets go of its buffer.
        buffer_output_elements=2,
        prefetch_input_elements=ahead,
        num_parallel_calls=in_turns,
        deterministic="true",
        output_types=structure.get_flat_tensor_types(spec),
        output_shapes=structure.get_flat_tensor_shapes(spec),
    )
    return tf.data.experimental.from_variant(variant, spec)
