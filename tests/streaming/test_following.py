import itertools
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

from materialize import CacheNotFoundError, SourceError, UsageError, build, follow, indexed, stream
from materialize.reading import live
from tests.support.bare_worker import bare_worker
from tests.support.helpers import counting, flip, image_and_label, labels, running_python, wait_for

REFRESHER = """
import sys, time, numpy as np, materialize
from materialize.building.builder import ensure
from materialize.building.request import make_request

def sample(i):
    time.sleep(0.02)
    return np.full(80_000, i % 251, np.uint8), i

ensure(make_request(materialize.indexed(sample), 64, sys.argv[1], workers=1, refresh=True))
"""


def test_a_worker_with_no_python_sees_samples_made_after_it_began(path):
    with running_python("-c", REFRESHER, path) as builder, bare_worker() as worker:
        dataset = follow(path, batch_size=4, min_samples=8)
        batches = worker.read(dataset)
        first = max(next(batches)[1])
        wait_for(lambda: min(next(batches)[1]) > first + 128)
        image, label = next(batches)
        assert (image[:, 0] == label % 251).all()

        impatient = iter(follow(path, batch_size=4, timeout=3))
        builder.kill()
        with pytest.raises(tf.errors.OpError, match="has died"):
            wait_for(lambda: not next(impatient))
        with pytest.raises(SourceError, match="has died"):
            follow(path, timeout=3)


def test_hosts_get_disjoint_samples_and_rounds_cover_a_large_cache_evenly(path, monkeypatch):
    monkeypatch.setattr(live, "_ROUND_ROWS", 20)
    build(counting, 101, path, shard_size=5000)
    parts = [labels(follow(path, batch_size=10, shard=(host, 2)).take(150)) for host in (0, 1)]
    assert [set(part) for part in parts] == [set(range(0, 101, 2)), set(range(1, 101, 2))]
    assert abs(np.mean(parts) - 50) < 3


def test_varying_fields_can_be_padded_and_chosen(path, format):
    source = indexed(lambda i: {"boxes": np.full((i % 3, 4), i), "name": str(i), "unused": 0})
    with pytest.warns(UserWarning, match="varies"):
        build(source, 6, path, workers=1, format=format)
    dataset = follow(path, batch_size=3, fields=("boxes", "name"), pad_to={"boxes": (2, 4)})
    for boxes, names in itertools.islice(dataset.as_numpy_iterator(), 4):
        assert boxes.sum((1, 2)).tolist() == [int(i) * (int(i) % 3) * 4 for i in names]


def test_damage_is_an_error_not_a_retry_for_ever(path):
    build(counting, 8, path)
    dataset = follow(path, batch_size=8)
    victim = next(path.glob("*.data-00000*"))
    flip(victim)
    with pytest.raises(tf.errors.OpError, match=victim.name):
        next(iter(dataset))


def test_waiting_for_a_batch_on_each_host_ends(path):
    def stalls():
        yield from range(6)
        time.sleep(300)

    with stream(stalls, 100, path) as building:
        wait_for(lambda: building.stats().available == 6)
        with pytest.raises(CacheNotFoundError, match="has 6 samples"):
            follow(path, batch_size=4, shard=(0, 4), timeout=0.5)


def test_waiting_ends(path):
    with pytest.raises(CacheNotFoundError, match=r"does not exist\. Check the path"):
        follow(path, timeout=0.1)
    path.mkdir()
    with pytest.raises(CacheNotFoundError, match=r"has no samples\. Check that its builder"):
        follow(path, timeout=0.1)
    with pytest.raises(UsageError, match="mounted"):
        follow("ram://live")


def test_the_prefetch_has_a_fixed_size(path):
    build(counting, 4, path)
    stages = [follow(path, batch_size=2)]
    while stages[-1]._inputs():
        stages += stages[-1]._inputs()
    assert [int(s._buffer_size) for s in stages if "Prefetch" in type(s).__name__] == [2]


def test_a_stream_whose_builder_is_silent_advises_no_option_that_it_lacks(path, monkeypatch):
    module = sys.modules["materialize.streaming.stream"]
    monkeypatch.setattr(module, "OWN_BUILDER", module.OWN_BUILDER._replace(patience=0))
    with stream(indexed(image_and_label), 8, path, workers=1, refresh=True) as live_build:
        with pytest.raises(tf.errors.OpError, match="Start the stream again") as caught:
            next(iter(live_build.dataset()))
        assert "timeout" not in caught.value.message
