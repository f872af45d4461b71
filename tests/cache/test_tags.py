"""Snapshots that stay: for an open cache, for a tag, and for a while in a bucket."""

import gc
import json
import os
import pickle
import time
import uuid

import pytest

from materialize import CacheNotFoundError, CorruptCacheError, StaleCacheError, UsageError, load
from materialize.maintenance.catalog import prune
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact, delete_tag
from materialize.storage.files import temporary_name
from materialize.storage.folder import LOCK, Folder
from materialize.storage.places import open_store
from tests.cache.conftest import built
from tests.cache.samples import ids_of
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import contents, flip, run_python
from tests.support.packs import new_mirror, objects

UPDATES = """if True:
    import sys, warnings
    from materialize.maintenance.history import compact
    from materialize.storage.places import open_store
    from tests.support.cohort import make, table
    warnings.simplefilter("ignore")
    for names in ("abc", "cbx", "y", "yz"):
        make(table(names), sys.argv[1], on_stale="rebuild")
        compact(open_store(sys.argv[1]))
"""


def update(names, path, **options):
    return make(table(names), path, on_stale="rebuild", **options)


def shards(path):
    return {name for name in open_store(path).sizes() if name.startswith("shard-")}


def format_version(path):
    return json.loads((path / "materialize.json").read_text())["format_version"]


@pytest.fixture(params=["folder", "packs", "URL"])
def place(request, path):
    if request.param == "URL":
        return f"ram://{uuid.uuid4().hex}"
    return new_mirror(path) if request.param == "packs" else path


def test_an_open_cache_keeps_its_snapshot_until_it_is_dropped(path):
    cache = update("ab", path)
    before, snapshot, files = samples(cache), cache.snapshot, shards(path)
    view, sent = cache.select([5, 0]), pickle.loads(pickle.dumps(cache))
    run_python("-c", UPDATES, path)
    assert slides_in(load(path)) == "yyyzzz"
    assert samples(cache) == samples(load(path, at=snapshot)) == before
    assert samples(cache.dataset().as_numpy_iterator()) == before
    assert slides_in(view) == "ba" and list(view.input_ids()) == ["b", "a"]
    cache.verify()

    del cache, view
    gc.collect()
    update("yz", path)
    assert samples(sent) == before
    del sent
    gc.collect()
    update("yz", path)
    assert not files & shards(path) and not list(path.glob("materialize.snapshot-*"))
    with pytest.raises(CacheNotFoundError, match="no longer keeps"):
        load(path, at=snapshot)


def test_a_forked_worker_keeps_it_after_its_parent_has_let_go(path):
    code = """if True:
        import os, sys
        from materialize import load
        from tests.support.cohort import make, slides_in, table
        cache, (wait, go) = load(sys.argv[1]), os.pipe()
        if not os.fork():
            os.read(wait, 1)
            print(slides_in(cache), flush=True)
            os._exit(0)
        del cache
        make(table("ab", label=1), sys.argv[1], on_stale="rebuild")
        os.write(go, b"x")
        os.wait()
    """
    update("ab", path)
    assert run_python("-c", code, path) == "aaabbb\n"


def test_nothing_is_kept_for_nobody_or_for_another_source(path):
    update("ab", path)
    cache = update("x", path)
    assert not list(path.glob("materialize.snapshot-*"))
    update("x", path, seed=1)
    with pytest.raises(StaleCacheError):
        list(cache)


def test_a_tag_lasts_through_updates_rebuilds_and_conversions(place):
    cache = update("ab", place)
    before, snapshot = samples(cache), cache.snapshot
    cache.tag("week 1")
    cache.tag("week 1")
    del cache
    update("xb", place)
    convert(place, place, "hdf5")
    built(place, 3, on_stale="rebuild")
    compact(open_store(place))
    for at in ("week 1", snapshot):
        tagged = load(place, at=at)
        tagged.verify()
        assert samples(tagged) == samples(tagged.dataset().as_numpy_iterator()) == before
        assert tagged.snapshot == snapshot and list(tagged.input_ids()) == [*"aaabbb"]
    with pytest.raises(UsageError, match="does not move"):
        load(place).tag("week 1")

    del tagged
    gc.collect()
    delete_tag(open_store(place), "week 1")
    assert shards(place) == set(load(place)._manifest.files)


def test_the_first_samples_and_a_replaced_snapshot_can_be_tagged(path):
    built(path, 20)
    first = built(path, 5)
    first.tag("five")
    built(path, 3, first=7, on_stale="rebuild")
    assert ids_of(load(path, at="five")) == ids_of(load(path, at=first.snapshot)) == [*range(5)]

    old = update("ab", path)
    update("c", path)
    old.tag("late")
    assert slides_in(load(path, at="late")) == "aaabbb"


def test_a_tag_on_the_same_samples_follows_them_into_new_files(path):
    update("ab", path).tag("week")
    convert(path, path, "hdf5")
    assert not list(path.glob("*.index")) and load(path, at="week").format == "hdf5"


def test_tagging_does_not_wait_for_a_builder(path):
    cache = update("ab", path)
    with Folder(path).locked():
        cache.tag("week")
    del cache
    update("c", path)
    assert slides_in(load(path, at="week")) == "aaabbb" and format_version(path) == 3


def test_an_earlier_release_is_kept_away_only_while_there_are_tags(path):
    built(path, 3).tag("week")
    assert format_version(path) == format_version(built(path, 5).path) == 3
    delete_tag(open_store(path), "week")
    assert format_version(path) == 1


@pytest.mark.parametrize("name", ["../up", "a/b\0", " ", "é" * 500, "materialize.json", "0" * 16])
def test_a_name_is_any_text(tmp_path, path, name):
    update("a", path).tag(name)
    update("b", path)
    assert slides_in(load(path, at=name)) == "aaa"
    assert all(file.name.startswith(("shard-", "materialize.")) for file in path.iterdir())


def test_bad_input(path, tmp_path):
    cache = update("ab", path)
    with pytest.raises(CacheNotFoundError, match=r"no tag or snapshot 'week'.*no tags"):
        load(path, at="week")
    cache.tag("week-1")
    cache.tag("week-2")
    for call in (lambda: load(path, at="../x"), lambda: delete_tag(open_store(path), "x")):
        with pytest.raises(CacheNotFoundError, match="tags are 'week-1', 'week-2'"):
            call()
    with pytest.raises(CacheNotFoundError, match="no cache"):
        load(tmp_path / "nowhere", at="week-1")
    with pytest.raises(UsageError, match="at must be"):
        load(path, at=52)
    for name in ("", 52, "\ud800"):
        with pytest.raises(UsageError, match="must be text"):
            cache.tag(name)
    for view in (cache.select([0]), cache.with_fields(score=[*range(6)])):
        with pytest.raises(UsageError, match="A view"):
            view.tag("view")


@pytest.mark.parametrize("pattern", ["materialize.tag-*", "materialize.snapshot-*"])
def test_damage_to_a_tag_is_named_and_costs_none_of_its_shards(path, pattern):
    update("a", path).tag("week")
    (file,) = path.glob(pattern)
    saved = file.read_bytes()
    flip(file)
    update("b", path)
    with pytest.raises(CorruptCacheError, match=file.name):
        load(path, at="week")
    file.write_bytes(saved)
    assert slides_in(load(path, at="week")) == "aaa"


def test_prune_spares_a_tagged_cache(path):
    update("a", path).tag("week")
    assert [one.spared for one in prune(path, older_than=None, max_size=0)] == ["it has 1 tag"]
    delete_tag(open_store(path), "week")
    list(prune(path, older_than=None, max_size=0))
    assert not path.exists()


def test_copy_carries_tags(place, tmp_path):
    origin, back = tmp_path / "origin", tmp_path / "back"
    for names in ("ab", "bc", "d"):
        update(names, origin).tag(names)
    copy(origin, place)
    assert copy(origin, place) == 0
    copy(place, back)
    assert contents(back) == contents(origin)
    assert slides_in(load(place, at="bc")) == "bbbccc"

    delete_tag(open_store(origin), "ab")
    load(origin).tag("ab")
    with pytest.raises(UsageError, match="tag 'ab' on another snapshot"):
        copy(origin, place)
    copy(origin, place, overwrite=True)
    assert slides_in(load(place, at="ab")) == "ddd"


def test_a_local_copy_of_a_tag(place, tmp_path):
    update("ab", place).tag("week")
    update("c", place)
    tagged = load(place, at="week", local=tmp_path / "local")
    newest = load(place, local=tmp_path / "local")
    assert tagged.path == newest.path == tmp_path / "local"
    assert (slides_in(tagged), slides_in(newest)) == ("aaabbb", "ccc")


def test_in_a_bucket_a_replaced_snapshot_stays_for_three_days(path, monkeypatch):
    cache = update("ab", new_mirror(path))
    running, before, files = (
        iter(cache.dataset().as_numpy_iterator()),
        samples(cache),
        objects(path),
    )
    now = time.time()
    for days, names in [(0, "c"), (2.99, "d")]:
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 24 * 3600)
        update(names, path)
    assert samples(running) == samples(cache) == samples(load(path, at=cache.snapshot)) == before
    monkeypatch.setattr(time, "time", lambda: now + 4.01 * 24 * 3600)
    update("e", path)
    assert files.keys() & objects(path).keys() == {"materialize.json"}
    with pytest.raises(StaleCacheError):
        list(cache)
    assert len([name for name in os.listdir(path) if "until" in name]) == 2


def test_a_tag_clears_up_after_one_that_was_killed(path):
    cache = update("ab", path)
    left = [path / LOCK, path / temporary_name()]
    for file in left:
        file.touch()
    cache.tag("first")
    assert not any(file.exists() for file in left)
