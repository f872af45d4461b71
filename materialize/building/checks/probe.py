"""A probe is an extra copy of a source, which a check draws from. It stores nothing.

It shares no object with the caller's source, so what it does to its inputs or to itself reaches
neither the cache nor the caller.
"""

import atexit
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from materialize.building.checks.comparing import DecodedSample, decode_sample
from materialize.building.stopping import check_stop
from materialize.building.watching import Copy
from materialize.building.workers.process import POLL_SECONDS, Died, Process
from materialize.errors import SourceError
from materialize.keys.scope import ReadScope
from materialize.schema.samples import Encoded
from materialize.sources.adapters import Exhausted
from materialize.sources.recipe import Recipe
from materialize.sources.shipping import copy_of, load_recipe


class Probe(Copy):
    """Get one from `probe_here`."""

    def sample(self, item: int, place: int = 0) -> Encoded | None:
        """Draws an item only as far as that sample."""
        return next(itertools.islice(self.each_sample(item), place, None), None)

    def first_sample(self, item: int) -> DecodedSample:
        return decode_sample(self.sample(item))

    def draw_whole(self, item: int) -> None:
        for _ in self.each_sample(item):
            pass


def probe_here(recipe: Recipe, scope: ReadScope, *, prepares: bool = False) -> Probe:
    """A probe in this process. It `prepares` that, unless another copy has."""
    return Probe(copy_of(recipe, recipe.modules), scope, prepares=prepares)


class ChildProbe:
    """A probe in a new process, as a worker would have it. Its errors are `SourceError`s."""

    def __init__(
        self, child: Process, payload: bytes, scope: ReadScope, wait: Callable[[], None]
    ) -> None:
        """`wait` is called while the child works, and may raise to give up."""
        self._child, self._wait = child, wait
        self.splits: bool = self._call(_open_in_child, payload, scope)

    def first_sample(self, item: int) -> DecodedSample:
        sample: DecodedSample = self._call(_in_child, Probe.first_sample, item)
        return sample

    def draw_whole(self, item: int) -> None:
        self._call(_in_child, Probe.draw_whole, item)

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        self._child.start(function, *args)
        try:
            while (returned := self._child.poll(POLL_SECONDS)) is None:
                self._wait()
        except Died as death:
            raise SourceError(f"A copy of the source, started to compare it, {death}.") from death
        return returned.value


@contextlib.contextmanager
def child_probe(payload: bytes, scope: ReadScope, stop: threading.Event) -> Iterator[ChildProbe]:
    with Process(threads=1) as child:
        yield ChildProbe(child, payload, scope, lambda: check_stop(stop))


# The probe that a child process holds.
_held: list[Probe] = []


def _open_in_child(payload: bytes, scope: ReadScope) -> bool:
    """Returns whether the source splits."""
    close_in_child()
    _held.append(Probe(load_recipe(payload), scope, prepares=True))
    return _held[0].source.adapter.splits


def _in_child(method: Callable[[Probe, int], Any], item: int) -> Any:
    try:
        return method(_held[0], item)
    except Exhausted:
        raise SourceError("The source has no such sample.") from None


@atexit.register
def close_in_child() -> None:
    while _held:
        _held.pop().close()
