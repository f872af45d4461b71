"""The same samples in 1 to 256 shards: speed of an exact shuffle, first batch, time to write."""

import contextlib
import functools
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import interleaved, read_into_page_cache
from benchmarks.report import against, missed_if, print_verdicts, ratio, spread, table
from materialize import build, load

WORKLOADS = {
    "224x224x3": (workloads.LARGE, 8192),
    "223x223x3, unaligned": ((223, 223, 3), 8192),
    "32x32x3": (workloads.SMALL, 131_072),
}
SHARDS = 1, 8, 32, 256
TARGET, FIRST_BATCH_TARGET_SECONDS = 0.85, 1
REPEATS = 5
# Several to an iterator, so that the figure is of reading and not of starting.
EPOCHS = 3


def first_batch_seconds(path: Path) -> float:
    """In a process that has not made a dataset yet."""
    import tensorflow as tf

    # TensorFlow starts its runtime at the first op, whatever that is.
    tf.constant(0)
    read_into_page_cache(path)
    started = time.perf_counter()
    next(iter(load(path).dataset(batch_size=64, shuffle=True)))
    return time.perf_counter() - started


def shuffled(path: Path) -> dict[str, Any]:
    return {"shuffled": load(path).dataset(batch_size=64, shuffle=True, epochs=EPOCHS)}


def write_seconds(path: Path, shape: Any, n: int, shards: int) -> float:
    size, started = n // shards * (math.prod(shape) + 8), time.perf_counter()
    build(workloads.free, n, path, args=(shape,), shard_size=size, progress=False)
    assert len([*path.glob("*.rows")]) == shards
    return time.perf_counter() - started


def measure(folder: Path, name: str, shape: Any, n: int) -> list[str]:
    paths = {shards: folder / str(shards) for shards in SHARDS}
    writing = {shards: write_seconds(path, shape, n, shards) for shards, path in paths.items()}
    os.sync()
    with contextlib.ExitStack() as stack:
        first, trials = {}, {}
        for shards, path in paths.items():
            process = stack.enter_context(Contestant())
            first[shards] = process.submit(first_batch_seconds, path).result()
            process.enter(shuffled, path)
            trials[shards] = functools.partial(process.rate, "shuffled", EPOCHS * n)
        rates = interleaved(trials, REPEATS)
    verdicts = [
        [
            f"{name}, {shards}",
            against(ratio(rates[shards], rates[1]), TARGET),
            f"{first[shards]:.2f}" + missed_if(first[shards] > FIRST_BATCH_TARGET_SECONDS),
            f"{writing[shards]:.1f}",
        ]
        for shards in SHARDS
    ]
    print_verdicts(["Shards", "Against one shard", "First batch (s)", "Writing (s)"], verdicts)
    return [name, *(spread(rates[shards]) for shards in SHARDS), f"{max(first.values()):.2f}"]


def run(scratch: Path) -> list[str]:
    rows = []
    for name, (shape, n) in WORKLOADS.items():
        rows.append(measure(scratch / "data", name, shape, n))
        shutil.rmtree(scratch / "data")
    header = ["Samples a second, by shards", *map(str, SHARDS), "Slowest first batch (s)"]
    return [table(header, rows)]
