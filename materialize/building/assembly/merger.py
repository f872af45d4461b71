"""Merges the small chunks that wait for their shard.

A slow source commits each sample as a file of its own, and a shard may take days to fill. Live
readers open every listed file, and the builder lists them all each second. So neighbouring chunks
are merged, in tiers: a sample is copied about once for each tier, and a few dozen files remain.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from materialize.schema.fields import Schema
from materialize.storage.block import Block, BlockReader
from materialize.storage.files import sync
from materialize.storage.journal import write_chunk
from materialize.storage.records import Record
from materialize.storage.segment import Segment
from materialize.storage.stores import LocalStore
from materialize.storage.table import AFTER, cursor_of, item_at

# A reader that loses a race with a deletion tries again, so deletions come in rare bursts.
MERGE_SECONDS = 10.0
_MOST_NEW_CHUNKS = 512
# Chunks with fewer samples than a tier are merged once they have that many together.
_TIERS = 16, 256, 4096
# Chunks of these sizes are left alone: a worker's, whose source is not slow, and a merged one.
_LARGE_BYTES, _LARGE_MERGED_BYTES = 4 << 20, 16 << 20
# A merged chunk is put together in memory. Chunks are merged at this size in any tier.
_MOST_BYTES, _MOST_ROWS = 32 << 20, 1 << 16


class ChunkMerger:
    """Is shown each segment that the sealer gets."""

    def __init__(self, journal: LocalStore, lineage: str) -> None:
        self._journal, self._lineage = journal, lineage
        self._segments: list[Segment] = []
        # The cursors at which merged chunks begin.
        self._merged_firsts: set[int] = set()
        self._new_chunks, self._merged_at = 0, time.monotonic()
        # The chunk with the first sample of the source's first copy. It is never merged, since a
        # resumed build's check for repeats looks for that mark.
        self._first_opening: Segment | None = None

    def add(self, segment: Segment) -> None:
        self._segments.append(segment)
        self._new_chunks += 1
        if segment.opens_stream and self._first_opening is None:
            self._first_opening = segment

    def replace_each(self, copies_of: Callable[[Segment], list[Segment]]) -> None:
        self._segments = [copy for segment in self._segments for copy in copies_of(segment)]

    def clear(self) -> None:
        self._segments, self._new_chunks = [], 0
        self._merged_firsts.clear()

    def segments(self) -> list[Segment]:
        return [segment for segment in self._segments if segment.rows]

    def merge_if_due(self) -> list[Block]:
        """Returns the chunks that merged ones now stand for. The caller deletes them."""
        is_late = time.monotonic() - self._merged_at >= MERGE_SECONDS
        if not is_late and self._new_chunks < _MOST_NEW_CHUNKS:
            return []
        replaced = []
        for tier in _TIERS:
            replaced += self._merge_tier(tier)
        self._new_chunks, self._merged_at = 0, time.monotonic()
        return replaced

    def _merge_tier(self, tier: int) -> list[Block]:
        segments, replaced = [], []
        for group in self._groups(tier):
            rows, size = sum(one.rows for one in group), sum(map(_bytes, group))
            is_large_enough = rows >= tier or size >= _MOST_BYTES
            if len(group) > 1 and is_large_enough:
                replaced += [one.span.block for one in group]
                segments.append(self._merged(group))
                self._merged_firsts.add(group[0].first)
            else:
                segments += group
        self._segments = segments
        return replaced

    def _groups(self, tier: int) -> Iterator[list[Segment]]:
        """All the segments, with those that could become one chunk together."""
        for are_small, run in itertools.groupby(self._segments, lambda s: self._is_small(s, tier)):
            if are_small:
                for group in _within_limits(list(run)):
                    yield from _cut_after_whole_items(group)
            else:
                yield from ([segment] for segment in run)

    def _is_small(self, segment: Segment, tier: int) -> bool:
        block = segment.span.block
        is_whole = (segment.first, segment.stop) == (block.first, block.stop)
        is_own_chunk = segment.is_in_chunk and is_whole and not segment.is_borrowed
        is_free = is_own_chunk and segment is not self._first_opening
        large = _LARGE_MERGED_BYTES if segment.first in self._merged_firsts else _LARGE_BYTES
        return is_free and segment.rows < tier and block.bytes < large

    def _merged(self, group: list[Segment]) -> Segment:
        filled = [segment for segment in group if segment.rows]
        schema, samples, cursors = _common_schema(filled), [], [group[0].first]
        for segment in filled:
            with BlockReader(segment.span, schema) as reader:
                for rows in reader.checked_row_groups():
                    samples += reader.stored_samples(rows)
                    cursors += rows.table[:, AFTER].tolist()
        journal, stop = self._journal.path, group[-1].stop
        record = Record()
        for segment in group:
            record.add(segment.record)
        lineage = self._lineage
        path = write_chunk(journal, lineage, schema, samples, cursors, stop=stop, record=record)
        _make_lasting(path, oldest_part=journal / filled[0].span.block.table)
        return Segment.of_chunk(self._journal, path.name)


def _bytes(segment: Segment) -> int:
    return segment.span.block.bytes


def _within_limits(run: list[Segment]) -> Iterator[list[Segment]]:
    group, rows, size = [], 0, 0
    for segment in run:
        group.append(segment)
        rows, size = rows + segment.rows, size + _bytes(segment)
        if rows >= _MOST_ROWS or size >= _MOST_BYTES:
            yield group
            group, rows, size = [], 0, 0
    yield group


def _cut_after_whole_items(group: list[Segment]) -> list[list[Segment]]:
    """An unfinished item gets a chunk of its own, which recovery can delete if it must."""
    ends = (at for at, one in enumerate(group, 1) if one.stop == cursor_of(item_at(one.stop)))
    whole = max(ends, default=0)
    return [group[:whole], group[whole:]]


def _common_schema(segments: list[Segment]) -> Schema:
    schema, *others = (segment.schema for segment in segments if segment.schema)
    for other in others:
        schema = schema.widened(other)
    return schema


def _make_lasting(path: Path, oldest_part: Path) -> None:
    """Its parts may have been on the disk for hours, and a power cut must not lose them now."""
    # `stats().age` goes by this time.
    stored_at = oldest_part.stat().st_mtime
    os.utime(path, (stored_at, stored_at))
    sync(path)
    sync(path.parent)
