"""What `copy`, `merge` and `local=` may replace."""

import os
import shutil

import pytest

from materialize import UsageError, load, merge
from materialize.maintenance.copy import copy
from tests.release import format_2
from tests.support.cohort import make, slides_in, table
from tests.support.helpers import ROOT, contents


def test_a_later_update_at_the_destination_is_named_as_such(path, tmp_path):
    make(table("ab"), path)
    older = shutil.copytree(path, tmp_path / "older")
    make(table("axb"), path)
    for replace in (lambda: copy(older, path), lambda: load(older, local=path)):
        with pytest.raises(UsageError, match="would lose the newer work"):
            replace()


def test_an_archive_follows_updates_and_their_undoing(path, tmp_path):
    archive = tmp_path / "archive"
    for names in ("ab", "axb", "ab", "a"):
        copy(make(table(names), path, on_stale="rebuild").path, archive)
        assert contents(archive) == contents(path)
        shutil.copytree(path, tmp_path / names, dirs_exist_ok=True)
    for older in ("ab", "axb"):
        with pytest.raises(UsageError, match="newer work"):
            copy(tmp_path / older, archive)


def test_an_undone_update_is_the_later_one(path, tmp_path):
    make(table("ab"), path)
    older = shutil.copytree(make(table("axb"), path).path, tmp_path / "older")
    make(table("ab"), path, on_stale="rebuild")
    with pytest.raises(UsageError, match="newer work"):
        copy(older, path)


def test_the_first_samples_are_replaced_whatever_their_history(path, tmp_path):
    make(table("xa"), path, format="hdf5", codecs={"noise": "zlib"})
    make(table("a"), path, on_stale="rebuild", codecs={"noise": "zlib"})
    copy(make(table("ab"), tmp_path / "longer").path, path)
    assert slides_in(load(path)) == "aaabbb"


def test_an_archive_of_a_released_cache_follows_an_update(path, tmp_path):
    released = ROOT / "tests/release/caches/v2-cohort-tf"
    archive = shutil.copytree(released, tmp_path / "archive")
    updated = format_2.with_inputs(shutil.copytree(released, path), {"id": "E", "crops": 1})
    copy(path, archive)
    assert load(archive).snapshot == updated.snapshot
    with pytest.raises(UsageError, match="newer work"):
        copy(released, archive)


def parts_of(names, folder):
    return [make(table(names), folder / f"{names}-{k}", part=(k, 2)).path for k in range(2)]


@pytest.mark.parametrize("newer", ["axb", "a"])
@pytest.mark.parametrize("by", ["a merge", "a build"])
def test_old_parts_do_not_replace_what_came_after_them(path, tmp_path, newer, by):
    old = parts_of("ab", tmp_path)
    merge(old, path)
    merge(old, path)
    if by == "a merge":
        merge(parts_of(newer, tmp_path), path)
    else:
        make(table(newer), path, on_stale="rebuild")
    before = contents(path)
    with pytest.raises(UsageError, match=r"newer work.*overwrite=True"):
        merge(old, path)
    assert contents(path) == before
    assert slides_in(merge(old, path, overwrite=True)) == "aaabbb"


def test_parts_drop_an_input_only_from_a_cache_that_is_older_than_they_are(path, tmp_path):
    parts = parts_of("ab", tmp_path)
    make(table("abc"), path)
    with pytest.raises(UsageError, match="overwrite=True"):
        merge(parts, path)
    os.utime(path / "materialize.json", (0, 0))
    assert slides_in(merge(parts, path)) == "aaabbb"


def test_new_parts_may_undo_an_update(path, tmp_path):
    for week, names in enumerate(["ab", "axb", "ab"]):
        merged = merge(parts_of(names, tmp_path / str(week)), path)
        os.utime(path / "materialize.json", (week, week))
    assert slides_in(merged) == "aaabbb"


def test_a_url_that_lost_a_slash_is_shown_whole():
    with pytest.raises(UsageError, match="'ram://bucket/x'"):
        load("ram:/bucket/x")
