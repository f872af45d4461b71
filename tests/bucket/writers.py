"""Two writers of one cache. Each server's tests take these, with a `url`."""

import contextlib
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from materialize import StaleCacheError, load
from materialize.building import builder
from materialize.maintenance.catalog import prune
from materialize.maintenance.copy import copy
from materialize.maintenance.history import compact, log_of
from materialize.storage import turns
from materialize.storage.folder import LOCK
from materialize.storage.manifest import MANIFEST
from materialize.storage.objects import ObjectStore
from materialize.storage.places import open_store
from tests.support.caches import counted
from tests.support.cohort import make, samples, slides_in, table
from tests.support.helpers import labels


@pytest.fixture
def overtake(monkeypatch, tmp_path):
    """Runs a rival on another machine, when the next build has made its samples."""
    deliver = builder.deliver

    def arrange(rival):
        def late(*args, **options):
            monkeypatch.setattr(builder, "deliver", deliver)
            with mock.patch.dict(os.environ, MATERIALIZE_CACHE_DIR=str(tmp_path / "rival")):
                rival()
            return deliver(*args, **options)

        monkeypatch.setattr(builder, "deliver", late)

    return arrange


def test_the_loser_does_not_shorten_the_winners_cache(url, overtake):
    overtake(lambda: counted(9, url))
    assert labels(counted(4, url)) == [*range(4)]
    assert len(load(url)) == 9


def test_the_loser_follows_the_winner_in_the_log_and_makes_nothing_twice(
    url, overtake, calls, path
):
    def update(slides):
        return make(table(slides), url, on_stale="rebuild")

    def rival():
        snapshots.append(update("abY").snapshot)
        calls.taken()

    snapshots = [update("ab").snapshot]
    overtake(rival)
    snapshots.append(update("abX").snapshot)
    assert calls.taken() == ""
    assert [one.entry.snapshot for one in log_of(open_store(url))] == snapshots[::-1]
    assert slides_in(load(url, at=snapshots[1])) == "aaabbbYYY"
    assert samples(load(url)) == samples(make(table("abX"), path))


def test_the_loser_is_whole_though_the_winner_deleted_what_it_built_on(url, overtake, path):
    def rival():
        make(table("Y"), url, on_stale="rebuild")
        compact(open_store(url))

    make(table("ab"), url)
    overtake(rival)
    cache = make(table("abX"), url, on_stale="rebuild")
    cache.verify()
    assert samples(cache) == samples(make(table("abX"), path))


def test_the_loser_to_another_source_is_refused_and_keeps_its_samples(url, overtake, calls):
    overtake(lambda: counted(3, url))
    with pytest.raises(StaleCacheError):
        make(table("ab"), url)
    assert labels(load(url)) == [0, 1, 2]
    calls.taken()
    assert slides_in(make(table("ab"), url, on_stale="rebuild")) == "aaabbb"
    assert calls.taken() == ""


@contextlib.contextmanager
def paused_before_manifest(monkeypatch, work):
    """Runs `work` in a thread, which stands still within the block once its shards are there."""
    put, arrived, may_go = ObjectStore.put, threading.Event(), threading.Event()

    def paused(store, name, content):
        if name == MANIFEST and not arrived.is_set():
            arrived.set()
            may_go.wait()
        put(store, name, content)

    monkeypatch.setattr(ObjectStore, "put", paused)
    with ThreadPoolExecutor() as threads:
        done = threads.submit(work)
        try:
            assert arrived.wait(60)
            yield threads, done
        finally:
            may_go.set()


def test_no_clean_up_meets_an_upload_under_way(url, path, monkeypatch):
    monkeypatch.setattr(turns, "SILENT_SECONDS", 3.0)
    copy(counted(4, path, 4).path, url)
    counted(12, path, 4)
    with paused_before_manifest(monkeypatch, lambda: copy(path, url)) as (threads, done):
        cleaning = threads.submit(compact, open_store(url))
        assert [one.spared for one in prune(url, older_than=None, max_size=0)] == [
            "it is being built"
        ]
        # The upload keeps its turn for longer than a silent one would.
        time.sleep(turns.SILENT_SECONDS + 0.5)
        assert not cleaning.done()
    assert done.result() and cleaning.result()
    load(url).verify()
    assert labels(load(url)) == [*range(12)]


def test_a_writer_that_takes_no_turn_is_not_overwritten(url, path, monkeypatch):
    """As an earlier release or another tool would be."""
    counted(4, path)
    with paused_before_manifest(monkeypatch, lambda: copy(path, url)) as (_, done):
        ObjectStore(url).put(MANIFEST, io.BytesIO(b"theirs"))
    with pytest.raises(StaleCacheError, match="Another writer"):
        done.result()
    assert ObjectStore(url).read(MANIFEST) == b"theirs"


def test_a_writer_that_lost_its_turn_changes_nothing(url, monkeypatch):
    monkeypatch.setattr(turns, "SILENT_SECONDS", 0.4)
    store, rival = ObjectStore(url), ObjectStore(url)
    store.put("a", io.BytesIO())
    with turns.turn(store):
        rival.put(LOCK, io.BytesIO(b"theirs"))
        time.sleep(0.4)
        with pytest.raises(StaleCacheError, match="Another writer"):
            store.remove("a")
    assert rival.sizes().keys() == {"a", LOCK}
    # That one is silent in its turn.
    with turns.turn(store):
        store.remove("a")
    assert not rival.sizes()
