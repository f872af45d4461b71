"""The folders under caches/ were written by releases, and must never be regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from materialize import StaleCacheError, build, follow, indexed, load
from tests.support.helpers import plain

CACHES = Path(__file__).parent / "caches"


def sample(i):
    inputs = {
        "image": np.full((2, 3, 3), i, np.uint8),
        "boxes": np.full((i % 3, 4), i / 2, np.float32),
        "name/é": "é".encode() * i,
        "words": np.array([b"a", b"b" * i], object),
    }
    return inputs, i, np.random.rand()


def expected(numbers):
    return plain([sample(i)[:2] for i in numbers])


@pytest.mark.parametrize("name", ["v1-tf", "v1-hdf5"])
@pytest.mark.filterwarnings("ignore:The shape of field")
def test_a_released_cache_opens_whole_and_is_still_a_hit(name, path, tmp_path):
    cache = load(shutil.copytree(CACHES / name, path))
    cache.verify()
    assert plain([s[:2] for s in cache]) == expected(range(5))
    assert plain(list(cache.dataset().as_numpy_iterator())) == plain(list(cache))
    # The key and the seeding hold too: extending gives what a new build gives.
    extended = build(indexed(sample), 7, path, workers=1)
    assert plain(list(extended)) == plain(
        list(build(indexed(sample), 7, tmp_path / "new", workers=1))
    )


def test_a_released_window_opens_whole(path):
    cache = load(shutil.copytree(CACHES / "v1-window", path))
    assert plain([s[:2] for s in cache]) == expected(range(3, 5))
    assert {int(label) for label in follow(path, fields=1).take(4)} == {3, 4}
    with pytest.raises(StaleCacheError, match="window"):
        build(indexed(sample), 2, path)


@pytest.mark.filterwarnings("ignore:The shape of field")
def test_a_released_journal_is_resumed(path, monkeypatch):
    shutil.copytree(CACHES / "v1-unfinished", path)
    monkeypatch.setattr(np.random, "rand", lambda: 7.0)
    cache = build(indexed(sample), 5, path, workers=1)
    assert plain([s[:2] for s in cache]) == expected(range(5))
    assert [s[2] == 7 for s in cache] == [False, False, False, True, True]
