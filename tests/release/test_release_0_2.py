"""Caches, keys and orders that commit 2e9e27c gave. tests/release/pins.py recorded them."""

import json
import shutil
from pathlib import Path

import pytest

from materialize import StaleCacheError, load, merge
from tests.release import format_2, pins
from tests.release import release_0_2 as release
from tests.support.packs import cut_as_released, objects

PINNED = json.loads(pins.PINNED.read_text())
SAMPLES = PINNED["samples of v2-files"]

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field", "ignore:.*skipped")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    release.write_data()


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    upload = release.in_packs

    def as_released(cache, path):
        cut_as_released(patch.setattr, (2 if "cohort" in path.name else 8) << 20)
        return upload(cache, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(release, "in_packs", as_released)
        return release.caches_to_order(tmp_path_factory.mktemp("orders"))


def stored(name, path):
    return shutil.copytree(pins.HERE / "caches" / f"v2-{name}", path)


@pytest.mark.parametrize("name", ["files", "files-packed"])
def test_it_is_a_hit_and_is_left_as_it_is(name, path, calls):
    before = objects(stored(name, path))
    cache = release.with_files(path)
    cache.verify()
    assert pins.as_json(list(cache)) == SAMPLES
    assert [skipped.id for skipped in cache.skipped] == ["D"]
    assert (objects(path), calls.taken()) == (before, "")


@pytest.mark.parametrize(
    ("file", "remade"), [("A.slide", "A"), ("C.note", "C"), ("B.note", "B"), ("scale.txt", "ABCDE")]
)
def test_its_files_are_still_watched(file, remade, path, tmp_path, calls):
    stored("files", path)
    Path(file).write_text("4")
    with pytest.raises(StaleCacheError):
        release.with_files(path)
    updated = release.with_files(path, on_stale="rebuild")
    assert calls.taken() == remade
    assert pins.as_json(list(updated)) == pins.as_json(list(release.with_files(tmp_path / "new")))


def test_its_files_are_watched_after_an_update(path, calls):
    release.with_files(stored("files", path), "FABCDE")
    assert calls.taken() == "F"
    Path("C.note").write_text("edited")
    release.with_files(path, "FABCDE", on_stale="rebuild")
    assert calls.taken() == "C"


def test_its_unfinished_build_goes_on_and_keeps_its_notes(path, calls):
    assert pins.as_json(list(release.with_files(stored("files-unfinished", path)))) == SAMPLES
    assert calls.taken() == "DE"
    Path("A.note").write_text("edited")
    with pytest.raises(StaleCacheError, match="'A'"):
        release.with_files(path)


def test_its_unfinished_build_keeps_no_samples_whose_notes_are_damaged(path, calls):
    (log,) = stored("files-unfinished", path).glob("*/*.notes")
    log.write_bytes(log.read_bytes().replace(b"A.note", b"X.note"))
    assert pins.as_json(list(release.with_files(path))) == SAMPLES
    assert "A" in calls.taken()


def test_its_parts_merge_into_a_hit(path, tmp_path, calls):
    merge([stored(f"files-part-{index}", tmp_path / str(index)) for index in range(2)], path)
    assert pins.as_json(list(release.with_files(path))) == SAMPLES
    assert calls.taken() == ""


@pytest.mark.parametrize("name", [*format_2.WHOLE, "files"])
def test_a_new_build_has_the_released_key_and_samples(name, path):
    {**format_2.WHOLE, **release.STORED}[name](path)
    assert pins.key_of(path) == PINNED[f"key of v2-{name}"]
    assert pins.as_json(list(load(path))) == PINNED[f"samples of v2-{name}"]


@pytest.mark.parametrize("reading", release.READINGS)
def test_seeded_orders(caches, reading):
    assert release.order(caches, reading) == PINNED[f"order with {reading}"]


@pytest.mark.parametrize("split", release.SPLITS)
def test_splits(caches, split):
    assert release.sides(caches, split) == PINNED[f"split by {split}"]
