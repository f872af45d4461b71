"""Datasets of some of the samples, and of several caches end to end."""

import numpy as np
import pytest
import tensorflow as tf

from materialize.errors import UsageError
from materialize.reading import embedded, ranges
from tests.support.caches import READERS, batches, counted, shards, store, unbatched, viewed
from tests.support.helpers import flip, labels, plain

SCATTERED = [24, 3, 3, 8, 9, 0, 22, 5, 13, 23]


@pytest.mark.parametrize("reader", READERS)
def test_a_view_comes_in_its_own_order(sharded, reader):
    dataset = viewed(sharded, reader, SCATTERED, batch_size=4)
    assert len(dataset) == 3
    assert batches(dataset) == [[24, 3, 3, 8], [9, 0, 22, 5], [13, 23]]


@pytest.mark.parametrize("reader", ["mapped", "ram"])
def test_long_runs_across_shards(path, reader):
    selected = [*range(130, 200), *range(10, 80), *range(70, 140)]
    assert labels(viewed(counted(200, path, 70), reader, selected, batch_size=64)) == selected


@pytest.mark.parametrize("reader", ["mapped", "ram"])
def test_hosts_share_a_shuffled_view_and_can_start_anywhere(sharded, reader):
    options = {"shuffle": True, "epochs": 2, "batch_size": 2, "drop_remainder": True}
    even = range(0, 24, 2)
    first, second = (viewed(sharded, reader, even, shard=(h, 2), **options) for h in (0, 1))
    assert first.element_spec[0] == tf.TensorSpec((2, 8, 8, 3), tf.uint8)
    mine, yours = labels(first), labels(second)
    assert sorted(mine[:6] + yours[:6]) == sorted(mine[6:] + yours[6:]) == list(even)
    assert mine[:6] != mine[6:]
    assert labels(viewed(sharded, reader, even, shard=(1, 2), start=2, **options)) == yours[4:]


@pytest.mark.parametrize("reader", READERS)
def test_caches_of_both_formats_end_to_end(cache, sharded, reader):
    dataset = viewed([sharded, cache, sharded], reader, [74, 25, 49, 50, 24, 1], batch_size=6)
    assert labels(dataset) == [24, 0, 24, 0, 24, 1]


@pytest.mark.parametrize("reader", READERS)
def test_what_is_left_out_is_not_read(path, reader):
    samples = [(np.full(100, i, np.uint8), bytes([100 + i]) * (10 + i)) for i in range(6)]
    cache = store(samples, path)
    ((pixels, text),) = (shard.fields for shard in shards(cache))
    flip(path / pixels, (path / pixels).read_bytes().index(bytes([2]) * 100))
    flip(path / text, (path / text).read_bytes().index(bytes([102]) * 12))
    kept = [5, 1, 3, 0]
    dataset = viewed(cache, reader, kept, batch_size=3)
    assert plain(unbatched(dataset)) == plain([samples[i] for i in kept])
    with pytest.raises(Exception, match="fails its checksum"):
        list(viewed(cache, reader, [2]))


def test_in_memory_counts_only_the_selected_samples(cache, monkeypatch):
    monkeypatch.setattr(embedded, "GRAPH_BYTES", 1000)
    assert labels(viewed(cache, "in_memory", [7, 2] * 20, batch_size=40)) == [7, 2] * 20
    with pytest.raises(UsageError, match="in_memory=True"):
        viewed(cache, "in_memory", range(5))
    with pytest.raises(UsageError, match=r"300 samples take 1.2 KB in the graph"):
        viewed(cache, "mapped", [7, 2] * 150)


def test_a_scattered_view_of_a_remote_cache_is_served(cache, monkeypatch):
    monkeypatch.setattr(ranges, "_FEW_RUNS", 4)
    assert labels(viewed(cache, "ram", SCATTERED)) == list(SCATTERED)
