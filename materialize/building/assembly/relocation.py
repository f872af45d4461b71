"""Cuts stored segments down to the items that a plan keeps, and moves them to their new places."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

from materialize.building.assembly.limits import NO_END
from materialize.building.assembly.segment import Segment
from materialize.building.planning.updates import Move
from materialize.storage.shard import narrowest_schema
from materialize.storage.table import cursor_of, item_at, items_before

# From one cursor up to another.
Stretch = tuple[int, int]


def whole_items(segments: Sequence[Segment]) -> list[Segment]:
    """The segments, less each item that they do not cover from its start to its end."""
    return _within(segments, _whole_stretches(segments))


def borrowed(
    segments: Sequence[Segment],
    moves: Sequence[Move],
    fixed_schema: bool,
    newer: Sequence[Segment] = (),
) -> list[Segment]:
    """Another lineage's segments in their new places, less the items that `newer` ones hold."""
    stretches = [(cursor_of(move.first), cursor_of(move.stop)) for move in moves]
    taken = []
    for segment in segments:
        among = _overlapping(stretches, segment)
        for part, move in zip(segment.parts(stretches[among]), moves[among], strict=True):
            moved = part.shifted(cursor_of(move.to) - cursor_of(move.first))
            taken.append(replace(moved, is_borrowed=True, opens_stream=False, record=None))
    edges = [0, *itertools.chain(*_whole_stretches(newer)), NO_END]
    lacking = list(zip(edges[::2], edges[1::2], strict=True))
    taken = _within(taken, [(first, stop) for first, stop in lacking if first < stop])
    return taken if fixed_schema else [_narrowed(segment) for segment in taken]


def _whole_stretches(segments: Sequence[Segment]) -> list[Stretch]:
    whole = []
    for first, stop in _covered(segments):
        if items_before(first) < item_at(stop):
            whole.append((cursor_of(items_before(first)), cursor_of(item_at(stop))))
    return whole


def _within(segments: Sequence[Segment], stretches: Sequence[Stretch]) -> list[Segment]:
    return [part for one in segments for part in one.parts(stretches[_overlapping(stretches, one)])]


def _narrowed(segment: Segment) -> Segment:
    """The samples that made a dimension vary may be among those that are gone."""
    if segment.rows and segment.schema and any(field.varies for field in segment.schema.fields):
        return replace(segment, schema=narrowest_schema(segment.span, segment.schema))
    return segment


def _covered(segments: Sequence[Segment]) -> list[Stretch]:
    covered: list[Stretch] = []
    for first, stop in sorted((segment.first, segment.stop) for segment in segments):
        if covered and first <= covered[-1][1]:
            covered[-1] = covered[-1][0], max(covered[-1][1], stop)
        else:
            covered.append((first, stop))
    return covered


def _overlapping(stretches: Sequence[Stretch], segment: Segment) -> slice:
    """Which of these sorted, disjoint stretches the segment has a part in."""
    low = bisect.bisect_right(stretches, segment.first, key=lambda stretch: stretch[1])
    high = bisect.bisect_left(stretches, segment.stop, key=lambda stretch: stretch[0])
    return slice(low, high)
