"""Puts the served samples in the graph itself, laid out as one block, for `in_memory=True`."""

import itertools
from collections.abc import Callable, Iterator

import humanfriendly
import numpy as np
import tensorflow as tf

from materialize.errors import UsageError
from materialize.reading.fields import ServedField, ServedFields
from materialize.reading.mapped import exact_row_groups, group_rows, samples_of_groups
from materialize.reading.rows import (
    Fetcher,
    FileLayout,
    OpenBlock,
    OpenFile,
    RowGroups,
    file_layouts,
    take_rows,
)
from materialize.sampling.indices import Positions
from materialize.sampling.order import Order
from materialize.schema.fields import Schema
from materialize.storage.block import BlockReader, Rows, Span, rows_at
from materialize.storage.files import round_up
from materialize.storage.sizes import decoded_sample_bytes
from materialize.storage.table import GUARD, SIZE, START, guards

# A serialized graph cannot pass 2 GiB. The rest is left for the user's own pipeline.
GRAPH_BYTES = 2_000_000_000


class EmbeddedReader:
    def __init__(
        self, fields: ServedFields, spans: list[Span], kept: Positions | None, order: Order
    ) -> None:
        """Reads and checks the samples at the sorted positions `kept`, or all of them.

        `order` must give positions among those samples.
        """
        self._fields, self._order = fields, order
        sample_bytes = decoded_sample_bytes(fields.schema, spans) + fields.added_bytes
        self._group_rows = group_rows(order.epochs.options, sample_bytes)
        wanted = self._wanted_rows(spans, kept)
        table = np.concatenate([rows.table for _, rows in wanted])
        contents = [self._read_field(served, wanted) for served in fields.served]
        for served in fields.served:
            entries = table[:, served.columns]
            entries[:, START] = entries[:, SIZE].cumsum() - entries[:, SIZE]
        table[:, GUARD] = guards(table, 0, 0)
        pairs = zip(file_layouts(fields), [bytearray(table), *contents], strict=True)
        self._block = OpenBlock([_constant(*pair) for pair in pairs], salt=0, table_row=0)

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        return exact_row_groups(self._order, seed, self.fetcher(), self._group_rows)

    def samples(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        return samples_of_groups(self._order, self._group_rows)

    def fetcher(self) -> Fetcher:
        return Fetcher(lambda positions, _: take_rows(self._fields, [self._block], None, positions))

    def _wanted_rows(self, spans: list[Span], kept: Positions | None) -> list[tuple[Span, Rows]]:
        """Reads only tables, so that too many samples are refused before any is read."""
        wanted, total = [], self._order.graph_bytes
        size_columns = [served.columns.start + SIZE for served in self._fields.served]
        for span, rows in _rows_of(self._fields.schema, spans, kept):
            total += rows.table.nbytes + int(rows.table[:, size_columns].sum())
            if total > GRAPH_BYTES:
                raise UsageError(
                    "in_memory=True, or with_fields of a remote cache, puts samples in the graph, "
                    "and these pass its limit of "
                    f"{humanfriendly.format_size(GRAPH_BYTES)}. Serve fewer samples or "
                    "fields=, or put the cache where the worker can read it."
                )
            wanted.append((span, rows))
        return wanted

    def _read_field(self, served: ServedField, wanted: list[tuple[Span, Rows]]) -> bytearray:
        content = bytearray()
        for span, parts in itertools.groupby(wanted, lambda part: part[0]):
            with BlockReader(span, self._fields.schema) as reader:
                for _, rows in parts:
                    for value in reader.values(rows, served.index):
                        content += value
        return content


def _rows_of(
    schema: Schema, spans: list[Span], kept: Positions | None
) -> Iterator[tuple[Span, Rows]]:
    if kept is not None:
        for span, found in rows_at(spans, kept.astype(np.int64)):
            with BlockReader(span, schema) as reader:
                yield from ((span, reader.rows(numbers)) for numbers, _ in found)
        return
    for span in spans:
        with BlockReader(span, schema) as reader:
            for first, table in reader.tables():
                yield span, Rows(np.arange(first, first + len(table)), table, is_run=True)


def _constant(layout: FileLayout, content: bytearray) -> OpenFile:
    content += bytes(round_up(len(content), layout.row_bytes) - len(content))
    rows = np.frombuffer(content, layout.dtype.as_numpy_dtype).reshape(-1, *layout.row_shape)
    with tf.device("CPU"):
        return OpenFile(tf.constant(rows), "The copy in the graph")
