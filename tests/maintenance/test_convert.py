import itertools
import os
import uuid

import pytest

from materialize import CacheNotFoundError, CorruptCacheError, UsageError, follow, load
from materialize.building.builder import ensure
from materialize.building.request import make_request
from materialize.building.stopping import Stopped
from materialize.maintenance.convert import convert
from materialize.storage import assembly
from materialize.storage.folder import Folder
from materialize.storage.manifest import read_manifest
from tests.support.helpers import contents, flip, image_and_label, labels

OTHER = {"tf": "hdf5", "hdf5": "tf"}


def test_the_result_is_what_a_build_would_write_and_can_be_extended(tmp_path, make, format):
    make(tmp_path / "a", format=OTHER[format])
    make(tmp_path / "built", format=format)
    convert(tmp_path / "a", tmp_path / "b", format)
    assert contents(tmp_path / "b") == contents(tmp_path / "built")
    extended = make(tmp_path / "b", 20)
    assert (labels(extended), extended.format) == ([*range(20)], format)


def test_in_place(path, make):
    make(path)
    assert labels(convert(path, path, "hdf5")) == [*range(12)]
    assert {file.suffix for file in path.iterdir()} == {".h5", ".rows", ".json"}


def test_a_window_stays_a_window_that_can_be_followed(tmp_path):
    def source():
        yield from map(image_and_label, range(102))
        raise Stopped

    with pytest.raises(Stopped):
        ensure(make_request(source, 40, tmp_path / "a", refresh=True, progress=False))
    assert labels(convert(tmp_path / "a", tmp_path / "b", "hdf5")) == [*range(62, 102)]
    manifest = read_manifest(Folder(tmp_path / "b"))
    assert manifest.replaced == 62 and manifest.skip
    seen = labels(itertools.islice(follow(tmp_path / "b", batch_size=8), 10))
    assert len(seen) == 80 and set(seen) <= set(range(62, 102))


def test_a_crash_leaves_no_cache_and_a_rerun_finishes(tmp_path, make, monkeypatch):
    make(tmp_path / "a")
    seal = assembly.seal

    def failing(folder, format, number, *rest):
        if number == 1:
            raise OSError("disk full")
        return seal(folder, format, number, *rest)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(assembly, "seal", failing)
        convert(tmp_path / "a", tmp_path / "b", "hdf5")
    with pytest.raises(CorruptCacheError, match="is missing"):
        load(tmp_path / "b")
    for _ in range(2):
        assert labels(convert(tmp_path / "a", tmp_path / "b", "hdf5")) == [*range(12)]


def test_damage_is_not_laundered(tmp_path, make):
    make(tmp_path / "a")
    flip(min((tmp_path / "a").glob("*.data-00000-*")))
    with pytest.raises(CorruptCacheError, match="checksum"):
        convert(tmp_path / "a", tmp_path / "b", "hdf5")
    with pytest.raises(CacheNotFoundError):
        load(tmp_path / "b")


def test_what_is_at_the_destination_is_not_destroyed(tmp_path, make, unfinished):
    make(tmp_path / "a")
    make(tmp_path / "different cache", seed=1)
    make(tmp_path / "more samples", 13)
    unfinished(tmp_path / "unfinished build")
    (tmp_path / "not a cache's").mkdir()
    (tmp_path / "not a cache's" / "notes.txt").write_text("mine")
    for name in set(os.listdir(tmp_path)) - {"a"}:
        before = contents(tmp_path / name)
        with pytest.raises(UsageError, match=f"holds .*{name}"):
            convert(tmp_path / "a", tmp_path / name, "hdf5")
        assert contents(tmp_path / name) == before


def test_to_and_from_a_url(tmp_path, make, cache_root):
    url = f"ram://{uuid.uuid4().hex}"
    make(tmp_path / "a")
    assert labels(convert(tmp_path / "a", url, "hdf5")) == [*range(12)]
    assert os.listdir(cache_root) == []
    convert(url, tmp_path / "b", "tf")
    assert contents(tmp_path / "b") == contents(tmp_path / "a")
