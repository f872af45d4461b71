"""Odd ways to name a folder either work, or are refused before the source runs."""

import os

import pytest

from materialize import CacheNotFoundError, UsageError, build, load
from materialize.maintenance.copy import copy
from materialize.storage.manifest import read_manifest
from materialize.storage.places import default_root, open_store
from materialize.storage.stores import FsspecStore
from materialize.storage.transfer import transfer
from tests.support.helpers import contents, counting, labels


def never_run():
    raise AssertionError("the source ran")
    yield


@pytest.fixture
def link(tmp_path):
    """A link to a folder elsewhere, so that `link/..` is not the folder that holds the link."""
    (tmp_path / "disk" / "data").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk" / "data")
    return tmp_path / "link"


def test_going_up_from_a_link_means_what_it_means_to_the_shell(tmp_path, link):
    cache = build(counting, 3, f"{link}/../cache")
    assert labels(cache.dataset()) == [0, 1, 2]
    assert cache.path == tmp_path / "disk" / "cache"


def test_the_default_root_may_go_up_from_a_link_too(tmp_path, link, monkeypatch):
    monkeypatch.setenv("MATERIALIZE_CACHE_DIR", f"{link}/../root")
    assert default_root() == tmp_path / "disk" / "root"


def test_a_path_through_a_link_keeps_its_spelling(link):
    assert build(counting, 3, link / "cache").path == link / "cache"


@pytest.mark.parametrize("below", ["", "deeper/cache"])
def test_a_dangling_link_is_named(tmp_path, below):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UsageError, match=r"link is a link to .*unmounted, which does not exist"):
        build(never_run, 3, tmp_path / "link" / below)
    with pytest.raises(CacheNotFoundError):
        load(tmp_path / "link" / below)
    assert not (tmp_path / "unmounted").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loop", "symbolic links"),
        ("loop/cache", "symbolic links"),
        ("x" * 300, "too long"),
        ("file/cache", "is a file"),
        (os.fsdecode(b"caf\xe9"), "not UTF-8"),
        (os.fsdecode(b"caf\xe9/cache"), "not UTF-8"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_a_path_that_cannot_work_is_refused(tmp_path, name, message):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=message):
        build(never_run, 3, tmp_path / name)


def test_a_folder_that_is_not_utf8_works_through_a_link_or_a_copy(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    (tmp_path / "plain").symlink_to(odd)
    assert labels(build(counting, 3, tmp_path / "plain").dataset()) == [0, 1, 2]
    copy(odd, tmp_path / "copied")
    assert len(load(tmp_path / "copied")) == 3


def test_copying_to_a_new_folder_by_a_local_url(tmp_path):
    build(counting, 3, tmp_path / "a")
    copy(f"local://{tmp_path}/a", f"local://{tmp_path}/new/b")
    assert contents(tmp_path / "new" / "b") == contents(tmp_path / "a")
    with pytest.raises(UsageError, match="same place"):
        copy(tmp_path / "a", f"local://{tmp_path}/a")


def test_any_fsspec_store_with_real_folders_gets_a_new_one(tmp_path):
    origin = open_store(build(counting, 3, tmp_path / "a").path)
    target = FsspecStore(f"local://{tmp_path}/new/b")
    transfer(read_manifest(origin), origin, target)
    assert contents(tmp_path / "new" / "b") == contents(tmp_path / "a")
