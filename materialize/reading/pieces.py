"""Reads NumPy samples that cannot be mapped, out of pieces that threads fetch ahead."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import CorruptCacheError
from materialize.reading.arrays import ArrayReader
from materialize.reading.buffers import Buffers
from materialize.sampling.indices import Indices
from materialize.sampling.numpy_order import Stretches
from materialize.schema.fields import Schema
from materialize.storage.block import BlockReader, Numbers, Span
from materialize.storage.mirror import Mirror
from materialize.storage.pieces import Fetcher, Piece, piece_edges

# The pieces that some samples need. Each stays in memory as long as any claim on it lives.
Claim = dict[int, "Future[Piece | None]"]


class _Shard(NamedTuple):
    span: Span
    edges: Indices
    # Pieces are numbered through all the shards.
    first_piece: int


class Grid:
    """Which piece holds each position of some spans."""

    def __init__(self, spans: list[Span]) -> None:
        shards: dict[str, _Shard] = {}
        starts, pieces, position, self.count = [], [], 0, 0
        for span in spans:
            if (url := span.url(span.block.table)) not in shards:
                shards[url] = _Shard(span, piece_edges(span), self.count)
                self.count += len(shards[url].edges) - 1
            _, edges, first_piece = shards[url]
            first, last = edges.searchsorted([span.low, span.high - 1], "right") - 1
            starts.append(np.maximum(edges[first : last + 1] - span.low, 0) + position)
            pieces.append(np.arange(first, last + 1) + first_piece)
            position += span.rows
        self.stretches = Stretches(np.concatenate([*starts, [position]]), np.concatenate(pieces))
        self.shards = list(shards.values())
        self._first_pieces = np.array([shard.first_piece for shard in self.shards])

    def pieces_at(self, positions: Indices) -> Indices:
        edges, pieces = self.stretches
        return pieces[edges.searchsorted(positions, "right") - 1]

    def shard_of(self, piece: int) -> _Shard:
        return self.shards[self._first_pieces.searchsorted(piece, "right") - 1]


class PieceReader(ArrayReader):
    """It can read only `fields`. `mirrors` has those that keep pieces, by their cache's URL."""

    def __init__(
        self,
        schema: Schema,
        spans: list[Span],
        fields: Sequence[int],
        mirrors: Mapping[str, Mirror],
        threads: Executor,
    ) -> None:
        super().__init__(schema, spans)
        self._new_array = Buffers().empty
        self._fields, self._mirrors, self._threads = fields, mirrors, threads
        self._grid, self._fetcher = Grid(spans), Fetcher(schema, fields)
        self._claimed: weakref.WeakValueDictionary[int, Future[Piece | None]]
        self._claimed, self._lock = weakref.WeakValueDictionary(), threading.Lock()
        self._is_kept = np.zeros(self._grid.count, bool)
        for span, edges, first in self._grid.shards:
            if mirror := mirrors.get(span.store.url):
                held = mirror.holds(span.block, fields, range(len(edges) - 1))
                self._is_kept[first : first + len(held)] = held
        mirrored = [span._replace(store=mirrors.get(span.store.url, span.store)) for span in spans]
        self._kept = ArrayReader(schema, mirrored, for_many_reads=bool(mirrors))
        # What to add to a position in each span, for its row in the shard.
        self._shifts = np.subtract([span.high for span in spans], self.ends)

    def claim(self, positions: Indices) -> Claim:
        """Starts to fetch what these samples need."""
        pieces = self._grid.pieces_at(positions)
        claim = {}
        with self._lock:
            for piece in dict.fromkeys(pieces[~self._is_kept[pieces]].tolist()):
                claim[piece] = self._claimed.get(piece) or self._threads.submit(self._find, piece)
                self._claimed[piece] = claim[piece]
        return claim

    def _find(self, piece: int) -> Piece | None:
        """None if another process has put it in the mirror meanwhile."""
        span, _, first = self._grid.shard_of(piece)
        mirror, own = self._mirrors.get(span.store.url), range(piece - first, piece - first + 1)
        if mirror and mirror.holds(span.block, self._fields, own).all():
            self._is_kept[piece] = True
            return None
        return self._fetch(piece)

    def _fetch(self, piece: int) -> Piece:
        span, edges, first = self._grid.shard_of(piece)
        number = piece - first
        fetched = self._fetcher.fetch(span, number, int(edges[number]), int(edges[number + 1]))
        if mirror := self._mirrors.get(span.store.url):
            self._is_kept[piece] = mirror.keep(span.block, self._fields, number, fetched)
        return fetched

    def read_into(
        self,
        arrays: list[NDArray[Any]],
        fields: Sequence[int],
        positions: Numbers,
        places: Indices | None = None,
    ) -> None:
        assert places is None
        positions = np.asarray(positions)
        claim, pieces = self.claim(positions), self._grid.pieces_at(positions)
        fetched = {number: piece for number, one in claim.items() if (piece := one.result())}
        kept = np.flatnonzero(~np.isin(pieces, list(fetched))) if fetched else None
        try:
            if kept is None:
                self._kept.read_into(arrays, fields, positions)
            elif len(kept):
                self._kept.read_into(arrays, fields, positions[kept], kept)
        except CorruptCacheError:
            # The mirror is damaged or gone. Fetching mends it, and only the origin can be blamed.
            lacking = list(set(pieces.tolist()) - fetched.keys())
            fetched.update(zip(lacking, self._threads.map(self._fetch, lacking), strict=True))
        if fetched:
            self._read_pieces(fetched, arrays, fields, positions, pieces)

    def _read_pieces(
        self,
        fetched: Mapping[int, Piece],
        arrays: list[NDArray[Any]],
        fields: Sequence[int],
        positions: Indices,
        pieces: Indices,
    ) -> None:
        spans = self._end_array.searchsorted(positions, "right")
        rows = positions + self._shifts[spans]
        by_piece = np.lexsort((rows, pieces))
        for places in np.split(by_piece, np.flatnonzero(np.diff(pieces[by_piece])) + 1):
            if piece := fetched.get(pieces[places[0]]):
                span = self.spans[spans[places[0]]]
                reader = BlockReader(span, self.schema, self._columns, piece)
                self._fill(reader, rows[places], arrays, fields, places)
