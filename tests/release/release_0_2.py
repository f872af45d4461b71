"""What release 0.2 stored in caches/v2-files*, and its orders. Never edit what is here.

The builds read files in the working folder, which `write_data` makes.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np

from materialize import build, for_each, indexed, load
from materialize.maintenance.copy import copy

OPTIONS = {"codecs": {"pixels": "png", "note": "zlib"}, "workers": 1, "progress": False}
ALL = "ABCDE"


def write_data():
    """Each slide has a listed file and one that is only opened. B is blank, and D fails."""
    Path("scale.txt").write_text("3")
    for name, crops in zip("ABCDEF", ["2", "0", "3", "broken", "1", "2"], strict=True):
        Path(f"{name}.slide").write_text(crops)
        Path(f"{name}.note").write_text(f"about {name}")


def crops_of(slide, rng):
    if "CALLS" in os.environ:
        with open(os.environ["CALLS"], "a") as log:
            log.write(slide["id"] + "\n")
    scale, note = int(Path("scale.txt").read_text()), Path(f"{slide['id']}.note").read_text()
    for _ in range(int(Path(slide["path"]).read_text())):
        yield {"pixels": rng.integers(0, 50, (2, 2), np.uint8) * scale, "note": note}


def with_files(path, names=ALL, **options):
    slides = [{"id": name, "path": f"{name}.slide"} for name in names]
    source = for_each(slides, crops_of, id="id", files="path")
    return build(source, None, path, **{"skip_errors": 1, **OPTIONS, **options})


def unfinished(path):
    with contextlib.suppress(Exception):
        with_files(path, skip_errors=0)


def in_packs(cache, path):
    (path / "materialize.packs").mkdir(parents=True)
    copy(cache.path, path)
    return load(path)


def packed(path):
    with tempfile.TemporaryDirectory() as folder:
        in_packs(with_files(folder), path)


STORED = {
    "files": with_files,
    "files-part-0": lambda path: with_files(path, part=(0, 2)),
    "files-part-1": lambda path: with_files(path, part=(1, 2)),
    "files-unfinished": unfinished,
    "files-packed": packed,
}


def numbered(i):
    """Large enough for several runs in blocks, and several packs."""
    return {"number": i, "label": int(i % 7 == 0), "group": f"g{i // 9}", "bulk": np.zeros(4096)}


def numbered_in(first):
    return map(numbered, range(first, first + 50))


def caches_to_order(folder):
    quiet = {"workers": 1, "progress": False}
    plain = build(indexed(numbered), 1000, folder / "plain", shard_size="12MB", **quiet)
    cohort = build(for_each(range(0, 400, 50), numbered_in), None, folder / "cohort", **quiet)
    return {
        "local": plain,
        "view": plain.select(np.arange(999, 0, -3)),
        "packed": in_packs(plain, folder / "packed"),
        "packed cohort": in_packs(cohort, folder / "packed cohort"),
    }


BLOCKS = {"shuffle": "blocks", "batch_size": 8}
SHUFFLED = {"shuffle": True, "batch_size": 8}
PADDED = {"shuffle": True, "batch_size": 12, "pad_batches": True}
READINGS = {
    "blocks": ("local", BLOCKS),
    "blocks, unbatched": ("local", {"shuffle": "blocks"}),
    "blocks, host 1 of 3, resumed": ("local", {**BLOCKS, "shard": (1, 3), "start": 5}),
    "blocks of a view": ("view", BLOCKS),
    "weights": ("local", {"weights": np.arange(1000) % 5, "batch_size": 8}),
    "weights, host 1 of 2": ("view", {"weights": np.arange(333), "shard": (1, 2)}),
    "balance": ("local", {"balance": "label", "batch_size": 8}),
    "padded batches": ("local", PADDED),
    "padded batches, host 2 of 3": ("local", {**PADDED, "shard": (2, 3)}),
    "packs": ("packed", SHUFFLED),
    "packs, host 1 of 2, resumed": ("packed", {**SHUFFLED, "shard": (1, 2), "start": 5}),
    "packs, padded": ("packed", PADDED),
    "packs of a cohort": ("packed cohort", SHUFFLED),
}
SPLITS = {
    "samples": {"fractions": [0.8, 0.2]},
    "samples, in thirds": {"fractions": [0.33, 0.33, 0.33], "seed": 5},
    "a field": {"fractions": [0.7, 0.3], "by": "group"},
    "numbers": {"fractions": [0.5, 0.3, 0.2], "by": np.arange(1000) // 20, "seed": 1},
}


def ends(numbers):
    return [len(numbers), *numbers[:24], *numbers[-16:]]


def order(caches, reading):
    """The length and both ends of two iterations."""
    name, options = READINGS[reading]
    dataset = caches[name].dataset(shuffle_seed=7, **options)
    if options.get("pad_batches"):
        numbers = dataset.map(lambda batch, _: batch["number"])
    else:
        numbers = dataset.map(lambda batch: batch["number"])
    return [ends(np.hstack(list(numbers.as_numpy_iterator())).tolist()) for _ in range(2)]


def sides(caches, split):
    """Of the split, and of a split of its first side."""
    views = caches["local"].split(**SPLITS[split])
    views += views[0].split([0.5, 0.5])
    return [ends(view.column("number").tolist()) for view in views]
