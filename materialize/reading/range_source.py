"""Knows where each range of some spans lies, in a pack or in whole files, and fetches it."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from materialize.reading.fields import ServedFields
from materialize.reading.range_fetch import PackRange, RowRange, fetch_pack, fetch_ranges
from materialize.reading.rows import reordered
from materialize.reading.stages import Traced, fast_flat_map, fast_map
from materialize.sampling.range_order import Cut, Ranges
from materialize.storage.block import Span
from materialize.storage.packed import packing_of
from materialize.storage.packs import PACKS, Packing

# Ranges that are shuffled together. Packs of a `for_each` cache need one for each row of a batch.
_MIXED_RANGES = 8
_MIXED_PACKS = 12
_LEAST_MIXED_INPUTS = 64
_MOST_MIXED_BYTES = 512 << 20
# Requests under way. One for a whole file takes a block of TensorFlow's client, so they are few.
_RANGES_AT_ONCE = 3
_PACK_BYTES_AT_ONCE = 64 << 20
_MOST_PACKS_AT_ONCE = 24


class RangeSource:
    def __init__(self, fields: ServedFields, spans: list[Span], step: int, shuffles: bool) -> None:
        """A range is one pack's rows, or at most `step` rows of a span that is in whole files."""
        self._fields = fields
        packings = [packing_of(span) for span in spans]
        # A shuffled order follows the packs, and must not depend on which fields are served.
        if not shuffles and not any(_needs_packs(fields, span) for span in spans):
            packings = [None] * len(spans)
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
        return _fetched_ahead(parts, lambda part: read(part, order_of(part)), at_once)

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
            rows=part.rows,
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


def _needs_packs(fields: ServedFields, span: Span) -> bool:
    """Small fields are in whole files too, which are the cheaper to read."""
    packing = packing_of(span)
    files = {span.block.fields[served.index] for served in fields.served}
    return bool(packing and files & packing.cut_files)


def _cut(span: Span, packing: Packing | None, step: int) -> Cut:
    if packing is None:
        return Cut(span.rows, step)
    return Cut(span.rows, packing.rows_per_pack, before=span.low % packing.rows_per_pack)


def _fetched_ahead(
    parts: tf.data.Dataset, fetch: Callable[[Ranges], tf.data.Dataset], at_once: int
) -> tf.data.Dataset:
    """A `flat_map` that works ahead on threads of its own.

    Those of a parallel `map` are as few as the cores, and these mostly wait for the network.
    """
    traced = Traced(fetch, parts.element_spec)
    spec = traced.output_spec.element_spec
    variant = tf.raw_ops.ParallelInterleaveDatasetV4(
        input_dataset=tf.data.experimental.to_variant(parts),
        other_arguments=traced.other_arguments,
        f=traced.function,
        cycle_length=1,
        block_length=1,
        # With room for a second element, each fetch runs to its end and lets go of its buffer.
        buffer_output_elements=2,
        prefetch_input_elements=at_once,
        num_parallel_calls=1,
        deterministic="true",
        output_types=structure.get_flat_tensor_types(spec),
        output_shapes=structure.get_flat_tensor_shapes(spec),
    )
    return tf.data.experimental.from_variant(variant, spec)
