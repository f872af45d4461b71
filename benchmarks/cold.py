"""A `for_each` cache larger than this machine's memory, read from a cold disk at batch 64."""

import math
import os
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measure import PeakMemory, drop_from_page_cache, in_new_process
from benchmarks.report import against, missed_if, print_verdicts, table
from materialize import build, concat, for_each, load

SHAPES = workloads.LARGE, (64, 64, 3)
CROPS = 200
# One cache of this size is built, and copied until the copies together outgrow the memory.
PART_BYTES, TIMES_THE_MEMORY = 2e9, 1.1
# An exact shuffle's epoch could take hours.
EXACT_SECONDS = 10
BYTES_TARGET, SPEED_TARGET, INPUTS_TARGET = 1.2, 0.8, 0.8


def crops(slide: tuple[int, tuple[int, ...]]) -> Iterator[tuple[Any, int]]:
    number, shape = slide
    image = np.random.default_rng(number).integers(0, 256, shape, np.uint8)
    for _ in range(CROPS):
        yield image, number


def epoch(paths: list[str], shuffle: Any, seconds: float) -> dict[str, float]:
    warnings.filterwarnings("ignore", "The samples served from")
    cache = concat(map(load, paths))
    dataset, sample_bytes = cache.dataset(batch_size=64, shuffle=shuffle), cache[0][0].nbytes
    for path in paths:
        drop_from_page_cache(Path(path))
    process, slides = psutil.Process(), []
    with PeakMemory() as memory:
        before, read_before = memory.megabytes, process.io_counters().read_bytes
        started = time.perf_counter()
        for _, labels in dataset:
            slides.append(labels.numpy())
            if time.perf_counter() - started > seconds:
                break
        spent, read = time.perf_counter() - started, process.io_counters().read_bytes - read_before
    samples = sum(map(len, slides))
    return {
        "rate": samples / spent,
        "bytes": read / (samples * sample_bytes),
        "inputs": float(np.mean([len(np.unique(batch)) for batch in slides])),
        "memory": memory.megabytes - before,
    }


def measure(scratch: Path, shape: tuple[int, ...], total_bytes: float) -> str:
    slide_bytes = CROPS * math.prod(shape)
    slides = [(number, shape) for number in range(int(PART_BYTES // slide_bytes))]
    part_bytes = len(slides) * slide_bytes
    paths = [scratch / str(copy) for copy in range(math.ceil(total_bytes / part_bytes))]
    build(for_each(slides, crops), None, paths[0], progress=False)
    for path in paths[1:]:
        shutil.copytree(paths[0], path)
    os.sync()
    in_order = in_new_process(epoch, paths, False, math.inf)
    blocks = in_new_process(epoch, paths, "blocks", math.inf)
    exact = in_new_process(epoch, paths, True, EXACT_SECONDS)
    results = {"In order": in_order, '`"blocks"`': blocks, f"Exact, for {EXACT_SECONDS} s": exact}
    rows = [
        [name, f"{r['rate']:,.0f}", f"{r['bytes']:.2f}x", f"{r['inputs']:.1f}", round(r["memory"])]
        for name, r in results.items()
    ]
    verdicts = [
        '`"blocks"`, as a ratio',
        against(blocks["rate"] / in_order["rate"], SPEED_TARGET) + " of in order",
        f"{blocks['bytes']:.2f}x" + missed_if(blocks["bytes"] > BYTES_TARGET),
        against(blocks["inputs"] / exact["inputs"], INPUTS_TARGET) + " of exact",
    ]
    title = f"{len(paths) * part_bytes / 1e9:.0f} GB of {'x'.join(map(str, shape))}"
    header = [title, "Samples a second", "Bytes read", "Inputs in a batch", "Private MB added"]
    print_verdicts(header[:-1], [verdicts])
    return table(header, rows)


def run(scratch: Path) -> list[str]:
    total_bytes, tables = TIMES_THE_MEMORY * psutil.virtual_memory().total, []
    for shape in SHAPES:
        tables.append(measure(scratch / "data", shape, total_bytes))
        shutil.rmtree(scratch / "data")
    return tables
