"""An update writes only what changed, and tidies up by itself."""

import json
import random

import numpy as np
import pytest

from materialize import build, for_each, load, merge
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.storage.assembly import compacted
from materialize.storage.manifest import read_manifest
from materialize.storage.places import open_store
from tests.support.helpers import plain
from tests.support.packs import new_mirror, shrink_packs

pytestmark = pytest.mark.filterwarnings("ignore:.*materialize compact", "ignore:The shape of field")
TILES, TILE_BYTES = 4, 8192


def tiles_of(slide, rng):
    for _ in range(TILES):
        size = slide.get("size", TILE_BYTES)
        yield {"tile": rng.integers(0, 256, size, np.uint8), "label": slide["label"]}


def table(count=20):
    return [{"id": number, "label": 0} for number in range(count)]


def make(slides, path, n=None, **options):
    source = for_each(slides, tiles_of, id="id")
    return build(source, n, path, workers=1, progress=False, on_stale="rebuild", **options)


def shard_files(path):
    return {file.name: file.stat().st_size for file in path.glob("shard-*")}


def version(path):
    return json.loads((path / "materialize.json").read_text())["format_version"]


def check(cache, slides, tmp_path):
    fresh = make(slides, tmp_path / f"fresh-{len(list(tmp_path.iterdir()))}")
    cache.verify()
    assert plain(list(cache)) == plain(list(fresh))
    assert list(cache.input_ids()) == list(fresh.input_ids())
    assert cache.snapshot == fresh.snapshot
    assert cache.empty_inputs == []
    return fresh


def relabelled(slides, *changed):
    return [{**slide, "label": slide["label"] + (slide["id"] in changed)} for slide in slides]


@pytest.mark.parametrize(
    ("slides", "made", "format_version"),
    [
        (table(22), 2, 2),
        (relabelled(table(), 3, 11, 17), 3, 3),
        (table()[:5] + table()[6:], 0, 3),
        (table()[::-1], 0, 3),
    ],
)
def test_only_the_new_samples_are_written(path, tmp_path, format, slides, made, format_version):
    make(table(), path, format=format)
    copy(path, tmp_path / "copy")
    before = shard_files(path)
    cache = make(slides, path)
    written = sum(size for name, size in shard_files(path).items() if name not in before)
    assert before.items() <= shard_files(path).items()
    assert made * TILES * TILE_BYTES <= written <= made * TILES * TILE_BYTES * 1.2
    assert copy(path, tmp_path / "copy") == written
    assert version(path) == format_version
    check(cache, slides, tmp_path)


@pytest.mark.parametrize("varies", [False, True])
def test_seeded_orders_are_those_of_a_build_from_nothing(path, tmp_path, varies):
    slides = [{**slide, "size": 30_000 + 9000 * slide["id"] * varies} for slide in table()]
    make(slides, path)
    slides = relabelled(slides[:7] + slides[9:], 2, 12)[::-1]
    cache = make(slides, path)
    fresh = check(cache, slides, tmp_path)
    for options in ({}, {"shuffle": True}, {"shuffle": "blocks"}, {"in_memory": True}):
        one, other = (
            plain(list(each.dataset(shuffle_seed=3, **options).as_numpy_iterator()))
            for each in (cache, fresh)
        )
        assert one == other


def test_a_year_of_weekly_updates_stays_small(path, tmp_path, format):
    rng, slides = random.Random(0), table(50)
    fresh = make(slides, path, format=format) and sum(shard_files(path).values())
    rewrites = 0
    for _ in range(52):
        before = shard_files(path)
        slides = relabelled(slides, rng.randrange(50))
        make(slides, path)
        rewrites += len(before.keys() - shard_files(path).keys()) > 4
        assert sum(shard_files(path).values()) < 1.3 * fresh
    assert 1 <= rewrites <= 12
    check(load(path), slides, tmp_path)


def test_the_small_shards_of_a_growing_cohort_are_joined(path, tmp_path):
    first = make(table(), path) and shard_files(path)
    for count in range(21, 50):
        make(table(count), path)
        assert len(list(path.glob("*.rows"))) <= 15
    assert first.items() <= shard_files(path).items()
    check(load(path), table(49), tmp_path)


@pytest.mark.parametrize("shard_size", [None, 80_000])
def test_compaction_gives_the_shards_of_a_build_from_nothing(path, tmp_path, format, shard_size):
    options = {"format": format, "shard_size": shard_size}
    slides = relabelled(table(21)[2:], 5, 15)
    make(table(), path, **options)
    make(slides, path)
    make(slides, tmp_path / "fresh", **options)
    store = open_store(path)
    compact = compacted(read_manifest(store), store)
    assert (compact.shards, compact.runs) == (
        read_manifest(open_store(tmp_path / "fresh")).shards,
        (),
    )


def test_rows_of_a_shape_that_is_gone_do_not_stay(path, tmp_path, format):
    make([{"id": -1, "label": 0, "size": 7}, *table()], path, format=format)
    cache = make(table(), path)
    assert cache.element_spec == check(cache, table(), tmp_path).element_spec
    assert plain(list(cache.dataset().as_numpy_iterator())) == plain(list(cache))


@pytest.mark.parametrize("codecs", [{}, {"tile": "zstd"}])
def test_an_updated_cache_converts(path, tmp_path, codecs):
    slides = relabelled(table()[1:], 9)
    make(table(), path)
    make(slides, path)
    check(convert(path, tmp_path / "converted", "hdf5", codecs), slides, tmp_path)


@pytest.mark.parametrize("n", [None, 30])
def test_updated_parts_merge(path, tmp_path, n):
    parts = [tmp_path / "0", tmp_path / "1"]
    for slides in (table(), relabelled(table()[1:], 3, 15)):
        for index, part in enumerate(parts):
            make(slides, part, n, part=(index, 2))
        merged = merge(parts, path, overwrite=True)
    assert merged.snapshot == make(slides, tmp_path / "fresh", n).snapshot
    assert plain(list(merged)) == plain(list(load(tmp_path / "fresh")))


def test_an_updated_cache_is_read_from_a_bucket(path, tmp_path, monkeypatch):
    shrink_packs(monkeypatch.setattr, 6000)
    bucket, slides = new_mirror(tmp_path / "bucket"), relabelled(table()[1:], 9)[::-1]
    for each in (table(), slides):
        make(each, path)
        copy(path, bucket)
    cache = load(bucket)
    assert version(tmp_path / "bucket") == 3
    check(cache, slides, tmp_path)
    assert plain(list(cache.dataset().as_numpy_iterator())) == plain(list(cache))
    shuffled = cache.dataset(shuffle=True).as_numpy_iterator()
    assert sorted(map(str, plain(list(shuffled)))) == sorted(map(str, plain(list(cache))))
