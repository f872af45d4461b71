"""Validation loss against wall time on the demo's crops: live, frozen and refreshed."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import in_new_process
from benchmarks.report import DOCS, new_figure, table
from materialize import build, load, materialize, stream
from materialize.demo.crops import random_crops

SECONDS, N, BATCH, SEEDS = 20, 512, 32, 3
FEEDS = ("live generator", "frozen cache", "refreshed window")


@contextlib.contextmanager
def feed(name: str, path: str, seed: int) -> Iterator[Any]:
    import tensorflow as tf

    options = {"kwargs": {"part": "left"}, "independent": True, "seed": seed}
    if name == "live generator":
        specs = tf.TensorSpec((64, 64, 3), tf.uint8), tf.TensorSpec((), tf.int64)
        crops = random_crops(np.random.default_rng(seed), part="left")
        samples = tf.data.Dataset.from_generator(lambda: crops, output_signature=specs)
        yield samples.batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    elif name == "frozen cache":
        reading = {"batch_size": BATCH, "drop_remainder": True, "shuffle": True, "epochs": None}
        yield materialize(random_crops, N, path, progress=False, **options, **reading)
    else:
        with stream(random_crops, N, path, refresh=True, workers=1, **options) as live:
            yield live.dataset(batch_size=BATCH)


def curve(name: str, path: str, validation: str, seed: int) -> list[tuple[float, float, int]]:
    """(seconds, validation loss, steps). The clock runs from before the first crop is made."""
    import keras

    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((64, 64, 3)),
            layers.Rescaling(1 / 127.5, -1),
            *(layers.Conv2D(width, 3, 2, activation="relu") for width in (8, 16, 32)),
            layers.Flatten(),
            layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile("adam", "binary_crossentropy")
    held_out = next(iter(load(validation).dataset(batch_size=1000)))
    points, steps, started, validating = [], 0, time.perf_counter(), 0.0
    with feed(name, path, seed) as batches:
        for images, labels in batches:
            model.train_on_batch(images, labels)
            steps, now = steps + 1, time.perf_counter()
            elapsed = now - started - validating
            if not points or elapsed - points[-1][0] > 1:
                model.reset_metrics()
                points.append((elapsed, float(model.test_on_batch(*held_out)), steps))
                validating += time.perf_counter() - now
                if elapsed > SECONDS:
                    break
    return points


def run(scratch: Path) -> list[str]:
    held_out = scratch / "validation"
    build(random_crops, 1000, held_out, kwargs={"part": "right"}, independent=True, progress=False)
    curves: dict[str, list[Any]] = {name: [] for name in FEEDS}
    for seed in range(SEEDS):
        for name in FEEDS:
            curves[name].append(
                in_new_process(curve, name, scratch / f"{name}{seed}", held_out, seed)
            )
    figure, axis = new_figure(1, 3.8)
    rows = []
    for number, (name, runs) in enumerate(curves.items()):
        for seed, points in enumerate(runs):
            seconds, losses, _ = zip(*points, strict=True)
            axis.plot(seconds, losses, f"C{number}", alpha=0.7, label=None if seed else name)
        steps = statistics.median(points[-1][2] for points in runs)
        best = statistics.median(min(loss for _, loss, _ in points) for points in runs)
        last = statistics.median(loss for points in runs for _, loss, _ in points[-5:])
        rows.append([name.capitalize(), f"{steps:,.0f}", f"{best:.3f}", f"{last:.3f}"])
    axis.set(xlabel="wall time (s)", ylabel="validation loss", yscale="log")
    axis.legend()
    figure.savefig(DOCS / "images" / "training.png", dpi=90)
    return [
        table(
            [
                f"Median of {SEEDS} seeds",
                f"Steps in {SECONDS} s",
                "Best loss",
                "Loss in the last 5 s",
            ],
            rows,
        )
    ]
