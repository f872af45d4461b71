"""Decides who draws what is missing: workers, or the caller's own process."""

import threading
import uuid
from typing import NamedTuple

from materialize.building.assembly.collector import Collector, Position
from materialize.building.checks.rehearsal import NeedsCaller, Rehearsal
from materialize.building.checks.unseeded import SuspectSample, watch_first_sample
from materialize.building.request import Request
from materialize.building.workers.caller import draw_here
from materialize.building.workers.cluster import cluster_backend, usable_workers
from materialize.building.workers.drawing import Producer
from materialize.building.workers.pool import draw_on_workers
from materialize.building.workers.schedule import Schedule
from materialize.building.workers.skips import Allowance, Skips
from materialize.building.workers.tasks import Job
from materialize.errors import warn
from materialize.sources.shipping import Unshippable, ship


class Drawn(NamedTuple):
    # Whether an ordered source came to its end.
    source_ended: bool = False
    suspect: SuspectSample | None = None


class Dispatch:
    def __init__(
        self, request: Request, producer: Producer, allowance: Allowance, stop: threading.Event
    ) -> None:
        """`producer` is the copy of the source that runs in this process."""
        self._request, self._producer, self._stop = request, producer, stop
        self._allowance, self._adapter = allowance, producer.source.adapter
        # Only another process can be replaced if it crashes or hangs.
        self._is_guarded = bool(allowance.limit or request.options.sample_timeout)

    def draw(self, collector: Collector) -> Drawn:
        producer, position = self._producer, collector.settle()
        count = self._worker_count(position)
        payload = self._payload(count)
        rehearsal = Rehearsal(producer, payload or b"", self._stop)
        skips = Skips(self._allowance, producer, rehearsal.check_failure)
        if payload is None:
            suspect = watch_first_sample(producer, position)
            return Drawn(draw_here(producer, collector, skips, self._stop), suspect)
        schedule = Schedule(count, self._adapter, self._request.refresh, skips)
        try:
            draw_on_workers(self._job(payload), count, schedule, collector, self._stop, rehearsal)
        except NeedsCaller as reason:
            self._warn_of_one_process(str(reason))
            return Drawn(draw_here(producer, collector, skips, self._stop))
        return Drawn()

    def _worker_count(self, position: Position) -> int:
        gains_from_cores = self._adapter.splits and not self._adapter.in_memory
        count = self._request.options.workers or (usable_workers() if gains_from_cores else 1)
        if self._request.refresh:
            return count
        missing_items = sum(items.stop - items.start for items in position.missing)
        return max(min(count, position.samples_wanted, missing_items), 1)

    def _payload(self, count: int) -> bytes | None:
        """The source as workers get it, or None if it is to run here."""
        on_cluster = bool(cluster_backend()) and not self._adapter.in_memory
        if not self._adapter.splits or not (count > 1 or on_cluster or self._is_guarded):
            return None
        recipe = self._request.recipe
        try:
            return ship(recipe, recipe.modules, same_machine=not on_cluster)
        except Unshippable as reason:
            self._warn_of_one_process(
                f"The source runs in one process, since it cannot be sent to others: {reason}. "
                "Create that object inside the source to use every core, or pass workers=1."
            )
            return None

    def _job(self, payload: bytes) -> Job:
        return Job(
            run=uuid.uuid4().hex,
            payload=payload,
            journal=self._producer.journal,
            scope=self._request.scope,
            is_guarded=self._is_guarded,
            sample_timeout=self._request.options.sample_timeout,
        )

    def _warn_of_one_process(self, text: str) -> None:
        if self._is_guarded:
            text += " In one process, a crash or a hang cannot be caught."
        warn(text)
