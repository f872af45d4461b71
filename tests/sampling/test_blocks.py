"""`shuffle="blocks"`, and the advice that leads to it."""

import platform

import numpy as np
import pytest
import tensorflow as tf

from materialize import MaterializeWarning, UsageError
from materialize.reading import dataset as serving
from materialize.sampling import order as orders
from materialize.storage import access
from tests.support.caches import batches, counted, served, store
from tests.support.helpers import labels

ALL = list(range(25))
IMAGE_BYTES = 150_528


def order_of(count, sample_bytes, batch_size, epoch=0):
    shuffle = orders.BlockShuffle(count, sample_bytes, batch_size)
    lookup = shuffle.permutation(tf.constant([3, epoch], tf.int64))
    return lookup(tf.range(count, dtype=tf.int64)).numpy()


@pytest.mark.parametrize("count", [1, 2, 127, 128, 129, 257, 1000, 28_417, 100_003])
@pytest.mark.parametrize("sample_bytes", [8, IMAGE_BYTES, 2**30])
def test_each_sample_comes_once(count, sample_bytes):
    assert np.array_equal(np.sort(order_of(count, sample_bytes, 64)), np.arange(count))


def test_epochs_have_nothing_in_common():
    count = 400_000
    first, second = (order_of(count, IMAGE_BYTES, 64, epoch) for epoch in (0, 1))
    assert abs(np.corrcoef([np.arange(count), first, second]) - np.eye(3)).max() < 0.1
    batch_of = [np.argsort(order) // 64 for order in (first, second)]
    assert len(np.unique(batch_of, axis=1).T) > 0.95 * count


@pytest.mark.parametrize("sample_bytes", [12_288, IMAGE_BYTES])
def test_a_small_page_cache_reads_the_disk_about_once(sample_bytes):
    """A model of 8 GB on a disk that is read 512 KB at a time, through a cache of 256 MB."""

    def reads(order):
        cached, count = {}, 0
        for page in (order * sample_bytes >> 19).tolist():
            count += not cached.pop(page, False)
            cached[page] = True
            if len(cached) > 512:
                del cached[next(iter(cached))]
        return count / 2**14

    count = 2**33 // sample_bytes
    assert reads(order_of(count, sample_bytes, 64)) < 1.1
    assert reads(np.random.default_rng(0).permutation(count)) > 3


@pytest.mark.parametrize("batch_size", [8, 64, 100, 512, 2048])
@pytest.mark.parametrize("samples_of_input", [10, 200, 5000])
def test_batches_hold_nearly_as_many_inputs_as_an_exact_shuffles(batch_size, samples_of_input):
    def inputs_in_batch(order):
        # From an odd place, as a host's share may begin.
        inputs = order[37:][: 100 * batch_size].reshape(100, -1) // samples_of_input
        return np.mean([len(set(batch)) for batch in inputs.tolist()])

    exact = np.random.default_rng(0).permutation(210_000)
    ours = order_of(210_000, IMAGE_BYTES, batch_size)
    assert inputs_in_batch(ours) >= 0.85 * inputs_in_batch(exact)


@pytest.fixture
def short_runs(monkeypatch):
    """Cuts 25 samples into three windows of three runs."""
    monkeypatch.setattr(orders, "RUN_BYTES", 600)
    monkeypatch.setattr(orders, "_MOST_WIDTH", 3)


@pytest.mark.parametrize("reader", ["mapped", "in_memory", "ram"])
def test_each_epoch_and_iteration_is_a_new_order(sharded, short_runs, reader):
    dataset = served(sharded, reader, shuffle="blocks", batch_size=4, epochs=2)
    orders = np.reshape(labels(dataset) + labels(dataset), (4, 25)).tolist()
    assert all(sorted(epoch) == ALL for epoch in orders)
    assert len({*map(tuple, orders), tuple(ALL)}) == 5


def test_hosts_take_stretches_of_one_order_and_pad_them(sharded, short_runs):
    options = {"shuffle": "blocks", "shuffle_seed": 2, "batch_size": 4}
    whole, real = labels(sharded.dataset(**options)), []
    assert labels(sharded.dataset(shard=(1, 2), **options)) == whole[12:24]
    for host in range(2):
        padded = list(sharded.dataset(shard=(host, 2), pad_batches=True, **options))
        assert [len(weights) for _, _, weights in padded] == [4] * 4
        real += [int(i) for _, numbers, weights in padded for i in numbers[weights > 0]]
    assert real == whole


def test_start_and_a_checkpoint_give_the_rest(sharded, short_runs, tmp_path):
    options = {"shuffle": "blocks", "shuffle_seed": 2, "batch_size": 4, "epochs": 2}
    iterator = iter(sharded.dataset(**options))
    for _ in range(9):
        next(iterator)
    saved = tf.train.Checkpoint(iterator).write(str(tmp_path / "saved"))
    rest = batches(iterator)
    tf.train.Checkpoint(iterator).read(saved)
    assert len(rest) == 5
    assert batches(iterator) == rest == batches(sharded.dataset(start=9, **options))


def test_a_views_runs_are_neighbours_in_the_files(sharded, short_runs):
    chosen, options = [20, 3, 3, 11, 0, 24, 8, 9], {"shuffle": "blocks", "shuffle_seed": 1}
    seen = labels(sharded.select(chosen).dataset(**options))
    assert sorted(seen) == sorted(chosen)
    assert seen == labels(sharded.select(sorted(chosen)).dataset(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": "block"}, 'True or False, or "blocks", got .block.'),
        ({"shuffle": "blocks", "balance": 1}, "draw single samples"),
        ({"shuffle": "blocks", "weights": [1] * 25}, "draw single samples"),
    ],
)
def test_bad_options_are_refused(cache, options, message):
    with pytest.raises(UsageError, match=message):
        cache.dataset(**options)


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_order_is_the_same_whichever_fields_are_served(path, monkeypatch, in_memory):
    cache = store([(np.zeros(1 << 14, np.uint8), i, b"x" * (i % 9)) for i in range(600)], path)
    options = {"shuffle": "blocks", "shuffle_seed": 1, "batch_size": 8, "in_memory": in_memory}
    monkeypatch.setattr(orders, "RUN_BYTES", 1 << 15)
    whole = [batch[1].numpy().tolist() for batch in cache.dataset(**options)]
    for fields in [(1, 1), (2, 1), (0, 1)]:
        assert batches(cache.dataset(fields=fields, **options)) == whole


def test_an_exact_shuffle_beyond_a_containers_memory_says_so_once(path, tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "job" / "memory.max").write_text("3000\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(access, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(access, "_OWN_GROUPS", tmp_path / "own")
    cache = counted(25, path)
    # Any other warning is an error.
    cache.dataset(), cache.dataset(shuffle="blocks"), cache.dataset(shuffle=True, fields=1)
    cache.select(range(10)).dataset(shuffle=True)
    with pytest.warns(MaterializeWarning, match=f'{path} take 5 KB.* 3 KB.*shuffle="blocks"'):
        cache.dataset(shuffle=True)
    cache.dataset(shuffle=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="another allocator is in use")
def test_large_batches_name_the_allocator_setting_once(path, monkeypatch):
    for setting in ("TF_CPU_ALLOCATOR_USE_BFC", "MALLOC_MMAP_MAX_", "LD_PRELOAD"):
        monkeypatch.delenv(setting, raising=False)
    monkeypatch.setattr(serving, "_told", set())
    cache = store([np.zeros(1 << 19, np.uint8)], path)
    monkeypatch.setattr(serving, "IsMklEnabled", lambda: True)
    cache.dataset(batch_size=32)
    monkeypatch.setattr(serving, "IsMklEnabled", lambda: False)
    cache.dataset(batch_size=31)
    with monkeypatch.context() as chosen:
        chosen.setenv("TF_CPU_ALLOCATOR_USE_BFC", "false")
        cache.dataset(batch_size=32)
    with pytest.warns(MaterializeWarning, match="TF_CPU_ALLOCATOR_USE_BFC=true"):
        cache.dataset(batch_size=32)
    cache.dataset(batch_size=32)
    assert serving._has_glibc_allocator()
