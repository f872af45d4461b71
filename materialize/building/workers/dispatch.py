"""Has what is missing drawn: by workers, or else in the caller's own process."""

import threading
import uuid
from typing import NamedTuple

from materialize.building.assembly.assembler import Collector, Position
from materialize.building.checks.rehearsal import NeedsCaller, Rehearsal
from materialize.building.checks.remaking import SuspectSample, replay, watch_first_sample
from materialize.building.devices import gpus_for, visible_gpus
from materialize.building.drawing import Producer
from materialize.building.request import Request
from materialize.building.stopping import check_stop
from materialize.building.workers.pools import cluster_backend, draw_on_workers, usable_workers
from materialize.building.workers.skips import Allowance, Skips
from materialize.building.workers.tasks import Job, Schedule
from materialize.errors import SourceError, UsageError, warn
from materialize.sources.adapters import Exhausted, Ordered
from materialize.sources.open_source import OpenSource
from materialize.sources.shipping import Unshippable, ship
from materialize.storage.table import items_before
from materialize.text import counted


class Drawn(NamedTuple):
    # Whether an ordered source came to its end.
    source_ended: bool = False
    suspect: SuspectSample | None = None


def check_devices(request: Request) -> None:
    """Call it before the source runs. A hit needs no GPU."""
    if request.options.devices and cluster_backend():
        raise UsageError(
            "devices= is for workers on this machine. On a cluster, leave it out, and start each "
            "of the cluster's workers with its own GPU."
        )
    gpus_for(request.options.devices)


class Dispatch:
    def __init__(
        self, request: Request, producer: Producer, allowance: Allowance, stop: threading.Event
    ) -> None:
        """`producer` is the copy of the source that runs in this process."""
        self._request, self._producer, self._stop = request, producer, stop
        self._allowance, self._adapter = allowance, producer.source.adapter
        # Only another process can be replaced if it crashes or hangs.
        self._is_guarded = bool(allowance.limit or request.options.sample_timeout)
        self._gpus = gpus_for(request.options.devices)

    def draw(self, collector: Collector) -> Drawn:
        producer, position = self._producer, collector.settle()
        count = self._worker_count(position)
        if self._gpus:
            self._draw_on_gpus(count, collector)
            return Drawn()
        payload = self._payload(count)
        rehearsal = Rehearsal(producer, payload or b"", self._stop)
        skips = Skips(self._allowance, producer, rehearsal.check_failure)
        if payload is None:
            suspect = (
                None if position.done else watch_first_sample(producer, position.missing[0][0])
            )
            return Drawn(draw_here(producer, collector, skips, self._stop), suspect)
        schedule = Schedule(count, self._adapter, self._request.refresh, skips)
        try:
            draw_on_workers(self._job(payload), count, schedule, collector, self._stop, rehearsal)
        except NeedsCaller as reason:
            self._warn_of_one_process(str(reason))
            return Drawn(draw_here(producer, collector, skips, self._stop))
        return Drawn()

    def _draw_on_gpus(self, count: int, collector: Collector) -> None:
        """With no rehearsal and no way back to this process, which would load the model again."""
        recipe = self._request.recipe
        try:
            payload = ship(recipe, recipe.modules)
        except Unshippable as reason:
            raise SourceError(
                f"devices= needs to send the source to workers, and cannot: {reason}. Create that "
                "object inside the source, or pass workers=1 in place of devices= to run it here."
            ) from None
        skips = Skips(self._allowance, self._producer, lambda _: None)
        schedule = Schedule(count, self._adapter, self._request.refresh, skips)
        schedule.compares_copies = count > 1
        draw_on_workers(self._job(payload), count, schedule, collector, self._stop, None)

    def _worker_count(self, position: Position) -> int:
        gains_from_cores = self._adapter.splits and not self._adapter.in_memory
        usual = len(self._gpus) or (usable_workers() if gains_from_cores else 1)
        count = self._request.options.workers or usual
        if self._request.refresh:
            return count
        missing_items = sum(items.stop - items.start for items in position.missing)
        return max(min(count, position.samples_wanted, missing_items), 1)

    def _payload(self, count: int) -> bytes | None:
        """The source as workers get it, or None if it is to run here."""
        on_cluster = bool(cluster_backend()) and not self._adapter.in_memory
        if not self._adapter.splits or not (count > 1 or on_cluster or self._is_guarded):
            return None
        if self._request.gpu_use and not on_cluster and visible_gpus():
            if self._request.gpu_use == "holds":
                self._warn_of_one_process(
                    "The source runs in one process, since it holds tensors on a GPU. Pass "
                    "devices='all' to give each GPU a worker, or workers=1 to silence this."
                )
                return None
            warn(
                "The source seems to want a GPU, and its workers see none. Pass devices='all' to "
                "give each of them one, or workers=1 to run it in this process."
            )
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
            gpus=self._gpus,
        )

    def _warn_of_one_process(self, text: str) -> None:
        if self._is_guarded:
            text += " In one process, a crash or a hang cannot be caught."
        warn(text)


def draw_here(
    producer: Producer, collector: Collector, skips: Skips, stop: threading.Event
) -> bool:
    """Returns whether an ordered source came to its end."""
    while not (position := collector.settle()).done:
        check_stop(stop)
        try:
            _catch_up(producer, position, stop)
            _draw_gaps(producer, collector, position, stop)
        except Exhausted:
            _refuse_early_end(producer.source, collector.settle())
            return True
        except Exception as error:
            # If an earlier sample cannot be stored, this raises that error in place of this one.
            if collector.settle().done:
                return False
            if not isinstance(error, SourceError) or not producer.source.adapter.splits:
                raise
            failure = producer.failure(error)
            if not skips.absorb(failure):
                raise skips.error_for([failure]) from error.__cause__
    return False


def _catch_up(producer: Producer, position: Position, stop: threading.Event) -> None:
    item, adapter = position.missing[0].start, producer.source.adapter
    if isinstance(adapter, Ordered) and adapter.position < item:
        replay(producer, range(adapter.position, item), position.stored, stop)
        check_stop(stop)


def _draw_gaps(
    producer: Producer, collector: Collector, position: Position, stop: threading.Event
) -> None:
    def is_over() -> bool:
        return collector.position().done or stop.is_set()

    def enough(rows: int) -> bool:
        return rows >= position.samples_wanted or is_over()

    # Waiting for assembly after each of many gaps would take quadratic time. How much of the last
    # gap is needed depends on all before it.
    together = len(position.missing) - 1 if producer.source.adapter.splits else 1
    producer.draw(position.missing[: max(together, 1)], enough, abandon=is_over)


def _refuse_early_end(source: OpenSource, position: Position) -> None:
    assert isinstance(source.adapter, Ordered)
    if source.adapter.position < items_before(position.cursor) or position.has_backlog:
        raise SourceError(
            f"On replay the source ended after {counted(source.adapter.position, 'item')}, "
            "short of what it gave before. Restore its inputs, or use a new path."
        ) from None
