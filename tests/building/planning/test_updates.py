"""A cohort that changes: only the new and changed inputs are made."""

import contextlib
import os
import random
import shutil
from unittest import mock

import pandas as pd
import pytest

from materialize import (
    MaterializeWarning,
    SampleError,
    SourceError,
    StaleCacheError,
    build,
    for_each,
    load,
    merge,
)
from materialize.building.stopping import Stopped
from materialize.maintenance.copy import copy
from materialize.storage.manifest import read_manifest
from materialize.storage.places import open_store
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import contents, flip, plain


def relabelled(ids, changed):
    return [{**slide, "label": int(slide["id"] in changed)} for slide in table(ids)]


@pytest.mark.parametrize(
    ("slides", "made", "error"),
    [
        (table("abcdef"), "", None),
        (table("abcdefg"), "g", None),
        (table("xabycdef"), "xy", None),
        (table("fedcab"), "", None),
        (table("abdef"), "", "input 'c' was removed"),
        (table("abcd"), "", "inputs 'e', 'f' were removed"),
        (relabelled("abcdefg", "b"), "bg", "input 'b' changed\n  - input 'g' is new"),
    ],
)
def test_only_what_changed_is_made(path, tmp_path, format, calls, slides, made, error):
    options = {"format": format, "shard_size": 250}
    old = samples(make(table("abcdef"), path, **options))
    calls.taken()
    if error:
        with pytest.raises(StaleCacheError, match=error):
            make(slides, path, **options)
        with pytest.warns(MaterializeWarning, match=error):
            assert samples(make(slides, path, on_stale="reuse", **options)) == old
        options["on_stale"] = "rebuild"
    cache = make(slides, path, **options)
    assert calls.taken() == made
    assert samples(make(slides, path)) == samples(cache)
    assert calls.taken() == ""
    assert samples(cache) == samples(make(slides, tmp_path / "new"))
    assert "".join(cache.input_ids()) == slides_in(cache)
    assert set(contents(path)) == {"materialize.json", *read_manifest(open_store(path)).files}


def test_a_graph_reads_shards_that_moved(path):
    make(table("abcdef"), path, shard_size=140)
    cache = make(table("xefabcd"), path, shard_size=140)
    assert any(shard.shift for shard in read_manifest(open_store(path)).shards)
    for in_memory in (False, True):
        assert plain(list(cache.dataset(in_memory=in_memory).as_numpy_iterator())) == samples(cache)


def lines_of(path, calls):
    calls.note(path.stem)
    yield from path.read_text().split()


@pytest.mark.parametrize("files", [lambda path: path, None])
def test_a_changed_file_remakes_its_input_alone(path, tmp_path, calls, files):
    slides = [tmp_path / f"{name}.txt" for name in "abc"]
    for slide in slides:
        slide.write_text(slide.stem)

    def make_it(**options):
        source = for_each(slides, lines_of, id=lambda path: path.stem, files=files)
        return list(build(source, None, path, args=(calls,), workers=1, **options))

    make_it()
    calls.taken()
    slides[1].write_text("B B")
    with pytest.raises(StaleCacheError, match="a file of input 'b' changed"):
        make_it()
    assert make_it(on_stale="rebuild") == make_it() == [b"a", b"B", b"B", b"c"]
    assert calls.taken() == "b"
    # A training machine has none of them.
    for slide in slides:
        slide.unlink()
    assert (len(make_it()), calls.taken()) == (4, "")


def test_a_listed_file_that_does_not_exist_is_warned_of(path):
    source = for_each(["a.svs"], lambda name: iter([1]), files=str)
    with pytest.warns(MaterializeWarning, match="does not exist for input 'a.svs'"):
        build(source, None, path, workers=1)


def test_columns_are_named_and_can_be_ignored(path, calls):
    frame = pd.DataFrame(table("ab", grade=1))
    make(frame, path)
    calls.taken()
    make(frame[frame.columns[::-1]], path)
    with pytest.raises(StaleCacheError, match="column 'grade' went from int to float"):
        make(pd.concat([frame, pd.DataFrame(table("c"))]), path)
    with pytest.raises(StaleCacheError, match=r"column 'note' is new.*ignore="):
        make(frame.assign(note="blurred"), path)
    for note in ("blurred", "fine"):
        make(frame.assign(note=note), path, ignore="note")
    assert calls.taken() == ""


def test_an_odd_sample_names_its_input(path):
    with pytest.raises(SampleError, match="sample 3, of input 'b': field 'label'"):
        make(table("a") + table("b", label=float("nan")), path)


def test_a_file_that_every_input_reads_makes_the_whole_cache_stale(path, tmp_path):
    slides = [tmp_path / f"{name}.txt" for name in "ab"]
    for slide in slides:
        slide.write_text(slide.stem)
    reference = slides[0]

    def normalised(slide):
        yield slide.read_text() + reference.read_text()

    source = for_each(slides, normalised, files=lambda slide: slide)
    build(source, None, path, workers=1)
    reference.write_text("A")
    assert list(build(source, None, path, workers=1, on_stale="rebuild")) == [b"AA", b"bA"]


def test_the_old_cache_stays_and_no_work_is_lost_while_the_table_keeps_changing(
    path, tmp_path, calls, monkeypatch
):
    old = samples(make(table("abc"), path, shard_size=200))
    monkeypatch.setenv("FAIL", "x=raise")
    for ids in ("adebcx", "fgx" + "adebc"):
        with pytest.raises(SourceError):
            make(table(ids), path, shard_size=200)
        assert samples(load(path)) == samples(make(table("abc"), path)) == old
    calls.taken()
    cache = make(table("gedcbaf"), path, shard_size=200)
    assert calls.taken() == ""
    assert samples(cache) == samples(make(table("gedcbaf"), tmp_path / "new"))
    assert not any(entry.is_dir() for entry in path.iterdir())


def test_an_input_is_never_pieced_together_from_two_runs(path, monkeypatch):
    def tagged(name):
        for number in range(4):
            if f"{name}{number}" == os.environ["STOP_AT"]:
                raise Stopped
            yield name, os.environ["RUN"]

    for run, stop_at in enumerate(["b2", "c2", ""]):
        monkeypatch.setenv("RUN", str(run))
        monkeypatch.setenv("STOP_AT", stop_at)
        with contextlib.suppress(Stopped):
            cache = build(for_each(list("abc"), tagged), None, path, workers=1)
    assert b"".join(cache.column(1)) == b"000011112222"


def test_an_opened_cache_does_not_serve_the_updated_samples_as_its_own(path):
    old = make(table("ab"), path)
    make(table("ba"), path)
    assert slides_in(old) == "aaabbb"
    assert [sample["slide"] for sample in old] == [b"a"] * 3 + [b"b"] * 3
    assert slides_in(load(path)) == "bbbaaa"


def test_removing_the_odd_input_narrows_the_schema(path):
    with pytest.warns(MaterializeWarning, match="varies"):
        make(table("ab") + table("c", width=9), path)
    cache = make(table("ab"), path, on_stale="rebuild")
    assert cache.element_spec["noise"].shape == (4,)
    assert next(iter(cache.dataset(batch_size=6)))["noise"].shape == (6, 4)


def test_an_updated_cache_is_repaired(path, calls):
    make(table("abcdef"), path, shard_size=140)
    whole = samples(make(table("xabcdef"), path, shard_size=140))
    moved = read_manifest(open_store(path)).shards[3]
    flip(path / moved.fields[1], 40)
    calls.taken()
    with pytest.warns(MaterializeWarning, match="Repairing"):
        assert samples(make(table("xabcdef"), path, shard_size=140)) == whole
    assert calls.taken() == "c"


@pytest.mark.slow
def test_the_cost_of_an_update_follows_the_change(path, tmp_path):
    rng, bucket = random.Random(0), tmp_path / "bucket"
    slides = table([f"s{i}" for i in range(200)], crops=4, width=300)
    options = {"shard_size": 20 * 2400, "on_stale": "rebuild"}
    make(slides, path, **options)
    assert len(list(path.glob("*.rows"))) == 40
    total = copy(path, bucket)
    for update in range(50):
        at = rng.randrange(len(slides))
        slides[at] = {**slides[at], "label": update + 1, "crops": rng.randrange(1, 8)}
        before = set(path.iterdir())
        make(slides, path, **options)
        written = sum(file.stat().st_size for file in set(path.iterdir()) - before)
        assert 0 < written < total / 10
        if update % 10 == 0:
            assert copy(path, bucket) < (written + 1 if update == 0 else total)
    assert sum(file.stat().st_size for file in path.glob("shard-*")) < 1.3 * total
    assert samples(load(path)) == samples(make(slides, tmp_path / "new"))


def shard_rows(path):
    return [shard.rows for shard in read_manifest(open_store(path)).shards]


def test_an_update_keeps_the_shard_size(path):
    make(table("abcdef"), path, shard_size=140)
    before = set(path.glob("*.rows"))
    assert len(before) == 6
    make(relabelled("abcdef", "c"), path, on_stale="rebuild")
    assert len(before - set(path.glob("*.rows"))) == 1
    make(table("abcdef"), path, on_stale="rebuild", seed=1)
    assert shard_rows(path) == [3] * 6


def test_a_new_shard_size_replaces_the_stored_one(path):
    make(table("ab"), path, shard_size=140)
    make(table("abcd"), path, shard_size=280)
    make(table("abcdefgh"), path)
    assert max(shard_rows(path)) == 6


def test_a_resumed_build_keeps_the_shard_size(path, monkeypatch):
    monkeypatch.setenv("FAIL", "b=raise")
    with pytest.raises(SourceError):
        make(table("abcd"), path, shard_size=140)
    monkeypatch.delenv("FAIL")
    make(table("abcd"), path)
    assert shard_rows(path) == [3] * 4


def test_a_merged_and_copied_cache_keeps_the_shard_size(path, tmp_path):
    for index in range(2):
        make(table("abcd"), tmp_path / str(index), part=(index, 2), shard_size=140)
    copy(merge([tmp_path / "0", tmp_path / "1"], tmp_path / "merged").path, path)
    make(table("abcdef"), path)
    assert shard_rows(path) == [3] * 6


def test_a_plain_cache_records_no_shard_size(path):
    make(table("ab"), path, shard_size=140)
    for n in (2, 3):
        build([1, 2, 3], n, path, shard_size=140, on_stale="rebuild")
        assert b"shard_size" not in contents(path)["materialize.json"]


def test_copy_does_not_take_an_update_back(path, tmp_path):
    make(table("ab"), path)
    older = shutil.copytree(path, tmp_path / "older")
    make(table("abc"), path)
    with pytest.raises(ValueError, match="different cache"):
        copy(older, path)


def test_a_shorter_cache_that_is_copied_in_does_not_end_an_unfinished_build(path, tmp_path):
    make(table("abc"), path)
    failing = mock.patch("materialize.building.builder.publish", side_effect=OSError)
    with failing, pytest.raises(OSError):
        make(table("abc"), path, format="hdf5")
    copy(make(table("Y"), tmp_path / "other").path, path, overwrite=True)
    assert slides_in(make(table("abc"), path, on_stale="rebuild")) == "aaabbbccc"
