"""`join` and `with_fields` give what a cache that stores those fields gives."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from materialize import CorruptCacheError, StaleCacheError, UsageError, build, concat, for_each
from tests.support.caches import in_ram
from tests.support.helpers import flip, plain
from tests.support.packs import new_mirror

pytestmark = pytest.mark.filterwarnings("ignore:The shape of field")

SLIDES = [3, 1, 4, 2]
TABLE = {
    "slide": [1, 2, 3, 4, 9],
    "label": [0, 1, 1, 0, 5],
    "patient": ["é", "b", "b", "c", "spare"],
    "genes": [[], [1.5], [2.5, 3.5], [4.5], []],
}
COUNT = sum(SLIDES)


def tiles_of(slide):
    for place in range(slide):
        yield {"id": 10 * slide + place, "image": np.full((4, 4), slide + place, np.uint8)}


def scores_of(slide):
    for tile in tiles_of(slide):
        yield {"mean": np.float32(tile["id"] / 2), "trace": np.arange(tile["id"] % 3)}


def all_of(slide):
    at = TABLE["slide"].index(slide)
    row = {name: TABLE[name][at] for name in ("label", "patient", "genes")}
    for tile, score in zip(tiles_of(slide), scores_of(slide), strict=True):
        yield {**tile, **row, "score": score, "twice": np.int16([tile["id"]] * 2)}


def made(function, path, slides=SLIDES, **options):
    return build(for_each(slides, function), None, path, workers=1, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@pytest.fixture(scope="module")
def tiles(folder):
    return made(tiles_of, folder / "tiles", shard_size=100, codecs={"image": "png"})


@pytest.fixture(scope="module")
def scores(folder):
    return made(
        scores_of, folder / "scores", format="hdf5", shard_size=50, codecs={"trace": "zlib"}
    )


@pytest.fixture(scope="module")
def stored(folder):
    return made(all_of, folder / "stored", shard_size=100)


def widened(tiles, scores):
    twice = np.int16(tiles.column("id"))[:, None].repeat(2, 1)
    return tiles.join(TABLE, on="slide").with_fields(score=scores, twice=twice)


@pytest.fixture(scope="module")
def wide(tiles, scores):
    return widened(tiles, scores)


VIEWS = {
    "whole": lambda cache: cache,
    "selected": lambda cache: cache.select([9, 0, 0, 4, 3, 7]),
    "a fold": lambda cache: cache.folds(2, by="patient")[0][0],
    "concat": lambda cache: concat([cache.select([5, 1]), cache]),
    "pickled": lambda cache: pickle.loads(pickle.dumps(cache)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_in_numpy(wide, stored, view):
    ours, theirs = view(wide), view(stored)
    assert plain(list(ours)) == plain(list(theirs)) == plain(ours[:])
    assert plain(ours[-1]) == plain(theirs[-1])
    assert plain(ours.gather([1, 0])["twice"]) == plain(theirs.gather([1, 0])["twice"])
    assert plain(ours.column("score.mean")) == plain(theirs.column("score.mean"))
    assert (ours.column("patient") == "b").tolist() == (theirs.column("patient") == "b").tolist()
    assert ours.element_spec == theirs.element_spec
    assert (ours.snapshot, repr(ours)) == (theirs.snapshot, repr(theirs))


def elements(dataset):
    return [plain([*map(np.asarray, tf.nest.flatten(one, True))]) for one in dataset]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4, "shuffle": True, "epochs": 2, "start": 1, "shard": (1, 2)},
        {"batch_size": 4, "balance": "label", "fields": ("id", "label", "label")},
        {"batch_size": 4, "pad_batches": True, "pad_to": {"genes": (2,)}, "in_memory": True},
        {"shuffle": True, "fields": ["patient", "score.trace"]},
    ],
    ids=str,
)
def test_in_the_graph(wide, stored, options):
    view = VIEWS["concat"]
    ours, theirs = (view(one).dataset(shuffle_seed=1, **options) for one in (wide, stored))
    assert ours.element_spec == theirs.element_spec
    assert elements(ours) == elements(theirs)


def assert_whole_samples(dataset, stored, ids):
    """For orders that depend on how the samples lie."""
    by_id = {sample["id"]: plain(sample) for sample in stored}
    samples = list(dataset.as_numpy_iterator())
    assert sorted(sample["id"] for sample in samples) == sorted(ids)
    assert plain(samples) == tuple(by_id[sample["id"]] for sample in samples)


def test_in_blocks(wide, stored):
    view = VIEWS["selected"](wide)
    assert_whole_samples(view.dataset(shuffle="blocks"), stored, view.column("id"))


@pytest.mark.parametrize("large", [False, True])
def test_in_many_shards(wide, stored, monkeypatch, large):
    monkeypatch.setattr("materialize.reading.mapped.FEW_FILES", 1)
    monkeypatch.setattr("materialize.reading.mapped._GROUP_ROWS", 3)
    if large:
        monkeypatch.setattr("materialize.reading.mapped.LARGE_SAMPLE_BYTES", 0)
    assert_whole_samples(wide.dataset(shuffle=True), stored, wide.column("id"))


@pytest.mark.parametrize("shuffle", [False, True])
def test_from_a_bucket(scores, stored, tmp_path, shuffle):
    packed = made(tiles_of, new_mirror(tmp_path / "packed"))
    view = widened(packed, in_ram(scores)).select([7, 8, 9, 1, 2, 3, 4])
    assert_whole_samples(view.dataset(shuffle=shuffle), stored, view.column("id"))
    options = {"batch_size": 3, "pad_batches": True, "start": 1, "epochs": 2}
    batches = view.dataset(shuffle=shuffle, fields=("id", "twice"), **options)
    for ids, twice, _ in batches.as_numpy_iterator():
        assert ids.tolist() == twice[:, 0].tolist()


def test_an_iterator_can_be_checkpointed(wide, tmp_path):
    batches = iter(wide.dataset(batch_size=2, shuffle=True, fields=("id", "score.mean", "label")))
    next(batches)
    checkpoint = tf.train.Checkpoint(batches=batches)
    saved = checkpoint.write(tmp_path / "checkpoint")
    rest = elements(batches)
    checkpoint.read(saved)
    assert elements(batches) == rest


def test_a_sample_that_repeats_may_get_different_values(tiles):
    view = tiles.select([2, 2, 0]).with_fields(turn=[0, 1, 2], side=["l", "r", "l"])
    assert [int(turn) for turn in view.dataset(fields="turn")] == [0, 1, 2]
    other = tiles.select([1]).with_fields(turn=np.array([7]), side=np.array(["r"]))
    assert concat([view, other]).column("side").tolist() == [b"l", b"r", b"l", b"r"]


def test_the_added_cache_may_have_added_fields(tiles, scores):
    view = tiles.with_fields(more=scores.join(TABLE, on="slide"))
    assert view[0]["more"]["patient"] == b"b"
    assert [int(label) for label in view.dataset(fields="more.label")] == [1] * 3 + [0] * 5 + [
        1
    ] * 2


def test_neither_the_callers_array_nor_a_batch_can_change_the_view(tiles):
    values, traces = np.zeros(COUNT), [np.zeros(1 + i % 2) for i in range(COUNT)]
    view = tiles.with_fields(value=values, trace=traces)
    values += 1
    traces[0] += 1
    view[0]["trace"][:] = 2
    assert (view[0]["value"], view[0]["trace"][0]) == (0, 0)


def test_a_source_that_reads_it_is_stale_once_a_label_changes(tiles, path):
    def source(labels):
        return tiles.join({"slide": SLIDES, "label": labels}, on="slide")

    build(source([0, 0, 0, 0]), None, path, workers=1)
    build(source([0, 0, 0, 0]), None, path, workers=1)
    with pytest.raises(StaleCacheError):
        build(source([0, 1, 0, 0]), None, path, workers=1)


@pytest.mark.parametrize(
    "ids",
    [
        [1.0, 2.0, 3.0, 4.0, np.nan],
        ["1", "2", "3", "4", None],
        ["1.0", "2.0", "3.0", "4.0", None],
        pd.array([1, 2, 3, 4, None], "Int64"),
        pd.Categorical([1, 2, 3, 4, 9]),
    ],
    ids=["floats", "text", "floats as text", "nullable", "categories"],
)
def test_a_pandas_table_as_it_was_loaded(tiles, ids):
    table = pd.DataFrame({"slide": ids, "grade": pd.Categorical(["lo", "hi", "hi", "lo", None])})
    table["age"] = pd.array([61, 62, 63, 64, None], "Int64")
    table["dose"] = np.float32([0.1, 0.2, 0.3, 0.4, np.nan])
    expected = plain({"grade": b"hi", "age": np.int64(63), "dose": np.float32(0.3), **tiles[0]})
    for given in (table, table.set_index("slide")[::-1]):
        assert plain(tiles.join(given, on="slide")[0]) == expected


def test_only_the_views_own_inputs_need_a_row(tiles):
    rows = [{"slide": 1, "label": 7}, {"slide": 2, "label": None}, {"slide": 2, "label": 0}]
    assert tiles.select(tiles.input_ids() == 1).join(rows, on="slide")[0]["label"] == 7


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"slide": [1, 2], "y": [0, 0]}, "column 'slide' has no row for input 3, nor for 1 more"),
        ({"slide": [*SLIDES, 4.0], "y": [0] * 5}, "column 'slide' has 2 rows for input 4"),
        ({"slide": SLIDES, "y": [0, np.nan, 0, 0]}, "column 'y', for input 1, is empty"),
        ({"slide": SLIDES, "y": [0, 0, "n/a", 0]}, "column 'y', for input 4, is string"),
        ({"slide": SLIDES, "y": [0, 0, 0, 2**70]}, "column 'y', for input 2, .*64 bits"),
        ({"slide": SLIDES, "y": pd.date_range("2020", periods=4)}, "'y', for input 3, .*Timestamp"),
        ({"slide": SLIDES, "id": SLIDES}, "have a field 'id' already"),
        ({"slide": SLIDES, 0: SLIDES}, "column 0 is not text"),
        ({"slide": SLIDES}, "no column besides"),
        ({"slide": SLIDES, "y": [0]}, "differ in length"),
        ({"Slide": SLIDES, "y": SLIDES}, r"no column 'slide'. It has \['Slide', 'y'\]"),
        ("labels.csv", "takes a pandas, Polars or Arrow table.*got a str"),
    ],
)
def test_a_bad_table(tiles, table, message):
    with pytest.raises(UsageError, match=message):
        tiles.join(table, on="slide")


def one_tile(_):
    yield {"x": 0}


def test_an_id_that_a_float_has_rounded_is_no_match(path):
    cache = made(one_tile, path, [2**53])
    with pytest.raises(UsageError, match=f"no row for input {2**53}"):
        cache.join({"slide": [float(2**53 + 1)], "y": [0]}, on="slide")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros(4), "has 4 rows, and needs a row for each of 10 samples"),
        (0.5, "is a single value"),
        ([0] * 9 + [None], "Row 9 of field 'y' .*None"),
        (np.ma.masked_equal(np.arange(COUNT), 1), "mask would be lost"),
    ],
)
def test_a_bad_array(tiles, values, message):
    with pytest.raises(UsageError, match=message):
        tiles.with_fields(y=values)


def test_samples_must_be_dicts_and_have_inputs_to_join(path, tmp_path):
    with pytest.raises(UsageError, match="need samples that are dicts"):
        build([(1, 2)], None, path).with_fields(y=[0])
    with pytest.raises(UsageError, match="not built from for_each"):
        build([{"x": 1}], None, tmp_path / "b").join(TABLE, on="slide")


def test_a_cache_that_does_not_line_up(tiles, scores, path):
    with pytest.raises(UsageError, match="has 9 samples, and this has 10"):
        tiles.with_fields(score=scores.select(slice(9)))
    with pytest.raises(UsageError, match="its sample 3 is of input 2, and not of 1"):
        tiles.with_fields(score=made(scores_of, path, [3, 2, 4, 1]))


def test_concat_needs_the_same_added_fields(tiles):
    ints, floats = (tiles.with_fields(y=np.zeros(COUNT, dtype)) for dtype in (int, float))
    with pytest.raises(UsageError, match="only some were given 'y'"):
        concat([tiles, ints])
    with pytest.raises(UsageError, match=r"'y' is .*int64.* and .*float64"):
        concat([ints, floats])


def test_the_added_cache_is_checked_and_never_swapped(tiles, path):
    view = tiles.with_fields(score=made(scores_of, path))
    flip(next(path.glob("*.data-00000*")), 0)
    with pytest.raises(CorruptCacheError):
        view.verify()
    with pytest.raises(CorruptCacheError):
        view.column("score.mean")
    shutil.rmtree(path)
    made(scores_of, path, SLIDES[::-1])
    for read in (view.dataset, lambda: list(view), lambda: view[0]):
        with pytest.raises(StaleCacheError):
            read()


def test_it_is_no_snapshot_of_its_cache_to_tag(wide):
    with pytest.raises(UsageError, match="A view is not stored"):
        wide.tag("week-1")
