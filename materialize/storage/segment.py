"""Stored samples, together with the stretch of the source that they stand for."""

import bisect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from materialize.limits import BATCH_BITS
from materialize.schema.fields import Schema
from materialize.schema.samples import filled
from materialize.storage.block import Block, BlockReader, Span, table_row
from materialize.storage.journal import read_chunk, write_chunk
from materialize.storage.manifest import Manifest
from materialize.storage.records import InputId, Record
from materialize.storage.stores import LocalStore, Store
from materialize.storage.table import (
    AFTER,
    CHECK,
    SIZE,
    Columns,
    Table,
    cursor_of,
    fingerprint,
    item_at,
    items_before,
)


class Row(NamedTuple):
    """What the row table says of one sample."""

    item: int
    # How many samples of the same item come before it.
    place: int
    field_hashes: dict[str, int]
    sample_hash: int


def place_in_source(before: int, after: int) -> tuple[int, int]:
    """The item of the sample between two cursors, and its place in that item."""
    item = items_before(after) - 1
    # Items that gave no sample may lie between the two.
    return item, max(before - cursor_of(item), 0)


# A cursor past every source's end.
NO_END = 2**62
_NO_LINEAGE = "0" * 12
_NO_BLOCK = Block("chunk", 0, 0, 0, 0, 0, "", 0, (), {})


@dataclass(frozen=True)
class Segment:
    """All that the source gives from cursor `first` up to `stop`, which may be nothing.

    It lies in a chunk of the journal or in a shard. Cutting one reads its row table.
    """

    span: Span
    schema: Schema | None
    first: int
    stop: int
    # Whether its first sample is the first from a newly started copy of the source.
    opens_stream: bool = False
    # Whether its files belong to another lineage, and so are not this build's to list or delete.
    is_borrowed: bool = False
    # Whether this run drew it, as opposed to finding it on the disk.
    is_new: bool = False
    # What a chunk's samples were made from. That of a shard's is in its manifest.
    record: Record | None = None

    @classmethod
    def empty(cls, store: Store, first: int, stop: int) -> "Segment":
        """A stretch in which the source gives nothing."""
        return cls(Span(store, _NO_BLOCK, 0, 0), None, first, stop, is_borrowed=True)

    @classmethod
    def of_block(cls, store: Store, block: Block, schema: Schema | None) -> "Segment":
        return cls(Span(store, block, 0, block.rows), schema, block.first, block.stop)

    @classmethod
    def of_entry(cls, span: Span, schema: Schema | None) -> "Segment":
        """For one of a manifest's `entry_spans`."""
        return cls(span, schema, span.block.first, span.block.stop)

    @classmethod
    def of_chunk(cls, journal: LocalStore, name: str) -> "Segment":
        chunk = read_chunk(journal.path / name)
        segment = cls.of_block(journal, chunk.block, chunk.schema)
        return replace(segment, opens_stream=chunk.opens_stream, record=chunk.record)

    @property
    def items(self) -> range:
        """Those that it stands for, wholly or in part."""
        return range(item_at(self.first), items_before(self.stop))

    @property
    def rows(self) -> int:
        return self.span.rows

    @property
    def is_in_chunk(self) -> bool:
        return self.span.block.format == "chunk"

    @property
    def is_whole_block(self) -> bool:
        return self.rows == self.span.block.rows

    def since(self, cursor: int) -> "Segment":
        """The part from `cursor` on."""
        if cursor <= self.first:
            return self
        span = self.span._replace(low=self.span.low + self._rows_before(cursor))
        return replace(self, span=span, first=cursor, opens_stream=False)

    def until(self, cursor: int) -> "Segment":
        """The part before `cursor`."""
        if cursor >= self.stop:
            return self
        span = self.span._replace(high=self.span.low + self._rows_before(cursor))
        return replace(self, span=span, stop=cursor)

    def head(self, rows: int) -> "Segment":
        """The first `rows` samples, or all of it if it has fewer."""
        if rows > self.rows:
            return self
        last = self.span.low + rows - 1
        assert self.schema
        stop = int(table_row(self.span, self.schema, last)[AFTER])
        return replace(self, span=self.span._replace(high=last + 1), stop=stop)

    def parts(self, stretches: Sequence[tuple[int, int]]) -> list["Segment"]:
        """Its part of each stretch between two cursors, reading the row table at most once."""
        clipped = [(max(first, self.first), min(stop, self.stop)) for first, stop in stretches]
        if clipped in ([], [(self.first, self.stop)]):
            return [self] * len(clipped)
        afters = self._columns([AFTER])[:, 0] if self.rows else np.zeros(0, np.int64)
        parts = []
        for first, stop in clipped:
            low, high = self.span.low + np.searchsorted(afters, [first, stop], "right")
            span = self.span._replace(low=int(low), high=int(high))
            parts.append(replace(self, span=span, first=first, stop=stop, opens_stream=False))
        return parts

    def shifted(self, shift: int) -> "Segment":
        """The same samples, at cursors that are `shift` higher."""
        old = self.span.block
        block = msgspec.structs.replace(
            old, first=old.first + shift, stop=old.stop + shift, shift=old.shift + shift
        )
        span = self.span._replace(block=block)
        return replace(self, span=span, first=self.first + shift, stop=self.stop + shift)

    def has_blanks_under(self, schema: Schema | None) -> bool:
        """Whether it must be `filled` before it can be read under that schema."""
        return self.schema is not None and self.schema.filled_from(schema) != self.schema

    def filled(self, like: Schema, journal: LocalStore) -> list["Segment"]:
        """The same samples, with their empty lists in the dtype and rank that `like` has.

        If that changes them, they are copied to chunks of no lineage, which no later run takes.
        """
        if not self.schema or not self.rows or not self.has_blanks_under(like):
            return [self]
        copies, cursors = [], [self.first]
        with BlockReader(self.span, self.schema) as reader:
            for group in reader.checked_row_groups():
                samples = [filled(sample, like) for sample in reader.stored_samples(group)]
                cursors = [cursors[-1], *group.table[:, AFTER].tolist()]
                path = write_chunk(journal.path, _NO_LINEAGE, samples[0].schema, samples, cursors)
                copies.append(replace(Segment.of_chunk(journal, path.name), is_borrowed=True))
        return copies

    def bytes(self) -> int:
        listed = self.span.listed
        is_known = listed.bytes and self.rows == listed.rows
        return listed.bytes if is_known else int(self.sizes().sum())

    def sizes(self) -> Table:
        """The bytes of each sample."""
        if not self.schema or not self.rows:
            return np.zeros(0, np.int64)
        sizes: Table = self._columns(Columns(self.schema).every(SIZE)).sum(1)
        return sizes

    def each_row(self) -> Iterator[Row]:
        if not self.schema or not self.rows:
            return
        names, before = self.schema.tree.names(), self.first
        with BlockReader(self.span, self.schema) as reader:
            check_columns = reader.columns.every(CHECK)
            for _, table in reader.tables():
                for entry in table:
                    item, place = place_in_source(before, int(entry[AFTER]))
                    checks = entry[check_columns]
                    hashes = dict(zip(names, checks.tolist(), strict=True))
                    yield Row(item, place, hashes, fingerprint(checks))
                    before = int(entry[AFTER])

    def _rows_before(self, cursor: int) -> int:
        if not self.rows:
            return 0
        return int(np.searchsorted(self._columns([AFTER])[:, 0], cursor, "right"))

    def _columns(self, columns: list[int]) -> Table:
        assert self.schema
        with BlockReader(self.span, self.schema) as reader:
            return np.concatenate([table[:, columns] for _, table in reader.tables()])


def empty_inputs(
    manifest: Manifest, store: Store, among: Collection[int] | None = None
) -> list[InputId]:
    """The inputs that gave no sample and did not fail. `among` are the items to look at.

    It reads the row tables of the shards that hold those.
    """
    if not manifest.inputs or not manifest.schema:
        return []
    passed = range(items_before(manifest.first), item_at(manifest.reach))
    items = sorted(item for item in (passed if among is None else among) if item in passed)
    with_samples: set[int] = set()
    for span in manifest.entry_spans(store):
        held = Segment.of_entry(span, manifest.schema).items
        if bisect.bisect_left(items, held.start) < bisect.bisect_left(items, held.stop):
            with BlockReader(span, manifest.schema) as reader:
                for _, table in reader.tables():
                    with_samples.update((table[:, AFTER] - 1 >> BATCH_BITS).tolist())
    ids, skipped = manifest.inputs.ids, {skip.id for skip in manifest.skipped}
    # A window goes over its inputs again and again.
    found = dict.fromkeys(ids[item % len(ids)] for item in items if item not in with_samples)
    return [name for name in found if name not in skipped]
