"""Reads any samples as checked NumPy values, without TensorFlow."""

import bisect
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.reading.arrays_files import Files, OpenedFiles, damaged
from materialize.reading.arrays_text import comparable, comparable_value
from materialize.schema.fields import Schema, numpy_dtype
from materialize.schema.tree import FIELD, Tree
from materialize.schema.values import decode
from materialize.storage.block import Span
from materialize.storage.table import CHECK, GUARD, SHAPE, SIZE, START, Columns, fingerprint

# One row of a block's table.
_Entries = tuple[int, ...]


class _Rows(NamedTuple):
    """Some rows of one block."""

    span: Span
    numbers: list[int]
    entries: list[_Entries]


class ArrayReader:
    """A position counts the samples of `spans`, end to end. A field is given by its number.

    It works in plain Python, since a shuffled batch of a large cache has only a row or two in each
    block, and NumPy's calls would cost more than they save.
    """

    def __init__(self, schema: Schema, spans: list[Span], files: Files | None = None) -> None:
        self.schema, self.spans, self.columns = schema, spans, Columns(schema)
        self.ends = list(itertools.accumulate(span.rows for span in spans))
        self._files = files or OpenedFiles()
        self._table_row = struct.Struct(f"<{self.columns.width}q")
        # 0 for a field whose stored bytes are not simply a row of its array.
        self._row_bytes = [0 if field.codec else field.row_bytes for field in schema.fields]
        self._dtypes = [numpy_dtype(field.dtype) for field in schema.fields]

    def sample(self, position: int) -> Any:
        span_number = bisect.bisect_right(self.ends, position)
        span = self.spans[span_number]
        rows = self._rows(span, [position - self.ends[span_number] + span.high])
        leaves: list[Any] = []
        for field, size in enumerate(self._row_bytes):
            if size:
                buffer = bytearray(size)
                self._read_values(rows, field, [memoryview(buffer)])
                shape: Any = self.schema.fields[field].shape
                leaves.append(np.ndarray(shape, self._dtypes[field], buffer)[()])
            else:
                leaves.extend(map(comparable_value, self._read_and_decode(rows, field)))
        return self.schema.tree.pack(leaves)

    def samples(self, positions: list[int]) -> list[Any]:
        """Each sample on its own. The values of a field are rows of one array."""
        return list(_unstacked(self.schema.tree, self._all_fields(positions), len(positions)))

    def batch(self, positions: list[int]) -> Any:
        """One array for each field, in the structure of a sample."""
        return self.schema.tree.pack(self._all_fields(positions))

    def _all_fields(self, positions: list[int]) -> Iterator[NDArray[Any]]:
        fields = self.schema.fields
        return map(comparable, fields, self.stacked(positions, range(len(fields))))

    def stacked(self, positions: list[int], fields: Sequence[int]) -> list[NDArray[Any]]:
        """One array for each of `fields`. No other field is read."""
        arrays = [self.empty(field, len(positions)) for field in fields]
        for rows, places in self._rows_by_block(positions):
            for field, array in zip(fields, arrays, strict=True):
                if self._row_bytes[field]:
                    self._read_in_place(rows, field, array, places)
                else:
                    values = self._read_and_decode(rows, field)
                    for place, value in zip(places, values, strict=True):
                        array[place] = value
        return arrays

    def empty(self, field: int, count: int) -> NDArray[Any]:
        """Room for `count` values. Where their shape varies, each is an array of its own."""
        kind = self.schema.fields[field]
        if kind.varies:
            return np.empty(count, object)
        shape: Any = (count, *kind.shape)
        return np.empty(shape, self._dtypes[field])

    def _rows_by_block(self, positions: list[int]) -> Iterator[tuple[_Rows, list[int]]]:
        """Yields rows in the order of the files, with the place that each has in `positions`."""
        places = sorted(range(len(positions)), key=positions.__getitem__)
        ordered = [positions[place] for place in places]
        low = 0
        while low < len(ordered):
            span_number = bisect.bisect_right(self.ends, ordered[low])
            span, end = self.spans[span_number], self.ends[span_number]
            high = bisect.bisect_left(ordered, end, low)
            shift = span.high - end
            numbers = [position + shift for position in ordered[low:high]]
            yield self._rows(span, numbers), places[low:high]
            low = high

    def _rows(self, span: Span, numbers: list[int]) -> _Rows:
        """Reads and checks those rows of the block's table."""
        block, size = span.block, self._table_row.size
        buffer = memoryview(bytearray(size))
        guarded = buffer[8:]
        reads = [(block.table_offset + number * size, buffer) for number in numbers]
        table = []
        for number, _ in zip(numbers, self._files.fill(span, block.table, reads), strict=True):
            entries = self._table_row.unpack(buffer)
            # As in storage.table.guards, where the sum wraps around.
            if (fingerprint(guarded) + block.salt + number - entries[GUARD]) % 2**64:
                raise damaged(span, block.table, "has a damaged row table")
            table.append(entries)
        return _Rows(span, numbers, table)

    def _read_in_place(
        self, rows: _Rows, field: int, array: NDArray[Any], places: list[int]
    ) -> None:
        size, memory = self._row_bytes[field], array.ravel().view(np.uint8).data
        self._read_values(rows, field, [memory[at * size : (at + 1) * size] for at in places])

    def _read_and_decode(self, rows: _Rows, field: int) -> Iterator[Any]:
        span, columns = rows.span, self.columns.of[field]
        sizes = [entries[columns.start + SIZE] for entries in rows.entries]
        if min(sizes) < 0 or max(sizes) > span.block.files[span.block.fields[field]].size:
            raise damaged(span, span.block.table, "has a damaged row table")
        buffers = [memoryview(bytearray(size)) for size in sizes]
        self._read_values(rows, field, buffers)
        for entries, buffer in zip(rows.entries, buffers, strict=True):
            try:
                yield decode(self.schema.fields[field], entries[columns][SHAPE:], buffer)
            except ValueError:
                raise damaged(span, span.block.table, "has impossible shapes") from None

    def _read_values(self, rows: _Rows, field: int, buffers: list[memoryview]) -> None:
        """Fills a buffer for each row, and checks it."""
        span, first_column = rows.span, self.columns.of[field].start
        name = span.block.fields[field]
        starts = [entries[first_column + START] for entries in rows.entries]
        if min(starts) < 0 or max(starts) > span.block.files[name].size:
            raise damaged(span, span.block.table, f"points outside {name}")
        filled = self._files.fill(span, name, zip(starts, buffers, strict=True))
        for number, entries, buffer in zip(rows.numbers, rows.entries, filled, strict=True):
            if fingerprint(buffer) != entries[first_column + CHECK]:
                raise damaged(span, name, f"fails its checksum at row {number}")


def _unstacked(tree: Tree, fields: Iterator[NDArray[Any]], count: int) -> Iterator[Any]:
    """Nests each sample's values. It walks the tree once, where `Tree.pack` would for each."""
    if tree.kind == "field":
        return iter(next(fields))
    children = [_unstacked(child, fields, count) for child in tree.children]
    items = zip(*children, strict=False) if children else itertools.repeat((), count)
    if tree.kind == "tuple":
        return items
    if tree.kind == "dict":
        return (dict(zip(tree.keys, values, strict=False)) for values in items)
    one_level = Tree(tree.kind, tree.keys, (FIELD,) * len(children), tree.name)
    return map(one_level.pack, items)
