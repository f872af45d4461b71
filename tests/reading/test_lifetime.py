"""A reader goes on while its cache is extended or pruned, and lets go when it is dropped."""

import gc
import os

import psutil
import pytest
import tensorflow as tf

from materialize import follow, indexed, stream
from materialize.maintenance.catalog import prune
from materialize.storage.files import is_on_stacked_storage
from materialize.storage.locks import is_pinned
from tests.support.caches import counted
from tests.support.helpers import image_and_label, labels

BEING_READ = ["a dataset is reading it"]


def pruned(path):
    gc.collect()
    return [verdict.spared for verdict in prune(path, older_than=None, max_size=0)]


def in_parts(cache):
    parts = [cache.dataset(batch_size=2, shard=(host, 2)) for host in range(2)]
    return tf.data.Dataset.from_tensor_slices(parts).flat_map(lambda part: part)


def made_in_a_function(cache):
    return tf.data.Dataset.range(1).flat_map(lambda _: cache.dataset(batch_size=2))


@pytest.mark.parametrize("make", [in_parts, made_in_a_function])
def test_a_dataset_that_has_outlived_its_python_object(path, make):
    dataset = make(counted(6, path))
    assert pruned(path) == BEING_READ
    counted(9, path)
    assert sorted(labels(dataset)) == list(range(6))
    del dataset
    assert pruned(path) == [None]


def test_follow_takes_in_an_extension_and_is_spared_by_prune(path):
    counted(6, path)
    batches = iter(follow(path, batch_size=3))
    seen = set()
    assert pruned(path) == BEING_READ
    with stream(indexed(image_and_label), 9, path, workers=1) as extension:
        while extension.stats().running:
            seen.update(labels([next(batches)]))
    seen.update(labels(next(batches) for _ in range(30)))
    assert seen == set(range(9))
    del batches
    assert pruned(path) == [None]


def test_a_finished_stream_is_spared_by_prune(path):
    with stream(indexed(image_and_label), 6, path, workers=1) as live:
        dataset = live.dataset(batch_size=2)
        live.wait()
    assert pruned(path) == BEING_READ
    counted(9, path)
    assert set(labels(dataset.take(40))) == set(range(9))


def test_datasets_take_no_file_descriptors_and_pin_every_shard(path):
    cache = counted(70, path, 1)
    before = psutil.Process().num_fds()
    datasets = [cache.dataset(fields=1, batch_size=70) for _ in range(2)]
    assert psutil.Process().num_fds() - before < (80 if is_on_stacked_storage(path) else 10)
    tables = list(path.glob("*.rows"))
    assert len(tables) == 70
    del datasets[0]
    gc.collect()
    assert all(map(is_pinned, tables))
    del datasets[0]
    gc.collect()
    assert not any(map(is_pinned, tables))


def test_a_pin_shows_on_a_file_that_we_may_not_write(path, monkeypatch):
    dataset = counted(3, path).dataset()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert is_pinned(next(path.glob("*.rows")))
    del dataset
