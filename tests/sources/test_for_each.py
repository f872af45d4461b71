import collections
import itertools
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from materialize import (
    MaterializeWarning,
    SourceError,
    StaleCacheError,
    UsageError,
    build,
    for_each,
    indexed,
    load,
    stream,
)
from materialize.sources import for_each as for_each_module
from tests.support.cohort import crops_of, make, samples, slides_in, table
from tests.support.helpers import contents, wait_for


def test_any_worker_count_gives_the_same_files(tmp_path, format):
    slides = [{"id": f"s{i}", "label": i % 2, "crops": i % 4} for i in range(30)]
    for workers in (1, 2):
        cache = make(
            slides, tmp_path / str(workers), workers=workers, format=format, shard_size=400
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    expected = [slide["id"] for slide in slides for _ in range(slide["crops"])]
    assert list(cache.input_ids()) == [name.decode() for name in cache.column("slide")] == expected
    assert len(np.unique(cache.column("noise"))) == 4 * len(expected)


def test_an_input_is_seeded_by_its_id_and_the_seed_and_not_by_its_place(tmp_path):
    def noise_of(name, slides, **options):
        cache = make(slides, tmp_path / name, **options)
        return cache.column("noise")[cache.input_ids() == "b"].tolist()

    alone = noise_of("alone", table("b"))
    assert alone == noise_of("among", table("acb", label=1))
    assert alone != noise_of("seeded", table("b"), seed=1)


def test_n_cuts_inside_an_input_and_the_cache_extends(path, tmp_path, calls):
    assert slides_in(make(table("abcd"), path, 4)) == "aaab"
    calls.taken()
    assert samples(make(table("abcd"), path)) == samples(make(table("abcd"), tmp_path / "once"))
    with pytest.warns(MaterializeWarning, match="ended after 12"):
        make(table("abcd"), path, 20)


def test_an_endless_input_is_left_once_n_is_reached(path):
    def endless(name):
        for number in itertools.count():
            time.sleep(0.001)
            yield number

    assert list(build(for_each(["a"], endless), 5, path, workers=1)) == [0, 1, 2, 3, 4]


Row = collections.namedtuple("Row", "name size")


def sizes(row):
    yield row["size"] if isinstance(row, dict) else row.size


@pytest.mark.parametrize(
    ("inputs", "id", "expected"),
    [
        (pd.DataFrame({"name": ["a", "b"], "size": [5, 6]}), "name", ["a", "b"]),
        (pd.DataFrame({"name": [7, 8], "size": [5, 6]}).set_index("name"), "name", [7, 8]),
        ([Row("a", 5), Row("b", 6)], "name", ["a", "b"]),
        (iter([Row("a", 5), Row("b", 6)]), lambda row: (row.name, row.size), ["a/5", "b/6"]),
    ],
)
def test_kinds_of_table(path, inputs, id, expected):
    cache = build(for_each(inputs, sizes, id=id), None, path, workers=1)
    assert (list(cache), cache.input_ids().tolist()) == ([5, 6], expected)


def test_without_an_id_the_value_names_an_input(tmp_path):
    def once(value, scale=1):
        return [scale]

    def ids(inputs):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        cache = build(for_each(inputs, once), None, path, workers=1, kwargs={"scale": 2})
        assert set(cache) == {2}
        return cache.input_ids().tolist()

    assert ids([Path("a.svs"), "b.svs"]) == ["a.svs", "b.svs"]
    assert ids(np.arange(2)) == [0, 1]
    assert [name.split(" #")[0] for name in ids([{"a": "x", "b": 1}, ("y", 2)])] == ["x 1", "y 2"]


def test_batches_are_split(path):
    source = for_each([2, 3], lambda size: (np.full(size, size) for _ in range(2)))
    cache = build(source, None, path, batched=True, workers=1)
    assert list(cache) == cache.input_ids().tolist() == [2] * 4 + [3] * 6


def test_a_function_that_returns_for_each_is_followed_input_by_input(path, calls):
    def cohort(ids):
        return for_each(table(ids), crops_of, id="id")

    build(cohort, None, path, args=("ab",), workers=1)
    calls.taken()
    assert slides_in(build(cohort, None, path, args=("acb",), workers=1)) == "aaacccbbb"
    assert calls.taken() == "c"


def test_views_carry_their_inputs(path):
    cache = make(table("abcdefgh"), path)
    for side in cache.split([0.5, 0.5], by=cache.input_ids(), seed=1):
        assert set(collections.Counter(side.input_ids()).values()) == {3}
        assert "".join(side.input_ids()) == slides_in(side)
    with pytest.raises(UsageError, match="not built from for_each"):
        build([1], 1, path.with_name("list")).input_ids()


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (table("aba"), {"id": "id"}, "Inputs 0 and 2 have the same id, 'a'"),
        (table("aba"), {}, "Inputs 0 and 2 have the same id"),
        (["x", "x"], {}, "same id, 'x'"),
        (table("ab"), {"id": "name"}, "no such column. It has .'id', 'label'"),
        (table("ab"), {"files": "path"}, "files='path'.*no such column"),
        (table("ab"), {"files": "label"}, "must give a path"),
        (pd.DataFrame({"id": [1]}).iterrows(), {"id": "id"}, "Pass the data frame itself"),
        (["x"], {"id": "name"}, "Pass a function"),
        (table("ab"), {"id": lambda row: row["name"]}, "KeyError"),
        (table("ab"), {"id": lambda row: object()}, "text or a whole number"),
        (pd.DataFrame({"id": [1, None]}), {"id": "id"}, "Input 1 has no id"),
        (pd.DataFrame([[1, 2]], columns=["id", "id"]), {}, "two columns named 'id'"),
        ([], {}, "no inputs"),
        ({"a", "b"}, {}, "with an order"),
        ("slides/", {}, "with an order"),
        (itertools.count(), {}, "up to 50 inputs"),
    ],
)
def test_bad_inputs_are_refused_before_anything_runs(path, monkeypatch, inputs, options, message):
    monkeypatch.setattr(for_each_module, "MAX_INPUTS", 50)
    with pytest.raises(UsageError, match=message):
        build(for_each(inputs, crops_of, **options), None, path)
    assert not path.exists()


@pytest.mark.parametrize(
    "sample",
    [(np.zeros(3), 1), {"x": 1}, np.zeros((2, 2)), "text", 1, None, pd.DataFrame({"x": [1, 2]})],
)
def test_a_function_that_returns_one_sample_is_told_to_yield(path, sample):
    with pytest.raises(UsageError, match=r"input 'a'.*`yield` in place of `return`"):
        build(for_each(["a"], lambda _: sample), None, path, workers=1)


def test_such_a_mistake_is_not_skipped(path):
    with pytest.raises(UsageError, match="yield"):
        build(for_each(["a", "b"], lambda _: (1, 2)), None, path, skip_errors=5, workers=1)


def test_an_error_names_the_input_and_mending_the_table_loses_nothing(path, calls, monkeypatch):
    monkeypatch.setenv("FAIL", "c=raise")
    with pytest.raises(SourceError, match=r"(?s)input 'c': OSError: not a TIFF.*skip_errors="):
        make(table("abcd"), path)
    calls.taken()
    assert slides_in(make(table("dab"), path)) == "dddaaabbb"
    assert calls.taken() == "d"


def test_none_from_an_indexed_function_is_no_sample(tmp_path):
    source = indexed(lambda i: None if i % 3 or i < 30 else i)
    for workers in (1, 2):
        for n in (2, 5):
            cache = build(source, n, tmp_path / str(workers), workers=workers)
        assert list(cache) == [30, 33, 36, 39, 42]
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


def test_a_stream_serves_samples_before_their_input_ends(path, tmp_path):
    gate = tmp_path / "gate"

    def gated(name):
        yield from range(4)
        wait_for(gate.exists)
        yield 4

    with stream(for_each(["a"], gated), None, path, workers=1, min_samples=4) as live:
        assert {int(sample) for sample in live.dataset().take(8)} == {0, 1, 2, 3}
        gate.touch()
        assert list(live.wait()) == [0, 1, 2, 3, 4]


def test_each_pass_of_a_refreshing_window_draws_afresh(path):
    first = make(table("ab"), path).column("noise")
    source = for_each(table("ab"), crops_of, id="id")
    with stream(source, 12, path, refresh=True, workers=1) as live:
        wait_for(lambda: live.stats().made > 30)
    window = load(path)
    assert collections.Counter(window.input_ids()) == {"a": 6, "b": 6}
    assert "".join(window.input_ids()) == slides_in(window)
    assert len(np.unique(np.concatenate([first, window.column("noise")]))) == 4 * 18


def test_errors_about_ordered_generators_offer_for_each(path):
    def walk():
        yield 1

    for option in ({"workers": 2}, {"skip_errors": 1}, {"sample_timeout": 5}, {"part": (0, 2)}):
        for source in (walk, lambda: walk()):
            with pytest.raises(UsageError, match=rf"{next(iter(option))}=.*for_each\(inputs, fn\)"):
                build(source, 1, path, **option)


def test_the_progress_line_of_an_update_tells_made_from_kept(path, capsys):
    make(table("abcd"), path, progress=None)
    assert "kept" not in capsys.readouterr().err
    make(table("axbcd"), path, progress=None, on_stale="rebuild")
    assert "3 made, 12 kept" in capsys.readouterr().err


class Windows:
    """Like many a PyTorch dataset, it takes any index."""

    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.start + index


def test_the_function_may_return_a_map_style_dataset(path):
    assert list(build(for_each([10, 20], Windows), None, path, workers=1)) == [10, 11, 20, 21]


@pytest.mark.parametrize("column", ["image", "label"])
def test_files_may_be_several_columns(column, path, tmp_path):
    rows = [{name: tmp_path / f"{id}.{name}" for name in ("image", "label")} for id in "ab"]
    for row in rows:
        for file in row.values():
            file.write_text("1")
    source = for_each(rows, lambda row: [1], id=lambda r: r["image"].stem, files=["image", "label"])
    build(source, None, path, workers=1)
    rows[1][column].write_text("2")
    with pytest.raises(StaleCacheError, match="'b'"):
        build(source, None, path, workers=1)
