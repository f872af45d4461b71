"""`load(path, local=)`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from materialize import CacheNotFoundError, CorruptCacheError, UsageError, build, for_each, load
from materialize.maintenance.catalog import own_files
from materialize.maintenance.copy import copy
from materialize.storage import verify
from materialize.storage.stores import LocalStore
from tests.cache.conftest import built
from tests.cache.samples import COUNT, ids_of
from tests.support.cohort import make, samples, table
from tests.support.helpers import contents, flip
from tests.support.packs import new_mirror


@pytest.fixture
def local(tmp_path):
    return tmp_path / "scratch" / "copy"


@pytest.fixture
def opened(monkeypatch):
    """The shard files that are read, in a cache that counts as large."""
    files, real = [], LocalStore.open

    def open(self, name):
        if name.startswith("shard-"):
            files.append(self.path / name)
        return real(self, name)

    monkeypatch.setattr(verify, "_SMALL_CACHE_BYTES", 0)
    monkeypatch.setattr(LocalStore, "open", open)
    return files


def shards(folder):
    return {file.name for file in folder.glob("shard-*")}


def fetched(opened, origin):
    return sorted(file.name for file in opened if file.parent == origin)


@pytest.mark.parametrize("scheme", ["ram", "memory"])
def test_it_serves_a_remote_cache_from_the_copy(cache, local, scheme):
    copy(cache.path, url := f"{scheme}://local-copy-{cache.format}")
    copied = load(url, local=local)
    assert copied.path == local and ids_of(copied) == ids_of(load(local)) == [*range(COUNT)]
    assert sorted(own_files(local)) == sorted(local.iterdir())


def test_it_fetches_only_what_it_lacks(path, local, opened):
    built(path, 40)
    load(path, local=local)
    opened.clear()
    load(path, local=local)
    assert opened == []

    built(path, COUNT)
    lacking = shards(path) - shards(local)
    opened.clear()
    assert len(load(path, local=local)) == COUNT
    assert fetched(opened, path) == sorted(lacking)
    assert {file.name for file in opened} == lacking < shards(path) == shards(local)


def test_it_resumes(cache, local, opened, monkeypatch):
    real = LocalStore.put

    def put(self, name, content):
        if len(shards(local)) == 2:
            raise OSError("the connection broke")
        real(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="broke"):
        patch.setattr(LocalStore, "put", put)
        load(cache.path, local=local)
    with pytest.raises(CorruptCacheError, match="Finish copying"):
        load(local)
    lacking = shards(cache.path) - shards(local)
    opened.clear()
    load(cache.path, local=local).verify()
    assert fetched(opened, cache.path) == sorted(lacking)


def test_loads_that_share_the_folder_fetch_once(cache, local, opened, monkeypatch):
    real, together = LocalStore.put, threading.Barrier(3)
    monkeypatch.setattr(LocalStore, "put", lambda *args: time.sleep(0.002) or real(*args))

    def one(_):
        together.wait()
        return len(load(cache.path, local=local))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(one, range(3))) == [COUNT] * 3
    assert fetched(opened, cache.path) == fetched(opened, local) == sorted(shards(cache.path))


def test_the_copy_follows_a_rebuild(path, local):
    load(built(path, 5).path, local=local)
    built(path, 3, first=7, on_stale="rebuild")
    assert ids_of(load(path, local=local)) == [7, 8, 9]
    assert shards(local) == shards(path)


def test_it_starts_again_if_the_cache_is_extended_meanwhile(path, local, monkeypatch):
    built(path, 3)
    real = LocalStore.put

    def put(self, name, content):
        monkeypatch.setattr(LocalStore, "put", real)
        real(self, name, content)
        built(path, 5)

    monkeypatch.setattr(LocalStore, "put", put)
    assert ids_of(load(path, local=local)) == [*range(5)]


@pytest.mark.parametrize("name", ["*.rows", "materialize.json"])
def test_a_damaged_copy_is_mended(cache, local, name):
    load(cache.path, local=local)
    flip(next(local.glob(name)))
    load(cache.path, local=local).verify()


def test_damage_that_verify_found_is_mended(cache, local, opened):
    copied = load(cache.path, local=local)
    flip(file := next(local.glob("*.rows")))
    with pytest.raises(CorruptCacheError, match="next load"):
        copied.verify()
    opened.clear()
    load(cache.path, local=local).verify()
    assert fetched(opened, cache.path) == [file.name]


def test_damage_at_the_origin_is_not_copied(path, local):
    built(path, 5)
    flip(file := next(path.glob("*.rows")))
    with pytest.raises(CorruptCacheError, match=str(file)):
        load(path, local=local)
    assert not (local / "materialize.json").exists()


@pytest.mark.parametrize("holds", ["a build", "another copy", "an extended copy", "other files"])
def test_a_folder_that_holds_other_work_is_left_alone(path, local, other, holds):
    built(path, 5)
    if holds == "a build":
        built(local, 5, first=7)
    elif holds == "another copy":
        load(other.path, local=local)
    elif holds == "an extended copy":
        load(path, local=local)
        built(local, 9)
    else:
        local.mkdir(parents=True)
        (local / "thesis.tex").write_text("mine")
    before = contents(local)
    with pytest.raises(UsageError, match="holds"):
        load(path, local=local)
    assert contents(local) == before


def test_a_part_is_refused_before_it_is_fetched(path, local):
    built(path, part=(0, 2))
    with pytest.raises(CacheNotFoundError, match="merge"):
        load(path, local=local)
    assert not local.exists()


def test_the_copy_follows_a_cohort(path, local):
    for names in ("abd", "abcd", "bcd"):
        make(table(names), path, on_stale="rebuild")
        assert samples(load(path, local=local)) == samples(load(path))


def test_wrong_places_are_refused(cache, path, local):
    for wrong in ("ram://elsewhere", True, ""):
        with pytest.raises(UsageError, match="local must be"):
            load(cache.path, local=wrong)
    with pytest.raises(CacheNotFoundError):
        load(path, local=local)
    assert not local.exists()
    assert load(cache.path, local=cache.path).path == cache.path


def test_a_refused_origin_points_to_the_copy_only_if_that_is_whole(path, local, monkeypatch):
    whole = samples(make(table("ab"), path))
    load(path, local=local)
    real = LocalStore.open

    def open(self, name):
        if self.path == path:
            raise PermissionError("403")
        return real(self, name)

    monkeypatch.setattr(LocalStore, "open", open)
    with pytest.raises(PermissionError, match=r"^403\n") as refused:
        load(path, local=local)
    assert f"load({str(local)!r})" in str(refused.value)
    assert samples(load(local)) == whole
    next(local.glob("*.rows")).unlink()
    for folder in (local, local.with_name("empty")):
        with pytest.raises(PermissionError, match=r"^403$"):
            load(path, local=folder)


def test_a_tag_is_made_where_the_cache_came_from(path, tmp_path):
    build(for_each([1, 2], lambda number: [number]), None, new_mirror(path), workers=1)
    load(path, local=tmp_path / "copy").tag("first")
    build(for_each([3], lambda number: [number]), None, path, workers=1, on_stale="rebuild")
    load(path, local=tmp_path / "copy", at="first").tag("second")
    assert [*load(path, at="first")] == [*load(path, at="second")] == [1, 2]
