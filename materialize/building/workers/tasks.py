"""A task is a range of items to draw into the journal: how one is run, and which comes next."""

import atexit
import copy
import heapq
import math
import threading
import time
from typing import NamedTuple, Protocol

from materialize.building.assembly.assembler import Position
from materialize.building.checks.probe import DecodedSample, decode_in_worker
from materialize.building.drawing import Failure, Journal, Producer
from materialize.building.process import trace_of_cause
from materialize.building.workers.skips import Skips
from materialize.errors import MaterializeError
from materialize.keys.scope import ReadScope
from materialize.sources.adapters import Adapter
from materialize.sources.shipping import load_recipe
from materialize.storage.table import items_before

TASK_SECONDS = 1.0
_WORKERS_COMPARED = 2


class Job(NamedTuple):
    """What all the tasks of one run share."""

    run: str
    # The recipe, as `ship` gives it.
    payload: bytes
    journal: Journal
    scope: ReadScope
    # Whether a crash or a hang of one item must not cost more than that item.
    is_guarded: bool = False
    sample_timeout: float | None = None
    # Each worker on this machine sees one of these, in turn.
    gpus: tuple[str, ...] = ()


class Task(NamedTuple):
    items: range
    # Whether to start a new copy of the source even if this worker has one.
    restart: bool
    # After this long, the items that are left go back to the schedule.
    seconds: float
    # Whether only to show each item's first sample, and hold it for the same task to come again.
    rehearsal: bool = False


class Outcome(NamedTuple):
    task: Task
    # The items before the failure, if there is one.
    drawn: int
    seconds: float
    failure: Failure | None = None
    # In a rehearsal, the first sample of each item.
    samples: tuple[DecodedSample, ...] = ()


# The source of the latest run. Keeping it alive means that set-up is paid once.
_producers: dict[str, Producer] = {}
# A cluster's worker may run several tasks at once, in threads.
_one_task = threading.Lock()


def producer_of(job: Job, restart: bool = False) -> Producer:
    """This process's copy of the source, which is started if need be."""
    if restart or job.run not in _producers:
        close_producer()
        _producers[job.run] = Producer(load_recipe(job.payload), job.journal, job.scope)
    return _producers[job.run]


@atexit.register
def close_producer() -> None:
    """Lets a generator that is under way run its `finally` blocks."""
    while _producers:
        _producers.popitem()[1].close()


def _has_rehearsed(job: Job, task: Task) -> bool:
    return job.run in _producers and task.items.start in _producers[job.run].rehearsed


def _rehearse(producer: Producer, task: Task) -> tuple[DecodedSample, ...]:
    try:
        producer.rehearsed = task.items
        recipe = producer.source.recipe
        return tuple(decode_in_worker(producer.peek(item), recipe) for item in task.items)
    finally:
        # A half-drawn input may hold a lock that another copy needs, so it cannot wait for its
        # task. It is drawn again by a new copy, which this one's side effects have not reached.
        if producer.source.adapter.lazy:
            close_producer()


def run_task(job: Job, task: Task) -> Outcome:
    """Returns a failure instead of raising it, at which a cluster would end the other tasks."""
    with _one_task:
        try:
            producer = producer_of(job, task.restart and not _has_rehearsed(job, task))
            if task.rehearsal:
                return Outcome(task, 0, 0, samples=_rehearse(producer, task))
        except (MaterializeError, OSError) as error:
            return Outcome(task, 0, 0, Failure(error, trace_of_cause(error)))
        started, failure = time.monotonic(), None
        try:
            producer.draw([task.items], enough=lambda _: time.monotonic() - started > task.seconds)
        except (MaterializeError, OSError) as error:
            failure = producer.failure(error, trace_of_cause(error))
        drawn = producer.next_item - task.items.start
        return Outcome(task, drawn, time.monotonic() - started, failure)


class TaskSource(Protocol):
    """What a pool takes its tasks from, and tells how they went."""

    def next_task(self, position: Position) -> Task | None: ...

    def finished(self, outcome: Outcome) -> None: ...


class Schedule:
    """Hands out the missing items in order, in tasks of about a second.

    Tasks start small, and shrink again toward the end so that all workers finish together.
    """

    def __init__(self, workers: int, source: Adapter, is_window: bool, skips: Skips) -> None:
        self._workers, self._source, self._is_window = workers, source, is_window
        self.skips, self.compares_copies = skips, True
        # A cluster asks for tasks from its own threads.
        self._lock = threading.Lock()
        self._size, self._handed_out, self._empty_items = 1, 0, 0
        self._missing: list[tuple[int, int]] = []
        self.failures: list[Failure] = []

    def begin_round(self, position: Position) -> None:
        """Takes stock of what is missing. Call it with a settled position, while no task runs."""
        self._missing = [(items.start, items.stop) for items in position.missing]
        self._empty_items = 0 if position.item_rows else self._handed_out

    def next_task(self, position: Position) -> Task | None:
        """None if there is nothing to draw for now."""
        with self._lock:
            horizon = self._horizon(position)
            if self.failures or not self._missing or self._missing[0][0] >= horizon:
                return None
            start, stop = heapq.heappop(self._missing)
            fair_share = (min(horizon, stop) - start) // (3 * self._workers)
            size = max(min(self._size, fair_share), 1)
            seconds = 2 * TASK_SECONDS
            if not self._handed_out:
                # Every copy of an independent generator has the same item 0. So the first task
                # goes on to item 1, which later copies' first samples are compared with.
                size, seconds = 1 + self._source.first_own_item, math.inf
            items = range(start, min(start + size, stop, horizon))
            self._give_back(range(items.stop, stop))
            self._handed_out += 1
            # Both of the first tasks start a new copy, even if they land on one worker. The check
            # for repeats then has two copies to compare.
            restart = self._handed_out <= 2 and not self._source.lazy and self.compares_copies
            return Task(items, restart, seconds)

    def finished(self, outcome: Outcome) -> None:
        with self._lock:
            if outcome.failure:
                self._failed(outcome, outcome.failure)
                return
            self._give_back(outcome.task.items[outcome.drawn :])
            fits_in_a_task = int(TASK_SECONDS * outcome.drawn / max(outcome.seconds, 1e-6))
            # A few quick items say little about the rest, so the size grows by steps.
            largest = max(self._size, 4 * outcome.drawn)
            self._size = max(min(fits_in_a_task, largest), 1)

    def _failed(self, outcome: Outcome, failure: Failure) -> None:
        if not self.skips.absorb(failure):
            self.failures.append(failure)
            return
        assert failure.item is not None
        # A worker that died may not have committed the items before that one.
        left = outcome.task.items[outcome.drawn :]
        self._give_back(range(left.start, failure.item))
        self._give_back(range(failure.item + 1, left.stop))

    def _give_back(self, items: range) -> None:
        if items:
            heapq.heappush(self._missing, (items.start, items.stop))

    def _horizon(self, position: Position) -> int:
        """The first item that is probably not needed."""
        keeps_all_busy = 2 * self._workers
        if position.item_rows:
            ahead = -(-position.samples_wanted // position.item_rows)
        elif self._source.lazy:
            ahead = position.samples_wanted
        else:
            # One item may be a large batch. If none has given a sample yet, look further each time.
            ahead = min(position.samples_wanted, keeps_all_busy) + self._empty_items
        if self._is_window:
            ahead = max(ahead, keeps_all_busy)
        return items_before(position.cursor) + ahead


class FirstTasks:
    """Stands in for a schedule for one round: its first task for each worker, as a rehearsal."""

    def __init__(self, schedule: Schedule, position: Position, workers: int) -> None:
        preview = copy.copy(schedule)
        preview.begin_round(position)
        tasks = [preview.next_task(position) for _ in range(workers)]
        self._tasks = [task._replace(rehearsal=True) for task in tasks if task]
        self._to_hand_out = iter(self._tasks)
        self._outcomes: dict[Task, Outcome] = {}

    def next_task(self, position: Position) -> Task | None:
        return next(self._to_hand_out, None)

    def finished(self, outcome: Outcome) -> None:
        self._outcomes[outcome.task] = outcome

    def to_compare(self) -> list[Outcome]:
        """The outcomes of the earliest tasks that went well, up to the first that still runs."""
        survived = []
        for task in self._tasks:
            if task not in self._outcomes:
                break
            # The caller must not draw an item that crashes or hangs. Such a task will fail again.
            if not self._outcomes[task].failure:
                survived.append(self._outcomes[task])
        return survived[:_WORKERS_COMPARED]

    def are_enough(self) -> bool:
        """Whether the caller can begin, though other workers may still be starting."""
        return len(self.to_compare()) == _WORKERS_COMPARED
