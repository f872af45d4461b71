"""`pad_batches=True`: every sample once, in full batches."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from materialize import check_tpu
from materialize.errors import UsageError
from materialize.sampling.options import Epochs, read_options
from tests.support.caches import store, viewed

Weighted = collections.namedtuple("Weighted", "x y weight")


def padded(cache, reader="mapped", selected=None, **options):
    return viewed(cache, reader, selected, pad_batches=True, **options)


def scored(dataset):
    """The labels that count, batch by batch."""
    elements = list(dataset.as_numpy_iterator())
    assert len(elements) == len(dataset)
    assert all(set(weight) <= {0, 1} for _, _, weight in elements)
    return [y[weight == 1].tolist() for _, y, weight in elements]


def test_the_shares_of_any_hosts_add_up():
    for count, hosts, size in np.ndindex(14, 4, 4):
        count, hosts, size = count + 1, hosts + 1, size + 1
        options = {"batch_size": size, "pad_batches": True}
        parts = [Epochs(read_options(shard=(h, hosts), **options), count) for h in range(hosts)]
        ends = np.cumsum([part.share for part in parts]).tolist()
        assert [*(part.earlier_shares for part in parts), count] == [0, *ends]
        assert len({part.rows for part in parts}) == 1
        assert min(part.padding for part in parts) < size


@pytest.mark.parametrize(
    ("reader", "hosts", "shuffle"), [("mapped", 3, True), ("ram", 2, True), ("in_memory", 1, False)]
)
def test_every_sample_once_in_each_epoch(sharded, reader, hosts, shuffle):
    # Of three hosts, or two, all but the first end on a batch that is only padding.
    options = {"batch_size": 4, "shuffle": shuffle, "epochs": 2}
    datasets = [padded(sharded, reader, shard=(h, hosts), **options) for h in range(hosts)]
    assert check_tpu(datasets[0]).ok
    assert datasets[0].element_spec[2] == tf.TensorSpec((4,), tf.float32)
    steps = -(-25 // (4 * hosts))
    parts = [*map(scored, datasets)]
    assert {len(part) for part in parts} == {2 * steps}
    for epoch in (slice(0, steps), slice(steps, None)):
        seen = [label for part in parts for batch in part[epoch] for label in batch]
        assert sorted(seen) == list(range(25))


@pytest.mark.parametrize("reader", ["mapped", "ram"])
def test_start_and_views(sharded, reader):
    dataset = padded(sharded, reader, [9, 8, 20, 21, 22], batch_size=2, epochs=3, start=5)
    assert scored(dataset) == [[22], [9, 8], [20, 21], [22]]


@pytest.mark.parametrize("reader", ["mapped", "ram"])
def test_a_host_with_no_sample_still_takes_its_step(cache, reader):
    assert scored(padded(cache, reader, [7], batch_size=2, shard=(2, 3))) == [[]]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    samples = [
        {"x": i, "y": -i, "w": np.float64([np.inf, 2]), "r": np.ones(i + 1, bool), "name": b"a"}
        for i in range(3)
    ]
    with pytest.warns(match="varies"):
        return store(samples, tmp_path_factory.mktemp("cache"))


def as_lists(element):
    def convert(tensor):
        return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()

    return tf.nest.map_structure(convert, element)


@pytest.mark.parametrize(
    ("fields", "last"),
    [
        ("x", ([2, 0], [1, 0])),
        (["x", "y"], ({"x": [2, 0], "y": [-2, 0]}, [1, 0])),
        (("x", "y", "w"), ([2, 0], [-2, 0], [[np.inf, 2], [0, 0]])),
        (("x", "y", "r"), ([2, 0], [-2, 0], [[True] * 3, [False]])),
        (("x", "y", "name"), (([2, 0], [-2, 0], [b"a"] * 2), [1, 0])),
    ],
)
def test_where_the_weight_goes(mixed, fields, last):
    assert as_lists(list(padded(mixed, batch_size=2, fields=fields))[-1]) == last


def test_a_named_tuple_with_a_weight_keeps_its_names(path):
    cache = store([Weighted(1, 2, 3)], path)
    batch = padded(cache, batch_size=2).get_single_element()
    assert batch.weight.numpy().tolist() == [3, 0]


def test_it_needs_batches(cache):
    with pytest.raises(UsageError, match="needs a batch_size"):
        padded(cache)


@pytest.mark.parametrize("reader", ["mapped", "ram"])
@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_padding_fills_a_step_of_all_the_replicas(sharded, reader, shuffle):
    seen = []
    for host in range(2):
        context = tf.distribute.InputContext(2, host, 6)
        part = scored(padded(sharded, reader, batch_size=4, shard=context, shuffle=shuffle))
        assert len(part) == 6
        seen += [label for batch in part for label in batch]
    assert sorted(seen) == list(range(25))
