"""The thread that assembles chunks as they land, while the caller's thread sees to drawing."""

import threading
from dataclasses import dataclass

from materialize.building.advice import Advice
from materialize.building.assembly.assembler import Assembler
from materialize.building.assembly.limits import Limits
from materialize.building.assembly.recovery import ChunkFinder
from materialize.building.assembly.segment import Segment
from materialize.building.heartbeat import Heartbeat
from materialize.building.progress import Progress
from materialize.errors import SourceError
from materialize.storage.status import Snapshot
from materialize.storage.table import Columns, item_at, items_before

_POLL_SECONDS = 0.1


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
    stored: Snapshot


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
        self._position = self._current_position()
        self._failure: BaseException | None = None
        self._wake, self._rounds = threading.Event(), threading.Condition()
        self._rounds_asked = self._rounds_answered = 0
        self._closing, self._caller = False, threading.current_thread()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Collector":
        self._heartbeat.show(self._assembler.snapshot())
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
                self._wake.wait(_POLL_SECONDS)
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
            self._heartbeat.show(assembler.snapshot())
        self._progress.show(sequencer.count + assembler.backlog.rows_after(sequencer.cursor))
        for chunk in chunks:
            self._item_rows = max(self._item_rows, -(-chunk.rows // len(chunk.items)))
        if chunks:
            self._advise(chunks[0])
        self._advice.check_output(bool(chunks), sequencer.count, item_at(sequencer.cursor))
        self._position = self._current_position()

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
            stored=assembler.snapshot(),
        )
