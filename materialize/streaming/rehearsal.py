"""Asks whether a stream's builder, which is another process, makes what the trainer's would.

The builder's process draws the first sample, and the trainer's draws it once that has gone well.
Both happen before `stream` returns, since the source borrows the trainer's random generators.
The builder later compares its own workers with itself (see building.checks.rehearsal).
"""

import contextlib
import math
import time
from typing import NamedTuple

from materialize.building.checks.comparing import DecodedSample, differing_fields, in_words
from materialize.building.checks.probe import ChildProbe, close_in_child, probe_here
from materialize.building.request import Request
from materialize.building.workers.process import Died, Process
from materialize.errors import MaterializeError
from materialize.sources.adapters import Exhausted
from materialize.sources.shipping import ship

_FIRST_ITEM = 0


class Verdict(NamedTuple):
    # Why no other process may build, if so.
    objection: str | None = None
    # The trial draw may move some library's state on. A split source is reseeded for each item,
    # but an ordered one must start in a process that has not drawn yet.
    child_can_build: bool = False


class _TimedOut(Exception):
    """The first sample took longer than `sample_timeout`."""


def rehearse(request: Request, child: Process) -> Verdict:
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
