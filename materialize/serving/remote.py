"""Reads shards that cannot be mapped, such as those in a bucket, in large sequential ranges.

An epoch's order is a permutation of the ranges. Each host takes an equal, consecutive part of it,
and shuffles the samples of every few ranges together.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from materialize.serving.elements import batch_of, samples_of
from materialize.serving.mapping import read_range
from materialize.serving.order import Plan, shuffled_range
from materialize.serving.rows import Raw, checked_raw, checked_table, column, from_bytes, require
from materialize.serving.selection import Selection
from materialize.storage.block import REMEDY, Span
from materialize.storage.table import SIZE, START

RANGE_BYTES = 32 << 20
MIXED_RANGES = 8
# A small cache is cut finer, so that the order of its ranges is shuffled too.
_LEAST_RANGES = 32


def read_remote(
    selection: Selection, spans: list[Span], plan: Plan, seed: tf.Tensor, size: int
) -> tf.data.Dataset:
    options = plan.options
    step = max(min(RANGE_BYTES // size, plan.count // _LEAST_RANGES), 1)
    ranges = np.array(
        [
            (number, low, min(low + step, span.high))
            for number, span in enumerate(spans)
            for low in range(span.low, span.high, step)
        ]
    )
    mixed = MIXED_RANGES if options.shuffle else 1
    reader = _RangeReader(selection, spans)

    def epoch(seed: tf.Tensor, skipped: tf.Tensor) -> tf.data.Dataset:
        order = tf.gather(ranges, shuffled_range(len(ranges), seed)) if options.shuffle else ranges
        number, low, high = tf.unstack(order, axis=1)
        # `low + shift` is where a range starts in this host's part.
        shift = tf.cumsum(high - low) - high - options.host * (plan.count // options.hosts)
        begins, ends = (tf.clip_by_value(at + shift, 0, plan.per_host) for at in (low, high))
        mine = tf.stack([number, begins - shift, ends - shift, begins, ends], 1)[begins < ends]

        def read_group(group: tf.Tensor) -> Raw:
            parts = tf.data.Dataset.from_tensor_slices(group).map(
                lambda row: reader.read(row[0], row[1], row[2]), num_parallel_calls=mixed
            )
            count = group[-1, 4] - group[0, 3]
            raw = parts.rebatch(count).get_single_element()
            order = tf.range(count)
            if options.shuffle:
                order = shuffled_range(count, seed + tf.stack([1 + group[0, 3], 0]))
            order = order[tf.maximum(skipped - group[0, 3], 0) :]
            return tuple(tf.nest.map_structure(lambda values: tf.gather(values, order), raw))

        groups = tf.data.Dataset.from_tensor_slices(mine).batch(mixed)
        raw = groups.filter(lambda group: group[-1, 4] > skipped).map(read_group).prefetch(1)
        return raw.rebatch(options.batch_size) if options.batch_size else raw

    raw = plan.each_epoch(seed, epoch)
    if not options.batch_size:
        return samples_of(selection, raw)
    return raw.map(lambda *values: batch_of(selection, values, options))


class _RangeReader:
    def __init__(self, selection: Selection, spans: list[Span]) -> None:
        self._selection = selection
        names = [(span.block.table, *span.block.fields) for span in spans]
        self._urls = [[*map(span.url, row)] for span, row in zip(spans, names, strict=True)]
        self._numbers = np.array([(span.block.salt, span.block.table_offset) for span in spans])

    def read(self, number: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> Raw:
        urls, (salt, offset) = (
            tf.gather(self._urls, number),
            tf.unstack(tf.gather(self._numbers, number)),
        )
        columns = self._selection.columns
        data = _read(urls[0], offset + low * columns.row_bytes, (high - low) * columns.row_bytes)
        table = tf.reshape(from_bytes(data, "int64"), (-1, columns.width))
        table = checked_table(table, salt + tf.range(low, high), urls[0])
        raw = []
        for served in self._selection.fields:
            url, field = urls[served.index + 1], served.field
            starts, sizes = column(table, served, START), column(table, served, SIZE)
            data = _read(url, starts[0], starts[-1] + sizes[-1] - starts[0])
            if field.row_bytes:
                values = tf.reshape(from_bytes(data, field.dtype), (-1, *field.shape))
            else:
                values = tf.strings.substr(data, starts - starts[0], sizes)
            raw.append(checked_raw(served, values, table, url))
        return tuple(raw)


def _read(url: tf.Tensor, start: tf.Tensor, size: tf.Tensor) -> Any:
    """A read past the end raises OutOfRange, which tf.data would take for the end of the epoch."""
    nothing = tf.data.Dataset.from_tensors(b"")
    attempt = tf.data.Dataset.from_tensors((url, start, size)).map(read_range)
    data = attempt.concatenate(nothing).take(1).get_single_element()
    with require(
        tf.cast(tf.strings.length(data), tf.int64) == size, url, f"is cut short. {REMEDY}"
    ):
        return tf.identity(data)
