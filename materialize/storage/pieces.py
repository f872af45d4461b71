"""A piece is some neighbouring samples of a shard, which a loader fetches together.

It is a pack where the shard is packed, and otherwise a range of each of the shard's files.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from materialize.errors import CorruptCacheError
from materialize.schema.fields import Schema
from materialize.storage.access import Fill
from materialize.storage.block import REMEDY, BlockReader, Span
from materialize.storage.packed import PackedStore, packing_of
from materialize.storage.packs import values_in
from materialize.storage.stores import Store
from materialize.storage.table import SIZE, START, Columns, Table

PIECE_BYTES = 2 << 20
# A large batch of small samples holds a piece for each of its rows.
_MOST_PIECE_ROWS = 256
# A request costs as much as a megabyte, so the table and small fields are fetched in pages, which
# serve many pieces.
_PAGE_BYTES, _REMEMBERED_PAGES = 64 << 10, 512


def piece_edges(span: Span) -> Table:
    """The first row of each piece of the span's whole shard, and then its number of rows."""
    if packing := packing_of(span):
        return packing.row_edges()
    rows = span.block.rows
    step = min(max(PIECE_BYTES * rows // max(span.block.bytes, 1), 1), _MOST_PIECE_ROWS)
    return np.append(np.arange(0, rows, step), rows)


class Piece:
    """Its bytes in memory, which a `BlockReader` can take for the shard's files."""

    def __init__(self) -> None:
        # For each file, where each of its ranges starts, and their bytes.
        self.ranges: dict[str, list[tuple[int, memoryview]]] = {}

    def add(self, name: str, start: int, data: memoryview) -> None:
        self.ranges.setdefault(name, []).append((start, data))

    def open(self, store: Store, name: str) -> Fill:
        def fill(start: int, buffer: memoryview) -> bool:
            for first, data in self.ranges[name]:
                if 0 <= start - first <= len(data) - len(buffer):
                    buffer[:] = data[start - first : start - first + len(buffer)]
                    return True
            return False

        return fill

    def close(self) -> None:
        """It holds no file."""


class Fetcher:
    """Fetches some fields of any piece. Threads may share it. Whoever reads a value checks it."""

    def __init__(self, schema: Schema, fields: Sequence[int]) -> None:
        self._schema, self._columns, self._fields = schema, Columns(schema), fields
        self._page: Callable[..., bytes] = functools.lru_cache(_REMEMBERED_PAGES)(_page)

    def fetch(self, span: Span, number: int, low: int, high: int) -> Piece:
        """The piece of that number, which has the rows from `low` up to `high`."""
        piece, block, pack = Piece(), span.block, None
        row_bytes = self._columns.row_bytes
        start, size = block.table_offset + low * row_bytes, (high - low) * row_bytes
        if packing := packing_of(span):
            assert isinstance(span.store, PackedStore)
            pack = span.store.fetch_pack(block, packing, number)
            piece.add(block.table, start, memoryview(pack)[packing.header_bytes :][:size])
        else:
            piece.add(block.table, start, self._range(span, block.table, start, size))
        reader = BlockReader(span, self._schema, self._columns, piece)
        ends = reader.rows([low, high - 1]).table
        for field in self._fields:
            first, last = ends[:, self._columns.of[field]].tolist()
            name, start = block.fields[field], first[START]
            size = last[START] + last[SIZE] - start
            if not 0 <= start <= start + size <= block.files[name].size:
                raise CorruptCacheError(f"{span.url(block.table)} points outside {name}. {REMEDY}")
            if pack:
                piece.add(name, start, values_in(pack, field, start, size))
            else:
                piece.add(name, start, self._range(span, name, start, size))
        return piece

    def _range(self, span: Span, name: str, start: int, size: int) -> memoryview:
        try:
            if size > _PAGE_BYTES // 2:
                return memoryview(span.store.read_range(name, start, start + size))
            numbers = range(start // _PAGE_BYTES, -(-(start + size) // _PAGE_BYTES))
            pages = b"".join(self._page(span.store, name, number) for number in numbers)
        except FileNotFoundError:
            raise CorruptCacheError(f"{span.url(name)} is missing. {REMEDY}") from None
        return memoryview(pages[start % _PAGE_BYTES : start % _PAGE_BYTES + size])


def _page(store: Store, name: str, number: int) -> bytes:
    return store.read_range(name, number * _PAGE_BYTES, (number + 1) * _PAGE_BYTES)
