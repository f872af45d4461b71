import collections
import itertools
import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf

from materialize import (
    MaterializeWarning,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    check_tpu,
    for_each,
    indexed,
    load,
    stream,
)
from materialize.sources.shipping import Unshippable
from tests.support.cohort import crops_of, make, table
from tests.support.helpers import (
    all_gone,
    contents,
    counting,
    image_and_label,
    labels,
    running_python,
    wait_for,
)


def gated(gate, at, then=image_and_label):
    """Stops before sample `at` until the file `gate` exists."""

    def sample(i):
        while i >= at and not gate.exists():
            time.sleep(0.02)
        return then(i) if i >= at else image_and_label(i)

    return indexed(sample)


def take(iterator, batches):
    return labels(itertools.islice(iterator, batches))


def test_one_iterator_takes_in_new_samples_and_favours_none(path, tmp_path, format):
    gate = tmp_path / "gate"
    options = {"format": format, "workers": 1, "shard_size": 4000}
    with stream(gated(gate, 16), 60, path, min_samples=16, **options) as live:
        dataset = live.dataset(batch_size=8)
        assert check_tpu(dataset).ok
        assert dataset.element_spec[0].shape == (8, 8, 8, 3)
        batches = iter(dataset)
        assert set(take(batches, 10)) == set(range(16))
        stats = live.stats()
        assert (stats.made, stats.available, stats.running) == (16, 16, True)
        assert stats.rate > 0 and stats.age > 0
        gate.touch()
        assert labels(live.wait()) == list(range(60))
        take(batches, 40)
        seen = take(batches, 300)
    counts = collections.Counter(seen)
    assert len(counts) == 60 and max(counts.values()) - min(counts.values()) <= 12
    # In a well-mixed batch, neighbours differ by a third of the range on average.
    assert 18 < np.abs(np.diff(seen)).mean() < 23
    build(gated(gate, 16), 60, tmp_path / "built", **options)
    assert contents(path) == contents(tmp_path / "built")


def test_an_update_counts_only_the_samples_that_it_draws(path):
    make(table("abcd"), path)
    source = for_each(table("xacdy"), crops_of, id="id")
    with stream(source, None, path, on_stale="rebuild", workers=1) as live:
        live.wait()
        assert (live.stats().made, live.stats().available) == (6, 15)


@pytest.mark.filterwarnings("ignore:.*runs in a thread", "ignore:Repairing")
@pytest.mark.parametrize("in_thread", [False, True])
def test_a_repair_counts_what_it_draws_again(path, in_thread, monkeypatch):
    build(indexed(image_and_label), 4, path, workers=1, shard_size=1)
    min(path.glob("*.rows")).unlink()
    if in_thread:
        monkeypatch.setattr("materialize.streaming.background.ship", unshippable)
    with stream(indexed(image_and_label), 6, path, workers=1, shard_size=1) as live:
        live.wait()
        assert live.stats().made == 1 + 2


def unshippable(*_):
    raise Unshippable("it holds a lock")


def test_a_finished_cache_streams_without_a_builder(path):
    build(counting, 20, path)
    with stream(counting, 12, path) as live:
        assert sorted(take(iter(live.dataset(batch_size=4)), 6)) == sorted([*range(12)] * 2)
        assert (live.stats().made, live.stats().running) == (0, False)
    with pytest.raises(StaleCacheError):
        stream(counting, 12, path, seed=1)


def disk_use(path):
    sizes = 0
    for folder, _, names in os.walk(path):
        for name in names:
            try:
                sizes += os.path.getsize(os.path.join(folder, name))
            except FileNotFoundError:
                continue
    return sizes


def test_a_window_turns_over_within_its_bound_and_goes_on_after_a_stop(path, format):
    size, n = 100_000, 64
    source = indexed(lambda i: (np.full(size, i % 251, np.uint8), i))
    options = {"refresh": True, "format": format, "workers": 1}
    with stream(source, n, path, min_samples=n, **options) as live:
        batches, most = iter(live.dataset(batch_size=8)), 0
        before = max(take(batches, 1))
        made = live.stats().made
        # The reader pauses while the whole window is replaced, twice.
        while live.stats().made < made + 3 * n:
            most = max(most, disk_use(path))
        for image, label in itertools.islice(batches, 100):
            assert (image.numpy()[:, -1] == label.numpy() % 251).all()
        assert label.numpy().min() > before + n
        with pytest.raises(UsageError, match="no end"):
            live.wait()
    # About 1.25 windows, and for HDF5 one more sample for each of 18 shards.
    assert most < size * (1.25 * n + 3 + 18 * (format == "hdf5"))
    first = labels(load(path))
    assert first == list(range(first[0], first[0] + n))
    with pytest.raises(StaleCacheError, match="refreshed window"):
        build(source, n, path)
    with stream(source, n, path, **options) as live:
        wait_for(lambda: live.stats().made > 0)
    second = labels(load(path))
    assert second == list(range(second[0], second[0] + n)) and second[0] > first[0]
    assert labels(build(source, n, path, on_stale="rebuild", workers=1)) == list(range(n))


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda i: 1 / 0, "sample 8: ZeroDivisionError"), (lambda i: os._exit(9), "died")],
)
def test_a_failure_reaches_the_trainer(path, tmp_path, fault, message):
    live = stream(gated(tmp_path / "gate", 8, fault), 20, path, workers=1)
    batches = iter(live.dataset(batch_size=4))
    next(batches)
    (tmp_path / "gate").touch()
    with pytest.raises(tf.errors.OpError, match=message):
        wait_for(lambda: not next(batches))
    with pytest.raises(SourceError, match=message):
        live.close()


def test_a_failure_before_the_first_sample_is_raised_not_waited_for(path):
    with (
        stream(indexed(lambda i: 1 / 0), 20, path, workers=1) as live,
        pytest.raises(SourceError, match="sample 0"),
    ):
        live.dataset()


def test_a_shape_that_starts_to_vary_is_an_error_that_names_signature(path, tmp_path):
    source = gated(tmp_path / "gate", 4, lambda i: (np.zeros((9, 8, 3), np.uint8), i))
    with stream(source, 8, path, workers=1, refresh=True) as live:
        batches = iter(live.dataset(batch_size=2))
        (tmp_path / "gate").touch()
        with pytest.raises(tf.errors.OpError, match="signature="):
            wait_for(lambda: not next(batches))


def test_a_live_generator_runs_in_a_thread_and_says_so(path):
    with pytest.warns(MaterializeWarning, match="GIL"):
        live = stream(counting(), 6, path, min_samples=6)
    with live:
        assert set(take(iter(live.dataset()), 12)) == set(range(6))


def test_a_rebuild_never_streams_the_old_samples(tmp_path):
    path = tmp_path / "run [1]*"
    build(counting, 8, path)
    source = indexed(lambda i: time.sleep(600 * (i == 8)) or image_and_label(100 + i))
    with stream(source, 9, path, on_stale="rebuild", workers=1) as live:
        assert min(take(iter(live.dataset(batch_size=2)), 8)) >= 100


TRAINER = """
import sys, time, materialize
live = materialize.stream(
    materialize.indexed(lambda i: time.sleep(0.01) or i), 20, sys.argv[1], refresh=True, workers=2
)
while live.stats().made < 30:
    time.sleep(0.05)
print(flush=True)
sys.stdin.readline()
"""


@pytest.mark.parametrize("ending", ["exit", signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_trainer(path, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with running_python("-c", TRAINER, path, **pipes) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        assert len(family) >= 3
        trainer.stdin.close() if ending == "exit" else trainer.send_signal(ending)
        wait_for(lambda: all_gone(family))
    assert len(load(path)) == 20
