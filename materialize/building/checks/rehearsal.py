"""Asks a split source whether workers make what the caller's own process makes.

Reading a source's code will never reveal all that its libraries keep: a setting that the script
made, a generator in native code, a cursor. Running it does. Before anything is stored, each worker
draws its first item and holds it. Once the first two workers have theirs, the caller draws those
items too, one after the other, and they are compared field by field. Only if they differ is more
work done, to find out why:

    a field differs on every draw, anywhere     it is unseeded: warn, and go on
    copies repeat each other whatever the seed  an error
    anything else                               build in the caller, and say so
"""

import contextlib
import copy
import threading

from materialize.building.assembly.collector import Position
from materialize.building.checks.comparing import DecodedSample, differing_anywhere, in_words
from materialize.building.checks.probe import child_probe, probe_here
from materialize.building.checks.repeats import refuse_repeated_streams
from materialize.building.checks.unseeded import warn_of_unseeded
from materialize.building.workers.drawing import Producer
from materialize.building.workers.schedule import Schedule
from materialize.building.workers.tasks import Failure, Outcome, Task
from materialize.errors import SampleError, SourceError

_WORKERS_COMPARED = 2
# A field with few values, such as a coin's, may come out the same twice by chance.
_MOST_REDRAWS = 4
LOST_SETTING = (
    "A new process lacks what your script did to this one, such as a library's setting. Do that "
    "in a function, and pass it as worker_setup="
)


class NeedsCaller(Exception):
    """The source has to run in the caller's own process. The text is the warning."""

    def __init__(self, reason: str, remedy: str = f"{LOST_SETTING} to use every core.") -> None:
        super().__init__(f"The source runs in one process, since {reason}. {remedy}")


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


class Rehearsal:
    def __init__(self, caller: Producer, payload: bytes, stop: threading.Event) -> None:
        self._caller, self._recipe, self._scope = caller, caller.source.recipe, caller.scope
        self._payload, self._stop = payload, stop

    def compare(self, compared: list[Outcome]) -> None:
        """Takes `FirstTasks.to_compare()`. Raises `NeedsCaller`, or `SourceError` for repeats."""
        items = [item for outcome in compared for item in outcome.task.items]
        on_workers = [sample for outcome in compared for sample in outcome.samples]
        try:
            with probe_here(self._recipe, self._scope) as probe:
                here = [probe.first_sample(item) for item in items]
        except (SourceError, SampleError):
            # A cluster's workers may see data that the caller cannot.
            return
        if differing := differing_anywhere(here, on_workers):
            self._explain(differing, items, compared[0].samples)

    def _explain(
        self, differing: set[str], items: list[int], first_worker: tuple[DecodedSample, ...]
    ) -> None:
        with child_probe(self._payload, self._scope, self._stop) as third:
            first_draws = [third.first_sample(item) for item in items]
            # Fields in which one copy, asked for the same items again, gives something else.
            unsteady: set[str] = set()
            for _ in range(_MOST_REDRAWS):
                # Backwards, since item 0 starts an independent generator again.
                redraws = [third.first_sample(item) for item in reversed(items)]
                unsteady |= differing_anywhere(reversed(first_draws), redraws)
                if differing <= unsteady:
                    break
        # The first worker was as new as this copy, and was asked the same.
        unseeded = unsteady & differing_anywhere(first_draws, first_worker)
        if unseeded:
            warn_of_unseeded(unseeded)
        if stateful := (differing & unsteady) - unseeded:
            with probe_here(self._recipe, self._scope) as probe:
                refuse_repeated_streams(probe, stateful, self._stop)
            raise NeedsCaller(
                f"the value of {in_words(stateful)} depends on what was drawn before it",
                "It keeps a cursor, or a random generator that cannot be seeded, so a resumed "
                "build may repeat samples. Make each sample depend on its number and `rng` alone.",
            )
        if lost := differing - unsteady:
            raise NeedsCaller(f"a worker gives other values for {in_words(lost)}")

    def check_failure(self, failure: Failure) -> None:
        """Raises `NeedsCaller` if the source raises only for being a copy in another process."""
        item, was_raised = failure.item, isinstance(failure.error, SourceError) and failure.trace
        if not was_raised:
            return
        if self._works_in_probe(item):
            needs_caller = not self._works_in_child(item)
        else:
            needs_caller = self._is_made_by_caller(item)
        if needs_caller:
            summary = str(failure.error).splitlines()[0]
            raise NeedsCaller(f"it works here and fails in a worker ({summary})")

    def _works_in_probe(self, item: int | None) -> bool:
        with contextlib.suppress(SourceError, SampleError):
            # With no item, the worker failed to start the source, which is running here.
            if item is not None:
                with probe_here(self._recipe, self._scope) as probe:
                    probe.draw_whole(item)
            return True
        return False

    def _is_made_by_caller(self, item: int | None) -> bool:
        """No copy can hand its functions to a process pool. This draw is stored, if it works."""
        assert item is not None
        with contextlib.suppress(SourceError, SampleError):
            self._caller.draw([range(item, item + 1)], enough=lambda _: True)
            return True
        return False

    def _works_in_child(self, item: int | None) -> bool:
        """If so, the failure was a passing one, or that of another machine."""
        with (
            contextlib.suppress(SourceError),
            child_probe(self._payload, self._scope, self._stop) as child,
        ):
            if item is not None:
                child.draw_whole(item)
            return True
        return False
