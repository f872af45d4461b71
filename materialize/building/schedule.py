"""Decides which items each task draws."""

import heapq
import threading

from materialize.building.keeper import Keeper
from materialize.storage.table import item_at, items_before

TASK_SECONDS = 1.0


class Schedule:
    """Hands out the missing items in order, in tasks of about a second.

    Tasks start small, and shrink again toward the end so that all workers finish together.
    """

    def __init__(self, keeper: Keeper, workers: int) -> None:
        self._keeper, self._workers = keeper, workers
        self._lock = threading.Lock()
        self._size = 1
        self._missing: list[tuple[int, int]] = []
        self.running = 0

    def look_for_gaps(self) -> None:
        """Call while the keeper is settled and no task runs."""
        assembler = self._keeper.assembler
        self._missing, reached = [], assembler.cursor
        ranges = [(offer.span.block.first, offer.span.block.stop) for offer in assembler.waiting]
        for first, stop in [*ranges, (assembler.end, assembler.end)]:
            if reached < min(first, assembler.end):
                self._missing.append((item_at(reached), items_before(min(first, assembler.end))))
            reached = max(reached, stop)

    def first_gap(self) -> range:
        self.look_for_gaps()
        return range(*self._missing[0])

    def samples_wanted(self) -> int:
        """How far past the assembled samples it is useful, or safe for the disk, to draw."""
        assembler = self._keeper.assembler
        return assembler.shard_rows if assembler.window else assembler.target - assembler.count

    def take(self, at_least: int = 1) -> range | None:
        """The items of the next task, or None if there are none for now."""
        assembler, rows = self._keeper.assembler, self._keeper.item_rows
        # Both move on as this reads them. In this order the horizon can only fall short.
        cursor, wanted = assembler.cursor, self.samples_wanted()
        ahead = -(-wanted // rows) if rows else min(wanted, 2 * self._workers)
        if assembler.window:
            ahead = max(ahead, 2 * self._workers)
        horizon = items_before(cursor) + ahead
        with self._lock:
            if not self._missing or self._missing[0][0] >= horizon:
                return None
            start, stop = heapq.heappop(self._missing)
            size = max(min(self._size, (horizon - start) // (3 * self._workers)), at_least)
            items = range(start, min(start + size, stop, horizon))
            if items.stop < stop:
                heapq.heappush(self._missing, (items.stop, stop))
            self.running += 1
            return items

    def finished(self, items: range, drawn: int, seconds: float) -> None:
        """Takes back what a task left undrawn because its items turned out to be slow."""
        with self._lock:
            self.running -= 1
            if drawn < len(items):
                heapq.heappush(self._missing, (items.start + drawn, items.stop))
            if drawn:
                fits = int(TASK_SECONDS * drawn / max(seconds, 1e-6))
                self._size = max(min(fits, max(self._size, 4 * drawn)), 1)
