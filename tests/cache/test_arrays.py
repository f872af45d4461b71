"""`cache[i]`, `__getitems__`, `gather` and `column`."""

import collections
import contextlib
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from materialize import CorruptCacheError, StaleCacheError, UsageError, build, load
from materialize.cache import view as views
from materialize.maintenance.catalog import is_being_read
from materialize.maintenance.copy import copy
from materialize.storage import access, block, verify
from materialize.storage.table import GUARD, SHAPE, SIZE, START, Columns, guards
from tests.cache.conftest import built
from tests.cache.samples import COUNT, expected, sample
from tests.support.helpers import ROOT, flip, plain, run_python

PICKS = [41, 3, 59, 3, 0, 17]
Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture
def as_if_large(monkeypatch):
    """Opening a large cache checks only the sizes of its files."""
    monkeypatch.setattr(verify, "_SMALL_CACHE_BYTES", 0)


@pytest.fixture(params=["mapped", "larger than memory"])
def held(request, monkeypatch):
    """Every reader holds its files from its first read, as a loader's soon does."""
    monkeypatch.setattr(views, "_MANY_SAMPLES", -1)
    if request.param != "mapped":
        monkeypatch.setattr(access, "memory_bytes", lambda: 1000)
    return request.param


def test_samples_are_the_same_however_they_are_read(cache, held):
    cache = load(cache.path)
    assert len(list(cache.path.glob("*.rows"))) > 2
    assert plain([cache[i] for i in range(COUNT)]) == plain(list(cache)) == expected(range(COUNT))
    assert plain(cache.__getitems__(PICKS)) == expected(PICKS)
    assert plain(cache[50:20:-7]) == expected(range(50, 20, -7))
    assert plain([cache[-1], cache[np.uint8(2)]]) == expected([59, 2])
    assert cache[3:3] == []
    assert type(cache[1]["id"]) is np.int64 and type(cache[1]["patient"]) is bytes


def test_samples_can_be_changed_in_place(cache, held):
    cache = load(cache.path)
    cache[1]["image"][:] = 9
    first, second = cache.__getitems__([1, 1])
    first["image"] += 1
    first["boxes"] += 1
    assert plain([second, cache[1]]) == expected([1, 1])


def test_gather_stacks_each_field(cache):
    batch, samples = cache.gather(PICKS), [sample(i) for i in PICKS]
    for name in ("id", "image", "label"):
        assert plain(batch[name]) == plain(np.stack([one[name] for one in samples]))
    assert batch["patient"].tolist() == [one["patient"] for one in samples]
    assert plain(list(batch["boxes"])) == plain([one["boxes"] for one in samples])
    assert batch["notes"]["words"].tolist() == [one["notes"]["words"].tolist() for one in samples]
    assert batch["notes"]["none"].shape == (6, 0, 2)
    assert cache.gather([])["image"].shape == (0, 4, 4, 3)
    assert cache.gather(np.arange(COUNT) > 57)["id"].tolist() == [58, 59]
    assert cache.gather([1, 1])["boxes"].shape == (2,)


@pytest.mark.parametrize(
    "value",
    [
        np.bool_(True),
        np.arange(3).astype(ml_dtypes.bfloat16),
        np.complex64(1j),
        b"",
        Pair(np.int8(1), ((), {"a": np.float16(2)})),
    ],
    ids=["bool", "bfloat16", "complex", "empty text", "nested"],
)
def test_every_dtype_and_structure(value, path):
    cache = build([value] * 3, None, path, workers=1)
    assert plain(cache[:]) == plain(list(cache)) == plain([value] * 3)
    assert type(cache[0]) is type(next(iter(cache)))
    if not isinstance(value, tuple):
        assert plain(list(cache.column("value"))) == plain([value] * 3)


@pytest.mark.parametrize("picks", [range(COUNT), PICKS, [59, 40], range(59, 0, -2)], ids=str)
@pytest.mark.parametrize("longest_read", [4 << 20, 10])
def test_a_column_is_that_field_of_gather(cache, picks, longest_read, monkeypatch):
    monkeypatch.setattr(block, "_LONGEST_RUN_BYTES", longest_read)
    view, batch = cache.select(picks), cache.gather(picks)
    for name in ("id", "image", "label", "patient"):
        assert plain(view.column(name)) == plain(batch[name])
    assert plain(list(view.column("boxes"))) == plain(list(batch["boxes"]))
    assert plain(view.column("notes.words")) == plain(batch["notes"]["words"])


def test_a_column_of_a_nest_is_that_nest(cache, path):
    assert plain(cache.select(PICKS).column("notes")) == plain(cache.gather(PICKS)["notes"])
    steps = [{"obs": {"arm": Pair(i, -i), "a.b": 1}, "obs2": 0} for i in range(3)]
    nested = build(steps, None, path, workers=1)
    assert plain(nested.column("obs.arm")) == plain(nested.gather(slice(3))["obs"]["arm"])
    assert nested.column("obs")["arm"].y.tolist() == [0, -1, -2]
    with pytest.raises(UsageError, match=r"not one field.*obs\.arm\.x"):
        nested.split([0.5, 0.5], by="obs")


def test_indices_of_several_dimensions_gather_windows(cache):
    grid = np.array([0, 30, -4])[:, None] + np.arange(4)
    windows = cache.select(slice(None, None, -1)).gather(grid)
    assert windows["id"].tolist() == (59 - grid % COUNT).tolist()
    assert windows["image"].shape == (3, 4, 4, 4, 3)
    assert plain(windows["boxes"][1, 0]) == plain(sample(29)["boxes"])
    assert (windows["patient"] == "p0").sum(1).tolist() == [0, 0, 3]
    assert cache.gather([[[1], [2]]])["id"].tolist() == [[[1], [2]]]
    assert cache.gather(np.zeros((0, 4), int))["image"].shape == (0, 4, 4, 4, 3)
    for wrong in ([[1], [1, 2]], [[True] * COUNT], [[0.5]], [[COUNT]]):
        with pytest.raises(UsageError):
            cache.gather(wrong)


def test_a_column_of_many_rows(path):
    batches = [(np.arange(i, i + 5000), np.ones((5000, 2))) for i in (0, 5000)]
    cache = build(batches, None, path, batched=True, workers=1)
    assert cache.column(0).tolist() == cache.column("0").tolist() == [*range(10_000)]
    picks = [*range(9999, 8500, -1), *range(100)]
    assert cache.select(picks).column(0).tolist() == picks


@pytest.mark.parametrize("name", ["lable", "note", "notes.", "value", 0, None, True, ["id"]])
def test_an_unknown_field_is_refused(cache, name):
    with pytest.raises(UsageError, match=r"no field .*notes\.words"):
        cache.column(name)


def test_a_column_reads_no_other_field(path, as_if_large):
    cache = built(path)
    for file in path.glob("*.data-*"):
        if not file.name.endswith("00003-of-00007"):
            file.unlink()
    assert cache.column("label").sum() == 6


DAMAGE = [
    lambda file: flip(file, 5),
    lambda file: file.write_bytes(b"x"),
    lambda file: file.write_bytes(b""),
    Path.unlink,
]
READS = {
    "item": lambda cache: [cache[i] for i in range(len(cache))],
    "batch": lambda cache: cache.__getitems__(range(len(cache))),
    "gather": lambda cache: cache.gather(slice(None)),
    "view": lambda cache: list(cache.select(slice(None, None, -1))),
    "column": lambda cache: [cache.column(name) for name in ("id", "patient", "boxes")],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("count", [6, 20], ids=["row by row", "in a run"])
def test_every_way_of_reading_checks_what_it_reads(read, count, path, as_if_large, held):
    cache = built(path, count, shard_size="1MB")
    for pattern in ("*.rows", "*.data-00000-*", "*.data-00001-*", "*.data-00006-*"):
        (file,) = path.glob(pattern)
        saved = file.read_bytes()
        for damage in DAMAGE:
            damage(file)
            with pytest.raises(CorruptCacheError, match=file.name):
                read(cache)
            file.write_bytes(saved)
            read(cache)


def test_reading_follows_an_extension_and_refuses_a_replacement(path):
    view = built(path, 5).select([4, 0])
    before = set(path.iterdir())
    built(path, 30)
    assert not before <= set(path.iterdir())
    assert view.gather([0, 1])["id"].tolist() == view.column("id").tolist() == [4, 0]
    built(path, 30, first=7, on_stale="rebuild")
    for read in (*READS.values(), list, type(view).verify):
        with pytest.raises(StaleCacheError, match="replaced"):
            read(view)


@pytest.mark.parametrize("read", ["item", "gather"])
def test_a_cache_is_in_use_once_it_is_read_in_earnest(path, read):
    cache = built(path)
    READS[read](cache)
    assert not is_being_read(path)
    for _ in range(17):
        READS[read](cache)
    assert is_being_read(path)
    del cache
    assert not is_being_read(path)


def test_a_loader_keeps_its_files_through_an_extension_but_not_a_rebuild(path):
    cache = built(path, 5)
    cache.__getitems__([0])
    before = set(path.iterdir())
    built(path, 30)
    assert before <= set(path.iterdir()) and plain(cache.__getitems__([4])) == expected([4])
    cache = load(path)
    cache.__getitems__([0])
    built(path, 30, first=7, on_stale="rebuild")
    with pytest.raises(StaleCacheError):
        cache.__getitems__([4])


def test_only_a_cache_that_fits_in_memory_is_mapped(path, held):
    def mapped():
        return [one for one in psutil.Process().memory_maps() if f"{path}/shard" in one.path]

    cache = built(path, 5)
    sample = cache[1]
    assert any(".data-" in one.path for one in mapped()) == (held == "mapped")
    del cache
    assert not mapped() and plain([sample]) == expected([1])


def test_reading_leaves_no_file_open_and_suits_threads(cache, held):
    cache = load(cache.path)
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        assert plain(list(pool.map(cache.__getitem__, PICKS * 20))) == expected(PICKS * 20)
    cache.gather(PICKS)
    cache.column("id")
    assert psutil.Process().num_fds() <= before


def test_a_view_is_read_in_another_process_without_tensorflow(cache, tmp_path):
    view = cache.select(PICKS)
    view.__getitems__([0])
    (tmp_path / "view").write_bytes(pickle.dumps(view))
    code = """if True:
        import pickle, sys
        sys.modules["tensorflow"] = None
        view = pickle.loads(open(sys.argv[1], "rb").read())
        assert len(view.split([0.5, 0.5])[0].__getitems__([0, 1])) == 2
        print(view.column("id").tolist(), view.gather([0])["id"], len(list(view)))
    """
    assert run_python("-c", code, tmp_path / "view") == f"{PICKS} [41] 6\n"


def test_encoded_fields_come_decoded(path, held):
    codecs = {"image": "png", "boxes": "float16", "patient": "zlib", "notes.words": "zstd"}
    view = built(path, codecs={**codecs, "label": "zlib"}).select(PICKS)
    assert plain(list(view)) == plain([view[i] for i in range(6)]) == expected(PICKS)
    assert view.column("label").tolist() == [0, 0, 0, 0, 1, 0]
    assert view.column("patient").tolist() == [sample(i)["patient"] for i in PICKS]
    assert plain(view.gather([0])["image"]) == plain(sample(41)["image"][None])


def test_a_view_follows_a_change_of_exact_codecs(path):
    view = built(path).select(PICKS)
    built(path, codecs={"image": "zlib", "id": "zlib"})
    assert plain(view[:]) == expected(PICKS)


def test_a_remote_cache(cache):
    copy(cache.path, url := f"ram://arrays-{cache.format}")
    remote = load(url).select(PICKS)
    assert plain(list(remote)) == plain(remote[:]) == expected(PICKS)
    assert remote.column("id").tolist() == PICKS
    assert load(url).column("patient").tolist() == cache.column("patient").tolist()


@pytest.mark.parametrize("name", ["v1-tf", "v1-hdf5", "v1-window"])
def test_a_released_cache(name, path):
    cache = load(shutil.copytree(ROOT / "tests/release/caches" / name, path))
    samples = list(cache)
    assert plain(list(cache.select([1, 0]))) == plain([samples[1], samples[0]])
    assert cache.column(1).tolist() == [label for _, label, _ in samples]
    assert cache.gather([-1])[0]["name/é"][0] == samples[-1][0]["name/é"]


@pytest.mark.parametrize("column", [START, SIZE, SHAPE])
@pytest.mark.parametrize("value", [-1, 7, 2**40, 2**63 - 1])
def test_a_forged_row_table_gives_an_error_or_the_right_value(
    column, value, path, as_if_large, held
):
    """The forger has mended the guards, so only the reader's own bounds are left."""
    cache = built(path, 3)
    (shard,) = cache._manifest.shards
    right = {name: plain(list(cache.column(name))) for name in ("id", "patient", "boxes")}
    columns = Columns(cache._schema)
    table = np.fromfile(path / shard.table, np.int64).reshape(3, -1)
    for field in columns.of:
        table[1, field][column : column + 1] = value
    table[:, GUARD] = guards(table, shard.salt, 0)
    table.tofile(path / shard.table)
    for name, values in right.items():
        with contextlib.suppress(CorruptCacheError):
            assert plain(list(cache.column(name))) == values
    for read in (lambda: [cache[1]], lambda: cache[1:2]):
        with contextlib.suppress(CorruptCacheError):
            assert plain(read()) == expected([1])
