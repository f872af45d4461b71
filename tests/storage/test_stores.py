"""Every store keeps the same contract, and the packed layout works over each."""

import io
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from materialize import build, load
from materialize.maintenance.copy import copy
from materialize.storage.manifest import read_manifest
from materialize.storage.packed import PackedStore
from materialize.storage.packs import PACKS
from materialize.storage.stores import FsspecStore, LocalStore, TensorFlowStore
from materialize.storage.transfer import transfer
from tests.support.helpers import contents, counting, labels
from tests.support.packs import new_mirror, objects, shrink_packs


@pytest.fixture(params=["local", "tensorflow", "fsspec", "fsspec in memory"])
def store(request, tmp_path):
    folder = new_mirror(tmp_path / "store")
    return {
        "local": lambda: LocalStore(folder),
        "tensorflow": lambda: TensorFlowStore(f"file://{folder}"),
        "fsspec": lambda: FsspecStore(f"local://{folder}"),
        "fsspec in memory": lambda: FsspecStore(f"memory://{uuid.uuid4().hex}"),
    }[request.param]()


def test_a_file_comes_is_replaced_and_goes(store):
    for place in (store, store.subfolder(PACKS)):
        for content in (b"first", b"", b"second"):
            place.put("a", io.BytesIO(content))
            with place.open("a") as file:
                assert file.read() == place.read("a") == content
            assert place.sizes()["a"] == len(content)
        place.remove("a")
        assert "a" not in place.sizes()
        with pytest.raises(FileNotFoundError):
            place.read("a")
    assert not store.subfolder("absent").sizes()


def test_a_range_ends_where_its_file_does(store):
    store.put("a", io.BytesIO(b"0123456789"))
    for start, stop in [(0, 10), (2, 5), (8, 20), (10, 12), (30, 40), (4, 4)]:
        assert store.read_range("a", start, stop) == b"0123456789"[start:stop]
    with pytest.raises(FileNotFoundError):
        store.read_range("b", 0, 5)


def test_a_file_whose_content_fails_does_not_appear(store):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise OSError("cut off")
            return super().read(2)

    with pytest.raises(OSError, match="cut off"):
        store.put("a", Failing(b"content"))
    assert "a" not in store.sizes()


def test_threads_write_side_by_side(store):
    files = {f"file-{number}": bytes([number]) * 100_000 for number in range(32)}
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(store.put, files, map(io.BytesIO, files.values())))
    assert {name: store.read(name) for name in files} == files


def test_a_cache_goes_into_packs_and_comes_back(store, tmp_path, monkeypatch):
    shrink_packs(monkeypatch.setattr, 200)
    origin = LocalStore(build(counting, 40, tmp_path / "a").path)
    manifest = read_manifest(origin)
    transfer(manifest, origin, PackedStore(store))
    assert len(store.subfolder(PACKS).sizes()) > 1
    transfer(manifest, PackedStore(store), LocalStore(tmp_path / "b"))
    assert contents(tmp_path / "b") == contents(tmp_path / "a")


def test_packs_that_another_tool_mirrored_to_any_store_open(tmp_path, monkeypatch):
    shrink_packs(monkeypatch.setattr, 200)
    copy(build(counting, 40, tmp_path / "a").path, new_mirror(tmp_path / "packed"))
    url = f"memory://{uuid.uuid4().hex}"
    for name, content in objects(tmp_path / "packed").items():
        fsspec.filesystem("memory").pipe(f"{url}/{name}", content)
    assert labels(load(url, local=tmp_path / "b")) == list(range(40))
