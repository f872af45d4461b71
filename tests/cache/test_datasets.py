"""`dataset` on views: that each passes its own samples on. tests/reading covers the graphs."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from materialize import UsageError, concat, indexed, load, materialize
from tests.cache.conftest import built
from tests.cache.samples import COUNT, expected, ids_of
from tests.support.caches import in_ram
from tests.support.helpers import ROOT, image_and_label, labels, plain

IDS = [105, 7, 7, 100, 59, 30, 1]


@pytest.fixture
def view(cache, other):
    """A view of a concat of a view, over two folders, and with one cache in either format."""
    return concat([cache.select(slice(None, None, -1)), other]).select([65, 52, 52, 60, 0, 29, 58])


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_view_serves_what_it_iterates(view, in_memory):
    dataset = view.dataset(in_memory=in_memory)
    assert dataset.element_spec == view.element_spec and len(dataset) == len(IDS)
    assert plain(list(dataset.as_numpy_iterator())) == expected(IDS)


def test_options_count_the_samples_of_the_view(other, path):
    view = concat([built(path, 10), other]).select([15, 7, 7, 10, 9, 3])

    def ids(**options):
        return ids_of(view.dataset(fields=["id"], **options))

    assert ids(batch_size=2, start=1, epochs=2) == [7, 100, 9, 3, 105, 7, 7, 100, 9, 3]
    hosts = [ids(shuffle=True, shard=(host, 2)) for host in (0, 1)]
    assert sorted(hosts[0] + hosts[1]) == [3, 7, 7, 9, 100, 105]
    assert ids(weights=[0, 0, 0, 1, 0, 0]) == [100] * 6
    with pytest.raises(UsageError, match="6 samples"):
        ids(weights=np.ones(20))
    *_, (last, weights) = view.dataset(fields="id", batch_size=4, pad_batches=True)
    assert last.numpy()[:2].tolist() == [9, 3] and weights.numpy().tolist() == [1, 1, 0, 0]


def test_balance_goes_by_the_labels_of_the_view(path):
    view = built(path).select(range(11, 31))
    batches = view.dataset(fields=["id"], balance="label", epochs=50, batch_size=20, shuffle_seed=0)
    ids = np.array(ids_of(batches))
    assert len(ids) == 1000 and set(ids) == set(range(11, 31))
    assert (ids % 10 == 0).mean() == pytest.approx(0.5, abs=0.06)


def test_materialize_takes_the_new_options(path):
    dataset = materialize(indexed(image_and_label), 3, path, workers=1, weights=[0, 1, 0])
    assert labels(dataset) == [1, 1, 1]


@pytest.mark.parametrize(
    ("field", "message"), [("lable", "no field"), ("image", "one value"), ("boxes", "one value")]
)
def test_balance_needs_a_label(other, field, message):
    with pytest.raises(UsageError, match=message):
        other.dataset(balance=field)


def test_a_concat_may_name_a_cache_twice_and_widen_a_shape(other, path):
    view = concat([built(path, 1, first=70), other, other])
    boxes = next(iter(view.dataset(fields="boxes", batch_size=21, pad_to=(2, 4), pad_value=-1)))
    assert (boxes.numpy()[:, :, 0] >= 0).sum(1).tolist() == [1, *[1, 2, 0, 1, 2, 0, 1, 2, 0, 1] * 2]


def test_a_view_of_encoded_fields(path):
    view = built(path, codecs={"image": "png", "patient": "zlib"}).select([COUNT - 1, 2])
    assert plain(list(view.dataset().as_numpy_iterator())) == expected([COUNT - 1, 2])


def test_released_caches_join_across_formats(tmp_path):
    names = ["v1-tf", "v1-hdf5", "v1-window"]
    caches = [load(shutil.copytree(ROOT / "tests/release/caches" / n, tmp_path / n)) for n in names]
    view = concat(caches).select([11, 6, 2])
    assert view.column(1).tolist() == [4, 1, 2]
    assert plain(list(view.dataset().as_numpy_iterator())) == plain(list(view))


def test_a_remote_view_is_served(other):
    remote = in_ram(other)
    assert ids_of(remote.select(range(2, 6)).dataset(fields=["id"])) == [102, 103, 104, 105]
    drawn = ids_of(remote.dataset(balance="label", fields=["id"]))
    assert len(drawn) == len(other)
    assert set(drawn) <= set(other.column("id"))


def test_a_dataset_can_be_made_while_a_function_is_traced(other):
    def two(_):
        return concat([load(other.path)]).select([1, 0]).dataset(fields=["id"])

    assert ids_of(tf.data.Dataset.range(2).flat_map(two)) == [101, 100] * 2
