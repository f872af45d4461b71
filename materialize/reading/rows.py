"""Groups of rows, which every reader hands on: taking them out of open files, and checking them.

A group is raw: one entry for each served field. A field of fixed size, or of one string, is
already its tensor. Any other is a pair: each sample's bytes as a string, and its shape.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from materialize.reading.fields import ServedField, ServedFields
from materialize.schema.fields import Field, Schema
from materialize.storage.block import REMEDY, Span, sample_bytes
from materialize.storage.files import LINE
from materialize.storage.table import AFTER, CHECK, GUARD, SHAPE, SIZE, START

Raw = tuple[Any, ...]

# Values of varying size pass through a protocol buffer. One of 2 GiB would crash the process.
MAX_VARYING_BYTES = 2**31 - 2**20


class RowGroups(NamedTuple):
    """The rows of one iteration, in order. No batch has rows of two groups."""

    # One element for each group: its raw rows, or what `fetch` turns into them.
    dataset: tf.data.Dataset
    # If given, it runs for several groups at once, in the same step as their decoding.
    fetch: Callable[..., Raw] | None = None
    are_batches: bool = False


class Fetcher(NamedTuple):
    """Gives any raw rows: `fetch(positions, the one element of files, or None)`."""

    fetch: Callable[[tf.Tensor, Any], Raw]
    files: tf.data.Dataset | None = None


def require(condition: tf.Tensor, *message: Any) -> Any:
    """Ops made inside this context run only if `condition` holds."""
    # tf.debugging.Assert would add a conditional, which costs more than it saves here.
    check = tf.raw_ops.Assert(condition=condition, data=list(message), summarize=8)
    return tf.control_dependencies([check])


def column(table: tf.Tensor, served: ServedField, which: int) -> tf.Tensor:
    return table[:, served.columns.start + which]


def checked_table(table: tf.Tensor, salted_rows: tf.Tensor, url: Any) -> tf.Tensor:
    """`url` names the file, or the file of each row."""
    intact = hashes_of(table[:, AFTER:]) + salted_rows == table[:, GUARD]
    return _checked(table, intact, url)


def checked_raw(
    served: ServedField,
    values: tf.Tensor,
    table: tf.Tensor,
    url: Any,
    hashes: tf.Tensor | None = None,
) -> Any:
    """A field's entry in a raw group, from the values that were fetched for these table rows."""
    if hashes is None:
        hashes = hashes_of(values)
    intact = hashes == column(table, served, CHECK)
    values = _checked(values, intact, url)
    if served.is_stored_plain:
        values.set_shape((None, *served.stored.shape))
        return values
    return values, table[:, served.columns.start + SHAPE : served.columns.stop]


def reordered(raw: Raw, order: tf.Tensor) -> Raw:
    return tuple(tf.nest.map_structure(lambda values: tf.gather(values, order), raw))


def from_bytes(data: tf.Tensor, dtype: str) -> tf.Tensor:
    """`decode_raw` for every dtype."""
    if dtype in ("uint32", "uint64"):
        return tf.bitcast(tf.io.decode_raw(data, dtype[1:]), dtype)
    return tf.io.decode_raw(data, dtype)


def hashes_of(values: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(values), tf.int64)


def _checked(values: tf.Tensor, intact: tf.Tensor, url: Any) -> tf.Tensor:
    is_for_each_row = getattr(url, "shape", ()) != ()
    if is_for_each_row:
        url = tf.gather(url, tf.argmin(tf.cast(intact, tf.int32)))
    with require(tf.reduce_all(intact), url, f"fails its checksum. {REMEDY}"):
        return tf.identity(values)


class FileLayout(NamedTuple):
    """How to see one of a block's files as a tensor of rows."""

    # Its place among the block's files: 0 is the table, and the fields follow.
    slot: int
    dtype: tf.DType
    row_shape: tuple[Any, ...]
    row_bytes: int

    def name_in(self, span: Span) -> str:
        return (span.block.table, *span.block.fields)[self.slot]

    def shape_in(self, span: Span) -> tuple[int, ...]:
        return (span.block.files[self.name_in(span)].size // self.row_bytes, *self.row_shape)


class OpenFile(NamedTuple):
    rows: tf.Tensor
    # A string, or a tensor of one.
    url: Any


class OpenBlock(NamedTuple):
    # The table, and then the file of each served field.
    files: list[OpenFile]
    salt: Any
    # The row of its file at which the table starts.
    table_row: Any


def file_layouts(fields: ServedFields) -> list[FileLayout]:
    """The files to open, in the order of `OpenBlock.files`."""
    columns = fields.columns
    table = FileLayout(0, tf.int64, (columns.width,), columns.row_bytes)
    return [table, *map(_layout, fields.served)]


def served_bytes(fields: ServedFields, spans: list[Span]) -> int:
    """About how much is read for a sample. Fields that vary in size count all or not at all."""
    return stored_bytes_of([served.field for served in fields.served], fields.schema, spans)


def stored_bytes_of(fields: Sequence[Field], schema: Schema, spans: list[Span]) -> int:
    """The same for any fields of the schema. Seeded orders in blocks rest on this number."""
    fixed = sum(field.stored.row_bytes for field in fields)
    if all(field.stored.row_bytes for field in fields):
        return fixed
    all_fixed = sum(field.stored.row_bytes for field in schema.fields)
    return fixed + max(sample_bytes(spans) - all_fixed, 1)


def _layout(served: ServedField) -> FileLayout:
    stored, slot = served.stored, served.index + 1
    if stored.row_bytes:
        return FileLayout(slot, tf.as_dtype(stored.dtype), stored.shape, stored.row_bytes)
    return FileLayout(slot, tf.uint8, (LINE,), LINE)


def take_rows(
    fields: ServedFields, blocks: Sequence[OpenBlock], which: tf.Tensor | None, rows: tf.Tensor
) -> Raw:
    """Reads and checks `rows[i]` of `blocks[which[i]]`. With one block, `which` is None."""
    source = _OneBlock(blocks[0]) if which is None else _ManyBlocks(blocks, which)
    table_rows = rows + source.of_each_row(lambda block: block.table_row, tf.int64)
    salted_rows = rows + source.of_each_row(lambda block: block.salt, tf.int64)
    table = source.take(0, tf.gather, table_rows)
    table = checked_table(table, salted_rows, _urls(source, 0))
    numbered = enumerate(fields.served, 1)
    return tuple(_take_field(source, file, served, table) for file, served in numbered)


class _OneBlock:
    def __init__(self, block: OpenBlock) -> None:
        self._block = block

    def of_each_row(self, pick: Callable[[OpenBlock], Any], dtype: tf.DType) -> Any:
        return pick(self._block)

    def take(self, file: int, read: Callable[..., tf.Tensor], *indices: tf.Tensor) -> tf.Tensor:
        return read(self._block.files[file].rows, *indices)

    def largest_total(self, sizes: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(sizes)


class _ManyBlocks:
    """Sorts rows by their block, reads each block's, and puts them back in order.

    That is the fastest way for small rows in a few blocks. mapped.py has the way for the rest.
    """

    def __init__(self, blocks: Sequence[OpenBlock], which: tf.Tensor) -> None:
        self._blocks, self._which = blocks, which
        self._places = self._by_block(tf.range(tf.size(which)))

    def of_each_row(self, pick: Callable[[OpenBlock], Any], dtype: tf.DType) -> Any:
        return tf.gather(tf.constant([*map(pick, self._blocks)], dtype), self._which)

    def take(self, file: int, read: Callable[..., tf.Tensor], *indices: tf.Tensor) -> tf.Tensor:
        requests = zip(self._blocks, *map(self._by_block, indices), strict=True)
        parts = [read(block.files[file].rows, *own) for block, *own in requests]
        return tf.dynamic_stitch(self._places, parts)

    def largest_total(self, sizes: tf.Tensor) -> tf.Tensor:
        """The most that any one block is asked for."""
        return tf.reduce_max(tf.math.unsorted_segment_sum(sizes, self._which, len(self._blocks)))

    def _by_block(self, values: tf.Tensor) -> Any:
        return tf.dynamic_partition(values, self._which, len(self._blocks))


def _urls(source: _OneBlock | _ManyBlocks, file: int) -> Any:
    return source.of_each_row(lambda block: block.files[file].url, tf.string)


def _take_field(
    source: _OneBlock | _ManyBlocks, file: int, served: ServedField, table: tf.Tensor
) -> Any:
    starts = column(table, served, START)
    if served.stored.row_bytes:
        values = source.take(file, tf.gather, starts // served.stored.row_bytes)
        return checked_raw(served, values, table, _urls(source, file))
    sizes = sizes_that_fit(served, column(table, served, SIZE), source.largest_total)
    values = source.take(file, strings, starts, sizes)
    return checked_raw(served, values, table, _urls(source, file))


def sizes_that_fit(
    served: ServedField, sizes: tf.Tensor, largest_total: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Fails in the graph if one call of `strings` would be asked for too much."""
    # A value may bring a part of a line at each end.
    fits = largest_total(sizes + 2 * LINE) <= MAX_VARYING_BYTES
    with require(fits, f"One batch of field {served.name} would pass 2 GiB. Lower batch_size."):
        return tf.identity(sizes)


def strings(lines: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Gathers the lines that the values touch, and cuts the values out of them as strings."""
    line_count = tf.shape(lines, tf.int64)[0]
    # Clipped, so that a forged table cannot ask for more than the file holds.
    first_lines = tf.clip_by_value(starts // LINE, 0, line_count)
    end_lines = tf.clip_by_value((starts + sizes + LINE - 1) // LINE, 0, line_count)
    touched = tf.ragged.range(first_lines, end_lines)
    # No op turns bytes into a string, but they are the tail of their serialized tensor.
    text = tf.io.serialize_tensor(tf.gather(lines, touched.values))
    header_bytes = tf.cast(tf.strings.length(text), tf.int64) - touched.row_splits[-1] * LINE
    offsets = header_bytes + touched.row_starts() * LINE + starts % LINE
    return tf.strings.substr(text, offsets, sizes)
