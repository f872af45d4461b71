"""A slow source leaves few files in the journal, and many shards leave few drafts."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from materialize import SourceError, build, follow, indexed
from materialize.building import drawing
from materialize.building.assembly import assembler, merger
from materialize.building.assembly.recovery import ChunkFinder
from materialize.schema.samples import encode
from materialize.storage.block import Block, BlockReader
from materialize.storage.folder import Folder
from materialize.storage.journal import write_chunk
from materialize.storage.segment import Segment
from materialize.storage.status import read_status
from materialize.storage.table import cursor_of
from tests.support.caches import counted, shards
from tests.support.helpers import labels, wait_for

LINEAGE = "0" * 12


class Journal:
    """Commits chunks and has them merged, as a build would."""

    def __init__(self, path):
        self.folder = Folder(path)
        self.folder.journal.path.mkdir()
        self.merger = merger.ChunkMerger(self.folder.journal, LINEAGE)
        self.finder, self.copied = ChunkFinder(self.folder, LINEAGE), 0

    def commit(self, values, cursors, **options):
        samples = [encode(value, None, False, {})[0] for value in values]
        schema = samples[0].schema if samples else None
        write_chunk(self.folder.journal.path, LINEAGE, schema, samples, cursors, **options)
        self.merger.add(*self.finder.new_chunks())

    def merge(self):
        for chunk in self.merger.merge_if_due():
            self.copied += chunk.rows
            self.folder.journal.remove(chunk.table)
        self.finder.new_chunks()

    def recovered(self):
        found = ChunkFinder(self.folder, LINEAGE).intact_chunks({})
        return sorted(found, key=lambda segment: segment.first)


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    monkeypatch.setattr(merger, "_TIERS", (4, 16, 64))
    return Journal(tmp_path)


def test_a_sample_is_copied_once_for_each_tier_and_few_files_remain(journal):
    for i in range(150):
        journal.commit([np.arange(i % 3)], [cursor_of(i), cursor_of(i + 1)])
        journal.merge()
    segments, sizes = journal.recovered(), []
    assert [segment.rows for segment in segments] == [64, 64, 16, 4, 1, 1]
    assert [segment.span for segment in segments][-1].block == journal.merger.segments()[
        -1
    ].span.block
    assert journal.copied <= 3 * 150
    for segment in segments:
        with BlockReader(segment.span, segment.schema) as reader:
            sizes += map(len, reader.samples())
    assert sizes == [i % 3 for i in range(150)]


def test_empty_items_are_merged_and_skipped_ones_and_the_first_opening_are_not(journal):
    for i in range(14):
        if i == 8:
            journal.merger.add(Segment.empty(journal.folder, cursor_of(8), cursor_of(9)))
        elif i in (1, 4, 7):
            journal.commit([], [cursor_of(i)], stop=cursor_of(i + 1))
        else:
            journal.commit([i], [cursor_of(i), cursor_of(i + 1)], opens_stream=i in (0, 3))
    journal.merge()
    found = [(s.first >> 24, s.stop >> 24, s.rows, s.opens_stream) for s in journal.recovered()]
    assert found == [(0, 1, 1, True), (1, 8, 4, False), (9, 14, 5, False)]


def test_an_unfinished_item_is_merged_apart_and_a_chunk_keeps_its_age(journal):
    cursors = [cursor_of(item, taken) for item in range(2) for taken in range(6)]
    for before, after in itertools.pairwise(cursors):
        journal.commit([before], [before, after])
    os.utime(
        journal.folder.journal.path / journal.merger.segments()[0].span.block.table, (1000, 1000)
    )
    journal.merge()
    first, second = journal.recovered()
    assert (first.stop, second.stop) == (cursor_of(1), cursor_of(1, 5))
    assert os.path.getmtime(first.span.url(first.span.block.table)) == 1000


@pytest.mark.parametrize(
    ("sample_bytes", "count"), [(8, 10**5), (12_288, 10**5), (150_528, 14_000)]
)
def test_few_files_wait_for_a_shard_however_many_samples(
    tmp_path, monkeypatch, sample_bytes, count
):
    def unwritten(first, stop):
        rows = (stop - first) >> 24
        block = Block("chunk", rows, rows * sample_bytes, first, stop, 0, "", 0, (), {})
        return Segment.of_block(None, block, None)

    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    chunks, most = merger.ChunkMerger(None, LINEAGE), 0
    chunks._merged = lambda group: unwritten(group[0].first, group[-1].stop)
    for i in range(count):
        chunks.add(unwritten(cursor_of(i), cursor_of(i + 1)))
        # A merge comes every 14 or 100 samples.
        if i % (count // 1000) == 0:
            chunks.merge_if_due()
            most = max(most, len(chunks.segments()))
    assert sum(span.rows for span in chunks.segments()) == count
    assert most < 100


def watched(i):
    """At sample 120, notes what a follower sees, and fails."""
    if i == 120 and (path := os.environ.get("WATCHED")):
        folder = Folder(Path(path))
        wait_for(lambda: read_status(folder).available == 120)
        raise RuntimeError(sorted(labels(follow(path, batch_size=120).take(1))) == [*range(120)])
    return np.full(3, i), i


def test_merged_chunks_are_followed_resumed_and_sealed_as_any_others(tmp_path, monkeypatch):
    options = {"workers": 1, "progress": False, "version": "1"}
    whole = build(indexed(watched), 130, tmp_path / "whole", **options)
    monkeypatch.setattr(drawing, "COMMIT_SECONDS", 0.001)
    monkeypatch.setattr(drawing, "_CHUNK_ROWS", 1)
    monkeypatch.setattr(assembler, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(merger, "MERGE_SECONDS", 0)
    monkeypatch.setenv("WATCHED", str(tmp_path / "slow"))
    with pytest.raises(SourceError, match="RuntimeError: True"):
        build(indexed(watched), 130, tmp_path / "slow", **options)
    folder = Folder(tmp_path / "slow")
    assert len(list(folder.journal.path.glob("*.chunk"))) < 30
    assert folder.committed(folder.read_draft()) == 120
    monkeypatch.delenv("WATCHED")
    resumed = build(indexed(watched), 130, folder.path, **options)
    assert shards(resumed) == shards(whole)


def test_drafts_of_many_small_shards_add_up_to_a_few_manifests(path, monkeypatch):
    listed, write_draft = [], Folder.write_draft

    def counting_shards(folder, draft):
        listed.append(len(draft.shards))
        write_draft(folder, draft)

    monkeypatch.setattr(Folder, "write_draft", counting_shards)
    cache = counted(150, path, rows_per_shard=1)
    assert labels(cache) == [*range(150)]
    assert sum(listed) < 18 * 150
