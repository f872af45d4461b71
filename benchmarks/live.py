"""Streaming: time to the first batch, speed over a refreshing window, disk and memory."""

import collections
import contextlib
import functools
import itertools
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import in_new_process, interleaved, private_megabytes
from benchmarks.report import against, ratio, spread, table
from materialize import build, load, stream


def paced(shape: Any, quick: int) -> Any:
    """Fills the window at once, and then takes a second a sample."""
    for i, sample in enumerate(workloads.free(shape)):
        time.sleep(i >= quick)
        yield sample


def first_batch(path: str) -> float:
    """Seconds from `min_samples` being committed, with TensorFlow not yet imported at the start."""
    options = {"args": (1,), "independent": True, "min_samples": 8}
    with stream(workloads.sleeping, 1000, path, **options) as live:
        reached = []

        def watch() -> None:
            while live.stats().available < 8:
                time.sleep(0.01)
            reached.append(time.perf_counter())

        watcher = threading.Thread(target=watch)
        watcher.start()
        next(iter(live.dataset(batch_size=8)))
        arrived = time.perf_counter()
        watcher.join()
    return arrived - reached[0]


def endless_rate(batches: Any, seconds: float = 2) -> float:
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        collections.deque(itertools.islice(batches, 20), 0)
        count += 20 * 64
    return count / (time.perf_counter() - started)


def stock_readers(folder: Path) -> dict[str, Any]:
    # Imported here, so that `first_batch` starts without TensorFlow.
    from benchmarks import peers

    return {"shuffled": peers.stock_cache(load(folder / "frozen").dataset(), folder)(True)}


def window_speed(path: str, shape: Any, n: int) -> list[str]:
    folder = Path(path)
    build(workloads.free, n, folder / "frozen", args=(shape,), progress=False)
    options = {"args": (shape, n), "refresh": True, "min_samples": n}
    with Contestant() as stock, stream(paced, n, folder / "window", **options) as live:
        stock.enter(stock_readers, folder)
        batches = iter(live.dataset(batch_size=64))
        trials = {
            "warm-up": functools.partial(endless_rate, batches),
            "ours": functools.partial(endless_rate, batches),
            "stock": functools.partial(stock.rate, "shuffled", n),
        }
        of = interleaved(trials, 5)
    label = f"{n:,} x {'x'.join(map(str, shape))}"
    return [
        label,
        spread(of["ours"]),
        spread(of["stock"]),
        against(ratio(of["ours"], of["stock"]), 1),
    ]


def disk_megabytes(folder: Path) -> float:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 1e6


def turnovers(path: str, n: int) -> list[list[float]]:
    """The peaks of disk and memory in each turnover, while a reader keeps reading."""
    peaks: dict[int, list[float]] = collections.defaultdict(lambda: [0, 0])
    options = {"args": (0.001,), "independent": True, "refresh": True, "min_samples": n}
    with stream(workloads.sleeping, n, path, **options) as live:
        batches = iter(live.dataset(batch_size=64))
        first = live.stats().made
        while (turn := (live.stats().made - first) // n) < 20:
            next(batches)
            now = disk_megabytes(Path(path)), private_megabytes(psutil.Process())
            peaks[turn] = [*map(max, peaks[turn], now)]
    assert len(load(path)) == n
    return list(peaks.values())


def run(scratch: Path) -> list[str]:
    waits = [in_new_process(first_batch, scratch / f"first{i}") for i in range(3)]
    sections = [
        table(
            ["A source of 1 s a sample", "Seconds"],
            [["From `min_samples` to the first batch", spread(waits, 1)]],
        )
    ]
    sizes = {"large": (workloads.LARGE, 10_000), "small": (workloads.SMALL, 100_000)}
    rows = [in_new_process(window_speed, scratch / name, *size) for name, size in sizes.items()]
    header = [
        "Samples a second",
        "Full, refreshing window",
        "Stock cache, `shuffle(1024)`",
        "Ratio",
    ]
    sections.append(table(header, rows))
    peaks = in_new_process(turnovers, scratch / "turnovers", 640)
    rows = [
        [
            f"Turnovers {at + 1} to {at + 5}",
            *(f"{max(column):,.0f}" for column in zip(*peaks[at : at + 5], strict=True)),
        ]
        for at in range(0, 20, 5)
    ]
    header = [
        "A window of 640 x 224x224x3 (96 MB)",
        "Peak disk (MB)",
        "Peak private MB, all processes",
    ]
    return [*sections, table(header, rows)]
