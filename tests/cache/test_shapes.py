"""`Cache.shapes`."""

import shutil

import numpy as np
import pytest

from materialize import CorruptCacheError, UsageError, build, concat, derive, load
from tests.cache.samples import COUNT, sample
from tests.support.caches import in_ram, shards, store
from tests.support.helpers import flip


def boxes_of(ids):
    return [list(sample(i)["boxes"].shape) for i in ids]


def test_every_kind_of_field(cache):
    shapes = cache.shapes("boxes")
    assert (shapes.dtype, shapes.tolist()) == (np.int64, boxes_of(range(COUNT)))
    assert cache.shapes("image").tolist() == [[4, 4, 3]] * COUNT
    assert cache.shapes("notes.none").tolist() == [[0, 2]] * COUNT
    assert cache.shapes("patient").shape == (COUNT, 0)
    with pytest.raises(UsageError, match="not one field"):
        cache.shapes("notes")


def test_every_kind_of_view(cache, other):
    picked = [59, 1, 1, 32]
    assert in_ram(cache).select(picked).shapes("boxes").tolist() == boxes_of(picked)
    assert concat([other, cache]).select([11, 4]).shapes("boxes").tolist() == boxes_of([1, 104])
    wider = cache.with_fields(held=[np.ones(i % 5) for i in range(COUNT)], stored=cache)
    assert wider.select(picked).shapes("held").tolist() == [[4], [1], [1], [2]]
    assert wider.select(picked).shapes("stored.boxes").tolist() == boxes_of(picked)


def test_a_codec_does_not_change_them(path):
    samples = [{"image": np.ones((i + 1, 2, 3), np.uint8), "words": ["a"] * i} for i in (1, 2)]
    with pytest.warns(match="varies"):
        cache = store(samples, path, codecs={"image": "png", "words": "zlib"})
    assert cache.shapes("image").tolist() == [[2, 2, 3], [3, 2, 3]]
    assert cache.shapes("words").tolist() == [[1], [2]]


def test_the_function_of_derive_sees_its_own_fields(other, path):
    def lengths(samples):
        yield samples.shapes("boxes"), samples.select([2]).shapes("value")

    ((whole, one),) = build(derive(other, lengths, fields="boxes"), None, path, workers=1)
    assert (whole.tolist(), one.tolist()) == (boxes_of(range(100, 110)), boxes_of([102]))


def test_only_the_row_table_is_read_and_it_is_checked(other, path):
    copy = load(shutil.copytree(other.path, path))
    shard = shards(copy)[0]
    (path / shard.fields[0]).write_bytes(bytes(shard.files[shard.fields[0]].size))
    with pytest.raises(CorruptCacheError):
        copy.column("boxes")
    assert copy.shapes("boxes").tolist() == boxes_of(range(100, 110))
    flip(path / shard.table, shard.table_offset + 20)
    with pytest.raises(CorruptCacheError, match="rows fails its checksum"):
        copy.shapes("boxes")
