"""A shuffled epoch through TensorFlow's real gs:// client, from a server on loopback.

It runs in a network namespace that has nothing else (see tests/bucket). Each reader has a process
of its own, and shares the machine's cores with the server.
"""

import itertools
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import workloads
from benchmarks.measure import PeakMemory, in_new_process
from benchmarks.report import against, missed_if, ratio, spread, table
from materialize import build, for_each, load
from materialize.maintenance.copy import copy
from materialize.schema.samples import encode
from tests.bucket.namespace import ROOT, isolated, require_isolation
from tests.bucket.server import serving

SLIDES, CROPS, BATCH, HOSTS = 200, 30, 64, 4
LATENCY, REPEATS = 0.03, 3
RECORD_FILES = 8
FETCHED_TARGET, MIXING_TARGET = 1.1, 0.8
JPEG = "jpeg:90"
TPU = {"GCS_READ_CACHE_BLOCK_SIZE_MB": "512", "GCS_READ_CACHE_MAX_SIZE_MB": "163840"}
READERS = {"records": "Eight TFRecord files", "plain": "Ours", "cohort": "Ours, `for_each`"}
QUIET = {"workers": 1, "progress": False}


class Case(NamedTuple):
    name: str
    client: dict[str, str]
    stored: str = "raw"
    # Bytes a second, for each connection.
    bandwidth: float | None = None
    target: float = 1


CASES = [
    Case("Default", {}),
    Case("A TPU's", TPU),
    Case("JPEG", {}, stored="jpeg"),
    Case("25 MB/s a connection", {}, bandwidth=25e6, target=2),
]


class Epoch(NamedTuple):
    rate: float
    megabytes: float
    inputs_in_a_batch: float
    fetched: int = 0


def crops(slide: int, stored: str) -> Iterator[dict[str, Any]]:
    if stored == "raw":
        image = np.random.default_rng(slide).integers(0, 255, workloads.LARGE, np.uint8)
        return ({"image": image, "slide": slide} for _ in range(CROPS))
    photographs = itertools.islice(workloads.photographs(workloads.LARGE, slide), 2 * CROPS)
    return ({"image": image, "slide": slide} for image, _ in photographs)


def slide_by_slide(stored: str) -> Iterator[dict[str, Any]]:
    """The worst order for mixing, and nothing records which samples share a slide."""
    for slide in range(SLIDES):
        yield from crops(slide, stored)


def write_records(cache: Any, folder: Path, stored: str) -> None:
    """In a random order, as is usual, so that their batches are as mixed as an exact shuffle's."""
    import tensorflow as tf

    folder.mkdir()
    codecs = {"value": JPEG} if stored == "jpeg" else None
    order = np.random.default_rng(0).permutation(len(cache))
    for number, part in enumerate(np.array_split(order, RECORD_FILES)):
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) as writer:
            for sample in cache.select(part):
                (image,) = encode(sample["image"], None, False, codecs)
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(bytes(image.values[0]))
                example.features.feature["slide"].int64_list.value.append(sample["slide"])
                writer.write(example.SerializeToString())


def records(url: str) -> Any:
    import tensorflow as tf

    features = {"image": tf.string, "slide": tf.int64}
    features = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in features.items()}

    def parse_raw(batch: Any) -> Any:
        parsed = tf.io.parse_example(batch, features)
        images = tf.io.decode_raw(parsed["image"], tf.uint8)
        return {**parsed, "image": tf.reshape(images, (-1, *workloads.LARGE))}

    def parse_jpeg(record: Any) -> Any:
        parsed = tf.io.parse_single_example(record, features)
        image = tf.ensure_shape(tf.io.decode_jpeg(parsed["image"], 3), workloads.LARGE)
        return {**parsed, "image": image}

    files = [f"{url}/{number}.tfrecord" for number in range(RECORD_FILES)]
    mixed = tf.data.TFRecordDataset(files, num_parallel_reads=RECORD_FILES).shuffle(1024)
    if "jpeg" in url:
        return mixed.map(parse_jpeg, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return mixed.batch(BATCH).map(parse_raw, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def epoch(url: str, client: dict[str, str], shard: tuple[int, int] | None = None) -> Epoch:
    """The time runs from making the iterator to the last batch."""
    require_isolation()
    os.environ.update(client)
    import tensorflow as tf

    tf.constant(0)
    with PeakMemory() as memory:
        before = memory.megabytes
        if url.endswith("records"):
            dataset = records(url)
        else:
            dataset = load(url).dataset(batch_size=BATCH, shuffle=True, shard=shard)
        started = time.perf_counter()
        # It is kept, since TensorFlow may wait for its autotuner as it frees an iterator.
        batches = iter(dataset)
        slides = slides_in(batches)
        rate = sum(map(len, slides)) / (time.perf_counter() - started)
    return Epoch(rate, memory.megabytes - before, distinct(slides))


def slides_in(dataset: Any) -> list[Any]:
    return [batch["slide"].numpy() for batch in dataset]


def distinct(batches: list[Any]) -> float:
    return float(np.mean([len(set(batch)) for batch in batches if len(batch) == BATCH]))


def mixing(inputs_in_a_batch: float, cache: Any, **options: Any) -> str:
    """Against the same options on a local cache, whose shuffle is exact."""
    exact = cache.loader(BATCH, shuffle=True, shuffle_seed=0, fields="slide", **options)
    share = inputs_in_a_batch / distinct(list(exact))
    return f"{share:.0%}" + missed_if(share < MIXING_TARGET)


def moved(requests: list[Any], kind: str = "read") -> int:
    return sum(request.bytes for request in requests if request.kind == kind)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def times(fetched: float, size: float) -> str:
    return f"{fetched / size:.2f}x" + missed_if(fetched > FETCHED_TARGET * size)


def cohort_source(slides: list[int]) -> Any:
    return for_each(slides, crops, id=int)


def upload(bucket: Any, scratch: Path, stored: str) -> None:
    folder, options = scratch / stored, {"args": (stored,), **QUIET}
    exact = build(slide_by_slide, None, folder / "exact", **options)
    write_records(exact, folder / "records", stored)
    options["codecs"] = {"image": JPEG} if stored == "jpeg" else None
    build(slide_by_slide, None, folder / "plain", **options)
    build(cohort_source([*range(SLIDES)]), None, folder / "cohort", **options)
    bucket.put_folder(f"{stored}/records", folder / "records")
    for name in ("plain", "cohort"):
        copy(folder / name, bucket.url(f"{stored}/{name}"))


def measured(bucket: Any, name: str, client: dict[str, str], shard: Any = None) -> Epoch:
    bucket.take_requests()
    result = Epoch(*in_new_process(epoch, bucket.url(name), client, shard))
    return result._replace(fetched=moved(bucket.take_requests()))


def compare(bucket: Any, folder: Path, case: Case) -> list[list[str]]:
    bucket.configure(latency=LATENCY, bandwidth=case.bandwidth)
    results: dict[str, list[Epoch]] = {name: [] for name in READERS}
    for _ in range(REPEATS):
        for name, epochs in results.items():
            epochs.append(measured(bucket, f"{case.stored}/{name}", case.client))
    rows, local = [], load(folder / "cohort")
    peer_rates, peer_megabytes, _, _ = zip(*results["records"], strict=True)
    for name, epochs in results.items():
        rates, megabytes, inputs, sizes = zip(*epochs, strict=True)
        speed = "" if name == "records" else against(ratio(rates, peer_rates), case.target)
        memory = f"{max(megabytes):,.0f}" + missed_if(max(megabytes) > max(peer_megabytes))
        costs = times(max(sizes), size_of(folder / name)), mixing(min(inputs), local)
        rows.append([case.name, READERS[name], spread(rates), speed, memory, *costs])
    return rows


def of_hosts(bucket: Any, folder: Path) -> list[list[str]]:
    """A block cache would serve one host what another has fetched, so each has a process."""
    rows, local = [], load(folder / "cohort")
    for case, name in zip(CASES[:2], ("plain", "cohort"), strict=True):
        epochs = [measured(bucket, f"raw/{name}", case.client, (i, HOSTS)) for i in range(HOSTS)]
        _, _, inputs, sizes = zip(*epochs, strict=True)
        costs = times(max(sizes) * HOSTS, size_of(folder / name)), mixing(min(inputs), local)
        settings = case.name[0].lower() + case.name[1:]
        rows.append([f"The worst of {HOSTS} hosts: {settings} settings", *costs])
    return rows


def of_views(bucket: Any, folder: Path) -> list[list[str]]:
    def sides(cache: Any) -> list[Any]:
        labels = [{"id": i, "patient": i // 2, "label": i % 10 == 0} for i in range(SLIDES)]
        return [whole := cache.join(labels, on="id"), *whole.split([0.8, 0.2], by="patient")]

    url = bucket.url("raw/cohort")
    load(url).tag("first")
    remote, local = sides(load(url, at="first")), sides(load(folder / "cohort"))
    weights = np.random.default_rng(0).random(SLIDES * CROPS)
    uses = {
        "A tag, with joined labels": (0, {}),
        "80% of the patients": (1, {}),
        "20% of the patients": (2, {}),
        "`weights` from 0 to 1": (0, {"weights": weights}),
        "`balance`, with a class of 10%": (0, {"balance": "label"}),
    }
    rows, size = [], size_of(folder / "cohort") / len(local[0])
    for name, (side, options) in uses.items():
        bucket.take_requests()
        slides = slides_in(remote[side].dataset(batch_size=BATCH, shuffle=True, **options))
        fetched = moved(bucket.take_requests()) / (size * len(local[side]))
        rows.append([name, f"{fetched:.2f}x", mixing(distinct(slides), local[side], **options)])
    return rows


def of_calls(bucket: Any) -> list[list[str]]:
    url, slides = bucket.url("raw/cohort"), [*range(SLIDES)]
    slides[7] = SLIDES
    calls = {
        "`load(url).dataset()`": lambda: load(url).dataset(),
        "`load(url)[5]`": lambda: load(url)[5],
        "Replacing an input of 4.5 MB, with no local copy": lambda: build(
            cohort_source(slides), None, url, args=("raw",), on_stale="rebuild", **QUIET
        ),
    }
    rows = []
    for name, call in calls.items():
        bucket.take_requests()
        call()
        requests = bucket.take_requests()
        down, up = (f"{moved(requests, kind) / 1e6:.1f}" for kind in ("read", "upload"))
        rows.append([name, len(requests), down, up])
    return rows


def measure(scratch: Path) -> list[str]:
    os.environ["MATERIALIZE_CACHE_DIR"] = str(scratch / "staging")
    warnings.filterwarnings("ignore", "The bytes of removed")
    with serving() as bucket:
        for stored in ("raw", "jpeg"):
            upload(bucket, scratch, stored)
        os.sync()
        rows = [row for case in CASES for row in compare(bucket, scratch / case.stored, case)]
        bucket.configure(latency=LATENCY)
        uses = of_hosts(bucket, scratch / "raw") + of_views(bucket, scratch / "raw")
        calls = of_calls(bucket)
    costs = ["Fetched, for each byte served", "Inputs in a batch, against an exact shuffle"]
    header = ["Settings", "Reader", "Samples a second", "Against TFRecords", "Memory added (MB)"]
    return [
        table([*header, *costs], rows),
        table(["An epoch of", *costs], uses),
        table(["Call", "Requests", "Down (MB)", "Up (MB)"], calls),
    ]


def run(scratch: Path) -> list[str]:
    command = isolated(sys.executable, "-m", "benchmarks.bucket", scratch)
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return list(json.loads(done.stdout.splitlines()[-1]))


if __name__ == "__main__":
    # Imported by name, so that a new process can find its functions.
    from benchmarks import bucket as module

    print(json.dumps(module.measure(Path(sys.argv[1]))))
