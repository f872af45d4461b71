"""Start-up time, private memory and speed as a cache grows. Each figure is from a new process."""

import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import workloads
from benchmarks.measure import (
    PeakMemory,
    drop_from_page_cache,
    epochs_rate,
    in_new_process,
    interleaved,
    read_into_page_cache,
)
from benchmarks.report import spread, table
from materialize import build, indexed, load

TINY = 10_500_000


def first_epoch(path: str, batch_size: int) -> tuple[float, float, float]:
    import tensorflow as tf

    # TensorFlow starts its runtime at the first op, whatever that is.
    tf.constant(0)
    with PeakMemory() as memory:
        before, started = memory.megabytes, time.perf_counter()
        cache = load(path)
        batches = iter(cache.dataset(batch_size=batch_size, shuffle=True))
        next(batches)
        first = time.perf_counter() - started
        rate = epochs_rate(batches, len(cache) - batch_size, 0)
    return first, memory.megabytes - before, rate


def stock_epoch(prefix: str, n: int) -> tuple[float, float, float]:
    import tensorflow as tf

    specs = tf.TensorSpec(workloads.LARGE, tf.uint8), tf.TensorSpec((), tf.int64)
    tf.constant(0)
    with PeakMemory() as memory:
        before, started = memory.megabytes, time.perf_counter()
        empty = tf.data.Dataset.from_generator(lambda: iter(()), output_signature=specs)
        batches = iter(empty.cache(prefix).shuffle(1024).batch(64).prefetch(tf.data.AUTOTUNE))
        next(batches)
        first = time.perf_counter() - started
        rate = epochs_rate(batches, n - 64, 0)
    return first, memory.megabytes - before, rate


def row(label: str, results: list[tuple[float, float, float]]) -> list[str]:
    first, memory, rate = zip(*results, strict=True)
    return [label, spread(first, 2), spread(memory), spread(rate)]


def run(scratch: Path) -> list[str]:
    def large(name: str, n: int, **options: object) -> Path:
        build(workloads.free, n, scratch / name, args=(workloads.LARGE,), progress=False, **options)
        return scratch / name

    def ours(
        path: Path, batch_size: int = 64, prepare: Callable[[Path], None] = read_into_page_cache
    ) -> tuple[float, float, float]:
        prepare(path)
        return in_new_process(first_epoch, path, batch_size)

    def stock(prepare: Callable[[Path], None] = read_into_page_cache) -> tuple[float, float, float]:
        prepare(one)
        # A tf shard is a stock cache.
        return in_new_process(stock_epoch, next(one.glob("*.index")).with_suffix(""), 10_000)

    one, many = large("one", 10_000), large("many", 10_000, shard_size="48MB")
    trials = {
        "10,000 x 224x224x3, 1 shard": functools.partial(ours, one),
        "The same, stock cache with `shuffle(1024)`": stock,
        f"The same, {len([*many.glob('*.rows')])} shards": functools.partial(ours, many),
        "1 shard, cold page cache": functools.partial(ours, one, 64, drop_from_page_cache),
        "Stock cache, cold page cache": functools.partial(stock, drop_from_page_cache),
    }
    rows = [row(label, results) for label, results in interleaved(trials, 3).items()]
    shutil.rmtree(one), shutil.rmtree(many)

    tenfold = large("tenfold", 100_000)
    label = f"100,000 x 224x224x3 (15 GB), {len([*tenfold.glob('*.rows')])} shards"
    rows.append(row(label, [ours(tenfold) for _ in range(3)]))
    shutil.rmtree(tenfold)

    source = indexed(workloads.tiny_batch)
    tiny = build(source, TINY, scratch / "tiny", batched=True, progress=False)
    seen = tiny.dataset(batch_size=4096, shuffle=True)
    assert sum(int(batch.sum()) for batch in seen.as_numpy_iterator()) == TINY * (TINY - 1) // 2
    rows.append(row(f"{TINY:,} x int64, at batch 4,096", [ours(tiny.path, 4096) for _ in range(2)]))
    header = ["Cache, shuffled", "First batch (s)", "Private memory added (MB)", "Samples a second"]
    return [table(header, rows)]
