"""`cache.snapshot`, and the views that go by it."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from materialize import (
    CorruptCacheError,
    MaterializeWarning,
    StaleCacheError,
    UsageError,
    build,
    concat,
    for_each,
    load,
    merge,
)
from materialize.cache import stored
from materialize.cli.main import main
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.storage import verify
from tests.cache.conftest import built
from tests.cache.samples import COUNT, sample
from tests.release import format_2
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import ROOT, contents, flip

EXACT = {"image": "png", "boxes": "zlib", "patient": "zlib", "notes.words": "zlib"}

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field", "ignore:.*skipped")


def of(values, path, **options):
    return build(values, None, path, workers=1, **options).snapshot


def released(name, path):
    return shutil.copytree(ROOT / "tests/release/caches" / name, path)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Opening a large cache reads none of its row tables."""
    if request.param == "large":
        monkeypatch.setattr(stored, "_EAGER_TABLE_BYTES", 0)
        monkeypatch.setattr(verify, "_SMALL_CACHE_BYTES", 0)


def test_it_never_changes(path):
    values = [{"x": np.full((i, 2), i, "<i4"), "name": "é" * i} for i in range(3)]
    assert of(values, path) == "d32ecbcc04c7bebc"


@pytest.mark.parametrize(
    "options",
    [{"shard_size": 1}, {"shard_size": "1GB", "workers": 2}, {"codecs": EXACT}],
    ids=["a shard each", "one shard", "exact codecs"],
)
def test_it_is_equal_however_the_samples_are_stored(cache, path, options):
    assert built(path, **options).snapshot == load(path).snapshot == cache.snapshot


def test_it_is_equal_whatever_the_history(cache, path, tmp_path):
    built(path, 7, codecs={"image": "zlib"})
    built(path, 31, codecs=EXACT)
    assert built(path, codecs=EXACT, format="hdf5").snapshot == cache.snapshot
    flip(next(path.glob("*.h5")), 3000)
    with pytest.warns(MaterializeWarning, match="Repairing"):
        assert built(path, codecs=EXACT, format="hdf5").snapshot == cache.snapshot
    assert convert(path, tmp_path / "plain", "tf", {"image": "none"}).snapshot == cache.snapshot
    copy(path, url := f"ram://snapshots-{cache.format}")
    assert load(url).snapshot == cache.snapshot
    assert of([sample(i) for i in range(COUNT)], tmp_path / "list") == cache.snapshot


def test_an_update_and_a_merge_give_that_of_a_build_from_nothing(path, tmp_path):
    for names in ("abd", "dabc", "cab"):
        updated = make(table(names), path, on_stale="rebuild", shard_size=200)
    parts = [make(table("cab"), tmp_path / str(k), part=(k, 2)).path for k in range(2)]
    fresh = make(table("cab"), tmp_path / "fresh")
    assert updated.snapshot == merge(parts, tmp_path / "merged").snapshot == fresh.snapshot


def test_any_difference_gives_another(tmp_path):
    six = np.arange(6)
    kinds = [
        [six, six],
        [six],
        [six, six, six],
        [six, six + (six == 5)],
        [six + (six == 5), six],
        [six.view(np.uint64)] * 2,
        [six.reshape(2, 3)] * 2,
        [six.reshape(3, 2)] * 2,
        [six.reshape(3, 2), six.reshape(2, 3)],
        [{"a": six}] * 2,
        [{"b": six}] * 2,
        [(six,)] * 2,
        [(1, 2), (3, 4)],
        [(2, 1), (4, 3)],
        [(1, 4), (3, 2)],
        [np.zeros((0, 2))],
        [np.zeros((0, 3))],
        [np.array([b"ab", b"c"], object)],
        [np.array([b"a", b"bc"], object)],
    ]
    snapshots = {of(values, tmp_path / str(at)) for at, values in enumerate(kinds)}
    assert len(snapshots) == len(kinds)


def test_a_lossy_codec_counts_by_what_it_means(tmp_path):
    """These two store the same bytes."""
    narrow = of([np.ones(2)], tmp_path / "a", codecs={"value": "uint8@0..1"})
    assert narrow != of([np.full(2, 2.0)], tmp_path / "b", codecs={"value": "uint8@0..2"})


def test_a_view_has_that_of_a_cache_of_its_samples(cache, other, tmp_path):
    picks = [59, 3, 3, 61, 20]
    view = concat([cache, other]).select(picks)
    assert view.snapshot == of(list(view), tmp_path / "view") != cache.snapshot
    assert pickle.loads(pickle.dumps(view)).snapshot == view.snapshot
    assert concat([cache, other]).snapshot == of([*cache, *other], tmp_path / "both")
    halves = cache.select(slice(25)), cache.select(slice(25, None))
    assert concat(halves).snapshot == cache.snapshot != concat(halves[::-1]).snapshot
    assert built(cache.path, 25, format=cache.format).snapshot == halves[0].snapshot


def test_many_rows(path, tmp_path):
    cache = build([np.arange(10_000)], None, path, batched=True, workers=1)
    backwards = np.arange(10_000)[::-1]
    assert cache.select(backwards).snapshot == of([backwards], tmp_path / "b", batched=True)


def test_it_reads_no_sample_and_for_a_whole_cache_no_table(path, monkeypatch):
    monkeypatch.setattr(verify, "_SMALL_CACHE_BYTES", 0)
    cache = built(path, codecs=EXACT)
    whole, some = cache.snapshot, cache.select([4, 50]).snapshot
    for file in path.glob("*.data-*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert load(path).select([4, 50]).snapshot == some
    for file in path.glob("*.rows"):
        flip(file, file.stat().st_size - 1)
    assert load(path).snapshot == whole
    with pytest.raises(CorruptCacheError, match="damaged row table"):
        _ = load(path).select([COUNT - 1]).snapshot


def test_repr_tells_the_samples_and_not_the_place(cache, path):
    assert repr(built(path, codecs=EXACT)) == repr(cache)
    assert cache.snapshot in repr(cache) and str(path) in str(load(path))
    assert repr(cache.select([0, 1])) != repr(cache.select([0, 2]))
    view = load(path).select([0])
    shutil.rmtree(path)
    assert "no longer readable" in repr(view)


@pytest.mark.parametrize("name", ["v1-tf", "v1-window", "v2-cohort-hdf5", "v2-packed"])
def test_a_released_cache_has_one_without_being_rewritten(name, path, tmp_path, size):
    cache = load(released(name, path))
    assert cache.snapshot == of(list(cache), tmp_path / "new")
    shown = CliRunner().invoke(main, ["info", str(path), "--json"]).output
    assert json.loads(shown)["snapshot"] == cache.snapshot
    assert f"snapshot {cache.snapshot}" in CliRunner().invoke(main, ["info", str(path)]).output
    manifest = ROOT / "tests/release/caches" / name / "materialize.json"
    assert (path / manifest.name).read_bytes() == manifest.read_bytes()


def test_a_view_of_a_released_cache_follows_its_samples(path, tmp_path, size):
    view = load(released("v2-codecs-tf", path))
    before, archive = samples(view), released("v2-codecs-tf", tmp_path / "archive")
    extended = format_2.with_codecs(path, "tf", n=6)
    assert samples(view) == before
    assert extended.select(slice(len(view))).snapshot == load(archive).snapshot
    convert(path, path, "hdf5")
    assert samples(view) == before
    copy(path, archive)


def test_a_view_of_a_released_cache_is_stale_once_that_is_made_anew(path, size, monkeypatch):
    view = load(released("v2-cohort-tf", path))
    shutil.rmtree(path)
    monkeypatch.setattr(np.random, "rand", lambda: 7.0)
    format_2.with_inputs(path)
    with pytest.raises(StaleCacheError):
        view[0]


def test_a_view_of_an_input_that_was_cut_short_and_then_fails(path, monkeypatch, size):
    slides = table("abcd", crops=10)
    view = make(slides, path, 15).select(slice(10, 15))
    assert slides_in(view) == "bbbbb"
    monkeypatch.setenv("FAIL", "b=raise")
    assert "b" not in slides_in(make(slides, path, 30, skip_errors=1))
    assert slides_in(view) == "bbbbb" and list(view.input_ids()) == ["b"] * 5
    copy(path, path.with_name("elsewhere"))
    shutil.rmtree(path)
    path.with_name("elsewhere").rename(path)
    for read in (list, slides_in, lambda view: view.dataset(), lambda view: view.input_ids()):
        with pytest.raises(StaleCacheError):
            read(view)


def visits_of(patient):
    for value in Path("visits.txt").read_text().split():
        yield {"patient": patient, "value": int(value)}


@pytest.mark.parametrize("codecs", [None, {"value": "zlib"}])
def test_a_folder_that_is_deleted_and_built_again(path, tmp_path, monkeypatch, size, codecs):
    def built_from(visits, patients=8):
        Path("visits.txt").write_text(visits)
        source = for_each(range(patients), visits_of)
        return build(source, None, path, workers=1, codecs=codecs)

    monkeypatch.chdir(tmp_path)
    views = built_from("1 2").split([0.5, 0.5], by="patient")
    before = samples(views[0])
    copy(path, archive := tmp_path / "archive")
    kept = contents(archive)
    shutil.rmtree(path)
    built_from("1 2")
    assert samples(views[0]) == before

    shutil.rmtree(path)
    for patients in (8, 9):
        built_from("1 2 3", patients)
        for view in views:
            with pytest.raises(StaleCacheError):
                list(view)
        for replace in (lambda: copy(path, archive), lambda: load(path, local=archive)):
            with pytest.raises(UsageError, match="other samples"):
                replace()
    assert contents(archive) == kept


def test_a_view_goes_on_if_an_update_only_adds_after_it(path, size):
    view = make(table("ab"), path).select([5, 0])
    first_four = make(table("ab"), path, 4)
    make(table("abc"), path)
    assert slides_in(view) == "ba" and slides_in(first_four) == "aaab"
