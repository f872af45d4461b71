"""Seals shards, writes down how far the build has come, and only then deletes their chunks."""

from collections.abc import Iterable

import msgspec
import numpy as np

from materialize.building.assembly.order import Backlog
from materialize.schema.fields import Schema
from materialize.storage.assembly import is_whole_shard, put_shard
from materialize.storage.block import Block, Span
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.publish import put_manifest
from materialize.storage.segment import Segment
from materialize.storage.status import Heartbeat, Readable

# A stock TF cache stops at ten million items.
_SHARD_ROWS = 1 << 22
_WINDOW_SHARDS = 16
# How full a shard may be, so that the stored shards after it need not be written again.
_LEAST_FILL, _MOST_FILL = 0.5, 1.5
# A draft lists every shard, so writing one for each of many small shards would be quadratic.
# Until it is written, their chunks stay in the journal.
_UNRECORDED_SHARE, _UNRECORDED_BYTES = 1 / 16, 64 << 20


class Sealer:
    """Gathers segments until they fill a shard. A stored shard that comes whole is kept."""

    def __init__(
        self, folder: Folder, draft: Manifest, shard_bytes: int, window: int | None
    ) -> None:
        self._folder, self._draft, self._window = folder, draft, window
        self.shard_bytes = shard_bytes
        self.shard_rows = _SHARD_ROWS
        if window:
            self.shard_rows = min(-(-window // _WINDOW_SHARDS), _SHARD_ROWS)
        self.shards: list[Block] = []
        # The cursor after the last sealed sample.
        self.sealed_to = draft.first
        self._pending: list[Span] = []
        self._rows = self._bytes = 0

    def spans(self) -> list[Span]:
        """Every sample so far, sealed or not."""
        return [Span(self._folder, shard, 0, shard.rows) for shard in self.shards] + self._pending

    def is_due_before(self, segment: Segment) -> bool:
        """Whether to seal early, so that the stored shard that `segment` begins can stay."""
        begins_shard = self._is_in_shard(segment) and segment.span.low == 0
        return begins_shard and self._fill() >= _LEAST_FILL and self._fill_with(segment) > 1

    def fitting(self, segment: Segment) -> Segment:
        """As much of `segment` as belongs in the shard that is being filled."""
        if self._is_in_shard(segment):
            if segment.is_whole_block and not self._pending:
                return segment
            ends_shard = segment.span.high == segment.span.block.rows
            if ends_shard and self._fill_with(segment) <= _MOST_FILL:
                return segment
        if self._fill_with(segment) < 1:
            return segment
        # The sample that reaches the shard's size is its last.
        room = self.shard_bytes - self._bytes
        rows_to_fill = int(np.searchsorted(segment.sizes().cumsum(), room)) + 1
        return segment.head(min(rows_to_fill, self.shard_rows - self._rows))

    def add(self, segment: Segment) -> None:
        if segment.rows:
            self._pending.append(segment.span)
            self._rows += segment.rows
            self._bytes += segment.bytes()

    def relocate(self, pending: list[Span]) -> None:
        """The same pending samples now lie in these spans."""
        self._pending = pending

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def is_full(self) -> bool:
        # A window's shards are never merged.
        return self._fill() >= 1 or bool(self._window and self._holds_a_stored_shard())

    def seal(self, schema: Schema) -> bool:
        """Turns what is pending into a shard. Returns whether files had to be written."""
        writes = not self._holds_a_stored_shard()
        number = self.shards[-1].number + 1 if self.shards else 0
        wanted = msgspec.structs.replace(self._draft, schema=schema)
        shard = put_shard(self._folder, wanted, self._pending, number, self.sealed_to)
        self.shards.append(shard)
        self.sealed_to = shard.stop
        self._pending, self._rows, self._bytes = [], 0, 0
        return writes

    def _is_in_shard(self, segment: Segment) -> bool:
        return segment.rows > 0 and segment.span.block.format == self._draft.format

    def _holds_a_stored_shard(self) -> bool:
        return is_whole_shard(self._pending, self._draft)

    def _fill(self, more_rows: int = 0, more_bytes: int = 0) -> float:
        """How full the shard is, where 1 is full."""
        by_rows = (self._rows + more_rows) / self.shard_rows
        by_bytes = (self._bytes + more_bytes) / self.shard_bytes
        return max(by_rows, by_bytes)

    def _fill_with(self, segment: Segment) -> float:
        return self._fill(segment.rows, segment.bytes())


class Checkpoints:
    def __init__(self, folder: Folder, heartbeat: Heartbeat, target: int | None) -> None:
        self._folder, self._heartbeat, self._target = folder, heartbeat, target
        self._used_chunks: list[Block] = []
        self._used_shards: list[Block] = []
        self._recorded_shards = 0

    def release(self, segments: Iterable[Segment]) -> None:
        """Notes that assembly has passed these segments."""
        for segment in segments:
            if segment.is_borrowed:
                continue
            used = self._used_chunks if segment.is_in_chunk else self._used_shards
            used.append(segment.span.block)

    def release_shard(self, shard: Block) -> None:
        self._used_shards.append(shard)

    def discard_chunks(self, backlog: Backlog) -> None:
        for segment in backlog:
            if segment.is_in_chunk and not segment.is_borrowed:
                self._folder.journal.remove(segment.span.block.table)

    def delete_merged(self, chunks: list[Block], readable: Readable) -> None:
        """Deletes chunks whose samples lie elsewhere in `readable`."""
        self._heartbeat.show(readable)
        names = dict.fromkeys(chunk.table for chunk in chunks)
        for name in names:
            self._folder.journal.remove(name)
        self._used_chunks = [chunk for chunk in self._used_chunks if chunk.table not in names]

    def can_wait(self, shards: list[Block]) -> bool:
        """Whether so little was sealed since the last draft that the next may be put off."""
        unrecorded = shards[self._recorded_shards :]
        are_few = len(unrecorded) < len(shards) * _UNRECORDED_SHARE
        return are_few and sum(shard.bytes for shard in unrecorded) < _UNRECORDED_BYTES

    def record(
        self, sealed: Manifest, readable: Readable, backlog: Backlog, is_full_window: bool
    ) -> None:
        """Writes the draft. A full window is published too, so that it opens after a kill."""
        own = (segment for segment in backlog if not segment.is_borrowed)
        stored = (segment for segment in own if not segment.is_in_chunk)
        waiting = (one.span.block for one in stored if not one.has_blanks_under(sealed.schema))
        shards = (*sealed.shards, *waiting)
        draft = msgspec.structs.replace(sealed, shards=shards, target=self._target, listing="")
        self._folder.write_draft(draft)
        self._recorded_shards = len(sealed.shards)
        if is_full_window:
            put_manifest(self._folder, sealed)
        # Followers must stop drawing from these files before they go.
        self._heartbeat.show(readable)
        self._delete_chunks(sealed.stop)
        # Until a new manifest is published, the old one still needs its shards.
        if is_full_window:
            names = {name for shard in self._used_shards for name in shard.files}
            for name in names - draft.files.keys():
                self._folder.remove(name)
        self._used_shards = []

    def _delete_chunks(self, sealed_to: int) -> None:
        """A chunk that reaches past the shards stays: it says that some items gave nothing."""
        for chunk in self._used_chunks:
            if chunk.stop <= sealed_to:
                self._folder.journal.remove(chunk.table)
        self._used_chunks = [chunk for chunk in self._used_chunks if chunk.stop > sealed_to]
