"""A shuffled first epoch from MinIO, four times as large as what may be kept on the disk.

The server shares the cores, so this shows what a sample costs them, and not what a network allows.
Each reader has a process of its own, and is measured at the best of a few settings.
"""

import contextlib
import datetime
import functools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import loader_peers as peers
from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.measure import among_peers, interleaved, read_into_page_cache
from benchmarks.report import against, missed_if, ratio, spread, table
from materialize import build, for_each, load
from materialize.maintenance.copy import copy
from tests.bucket import minio

IMAGES = peers.Images(workloads.LARGE)
INPUTS, EACH = 128, 50
COUNT = INPUTS * EACH
SIZE = COUNT * math.prod(IMAGES.shape)
LIMIT = SIZE // 4
CHUNK_BYTES = (8 << 20, 32 << 20)
REPEATS = 3
TARGET, FIRST_BATCH_TARGET, BYTES_TARGET, INPUTS_TARGET = 2, 1, 1.1, 0.8


def tiles(slide: int, rng: np.random.Generator) -> Iterator[tuple[Any, int]]:
    image = rng.integers(0, 256, IMAGES.shape, np.uint8)
    for number in range(slide * EACH, (slide + 1) * EACH):
        yield image, number


def ours(url: str, folder: Path) -> Iterable[Any]:
    cache = load(f"{url}/cache", local=folder, local_limit=LIMIT)
    return cache.loader(peers.BATCH, shuffle=True, to="torch")


def litdata(url: str, folder: Path, chunk: int, workers: int) -> Iterable[Any]:
    from litdata.streaming import downloader

    # Its fastest client has no public setting for a server without TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    options = {"cache_dir": str(folder), "max_cache_size": LIMIT, "max_pre_download": 4}
    return peers.litdata_epoch(f"{url}/litdata-{chunk}", IMAGES, workers, **options)


def mosaic(url: str, folder: Path, chunk: int, workers: int) -> Iterable[Any]:
    # Its default block would not fit in the limit, and it would fetch each shard many times.
    options = {"cache_limit": LIMIT, "shuffle_block_size": COUNT // 16, "num_canonical_nodes": 1}
    places = {"remote": f"{url}/mosaic-{chunk}", "local": str(folder)}
    return peers.mosaic_epoch(IMAGES, workers, **places, **options)


def webdataset(url: str, folder: Path, chunk: int, workers: int) -> Iterable[Any]:
    import obstore

    store = obstore.store.from_url(f"{url}/tars-{chunk}", client_options={"allow_http": True})
    names = [entry["path"] for entry in store.list().collect()]
    urls = obstore.sign(store, "GET", names, datetime.timedelta(hours=1))
    return peers.webdataset_epoch([f"pipe:curl -sf '{one}'" for one in urls], IMAGES, workers)


OURS = "**`cache.loader`**"
SETTINGS = [{"chunk": chunk, "workers": workers} for chunk in CHUNK_BYTES for workers in (0, 2)]
READERS: dict[str, Callable[..., Iterable[Any]]] = {
    OURS: ours,
    "litdata": litdata,
    "Mosaic Streaming": mosaic,
    "WebDataset": webdataset,
}


class Epoch(NamedTuple):
    rate: float
    first_batch: float
    fetched: float
    # The most that the folder held, as a share of the limit.
    kept: float
    inputs_in_a_batch: float


def _received() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_recv)


def _disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(f"{parent}/{name}").st_blocks * 512
            except FileNotFoundError:
                continue
    return total


def _labels_of_an_epoch(name: str, *args: Any, **setting: Any) -> tuple[float, float, list[Any]]:
    module = {litdata: "litdata", mosaic: "streaming", webdataset: "webdataset"}.get(READERS[name])
    __import__(module or "torch")
    started, labels = time.perf_counter(), []
    for _, own in READERS[name](*args, **setting):
        labels.append(np.asarray(own).tolist())
        if len(labels) == 1:
            first_batch = time.perf_counter() - started
    return time.perf_counter() - started, first_batch, labels


def first_epoch(process: Contestant, name: str, url: str, folder: Path, setting: Any) -> Epoch:
    received, largest, done = _received(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            largest.append(_disk_bytes(folder))

    threading.Thread(target=watch, daemon=True).start()
    seconds, first, labels = process.submit(
        _labels_of_an_epoch, name, url, folder, **setting
    ).result()
    done.set()
    assert sorted(label for batch in labels for label in batch) == list(range(COUNT)), name
    fetched = (_received() - received) / SIZE
    shutil.rmtree(folder, ignore_errors=True)
    return Epoch(COUNT / seconds, first, fetched, max(largest) / LIMIT, _inputs(labels))


def _inputs(batches: Iterable[Any]) -> float:
    return float(np.mean([len(set(np.asarray(labels) // EACH)) for labels in batches]))


def later_epochs(url: str, scratch: Path) -> dict[str, Any]:
    """When all of it fits, beside the same cache in a folder."""
    options = {"batch_size": peers.BATCH, "shuffle": True, "to": "torch", "epochs": 4}
    kept = load(f"{url}/cache", local=scratch / "whole", local_limit=2 * SIZE).loader(**options)
    local = load(scratch / "cache").loader(**options)

    def rate(loader: Iterable[Any], folder: Path) -> float:
        read_into_page_cache(folder)
        started = time.perf_counter()
        return sum(len(labels) for _, labels in loader) / (time.perf_counter() - started)

    (pieces,) = (scratch / "whole").iterdir()
    trials = {
        "kept": functools.partial(rate, kept, pieces),
        "local": functools.partial(rate, local, scratch / "cache"),
    }
    interleaved(trials, 1)
    os.sync()
    received = _received()
    return {**interleaved(trials, REPEATS), "received": _received() - received}


def upload(url: str, scratch: Path) -> None:
    cache = build(for_each(range(INPUTS), tiles), None, scratch / "cache", progress=False)
    copy(cache.path, f"{url}/cache")
    writers = {
        "litdata": peers.write_litdata,
        "mosaic": peers.write_mosaic,
        "tars": peers.write_tars,
    }
    for chunk in CHUNK_BYTES:
        for name, write in writers.items():
            (folder := scratch / f"{name}-{chunk}").mkdir()
            write(cache, IMAGES, folder, chunk)
            target = f"{url}/{folder.name}".replace("s3://", "minio:")
            subprocess.run([minio.program("rclone"), "copy", folder, target], check=True)
            shutil.rmtree(folder)
    os.sync()


def measure(url: str, scratch: Path) -> dict[str, Any]:
    os.environ["S3_ENDPOINT_URL"] = minio.ENDPOINT
    folders = (scratch / f"kept-{number}" for number in range(1000))
    processes = {name: Contestant() for name in READERS}

    def trial(name: str, setting: dict[str, Any]) -> Epoch:
        # Now and then, a worker of Mosaic's reads a shard that another is still writing.
        for _ in range(5 * (READERS[name] is mosaic)):
            with contextlib.suppress(IndexError, ValueError):
                return first_epoch(processes[name], name, url, next(folders), setting)
        return first_epoch(processes[name], name, url, next(folders), setting)

    best = {
        name: {} if name == OURS else max(SETTINGS, key=lambda one: trial(name, one).rate)
        for name in READERS
    }
    epochs = interleaved({n: functools.partial(trial, n, best[n]) for n in READERS}, REPEATS)
    for process in processes.values():
        process.shutdown()
    return {"settings": best, "epochs": epochs, "later": later_epochs(url, scratch)}


def tables(results: dict[str, Any]) -> list[str]:
    exact = _inputs(np.random.default_rng(0).permutation(COUNT).reshape(-1, peers.BATCH))
    rates = {name: [Epoch(*one).rate for one in of] for name, of in results["epochs"].items()}
    rows = []
    for name, epochs in results["epochs"].items():
        usual = Epoch(*map(statistics.median, zip(*epochs, strict=True)))
        kept, inputs = max(Epoch(*one).kept for one in epochs), usual.inputs_in_a_batch / exact
        setting, is_ours = results["settings"][name], name == OURS
        used = (
            f", {setting['chunk'] >> 20} MiB files, {setting['workers']} workers" if setting else ""
        )
        rows.append(
            [
                name + used,
                spread(rates[name]),
                "" if is_ours else against(ratio(rates[OURS], rates[name]), TARGET),
                f"{usual.first_batch:.2f}"
                + missed_if(is_ours and usual.first_batch > FIRST_BATCH_TARGET),
                f"{usual.fetched:.2f}x" + missed_if(is_ours and usual.fetched > BYTES_TARGET),
                f"{kept:.0%}" + missed_if(is_ours and kept > 1),
                f"{inputs:.0%}" + missed_if(is_ours and inputs < INPUTS_TARGET),
            ]
        )
    later = results["later"]
    header = ["Reader", "Samples a second", "Ours against it", "First batch (s)", "Fetched"]
    header += ["Most of the limit used", "Inputs in a batch, against an exact shuffle"]
    return [
        table(header, rows),
        table(
            ["A later epoch, when all of it fits", "Samples a second", "Bytes fetched"],
            [
                ["With `local_limit`", spread(later["kept"]), f"{later['received']:,}"],
                ["The cache in a folder", spread(later["local"]), ""],
            ],
        ),
    ]


def run(scratch: Path) -> list[str]:
    among_peers("benchmarks.streamed", scratch)
    return tables(json.loads((scratch / "results.json").read_text()))


if __name__ == "__main__":
    with minio.serving() as bucket:
        upload(bucket, Path(sys.argv[1]))
        results = measure(bucket, Path(sys.argv[1]))
    (Path(sys.argv[1]) / "results.json").write_text(json.dumps(results))
