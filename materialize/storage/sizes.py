"""How large samples are as they are stored, and once they are decoded."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.schema.fields import Schema
from materialize.storage.block import BlockReader, Span, rows_at, sample_bytes
from materialize.storage.table import SHAPE, SIZE, raw_sizes

# An estimate reads this many rows from each of this many spans.
_SAMPLED_ROWS, _SAMPLED_SPANS = 1024, 4


class FieldSize(NamedTuple):
    name: str
    # Empty if it has none.
    codec: str
    # Bytes over all the samples: on disk, and as they would be without the codec.
    stored: int
    raw: int


def field_sizes(schema: Schema, spans: list[Span]) -> list[FieldSize]:
    """Reads the row tables, unless the schema alone tells. Never reads a value."""
    if all(field.row_bytes for field in schema.fields):
        rows = sum(span.rows for span in spans)
        stored = [rows * field.row_bytes for field in schema.fields]
        raw = [rows * field.decoded.row_bytes for field in schema.fields]
    else:
        stored, raw = _sizes_in_tables(schema, spans)
    columns = zip(schema.tree.names(), schema.fields, stored, raw, strict=True)
    return [FieldSize(name, field.codec, *sizes) for name, field, *sizes in columns]


def _sizes_in_tables(schema: Schema, spans: list[Span]) -> tuple[list[int], list[int]]:
    stored = np.zeros(len(schema.fields), np.int64)
    raw = np.zeros(len(schema.fields), np.int64)
    for span in spans:
        with BlockReader(span, schema) as reader:
            for _, table in reader.tables():
                stored += table[:, reader.columns.every(SIZE)].sum(0)
                raw += raw_sizes(schema, table).sum(0)
    return stored.tolist(), raw.tolist()


def shapes_at(
    schema: Schema, spans: list[Span], positions: NDArray[np.int64], field: int
) -> NDArray[np.int64]:
    """One field's shape in the samples at these positions. Reads only the row tables."""
    rank = len(schema.fields[field].shape)
    shapes = np.empty((len(positions), rank), np.int64)
    for span, groups in rows_at(spans, positions):
        with BlockReader(span, schema) as reader:
            for numbers, places in groups:
                entries = reader.rows(numbers).table[:, reader.columns.of[field]]
                shapes[places] = entries[:, SHAPE : SHAPE + rank]
    return shapes


def decoded_sample_bytes(schema: Schema, spans: list[Span]) -> int:
    """About how much memory a sample takes once it is read. A mask may grow a thousandfold."""
    encoded = [field for field in schema.fields if field.codec]
    if all(field.decoded.row_bytes for field in encoded):
        growth = sum(field.decoded.row_bytes - field.row_bytes for field in encoded)
        return sample_bytes(spans) + growth
    spread = spans[:: len(spans) // _SAMPLED_SPANS + 1]
    sampled = [span._replace(high=min(span.high, span.low + _SAMPLED_ROWS)) for span in spread]
    _, raw = _sizes_in_tables(schema, sampled)
    rows = sum(span.rows for span in sampled)
    return max(sum(raw) // max(rows, 1), sample_bytes(spans))
