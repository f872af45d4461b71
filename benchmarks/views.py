"""Samples a second from views and from weighted draws, each beside a cache that needs none."""

import functools
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import interleaved
from benchmarks.report import against, print_verdicts, ratio, spread, table
from materialize import build, for_each, load

WORKLOADS = {
    "224x224x3 uint8": (workloads.LARGE, 10_000),
    "32x32x3 uint8": (workloads.SMALL, 100_000),
}
PLAIN, HALF, BALANCED = "Exact shuffle", "A random half, shuffled", "`balance`"
# Each new iterator maps the whole cache again, which weighs twice as much on an epoch half as long.
HALF_TWICE = "A random half, `epochs=2`"
VIEWS = HALF, HALF_TWICE, BALANCED
STORED, ADDED = "A cache that stores a label and a score", "`join` and `with_fields`"
SLIDES = 100
TARGET = 0.85
REPEATS = 7


def one_in_ten_rare(shape: Any) -> Iterator[tuple[Any, int]]:
    rare = itertools.cycle([1] + [0] * 9)
    for (image, _), label in zip(workloads.free(shape), rare, strict=True):
        yield image, label


def datasets(path: Path) -> dict[str, Any]:
    cache, options = load(path), {"batch_size": 64, "shuffle": True}
    half = cache.select(np.random.default_rng(0).permutation(len(cache)) < len(cache) // 2)
    return {
        PLAIN: cache.dataset(**options),
        HALF: half.dataset(**options),
        HALF_TWICE: half.dataset(epochs=2, **options),
        BALANCED: cache.dataset(balance=1, **options),
    }


def measure(path: Path, shape: Any, n: int) -> dict[str, list[float]]:
    build(one_in_ten_rare, n, path, args=(shape,), progress=False)
    os.sync()
    samples = {PLAIN: n, HALF: n // 2, HALF_TWICE: n, BALANCED: n}
    with Contestant() as process:
        names = process.enter(datasets, path)
        trials = {name: functools.partial(process.rate, name, samples[name]) for name in names}
        return interleaved(trials, REPEATS)


def tiles_of(slide: int, shape: Any, count: int, stores_all: bool) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(slide)
    for score in scores_of(slide, count):
        tile = {"image": rng.integers(0, 256, shape, np.uint8)}
        yield {**tile, "label": slide % 2, "score": score} if stores_all else tile


def scores_of(slide: int, count: int) -> Iterator[np.float32]:
    yield from np.random.default_rng(slide).random(count, np.float32)


def stage_datasets(path: Path) -> dict[str, Any]:
    labels = {"slide": range(SLIDES), "label": np.arange(SLIDES) % 2}
    wide = load(path / "tiles").join(labels, on="slide").with_fields(score=load(path / "scores"))
    options: dict[str, Any] = {"batch_size": 64, "shuffle": True}
    return {STORED: load(path / "stored").dataset(**options), ADDED: wide.dataset(**options)}


def measure_added_fields(path: Path, shape: Any, n: int) -> dict[str, list[float]]:
    count = n // SLIDES
    for name, function, args in (
        ("stored", tiles_of, (shape, count, True)),
        ("tiles", tiles_of, (shape, count, False)),
        ("scores", scores_of, (count,)),
    ):
        build(for_each(range(SLIDES), function), None, path / name, args=args, progress=False)
    os.sync()
    with Contestant() as process:
        names = process.enter(stage_datasets, path)
        trials = {name: functools.partial(process.rate, name, n) for name in names}
        return interleaved(trials, REPEATS)


def run(scratch: Path) -> list[str]:
    rates = {}
    for name, (shape, n) in WORKLOADS.items():
        rates[name] = measure(scratch / "data", shape, n)
        shutil.rmtree(scratch / "data")
        rates[name] |= measure_added_fields(scratch / "data", shape, n)
        shutil.rmtree(scratch / "data")
    ratios = [
        [name, *(against(ratio(of[name], of[PLAIN]), TARGET) for of in rates.values())]
        for name in VIEWS
    ]
    added = (against(ratio(of[ADDED], of[STORED]), TARGET) for of in rates.values())
    ratios.append([f"{ADDED}, against storing the fields", *added])
    names = PLAIN, *VIEWS, STORED, ADDED
    speeds = [[name, *(spread(of[name]) for of in rates.values())] for name in names]
    print_verdicts(["Against the exact shuffle", *rates], ratios)
    return [table(["Samples a second", *rates], speeds)]
