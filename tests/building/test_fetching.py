"""`cache_from=`: what someone else has made is fetched, and not made."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from materialize import (
    MaterializeWarning,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    for_each,
    indexed,
    load,
    stream,
)
from materialize.maintenance.copy import copy
from tests.support.cohort import crops_of, make, samples, slides_in, table
from tests.support.helpers import Log, contents, flip
from tests.support.packs import new_mirror, shrink_packs


def note(text):
    Log(os.environ["CALLS"]).note(text)


def finite():
    note("x")
    yield from range(7)


def endless(rng):
    for _ in itertools.count():
        note("x")
        yield rng.random()


def batches():
    note("x")
    for first in range(0, 12, 4):
        yield np.arange(first, first + 4)


def square(number):
    note(str(number))
    return number * number


@pytest.fixture
def team(tmp_path):
    return tmp_path / "team"


@pytest.mark.parametrize(
    ("source", "n", "options"),
    [
        (finite, None, {}),
        (finite, 3, {}),
        (finite, 20, {}),
        (endless, 9, {}),
        (endless, 9, {"independent": True}),
        (batches, 6, {"batched": True}),
        (indexed(square, 5), None, {}),
        (indexed(square), 5, {"skip_errors": 1}),
        (for_each(table("abc"), crops_of, id="id"), None, {}),
        (for_each(table("abc"), crops_of, id="id"), 4, {"skip_errors": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:The source ended")
def test_the_same_call_fetches_and_never_runs_the_source(
    team, calls, monkeypatch, cache_root, source, n, options
):
    theirs = build(source, n, team / "any name", workers=1, **options)
    before = calls.taken() and contents(team / "any name")
    monkeypatch.setenv("MATERIALIZE_CACHE_FROM", f"{team}, {team / 'any name'}")
    ours = build(source, n, workers=1, **options)
    assert calls.taken() == ""
    assert (samples(ours), ours.snapshot) == (samples(theirs), theirs.snapshot)
    assert contents(team / "any name") == before
    shutil.rmtree(team)
    assert build(source, n, workers=1, **options).snapshot == theirs.snapshot
    assert calls.taken() == ""


@pytest.mark.parametrize(("theirs", "ours", "made"), [(4, 6, "45"), (9, 2, ""), (3, None, "34567")])
def test_first_samples_are_fetched_and_the_rest_is_made(team, path, calls, theirs, ours, made):
    source = indexed(square, 8 + (theirs == 9))
    build(source, theirs, team, workers=1)
    calls.taken()
    cache = build(source, ours, path, workers=1, cache_from=team)
    assert calls.taken() == made
    assert list(load(path)) == list(cache) == [number**2 for number in range(ours or 8)]


@pytest.mark.parametrize(
    "options", [{}, {"format": "hdf5"}, {"codecs": {"noise": "zstd"}}, {"shard_size": 100}]
)
@pytest.mark.parametrize("is_packed", [False, True])
def test_an_overlapping_cohort_is_fetched_input_by_input(
    team, path, tmp_path, calls, monkeypatch, options, is_packed
):
    make(table("abcdef"), team / "one", shard_size=300)
    make(table("gh"), team / "deeper" / "two", codecs={"slide": "zlib"})
    if is_packed:
        shrink_packs(monkeypatch.setattr, 200)
        copy(team / "one", new_mirror(team / "packed"))
        shutil.rmtree(team / "one")
    slides = [*table("hxdcb"), {**table("e")[0], "label": 1}]
    calls.taken()
    cache = make(slides, path, cache_from=team, **options)
    assert calls.taken() == "ex"
    fresh = make(slides, tmp_path / "fresh", **options)
    assert (samples(cache), cache.snapshot) == (samples(fresh), fresh.snapshot)
    cache.verify()


def test_an_update_fetches_only_what_it_lacks(team, path, calls):
    make(table("abc"), path)
    make(table("abcde"), team)
    for file in team.glob("*.data-*"):
        # The samples of input "a", which the update has.
        flip(file, 0)
    calls.taken()
    assert slides_in(make(table("abcde"), path, cache_from=team)) == "aaabbbcccdddeee"
    assert calls.taken() == ""


def test_parts_of_a_plain_source_are_fetched(team, path, calls):
    source = indexed(square, 6)
    for index in (0, 2):
        build(source, None, team / str(index), part=(index, 3), workers=1)
    calls.taken()
    assert list(build(source, None, path, workers=1, cache_from=team)) == [0, 1, 4, 9, 16, 25]
    assert calls.taken() == "23"


def text_of(name):
    note(name)
    yield Path(f"{name}.txt").read_text() + Path("shared.txt").read_text()


def texts(path, listed, **options):
    source = for_each(list("ab"), text_of, files="{}.txt".format if listed else None)
    return [bytes(one).decode() for one in build(source, None, path, workers=1, **options)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "shared"):
        Path(f"{name}.txt").write_text("0")


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("edited", "made", "right"), [("b", "b", ["00", "10"]), ("shared", "ab", ["01", "01"])]
)
def test_what_is_fetched_is_checked_and_stays_watched(
    team, tmp_path, calls, files, listed, edited, made, right
):
    texts(team, listed)
    texts(tmp_path / "early", listed, cache_from=team)
    Path(f"{edited}.txt").write_text("1")
    calls.taken()
    assert texts(tmp_path / "late", listed, cache_from=team) == right
    assert calls.taken() == made
    assert texts(tmp_path / "early", listed, on_stale="rebuild") == right


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("names", ["xy", "yx"])
def test_without_the_files_the_newest_version_is_fetched(team, path, calls, files, listed, names):
    for version, name in enumerate(names):
        Path("a.txt").write_text(str(version))
        texts(team / name, listed)
        os.utime(team / name / "materialize.json", (1e9 + version,) * 2)
    for file in Path().glob("*.txt"):
        file.unlink()
    assert texts(path, listed, cache_from=team) == ["10", "00"]


def test_another_source_or_a_window_is_passed_over(team, path, calls):
    build(indexed(square), 4, team / "other seed", seed=1, workers=1)
    with stream(indexed(square), 2, team / "window", refresh=True, workers=1) as live:
        while live.stats().made < 6:
            pass
    calls.taken()
    assert list(build(indexed(square), 4, path, workers=1, cache_from=team)) == [0, 1, 4, 9]
    assert calls.taken() == "0123"


@pytest.mark.filterwarnings("ignore:.* skipped in the cache")
@pytest.mark.parametrize(
    ("options", "made"),
    [({"skip_errors": 1}, ""), ({}, "b"), ({"skip_errors": 1, "retry_skipped": True}, "b")],
)
def test_a_skip_is_fetched_only_by_a_build_that_may_skip(
    team, path, calls, monkeypatch, options, made
):
    with monkeypatch.context() as patch:
        patch.setenv("FAIL", "b=raise")
        make(table("abc"), team, skip_errors=1)
    calls.taken()
    cache = make(table("abc"), path, cache_from=team, **options)
    assert calls.taken() == made
    assert [skip.id for skip in cache.skipped] == ([] if made else ["b"])
    assert slides_in(cache) == ("aaabbbccc" if made else "aaaccc")


def test_what_was_fetched_outlives_a_failure(team, path, calls, monkeypatch):
    make(table("bc"), team)
    with monkeypatch.context() as patch, pytest.raises(SourceError):
        patch.setenv("FAIL", "a=raise")
        make(table("acb"), path, cache_from=team)
    calls.taken()
    assert slides_in(make(table("acb"), path)) == "aaacccbbb"
    assert calls.taken() == "a"


@pytest.mark.parametrize("harm", ["values", "table", "missing", "manifest", "gone", "driver"])
@pytest.mark.parametrize("wanted", ["abcdef", "fab"])
def test_a_damaged_or_unreachable_store_gives_one_warning(team, path, tmp_path, harm, wanted):
    make(table("abcdef"), team / "cache", shard_size=300)
    patterns = {"values": "*.data-*", "table": "*.rows", "manifest": "*.json"}
    for file in team.glob(f"cache/{patterns.get(harm, '*.data-*')}"):
        if harm == "missing":
            file.unlink()
        else:
            flip(file, 60 if harm == "manifest" else 0)
    place = {"gone": tmp_path / "typo", "driver": "no-such-driver://team"}.get(harm, team)
    with pytest.warns(MaterializeWarning, match="Cannot fetch from") as caught:
        cache = make(table(wanted), path, cache_from=place)
    assert len(caught) == 1
    assert samples(cache) == samples(make(table(wanted), tmp_path / "fresh"))


@pytest.mark.parametrize("place", [3, "", [None], Path("s3://team/caches")])
def test_a_place_that_is_none_is_refused(path, place):
    with pytest.raises(UsageError, match="cache_from"):
        build([1], 1, path, cache_from=place)


def test_a_stream_fetches_too(team, path, calls):
    make(table("ab"), team)
    calls.taken()
    with stream(for_each(table("ab"), crops_of, id="id"), None, path, cache_from=team) as live:
        assert slides_in(live.wait()) == "aaabbb"
    # A stream compares its builder's first sample with this process's.
    assert "b" not in calls.taken()


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(("edited", "right"), [("b", ["00", "10"]), ("shared", ["01", "01"])])
def test_a_machine_without_the_files_learns_of_an_edit_from_the_store(
    team, tmp_path, calls, files, listed, edited, right
):
    laptop, data = tmp_path / "laptop", list(Path().glob("*.txt"))
    texts(team, listed)
    texts(laptop, listed, cache_from=team)
    Path(f"{edited}.txt").write_text("1")
    texts(team, listed, on_stale="rebuild")
    for file in data:
        file.unlink()
    calls.taken()
    assert texts(laptop, listed) == ["00", "00"]
    with pytest.raises(StaleCacheError, match="'b'" if edited == "b" else r"shared\.txt"):
        texts(laptop, listed, cache_from=team)
    assert texts(laptop, listed, cache_from=team, on_stale="rebuild") == right
    assert texts(laptop, listed, cache_from=team) == right
    assert calls.taken() == ""


@pytest.mark.parametrize("listed", [False, True])
def test_an_older_store_does_not_undo_an_edit(team, path, calls, files, listed):
    texts(team, listed)
    Path("b.txt").write_text("1")
    texts(path, listed)
    Path("b.txt").unlink()
    assert texts(path, listed, cache_from=team) == ["00", "10"]
