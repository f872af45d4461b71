"""Puts blocks in the source's order and seals them into shards.

Chunks of the journal and shards of an earlier state are alike here: each covers a range of
cursors. Resuming, extending, repairing and changing format all come down to offering what
exists, and drawing what is then still missing.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from materialize.errors import SampleError
from materialize.limits import MAX_SAMPLES
from materialize.schema.fields import Schema
from materialize.schema.tree import Unstorable
from materialize.storage.block import BlockReader, Span, cut
from materialize.storage.folder import Folder
from materialize.storage.listing import Snapshot, listing
from materialize.storage.manifest import Manifest
from materialize.storage.shard import seal
from materialize.storage.table import AFTER, CHECK, SIZE, Columns, Table, fingerprint

# A stock TF cache stops at ten million items.
_SHARD_ROWS = 1 << 22
_WINDOW_SHARDS = 16


@dataclass
class Offer:
    span: Span
    schema: Schema | None
    opens_stream: bool = False

    def column(self, columns: Callable[[Columns], list[int]], span: Span | None = None) -> Table:
        assert self.schema
        with BlockReader(span or self.span, self.schema) as reader:
            return np.concatenate([t[:, columns(reader.columns)] for _, t in reader.tables()])

    def rows_until(self, cursor: int) -> int:
        if cursor <= self.span.block.first or not self.span.rows:
            return 0
        return int(np.searchsorted(self.column(lambda _: [AFTER])[:, 0], cursor, "right"))

    def row(self, number: int, columns: Callable[[Columns], list[int]]) -> Table:
        return self.column(columns, self.span._replace(low=number, high=number + 1))[0]  # type: ignore[no-any-return]


class Assembler:
    """Not thread-safe: once drawing starts, only the keeper's thread may change it."""

    def __init__(
        self, folder: Folder, draft: Manifest, shard_bytes: int, window: int | None
    ) -> None:
        self.folder, self.draft, self.window = folder, draft, window
        self.shard_bytes = shard_bytes
        self.shard_rows = min(-(-window // _WINDOW_SHARDS), _SHARD_ROWS) if window else _SHARD_ROWS
        self.schema, self.opening, self.total = draft.schema, draft.opening, draft.total
        # Assembling stops at `target` samples or at the cursor `end`, whichever comes first.
        self.target, self.end = MAX_SAMPLES, 2**62
        self.ends_for_good = False
        self.pass_end: int | None = None
        self.first_own_cursor = 0
        # `count` is the number of the next sample, and `dropped` that of the first one on disk.
        self.count = self.dropped = draft.replaced - draft.skip
        self.cursor = self._sealed_to = draft.shards[0].first if self.dropped else 0
        self.waiting: list[Offer] = []
        self.on_suspicion: Callable[[], None] = lambda: None
        self.before_deleting: Callable[[], None] = lambda: None
        self._sealed: list[Span] = []
        self._pending: list[Span] = []
        self._pending_rows = self._pending_bytes = 0
        self._used_up: list[Span] = []

    @property
    def done(self) -> bool:
        return self.count >= self.target or self.cursor >= self.end

    def offer(self, offer: Offer) -> None:
        # Of two that start together, a shard comes before a chunk and a long one before a short.
        def order(one: Offer) -> tuple[int, bool, int]:
            return one.span.block.first, one.span.block.format == "chunk", -one.span.block.stop

        bisect.insort(self.waiting, offer, key=order)

    def advance(self) -> bool:
        """Takes in the next block, or a part of it. Returns False if there is none yet."""
        if self.done or not self.waiting or self.waiting[0].span.block.first > self.cursor:
            return False
        offer = self.waiting[0]
        if offer.span.block.stop > self.cursor:
            self._take(offer)
        if offer.span.block.stop <= self.cursor:
            self._used_up.append(self.waiting.pop(0).span)
        if self._pending_rows and self._shard_is_full():
            self.seal()
        return True

    def _shard_is_full(self) -> bool:
        # A window's shards are never merged, and one ends at n so that the first n can be loaded.
        if self.window and (self.count == self.window or self._pending_is_a_shard()):
            return True
        return self._pending_bytes >= self.shard_bytes or self._pending_rows >= self.shard_rows

    def _pending_is_a_shard(self) -> bool:
        block = self._pending[0].block
        whole = len(self._pending) == 1 and self._pending_rows == block.rows
        return whole and block.format == self.draft.format

    def _take(self, offer: Offer) -> None:
        block, low = offer.span.block, offer.rows_until(self.cursor)
        if offer.schema:
            self._check(offer, offer.schema)
        limit = self.window if self.window and self.count < self.window else self.target
        high = min(block.rows, low + limit - self.count)
        if block.stop > self.end:
            high = min(high, offer.rows_until(self.end))
        size = block.bytes
        keeps = block.format == self.draft.format and (low, high) == (0, block.rows)
        if not keeps or self._pending:
            high = min(high, low + self.shard_rows - self._pending_rows)
            if (low, high) != (0, block.rows) or self._pending_bytes + size >= self.shard_bytes:
                ends = offer.column(lambda c: c.every(SIZE))[low:].sum(1).cumsum() if high else []
                room = self.shard_bytes - self._pending_bytes
                high = min(high, low + int(np.searchsorted(ends, room)) + 1)
                size = int(ends[high - low - 1]) if high > low else 0
        if high == block.rows:
            cursor = block.stop
        else:
            cursor = int(offer.row(high - 1, lambda _: [AFTER])[0]) if high > low else self.end
        if self.pass_end is not None and self.cursor < self.pass_end <= cursor:
            self.total = self.count + min(offer.rows_until(self.pass_end), high) - low
        if high > low:
            self._pending.append(offer.span._replace(low=low, high=high))
        self._pending_rows += high - low
        self._pending_bytes += size
        self.count, self.cursor = self.count + high - low, cursor

    def _check(self, offer: Offer, schema: Schema) -> None:
        try:
            widened = self.schema.widened(schema) if self.schema else schema
        except Unstorable as problem:
            self.discard_waiting_chunks()
            raise SampleError(
                f"Cannot store sample {self.count}: {problem} Earlier samples are kept."
            ) from None
        if offer.opens_stream:
            opening = fingerprint(offer.row(0, lambda c: c.every(CHECK)).copy())
            if self.opening is None:
                self.opening = opening
            elif opening == self.opening and offer.span.block.first > self.first_own_cursor:
                self.on_suspicion()
            offer.opens_stream = False
        self.schema = widened

    def discard_waiting_chunks(self) -> None:
        """Drops what comes after a bad sample, so that it is not met again once that is fixed."""
        for offer in self.waiting:
            if offer.span.block.format == "chunk":
                self.folder.journal.remove(offer.span.block.table)

    def seal(self) -> None:
        """Turns what is pending into a shard, and deletes the chunks that it replaces."""
        if not self._pending or not self.schema:
            return
        block, reused = self._pending[0].block, self._pending_is_a_shard()
        if not reused:
            number = self._sealed[-1].block.number + 1 if self._sealed else 0
            path, format = self.folder.path, self.draft.format
            block = seal(path, format, number, self.schema, self._pending, self._sealed_to)
        self._sealed.append(Span(self.folder, block, 0, block.rows))
        self._sealed_to = block.stop
        self._pending, self._pending_rows, self._pending_bytes = [], 0, 0
        # Passing over stored shards changes nothing, so it is recorded only at the last of them.
        if not (reused and self.waiting and self.waiting[0].span.store is self.folder):
            self._record()

    def _record(self) -> None:
        """Writes the new state down, and only then deletes what it no longer needs."""
        while self.window and self.count - self.dropped - self._sealed[0].rows >= self.window:
            self._used_up.append(self._sealed.pop(0))
            self.dropped += self._used_up[-1].rows
        later = tuple(o.span.block for o in self.waiting if o.span.store is self.folder)
        manifest = self.manifest()
        draft = msgspec.structs.replace(
            manifest, shards=manifest.shards + later, target=self.draft.target, listing=""
        )
        self.folder.write_draft(draft)
        is_window = bool(self.window and (self.count >= self.window or self.dropped))
        if is_window:
            self.folder.publish(manifest)
        self.before_deleting()
        for span in self._used_up:
            # Until a new manifest is published, the old one still needs its shards.
            if is_window or span.block.format == "chunk":
                for name in span.block.files.keys() - draft.files.keys():
                    span.store.remove(name)
        self._used_up = []

    def snapshot(self) -> Snapshot:
        """What a follower may read now."""
        stored = self.count - self.dropped
        skip = max(stored - self.window, 0) if self.window else 0
        spans = cut(self._sealed + self._pending, skip, stored)
        return Snapshot(self.schema, self.dropped + skip, spans)

    def manifest(self) -> Manifest:
        """Describes the sealed shards. Nothing may be pending."""
        snapshot = self.snapshot()
        finished = self.ends_for_good and self.cursor >= self.end
        return msgspec.structs.replace(
            self.draft,
            schema=self.schema,
            shards=tuple(span.block for span in self._sealed),
            replaced=snapshot.first,
            skip=snapshot.first - self.dropped,
            total=self.count if finished else self.total,
            ended=finished or self.draft.ended,
            opening=self.opening,
            target=None,
            listing=listing(snapshot),
        )
