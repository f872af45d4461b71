"""Catches copies of a source that give the same samples as each other.

Equal samples prove nothing: half of a slide is blank. So when two copies open with the same
sample, two more are started and given different seeds. They are at fault only if they then agree
all the way on samples that vary, and that do not follow from the seed.
"""

from collections.abc import Callable

from materialize.building.drawing import DRAWING
from materialize.errors import SourceError
from materialize.sources.recipe import OpenSource

_COMPARED = 24


def refuse_repeated_streams(start_copy: Callable[[], OpenSource]) -> None:
    with DRAWING:
        first, second = start_copy(), start_copy()
        length = first.drawer.length
        count = _COMPARED if length is None else min(_COMPARED, length // 2)
        seen = {}
        for item in range(first.drawer.first_own_item, first.drawer.first_own_item + count):
            seen[item] = _hash(first, item)
            if seen[item] != _hash(second, item + count):
                return
        if len(set(seen.values())) < 2 or all(_hash(first, i) == seen[i] for i in reversed(seen)):
            return
    raise SourceError(
        "The source gives repeated streams: each copy of it, in another worker or after a "
        "restart, yields the same samples whatever the seed. It keeps a counter or a private "
        "random generator, such as default_rng(42). Draw from np.random or from an `rng` "
        "parameter instead; or, if its samples have an order, leave out independent=True or "
        "make sample i depend on i alone."
    )


def _hash(source: OpenSource, item: int) -> int:
    return hash(tuple(value for sample in source.samples(item) for value in sample.values))
