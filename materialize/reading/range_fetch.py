"""Reads and checks rows, from a block's own files or from a pack.

Rows that are *picked* are their checked part of the table, and each field's values as strings.
"""

import resource
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from materialize.reading.fields import ServedFields
from materialize.reading.file_ops import read_range
from materialize.reading.rows import Raw, checked_raw, checked_table, column, from_bytes, require
from materialize.reading.stages import fast_flat_map, fast_map
from materialize.storage.block import REMEDY, Span
from materialize.storage.packed import packing_of
from materialize.storage.packs import Packing
from materialize.storage.table import SIZE, START

# TensorFlow's gs:// client zeroes and fills a block for any smaller read. A larger one goes
# straight to the caller's buffer, of which only the part that the object fills is touched.
_PAST_DEFAULT_BLOCK, _PAST_TPU_BLOCK = 65 << 20, 513 << 20


class RowRange(NamedTuple):
    """Neighbouring rows of one block. With a leading dimension, several such ranges."""

    # Of the block's table, and then of each of the schema's fields.
    urls: tf.Tensor
    salt: tf.Tensor
    table_offset: tf.Tensor
    first_row: tf.Tensor
    rows: tf.Tensor


class PackRange(NamedTuple):
    """Neighbouring rows of one pack (see storage.packs)."""

    url: tf.Tensor
    size: tf.Tensor
    first_in_pack: tf.Tensor
    # The block's salt, plus the first row's number in the block.
    salted_first_row: tf.Tensor


def packings_to_read(
    fields: ServedFields, spans: list[Span], shuffles: bool
) -> list[Packing | None]:
    """For each span, or None to read it from whole files, where small fields are too."""
    packings = [packing_of(span) for span in spans]
    # A shuffled order follows the packs, and must not depend on which fields are served.
    if shuffles:
        return packings
    for span, packing in zip(spans, packings, strict=True):
        files = {span.block.fields[served.index] for served in fields.served}
        if packing and files & packing.cut_files:
            return packings
    return [None] * len(spans)


def fetch_ranges(fields: ServedFields, ranges: RowRange, at_once: int | None) -> tf.data.Dataset:
    """One element: the raw rows of these ranges, end to end. None reads on the caller's thread."""
    steps = _Steps(fields)
    checked = fast_map(steps.fetched(ranges, at_once), steps.check_values, at_once)
    return checked.rebatch(tf.reduce_sum(ranges.rows))


def pick_from_files(fields: ServedFields, ranges: RowRange, picks: tf.Tensor) -> tf.data.Dataset:
    """One element, for one range. `picks` count from its first row."""

    def pick(urls_and_table: tuple[tf.Tensor, tf.Tensor], *fetched: tf.Tensor) -> Raw:
        _, table = urls_and_table
        picked, values = tf.gather(table, picks), []
        for served, data in zip(fields.served, fetched, strict=True):
            starts = column(picked, served, START) - column(table, served, START)[0]
            values.append(tf.strings.substr(data, starts, column(picked, served, SIZE)))
        return picked, *values

    return fast_map(_Steps(fields).fetched(ranges, None), pick)


def fetch_pack(fields: ServedFields, part: PackRange, order: tf.Tensor) -> tf.data.Dataset:
    """One element: this range's raw rows, in `order`. It takes one read, whatever the fields."""

    def unpack(pack: tf.Tensor) -> Raw:
        in_pack, salted = part.first_in_pack + order, part.salted_first_row + order
        table, *values = pick_from_pack(fields, pack, part.url, part.size, in_pack, salted)
        return as_raw(fields, table, values, [part.url] * len(values))

    return fast_map(whole_object(part.url, part.size), unpack)


def whole_object(url: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
    # Under `ulimit -v`, even memory that is never touched counts.
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    buffer = _PAST_DEFAULT_BLOCK if is_limited else _PAST_TPU_BLOCK
    whole = tf.data.FixedLengthRecordDataset(url, size, buffer_size=buffer)
    # An empty object would pass for a file with no records.
    return whole.apply(tf.data.experimental.assert_cardinality(1))


def pick_from_pack(
    fields: ServedFields,
    pack: tf.Tensor,
    url: tf.Tensor,
    size: tf.Tensor,
    in_pack: tf.Tensor,
    salted_rows: tf.Tensor,
) -> Raw:
    """`in_pack` counts from the pack's first row. The pack should have this `size`."""
    field_count, width = len(fields.schema.fields), fields.columns.width
    is_whole = tf.cast(tf.strings.length(pack), tf.int64) == size
    with require(is_whole, url, f"is cut short. {REMEDY}"):
        rows = tf.maximum(tf.reduce_max(in_pack), 0) + 1
        head = tf.strings.substr(pack, rows * 0, 8 * (field_count + rows * width))
    shifts, table = tf.split(from_bytes(head, "int64"), [field_count, -1])
    table = checked_table(tf.gather(tf.reshape(table, (-1, width)), in_pack), salted_rows, url)
    values = []
    for served in fields.served:
        sizes = column(table, served, SIZE)
        starts = column(table, served, START) + shifts[served.index]
        # After a damaged shift, the checksum names the pack. Substr's own error would print it.
        starts = tf.maximum(tf.minimum(starts, size - sizes), 0)
        values.append(tf.strings.substr(pack, starts, sizes))
    return table, *values


def as_raw(
    fields: ServedFields, table: tf.Tensor, values: Sequence[tf.Tensor], urls: Sequence[tf.Tensor]
) -> Raw:
    """Checks the values of picked rows. `urls` says where each field's came from."""
    raw = []
    for served, stored, url in zip(fields.served, values, urls, strict=True):
        if served.stored.row_bytes:
            stored = tf.reshape(from_bytes(stored, served.stored.dtype), (-1, *served.stored.shape))
        raw.append(checked_raw(served, stored, table, url))
    return tuple(raw)


class _Steps:
    def __init__(self, fields: ServedFields) -> None:
        self._fields = fields

    def fetched(self, ranges: RowRange, at_once: int | None) -> tf.data.Dataset:
        parts = tf.data.Dataset.from_tensor_slices(ranges)
        for fetch in (self.fetch_table, self.fetch_values):
            # Each fetch returns a dataset of one element (see read_range).
            parts = fast_flat_map(fast_map(parts, fetch, at_once), lambda one: one)
        return parts

    def fetch_table(self, part: RowRange) -> tf.data.Dataset:
        row_bytes = self._fields.columns.row_bytes
        start = part.table_offset + part.first_row * row_bytes
        data = read_range(part.urls[0], start, part.rows * row_bytes)
        return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(part), data)

    def fetch_values(self, part: RowRange, data: tf.Tensor) -> tf.data.Dataset:
        table = tf.reshape(from_bytes(data, "int64"), (-1, self._fields.columns.width))
        salted_rows = part.salt + part.first_row + tf.range(part.rows)
        table = checked_table(table, salted_rows, part.urls[0])
        fetched = []
        for served in self._fields.served:
            starts, sizes = column(table, served, START), column(table, served, SIZE)
            size = starts[-1] + sizes[-1] - starts[0]
            # No read can be empty. The file's first byte stands in, and is never used.
            start = tf.minimum(size, 1) * starts[0]
            fetched.append(read_range(part.urls[served.index + 1], start, tf.maximum(size, 1)))
        return tf.data.Dataset.zip(tf.data.Dataset.from_tensors((part.urls, table)), *fetched)

    def check_values(self, urls_and_table: tuple[tf.Tensor, tf.Tensor], *fetched: tf.Tensor) -> Raw:
        urls, table = urls_and_table
        raw = []
        for served, data in zip(self._fields.served, fetched, strict=True):
            stored = served.stored
            if stored.row_bytes:
                values = tf.reshape(from_bytes(data, stored.dtype), (-1, *stored.shape))
            else:
                starts = column(table, served, START)
                values = tf.strings.substr(data, starts - starts[0], column(table, served, SIZE))
            raw.append(checked_raw(served, values, table, urls[served.index + 1]))
        return tuple(raw)
