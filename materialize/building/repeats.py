"""Catches copies of a source that give the same samples as each other.

Equal samples prove nothing: half of a slide is blank. So when two copies open with the same
sample, two more are started and given different seeds. They are at fault only if they then agree
all the way on samples that vary, and that do not follow from the seed.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from materialize.building.drawing import DRAWING
from materialize.building.worker import hash_item, hash_shipped_item, start_local_worker
from materialize.errors import SourceError
from materialize.sources.recipe import OpenSource
from materialize.sources.shipping import Unshippable, ship

_COMPARED = 24


@contextlib.contextmanager
def _new_copy(source: OpenSource) -> Iterator[Callable[[int], int]]:
    """Gives the function from an item's number to its hash."""
    from joblib.externals.loky import ProcessPoolExecutor
    from joblib.parallel import LokyBackend

    try:
        with DRAWING:
            payload = ship(source.recipe, source.recipe.modules)
    except Unshippable:
        with DRAWING, contextlib.closing(OpenSource(source.recipe)) as copy:
            yield functools.partial(hash_item, copy)
        return
    # Two copies in one process would share a generator that a module holds, and so differ.
    with ProcessPoolExecutor(
        1,
        initializer=start_local_worker,
        initargs=(os.getpid(), 1, ""),
        env=dict.fromkeys(LokyBackend.MAX_NUM_THREADS_VARS, "1"),
    ) as one:
        yield lambda item: one.submit(hash_shipped_item, payload, item).result()


def refuse_repeated_streams(source: OpenSource) -> None:
    start, length = source.drawer.first_own_item, source.drawer.length
    count = _COMPARED if length is None else min(_COMPARED, length // 2)
    offset = count
    if length and source.drawer.cycles:
        # The same batches, one epoch later.
        count, offset = min(_COMPARED, length), length
    with _new_copy(source) as first, _new_copy(source) as second:
        seen = {}
        for item in range(start, start + count):
            seen[item] = first(item)
            if seen[item] != second(item + offset):
                return
        if len(set(seen.values())) < 2 or all(first(item) == seen[item] for item in reversed(seen)):
            return
    raise SourceError(
        "The source gives repeated streams: each copy of it, in another worker or after a "
        "restart, yields the same samples whatever the seed. It keeps a counter, or a random "
        "generator that cannot be seeded from outside. Draw from np.random or from an `rng` "
        "parameter instead; or, if its samples have an order, leave out independent=True or "
        "make sample i depend on i alone."
    )
