"""A probe is an extra copy of a source, which every check draws from, here or in a new process.

It stores nothing, and shares no object with the caller's source, so what it does to its inputs or
to itself reaches neither the cache nor the caller. The files that it reads are watched.
"""

import atexit
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.building.process import POLL_SECONDS, Died, Process
from materialize.building.stopping import check_stop
from materialize.building.watching import Copy
from materialize.errors import SourceError
from materialize.keys.scope import ReadScope
from materialize.schema.codecs import BLANK
from materialize.schema.samples import Encoded
from materialize.schema.values import decode_array
from materialize.sources.adapters import Exhausted
from materialize.sources.recipe import Recipe
from materialize.sources.shipping import class_held_twice, copy_of, load_recipe

# Another number of threads, or another CPU, adds floats up in another order.
_ROUNDING_STEPS = 256
_MOST_ROUNDING = 2e-3


class DecodedSample(NamedTuple):
    """A sample as one process made it. If its item gave none, it has no fields."""

    fields: dict[str, NDArray[Any]]
    process: int
    # In a worker: see `class_held_twice`.
    doubled_class: str = ""

    def is_process_id(self, name: str) -> bool:
        return self.fields[name].size == 1 and self.fields[name].item() == self.process


def decode_sample(sample: Encoded | None) -> DecodedSample:
    if sample is None:
        return DecodedSample({}, os.getpid())
    names, fields = sample.schema.tree.names(), sample.schema.fields
    parts = zip(names, fields, sample.shapes, sample.values, strict=True)
    values = {name: decode_array(field, extent, data) for name, field, extent, data in parts}
    return DecodedSample(values, os.getpid())


def decode_in_worker(sample: Encoded | None, recipe: Recipe) -> DecodedSample:
    return decode_sample(sample)._replace(doubled_class=class_held_twice(recipe.mentions))


def differing_fields(one: DecodedSample, other: DecodedSample) -> set[str]:
    differing = one.fields.keys() ^ other.fields.keys()
    for name in one.fields.keys() & other.fields.keys():
        # A field that records which process made the sample is meant to differ.
        names_its_maker = one.is_process_id(name) and other.is_process_id(name)
        if not names_its_maker and not _is_same(one.fields[name], other.fields[name]):
            differing.add(name)
    return differing


def differing_anywhere(some: Iterable[DecodedSample], others: Iterable[DecodedSample]) -> set[str]:
    """Compares pair by pair, as far as both go."""
    return set().union(*map(differing_fields, some, others))


def _is_same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if BLANK in (one.shape, other.shape):
        # It is stored in its field's dtype and rank.
        return one.shape[:1] == other.shape[:1]
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if one.dtype.kind not in "fc":
        is_text = one.dtype.kind == "O"
        return one.tolist() == other.tolist() if is_text else one.tobytes() == other.tobytes()
    if one.tobytes() == other.tobytes():
        return True
    tolerance = min(_ROUNDING_STEPS * float(np.finfo(one.dtype).eps), _MOST_ROUNDING)
    sizes = np.abs(one[np.isfinite(one)])
    # A value near zero may be the difference of two typical ones, and has their rounding.
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return np.allclose(one, other, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def in_words(fields: set[str]) -> str:
    names = ", ".join(map(repr, sorted(fields)))
    return f"field {names}" if len(fields) == 1 else f"fields {names}"


class Probe(Copy):
    """Get one from `probe_here`."""

    def sample(self, item: int, place: int = 0) -> Encoded | None:
        """Draws an item only as far as that sample."""
        return next(itertools.islice(self.each_sample(item), place, None), None)

    def first_sample(self, item: int) -> DecodedSample:
        return decode_sample(self.sample(item))

    def first_sample_in_worker(self, item: int) -> DecodedSample:
        return decode_in_worker(self.sample(item), self.source.recipe)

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
        sample: DecodedSample = self._call(_in_child, Probe.first_sample_in_worker, item)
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
