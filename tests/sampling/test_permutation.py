"""A shuffle is a permutation at every size."""

import os

import numpy as np
import pytest
import tensorflow as tf

from materialize import build, follow, indexed
from materialize.reading import live
from materialize.sampling.options import read_options
from materialize.sampling.order import by_cipher, draw_round, permutation

SEED = np.int64([5, 0])
EDGE = 4**9 + 1
# Enciphering every position of the larger sizes takes minutes, which `make soak` has.
WHOLLY_CHECKED = 2**24 + 1 if os.environ.get("SOAK") else 2**18 + 1


def exact(count, positions):
    return permutation(count, SEED)(tf.constant(positions, tf.int64)).numpy()


def live_round(count):
    first, own = np.int64(0), tf.constant(count, tf.int64)
    return draw_round(first, own, count, SEED, read_options()).numpy()


@pytest.mark.parametrize("power", range(1, 25))
def test_both_sides_of_each_power_of_two(power):
    for count in (2**power - 1, 2**power, 2**power + 1):
        if count <= WHOLLY_CHECKED:
            assert np.array_equal(np.sort(exact(count, np.arange(count))), np.arange(count))
            assert np.array_equal(np.sort(live_round(count)), np.arange(count))
        else:
            # A cipher that is too narrow folds the last positions onto the first.
            ends = exact(count, np.r_[:2000, count - 2000 : count])
            assert len(set(ends)) == 4000
            assert 0 <= ends.min() < count / 100 < count * 0.99 < ends.max() < count


@pytest.mark.parametrize("power", range(9, 19))
def test_the_cipher_is_wide_enough_up_to_the_largest_cache(power):
    # As a tensor, which is how the live reader has it.
    count = tf.constant(4**power + 1, tf.int64)
    first, last = by_cipher(count, SEED)(tf.stack([0, count - 1])).numpy()
    assert first != last


@pytest.mark.parametrize("count", [EDGE - 1, EDGE + 1, 2**19 + 1])
def test_other_sizes_keep_tensorflows_own_order(count):
    key = tf.random.stateless_uniform((3,), SEED, None, None, tf.int64)
    positions = np.r_[:500, count - 500 : count]
    released = tf.raw_ops.RandomIndexShuffle(
        index=positions, seed=key, max_index=np.int64(count - 1), rounds=8
    )
    assert np.array_equal(exact(count, positions), released)


@pytest.mark.slow
def test_datasets_serve_each_of_such_a_size_once(path, monkeypatch):
    source = indexed(lambda i: np.arange(i * 4096, (i + 1) * 4096, dtype=np.int32))
    cache = build(source, EDGE, path, batched=True, workers=1, progress=False)
    monkeypatch.setattr(live, "_ROUND_ROWS", EDGE)
    for dataset in (cache.dataset(shuffle=True, batch_size=EDGE), follow(path, batch_size=EDGE)):
        assert np.array_equal(np.sort(next(iter(dataset))), np.arange(EDGE))
