"""Finds a field by its name, and reads it for very many samples at once."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.reading.arrays import ArrayReader
from materialize.reading.arrays_files import damaged
from materialize.reading.arrays_text import comparable
from materialize.sampling.indices import Indices
from materialize.schema.fields import Field, Schema
from materialize.storage.block import BlockReader, Span
from materialize.storage.table import CHECK, SIZE, START, Table, fingerprints

# Small values are cheaper to read in long runs than one by one, even if most are not wanted.
_SMALL_VALUE_BYTES = 512
_SPARSEST_SCAN = 8
_LONGEST_READ = 4 << 20
_STEP_ROWS = 4096


def field_number(schema: Schema, name: Any) -> int:
    for position in schema.tree.positions(name):
        return position
    raise UsageError(f"There is no field {name!r}. Name one of {schema.tree.names()}.")


def refuse_as_label(schema: Schema, name: Any, option: str) -> None:
    """Refuses to group samples by a field such as the image, before all of it is read."""
    field = schema.fields[field_number(schema, name)]
    if field.varies or len(field.shape) > 1:
        raise UsageError(
            f"{option}={name!r} needs a field with one value for each sample, or a row of a fixed "
            f"length such as a one-hot label, but that field is {field}."
        )


def read_column(reader: ArrayReader, field: int, positions: Indices) -> NDArray[Any]:
    """One field of the samples at `positions`, stacked."""
    column = reader.empty(field, len(positions))
    places = np.argsort(positions, kind="stable")
    ordered = positions[places]
    edges = np.searchsorted(ordered, [0, *reader.ends]).tolist()
    is_small = _is_small_and_plain(reader.schema.fields[field])
    for span, end, low, high in zip(reader.spans, reader.ends, edges, edges[1:], strict=False):
        if low == high:
            continue
        wanted = ordered[low:high]
        is_dense = wanted[-1] - wanted[0] < _SPARSEST_SCAN * len(wanted)
        if is_small and is_dense:
            rows = wanted + (span.high - end)
            _scan(reader.schema, span, field, rows, column, places[low:high])
        else:
            _pick(reader, field, wanted, column, places[low:high])
    return comparable(reader.schema.fields[field], column)


def _is_small_and_plain(field: Field) -> bool:
    if field.codec:
        return False
    is_one_string = field.dtype == "string" and not field.shape
    return is_one_string or 0 < field.row_bytes <= _SMALL_VALUE_BYTES


def _pick(
    reader: ArrayReader, field: int, positions: Indices, column: NDArray[Any], places: Indices
) -> None:
    """Reads the values one by one."""
    value_bytes = max(column[:1].nbytes, 1)
    step = min(_LONGEST_READ // value_bytes + 1, _STEP_ROWS)
    for start in range(0, len(positions), step):
        (values,) = reader.stacked(positions[start : start + step].tolist(), [field])
        column[places[start : start + step]] = values


def _scan(
    schema: Schema, span: Span, field: int, rows: Indices, column: NDArray[Any], places: Indices
) -> None:
    """Reads through the block from the first of the sorted `rows` to the last."""
    name = span.block.fields[field]
    with BlockReader(span._replace(low=int(rows[0]), high=int(rows[-1]) + 1), schema) as block:
        for first_row, table in block.tables():
            low, high = np.searchsorted(rows, [first_row, first_row + len(table)])
            if low == high:
                continue
            entries = table[rows[low:high] - first_row, block.columns.of[field]]
            values = _read_values(span, name, block.file(name), entries)
            wrong = entries[:, CHECK] != fingerprints(values)
            if wrong.any():
                raise damaged(span, name, f"fails its checksum at row {rows[low + wrong.argmax()]}")
            try:
                column[places[low:high]] = _stacked(values, column)
            except ValueError:
                raise damaged(span, span.block.table, "has impossible shapes") from None


def _read_values(span: Span, name: str, file: IO[bytes], entries: Table) -> list[bytes]:
    starts, ends = entries[:, START], entries[:, START] + entries[:, SIZE]
    first, last = int(starts.min()), int(ends.max())
    if first < 0 or max(last, starts.max()) > span.block.files[name].size:
        raise damaged(span, span.block.table, f"points outside {name}")
    if last - first > _LONGEST_READ:
        ranges = zip(starts.tolist(), ends.tolist(), strict=True)
        return [_read(file, start, end) for start, end in ranges]
    data = _read(file, first, last)
    ranges = zip((starts - first).tolist(), (ends - first).tolist(), strict=True)
    return [data[start:end] for start, end in ranges]


def _read(file: IO[bytes], start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _stacked(values: list[bytes], column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype == object:
        return np.fromiter(values, object, len(values))
    return np.frombuffer(b"".join(values), column.dtype).reshape(len(values), *column.shape[1:])
