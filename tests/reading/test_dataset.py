"""A served cache is a pure graph, and behaves as any other dataset."""

import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

from materialize import load
from materialize.errors import UsageError
from materialize.reading import embedded
from tests.support.caches import READERS, batches, counted, graph_ops, served, shards
from tests.support.helpers import labels

ALL = list(range(25))


@pytest.mark.parametrize("reader", READERS)
def test_graph_is_pure_and_static(sharded, reader):
    dataset = served(sharded, reader, batch_size=4, drop_remainder=True, shuffle=True, epochs=2)
    ops = graph_ops(dataset)
    assert "Fingerprint" in ops
    assert not [op for op in ops if "PyFunc" in op]
    specs = tf.TensorSpec((4, 8, 8, 3), tf.uint8), tf.TensorSpec((4,), tf.int64)
    assert dataset.element_spec == specs
    assert len(dataset) == len(batches(dataset)) == 12


def test_lengths_and_shapes_after_load(path, format):
    cache = load(counted(10, path, format=format).path)
    single, batched = cache.dataset(), cache.dataset(batch_size=4)
    assert (len(single), len(batched)) == (10, 3)
    assert single.element_spec[0].shape == (8, 8, 3)
    assert batched.element_spec[0].shape.as_list() == [None, 8, 8, 3]
    assert batches(batched) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_endless_epochs(cache):
    dataset = cache.dataset(epochs=None, batch_size=10)
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert labels(dataset.take(9)) == ALL * 3


@pytest.mark.parametrize("reader", READERS)
def test_uneven_shards_come_in_source_order(sharded, reader):
    assert [shard.rows for shard in shards(sharded)] == [7, 7, 7, 4]
    assert labels(served(sharded, reader)) == ALL


@pytest.mark.parametrize("in_memory", [False, True])
def test_smaller_n_serves_the_first_samples(sharded, in_memory):
    dataset = counted(9, sharded.path, 7).dataset(shuffle=True, batch_size=4, in_memory=in_memory)
    assert len(dataset) == 3
    assert sorted(labels(dataset)) == ALL[:9]


def test_further_stages(cache, tmp_path):
    dataset = cache.dataset()
    numbers = dataset.map(lambda _, label: label)
    assert [len(batch) for batch in numbers.repeat(2).batch(20)] == [20, 20, 10]
    assert numbers.reduce(tf.constant(0, tf.int64), tf.add) == sum(ALL)
    for cached in (dataset.cache(), dataset.cache(str(tmp_path / "stock"))):
        assert labels(cached) == labels(cached) == ALL
    assert labels(dataset.skip(3).take(2)) == [3, 4]
    assert labels(dataset.shard(2, 1)) == ALL[1::2]
    assert labels(dataset.concatenate(dataset)) == ALL * 2


def test_inside_tf_function(cache):
    dataset = cache.dataset(batch_size=5, shuffle=True)

    @tf.function
    def epoch():
        seen = tf.TensorArray(tf.int64, 5)
        for step, (_, label) in dataset.enumerate():
            seen = seen.write(tf.cast(step, tf.int32), label)
        return seen.concat(), next(iter(dataset))[1]

    (first, batch), (second, _) = epoch(), epoch()
    assert batch.shape == (5,)
    assert sorted(first.numpy()) == sorted(second.numpy()) == ALL
    assert list(first.numpy()) != list(second.numpy())


@pytest.mark.parametrize("in_memory", [False, True])
def test_made_inside_a_function(cache, in_memory):
    @tf.function(autograph=False)
    def order():
        dataset = cache.dataset(batch_size=25, shuffle=True, in_memory=in_memory)
        return dataset.get_single_element()[1]

    first, second = (order().numpy().tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == ALL
    assert first != second


def test_moved_read_only_folder_with_an_awkward_name(path, format):
    counted(5, path, format=format)
    moved = path.rename(path.with_name("é 100%s %41 [a-z]* {x}"))
    files = sorted(moved.iterdir())
    for entry in (*files, moved):
        os.chmod(entry, 0o555)
    try:
        assert labels(load(moved).dataset(batch_size=2)) == ALL[:5]
        assert sorted(moved.iterdir()) == files
    finally:
        os.chmod(moved, 0o755)


def test_in_memory_needs_no_files(path):
    dataset = counted(9, path, 4).dataset(in_memory=True, batch_size=4)
    shutil.rmtree(path)
    assert "ImmutableConst" not in graph_ops(dataset)
    assert labels(dataset) == ALL[:9]


def test_in_memory_refuses_what_no_graph_can_hold(cache, monkeypatch):
    monkeypatch.setattr(embedded, "GRAPH_BYTES", 4000)
    with pytest.raises(UsageError, match=r"in_memory=True.*limit of 4 KB"):
        cache.dataset(in_memory=True)
    assert list(cache.dataset(in_memory=True, fields=1).as_numpy_iterator()) == ALL


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be from 1"),
        ({"batch_size": 2.0}, "batch_size must be a whole number"),
        ({"batch_size": 26, "drop_remainder": True}, "do not make one full batch"),
        ({"shuffle": 1024}, "shuffle must be True or False"),
        ({"shuffle": np.array([1, 0])}, "shuffle must be True or False"),
        ({"drop_remainder": np.array([1, 0])}, "drop_remainder must be True or False"),
        ({"in_memory": tf.constant([1, 0])}, "in_memory must be True or False"),
        ({"batch_size": np.array([1, 2])}, "batch_size must be a whole number"),
        ({"epochs": tf.constant(1.5)}, "epochs must be a whole number"),
        ({"pad_value": np.str_("a")}, "pad_value must be a number"),
        ({"shuffle_seed": -1}, "shuffle_seed must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"start": -1}, "start must be"),
        ({"shard": 2}, r"shard must be \(index, count\)"),
        ({"shard": (2, 2)}, "shard's index must be from 0 to 1"),
        ({"shard": (0, 26)}, "each of 26 hosts"),
        ({"fields": []}, "fields must be"),
        ({"fields": "image"}, r"no field 'image'. The fields are \['0', '1'\]"),
        ({"fields": True}, "fields must be"),
        ({"fields": [[0]]}, "fields must be"),
        ({"pad_to": 3}, "pad_to must be"),
        ({"pad_to": (9, 9, 3)}, "Say which field"),
        ({"pad_to": {0: (9, 9)}}, "full shape"),
        ({"pad_to": {0: (7, 9, 3)}}, "must be from 8"),
        ({"pad_value": "0"}, "pad_value must be a number"),
        ({"pad_value": tf.zeros(2).numpy()}, "pad_value must be a number"),
        ({"pad_to": {0: (9, 9, 3)}, "pad_value": -1}, "pad_value=-1 does not fit .* uint8"),
        ({"pad_to": {0: (9, 9, 3)}, "pad_value": 0.5}, "pad_value=0.5 does not fit"),
    ],
)
def test_bad_options_are_refused(cache, options, message):
    with pytest.raises(UsageError, match=message):
        cache.dataset(**options)
