"""`derive`: what its function gets, and which inputs it makes again."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest

from materialize import (
    MaterializeWarning,
    SampleError,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    concat,
    derive,
    for_each,
    indexed,
    load,
    merge,
    stream,
)
from materialize.reading.arrays import ArrayReader
from tests.support.helpers import Log

TILES = 5


class Study:
    """Tiles, their embeddings and a bag for each slide, with the labels in a table."""

    def __init__(self, folder):
        self.folder, self.log = folder, Log(folder / "calls.log")
        self.ids, self.labels = list("abcd"), dict.fromkeys("abcdef", 0)
        for number, id in enumerate("abcdef"):
            (folder / f"{id}.svs").write_bytes(bytes([number]))
        (folder / "weights.bin").write_bytes(b"\1")
        self.tiles_at, self.options = folder / "tiles", {}

    def run(self, **options):
        """Returns the slides that each stage made, and the labelled bags."""
        log, folder, before = self.log, self.folder, len(self.log.lines())
        options = {"on_stale": "rebuild", "workers": 1, **options}

        def tiles_of(row, rng):
            log.note(f"cut {row['id']}")
            for _ in range(TILES):
                shade = row["path"].read_bytes()[0]
                yield {"image": np.full((2, 2), shade, np.uint8), "x": rng.integers(99)}

        def encode(images):
            log.note(f"embed {'abcdef'[images[0, 0, 0] % 10]}")
            return images.reshape(-1, 4) * np.float32((folder / "weights.bin").read_bytes()[0])

        def bag_of(samples):
            log.note(f"bag {samples.input_ids()[0]}")
            yield {"bag": samples.gather(slice(None))}

        rows = [{"id": id, "path": folder / f"{id}.svs"} for id in self.ids]
        table = pd.DataFrame({"id": [*self.labels], "label": [*self.labels.values()]})
        source = for_each(rows, tiles_of, id="id")
        self.tiles = build(source, None, self.tiles_at, **options, **self.options)
        tiles = self.more_fields(self.tiles.join(table, on="id"))
        source = derive(tiles, encode, fields="image", batch_size=2)
        features = build(source, None, folder / "features", **options)
        bags = build(derive(features, bag_of), None, folder / "bags", **options)
        made = [line.split() for line in dict.fromkeys(self.log.lines()[before:])]
        by_stage = ("".join(id for at, id in made if at == stage) for stage in STAGES)
        return tuple(by_stage), bags.join(table, on="id")

    def more_fields(self, tiles):
        return tiles


STAGES = "cut", "embed", "bag"


def add_scores(study):
    scores = derive(study.tiles, lambda x: x / 2, fields="x", batch_size=4)
    scores = build(scores, None, study.folder / "scores", workers=1)
    study.more_fields = lambda tiles: tiles.with_fields(score=scores)


def take_a_colleagues(study):
    study.options = {"cache_from": shutil.move(study.tiles_at, study.folder / "theirs")}
    study.tiles_at = study.folder / "mine"


CHANGES = {
    "nothing": (lambda study: None, ("", "", "")),
    "add 2": (lambda study: study.ids.extend("ef"), ("ef", "ef", "ef")),
    "drop 1": (lambda study: study.ids.remove("b"), ("", "", "")),
    "reorder": (lambda study: study.ids.reverse(), ("", "", "")),
    "fix 3 labels": (lambda study: study.labels.update(a=1, b=1, c=1), ("", "", "")),
    "scan 1 again": (lambda study: (study.folder / "c.svs").write_bytes(b"\x0c"), ("c", "c", "c")),
    "new weights": (
        lambda study: (study.folder / "weights.bin").write_bytes(b"\2"),
        # The first slide is black, so its embeddings stay.
        ("", "abcd", "bcd"),
    ),
    "add a score": (add_scores, ("", "", "")),
    "a colleague's tiles": (take_a_colleagues, ("", "", "")),
    "another format": (
        lambda study: study.options.update(format="hdf5", codecs={"image": "zstd"}),
        ("", "", ""),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_makes_only_what_it_must(change, tmp_path):
    study = Study(tmp_path)
    assert study.run()[0] == ("abcd",) * 3
    apply, expected = CHANGES[change]
    apply(study)
    made, bags = study.run()
    assert made == expected
    weight = (tmp_path / "weights.bin").read_bytes()[0]
    for id, bag in zip(study.ids, bags, strict=True):
        shade = (tmp_path / f"{id}.svs").read_bytes()[0]
        assert bag["label"] == study.labels[id]
        assert np.array_equal(bag["bag"], np.full((TILES, 4), shade * weight))


def tiles_in(path, counts=(3, 1, 4), offset=0):
    def tiles_of(row):
        for number in range(row["count"]):
            yield {"x": row["start"] + number, "meta": {"name": row["id"], "n": number}}

    rows = [
        {"id": id, "count": count, "start": 10 * at + offset * (id == "b")}
        for at, (id, count) in enumerate(zip("abc", counts, strict=False))
    ]
    source = for_each(rows, tiles_of, id="id")
    return build(source, None, path, workers=1, on_stale="rebuild")


@pytest.fixture
def tiles(tmp_path):
    return tiles_in(tmp_path / "tiles")


def doubled(tiles, **options):
    return derive(tiles, lambda x: 2 * x, fields="x", **{"batch_size": 2, **options})


def test_a_batch_holds_one_inputs_samples_and_no_more_than_asked(tiles, path):
    source = derive(tiles, lambda batch: np.full(len(batch["x"]), len(batch["x"])), batch_size=3)
    sizes = build(source, None, path, workers=1)
    assert list(sizes) == [3, 3, 3, 1, 3, 3, 3, 1]
    assert list(sizes.input_ids()) == list(tiles.input_ids())


@pytest.mark.parametrize("fields", ["x", "meta", ["x", "meta.n"], ("meta.n", "x")])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_fields_shape_a_sample_as_in_a_dataset(tiles, path, fields, batch_size):
    fn = (lambda batch: batch) if batch_size else (lambda view: view.select(slice(None)))
    same = build(derive(tiles, fn, fields=fields, batch_size=batch_size), None, path, workers=1)
    assert list(same) == list(tiles.dataset(fields=fields).as_numpy_iterator())


def test_a_view_has_no_field_that_does_not_count(tiles, path):
    with pytest.raises(UsageError, match=r"no field 'meta\.n'"):
        build(derive(tiles, lambda view: [view.column("meta.n")], fields=["x"]), 1, path, workers=1)
    source = derive(tiles, lambda view: [view.column("x").sum() + view[0]], fields="x")
    assert list(build(source, None, path, workers=1)) == [3, 20, 106]


def test_each_stage_draws_numbers_of_its_own(tmp_path):
    def signal(_, rng):
        yield rng.random()

    def noise(_, rng):
        yield rng.random()

    def more_noise(_, rng):
        yield rng.random()

    first = build(for_each(["a"], signal), None, tmp_path / "first", workers=1)
    second = build(derive(first, noise), None, tmp_path / "second", workers=1)
    third = build(derive(second, more_noise), None, tmp_path / "third", workers=1)
    assert len({float(cache[0]) for cache in (first, second, third)}) == 3


def test_rng_args_and_a_list_of_rows(tiles, tmp_path):
    def noisy(batch, scale, rng, shift):
        return [{"y": x * scale + shift + rng.random()} for x in batch]

    def built(name, view, workers):
        source = derive(view, noisy, fields="x", batch_size=2)
        options = {"args": [2], "kwargs": {"shift": 1}, "workers": workers}
        return build(source, None, tmp_path / name, **options).column("y")

    whole = built("whole", tiles, 2)
    assert np.array_equal(np.floor(whole), tiles.column("x") * 2 + 1)
    assert np.array_equal(built("last", tiles.select(slice(4, None)), 1), whole[4:])


@pytest.mark.parametrize("fn", [lambda x: x[:-1], lambda x: [*x, 0], lambda x: None])
def test_the_wrong_number_of_rows_names_the_input(tiles, path, fn):
    with pytest.raises(SampleError, match=r"input 'a'.* rows? for a batch of 2"):
        build(derive(tiles, fn, fields="x", batch_size=2), None, path, workers=1)


def test_a_stale_error_names_the_upstream_and_its_inputs(tiles, path, tmp_path):
    build(doubled(tiles), None, path, workers=1)
    with pytest.raises(StaleCacheError, match=f"samples of input 'b' changed in {tiles.path}"):
        build(doubled(tiles_in(tmp_path / "tiles", offset=5)), None, path, workers=1)
    with pytest.raises(StaleCacheError, match="batch_size of derive changed from 2 to 3"):
        build(doubled(load(tiles.path), batch_size=3), None, path, workers=1)


def test_a_hit_reads_no_sample(tiles, path, monkeypatch):
    build(doubled(tiles), None, path, workers=1)
    for method in ("stacked", "sample"):
        monkeypatch.setattr(ArrayReader, method, lambda *_: pytest.fail("read"))
    assert len(build(doubled(load(tiles.path), batch_size=9), None, path, ignore="batch_size")) == 8


def test_a_field_derived_from_other_samples_is_refused(tiles, path, tmp_path):
    scores = build(doubled(tiles), None, path, workers=1)
    assert tiles.with_fields(score=scores)[7]["score"] == 46
    with pytest.raises(UsageError, match="derived from other samples of input 'b'"):
        tiles_in(tmp_path / "tiles", offset=5).with_fields(score=scores)


def test_so_is_a_selection_of_one(tiles, path, tmp_path):
    scores, picked = build(doubled(tiles), None, path, workers=1), [7, 3, 0]
    assert tiles.select(picked).with_fields(score=scores.select(picked))[0]["score"] == 46
    with pytest.raises(UsageError, match="another sample of input 'a' than sample 0"):
        tiles.select([0]).with_fields(score=scores.select([1]))
    scanned_again = tiles_in(tmp_path / "tiles", offset=5)
    picked = scanned_again.input_ids() == "b"
    with pytest.raises(UsageError, match="derived from other samples of input 'b'"):
        scanned_again.select(picked).with_fields(score=scores.select(picked))


def test_a_field_from_a_later_stage_lines_up(tiles, tmp_path):
    def shifted(batch):
        return {"x": batch + 1}

    second = build(
        derive(tiles, shifted, fields="x", batch_size=2), None, tmp_path / "2", workers=1
    )
    third = build(doubled(second), None, tmp_path / "3", workers=1)
    assert tiles.with_fields(y=third)[0]["y"] == 2


def test_a_view_is_grouped_by_input(tiles, path):
    source = derive(tiles.select([7, 0, 4, 1]), lambda view: [sum(view)], fields="x")
    sums = build(source, None, path, workers=1)
    assert dict(zip(sums.input_ids(), sums, strict=True)) == {"c": 43, "a": 1}


def test_two_caches_with_one_id_are_refused(tiles, tmp_path):
    with pytest.raises(UsageError, match="have an input 'a'"):
        doubled(concat([tiles, tiles_in(tmp_path / "other")]))


def test_a_cache_without_inputs_counts_as_runs(tmp_path):
    log = Log(tmp_path / "calls.log")

    def run(count):
        plain = build(indexed(lambda i: i), count, tmp_path / "plain", workers=1)
        source = derive(plain, lambda x: log.note(x[0]) or -x, batch_size=100)
        return build(source, None, tmp_path / "negated", workers=1, on_stale="rebuild")

    run(350)
    before = len(log.lines())
    assert list(run(450)) == [-i for i in range(450)]
    assert log.lines()[before:] == ["300", "400"]


def test_a_batch_is_dense_wherever_its_own_shapes_agree(path, tmp_path):
    with pytest.warns(MaterializeWarning, match="varies"):
        source = for_each([1, 2], lambda size: [np.ones(size)] * 2)
        ragged = build(source, None, tmp_path / "ragged", workers=1)
    sums = build(derive(ragged, lambda x: x.sum(axis=1), batch_size=2), None, path, workers=1)
    assert list(sums) == [1, 1, 2, 2]


def test_skips_parts_and_streams_work(tiles, tmp_path):
    def fussy(x):
        assert 10 not in x
        return x

    source = derive(tiles, fussy, fields="x", batch_size=2)
    with pytest.warns(MaterializeWarning, match="skipped"):
        assert build(source, None, tmp_path / "some", skip_errors=1, workers=1).skipped[0].id == "b"
    parts = [tmp_path / f"part {number}" for number in range(2)]
    for number, part in enumerate(parts):
        build(doubled(tiles), None, part, part=(number, 2), workers=1)
    merge(parts, tmp_path / "whole")
    assert list(build(doubled(tiles), None, tmp_path / "whole")) == list(2 * tiles.column("x"))
    with stream(doubled(tiles), 8, tmp_path / "live", workers=1) as live:
        assert sorted(live.dataset().take(8).as_numpy_iterator()) == list(2 * tiles.column("x"))


@pytest.mark.parametrize("behind", [0, 1])
def test_parts_derived_from_different_samples_are_not_merged(behind, tiles, tmp_path):
    parts, whole = [tmp_path / f"part {number}" for number in range(2)], tmp_path / "whole"

    def build_part(number, upstream):
        source = doubled(upstream)
        build(source, None, parts[number], part=(number, 2), on_stale="rebuild", workers=1)

    for number in range(2):
        build_part(number, tiles)
    newer = tiles_in(tmp_path / "newer", offset=100)
    build_part(1 - behind, newer)
    with pytest.raises(UsageError, match="derived from other samples of input 'b'"):
        merge(parts, whole)
    assert not whole.exists()

    # The remedy works for the part that holds the changed input, and for the one that does not.
    build_part(behind, newer)
    assert list(merge(parts, whole)) == list(2 * newer.column("x"))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda tiles: derive(tiles.path, len), "open a path with load"),
        (lambda tiles: derive(tiles, "len"), "a function second"),
        (lambda tiles: derive(tiles, len, batch_size=0), "batch_size"),
        (lambda tiles: derive(tiles, len, fields="y"), "no field 'y'"),
        (lambda tiles: build(derive(tiles, lambda view: view[0]), 1, workers=1), "batch_size="),
    ],
)
def test_mistakes_are_named(tiles, call, said):
    with pytest.raises(UsageError, match=said):
        call(tiles)


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """A listing of three GPUs, as the driver's own tool gives it. Nothing here runs on one."""
    tool = tmp_path / "bin" / "nvidia-smi"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\nfor n in 0 1 2; do echo "GPU $n: NVIDIA T4 (UUID: GPU-$n)"; done')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    return tool


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"devices": "all"}, ["0", "2"]),
        ({"devices": [0]}, ["2"]),
        ({"devices": [1, 0], "workers": 3}, ["0", "0", "2"]),
    ],
)
def test_each_worker_sees_one_gpu_and_loads_its_model_once(gpus, tiles, path, options, seen):
    log, models = Log(path.with_name("loads.log")), []

    def encode(x):
        if not models:
            models.append(log.note(os.environ["CUDA_VISIBLE_DEVICES"]))
        return x

    source = derive(tiles, encode, fields="x", batch_size=2)
    build(source, None, path, **options)
    assert sorted(log.lines()) == seen
    gpus.unlink()
    assert len(build(source, None, path, devices=[7])) == len(build(source, None, path)) == 8


@pytest.mark.parametrize(
    ("devices", "visible", "said"),
    [
        ([2], "2,0", r"GPU 2, .* numbered \[0, 1\]"),
        ("all", "", "sees none"),
        ("all", "5", "sees none"),
        ([-1], "0", "devices"),
        ("cuda", "0", "'all' or GPU numbers"),
    ],
)
def test_a_number_that_is_no_gpu_is_refused_first(gpus, path, monkeypatch, devices, visible, said):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(UsageError, match=said):
        build(lambda: 1 / 0, 1, path, devices=devices)


def test_a_source_never_leaves_the_gpu_in_silence(gpus, tmp_path):
    source = indexed(lambda i: "cuda" if os.environ.get("NO_SUCH_THING") else "cpu", 2)
    with pytest.warns(MaterializeWarning, match="workers see none. Pass devices="):
        build(source, None, tmp_path / "a", workers=2)
    build(source, None, tmp_path / "b", workers=1)
    with open(__file__) as file, pytest.raises(SourceError, match="devices= needs to send"):
        reader = (line for line in file)
        build(indexed(lambda i: reader and i), 1, tmp_path / "c", devices="all", version="1")
