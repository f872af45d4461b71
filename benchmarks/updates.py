"""What a change to a cohort costs, and what a tenth of it costs to fetch, beside Lance and litdata.

Samples cost nothing to make, so only storing them is timed. The peers are told what changed.
"""

import functools
import json
import os
import random
import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.measure import epochs_rate, in_ecosystem, in_new_process, interleaved
from benchmarks.report import against, missed_if, ratio, spread, table
from materialize import build, for_each

SIZES, TILES, REPEATS = (20, 200), 32, 3
INPUT_BYTES = TILES * np.prod(workloads.LARGE)
STEPS = ("Add an input", "Fix an input", "Fetch a tenth")
Slide = dict[str, int]


def tiles_of(slide: Slide) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(slide["id"])
    for _ in range(slide["tiles"]):
        shape = (slide["side"], slide["side"], 3)
        yield {"image": rng.integers(0, 256, shape, np.uint8), "label": slide["label"]}


def slides(count: int, tiles: int = TILES, side: int = 224) -> list[Slide]:
    return [{"id": i, "label": 0, "tiles": tiles, "side": side} for i in range(count)]


def ours(path: Path, inputs: list[Slide], **options: Any) -> Any:
    source = for_each(inputs, tiles_of, id="id")
    return build(source, None, path, workers=1, progress=False, on_stale="rebuild", **options)


def our_steps(folder: Path, cohort: list[Slide], new: Slide, fixed: Slide) -> list[Callable]:
    path = folder / "store"
    ours(path, cohort)
    grown = [*cohort, new]
    mended = [fixed if slide["id"] == fixed["id"] else slide for slide in grown]
    return [
        lambda: ours(path, grown),
        lambda: ours(path, mended),
        lambda: ours(folder / "mine", cohort[::10], cache_from=path),
    ]


def lance_steps(folder: Path, cohort: list[Slide], new: Slide, fixed: Slide) -> list[Callable]:
    import lance
    import pyarrow as pa

    image = pa.binary(int(np.prod(workloads.LARGE)))
    schema = pa.schema({"image": image, "label": pa.int64(), "slide": pa.int64()})

    def rows(inputs: list[Slide]) -> Any:
        def batch(slide: Slide) -> Any:
            images = [tile["image"].tobytes() for tile in tiles_of(slide)]
            return pa.record_batch(
                [images, [slide["label"]] * TILES, [slide["id"]] * TILES], schema
            )

        return pa.RecordBatchReader.from_batches(schema, map(batch, inputs))

    path = folder / "store"
    lance.write_dataset(rows(cohort), path)

    def fix() -> None:
        lance.dataset(path).delete(f"slide = {fixed['id']}")
        lance.write_dataset(rows([fixed]), path, mode="append")

    def fetch() -> None:
        wanted = ", ".join(str(slide["id"]) for slide in cohort[::10])
        tenth = lance.dataset(path).scanner(filter=f"slide IN ({wanted})")
        lance.write_dataset(tenth.to_reader(), folder / "mine")

    return [lambda: lance.write_dataset(rows([new]), path, mode="append"), fix, fetch]


def litdata_steps(folder: Path, cohort: list[Slide], new: Slide, fixed: Slide) -> list[Callable]:
    """It can append, but not replace. A fetch brings the chunks that hold the wanted samples."""
    import litdata

    path = str(folder / "store")

    def write(inputs: list[Slide], mode: str | None) -> None:
        options = {"chunk_size": TILES, "num_workers": 1, "start_method": "fork", "verbose": False}
        litdata.optimize(tiles_of, inputs, path, mode=mode, **options)

    def fetch() -> None:
        dataset = litdata.StreamingDataset(f"local:{path}", cache_dir=str(folder / "mine"))
        for slide in cohort[::10]:
            for tile in range(TILES):
                dataset[slide["id"] * TILES + tile]

    write(cohort, None)
    mended = [fixed if slide["id"] == fixed["id"] else slide for slide in (*cohort, new)]
    return [lambda: write([new], "append"), lambda: write(mended, "overwrite"), fetch]


CONTESTANTS = {"**materialize**": our_steps, "Lance": lance_steps, "litdata": litdata_steps}


def files_in(folder: Path) -> dict[tuple[Path, int], int]:
    stats = {file: file.stat() for file in folder.rglob("*") if file.is_file()}
    return {(file, stat.st_mtime_ns): stat.st_size for file, stat in stats.items()}


def trial(name: str, folder: str, size: int) -> list[tuple[float, int]]:
    """The seconds and the bytes written of each step."""
    *cohort, new = slides(size + 1)
    results = []
    for step in CONTESTANTS[name](Path(folder), cohort, new, {**cohort[size // 2 + 1], "label": 1}):
        os.sync()
        before, started = files_in(Path(folder)), time.perf_counter()
        step()
        seconds, after = time.perf_counter() - started, files_in(Path(folder))
        results.append((seconds, sum(after[file] for file in after.keys() - before.keys())))
    shutil.rmtree(folder)
    return results


def measure_peers(scratch: Path) -> None:
    trials = {
        f"{name}|{size}": functools.partial(in_new_process, trial, name, scratch / "trial", size)
        for size in SIZES
        for name in CONTESTANTS
    }
    (scratch / "updates.json").write_text(json.dumps(interleaved(trials, REPEATS)))


def beside_peers(scratch: Path) -> str:
    in_ecosystem("benchmarks.updates", scratch)
    rows = []
    for label, rounds in json.loads((scratch / "updates.json").read_text()).items():
        name, size = label.split("|")
        cells = []
        for step in zip(*rounds, strict=True):
            seconds, written = zip(*step, strict=True)
            cells.append(f"{spread(seconds, 2)} s, {statistics.median(written) / 1e6:,.1f} MB")
        rows.append([f"{name}, {int(size) * INPUT_BYTES / 1e6:,.0f} MB", *cells])
    return table([f"Inputs of {INPUT_BYTES / 1e6:.1f} MB", *STEPS], rows)


def every_second_input(path: str, count: int) -> list[float]:
    inputs, seconds = slides(count, tiles=1, side=2), []
    for each in (inputs, [{**slide, "label": slide["id"] % 2} for slide in inputs]):
        started = time.perf_counter()
        ours(Path(path), each)
        seconds.append(time.perf_counter() - started)
    shutil.rmtree(path)
    return seconds


def many_changes(scratch: Path) -> str:
    trials = {
        count: functools.partial(in_new_process, every_second_input, scratch / "many", count)
        for count in (2_000, 20_000)
    }
    rows = [
        [f"{count:,}", *(spread(seconds, 1) for seconds in zip(*rounds, strict=True))]
        for count, rounds in interleaved(trials, REPEATS).items()
    ]
    return table(["Inputs", "Build (s)", "Update of every second one (s)"], rows)


def a_year(scratch: Path) -> str:
    rows = []
    for side, tiles in ((224, 20), (32, 500)):
        path, inputs, rng = scratch / f"year-{side}", slides(100, tiles, side), random.Random(0)
        fresh_bytes = ours(path, inputs) and sum(files_in(path).values())
        largest = written = 0
        for week in range(1, 53):
            for at in rng.sample(range(100), 2):
                inputs[at] = {**inputs[at], "label": week}
            before = files_in(path)
            ours(path, inputs)
            after = files_in(path)
            written += sum(after[file] for file in after.keys() - before.keys())
            largest = max(largest, sum(after.values()))
        caches = {"updated": ours(path, inputs), "fresh": ours(scratch / f"fresh-{side}", inputs)}
        trials = {
            name: functools.partial(epochs_rate, one.dataset(batch_size=64, shuffle=True), len(one))
            for name, one in caches.items()
        }
        rates = interleaved(trials, 5)
        rows.append(
            [
                f"{side}x{side}x3",
                f"{largest / fresh_bytes:.2f}x" + missed_if(largest > 1.3 * fresh_bytes),
                f"{written / fresh_bytes:.1f}x",
                against(ratio(rates["updated"], rates["fresh"]), 0.85),
            ]
        )
    return table(
        ["52 updates of 2%, against a fresh build", "Largest", "Written", "Reads at"], rows
    )


def run(scratch: Path) -> list[str]:
    warnings.filterwarnings("ignore", "The bytes of removed")
    return [beside_peers(scratch), many_changes(scratch), a_year(scratch)]


if __name__ == "__main__":
    # Other processes find the contestants by their module's name.
    from benchmarks import updates

    updates.measure_peers(Path(sys.argv[1]))
