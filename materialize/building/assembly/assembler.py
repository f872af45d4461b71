"""Moves segments from the backlog, through the sequencer, to the sealer.

While samples are drawn, the collector does that on a thread of its own, which runs none of the
user's code.
"""

import threading
import time
from dataclasses import dataclass, replace

import msgspec

from materialize.building.assembly.checkpoints import Checkpoints
from materialize.building.assembly.merger import ChunkMerger
from materialize.building.assembly.order import Backlog, Limits, Sequencer
from materialize.building.assembly.recovery import ChunkFinder
from materialize.building.checks.repeats import RepeatGuard
from materialize.building.owners import narrowed
from materialize.building.progress import Advice, Progress
from materialize.building.request import Request
from materialize.errors import SampleError, SourceError
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import FIELD, Unstorable
from materialize.storage.assembly import Sealer, finished, is_update, keep_every_shard, laid_out
from materialize.storage.block import cut
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Record
from materialize.storage.segment import Segment
from materialize.storage.status import Heartbeat, Readable, listing
from materialize.storage.table import Columns, item_at, items_before

_POLL_SECONDS = 0.1
# Taking stock costs in line with the segments, of which an update may have thousands. Done at a
# fixed rate, it would make the update quadratic.
_REST_FOR_STOCKTAKING = 10
_NO_SAMPLES = Schema(FIELD, (Field("bool", ()),))


class Assembler:
    """Not thread-safe: while samples are being drawn, only the collector's thread uses it."""

    def __init__(
        self, request: Request, folder: Folder, draft: Manifest, heartbeat: Heartbeat
    ) -> None:
        self._folder, self._draft, self.window = folder, draft, request.window
        self.backlog = Backlog()
        # What all the segments that it was given were made from.
        self.record = Record()
        self._source = request.recipe.source
        self.sequencer = Sequencer(draft)
        sized = msgspec.structs.replace(
            draft, shard_size=request.options.shard_size or draft.shard_size
        )
        stays = keep_every_shard if is_update(draft) and not self.window else None
        self.sealer = Sealer(folder, sized, self.window, stays)
        self._merger = ChunkMerger(folder.journal, draft.lineage)
        self.guard = RepeatGuard(request.recipe, request.scope, draft.opening)
        self._checkpoints = Checkpoints(folder, heartbeat, draft.target)
        self._count_new_samples = request.count_new_samples
        # How many of the samples taken in were drawn by this run.
        self.made = 0
        self.drawn_inputs: set[int] = set()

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
        earlier = self.sequencer.schema
        try:
            self.sequencer.take(segment, limits)
            if earlier and earlier.filled_from(self.sequencer.schema) != earlier:
                self._fill_earlier_samples(earlier)
            parts = self._filled(segment)
        except SampleError:
            # Otherwise the bad sample would be met again once the source is fixed.
            self._checkpoints.discard_chunks(self.backlog)
            raise
        for part in parts:
            self.sealer.add(part)
            self._merger.add(part)
        if segment.is_new:
            if self._draft.inputs and not self.window:
                self.drawn_inputs.update(segment.items)
            self.made += segment.rows
            if self._count_new_samples:
                self._count_new_samples(segment.rows)

    def _filled(self, segment: Segment) -> list[Segment]:
        """The segment, or copies of it in which empty lists have their field's dtype and rank."""
        schema = self.sequencer.schema
        try:
            parts = segment.filled(schema, self._folder.journal) if schema else [segment]
        except Unstorable as problem:
            raise SampleError(f"Cannot store an empty list: {problem}") from None
        copies = (part for part in parts if part is not segment)
        self._checkpoints.release(replace(copy, is_borrowed=False) for copy in copies)
        return parts

    def _fill_earlier_samples(self, earlier: Schema) -> None:
        """A field that held nothing but empty lists has just had its first value."""
        assert self.sequencer.schema
        self.sealer.seal_again(
            lambda sealed: self._filled(replace(sealed, schema=earlier)), self.sequencer.schema
        )
        self._merger.replace_each(self._filled)
        self.sealer.relocate(self._merger.segments())

    def merge_chunks(self) -> None:
        """Now and then, puts the samples of many small pending chunks in a few large ones."""
        if replaced := self._merger.merge_if_due():
            self.sealer.relocate(self._merger.segments())
            self._checkpoints.delete_merged(replaced, self.readable())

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
        if not self.window and self._checkpoints.can_wait(self.sealer.sealed):
            return
        self._drop_replaced_shards()
        is_full_window = self.window is not None and self.sequencer.count >= self.window
        self._checkpoints.record(self._manifest(), self.readable(), self.backlog, is_full_window)

    def _drop_replaced_shards(self) -> None:
        sealed = self.sealer.sealed
        while self.window and sum(segment.rows for segment in sealed[1:]) >= self.window:
            self._checkpoints.release_shard(sealed.pop(0).span.block)

    def readable(self) -> Readable:
        """What a follower may read now."""
        spans = self.sealer.spans()
        stored = sum(span.rows for span in spans)
        shown = min(stored, self.window or stored)
        first = self.sequencer.count - shown
        return Readable(self.sequencer.schema, first, cut(spans, stored - shown, stored))

    def finish(self, limits: Limits) -> Manifest:
        """Seals the last shard, and returns the manifest of the finished cache."""
        self.seal()
        sequencer, manifest = self.sequencer, self._manifest()
        items = range(manifest.items.start, items_before(sequencer.cursor))
        manifest = manifest.with_record(narrowed(manifest.record(), self._source, items))
        source_ended = limits.source_ends and sequencer.cursor >= limits.end
        manifest = msgspec.structs.replace(
            manifest,
            # Only a part can be without samples. Readers still expect a schema.
            schema=manifest.schema or _NO_SAMPLES,
            total=sequencer.count if source_ended else manifest.total,
            ended=source_ended or manifest.ended,
            skipped=tuple(s for s in manifest.skipped if s.item < item_at(sequencer.cursor)),
        )
        return finished(manifest, self._folder, sequencer.cursor)

    def _manifest(self) -> Manifest:
        """Describes the sealed shards. Nothing may be pending."""
        sequencer, sealed, readable = self.sequencer, self.sealer.sealed, self.readable()
        first_on_disk = sequencer.count - sum(segment.rows for segment in sealed)
        return msgspec.structs.replace(
            laid_out(self._draft.with_record(self.record), sealed),
            schema=sequencer.schema,
            replaced=readable.first,
            skip=readable.first - first_on_disk,
            total=sequencer.total,
            opening=self.guard.opening,
            target=None,
            listing=listing(readable),
            reached=0,
            codecs={},
        )


@dataclass(frozen=True)
class Position:
    """How far assembly had come at one moment. It is all that drawing knows of assembly."""

    cursor: int
    done: bool
    # How many samples past the cursor it is useful, or safe for the disk, to draw.
    samples_wanted: int
    # The most samples that one item has given, or 0 before the first.
    item_rows: int
    # The items that nothing on disk covers.
    missing: tuple[range, ...]
    # Whether samples past the cursor are on disk.
    has_backlog: bool
    # The samples before the cursor.
    stored: Readable


class Collector:
    """Ctrl-C lands in the caller's thread, so it never leaves the assembler half changed."""

    def __init__(
        self,
        assembler: Assembler,
        limits: Limits,
        finder: ChunkFinder,
        heartbeat: Heartbeat,
        progress: Progress,
        advice: Advice,
    ) -> None:
        self._assembler, self._limits, self._finder = assembler, limits, finder
        self._heartbeat, self._progress, self._advice = heartbeat, progress, advice
        self._item_rows = 0
        # The processor time that the last round took to take stock.
        self._stocktaking = 0.0
        self._position = self._current_position()
        self._failure: BaseException | None = None
        self._wake, self._rounds = threading.Event(), threading.Condition()
        self._rounds_asked = self._rounds_answered = 0
        self._closing, self._caller = False, threading.current_thread()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Collector":
        self._heartbeat.show(self._assembler.readable())
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        # A window's count includes the samples that it has replaced, which are not kept.
        if not self._assembler.window:
            made = self._assembler.made
            self._progress.show_origins(made, kept=self._assembler.sequencer.count - made)
        self._progress.close()
        if self._failure and not kind:
            raise self._failure

    def position(self) -> Position:
        """The latest position, which may lag behind the journal. Raises if assembly has failed."""
        if self._failure:
            raise self._failure
        # A cluster asks from threads of its own too.
        if self._assembler.guard.doubts and threading.current_thread() is self._caller:
            self._settle_doubts()
        return self._position

    def _settle_doubts(self) -> None:
        try:
            self._assembler.guard.settle_doubts()
        except SourceError as error:
            self._failure = error
            raise
        self._wake.set()

    def settle(self) -> Position:
        """Waits until all that is committed has been assembled."""
        while True:
            self._wait_for_round()
            was_held_back = bool(self._assembler.guard.doubts)
            position = self.position()
            if not was_held_back:
                return position

    def _wait_for_round(self) -> None:
        with self._rounds:
            self._rounds_asked += 1
            asked = self._rounds_asked
            self._wake.set()
            self._rounds.wait_for(lambda: self._rounds_answered >= asked or self._failure)

    def _run(self) -> None:
        try:
            while not self._closing:
                self._wake.wait(max(_POLL_SECONDS, self._stocktaking * _REST_FOR_STOCKTAKING))
                self._wake.clear()
                asked = self._rounds_asked
                self._round()
                with self._rounds:
                    self._rounds_answered = asked
                    self._rounds.notify_all()
            if self._assembler.window:
                self._keep_newest_samples()
        except BaseException as error:
            with self._rounds:
                self._failure = error
                self._rounds.notify_all()

    def _round(self) -> None:
        assembler, sequencer = self._assembler, self._assembler.sequencer
        chunks = [chunk for chunk in self._take_in_chunks() if chunk.rows]
        count = sequencer.count
        while not self._closing and assembler.step(self._limits):
            pass
        if sequencer.count != count:
            assembler.merge_chunks()
        started = time.thread_time()
        if sequencer.count != count:
            self._heartbeat.show(assembler.readable())
        self._progress.show(sequencer.count + assembler.backlog.rows_after(sequencer.cursor))
        for chunk in chunks:
            self._item_rows = max(self._item_rows, -(-chunk.rows // len(chunk.items)))
        if chunks:
            self._advise(chunks[0])
        self._advice.check_output(bool(chunks), sequencer.count, item_at(sequencer.cursor))
        self._position = self._current_position()
        self._stocktaking = time.thread_time() - started

    def _take_in_chunks(self) -> list[Segment]:
        chunks = self._finder.new_chunks()
        for chunk in chunks:
            self._assembler.add(chunk)
        return chunks

    def _keep_newest_samples(self) -> None:
        """A window has no end of its own, so it is sealed wherever it was stopped."""
        self._take_in_chunks()
        while self._assembler.step(self._limits):
            pass
        self._assembler.seal()

    def _advise(self, chunk: Segment) -> None:
        count, sealer = self._assembler.sequencer.count, self._assembler.sealer
        wanted = self._advice.samples_wanted
        if wanted and chunk.schema and count < wanted:
            sample_bytes = chunk.bytes() / chunk.rows + 2 * Columns(chunk.schema).row_bytes
            # While a shard is sealed, its samples are in the journal too.
            sealing = min(sample_bytes * min(wanted, sealer.shard_rows), sealer.shard_bytes)
            self._advice.check_disk(sample_bytes * (wanted - count) + sealing)
            self._advice.check_pace(count, wanted)

    def _current_position(self) -> Position:
        assembler, sequencer = self._assembler, self._assembler.sequencer
        gaps = assembler.backlog.gaps(sequencer.cursor, self._limits.end)
        wanted = self._limits.samples - sequencer.count
        return Position(
            cursor=sequencer.cursor,
            done=sequencer.has_reached(self._limits),
            samples_wanted=assembler.sealer.shard_rows if assembler.window else wanted,
            item_rows=self._item_rows,
            missing=tuple(range(item_at(first), items_before(stop)) for first, stop in gaps),
            has_backlog=assembler.backlog.rows_after(sequencer.cursor) > 0,
            stored=assembler.readable(),
        )
