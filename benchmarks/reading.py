"""Samples a second from a warm page cache, at batch 64."""

import contextlib
import functools
import os
import shutil
import statistics
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks import peers, workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import interleaved
from benchmarks.report import against, print_verdicts, ratio, spread, table
from materialize import build, load

# The source, n, and the targets when shuffled and when unbatched.
WORKLOADS: dict[str, Any] = {
    "224x224x3 uint8": (workloads.free, (workloads.LARGE,), 10_000, (3, 1.3)),
    "64x64x3 float32": (workloads.free, ((64, 64, 3), "float32"), 10_000, (3, 1.3)),
    "32x32x3 uint8": (workloads.free, (workloads.SMALL,), 100_000, (1.3, 0.9)),
    "JPEG, ragged boxes": (workloads.jpegs_and_boxes, (), 10_000, (1.3, 0.9)),
}
PEERS = {
    "stock `.cache(path)`": peers.stock_cache,
    "`Dataset.load`": peers.saved,
    "TFRecord": peers.tfrecord,
    "h5py generator": peers.h5py_generator,
}
FORMATS = ("tf", "hdf5")
REPEATS = 3


def ours(folder: Path, format: str, fixed: bool) -> dict[str, Any]:
    cache = load(folder / format)
    single = cache.dataset()
    return {
        f"**{format}**, exact shuffle": cache.dataset(batch_size=64, shuffle=True),
        f"**{format}**, in order": cache.dataset(batch_size=64),
        f"**{format}**, then `.batch(64)`": single.batch(64) if fixed else single.ragged_batch(64),
    }


def peer(folder: Path, name: str, fixed: bool) -> dict[str, Any]:
    if not fixed and PEERS[name] is peers.h5py_generator:
        return {}
    read = PEERS[name](load(folder / "tf").dataset(), folder)
    return {f"{name}, `shuffle(1024)`": read(True), f"{name}, in order": read(False)}


def limits(folder: Path, fixed: bool) -> dict[str, Any]:
    cache, datasets = load(folder / "tf"), {}
    if fixed:
        rows = next(cache.path.glob("*.data-00000-*")), len(cache), cache[0][0].nbytes
        datasets["Limit: NumPy memmap gather"] = peers.MemmapGather(*rows)
    return {**datasets, "Limit: empty pipeline": tf.data.Dataset.range(len(cache)).batch(64)}


def measure(folder: Path, source: Any, args: Any, n: int) -> dict[str, list[float]]:
    for format in FORMATS:
        build(source, n, folder / format, args=args, format=format, progress=False)
    entries = [*((ours, folder, f) for f in FORMATS), *((peer, folder, name) for name in PEERS)]
    with contextlib.ExitStack() as stack:
        trials = {}
        for entry in (*entries, (limits, folder)):
            process = stack.enter_context(Contestant())
            for name in process.enter(*entry, source is workloads.free):
                trials[name] = functools.partial(process.rate, name, n)
        os.sync()
        return interleaved(trials, REPEATS)


def run(scratch: Path) -> list[str]:
    rates = {}
    for name, (source, args, n, _) in WORKLOADS.items():
        rates[name] = measure(scratch / "data", source, args, n)
        shutil.rmtree(scratch / "data")
    readers = list(next(iter(rates.values())))
    rows = [[r, *(spread(of[r]) if r in of else "" for of in rates.values())] for r in readers]
    verdicts = []
    for format in FORMATS:
        shuffled = [f"**{format}**, exact shuffle, against the fastest shuffled peer"]
        unbatched = [f"**{format}**, then `.batch(64)`, against the stock cache in order"]
        for name, of in rates.items():
            targets = WORKLOADS[name][3]
            best = max((of[r] for r in of if "1024" in r), key=statistics.median)
            shuffled.append(against(ratio(of[f"**{format}**, exact shuffle"], best), targets[0]))
            ours, stock = (
                of[f"**{format}**, then `.batch(64)`"],
                of["stock `.cache(path)`, in order"],
            )
            unbatched.append(against(ratio(ours, stock), targets[1]))
        verdicts += [shuffled, unbatched]
    print_verdicts(["Ratio", *rates], verdicts)
    return [table(["Samples a second", *rates], rows)]
