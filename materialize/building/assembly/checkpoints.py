"""Writes down how far a build has come, and only then deletes what it no longer needs."""

from collections.abc import Iterable

import msgspec

from materialize.building.assembly.order import Backlog
from materialize.storage.assembly import laid_out, segments_of
from materialize.storage.block import Block
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.publish import put_manifest
from materialize.storage.segment import Segment
from materialize.storage.status import Heartbeat, Readable

# A draft lists every shard, so writing one for each of many small shards would be quadratic.
# Until it is written, their chunks stay in the journal.
_UNRECORDED_SHARE, _UNRECORDED_BYTES = 1 / 16, 64 << 20


class Checkpoints:
    def __init__(self, folder: Folder, heartbeat: Heartbeat, target: int | None) -> None:
        self._folder, self._heartbeat, self._target = folder, heartbeat, target
        self._used_chunks: list[Block] = []
        self._used_shards: list[Block] = []
        self._recorded = 0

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

    def can_wait(self, sealed: list[Segment]) -> bool:
        """Whether so little was sealed since the last draft that the next may be put off."""
        unrecorded = sealed[self._recorded :]
        are_few = len(unrecorded) < len(sealed) * _UNRECORDED_SHARE
        return are_few and sum(one.span.block.bytes for one in unrecorded) < _UNRECORDED_BYTES

    def record(
        self, sealed: Manifest, readable: Readable, backlog: Backlog, is_full_window: bool
    ) -> None:
        """Writes the draft. A full window is published too, so that it opens after a kill."""
        own = (segment for segment in backlog if not segment.is_borrowed)
        stored = (segment for segment in own if segment.rows and not segment.is_in_chunk)
        waiting = [one for one in stored if not one.has_blanks_under(sealed.schema)]
        draft = laid_out(sealed, [*segments_of(sealed, self._folder), *waiting])
        draft = msgspec.structs.replace(draft, target=self._target, listing="")
        self._folder.write_draft(draft)
        self._recorded = len(sealed.entries)
        if is_full_window:
            put_manifest(self._folder, sealed)
        # Followers must stop drawing from these files before they go.
        self._heartbeat.show(readable)
        self._delete_chunks(sealed.stop)
        # Until a new manifest is published, the old one still needs its shards.
        if is_full_window:
            names = {name for shard in self._used_shards for name in shard.files}
            for name in self._folder.less_kept(names - draft.files.keys()):
                self._folder.remove(name)
        self._used_shards = []

    def _delete_chunks(self, sealed_to: int) -> None:
        """A chunk that reaches past the shards stays: it says that some items gave nothing."""
        for chunk in self._used_chunks:
            if chunk.stop <= sealed_to:
                self._folder.journal.remove(chunk.table)
        self._used_chunks = [chunk for chunk in self._used_chunks if chunk.stop > sealed_to]
