"""Which items each part of a split build makes.

Parts are consecutive runs of items, so that merging them is a copy. No part hears from another:
each works its share out from the source alone, and all come to the same boundaries.
"""

import contextlib
import math
import threading
from dataclasses import replace

import msgspec

from materialize.building.checks.probe import Probe, probe_here
from materialize.building.checks.repeats import refuse_repeated_streams
from materialize.building.planning.plan import Work
from materialize.building.request import Request, endless_error, refuse_for_ordered_source
from materialize.errors import SourceError
from materialize.storage.records import Part, share_of

# The margin of the last part's estimate, in standard deviations.
_MARGIN = 4


def with_share(request: Request, work: Work, stop: threading.Event) -> Work:
    """Asks the source which items a new part is to make."""
    part = work.draft.part
    if part is None or part.stop is not None:
        return work
    with probe_here(request.recipe, request.scope, prepares=True) as probe:
        adapter = probe.source.adapter
        if not adapter.splits:
            refuse_for_ordered_source(request.options)
        share = share_of(_items_in_all(part.n, probe), part.index, part.count)
        if share.start and adapter.first_own_item:
            # No other part's samples are here for this one's to be compared with.
            refuse_repeated_streams(probe, _field_names(probe), stop)
    part = msgspec.structs.replace(part, first=share.start, stop=share.stop, length=adapter.length)
    return replace(work, draft=msgspec.structs.replace(work.draft, part=part))


def _field_names(probe: Probe) -> set[str]:
    with contextlib.suppress(SourceError):
        return {name for sample in probe.samples(0) for name in sample.schema.tree.names()}
    return set()


def _items_in_all(n: int | None, probe: Probe) -> int:
    source = probe.source
    length, cycles = source.adapter.length, source.adapter.cycles
    if n is None or source.adapter.lazy:
        if length is None:
            raise endless_error()
        return length
    if not source.batched:
        items = n
    elif length and cycles:
        # The last batch of each epoch may be short.
        epoch = _rows(probe, 0) * (length - 1) + _rows(probe, length - 1)
        epochs, rest = divmod(n, epoch)
        items = epochs * length + min(-(-rest // _rows(probe, 0)), length)
    else:
        items = -(-n // _rows(probe, 0))
    return items if length is None or cycles else min(items, length)


def _rows(probe: Probe, item: int) -> int:
    try:
        return max(len(probe.samples(item)), 1)
    except SourceError:
        # The part that has this item will report it, or skip it.
        return 1


def samples_for_last_part(part: Part, made: int, skip_errors: int) -> int:
    """How many samples the last part needs, given that its own share has `made`.

    Where items give fewer samples than was planned for, the other parts fall short too. The last
    one makes up for them, going by what it saw of its own items.
    """
    assert part.n and part.stop
    own_items, earlier_items = part.stop - part.first, part.first
    # Samples for each item: as the shares were planned, and as this part found.
    planned = part.n / part.stop
    found = made / own_items if own_items else planned

    # Each planned sample is taken to come or not by chance. If none came, one more item might.
    variance_of_item = max(found, 1 / (own_items + 1)) * max(planned - found, 0)
    # The earlier items vary by themselves, and `found` is only an estimate too.
    spread = earlier_items * (1 + earlier_items / max(own_items, 1))
    deviation = math.sqrt(variance_of_item) * math.sqrt(spread)

    least_before = earlier_items * min(found, planned) - _MARGIN * deviation
    if earlier_items:
        least_before -= skip_errors * math.ceil(planned)
    return part.n - max(math.ceil(least_before), 0)
