"""Readers that are at work while another process updates the cache."""

import os

import pytest

from materialize import StaleCacheError, load
from materialize.maintenance.copy import copy
from materialize.storage import locks, verify
from materialize.storage.stores import LocalStore
from tests.cache.conftest import built
from tests.cache.samples import COUNT, ids_of
from tests.support.cohort import make, samples, table
from tests.support.helpers import run_python

NAMES = [f"s{number}" for number in range(100)]
UPDATE = """if True:
    import sys
    from tests.support.cohort import make, table
    make(table(sys.argv[2:], crops=1, label=1), sys.argv[1], on_stale="rebuild")
"""


@pytest.fixture
def cache(path, monkeypatch):
    monkeypatch.setattr(verify, "_SMALL_CACHE_BYTES", 0)
    return make(table(NAMES, crops=1), path, shard_size=1)


@pytest.fixture
def no_locks(monkeypatch):
    """As on a file system that has none, or with the builder on another machine."""
    monkeypatch.setattr(locks.Pin, "__init__", lambda pin, spans: None)
    monkeypatch.setattr(locks.ReaderMark, "__init__", lambda mark, folder, name: None)


def update_at_open(monkeypatch, path, count):
    """Every input is replaced when that many of the shards' files have been opened."""
    real, opened = LocalStore.open, []

    def open(store, name):
        if store.path == path and name.startswith("shard-"):
            opened.append(name)
            if len(opened) == count:
                run_python("-c", UPDATE, path, *NAMES)
        return real(store, name)

    monkeypatch.setattr(LocalStore, "open", open)


def test_a_loop_finishes(cache, path):
    before, loop = samples(cache), iter(cache)
    first = next(loop)
    run_python("-c", UPDATE, path, *NAMES)
    assert samples([first, *loop]) == before


def test_without_locks_a_loop_is_stale(no_locks, cache, path):
    next(loop := iter(cache))
    run_python("-c", UPDATE, path, *NAMES)
    with pytest.raises(StaleCacheError):
        list(loop)


def test_without_locks_a_loop_follows_its_samples_into_new_files(path, no_locks):
    loop = iter(built(path, shard_size=1))
    first = next(loop)
    built(path, shard_size=1, format="hdf5")
    assert ids_of([first, *loop]) == [*range(COUNT)]


def test_verify_finishes(cache, path, monkeypatch):
    update_at_open(monkeypatch, path, 50)
    cache.verify()
    assert load(path).snapshot != cache.snapshot and "materialize.damaged" not in os.listdir(path)


def test_without_locks_verify_is_stale(no_locks, cache, path, monkeypatch):
    update_at_open(monkeypatch, path, 50)
    with pytest.raises(StaleCacheError):
        cache.verify()
    assert "materialize.damaged" not in os.listdir(path)


def test_a_copy_finishes_with_the_update(no_locks, cache, path, tmp_path, monkeypatch):
    update_at_open(monkeypatch, path, 50)
    copy(path, tmp_path / "copy")
    load(tmp_path / "copy").verify()
    assert load(tmp_path / "copy").snapshot == load(path).snapshot != cache.snapshot
