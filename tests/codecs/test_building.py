"""Codecs in a build and in `convert`: the key, the format version, and what runs the source."""

import functools
import json
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

from materialize import (
    MaterializeWarning,
    SampleError,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    for_each,
    indexed,
    load,
    merge,
)
from materialize.cli.maintenance import convert as convert_command
from materialize.maintenance.convert import convert
from materialize.storage.manifest import MANIFEST
from tests.codecs.samples import crop
from tests.support.helpers import Log, contents, flip, plain

CODECS = {"image": "jpeg:90", "mask": "zlib"}


def logged_crop(i, log):
    log.note(i)
    return crop(i)


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "calls")


@pytest.fixture
def make(log):
    def make(path, codecs=None, n=6, **options):
        options = {"workers": 1, "progress": False, "args": (log,), **options}
        return build(indexed(logged_crop), n, path, codecs=codecs, **options)

    return make


def stored(path):
    """The format version, and each field's codec."""
    manifest = json.loads((path / MANIFEST).read_text())
    fields = manifest["cache"]["schema"]["fields"]
    return manifest["format_version"], [field.get("codec") for field in fields]


def shards(path):
    return {name: data for name, data in contents(path).items() if name != MANIFEST}


def test_workers_write_what_one_process_does(tmp_path, format):
    for workers in (1, 2):
        build(
            indexed(crop),
            20,
            tmp_path / str(workers),
            codecs=CODECS,
            workers=workers,
            format=format,
        )
    assert shards(tmp_path / "1") == shards(tmp_path / "2")
    assert stored(tmp_path / "2") == (2, ["jpeg:90", None, "zlib"])


def test_exact_codecs_come_and_go_without_the_source(tmp_path, path, make, log):
    samples, raw_files = plain(list(make(path))), contents(path)
    make(tmp_path / "direct", {"mask": "png"})
    calls = log.lines()
    for codecs in ({"image": "zlib", "label": "zstd"}, {"mask": "png"}):
        assert plain(list(make(path, codecs))) == samples
    assert contents(path) == contents(tmp_path / "direct")
    make(path, {})
    assert contents(path) == raw_files and stored(path)[0] == 1
    assert log.lines() == calls


def test_an_open_cache_follows_a_change_of_codec(path, make):
    cache = make(path)
    make(path, {"mask": "zlib"})
    assert plain(cache[3]) == plain(crop(3))


@pytest.mark.parametrize("other", [None, {"mask": "zlib"}, {"image": "jpeg:80"}, {"image": "png"}])
def test_a_lossy_codec_is_part_of_the_key(tmp_path, make, other):
    make(tmp_path / "lossy", CODECS)
    make(tmp_path / "other", other)
    for name, codecs in (("lossy", other), ("other", CODECS)):
        with pytest.raises(StaleCacheError, match="the codec of field 'image'"):
            make(tmp_path / name, codecs)


def test_extending_and_repairing(tmp_path, path, make):
    make(path, CODECS, 3)
    make(path, CODECS | {"image": "jpeg"}, 6)
    make(tmp_path / "whole", CODECS)
    assert contents(path) == contents(tmp_path / "whole")
    flip(next(path.glob("*.data-00000-*")))
    with pytest.warns(MaterializeWarning, match="Repairing"):
        make(path, CODECS)
    assert contents(path) == contents(tmp_path / "whole")


def brighter(i):
    return {"flow": np.full(3, i / 4, np.float32)}


def test_a_value_out_of_range_stops_the_build_at_that_sample(path):
    with pytest.raises(SampleError, match=r"sample 5: field 'flow' .* 1\.25, outside"):
        build(indexed(brighter), 9, path, codecs={"flow": "uint8@0..1"}, workers=1)


def test_an_unfinished_build_declares_format_3(path):
    def source():
        yield crop(0)
        raise KeyError

    with pytest.raises(SourceError):
        build(source, 5, path, codecs={"mask": "zlib"})
    assert json.loads(next(path.rglob("draft.json")).read_text())["format_version"] == 3


def test_an_unknown_codec_or_field_is_refused_at_once(path, make, log):
    with pytest.raises(UsageError, match="no codec 'jpg'"):
        make(path, {"image": "jpg"}, 1000)
    assert not log.lines()
    with pytest.raises(UsageError, match=r"no field 'img'.*\['image', 'label', 'mask'\]"):
        make(path, {"img": "zlib"}, 1000)
    assert log.lines() == ["0"]
    make(path, CODECS)
    with pytest.raises(UsageError, match="no field 'msk'"):
        make(path, {"image": "jpeg", "msk": "png"})


@pytest.mark.parametrize("workers", [1, 2])
def test_jpeg_on_a_mask_warns_once(path, workers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(indexed(crop), 30, path, codecs={"image": "jpeg", "mask": "jpeg"}, workers=workers)
    told = [str(one.message) for one in caught if one.category is MaterializeWarning]
    assert len(told) == 1 and told[0].startswith("Field 'mask' looks like a mask")


@pytest.mark.parametrize("in_place", [False, True])
def test_convert_gives_what_a_build_with_those_codecs_would(tmp_path, make, log, in_place):
    make(tmp_path / "raw", {"mask": "zlib", "label": "zlib"}, format="hdf5")
    make(tmp_path / "built", CODECS, format="hdf5")
    calls, result = log.lines(), tmp_path / ("raw" if in_place else "converted")
    flags = ["--codec", "image=jpeg", "--codec", "label=none"]
    done = CliRunner().invoke(convert_command, [str(tmp_path / "raw"), str(result), *flags])
    assert done.output == f"Wrote 6 samples as hdf5 to {result}\n"
    assert contents(result) == contents(tmp_path / "built")
    make(result, CODECS)
    assert log.lines() == calls
    with pytest.raises(StaleCacheError):
        make(result)
    assert len(make(result, CODECS, 8)) == 8


def test_convert_keeps_shards_and_lossy_bytes_as_they_are(tmp_path, make):
    lossy = make(tmp_path / "a", CODECS, shard_size=1500)
    converted = convert(tmp_path / "a", tmp_path / "b", "hdf5", {"image": "jpeg", "mask": "png"})
    assert len(list((tmp_path / "b").glob("*.h5"))) > 1
    assert plain(list(converted)) == plain(list(lossy))


@pytest.mark.parametrize("codec", ["jpeg:70", "png", "none"])
def test_convert_never_passes_lossy_data_off_as_something_else(tmp_path, make, codec):
    make(tmp_path / "a", CODECS)
    with pytest.raises(UsageError, match="jpeg:90, which has lost detail"):
        convert(tmp_path / "a", tmp_path / "b", codecs={"image": codec})
    assert not (tmp_path / "b").exists()


def test_a_lossy_result_does_not_replace_an_exact_copy_elsewhere(tmp_path, make):
    make(tmp_path / "a"), make(tmp_path / "b")
    with pytest.raises(UsageError, match="a different cache"):
        convert(tmp_path / "a", tmp_path / "b", codecs=CODECS)
    assert plain(load(tmp_path / "b")[0]) == plain(crop(0))


def test_a_conversion_that_fails_leaves_the_cache_as_it_was(path):
    build(indexed(brighter), 9, path, workers=1, shard_size=24)
    before = contents(path)
    with pytest.raises(SampleError, match="sample 5: field 'flow'"):
        convert(path, path, codecs={"flow": "uint8@0..1"})
    with pytest.raises(SampleError, match="any sample: field 'flow' is float32"):
        convert(path, path, codecs={"flow": "png"})
    assert contents(path) == before


def test_convert_warns_once_of_jpeg_on_a_mask(path, make):
    make(path, shard_size=5000)
    with pytest.warns(MaterializeWarning, match="'mask' looks like a mask") as caught:
        convert(path, path, codecs={"mask": "jpeg"})
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --format, --codec or both"),
        (["--codec", "a=png", "--format", "tfrecord"], "Leave out --codec"),
    ],
)
def test_flags_that_make_no_sense(flags, message):
    done = CliRunner().invoke(convert_command, ["a", "b", *flags])
    assert done.exit_code == 2 and message in done.output


def crops_of(slide, log):
    log.note(slide)
    return [crop(10 * slide + i) for i in range(slide % 4)]


@pytest.fixture
def cohort(log):
    def make(path, slides, **options):
        source = for_each(slides, functools.partial(crops_of, log=log))
        return build(source, None, path, workers=1, shard_size=6000, **options)

    return make


def test_a_cohort_that_changes_weekly_can_be_converted_weekly(tmp_path, cohort, log):
    raw, small = tmp_path / "raw", tmp_path / "small"
    for week, slides in enumerate([[2, 3, 4, 7, 8], [1, 3, 4, 7, 8]]):
        cohort(raw, slides, on_stale="rebuild")
        convert(raw, small, codecs=CODECS)
        calls = log.lines()
        converted = cohort(small, slides, codecs=CODECS)
        assert log.lines() == calls
        built = cohort(tmp_path / str(week), slides, codecs=CODECS)
        assert plain(list(converted)) == plain(list(built))
        assert converted.input_ids().tolist() == built.input_ids().tolist()
    calls = log.lines()
    grown = cohort(small, [5, *slides], codecs=CODECS | {"mask": "png"})
    assert log.lines() == [*calls, "5"]
    assert plain(list(grown)[1:]) == plain(list(built))
    with pytest.raises(UsageError, match="a different cache"):
        convert(raw, small, codecs=CODECS)


def test_parts_can_be_converted_before_they_are_merged_even_an_empty_one(tmp_path, cohort):
    parts, slides = [tmp_path / str(index) for index in range(3)], [2, 4, 3]
    for index, part in enumerate(parts):
        cohort(part, slides, part=(index, 3))
        convert(part, part, "hdf5", CODECS)
        cohort(part, slides, part=(index, 3), codecs=CODECS)
    built = cohort(tmp_path / "built", slides, codecs=CODECS)
    assert plain(list(merge(parts, tmp_path / "merged"))) == plain(list(built))
