"""A cache that a second source reads."""

import functools
import os
import shutil

import pytest

from materialize import StaleCacheError, build, for_each, indexed, load
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.maintenance.history import delete_tag
from materialize.storage.places import open_store
from tests.support.cohort import Calls, make, slides_in, table


def note():
    Calls(os.environ["STAGE_CALLS"]).note("x")


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """Whether the second stage has run since the last call."""
    monkeypatch.setenv("STAGE_CALLS", str(tmp_path / "stage.log"))
    (tmp_path / "stage.log").touch()
    return lambda: bool(Calls(tmp_path / "stage.log").taken())


def second(source, path, **options):
    return build(source, None, path, **{"workers": 1, **options})


def looping(tiles):
    def source():
        note()
        yield from tiles

    return source


def tile(number, tiles):
    note()
    return tiles[number]


HOLDERS = {
    "a variable": lambda tiles, path: second(looping(tiles), path),
    "an argument": lambda tiles, path: second(indexed(tile, len(tiles)), path, args=(tiles,)),
    "workers": lambda tiles, path: second(
        indexed(tile, len(tiles)), path, args=(tiles,), workers=2
    ),
    "the source itself": second,
}


@pytest.mark.parametrize("stage", HOLDERS.values(), ids=HOLDERS)
def test_one_that_the_source_holds_counts_by_its_samples(stage, path, tmp_path, ran):
    tiles = make(table("ab"), tmp_path / "tiles")
    stage(tiles.select([0, 5]), path)
    ran()
    elsewhere = convert(tiles.path, tmp_path / "elsewhere", "hdf5", {"noise": "zlib"})
    tiles = make(table("ac"), tiles.path, on_stale="rebuild")
    assert slides_in(stage(elsewhere.select([0, 5]), path)) == "ab" and not ran()
    for other in (tiles.select([0, 5]), elsewhere.select([0, 4])):
        with pytest.raises(StaleCacheError) as stale:
            stage(other, path)
        assert "_reader" not in str(stale.value)


def test_ignoring_its_insides_hides_nothing(path, tmp_path, ran):
    second(looping(make(table("ab"), tmp_path / "ab")), path, ignore=["tiles._reader"])
    with pytest.raises(StaleCacheError):
        second(looping(make(table("ac"), tmp_path / "ac")), path, ignore=["tiles._reader"])


def test_a_view_that_is_stale_says_so(path, tmp_path, ran):
    view = make(table("ab"), tmp_path / "tiles").select([5])
    make(table("ac"), tmp_path / "tiles", on_stale="rebuild", seed=1)
    with pytest.raises(StaleCacheError, match="replaced since it was opened"):
        second(looping(view), path, version="1")


def loading(place, local=None):
    note()
    yield from load(place, local=local)


def building(place):
    note()
    yield from make(table(os.environ["SLIDES"]), place)


@functools.cache
def memo(place):
    return load(place)


def remembering(place):
    note()
    yield from (memo(place)[number] for number in range(6))


@pytest.mark.parametrize("where", ["a folder", "a hidden folder", "a URL"])
@pytest.mark.parametrize("how", ["load", "local", "memo"])
def test_one_that_the_source_opens_counts_by_its_samples(
    where, how, path, tmp_path, ran, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "hidden"))
    place = {
        "a folder": str(tmp_path / "tiles"),
        "a hidden folder": str(tmp_path / "hidden" / "tiles"),
        "a URL": f"ram://second-stage-{how}",
    }[where]
    args = (place, str(tmp_path / "local")) if how == "local" else (place,)
    source = remembering if how == "memo" else loading
    copy(make(table("ab"), tmp_path / "ab").path, place)
    if how == "memo":
        memo(place)
    second(source, path, args=args)
    assert ran()
    convert(place, place, "hdf5")
    assert slides_in(second(source, path, args=args)) == "aaabbb" and not ran()
    copy(make(table("ac"), tmp_path / "ac").path, place, overwrite=True)
    with pytest.raises(StaleCacheError, match=r"the cache .*, which the source reads, changed"):
        second(source, path, args=args)


def test_one_that_the_source_builds_and_one_that_is_gone(path, tmp_path, ran, monkeypatch):
    monkeypatch.setenv("SLIDES", "ab")
    place = make(table("ab"), tmp_path / "tiles").path
    second(building, path, args=(place,))
    assert ran()
    convert(place, place, "hdf5")
    second(building, path, args=(place,))
    make(table("abc"), place)
    with pytest.raises(StaleCacheError, match="the cache"):
        second(building, path, args=(place,))
    second(building, path, args=(place,), ignore=[str(place)])
    shutil.rmtree(place)
    second(building, path, args=(place,))
    assert not ran()


def at_tag(place):
    note()
    yield from load(place, at="week")


def test_one_that_is_opened_at_a_tag_counts_by_that_tag(path, tmp_path, ran):
    place = tmp_path / "tiles"
    make(table("ab"), place).tag("week")
    second(at_tag, path, args=(place,))
    assert ran()
    newer = make(table("abc"), place)
    second(at_tag, path, args=(place,))
    assert not ran()
    delete_tag(open_store(place), "week")
    newer.tag("week")
    with pytest.raises(StaleCacheError, match="the cache"):
        second(at_tag, path, args=(place,))


def one(_):
    yield 1


def ids_in(place):
    yield from load(place).input_ids()


def test_its_input_ids_count_if_the_source_asks_for_them(tmp_path):
    def stages(names):
        tiles = second(for_each(names, one), tmp_path / "tiles", on_stale="rebuild")

        def held():
            yield from tiles.input_ids()

        return [
            list(second(held, tmp_path / "held", on_stale="rebuild")),
            list(second(ids_in, tmp_path / "opened", args=(tiles.path,), on_stale="rebuild")),
        ]

    assert stages(["a"]) == [[b"a"]] * 2
    assert stages(["b"]) == [[b"b"]] * 2
