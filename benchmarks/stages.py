"""What each change to a cohort costs a second stage, beside Hugging Face's `map` and Lance."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import in_ecosystem, in_new_process, interleaved
from benchmarks.report import against, print_verdicts, ratio, spread, table
from materialize import build, derive, for_each, load

SLIDES, TILES = int(os.environ.get("SLIDES", 20)), int(os.environ.get("TILES", 128))
SHAPE, BATCH, MANY_INPUTS = (64, 64, 3), 64, 5_000 * SLIDES
QUIET = {"progress": False, "on_stale": "rebuild"}
Slide = dict[str, int]


def tiles_of(slide: Slide) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng([slide["id"], slide["scan"]])
    for _ in range(TILES):
        yield {"image": rng.integers(0, 256, SHAPE, np.uint8)}


def model(weights: int) -> Any:
    """It is kept in a library's module, where no contestant's key sees it."""
    import torch
    import torchvision

    models = vars(torchvision).setdefault("benchmark_models", {})
    if weights not in models:
        torch.manual_seed(weights)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        models[weights] = torchvision.models.resnet18().to(device).eval()
    return models[weights]


def encode(images: Any, weights: int) -> Any:
    import torch

    os.environ["TILES_EMBEDDED"] = str(int(os.environ.get("TILES_EMBEDDED", 0)) + len(images))
    encoder = model(weights)
    batch = torch.as_tensor(images).to(encoder.fc.weight.device)
    with torch.inference_mode():
        return encoder(batch.permute(0, 3, 1, 2) / 255).cpu().numpy()


def ours(folder: Path, slides: list[Slide], weights: int) -> None:
    rows = [{"id": slide["id"], "scan": slide["scan"]} for slide in slides]
    tiles = build(for_each(rows, tiles_of, id="id"), None, folder / "tiles", workers=1, **QUIET)
    source = derive(
        tiles, lambda batch: {"embedding": encode(batch["image"], weights)}, batch_size=BATCH
    )
    build(source, None, folder / "features", workers=1, **QUIET).join(slides, on="id")


def as_rows(slides: list[Slide]) -> Iterator[dict[str, Any]]:
    for slide in slides:
        yield from ({**slide, "image": tile["image"].tobytes()} for tile in tiles_of(slide))


def embedded(images: list[bytes], weights: int) -> Any:
    return encode(np.frombuffer(bytearray(b"".join(images)), np.uint8).reshape(-1, *SHAPE), weights)


def hugging_face(folder: Path, slides: list[Slide], weights: int) -> None:
    import datasets

    datasets.disable_progress_bars()
    # A list of arguments would be taken for shards. The labels stay out, as they do for us.
    rows = tuple({"id": slide["id"], "scan": slide["scan"]} for slide in slides)
    tiles = datasets.Dataset.from_generator(as_rows, None, str(folder), gen_kwargs={"slides": rows})
    tiles.map(
        lambda batch: {"embedding": embedded(batch["image"], weights)},
        batched=True,
        batch_size=BATCH,
    )


def lance_table(folder: Path, slides: list[Slide], weights: int) -> None:
    import lance
    import pyarrow as pa

    def embeddings(batch: Any) -> Any:
        vectors = embedded(batch["image"].to_pylist(), weights)
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return pa.record_batch([column], ["embedding"])

    path, notes = folder / "table", folder / "last.json"
    before, old_weights = json.loads(notes.read_text()) if notes.exists() else ([], None)
    stored = {(slide["id"], slide["scan"]): slide for slide in before}
    for id, _ in stored.keys() - {(slide["id"], slide["scan"]) for slide in slides}:
        lance.dataset(path).delete(f"id = {id}")
    for slide in slides:
        if (old := stored.get((slide["id"], slide["scan"]))) is None:
            rows = pa.Table.from_pylist(list(as_rows([slide])))
            if before:
                vectors = pa.Table.from_batches(map(embeddings, rows.to_batches(BATCH)))
                rows = rows.append_column("embedding", vectors["embedding"])
            lance.write_dataset(rows, path, mode="append" if path.exists() else "create")
        elif old != slide:
            lance.dataset(path).update({"label": str(slide["label"])}, f"id = {slide['id']}")
    if weights != old_weights:
        if before:
            lance.dataset(path).drop_columns(["embedding"])
        lance.dataset(path).add_columns(embeddings, read_columns=["image"], batch_size=BATCH)
    notes.write_text(json.dumps([slides, weights]))


CONTESTANTS: dict[str, Callable[[Path, list[Slide], int], None]] = {
    "**materialize**": ours,
    "Hugging Face `map`": hugging_face,
    "Lance": lance_table,
}


def history() -> Iterator[tuple[str, list[Slide], int]]:
    slides = [{"id": id, "scan": 0, "label": 0} for id in range(SLIDES + 2)]
    yield f"Build {SLIDES} slides", slides[:-2], 0
    yield "Nothing", slides[:-2], 0
    yield "Add 2 slides", slides, 0
    yield "Drop 1", (slides := slides[1:]), 0
    yield "Fix 3 labels", (slides := [{**one, "label": 1} for one in slides[:3]] + slides[3:]), 0
    yield "Scan 1 again", (slides := [{**slides[0], "scan": 1}, *slides[1:]]), 0
    yield "New encoder weights", slides, 1


def changes(name: str, folder: str) -> list[str]:
    os.makedirs(folder)
    model(0), model(1)
    cells = []
    for _, slides, weights in history():
        os.environ["TILES_EMBEDDED"], started = "0", time.perf_counter()
        CONTESTANTS[name](Path(folder), slides, weights)
        seconds = time.perf_counter() - started
        cells.append(f"{int(os.environ['TILES_EMBEDDED']):,} in {seconds:.1f} s")
    return cells


def rate(way: str, scratch: str) -> float:
    import torch

    tiles = load(f"{scratch}/0/tiles")
    encode(tiles.gather(range(2))["image"], 0)
    started = time.perf_counter()
    if way == "derive":
        source = derive(tiles, encode, fields="image", batch_size=BATCH)
        build(source, None, f"{scratch}/{time.time_ns()}", args=[0], workers=1, **QUIET)
    else:
        batches = torch.utils.data.DataLoader(tiles, BATCH)
        vectors = np.concatenate([encode(batch["image"], 0) for batch in batches])
        np.save(f"{scratch}/by-hand.npy", vectors)
    return len(tiles) / (time.perf_counter() - started)


def measure(scratch: Path) -> None:
    columns = [
        in_new_process(changes, name, scratch / str(at)) for at, name in enumerate(CONTESTANTS)
    ]
    trials = {
        way: functools.partial(in_new_process, rate, way, scratch) for way in ("derive", "loop")
    }
    rates = interleaved(trials, int(os.environ.get("REPEATS", 3)))
    (scratch / "stages.json").write_text(json.dumps([columns, rates]))


def hit(scratch: str) -> float:
    started = time.perf_counter()
    source = derive(load(f"{scratch}/many"), np.negative, batch_size=BATCH)
    build(source, None, f"{scratch}/negated", **QUIET)
    return time.perf_counter() - started


def run(scratch: Path) -> list[str]:
    in_ecosystem("benchmarks.stages", scratch)
    columns, rates = json.loads((scratch / "stages.json").read_text())
    steps = [step for step, *_ in history()]
    build(for_each(range(MANY_INPUTS), lambda id: [id]), None, scratch / "many", **QUIET)
    _, *hits = (in_new_process(hit, scratch) for _ in range(4))
    verdict = against(ratio(rates["derive"], rates["loop"]), 0.9)
    print_verdicts(["Ratio", ""], [["`derive` against the loop", verdict]])
    speeds = [
        ["`derive`, tiles a second", spread(rates["derive"])],
        ["A loop with a `DataLoader`, tiles a second", spread(rates["loop"])],
        [f"A hit over {MANY_INPUTS:,} inputs (s)", spread(hits, 2)],
    ]
    return [
        table(["Tiles embedded", *CONTESTANTS], zip(steps, *columns, strict=True)),
        table(["In one process", ""], speeds),
    ]


if __name__ == "__main__":
    # Other processes find the contestants by their module's name.
    from benchmarks import stages

    stages.measure(Path(sys.argv[1]))
