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
import math
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from materialize.building.checks.probe import (
    ChildProbe,
    DecodedSample,
    child_probe,
    close_in_child,
    differing_anywhere,
    differing_fields,
    in_words,
    probe_here,
)
from materialize.building.checks.remaking import warn_of_unseeded
from materialize.building.checks.repeats import refuse_repeated_streams
from materialize.building.drawing import Failure, Producer
from materialize.building.process import Died, Process
from materialize.building.request import Request
from materialize.errors import MaterializeError, SampleError, SourceError
from materialize.sources.adapters import Exhausted
from materialize.sources.seeding import Unseeded
from materialize.sources.shipping import ship

_FIRST_ITEM = 0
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


def _held_twice(name: str) -> str:
    return f"a worker gets a copy of the class {name} and imports it too, which makes two classes"


class Rehearsal:
    def __init__(self, caller: Producer, payload: bytes, stop: threading.Event) -> None:
        self._caller, self._recipe, self._scope = caller, caller.source.recipe, caller.scope
        self._payload, self._stop = payload, stop

    def compare(self, shown: Sequence[tuple[range, tuple[DecodedSample, ...]]]) -> None:
        """Takes each worker's items and samples. Raises `NeedsCaller`, or `SourceError`."""
        items = [item for own, _ in shown for item in own]
        on_workers = [sample for _, samples in shown for sample in samples]
        for name in filter(None, (sample.doubled_class for sample in on_workers)):
            remedy = f"Import {name} only inside the functions that use it, to use every core."
            raise NeedsCaller(_held_twice(name), remedy)
        try:
            with probe_here(self._recipe, self._scope) as probe:
                here = [probe.first_sample(item) for item in items]
        except (SourceError, SampleError):
            # A cluster's workers may see data that the caller cannot.
            return
        if differing := differing_anywhere(here, on_workers):
            self._explain(differing, items, shown[0][1], probe.source.unseeded)
        else:
            warn_of_unseeded(set(), probe.source.unseeded)

    def _explain(
        self,
        differing: set[str],
        items: list[int],
        first_worker: tuple[DecodedSample, ...],
        seen: Unseeded | None,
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
        warn_of_unseeded(unseeded, seen)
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


class Verdict(NamedTuple):
    # Why no other process may build, if so.
    objection: str | None = None
    # The trial draw may move some library's state on. A split source is reseeded for each item,
    # but an ordered one must start in a process that has not drawn yet.
    child_can_build: bool = False


class _TimedOut(Exception):
    """The first sample took longer than `sample_timeout`."""


def rehearse_builder(request: Request, child: Process) -> Verdict:
    """Compares the first sample of a stream's builder with the trainer's.

    Call it before `stream` returns, since the source borrows the trainer's random generators.
    """
    payload = ship(request.recipe, request.recipe.modules)
    try:
        drawn, splits = _draw_in(child, payload, request)
    except _TimedOut:
        return Verdict()
    except MaterializeError as error:
        # The trainer must not draw what crashes. The builder will meet it too, and report it.
        if isinstance(error.__cause__, Died) or _draw_here(request) is None:
            return Verdict()
        summary = str(error).partition("\n")[0]
        return Verdict(f"it works here and fails in another process ({summary})")
    if drawn.doubled_class:
        return Verdict(_held_twice(drawn.doubled_class))
    here = _draw_here(request)
    if here is None or not (fields := differing_fields(here, drawn)):
        return Verdict(child_can_build=splits)
    with contextlib.suppress(MaterializeError, _TimedOut):
        # A field that differs on every draw is unseeded, which the builder will say.
        again, _ = _draw_in(child, payload, request)
        if lost := fields - differing_fields(drawn, again):
            return Verdict(f"another process gives other values for {in_words(lost)}")
    return Verdict()


def _draw_in(child: Process, payload: bytes, request: Request) -> tuple[DecodedSample, bool]:
    """The first sample, and whether the source splits."""
    deadline = math.inf

    def wait() -> None:
        if time.monotonic() > deadline:
            raise _TimedOut

    probe = ChildProbe(child, payload, request.scope, wait)
    deadline = time.monotonic() + (request.options.sample_timeout or math.inf)
    sample = probe.first_sample(_FIRST_ITEM)
    child.call(close_in_child)
    return sample, probe.splits


def _draw_here(request: Request) -> DecodedSample | None:
    with (
        contextlib.suppress(MaterializeError, Exhausted),
        request.running(),
        probe_here(request.recipe, request.scope, prepares=True) as probe,
    ):
        return probe.first_sample(_FIRST_ITEM)
    return None
