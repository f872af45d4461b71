"""Freezes tissue crops, times the generator and the cache, and trains a model from the cache."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from materialize.api import build
from materialize.building.builder import plan_for
from materialize.building.planning.plan import Hit
from materialize.building.request import make_request
from materialize.cache import Cache
from materialize.demo.crops import random_crops
from materialize.storage.places import open_store

_BATCH = 64
_TIMED_DRAWS = 200
_TIMED_EPOCHS = 5


def run_demo(
    path: str | None, n: int, epochs: int, workers: int | None, say: Callable[[str], None]
) -> None:
    request = make_request(random_crops, n, path, independent=True)
    generator_rate = None
    if isinstance(plan_for(request, open_store(request.url)), Hit):
        say("The crops are on disk already, so nothing is generated.")
    else:
        say(f"Freezing {n:,} random crops of a histology slide.")
        generator_rate = _generator_rate(min(n, _TIMED_DRAWS))
    cache = build(random_crops, n, path, independent=True, workers=workers)
    say(str(cache))

    cache_rate = _cache_rate(cache)
    if generator_rate:
        say(f"Generator: {generator_rate:9,.0f} samples/s, in a plain loop")
    gain = f" ({cache_rate / generator_rate:,.0f} times as fast)" if generator_rate else ""
    say(f"Cache:     {cache_rate:9,.0f} samples/s, shuffled and checked{gain}")

    positive = np.mean([label for _, label in cache])
    say(
        "Training a small network to tell strongly stained crops from the rest. "
        f"Guessing scores {max(positive, 1 - positive):.0%}."
    )
    _train(cache.dataset(batch_size=_BATCH, shuffle=True), epochs, say)


def _generator_rate(draws: int) -> float:
    crops = random_crops(np.random.default_rng(0))
    next(crops)  # Leaves out loading the slide.
    started = time.perf_counter()
    return sum(1 for _ in itertools.islice(crops, draws)) / (time.perf_counter() - started)


def _cache_rate(cache: Cache) -> float:
    batches = cache.dataset(batch_size=_BATCH, shuffle=True, epochs=_TIMED_EPOCHS)
    next(iter(batches))  # Leaves out TensorFlow's start-up.
    started = time.perf_counter()
    return sum(len(labels) for _, labels in batches) / (time.perf_counter() - started)


def small_network() -> Any:
    """A compiled Keras model that classifies 64x64 crops."""
    import keras

    model = keras.Sequential(
        [
            keras.Input((64, 64, 3)),
            keras.layers.Rescaling(1 / 64, offset=-2.5),
            keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(2),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    return model


def _train(batches: Any, epochs: int, say: Callable[[str], None]) -> None:
    import keras

    def report(epoch: int, logs: dict[str, float]) -> None:
        say(f"Epoch {epoch + 1}: loss {logs['loss']:.3f}, training accuracy {logs['accuracy']:.0%}")

    reporter = keras.callbacks.LambdaCallback(on_epoch_end=report)
    small_network().fit(batches, epochs=epochs, shuffle=False, verbose=0, callbacks=[reporter])
