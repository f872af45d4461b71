"""Puts the served samples in the graph itself, laid out as one block, for `in_memory=True`."""

from collections.abc import Iterator
from typing import NamedTuple

import humanfriendly
import numpy as np
import tensorflow as tf

from materialize.errors import UsageError
from materialize.reading.fields import ServedField, ServedFields
from materialize.reading.mapped import exact_row_groups, group_rows
from materialize.reading.rows import (
    FileLayout,
    OpenBlock,
    OpenFile,
    Raw,
    RowGroups,
    file_layouts,
    take_rows,
)
from materialize.sampling.indices import Positions
from materialize.sampling.order import Order
from materialize.storage.block import BlockReader, Span
from materialize.storage.files import round_up
from materialize.storage.sizes import decoded_sample_bytes
from materialize.storage.table import CHECK, GUARD, SIZE, START, Table, fingerprint, guards

# A serialized graph cannot pass 2 GiB. The rest is left for the user's own pipeline.
GRAPH_BYTES = 2_000_000_000


class _Wanted(NamedTuple):
    """The rows of a span that go into the graph."""

    span: Span
    table: Table


class EmbeddedReader:
    def __init__(
        self, fields: ServedFields, spans: list[Span], kept: Positions | None, order: Order
    ) -> None:
        """Reads and checks the samples at the sorted positions `kept`, or all of them.

        `order` must give positions among those samples.
        """
        self._fields, self._order = fields, order
        sample_bytes = decoded_sample_bytes(fields.schema, spans)
        self._group_rows = group_rows(order.epochs.options, sample_bytes)
        wanted = self._wanted_rows(spans, kept)
        table = np.concatenate([part.table for part in wanted])
        contents = [self._read_field(served, wanted) for served in fields.served]
        for served in fields.served:
            entries = table[:, served.columns]
            entries[:, START] = entries[:, SIZE].cumsum() - entries[:, SIZE]
        table[:, GUARD] = guards(table, 0, 0)
        pairs = zip(file_layouts(fields), [bytearray(table), *contents], strict=True)
        self._block = OpenBlock([_constant(*pair) for pair in pairs], salt=0, table_row=0)

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        def fetch(positions: tf.Tensor) -> Raw:
            return take_rows(self._fields, [self._block], None, positions)

        return exact_row_groups(self._order, seed, fetch, self._group_rows)

    def _wanted_rows(self, spans: list[Span], kept: Positions | None) -> list[_Wanted]:
        """Reads only tables, so that too many samples are refused before any is read."""
        wanted, total = [], self._order.graph_bytes
        size_columns = [served.columns.start + SIZE for served in self._fields.served]
        for span, rows in _rows_by_span(spans, kept):
            parts = []
            for table in self._table_rows(span, rows):
                total += table.nbytes + int(table[:, size_columns].sum())
                if total > GRAPH_BYTES:
                    raise UsageError(
                        "in_memory=True puts the samples in the graph, and they pass its limit of "
                        f"{humanfriendly.format_size(GRAPH_BYTES)}. Serve fewer samples or "
                        "fields=, or put the cache where the worker can read it."
                    )
                parts.append(table)
            wanted.append(_Wanted(span, np.concatenate(parts)))
        return wanted

    def _table_rows(self, span: Span, rows: Positions | None) -> Iterator[Table]:
        with BlockReader(span, self._fields.schema) as reader:
            for first_row, table in reader.tables():
                if rows is None:
                    yield table
                else:
                    low, high = np.searchsorted(rows, [first_row, first_row + len(table)])
                    yield table[rows[low:high] - first_row]

    def _read_field(self, served: ServedField, wanted: list[_Wanted]) -> bytearray:
        content = bytearray()
        for span, table in wanted:
            name = span.block.fields[served.index]
            entries = table[:, served.columns][:, [START, SIZE, CHECK]]
            with BlockReader(span, self._fields.schema) as reader:
                file, file_size = reader.file(name), span.block.files[name].size
                for start, size, check in entries.tolist():
                    if not 0 <= start <= file_size - size:
                        raise reader.damaged(span.block.table, f"points outside {name}")
                    file.seek(start)
                    value = file.read(size)
                    if fingerprint(value) != check:
                        raise reader.damaged(name, "fails its checksum")
                    content += value
        return content


def _rows_by_span(
    spans: list[Span], kept: Positions | None
) -> Iterator[tuple[Span, Positions | None]]:
    """Each span that has kept samples, with their rows in its block. None stands for all."""
    first = 0
    for span in spans:
        if kept is None:
            yield span, None
            continue
        low, high = np.searchsorted(kept, [first, first + span.rows])
        if low < high:
            yield span, kept[low:high].astype(np.int64) - first + span.low
        first += span.rows


def _constant(layout: FileLayout, content: bytearray) -> OpenFile:
    content += bytes(round_up(len(content), layout.row_bytes) - len(content))
    rows = np.frombuffer(content, layout.dtype.as_numpy_dtype).reshape(-1, *layout.row_shape)
    with tf.device("CPU"):
        return OpenFile(tf.constant(rows), "The copy in the graph")
