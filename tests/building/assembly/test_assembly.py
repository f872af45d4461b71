"""The backlog, the sequencer and the sealer, each on its own."""

import numpy as np
import pytest
from msgspec.structs import replace

from materialize import SampleError
from materialize.building.assembly.order import Backlog, Limits, Sequencer
from materialize.building.assembly.recovery import ChunkFinder, borrowed, whole_items
from materialize.building.planning.updates import Move
from materialize.schema.samples import encode
from materialize.storage.assembly import Sealer
from materialize.storage.folder import Folder
from materialize.storage.journal import write_chunk
from materialize.storage.manifest import Manifest
from materialize.storage.segment import Segment
from materialize.storage.table import cursor_of

LINEAGE = "0" * 12
DRAFT = Manifest("tf", "", LINEAGE, {}, LINEAGE)


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.journal.path.mkdir()
    return folder


@pytest.fixture
def chunk(folder):
    """Makes the segment of some items, each of which is one sample of 8 bytes."""
    finder = ChunkFinder(folder, LINEAGE)

    def make(first, stop, dtype=np.int64):
        samples = [encode(dtype(i), None, False, {})[0] for i in range(first, stop)]
        cursors = [*map(cursor_of, range(first, stop + 1))]
        write_chunk(folder.journal.path, LINEAGE, samples[0].schema, samples, cursors)
        return finder.new_chunks()[0]

    return make


def stretch(segment):
    return segment.first >> 24, segment.stop >> 24, segment.rows


def test_a_backlog_finds_what_is_next_and_what_is_missing(folder):
    backlog = Backlog()
    for first, stop in [(7, 9), (2, 4), (2, 5), (3, 4)]:
        backlog.add(Segment.empty(folder, first, stop))
    assert backlog.gaps(0, 20) == [(0, 2), (5, 7), (9, 20)]
    assert backlog.gaps(3, 6) == [(5, 6)]
    assert backlog.next_at(1) is None
    assert backlog.next_at(2).stop == 5
    assert len(backlog.drop_before(5)) == 3


def test_a_sequencer_takes_each_sample_once_and_stops_at_its_limits(chunk):
    sequencer = Sequencer(DRAFT)
    limits = Limits(samples=7, pass_end=cursor_of(5))
    for segment, expected in [(chunk(0, 4), (0, 4, 4)), (chunk(2, 9), (4, 7, 3))]:
        assert not sequencer.has_reached(limits)
        part = sequencer.wanted_part(segment, limits)
        sequencer.take(part, limits)
        assert stretch(part) == expected
    assert sequencer.has_reached(limits)
    assert sequencer.total == 5
    with pytest.raises(SampleError, match="sample 7"):
        sequencer.take(chunk(7, 8, np.float32), Limits())


def test_a_sealer_closes_a_shard_at_its_size_and_keeps_a_stored_one(folder, chunk):
    sealer, segment = Sealer(folder, replace(DRAFT, shard_size=30)), chunk(0, 9)
    sealer.add(sealer.fitting(segment))
    assert sealer.is_full and sealer.seal(segment.schema)
    assert sealer.sealed[0].rows == 4

    stored = sealer.sealed[0]
    again = Sealer(folder, replace(DRAFT, shard_size=10))
    again.add(again.fitting(stored))
    assert not again.seal(segment.schema)
    assert again.sealed == sealer.sealed


def test_borrowed_items_move_to_their_new_places(chunk):
    moved = borrowed([chunk(0, 6)], [Move(0, 2, 10), Move(3, 6, 0)], fixed_schema=False)
    assert [*map(stretch, moved)] == [(10, 12, 2), (0, 3, 3)]
    assert stretch(moved[1].head(1)) == (0, 1, 1)


def test_an_item_that_is_covered_in_part_is_dropped(folder):
    ends = [
        (0, cursor_of(1, 2)),
        (cursor_of(1, 2), cursor_of(2, 1)),
        (cursor_of(3, 1), cursor_of(5)),
    ]
    whole = whole_items([Segment.empty(folder, *pair) for pair in ends])
    assert [(one.first, one.stop) for one in whole] == [
        ends[0],
        (cursor_of(1, 2), cursor_of(2)),
        (cursor_of(4), cursor_of(5)),
    ]
