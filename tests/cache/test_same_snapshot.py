"""The same samples may come to lie in other files, or be of other inputs. Readers keep theirs."""

import itertools

import numpy as np
import pytest

from materialize import StaleCacheError, UsageError, build, for_each, load
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact, log_of
from materialize.storage.places import open_store
from tests.support.packs import new_mirror


@pytest.fixture(params=["folder", "bucket"])
def place(request, path):
    return new_mirror(path) if request.param == "bucket" else path


def unless_zero(row):
    for step in range(row["count"] if row["value"] else 0):
        yield {"number": 1000 * row["value"] + step, "x": np.zeros(256, np.float32)}


def update(path, values, count=1, note=""):
    """Each input is named by its place in the table."""
    rows = [{"id": at, "value": one, "count": count, "note": note} for at, one in enumerate(values)]
    source = for_each(rows, unless_zero, id="id")
    return build(source, None, path, workers=1, progress=False, on_stale="rebuild")


@pytest.mark.parametrize("later", [[1, 2], [1, 2, 0]])
def test_tags_and_open_caches_keep_their_input_ids(place, later):
    old = update(place, [0, 1, 2])
    old.tag("old")
    new = update(place, later)
    new.tag("new")
    assert new.snapshot == old.snapshot
    compact(open_store(place))
    for cache in (old, load(place, at="old")):
        assert cache.input_ids().tolist() == [1, 2]
    for cache in (new, load(place, at="new")):
        assert cache.input_ids().tolist() == [0, 1]
    assert [one.is_kept for one in log_of(open_store(place))] == [True]


def test_a_tag_or_a_copy_does_not_take_other_ids_in_silence(path, tmp_path):
    update(path, [0, 1, 2]).tag("week")
    copy(path, tmp_path / "before")
    with pytest.raises(UsageError, match="other input ids"):
        update(path, [1, 2]).tag("week")
    with pytest.raises(UsageError, match="a later update"):
        copy(tmp_path / "before", path)
    assert [one.removed_inputs for one in compact(open_store(path)).remains] == [[2]]

    update(tmp_path / "other", [1, 2]).tag("week")
    with pytest.raises(UsageError, match="does not move"):
        copy(tmp_path / "other", path)
    copy(path, tmp_path / "before")
    assert load(tmp_path / "before").input_ids().tolist() == [0, 1]


def test_a_source_that_reads_input_ids_follows_them(path, tmp_path):
    def held(cache):
        yield from cache.input_ids()

    def loaded():
        yield from load(path).input_ids()

    for values, ids in ([0, 1, 2], [1, 2]), ([1, 2, 0], [0, 1]):
        cache = update(path, values)
        assert [*build(held, None, tmp_path / "held", args=[cache], on_stale="rebuild")] == ids
        assert [*build(loaded, None, tmp_path / "loaded", on_stale="rebuild")] == ids


def test_a_cache_that_is_not_kept_never_takes_other_ids(path):
    old = update(new_mirror(path), [0, 1, 2])
    update(path, [1, 2])
    assert old.input_ids().tolist() == [1, 2]
    compact(open_store(path))
    with pytest.raises(StaleCacheError):
        old.input_ids()


def test_a_buckets_dataset_outlasts_an_update_that_gives_the_same_samples(path):
    update(new_mirror(path), [1, 2])
    dataset = update(path, [1, 2, 3]).dataset(fields="number")
    update(path, [1, 2, 3], note="edited")
    assert [*dataset.as_numpy_iterator()] == [1000, 2000, 3000]


def numbers_in(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def test_a_loaders_state_names_the_order_that_it_follows(path):
    update(path, [1, 2, 3], 300)
    cache = update(path, [1, 4, 3], 300)
    loader = cache.loader(8, shuffle="blocks")
    numbers_in(itertools.islice(loader, 50))
    state = loader.state_dict()
    compact(open_store(path))
    cache.input_ids()
    assert loader.state_dict() == state


def test_a_view_that_follows_an_update_in_a_bucket_leaves_the_others_as_they_are(path):
    update(new_mirror(path), [1, 2, 3], 300)
    cache = update(path, [1, 4, 3], 300)
    train, validation = cache.split([0.8, 0.2])
    loader = train.loader(8, shuffle=True, threads=0)
    seen = numbers_in(itertools.islice(loader, 50))
    update(path, [1, 5, 3], 300)
    validation.loader(8)
    assert train._view.parts[0].store.listed.shard_of_file.keys() == train._manifest.files.keys()

    resumed = load(path, at=cache.snapshot).split([0.8, 0.2])[0].loader(8, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + numbers_in(resumed)) == sorted(train.column("number"))
