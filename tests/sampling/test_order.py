"""Shuffling, hosts and `start`."""

import sys
import types

import numpy as np
import pytest
import tensorflow as tf

from materialize import MaterializeWarning, UsageError
from materialize.sampling import order as orders
from tests.support.caches import batches, counted, graph_ops
from tests.support.helpers import labels

ALL = list(range(25))


@pytest.mark.parametrize("options", [{}, {"shuffle_seed": 0, "batch_size": 4}])
def test_each_epoch_and_iteration_is_a_new_permutation(sharded, options):
    dataset = sharded.dataset(shuffle=True, epochs=2, **options)
    orders = np.reshape(labels(dataset) + labels(dataset.repeat(2)), (6, 25)).tolist()
    assert all(sorted(epoch) == ALL for epoch in orders)
    assert len({*map(tuple, orders), tuple(ALL)}) == 7


def test_order_depends_on_the_seed_alone(cache, sharded):
    one = labels(cache.dataset(shuffle=True, shuffle_seed=1))
    assert one == labels(sharded.dataset(shuffle=True, shuffle_seed=1, batch_size=3))
    assert one != labels(cache.dataset(shuffle=True, shuffle_seed=2))


def test_every_sample_is_as_likely_in_every_place(path):
    dataset = counted(4, path).dataset(shuffle=True, shuffle_seed=0, batch_size=4, epochs=400)
    orders = np.array(batches(dataset))
    assert len(np.unique(orders, axis=0)) == 24
    assert all(65 < count < 135 for place in orders.T for count in np.bincount(place))


def test_large_ranges_are_permuted_without_a_table():
    count = (1 << 17) + 1
    positions = tf.range(count, dtype=tf.int64)
    first, second = (
        orders.permutation(count, tf.constant([5, epoch], tf.int64))(positions).numpy()
        for epoch in (0, 1)
    )
    assert np.array_equal(np.sort(first), positions)
    assert np.array_equal(np.sort(second), positions)
    assert abs(np.corrcoef([positions, first, second]) - np.eye(3)).max() < 0.02
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.02


def test_tableless_shuffle_serves_each_sample_once(sharded, monkeypatch):
    monkeypatch.setattr(orders, "TABLE_SIZE", 10)
    # The last batch is of one sample.
    dataset = sharded.dataset(shuffle=True, batch_size=12, epochs=2)
    assert "RandomIndexShuffle" in graph_ops(dataset)
    seen = labels(dataset)
    assert sorted(seen[:25]) == sorted(seen[25:]) == ALL
    assert seen[:25] != seen[25:]


def test_two_hosts_cover_one_file(path):
    cache = counted(8, path)
    parts = [labels(cache.dataset(shard=(host, 2), shuffle=True)) for host in range(2)]
    assert sorted(parts[0] + parts[1]) == ALL[:8]


@pytest.mark.parametrize("sign", ["TF_CONFIG", "jax"])
def test_processes_of_one_job_agree_without_a_seed(cache, monkeypatch, sign):
    if sign == "jax":
        cluster = types.SimpleNamespace(is_initialized=lambda: True)
        monkeypatch.setitem(sys.modules, "jax.distributed", cluster)
    else:
        monkeypatch.setenv("TF_CONFIG", "{}")
    assert labels(cache.dataset(shuffle=True)) == labels(cache.dataset(shuffle=True)) != ALL


def test_hosts_take_equal_parts_of_one_order(sharded):
    options = {"shuffle": True, "shuffle_seed": 3, "epochs": 2, "batch_size": 3}
    whole = np.reshape(labels(sharded.dataset(**options)), (2, 25))
    for host in range(3):
        context = tf.distribute.InputContext(3, host)
        part = batches(sharded.dataset(shard=context, **options))
        assert list(map(len, part)) == [3, 3, 2] * 2
        # The remainder is the end of each epoch's order.
        assert np.concatenate(part).tolist() == whole[:, host:24:3].ravel().tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sharded", {}),
        *((name, {"batch_size": 5, "shard": (1, 2)}) for name in ("sharded", "remote")),
    ],
)
@pytest.mark.filterwarnings("ignore:start= resumes this epoch only")
def test_start_gives_the_rest_of_the_run(request, name, options):
    cache = request.getfixturevalue(name)
    options = {"shuffle": True, "shuffle_seed": 7, "epochs": 3, **options}
    whole = batches(cache.dataset(**options))
    start = len(whole) * 5 // 9
    rest = cache.dataset(start=start, **options)
    assert len(rest) == len(whole) - start
    assert batches(rest) == whole[start:]


@pytest.mark.parametrize("start", [25, 1000])
def test_start_past_the_end_is_empty(cache, start):
    dataset = cache.dataset(start=start)
    assert (len(dataset), labels(dataset)) == (0, [])


def test_start_far_into_an_endless_run(cache):
    assert labels(cache.dataset(epochs=None, start=25 * 10**12 + 23).take(3)) == [23, 24, 0]


@pytest.mark.parametrize(
    ("name", "shuffle"), [("sharded", "blocks"), ("remote", True), ("remote", False)]
)
@pytest.mark.parametrize("hosts", [1, 4])
def test_a_resume_that_needs_the_same_hosts_says_so(request, name, shuffle, hosts):
    cache = request.getfixturevalue(name)
    options = {"shuffle": shuffle, "batch_size": 2, "shard": (0, hosts)}
    steps = len(cache.dataset(**options))
    # Any other warning is an error.
    cache.dataset(start=steps, epochs=2, **options)
    with pytest.warns(MaterializeWarning, match=f"had {hosts} as its number.*here start={steps}"):
        cache.dataset(start=steps + 1, epochs=2, **options)


def test_an_exact_shuffle_resumes_on_another_number_of_hosts(sharded):
    def seen(hosts, start, steps):
        options = {"shuffle": True, "shuffle_seed": 1, "batch_size": 4 // hosts}
        parts = [sharded.dataset(shard=(i, hosts), start=start, **options) for i in range(hosts)]
        return [label for part in parts for label in labels(part.take(steps))]

    assert sorted(seen(2, 0, 3) + seen(4, 3, 3)) == sorted(seen(1, 0, 6))


def test_start_within_a_step_of_several_replicas(cache):
    options = {"batch_size": 2, "shard": tf.distribute.InputContext(2, 0, 8)}
    cache.dataset(start=4, pad_batches=True, **options)
    with pytest.warns(MaterializeWarning, match=r"start=step \* 4"):
        cache.dataset(start=3, **options)
    with pytest.raises(UsageError, match=r"start=step \* 4"):
        cache.dataset(start=3, pad_batches=True, **options)
