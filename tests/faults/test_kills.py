import contextlib
import os
import random
import shutil
import subprocess
import tempfile
import time

import numpy as np
import pytest

from materialize import CacheNotFoundError, build, indexed, load
from tests.faults.seed import SEED
from tests.support.helpers import ROOT, Log, contents, plain, run_python, running_python, wait_for
from tests.support.packs import new_mirror

pytestmark = pytest.mark.slow

KILLS = 100 if os.environ.get("SOAK") else 4
BUILDER = """
import os, sys, time, numpy as np, materialize
from tests.support.helpers import Log

def sample(i):
    time.sleep(0.004)
    Log(os.environ["LOG"]).note(f"{i} {os.getpid()}")
    return np.random.rand(500)

path, format, n, workers = sys.argv[1:]
print(flush=True)
cache = materialize.build(
    materialize.indexed(sample), int(n), path, format=format, workers=int(workers),
    shard_size=100_000, progress=False,
)
print(sum(sample.sum() for sample in cache))
"""


def expected(path, n):
    return np.array(list(build(indexed(lambda i: np.random.rand(500)), n, path, workers=1)))


def test_kills_at_random_moments(tmp_path, format, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    rng, samples = random.Random(format), expected(tmp_path / "expected", 300)
    run_python("-c", BUILDER, tmp_path / "clean", format, 300, 1, cwd=ROOT)
    kills = 0
    while kills < KILLS:
        path = tmp_path / f"cache{kills}"
        for n in (150, 300, 300, 300):
            arguments = (path, format, n, rng.choice([1, 2]))
            with running_python(
                "-c", BUILDER, *arguments, stdout=subprocess.PIPE, cwd=ROOT
            ) as builder:
                builder.stdout.readline()
                time.sleep(rng.uniform(0, 1.2))
                kills += builder.poll() is None
            with contextlib.suppress(CacheNotFoundError):
                stored = list(load(path))
                assert len(stored) in (150, 300)
                assert np.array_equal(stored, samples[: len(stored)])
        run_python("-c", BUILDER, path, format, 300, 1, cwd=ROOT)
        assert contents(path) == contents(tmp_path / "clean")


COHORT_BUILDER = """
import os, sys, time, materialize
from materialize.building.assembly import merger
from tests.support.packs import shrink_packs

def crops(slide, rng):
    for number in range(5):
        time.sleep(0.01)
        if (slide, number) == ("f", 3):
            raise OSError("not a TIFF file")
        yield rng.random(200), slide

shrink_packs(setattr, 5000)
merger.MERGE_SECONDS, merger._TIERS = 0, (8, 32)
path, format, slides, codec = sys.argv[1:]
print(flush=True)
materialize.build(
    materialize.for_each(list(slides), crops, id=str), None, path, format=format, workers=2,
    shard_size=40_000, codecs={"0": codec}, skip_errors=1, on_stale="rebuild", progress=False,
)
"""


def samples_and_skips(path):
    cache = load(path)
    return plain(list(cache)), [skip.id for skip in cache.skipped]


def test_kills_while_a_cohort_in_a_bucket_is_updated(tmp_path, format):
    """The update skips an input, changes a codec, merges chunks and uploads packs."""
    first, clean = new_mirror(tmp_path / "first"), tmp_path / "clean"
    update = format, "xabfhijklmnop", "zstd"
    run_python("-c", COHORT_BUILDER, first, format, "abcde", "zlib", cwd=ROOT)
    run_python("-c", COHORT_BUILDER, clean, *update, cwd=ROOT)
    old, new = samples_and_skips(first), samples_and_skips(clean)
    assert new[1] == ["f"]
    rng, kills = random.Random(f"{SEED} {format}"), 0
    while kills < KILLS // 4:
        path = shutil.copytree(first, tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        command = "-c", COHORT_BUILDER, path, *update
        for _ in range(2):
            with running_python(*command, stdout=subprocess.PIPE, cwd=ROOT) as builder:
                builder.stdout.readline()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    builder.wait(rng.uniform(0, 1.2))
                kills += builder.poll() is None
            assert samples_and_skips(path) in (old, new)
        run_python(*command, cwd=ROOT)
        assert samples_and_skips(path) == new
        load(path).verify()


def test_eight_at_once_with_the_locks_holder_killed(tmp_path, path, format, monkeypatch):
    log, n = Log(tmp_path / "log"), 700
    monkeypatch.setenv("LOG", log.path)
    samples = expected(tmp_path / "expected", n)
    with contextlib.ExitStack() as stack:
        command = ("-c", BUILDER, path, format, n, 1)
        builders = [
            stack.enter_context(running_python(*command, stdout=subprocess.PIPE, cwd=ROOT))
            for _ in range(8)
        ]
        wait_for(lambda: len(log.lines()) > 300)
        holder = next(b for b in builders if b.pid == int(log.lines()[0].split()[1]))
        holder.kill()
        while any(builder.poll() is None for builder in builders):
            with contextlib.suppress(CacheNotFoundError):
                assert np.array_equal(list(load(path)), samples)
            time.sleep(0.05)
        totals = [float(builder.stdout.read()) for builder in builders if builder is not holder]
    assert np.allclose(totals, samples.sum())
    assert len({line.split()[1] for line in log.lines()}) <= 2
    # At most half a second of work was in flight.
    assert len(log.lines()) <= n + 130
    load(path).verify()
