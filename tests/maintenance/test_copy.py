import os
import uuid

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from materialize import CorruptCacheError, UsageError, load
from materialize.maintenance.copy import copy
from materialize.storage.manifest import MANIFEST
from materialize.storage.stores import FsspecStore
from tests.support.helpers import contents, flip, labels


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
        "key": "dummy",
        "secret": "dummy",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", settings)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("AWS_PROFILE", raising=False)
        files = fsspec.filesystem("s3", use_listings_cache=False)
        files.mkdir("bucket")
        yield files
    server.stop()


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_a_range_through_s3fs(s3, url):
    s3.pipe(f"{url}/a", b"0123456789")
    for start, stop in [(0, 10), (2, 5), (8, 20), (10, 12), (4, 4)]:
        assert FsspecStore(url).read_range("a", start, stop) == b"0123456789"[start:stop]


def test_up_and_down(tmp_path, make, url, format):
    make(tmp_path / "a", 4, format=format)
    assert copy(tmp_path / "a", url) == copy(url, tmp_path / "b") > 0
    assert contents(tmp_path / "b") == contents(tmp_path / "a")
    assert copy(tmp_path / "a", url) == 0


def test_an_interrupted_upload_is_no_cache_and_resumes(tmp_path, make, url, monkeypatch):
    make(tmp_path / "a", 8)
    put, sent, room = FsspecStore.put, [], [3]

    def flaky(store, name, content):
        if len(sent) in room:
            raise ConnectionError
        put(store, name, content)
        sent.append(name)

    monkeypatch.setattr(FsspecStore, "put", flaky)
    with pytest.raises(ConnectionError):
        copy(tmp_path / "a", url)
    with pytest.raises(CorruptCacheError, match="Finish copying"):
        copy(url, tmp_path / "b")
    room.clear()
    copy(tmp_path / "a", url)
    assert sorted(sent) == sorted(os.listdir(tmp_path / "a")) and sent[-1] == MANIFEST


def test_a_damaged_object_is_named_and_sent_again(tmp_path, make, s3, url):
    make(tmp_path / "a", 4)
    copy(tmp_path / "a", url)
    table = next((tmp_path / "a").glob("*.rows"))
    s3.pipe(f"{url}/{table.name}", bytes(table.stat().st_size))
    with pytest.raises(CorruptCacheError, match=table.name):
        copy(url, tmp_path / "b")
    assert not (tmp_path / "b" / MANIFEST).exists()
    assert copy(tmp_path / "a", url) == table.stat().st_size
    assert copy(url, tmp_path / "b") == table.stat().st_size


def test_a_different_cache_needs_overwrite(tmp_path, make, s3, url):
    copy(make(tmp_path / "a", 4).path, url)
    make(tmp_path / "b", 2, seed=1)
    with pytest.raises(UsageError, match=r"different cache.*--overwrite"):
        copy(tmp_path / "b", url)
    copy(tmp_path / "b", url, overwrite=True)
    assert {name.rpartition("/")[2] for name in s3.ls(url)} == contents(tmp_path / "b").keys()


def test_a_longer_cache_replaces_a_shorter_but_not_the_reverse(tmp_path, make):
    make(tmp_path / "short", 4)
    copy(tmp_path / "short", tmp_path / "c")
    copy(make(tmp_path / "long").path, tmp_path / "c")
    assert contents(tmp_path / "c") == contents(tmp_path / "long")
    with pytest.raises(UsageError, match="more samples"):
        copy(tmp_path / "short", tmp_path / "c")


def test_overwriting_an_unfinished_build_or_a_damaged_manifest(tmp_path, make, unfinished):
    make(tmp_path / "a")
    unfinished(tmp_path / "half")
    flip(make(tmp_path / "garbled").path / MANIFEST)
    for name in ("half", "garbled"):
        with pytest.raises(UsageError, match="--overwrite"):
            copy(tmp_path / "a", tmp_path / name)
        copy(tmp_path / "a", tmp_path / name, overwrite=True)
        assert labels(make(tmp_path / name, 14)) == [*range(14)]


def test_overwrite_never_takes_the_source_or_the_users_folder(tmp_path, make):
    make(tmp_path / "a")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with pytest.raises(UsageError, match="same place"):
        copy(tmp_path / "a", tmp_path / "link", overwrite=True)
    with pytest.raises(UsageError, match="not a cache's"):
        copy(tmp_path / "a", tmp_path, overwrite=True)
    assert len(load(tmp_path / "a")) == 12
