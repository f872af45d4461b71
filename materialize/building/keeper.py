"""The thread that assembles chunks as they land, while the caller's thread sees to drawing."""

import threading

from materialize.building.assembler import Assembler
from materialize.building.heartbeat import Heartbeat
from materialize.building.progress import Advice, Progress
from materialize.building.recovery import ChunkFinder
from materialize.storage.table import Columns, item_at, items_before

_POLL_SECONDS = 0.1


class Keeper:
    """Ctrl-C lands in the caller's thread, so it never leaves the assembler half changed."""

    def __init__(
        self,
        assembler: Assembler,
        finder: ChunkFinder,
        heartbeat: Heartbeat,
        progress: Progress,
        advice: Advice,
    ) -> None:
        self.assembler = assembler
        self.failure: BaseException | None = None
        # The most samples that one item has given, or 0 before the first.
        self.item_rows = 0
        self._finder, self._heartbeat = finder, heartbeat
        self._progress, self._advice = progress, advice
        self._shown = assembler.count
        self._wake, self._rounds = threading.Event(), threading.Condition()
        self._asked = self._answered = 0
        self._closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Keeper":
        self._show()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()
        self._progress.close()

    def settle(self) -> bool:
        """Waits until all that is committed has been assembled. Returns whether that is all."""
        with self._rounds:
            self._asked += 1
            self._wake.set()
            self._rounds.wait_for(lambda: self._answered >= self._asked or self.failure)
        if self.failure:
            raise self.failure
        return self.assembler.done

    def _run(self) -> None:
        try:
            while not self._closing:
                self._wake.wait(_POLL_SECONDS)
                self._wake.clear()
                asked = self._asked
                self._round()
                with self._rounds:
                    self._answered = asked
                    self._rounds.notify_all()
            if self.assembler.window:
                # A window that stops keeps its newest samples too.
                self._closing = False
                self._round()
                self.assembler.seal()
        except BaseException as error:
            with self._rounds:
                self.failure = error
                self._rounds.notify_all()

    def _round(self) -> None:
        assembler = self.assembler
        fresh = [offer.span.block for offer in self._finder.scan() if offer.span.rows]
        for block in fresh:
            items = items_before(block.stop) - item_at(block.first)
            self.item_rows = max(self.item_rows, -(-block.rows // items))
        while not self._closing and assembler.advance():
            pass
        if assembler.count != self._shown:
            self._show()
        self._progress.show(assembler.count + sum(offer.span.rows for offer in assembler.waiting))
        wanted = assembler.draft.target
        if fresh and wanted and assembler.schema and assembler.count < wanted:
            each = fresh[0].bytes / fresh[0].rows + 2 * Columns(assembler.schema).row_bytes
            # While a shard is sealed, its samples are in the journal too.
            sealing = min(each * min(wanted, assembler.shard_rows), assembler.shard_bytes)
            self._advice.check_disk(each * (wanted - assembler.count) + sealing)
            self._advice.check_pace(assembler.count, wanted)

    def _show(self) -> None:
        self._shown = self.assembler.count
        self._heartbeat.show(self.assembler.snapshot())
