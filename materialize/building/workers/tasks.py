"""A task is a range of items to draw into the journal. This is what a worker does with one."""

import atexit
import threading
import time
from typing import Literal, NamedTuple

from materialize.building.checks.comparing import DecodedSample
from materialize.building.workers.child import trace_of_cause
from materialize.building.workers.committer import Journal
from materialize.building.workers.drawing import Producer
from materialize.errors import MaterializeError
from materialize.keys.scope import ReadScope
from materialize.sources.shipping import load_recipe
from materialize.storage.records import Record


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


class Task(NamedTuple):
    items: range
    # Whether to start a new copy of the source even if this worker has one.
    restart: bool
    # After this long, the items that are left go back to the schedule.
    seconds: float
    # Whether only to show each item's first sample, and hold it for the same task to come again.
    rehearsal: bool = False


class Failure(NamedTuple):
    error: Exception
    trace: str = ""
    # The item that was being drawn, if any was.
    item: int | None = None
    kind: Literal["raised", "died", "timed out"] = "raised"
    # What the item was being made from, unless its worker could not say.
    record: Record | None = None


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
        return producer.rehearse(task.items)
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
            item, trace = producer.next_item, trace_of_cause(error)
            failure = Failure(error, trace, item, record=producer.record_of_failure(item))
        drawn = producer.next_item - task.items.start
        return Outcome(task, drawn, time.monotonic() - started, failure)
