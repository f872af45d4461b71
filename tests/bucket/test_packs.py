"""Packed caches, in a folder that mirrors a bucket. The real client's tests are in inside/."""

import json
import pickle
import uuid

import numpy as np
import pytest
import tensorflow as tf

from materialize import CorruptCacheError, MaterializeWarning, build, concat, for_each, load
from materialize.maintenance.catalog import find_caches, prune
from materialize.maintenance.copy import copy
from materialize.storage.folder import KEPT
from materialize.storage.manifest import MANIFEST
from materialize.storage.packs import PACKS
from materialize.storage.stores import FsspecStore, LocalStore
from tests.cache.samples import COUNT, expected, ids_of, sample
from tests.support import cohort
from tests.support.caches import batches, counted, store, unbatched
from tests.support.helpers import contents, flip, labels, plain
from tests.support.packs import cut_as_released, new_mirror, objects, shrink_packs


@pytest.fixture(autouse=True)
def small_packs(monkeypatch):
    shrink_packs(monkeypatch.setattr, 2000)


@pytest.fixture
def mirror(tmp_path):
    return new_mirror(tmp_path / "mirror")


@pytest.fixture(params=["bundles", "released"])
def numbers(path, mirror, request, monkeypatch):
    if request.param == "released":
        cut_as_released(monkeypatch.setattr, 2000)
    copy(counted(200, path, 70).path, mirror)
    return load(mirror)


def declared_version(folder):
    return json.loads((folder / MANIFEST).read_bytes())["format_version"]


def wide(i):
    return {**sample(i), "wide": np.full(300, i, np.float32), "text": b"x" * 40 * i}


@pytest.mark.parametrize("codecs", [None, {"image": "png", "wide": "zlib"}])
@pytest.mark.filterwarnings("ignore:The shape of field")
def test_every_kind_of_field_goes_there_and_back(format, codecs, path, mirror, tmp_path):
    local = store([*map(wide, range(COUNT))], path, format=format, shard_size=60_000, codecs=codecs)
    assert copy(path, mirror) > 0 == copy(path, mirror)
    assert len([*(mirror / PACKS).iterdir()]) > 10
    assert declared_version(mirror) == 3
    packed, samples = pickle.loads(pickle.dumps(load(mirror))), plain(list(local))
    assert plain(list(packed)) == samples
    assert plain(packed[59]) == samples[59]
    assert plain(packed.gather([59, 0, 31])["wide"]) == plain(local.gather([59, 0, 31])["wide"])
    assert plain(list(packed.dataset().as_numpy_iterator())) == samples
    shuffled = unbatched(packed.dataset(batch_size=7, shuffle=True, fields=["id", "text"]))
    assert sorted((one["id"], len(one["text"])) for one in shuffled) == [
        (i, 40 * i) for i in range(COUNT)
    ]
    packed.verify()
    copy(mirror, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(path)


@pytest.mark.filterwarnings("ignore:The shape of field")
def test_from_one_bucket_to_another(path, mirror, tmp_path):
    store([*map(sample, range(COUNT))], path)
    (tmp_path / "other" / PACKS).mkdir(parents=True)
    copy(path, mirror), copy(mirror, tmp_path / "other"), copy(mirror, url := f"ram://{id(path)}")
    assert contents(tmp_path / "other" / PACKS) == contents(mirror / PACKS)
    assert plain(list(load(url))) == expected(range(COUNT))
    assert ids_of(load(tmp_path / "other")) == [*range(COUNT)]


def test_a_small_cache_stays_whole_and_its_shards_keep_their_form(mirror):
    counted(4, mirror, 4)
    assert declared_version(mirror) == 1
    first = contents(mirror)
    cache = counted(40, mirror, 4)
    assert declared_version(mirror) == 3
    assert all(contents(mirror)[name] == first[name] for name in first.keys() - {MANIFEST})
    assert labels(cache.dataset(batch_size=3)) == labels(cache) == [*range(40)]


def test_hosts_start_and_padding(numbers):
    options = {"shuffle": True, "shuffle_seed": 3, "batch_size": 8, "epochs": 2}
    whole = batches(numbers.dataset(**options))
    assert sorted(np.concatenate(whole[:25])) == [*range(200)]
    assert whole[:25] != whole[25:]
    for start in (13, 24, 31):
        assert batches(numbers.dataset(start=start, **options)) == whole[start:]
    seen = []
    for host in range(3):
        part = numbers.dataset(batch_size=8, shuffle=True, pad_batches=True, shard=(host, 3))
        seen += labels((x, y[weight > 0]) for x, y, weight in part)
    assert sorted(seen) == [*range(200)]


def test_views_and_a_concat_with_whole_files(numbers, path):
    picks = [*range(65, 90), *range(3, 5), 199]
    assert labels(numbers.select(picks).dataset(batch_size=4)) == picks
    both = concat([numbers.select(picks), load(path).select(range(10))])
    assert sorted(labels(both.dataset(shuffle=True))) == sorted([*picks, *range(10)])


def test_a_checkpoint_resumes(numbers, tmp_path):
    dataset = numbers.dataset(shuffle=True, shuffle_seed=0, batch_size=8)
    first, second = iter(dataset), iter(dataset)
    next(first)
    saved = tf.train.Checkpoint(iterator=first).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(iterator=second).read(saved).assert_consumed()
    rest = batches(first)
    assert len(rest) == 24
    assert batches(second) == rest


def test_a_seeded_order_is_the_same_for_any_fields(numbers):
    options = {"shuffle": True, "shuffle_seed": 5}
    alone = numbers.dataset(fields=1, **options).as_numpy_iterator()
    assert [*alone] == labels(numbers.dataset(**options))


def test_small_fields_are_read_without_the_packs(numbers, mirror):
    for pack in (mirror / PACKS).iterdir():
        pack.unlink()
    assert numbers.column(1).tolist() == [*range(200)]
    assert [*numbers.dataset(fields=1).as_numpy_iterator()] == [*range(200)]


@pytest.fixture
def fetched(monkeypatch):
    """The size of each read in the mirror."""
    sizes = []

    def noting(read):
        def noted(store, name, *limits):
            content = read(store, name, *limits)
            if "mirror" in store.path.parts and not name.startswith((MANIFEST, KEPT)):
                sizes.append(len(content))
            return content

        return noted

    for method in ("read", "read_range"):
        monkeypatch.setattr(LocalStore, method, noting(getattr(LocalStore, method)))
    return sizes


def update(slides, place):
    return cohort.make(slides, place, shard_size=5 * 4800, on_stale="rebuild")


def test_copying_an_update_sends_and_reads_back_under_a_tenth(path, mirror, fetched):
    slides = cohort.table([f"s{i}" for i in range(200)], crops=1, width=600)
    update(slides, path)
    total = copy(path, mirror)
    slides[77]["label"] = 1
    update(slides, path)
    # A shard that is kept is not read, but a missing object is noticed.
    min((mirror / PACKS).iterdir()).unlink()
    fetched.clear()
    assert 0 < copy(path, mirror) < total / 10
    assert sum(fetched) < total / 10
    load(mirror).verify()
    flip(pack := max((mirror / PACKS).iterdir()))
    assert copy(path, mirror) == pack.stat().st_size


@pytest.fixture(params=["packed", "whole"])
def remote(request, mirror, fetched, monkeypatch):
    """A place that is written through a staging folder. `fetched` has what is read there."""
    if request.param == "packed":
        return mirror
    read = FsspecStore.read_range

    def noted(store, name, start, stop):
        fetched.append(len(content := read(store, name, start, stop)))
        return content

    monkeypatch.setattr(FsspecStore, "read_range", noted)
    return f"memory://{uuid.uuid4().hex}/cache"


def test_an_update_at_a_url_fetches_about_its_own_size(remote, path, fetched, calls):
    slides = cohort.table([f"s{i}" for i in range(500)], crops=1, width=600)
    options = {"on_stale": "rebuild", "shard_size": "1MB"}
    cohort.make(slides, remote, **options)
    slides[7]["label"] = 1
    del slides[300]
    fetched.clear(), calls.taken()
    with pytest.warns(MaterializeWarning, match="bytes of removed"):
        updated = cohort.make(slides, remote, **options)
    assert 0 < sum(fetched) < 500 * 4800 / 25
    assert calls.taken() == "s7"
    updated.verify()
    assert updated.snapshot == cohort.make(slides, path).snapshot


def test_an_extension_at_a_url_fetches_only_its_last_shard(remote, fetched, monkeypatch):
    monkeypatch.setattr("materialize.storage.verify._SMALL_CACHE_BYTES", 0)
    counted(2000, remote, 200)
    total = sum(fetched)
    fetched.clear()
    assert len(cache := counted(2010, remote, 200)) == 2010
    assert sum(fetched) < total / 4
    assert labels(cache) == [*range(2010)]


@pytest.mark.filterwarnings("ignore:Repairing the cache")
def test_an_update_that_tidies_up_makes_again_what_it_finds_damaged(mirror, path):
    slides = cohort.table([f"s{i}" for i in range(1500)], crops=1, width=600)
    cohort.make(slides, mirror)
    for bundle in (mirror / PACKS).iterdir():
        content = np.fromfile(bundle, np.uint8)
        content[len(content) // 2 :] ^= 1
        content.tofile(bundle)
    updated = cohort.make(slides[::5], mirror, on_stale="rebuild")
    updated.verify()
    assert updated.snapshot == cohort.make(slides[::5], path).snapshot


def test_work_that_was_staged_goes_on_top_of_what_another_writer_published(
    mirror, path, calls, monkeypatch, cache_root
):
    def make(names, place):
        return cohort.make(cohort.table(names), place, on_stale="rebuild")

    make("ab", path), copy(path, mirror)
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "subfolder", lambda store, name: Refusing(store.path / name))
        with pytest.raises(PermissionError):
            make("abc", mirror)
    assert [entry.state for entry in find_caches(cache_root)] == ["unfinished"]
    make("abd", path), copy(path, mirror)
    calls.taken()
    updated = make("abcde", mirror)
    assert calls.taken() == "e"
    assert updated.snapshot == make("abcde", path).snapshot


class Refusing(LocalStore):
    def put(self, name, content):
        raise PermissionError(name)


def test_a_folder_of_packs_is_listed_with_its_size_and_is_not_pruned(numbers, mirror):
    saved = objects(mirror)
    (verdict,) = prune(mirror, older_than=None, max_size=0)
    assert (verdict.entry.state, verdict.entry.samples) == ("finished", 200)
    assert verdict.entry.bytes == sum(map(len, saved.values()))
    assert "bucket" in verdict.spared
    assert objects(mirror) == saved


def test_a_damaged_source_is_not_packed(path, mirror):
    counted(200, path)
    flip(next(path.glob("*.data-00000*")))
    with pytest.raises(CorruptCacheError, match="fails its checksum"):
        copy(path, mirror)
    assert not (mirror / MANIFEST).exists()


def test_packs_that_no_manifest_lists_are_removed_and_other_files_stay(numbers, mirror, tmp_path):
    (mirror / PACKS / "notes.txt").write_text("mine")
    (fresh := tmp_path / "fresh" / PACKS).mkdir(parents=True)
    cohort.make(cohort.table("ab"), tmp_path / "other", format="hdf5")
    copy(tmp_path / "other", mirror, overwrite=True), copy(tmp_path / "other", fresh.parent)
    assert contents(mirror) == contents(fresh.parent)
    assert contents(mirror / PACKS) == contents(fresh) | {"notes.txt": b"mine"}


def crops(slide, rng):
    for _ in range(28):
        yield rng.integers(0, 255, 400, np.uint8), slide


def test_batches_of_a_cohort_hold_as_many_inputs_as_an_exact_shuffle(path, mirror, monkeypatch):
    monkeypatch.setattr("materialize.reading.streams._LEAST_MIXED_BYTES", 0)
    local = build(for_each(range(150), crops), None, path, workers=1, progress=False)
    copy(path, mirror)

    def inputs_in_a_batch(cache, **options):
        dataset = cache.dataset(shuffle=True, shuffle_seed=0, drop_remainder=True, **options)
        return np.mean([len(set(batch)) for batch in batches(dataset)])

    for options in ({"batch_size": 64}, {"batch_size": 200, "shard": (1, 2)}):
        assert inputs_in_a_batch(load(mirror), **options) > 0.8 * inputs_in_a_batch(
            local, **options
        )
    assert sorted(labels(load(mirror).dataset(shuffle=True, batch_size=50))) == labels(local)
