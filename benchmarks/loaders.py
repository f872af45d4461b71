"""Shuffled batches outside TensorFlow, from a warm page cache, and the time to read a column.

The readers run in the peers' environment ($PEERS_PYTHON), and in a namespace that has no network,
since litdata can ask for its newest version. Each is tried at all its settings, and then measured
at its best.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import loader_peers as peers
from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import (
    PeakMemory,
    among_peers,
    in_new_process,
    interleaved,
    private_megabytes,
    read_into_page_cache,
)
from benchmarks.report import against, missed_if, print_verdicts, ratio, spread, table
from materialize import build, load


class Reader(NamedTuple):
    start: Callable[..., Iterator[Any]]
    # The folder that it reads.
    files: str
    settings: list[dict[str, Any]]


class Workload(NamedTuple):
    images: peers.Images
    count: int
    # Against the fastest peer.
    target: float


WORKLOADS = {
    "224x224x3": Workload(peers.Images(workloads.LARGE), 3_200, 3),
    "32x32x3": Workload(peers.Images(workloads.SMALL), 64_000, 5),
    "JPEG": Workload(peers.Images(workloads.LARGE, are_jpeg=True), 3_200, 1.3),
}
WRITERS = {
    "arrays": peers.write_arrays,
    "records": peers.write_records,
    "litdata": peers.write_litdata,
    "mosaic": peers.write_mosaic,
    "tars": peers.write_tars,
    "ffcv": peers.write_ffcv,
}
LOADER, DATA_LOADER = "**`cache.loader`**", "**`DataLoader(cache)`**"
ONE_THREAD, SHARDED = "`cache.loader` on one thread", "`cache.loader` on eight shards"
GRAIN, FFCV = "Grain on ArrayRecord", "FFCV: unchecked, overwrites its batches"
MEMMAP = "Limit: unchecked memmap on one thread"
WORKERS, THREADS = [{"workers": 0}, {"workers": 2}], [{"threads": 1}, {"threads": 2}]
PEERS = {
    GRAIN: Reader(peers.array_record_in_grain, "records", [*WORKERS, {"workers": 0, "threads": 2}]),
    "litdata: unchecked, shuffled by chunks": Reader(peers.litdata_loader, "litdata", WORKERS),
    "Mosaic Streaming: unchecked": Reader(peers.mosaic_loader, "mosaic", WORKERS),
    "WebDataset: unchecked, shuffled in a buffer": Reader(peers.webdataset_loader, "tars", WORKERS),
    FFCV: Reader(peers.ffcv_loader, "ffcv", THREADS),
}
READERS = {
    LOADER: Reader(peers.our_loader, "cache", [{"threads": 2}]),
    ONE_THREAD: Reader(peers.our_loader, "cache", [{"threads": 1}]),
    SHARDED: Reader(functools.partial(peers.our_loader, name="shards"), "shards", [{"threads": 2}]),
    DATA_LOADER: Reader(peers.cache_in_data_loader, "cache", WORKERS),
    **PEERS,
    MEMMAP: Reader(peers.memmap, "arrays", [{}]),
}
REPEATS, SECONDS = 3, 0.5
MEMMAP_TARGET, THREADS_TARGET, GRAIN_TARGET = 0.75, 1.8, 2
# Even the smaller is more than a loader holds.
MEMORY_SAMPLES = (200_000, 2_000_000)
COLUMN_SAMPLES, COLUMN_TARGET_SECONDS = 1_000_000, 1

# By reader: its best setting, and its samples a second in each round.
Rates = dict[str, tuple[dict[str, Any], list[float]]]

_running: list[Iterator[Any]] = []


def write_all(folder: Path, workload: Workload) -> None:
    images, count = workload.images, workload.count
    source = workloads.photographs if images.are_jpeg else workloads.free
    options = {"args": (images.shape,), "progress": False, "version": "1"}
    samples = build(source, count, folder / "samples", **options)
    options["codecs"] = {0: f"jpeg:{peers.QUALITY}"} if images.are_jpeg else None
    build(source, count, folder / "cache", **options)
    size = sum(file.stat().st_size for file in (folder / "cache").glob("*.data-*"))
    build(source, count, folder / "shards", shard_size=math.ceil(size / 8), **options)
    images.note_in(folder)
    for name, write in WRITERS.items():
        (folder / name).mkdir()
        write(samples, images, folder / name)
    os.sync()


def _start(name: str, folder: Path, setting: dict[str, Any]) -> None:
    _running.append(READERS[name].start(folder, **setting))
    images, labels = next(_running[-1])
    expected = load(folder / "samples").gather(np.asarray(labels))[0]
    error = np.abs(np.asarray(images, int) - expected).mean()
    assert error <= (4 if peers.Images.of(folder).are_jpeg else 0), name


def _rate(setting: int) -> float:
    # Untimed: it empties what the workers have prepared since their last turn.
    _samples_a_second(_running[setting], SECONDS / 2)
    return _samples_a_second(_running[setting], SECONDS)


def _samples_a_second(batches: Iterator[Any], seconds: float) -> float:
    started, samples = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < seconds:
        samples += len(next(batches)[1])
    return samples / spent


def _stop() -> None:
    _running.clear()
    for worker in psutil.Process().children(recursive=True):
        worker.terminate()


def wait_for_idle_cores() -> None:
    """A reader goes on for a while after its turn, to fill its queues."""
    for _ in range(100):
        if psutil.cpu_percent(0.05) < 30:
            return


def measure(folder: Path, names: list[str]) -> Rates:
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(Contestant()) for name in names}
        starts = []
        for name, process in processes.items():
            stack.callback(process.submit, _stop)
            starts += [process.submit(_start, name, folder, one) for one in READERS[name].settings]
        for start in starts:
            start.result()

        def trial(name: str, setting: int) -> float:
            # A virtual machine may drop a file's pages while the others take their turns.
            read_into_page_cache(folder / READERS[name].files)
            wait_for_idle_cores()
            return processes[name].submit(_rate, setting).result()

        best = {
            name: max(range(len(READERS[name].settings)), key=functools.partial(trial, name))
            for name in names
        }
        trials = {name: functools.partial(trial, name, best[name]) for name in names}
        rates = interleaved(trials, REPEATS)
    return {name: (READERS[name].settings[best[name]], rates[name]) for name in names}


def readers_of(workload: Workload) -> list[str]:
    return [name for name in READERS if not (name == MEMMAP and workload.images.are_jpeg)]


def measure_all(scratch: Path) -> None:
    rates = {}
    for name, workload in WORKLOADS.items():
        write_all(scratch / name, workload)
        rates[name] = measure(scratch / name, readers_of(workload))
        shutil.rmtree(scratch / name)
    (scratch / "rates.json").write_text(json.dumps(rates))


def added_megabytes(path: str, in_pieces: bool) -> float:
    """The most private memory that a shuffled epoch adds to a new process."""
    before = private_megabytes(psutil.Process())
    with PeakMemory() as peak:
        cache = load(path, **{"local": f"{path}-kept", "local_limit": 0} if in_pieces else {})
        for _ in cache.loader(peers.BATCH, shuffle=True):
            pass
    return peak.megabytes - before


def memory_rows(scratch: Path) -> list[list[str]]:
    rows = [["Mapped"], ["Fetched in pieces, as from a bucket"]]
    for count in MEMORY_SAMPLES:
        path = scratch / f"memory-{count}"
        build(small_batches, count, path, batched=True, progress=False)
        for row, in_pieces in zip(rows, (False, True), strict=True):
            row.append(f"{in_new_process(added_megabytes, path, in_pieces):.0f}")
        shutil.rmtree(path)
    return rows


def small_batches() -> Iterator[tuple[Any, Any]]:
    return itertools.repeat((np.zeros((1000, *workloads.SMALL), np.uint8), np.arange(1000)))


def labelled_batches() -> Iterator[dict[str, Any]]:
    images, labels = np.zeros((1000, 8, 8, 3), np.uint8), np.arange(1000) % 10
    patients = np.array([b"patient-%04d" % i for i in range(1000)], object)
    while True:
        yield {"image": images, "label": labels, "patient": patients}


def column_seconds(folder: Path, n: int = COLUMN_SAMPLES) -> dict[str, list[float]]:
    cache = build(labelled_batches, n, folder, batched=True, progress=False)
    half = cache.select(np.random.default_rng(0).permutation(n)[: n // 2])
    calls = {
        '`column("label")`': lambda: cache.column("label"),
        "The same on a random half": lambda: half.column("label"),
        '`split([0.8, 0.2], by="patient")`': lambda: cache.split([0.8, 0.2], by="patient"),
    }
    read_into_page_cache(folder)
    return interleaved({n: functools.partial(_seconds, c) for n, c in calls.items()}, REPEATS)


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _verdicts(rates: Rates, workload: Workload) -> dict[str, str]:
    def versus(ours: str, others: list[str], target: float) -> str:
        ratios = [ratio(rates[ours][1], rates[other][1]) for other in others if other in rates]
        return against(min(ratios), target) if ratios else ""

    but_ffcv = [name for name in PEERS if name != FFCV]
    threads_target = THREADS_TARGET if workload.images.are_jpeg else 0
    return {
        "`cache.loader` against FFCV": versus(LOADER, [FFCV], workload.target),
        "`cache.loader` against the fastest other peer": versus(LOADER, but_ffcv, workload.target),
        "`cache.loader` against the memmap": versus(LOADER, [MEMMAP], MEMMAP_TARGET),
        "Two threads against one": versus(LOADER, [ONE_THREAD], threads_target),
        "`DataLoader(cache)` against Grain": versus(DATA_LOADER, [GRAIN], GRAIN_TARGET),
    }


def _cell(setting: dict[str, Any], rounds: list[float]) -> str:
    used = [f"{count} {what}" for what, count in setting.items() if count > 1]
    return ", ".join([spread(rounds), *used])


def tables(
    rates: dict[str, Rates], memory: list[list[str]], seconds: dict[str, list[float]]
) -> list[str]:
    verdicts = [_verdicts(of, WORKLOADS[name]) for name, of in rates.items()]
    rows = [[r, *(_cell(*of[r]) if r in of else "" for of in rates.values())] for r in READERS]
    timings = [[name, spread(rounds, 2)] for name, rounds in seconds.items()]
    column = statistics.median(next(iter(seconds.values())))
    timings[0][1] += missed_if(column >= COLUMN_TARGET_SECONDS)
    sizes = [f"{count:,} samples" for count in MEMORY_SAMPLES]
    print_verdicts(["Ratio", *rates], ([row, *(of[row] for of in verdicts)] for row in verdicts[0]))
    return [
        table(["Samples a second, each at its best setting", *rates], rows),
        table(["Memory that a loader adds at 32x32x3 (MB)", *sizes], memory),
        table([f"Of {COLUMN_SAMPLES:,} samples", "Seconds"], timings),
    ]


def run(scratch: Path) -> list[str]:
    among_peers("benchmarks.loaders", scratch)
    rates = json.loads((scratch / "rates.json").read_text())
    return tables(rates, memory_rows(scratch), column_seconds(scratch / "column"))


if __name__ == "__main__":
    measure_all(Path(sys.argv[1]))
