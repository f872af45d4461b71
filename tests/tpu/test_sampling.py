"""Views, weights and padded batches are pure graphs, which a worker without Python reads."""

import sys

import numpy as np
import pytest
import tensorflow as tf

from materialize import build, check_tpu, concat, for_each
from tests.support.caches import counted
from tests.support.helpers import labels, plain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the worker needs Linux")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """0 to 9 in two shards of one format, and then 0 to 4 in the other."""
    folder = tmp_path_factory.mktemp("caches")
    return concat([counted(10, folder / "a", 6), counted(5, folder / "b", format="hdf5")])


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "drop_remainder": True},
        {"weights": [1, 0, 2, 3, 1, 1, 1], "drop_remainder": True, "in_memory": True},
        {"balance": 1, "drop_remainder": True},
        {"pad_batches": True},
    ],
)
def test_the_worker_serves_what_this_process_does(worker, both, options):
    view = both.select([14, 2, 9, 12, 6, 3, 10])
    dataset = view.dataset(batch_size=2, shard=(1, 2), epochs=4, start=1, **options)
    assert check_tpu(dataset).ok
    theirs = list(worker.read(dataset))
    assert len(theirs) == len(dataset)
    assert plain(theirs) == plain(list(dataset.as_numpy_iterator()))


def test_the_worker_reads_a_padded_view_in_ranges(worker, both, monkeypatch):
    # A ram:// file belongs to one process, so a local folder stands in for a bucket.
    monkeypatch.setattr("materialize.storage.stores.LocalStore.is_local", False)
    dataset = both.select([5, 6, 14]).dataset(batch_size=4, pad_batches=True)
    ((_, numbers, weight),) = worker.read(dataset)
    assert (numbers[:3].tolist(), weight.tolist()) == ([5, 6, 4], [1, 1, 1, 0])


@pytest.mark.slow
def test_fifty_million_selected_samples_fit_in_the_graph(worker, both):
    count = 50_000_000
    view = both.select(np.tile(np.int32([7, 1, 13, 8]), count // 4))
    dataset = view.dataset(batch_size=4, start=count // 4 - 1)
    assert labels(worker.read(dataset)) == [7, 1, 3, 8]
    # Only once, so that weights fit beside it.
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    assert int(tf.strings.length(graph)) < 4.1 * count


@pytest.mark.parametrize(("rows_in_bundle", "large"), [(1, False), (4, False), (4, True)])
def test_the_worker_shuffles_many_shards_in_blocks(
    worker, both, monkeypatch, rows_in_bundle, large
):
    monkeypatch.setattr("materialize.reading.mapped.FEW_FILES", 1)
    if large:
        monkeypatch.setattr("materialize.reading.mapped.LARGE_SAMPLE_BYTES", 0)
        monkeypatch.setattr("materialize.reading.mapped.SMALL_FIELD_BYTES", 8)
    monkeypatch.setattr("materialize.reading.mapped.bundle_rows", lambda *_: rows_in_bundle)
    options = {"batch_size": 8, "drop_remainder": True, "shard": (1, 2), "epochs": 2, "start": 1}
    dataset = concat([both] * 12).dataset(shuffle="blocks", **options)
    assert check_tpu(dataset).ok
    assert plain(list(worker.read(dataset))) == plain(list(dataset.as_numpy_iterator()))


def tiles_of(slide):
    yield from ({"image": np.full((4, 4), slide + place, np.uint8)} for place in range(3))


def scores_of(slide):
    yield from (np.float32((slide + place) / 2) for place in range(3))


@pytest.mark.parametrize("is_local", [True, False])
def test_the_worker_serves_joined_and_added_fields(worker, tmp_path, monkeypatch, is_local):
    tiles, scores = (
        build(for_each([10, 20], function), None, tmp_path / function.__name__, workers=1)
        for function in (tiles_of, scores_of)
    )
    monkeypatch.setattr("materialize.storage.stores.LocalStore.is_local", is_local)
    view = tiles.join({"slide": [20, 10], "label": [2, 1]}, on="slide").with_fields(score=scores)
    dataset = view.dataset(batch_size=6, shuffle=True, drop_remainder=True)
    assert check_tpu(dataset).ok
    (batch,) = worker.read(dataset)
    pixels = batch["image"][:, 0, 0]
    assert sorted(pixels) == [10, 11, 12, 20, 21, 22]
    assert (batch["label"] == pixels // 10).all() and (batch["score"] == pixels / 2).all()
