"""What is pinned of a release, and the script that records it.

Run `python -m tests.release.pins` with the release's own package on the path. It adds what
pinned.json and caches/ lack, and never changes what they hold.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

from materialize import build, indexed, load
from tests.release.sources import KINDS

HERE = Path(__file__).parent
PINNED = HERE / "pinned.json"
STORED, EXTENDED = 5, 9
SIZES = (10, 1000, 2**17, 2**17 + 1, 2**18, 2**18 + 2, 300_000)
READINGS = {
    "two epochs": {"epochs": 2},
    "batches": {"batch_size": 3, "drop_remainder": True},
    "host 0 of 2": {"shard": (0, 2), "batch_size": 2},
    "host 1 of 2": {"shard": (1, 2), "batch_size": 2},
    "start": {"start": 7, "epochs": None, "batch_size": 2},
    "start in a later epoch": {"start": 10**6, "epochs": None, "shard": (1, 2)},
}


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    return value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()


def numbers(path):
    """Gives a function from n to a cache of 0 to n - 1."""
    source = indexed(lambda i: np.arange(i * 4096, (i + 1) * 4096))
    options = {"batched": True, "workers": 1, "progress": False, "shard_size": "1MB"}
    build(source, max(SIZES), path, **options)
    return lambda n: build(source, n, path, **options)


def orders(cache, reading):
    """The first samples of two iterations."""
    dataset = cache.dataset(shuffle=True, shuffle_seed=7, **READINGS[reading]).take(20)
    return [np.hstack(list(dataset.as_numpy_iterator()))[:20].tolist() for _ in range(2)]


def built(kind, n, path, **more):
    source, options = KINDS[kind]()
    return build(source, n, path, workers=1, progress=False, **options, **more)


def key_of(path):
    return json.loads((path / "materialize.json").read_text())["cache"]["key"]


def record_format_2(pins):
    # The release of format 1 imports this module too, and lacks what that one imports.
    from tests.release.format_2 import STORED, WHOLE

    for name, make in STORED.items():
        stored = HERE / "caches" / f"v2-{name}"
        if not stored.exists():
            make(stored)
        if name in WHOLE:
            pins.setdefault(f"samples of v2-{name}", as_json(list(load(stored))))


def record_release_0_2(pins, scratch):
    from tests.release import release_0_2 as release

    os.chdir(scratch)
    release.write_data()
    for name, make in release.STORED.items():
        if not (HERE / "caches" / f"v2-{name}").exists():
            make(HERE / "caches" / f"v2-{name}")
    pins.setdefault("samples of v2-files", as_json(list(load(HERE / "caches" / "v2-files"))))
    for stored in sorted(HERE.glob("caches/v2-*/materialize.json")):
        pins.setdefault(f"key of {stored.parent.name}", key_of(stored.parent))
    caches = release.caches_to_order(scratch)
    for reading in release.READINGS:
        pins.setdefault(f"order with {reading}", release.order(caches, reading))
    for split in release.SPLITS:
        pins.setdefault(f"split by {split}", release.sides(caches, split))


def record(scratch):
    pins = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    first = numbers(scratch / "numbers")
    for n in SIZES:
        for reading in READINGS:
            pins.setdefault(f"order of {n}, {reading}", orders(first(n), reading))
    for kind in KINDS:
        stored = HERE / "caches" / f"v1-{kind}"
        if not stored.exists():
            built(kind, STORED, stored)
        pins.setdefault(f"key of {kind}", key_of(stored))
        pins.setdefault(f"samples of {kind}", as_json(list(built(kind, EXTENDED, scratch / kind))))
    record_format_2(pins)
    record_release_0_2(pins, scratch)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in pins.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
