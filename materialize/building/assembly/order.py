"""Puts segments in the source's order, with no gap and no overlap, up to where the build ends."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace

from materialize.building.planning.plan import Work
from materialize.building.request import Request, endless_error
from materialize.errors import SampleError
from materialize.limits import MAX_SAMPLES
from materialize.schema.fields import Schema
from materialize.schema.tree import Unstorable
from materialize.sources.open_source import OpenSource
from materialize.storage.manifest import Manifest
from materialize.storage.segment import NO_END, Segment
from materialize.storage.table import cursor_of


@dataclass(frozen=True)
class Limits:
    """Assembly stops at `samples` samples or at the cursor `end`, whichever comes first."""

    samples: int = MAX_SAMPLES
    end: int = NO_END
    # Whether the source has nothing past `end`.
    source_ends: bool = False
    # The cursor after one pass over the source, if that is known.
    pass_end: int | None = None

    def ending_at(self, cursor: int) -> "Limits":
        return replace(self, end=cursor, source_ends=True)


def limits_of(request: Request, work: Work) -> Limits:
    """What is known without running the source."""
    draft, finished = work.draft, work.finished
    if draft.part:
        assert draft.part.stop is not None
        return Limits(end=cursor_of(draft.part.stop))
    stored = finished.replaced + finished.count if finished else 0
    limits = Limits()
    if request.n is None and draft.total is not None:
        limits = Limits(samples=max(draft.total, stored))
    elif request.n is not None and not request.refresh:
        dropped = draft.replaced - draft.skip
        limits = Limits(samples=max(dropped + request.n, stored))
    # A cache that was copied in, or that another writer published, may have other inputs.
    if finished and finished.lineage == draft.lineage and finished.ended and draft.ended:
        return limits.ending_at(finished.reach)
    if draft.inputs and not request.refresh:
        return limits.ending_at(cursor_of(len(draft.inputs.ids)))
    return limits


def with_source(limits: Limits, source: OpenSource, wants_one_pass: bool) -> Limits:
    """Adds what only a running source can tell: its length."""
    adapter = source.adapter
    if adapter.length is None:
        if adapter.splits and wants_one_pass:
            raise endless_error()
        return limits
    pass_end = cursor_of(min(adapter.length, MAX_SAMPLES))
    if adapter.cycles and adapter.length and not wants_one_pass:
        return replace(limits, pass_end=pass_end)
    end = min(limits.end, pass_end)
    return replace(limits, pass_end=pass_end, end=end, source_ends=not adapter.cycles)


def _order(segment: Segment) -> tuple[int, bool, int]:
    # Of two that start together, a shard comes before a chunk and a long one before a short.
    return segment.first, segment.is_in_chunk, -segment.stop


class Backlog:
    """Keeps segments in the source's order. They may overlap, and leave gaps."""

    def __init__(self) -> None:
        self._segments: list[Segment] = []

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._segments)

    def add(self, segment: Segment) -> None:
        bisect.insort(self._segments, segment, key=_order)

    def next_at(self, cursor: int) -> Segment | None:
        """The first segment, unless a gap lies between `cursor` and it."""
        if self._segments and self._segments[0].first <= cursor:
            return self._segments[0]
        return None

    def drop_before(self, cursor: int) -> list[Segment]:
        """Removes the leading segments that end by `cursor`, and returns them."""
        dropped = []
        while self._segments and self._segments[0].stop <= cursor:
            dropped.append(self._segments.pop(0))
        return dropped

    def rows_after(self, cursor: int) -> int:
        return sum(segment.rows for segment in self._segments if segment.first >= cursor)

    def gaps(self, first: int, stop: int) -> list[tuple[int, int]]:
        """The stretches between two cursors that no segment covers."""
        gaps, reached = [], first
        for segment in self._segments:
            if reached < segment.first < stop:
                gaps.append((reached, segment.first))
            if segment.first < stop:
                reached = max(reached, segment.stop)
        if reached < stop:
            gaps.append((reached, stop))
        return gaps


class Sequencer:
    """Takes segments one after another, with no gap and no overlap."""

    def __init__(self, draft: Manifest) -> None:
        # The number of the next sample, and where it lies in the source.
        self.count = draft.replaced - draft.skip
        self.cursor = draft.first
        # The narrowest schema that holds every sample so far.
        self.schema = draft.schema
        # The samples in one pass over the source, once that is known.
        self.total = draft.total
        self._inputs = draft.inputs

    def has_reached(self, limits: Limits) -> bool:
        return self.count >= limits.samples or self.cursor >= limits.end

    def wanted_part(self, segment: Segment, limits: Limits) -> Segment:
        """The part of `segment` that comes next, as far as the limits allow."""
        return segment.since(self.cursor).until(limits.end).head(limits.samples - self.count)

    def take(self, segment: Segment, limits: Limits) -> None:
        if segment.schema and segment.rows:
            try:
                self.schema = _joined(self.schema or segment.schema, segment.schema)
            except Unstorable as problem:
                raise SampleError(
                    f"Cannot store {self._name(segment)}: {problem} Earlier samples are kept."
                ) from None
        if limits.pass_end is not None and self.cursor < limits.pass_end <= segment.stop:
            self.total = self.count + segment.until(limits.pass_end).rows
        self.count += segment.rows
        self.cursor = segment.stop

    def _name(self, segment: Segment) -> str:
        """The first sample of `segment`, as a message calls it."""
        if self._inputs is None:
            return f"sample {self.count}"
        item = next(segment.each_row()).item
        return f"sample {self.count}, of input {self._inputs.ids[item % len(self._inputs.ids)]!r}"


def _joined(one: Schema, other: Schema) -> Schema:
    return one.filled_from(other).widened(other.filled_from(one))
