"""Moves segments from the backlog, through the sequencer, to the sealer."""

from dataclasses import replace

import msgspec

from materialize.building.assembly.backlog import Backlog
from materialize.building.assembly.checkpoints import Checkpoints
from materialize.building.assembly.limits import Limits
from materialize.building.assembly.merger import ChunkMerger
from materialize.building.assembly.sealer import Sealer
from materialize.building.assembly.segment import Segment
from materialize.building.assembly.sequencer import Sequencer
from materialize.building.checks.repeats import RepeatGuard
from materialize.building.heartbeat import Heartbeat
from materialize.building.inputs import own_reads
from materialize.building.request import Request
from materialize.errors import SampleError
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import FIELD
from materialize.storage.block import cut
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Record
from materialize.storage.status import Snapshot, listing
from materialize.storage.table import item_at, items_before

_SHARD_BYTES = 2 << 30
_NO_SAMPLES = Schema(FIELD, (Field("bool", ()),))


class Assembler:
    """Not thread-safe: while samples are being drawn, only the collector's thread uses it."""

    def __init__(
        self, request: Request, folder: Folder, draft: Manifest, heartbeat: Heartbeat
    ) -> None:
        self._folder, self._draft, self.window = folder, draft, request.window
        first = draft.first
        self.backlog = Backlog()
        # What all the segments that it was given were made from.
        self.record = Record()
        self._source = request.recipe.source
        self.sequencer = Sequencer(draft, first)
        shard_bytes = request.options.shard_size or draft.shard_size or _SHARD_BYTES
        self.sealer = Sealer(folder, draft.format, shard_bytes, self.window, first)
        self._merger = ChunkMerger(folder.journal, draft.lineage)
        self.guard = RepeatGuard(request.recipe, request.scope, draft.opening)
        self._checkpoints = Checkpoints(folder, heartbeat, draft.target)
        self._count_new_samples = request.count_new_samples
        # How many of the samples taken in were drawn by this run.
        self.made = 0

    def add(self, segment: Segment) -> None:
        self.record.add(segment.record)
        self.backlog.add(segment)

    def step(self, limits: Limits) -> bool:
        """Takes in the next segment, or a part of it. Returns False if there is none yet."""
        if self.guard.doubts:
            return False
        sequencer, sealer = self.sequencer, self.sealer
        self._checkpoints.release(self.backlog.drop_before(sequencer.cursor))
        waiting = self.backlog.next_at(sequencer.cursor)
        if waiting is None or sequencer.has_reached(limits):
            return False
        if self.window and sequencer.count < self.window:
            # A shard ends at n, so that the first n can be loaded.
            limits = replace(limits, samples=self.window)
        segment = sequencer.wanted_part(waiting, limits)
        if sealer.is_due_before(segment):
            self.seal()
        segment = sealer.fitting(segment)
        if not self.guard.admits(segment):
            return False
        self._take(segment, limits)
        if sealer.is_full or sequencer.count == self.window:
            self.seal()
        return True

    def take_all(self, limits: Limits) -> None:
        """Takes in all that it can. It may run the source, so it is for the caller's thread."""
        while self.step(limits) or self.guard.doubts:
            self.guard.settle_doubts()

    def _take(self, segment: Segment, limits: Limits) -> None:
        try:
            self.sequencer.take(segment, limits)
        except SampleError:
            # Otherwise the bad sample would be met again once the source is fixed.
            self._checkpoints.discard_chunks(self.backlog)
            raise
        self.sealer.add(segment)
        self._merger.add(segment)
        if segment.is_new:
            self.made += segment.rows
            if self._count_new_samples:
                self._count_new_samples(segment.rows)

    def merge_chunks(self) -> None:
        """Now and then, puts the samples of many small pending chunks in a few large ones."""
        if replaced := self._merger.merge_if_due():
            self.sealer.relocate(self._merger.spans())
            self._checkpoints.delete_merged(replaced, self.snapshot())

    def seal(self) -> None:
        """Seals what is pending, and records the new state."""
        if not self.sealer.has_pending:
            return
        assert self.sequencer.schema
        wrote_files = self.sealer.seal(self.sequencer.schema)
        self._merger.clear()
        self._checkpoints.release(self.backlog.drop_before(self.sequencer.cursor))
        following = next(iter(self.backlog), None)
        if not wrote_files and following and not following.is_in_chunk:
            # Passing over stored shards changes nothing, so only the last of them is recorded.
            return
        if not self.window and self._checkpoints.can_wait(self.sealer.shards):
            return
        self._drop_replaced_shards()
        is_full_window = self.window is not None and self.sequencer.count >= self.window
        self._checkpoints.record(self._manifest(), self.snapshot(), self.backlog, is_full_window)

    def _drop_replaced_shards(self) -> None:
        shards = self.sealer.shards
        while self.window and sum(shard.rows for shard in shards[1:]) >= self.window:
            self._checkpoints.release_shard(shards.pop(0))

    def snapshot(self) -> Snapshot:
        """What a follower may read now."""
        spans = self.sealer.spans()
        stored = sum(span.rows for span in spans)
        shown = min(stored, self.window or stored)
        first = self.sequencer.count - shown
        return Snapshot(self.sequencer.schema, first, cut(spans, stored - shown, stored))

    def finish(self, limits: Limits) -> Manifest:
        """Seals the last shard, and returns the manifest of the finished cache."""
        self.seal()
        sequencer, manifest = self.sequencer, self._manifest()
        items = range(manifest.items.start, items_before(sequencer.cursor))
        source_ended = limits.source_ends and sequencer.cursor >= limits.end
        manifest = msgspec.structs.replace(
            manifest,
            # Only a part can be without samples. Readers still expect a schema.
            schema=manifest.schema or _NO_SAMPLES,
            total=sequencer.count if source_ended else manifest.total,
            ended=source_ended or manifest.ended,
            input_reads=own_reads(self._source, items, manifest.input_reads),
            skipped=tuple(s for s in manifest.skipped if s.item < item_at(sequencer.cursor)),
        )
        if manifest.version == 1:
            return manifest
        return msgspec.structs.replace(manifest, reached=sequencer.cursor)

    def _manifest(self) -> Manifest:
        """Describes the sealed shards. Nothing may be pending."""
        sequencer, shards, snapshot = self.sequencer, self.sealer.shards, self.snapshot()
        first_on_disk = sequencer.count - sum(shard.rows for shard in shards)
        return msgspec.structs.replace(
            self._draft.with_record(self.record),
            schema=sequencer.schema,
            shards=tuple(shards),
            replaced=snapshot.first,
            skip=snapshot.first - first_on_disk,
            total=sequencer.total,
            opening=self.guard.opening,
            target=None,
            listing=listing(snapshot),
            reached=0,
            codecs={},
        )
