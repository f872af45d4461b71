"""Rows are taken in bundles from many shards, and large rows from any number of them."""

import os

import numpy as np
import pytest
import tensorflow as tf

from materialize import concat
from materialize.reading import mapped
from tests.support.caches import batches, counted, graph_ops, shards, store, unbatched
from tests.support.helpers import flip, labels, plain

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field")


@pytest.fixture(params=["lone rows", "bundles", "large fields"])
def bundled(request, monkeypatch):
    monkeypatch.setattr(mapped, "FEW_FILES", 1)
    monkeypatch.setattr(mapped, "bundle_rows", lambda *_: 1 if request.param == "lone rows" else 3)
    if request.param == "large fields":
        monkeypatch.setattr(mapped, "LARGE_SAMPLE_BYTES", 1)
        monkeypatch.setattr(mapped, "SMALL_FIELD_BYTES", 8)


def sample(i):
    return {
        "aligned": np.full((4, 16), i, np.uint8),
        "unaligned": np.arange(i, i + 5, dtype=np.uint16),
        "flag": i % 2 == 0,
        "number": np.uint64(i),
        "text": bytes([i]) * (i % 3 * 64 + i % 2 * 7),
        "boxes": np.full((i % 4, 4), i, np.float32),
    }


def test_every_kind_of_field_comes_back_in_the_order_asked_for(path, format, bundled):
    cache = store([*map(sample, range(23))], path, format=format, shard_size=900)
    assert len(shards(cache)) > 3
    order = np.random.default_rng(0).integers(0, 23, 50)
    dataset = cache.select(order).dataset(batch_size=7)
    assert "MapDefun" in graph_ops(dataset)
    assert plain(unbatched(dataset)) == plain([sample(i) for i in order.tolist()])


@pytest.mark.parametrize("file", [0, 1, 2])
def test_damage_names_the_file(path, bundled, file):
    samples = [(np.full(64, i, np.uint8), bytes([i]) * 62) for i in range(12)]
    cache = store(samples, path, shard_size=4 * 126)
    dataset = cache.dataset(batch_size=5, shuffle=True)
    shard = shards(cache)[1]
    name = (shard.table, *shard.fields)[file]
    flip(path / name, 100)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{name}.*checksum"):
        list(dataset)
    for damage in (lambda: os.truncate(path / name, 64), (path / name).unlink):
        damage()
        with pytest.raises(tf.errors.OpError, match=name):
            list(dataset.repeat(2))


def test_a_checkpoint_gives_the_rest(path, tmp_path, bundled):
    samples = [(np.full(50_000, i, np.uint8), i) for i in range(12)]
    cache = store(samples, path, shard_size=200_000).select(np.tile(np.arange(12), 3))
    dataset = cache.dataset(batch_size=2, shuffle=True, shuffle_seed=1, fields=(1, 1))
    iterator = iter(dataset)
    next(iterator)
    saved = tf.train.Checkpoint(iterator).write(str(tmp_path / "saved"))
    rest = labels(iterator)
    tf.train.Checkpoint(iterator).read(saved)
    assert labels(iterator) == rest and len(rest) == 34


def test_large_rows_of_two_shards_are_taken_one_by_one(path, format):
    samples = [(np.full(30_001, i, np.uint8), i) for i in range(4)]
    dataset = store(samples, path, format=format, shard_size=60_000).dataset(shuffle=True)
    assert "DynamicStitch" not in graph_ops(dataset)
    assert sorted((int(i), int(x[-1])) for x, i in dataset) == [(i, i) for i in range(4)]


def test_further_shards_add_no_op(path):
    def ops(copies):
        dataset = concat([cache] * copies).dataset(batch_size=4, shuffle=True)
        assert sorted(labels(dataset)) == sorted([*range(3)] * copies)
        graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
        return sum(len(function.node_def) for function in graph.library.function)

    cache = counted(3, path)
    assert ops(50) == ops(40)


def test_large_rows_keep_each_epochs_short_last_batch(path):
    samples = [(np.full(30_000, i, np.uint8), i) for i in range(5)]
    cache = store(samples, path, shard_size=60_000)
    dataset = cache.dataset(batch_size=3, epochs=2, start=1)
    assert batches(dataset) == [[3, 4], [0, 1, 2], [3, 4]]


def test_bundles_are_for_groups_to_which_a_shard_gives_several_rows():
    assert mapped.bundle_rows(4096, 256) == 8
    assert mapped.bundle_rows(1024, 256) == 1
