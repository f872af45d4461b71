"""Changes that `files=`, a memo or a rewritten manifest could hide."""

import functools
import os
import shutil
from pathlib import Path

import pytest

from materialize import build, for_each, load
from materialize.building.request import make_request
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact
from materialize.maintenance.sharing import share
from materialize.storage.places import open_store

QUIET = {"workers": 1, "progress": False, "on_stale": "rebuild"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def samples_of(place):
    yield from load(place)


def test_a_listed_folder_that_is_a_cache():
    for value in (1, 2):
        build([value], None, "upstream", **QUIET)
        source = for_each(["upstream"], samples_of, files=str)
        assert [*build(source, None, "cache", **QUIET)] == [value]


@functools.cache
def mean():
    return int(load("upstream")[0])


def centred(number):
    yield number - mean()


def test_what_a_memo_worked_out_from_a_cache():
    for value in (1, 2):
        mean.cache_clear()
        build([value], None, "upstream", **QUIET)
        for name in ("train", "validation"):
            assert [*build(for_each([10], centred), None, name, **QUIET)] == [10 - value]


def notes_of(name):
    return sorted(Path("data").glob(f"{name}*"))


def count_notes(name):
    yield len(notes_of(name))


def test_the_first_files_that_a_pattern_finds():
    for count in (0, 1):
        source = for_each(["a"], count_notes, files=notes_of)
        assert [*build(source, None, "cache", **QUIET)] == [count]
        assert [*build(source, None, "cache")] == [count]
        Path("data/a1").touch()


def test_a_colleague_who_listed_no_files_does_not_vouch_for_ours():
    build(for_each(["a"], count_notes), None, "colleague", **QUIET)
    Path("data/a1").touch()
    source = for_each(["a"], count_notes, files=notes_of)
    assert [*build(source, None, "mine", cache_from="colleague", **QUIET)] == [1]


def number_in(file):
    yield int(Path(file).read_text())


def publish(value):
    """As CI does. No other machine has the files."""
    os.makedirs("data", exist_ok=True)
    for name in "ab":
        Path("data", name).write_text(str(value))
    source = for_each(["data/a", "data/b"], number_in)
    build(source, None, "ci", **QUIET)
    share(make_request(source, None, "ci"), os.path.abspath("store"))
    shutil.rmtree("data")


def copied_back():
    copy("mine", "elsewhere")
    shutil.rmtree("mine")
    copy("elsewhere", "mine")


REWRITES = {
    "compact": lambda: compact(open_store("mine")),
    "convert": lambda: convert("mine", "mine", "hdf5"),
    "copy": copied_back,
    "update": lambda: build(for_each(["data/a"], number_in), None, "mine", **QUIET),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_stores_newer_samples_after_the_own_cache_was_rewritten(rewrite):
    source = for_each(["data/a", "data/b"], number_in)
    publish(1)
    assert [*build(source, None, "mine", cache_from="store", **QUIET)] == [1, 1]
    publish(2)
    REWRITES[rewrite]()
    assert [*build(source, None, "mine", cache_from="store", **QUIET)] == [2, 2]


def upstream_samples():
    yield from load("upstream")


def test_another_cache_that_is_here_is_no_absent_file():
    for value, place in (1, "one/cache"), (2, "two/cache"), (1, "one/cache"):
        build([value], None, "upstream", **QUIET)
        build(upstream_samples, None, place, **QUIET)
        url, _ = share(make_request(upstream_samples, None, place), os.path.abspath("store"))
        assert [*load(url)] == [value]
