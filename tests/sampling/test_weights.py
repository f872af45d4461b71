"""Weighted draws, and the weights that balance a field."""

import numpy as np
import pytest
from scipy import stats

from materialize.errors import UsageError
from materialize.sampling.indices import balancing_weights
from tests.support.caches import batches, viewed
from tests.support.helpers import labels

# Zeros at both ends and in the middle.
WEIGHTS = np.arange(25) % 6


def drawn(cache, reader="mapped", selected=None, **options):
    return np.array(labels(viewed(cache, reader, selected, **options).as_numpy_iterator()))


@pytest.mark.parametrize(("reader", "scale"), [("mapped", 1e307), ("in_memory", 1e-310)])
def test_samples_are_drawn_as_they_are_weighted(sharded, reader, scale):
    options = {"weights": WEIGHTS * scale, "epochs": 400, "batch_size": 25, "shuffle_seed": 0}
    counts = np.bincount(drawn(sharded, reader, **options), minlength=25)
    assert counts.sum() == 10_000
    assert not counts[WEIGHTS == 0].any()
    expected = WEIGHTS[WEIGHTS > 0] / WEIGHTS.sum() * 10_000
    assert stats.chisquare(counts[WEIGHTS > 0], expected).pvalue > 0.01


def test_each_draw_is_independent_of_the_last(cache):
    options = {"weights": np.ones(20_000), "batch_size": 1000, "shuffle_seed": 0}
    draws = drawn(cache, selected=np.arange(20_000) // 4000, **options)
    assert stats.chisquare(np.bincount(draws[0::2] * 5 + draws[1::2])).pvalue > 0.01


@pytest.mark.parametrize("reader", ["mapped", "in_memory"])
def test_the_weights_of_a_view_are_in_the_views_order(sharded, reader):
    draws = drawn(sharded, reader, [20, 4, 9], weights=[True, False, True], epochs=20)
    assert len(draws) == 60
    assert set(draws) == {20, 9}


def test_each_epoch_and_iteration_draws_anew(cache):
    dataset = viewed(cache, "mapped", weights=WEIGHTS, epochs=2, batch_size=25)
    assert len(dataset) == 2
    assert len({*map(tuple, batches(dataset) + batches(dataset))}) == 4


def test_hosts_and_start_take_their_part_of_one_series_of_draws(cache):
    options = {"weights": WEIGHTS, "shuffle_seed": 3, "epochs": 2}
    whole = drawn(cache, **options).reshape(2, 25)
    part = drawn(cache, shard=(1, 2), batch_size=4, start=1, **options)
    assert part.tolist() == whole[:, 1::2].ravel().tolist()[4:]


def test_a_remote_cache_draws_only_what_has_weight(cache):
    weights = np.arange(len(WEIGHTS)) % 2
    drawn = labels(viewed(cache, "ram", weights=weights, epochs=20, batch_size=8))
    assert set(drawn) == set(np.flatnonzero(weights))


@pytest.mark.parametrize(
    "column",
    [
        np.array([5, 5, 5, -1, 7, 7]),
        np.array([b"a", b"a", b"a", b"", b"b", b"b"], object),
        np.array([np.nan, np.nan, np.nan, 0.5, 1, 1]),
        np.eye(3)[[0, 0, 0, 1, 2, 2]],
    ],
)
def test_each_value_of_a_balanced_field_weighs_the_same(column):
    np.testing.assert_allclose(balancing_weights(column), [1 / 3] * 3 + [1] + [1 / 2] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, r"weights\[1\] is -1"),
        ({"weights": [np.nan, 1]}, r"weights\[0\] is nan"),
        ({"weights": [np.inf]}, r"weights\[0\] is inf"),
        ({"weights": [0] * 25}, "all zero"),
        ({"weights": [1] * 24}, "24 numbers, and there are 25 samples"),
        ({"weights": []}, "weights is empty"),
        ({"weights": {0: 1, 1: 5}}, "one number for each sample, got dict"),
        ({"weights": "label"}, "one number for each sample"),
        ({"weights": [[1], [1, 2]]}, "one number for each sample"),
        ({"weights": np.ones((25, 1))}, r"got float64 \(25, 1\)"),
        ({"weights": WEIGHTS, "balance": 1}, "not both"),
        ({"balance": True}, "balance must be a field's name"),
        ({"balance": 1, "pad_batches": True, "batch_size": 2}, "every sample once"),
    ],
)
def test_bad_weights_are_refused(cache, options, message):
    with pytest.raises(UsageError, match=message):
        viewed(cache, "mapped", **options)
