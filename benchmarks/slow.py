"""A live reader's cost and the builder's writes as slow samples pile up, and a window in motion."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import workloads
from benchmarks.live import endless_rate
from benchmarks.measure import in_new_process, read_into_page_cache
from benchmarks.report import spread, table
from materialize import build, follow, stream
from materialize.building import drawing
from materialize.building.assembly import merger
from materialize.storage.folder import STATUS, Folder
from materialize.storage.status import read_status

SHAPE, SAMPLE_BYTES = (64, 64, 3), 12_288
STOPS = 1_000, 10_000, 100_000
# A slow source never runs ahead of the builder, so this one waits for it so often.
MOST_AHEAD = 250
# The builder deletes merged files just after it lists the new one.
DELETING_SECONDS = 1


def reader_cost(path: str) -> tuple[float, float]:
    import tensorflow as tf

    tf.constant(0)
    read_into_page_cache(Folder(Path(path)).journal.path)
    started = time.perf_counter()
    batches = iter(follow(path, batch_size=64))
    next(batches)
    return time.perf_counter() - started, endless_rate(batches)


def _written() -> int:
    """By this process, which is the worker too."""
    return psutil.Process().io_counters().write_chars


def pausing(folder: Folder, stops: list[int], rows: list[list[str]]) -> Iterator[Any]:
    """At each stop, waits while a follower is measured."""
    last_stop, written = 0, _written()
    for number, sample in enumerate(workloads.free(SHAPE)):
        if number in stops or (number and number % MOST_AHEAD == 0):
            while read_status(folder).available < number:
                time.sleep(0.05)
        if number in stops:
            time.sleep(DELETING_SECONDS)
            writes = (_written() - written) / ((number - last_stop) * SAMPLE_BYTES)
            files = len([*folder.journal.path.glob("*.chunk")])
            status_bytes = (folder.journal.path / STATUS).stat().st_size
            first, rate = in_new_process(reader_cost, folder.path)
            builder = [str(files), f"{status_bytes / 1000:.0f}", f"{writes:.1f}x"]
            rows.append([f"{number:,}", f"{first:.2f}", f"{rate:,.0f}", *builder])
            last_stop, written = number, _written()
        yield sample


def piling_up(path: str, stops: list[int]) -> list[list[str]]:
    """A day of slow samples in minutes: each is a file, and merges come as much sooner."""
    drawing._CHUNK_ROWS, merger.MERGE_SECONDS = 1, 0
    rows: list[list[str]] = []
    source = pausing(Folder(Path(path)), stops, rows)
    build(source, stops[-1] + 1, path, version="1", progress=False)
    return rows


def turning_window(path: str, n: int, seconds: float) -> list[str]:
    options = {"args": (0.005,), "independent": True, "refresh": True, "min_samples": n}
    with stream(workloads.sleeping, n, path, workers=1, **options) as live:
        batches = iter(live.dataset(batch_size=64))
        next(batches)
        made, started = live.stats().made, time.perf_counter()
        rates = [*map(endless_rate, itertools.repeat(batches, 5), itertools.repeat(seconds / 5))]
        made, spent = live.stats().made - made, time.perf_counter() - started
    reuse = sum(rates) / len(rates) * spent / made
    return [f"{n:,} x 224x224x3", spread(rates), f"{made / n:.1f}", f"{reuse:.0f}"]


def run(scratch: Path, stops: tuple[int, ...] = STOPS, seconds: float = 30) -> list[str]:
    reader = ["First batch (s)", "Samples a second"]
    builder = ["Files", "Status file (KB)", "Bytes written"]
    rows = in_new_process(piling_up, scratch / "slow", stops)
    window = in_new_process(turning_window, scratch / "window", 1000, seconds)
    return [
        table(["Slow samples of 12 KB", *reader, *builder], rows),
        table(["A window that turns over", "Samples a second", "Turnovers", "Reuse"], [window]),
    ]
