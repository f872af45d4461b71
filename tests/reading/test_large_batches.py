"""Batches too large for TensorFlow are errors, not crashes."""

import numpy as np
import pytest
import tensorflow as tf

from materialize.reading import rows
from tests.support.caches import store

pytestmark = pytest.mark.filterwarnings("ignore::materialize.MaterializeWarning")


def test_a_varying_field_past_2_gib_names_batch_size(path):
    cache = store([{"volume": np.zeros(size, np.uint8)} for size in (50_000_000, 1)], path)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"volume .* 2 GiB.*batch_size"):
        next(iter(cache.select([0] * 44).dataset(batch_size=44)))


def test_the_limit_holds_for_each_shard_alone(path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_VARYING_BYTES", 2500)
    cache = store([b"x" * 1000] * 4, path, shard_size=2000)
    assert len(cache.dataset(batch_size=4).get_single_element()) == 4
    with pytest.raises(tf.errors.InvalidArgumentError, match="batch_size"):
        list(cache.select([0, 1, 1, 2]).dataset(batch_size=4))


def test_padding_past_two_billion_values_names_batch_size(path):
    cache = store([np.zeros(i % 2, np.uint8) for i in range(44)], path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Lower batch_size or pad_to"):
        next(iter(cache.dataset(batch_size=44, pad_to=(50_000_000,))))
