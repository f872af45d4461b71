"""Without a batch size, each kind of field is cut out of its group in a way of its own."""

import numpy as np
import pytest
import tensorflow as tf

from materialize.reading.elements import single_samples
from materialize.reading.fields import ServedFields
from materialize.sampling.options import read_options
from materialize.storage.manifest import read_manifest
from materialize.storage.places import open_store
from tests.support.caches import graph_ops, store
from tests.support.helpers import plain

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field")


def boxes(count):
    return np.arange(4 * count, dtype=np.float32).reshape(count, 4)


@pytest.mark.parametrize("positions", [[0, 1, 2, 3], [0, 0, 0], [1, 0, 0], [0, 3]])
def test_a_lone_field_of_varying_length_gives_each_sample_once(path, positions):
    dataset = store([*map(boxes, range(4))], path).select(positions).dataset(epochs=2)
    assert "RebatchDatasetV2" in graph_ops(dataset)
    assert dataset.element_spec == tf.TensorSpec((None, 4), tf.float32)
    assert plain(list(dataset)) == plain([*map(boxes, positions * 2)])


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: {"small": np.full(3, i), "label": i},
        lambda i: {"large": np.full(5000, i), "label": i},
        lambda i: {"boxes": boxes(i % 3), "jpeg": b"x" * i},
        lambda i: {"grid": np.full((i % 2, i % 3), i), "label": i},
    ],
)
def test_a_checkpoint_within_a_group_gives_the_rest(path, tmp_path, sample):
    samples = [*map(sample, range(7))]
    iterator = store(samples, path).dataset().as_numpy_iterator()
    assert plain([next(iterator), next(iterator)]) == plain(samples[:2])
    saved = tf.train.Checkpoint(iterator).write(str(tmp_path / "saved"))
    assert plain(list(iterator)) == plain(samples[2:])
    tf.train.Checkpoint(iterator).read(saved)
    assert plain(list(iterator)) == plain(samples[2:])


def test_a_length_below_zero_is_an_error(path):
    store([boxes(1), boxes(2)], path)
    fields = ServedFields(read_manifest(open_store(path)).schema, read_options())
    data = [boxes(1).tobytes(), boxes(2).tobytes()]
    forged = tf.data.Dataset.from_tensors(((data, np.array([[-1, 4], [4, 4]])),))
    with pytest.raises(tf.errors.InvalidArgumentError, match="reshape"):
        list(single_samples(fields, forged))
