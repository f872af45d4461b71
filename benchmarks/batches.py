"""Eight shards of 224x224x3 at batch 64 and 512, beside shuffled peers, with each allocator.

It runs in the ecosystem environment, which has Grain.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import statistics
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import loader_peers, workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import in_ecosystem, interleaved
from benchmarks.report import against, print_verdicts, ratio, spread, table
from materialize import build, load

N, SHARDS, BATCHES = 8192, 8, (64, 512)
ALLOCATORS = {
    # oneDNN brings an allocator that reuses memory. On older processors it is off by default.
    "glibc's": {"TF_ENABLE_ONEDNN_OPTS": "0"},
    "default": {},
    # The first is TensorFlow's setting. The others do the same for NumPy, and so for Grain.
    "reusing": {
        "TF_CPU_ALLOCATOR_USE_BFC": "true",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    },
}
OURS, TARGET, REPEATS = "**Exact shuffle**", 3, 3


def ours(folder: Path) -> dict[str, Any]:
    warnings.filterwarnings("ignore", "Each batch takes")
    cache = load(folder / "cache")
    return {f"{OURS}|{size}": cache.dataset(batch_size=size, shuffle=True) for size in BATCHES}


def stock(folder: Path, name: str, writer: str) -> dict[str, Any]:
    from benchmarks import peers

    read, datasets = getattr(peers, writer)(load(folder / "cache").dataset(), folder), {}
    for size in BATCHES:
        peers.BATCH = size
        datasets[f"{name}, `shuffle(1024)`|{size}"] = read(True)
    return datasets


class _Epoch:
    """As many batches of an endless iterator as an epoch has."""

    def __init__(self, batches: Iterator[Any], size: int) -> None:
        self._batches, self._count = batches, N // size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self._count)


def grain(folder: Path) -> dict[str, Any]:
    datasets = {}
    for size, threads in itertools.product(BATCHES, (0, 2)):
        loader_peers.BATCH = size
        batches = loader_peers.array_record_in_grain(folder, 0, threads)
        datasets[f"Grain on ArrayRecord, {threads} threads|{size}"] = _Epoch(batches, size)
    return datasets


def write(folder: Path) -> None:
    size = N // SHARDS * (math.prod(workloads.LARGE) + 8)
    options = {"args": (workloads.LARGE,), "shard_size": size, "progress": False}
    cache = build(workloads.free, N, folder / "cache", **options)
    images = loader_peers.Images(workloads.LARGE)
    images.note_in(folder)
    (folder / "records").mkdir()
    loader_peers.write_records(cache, images, folder / "records")


def measure(folder: Path) -> dict[str, list[float]]:
    entries = [
        (ours, folder),
        (stock, folder, "Stock `.cache(path)`", "stock_cache"),
        (stock, folder, "TFRecord", "tfrecord"),
        (grain, folder),
    ]
    with contextlib.ExitStack() as stack:
        trials = {}
        for entry in entries:
            process = stack.enter_context(Contestant())
            for name in process.enter(*entry):
                trials[name] = functools.partial(process.rate, name, N)
        os.sync()
        return interleaved(trials, REPEATS)


def measure_all(scratch: Path) -> None:
    write(scratch)
    columns: dict[str, dict[str, list[float]]] = {}
    for allocator, settings in ALLOCATORS.items():
        with mock.patch.dict(os.environ, settings):
            results = measure(scratch)
        for name, rates in results.items():
            reader, size = name.split("|")
            columns.setdefault(f"{allocator}, {size}", {})[reader] = rates
    (scratch / "rates.json").write_text(json.dumps(columns))


def run(scratch: Path) -> list[str]:
    in_ecosystem("benchmarks.batches", scratch)
    columns = json.loads((scratch / "rates.json").read_text())
    readers = next(iter(columns.values()))
    rows = [[reader, *(spread(of[reader]) for of in columns.values())] for reader in readers]
    verdicts = ["Against the fastest peer"]
    for of in columns.values():
        fastest = max((of[reader] for reader in of if reader != OURS), key=statistics.median)
        verdicts.append(against(ratio(of[OURS], fastest), TARGET))
    print_verdicts(["Ratio", *columns], [verdicts])
    return [table(["Samples a second, by allocator and batch", *columns], rows)]


if __name__ == "__main__":
    measure_all(Path(sys.argv[1]))
