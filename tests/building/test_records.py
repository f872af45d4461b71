"""Whatever keeps, moves, borrows or merges samples takes along what they were made from."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

from materialize import MaterializeWarning, SourceError, StaleCacheError, build, for_each, merge
from materialize.maintenance.copy import copy
from materialize.storage.table import item_at
from tests.support import cohort
from tests.support.helpers import Log, flip, run_python, write_script

pytestmark = pytest.mark.filterwarnings("ignore:.* skipped in the cache")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, calls):
    monkeypatch.chdir(tmp_path)
    for name in [*"abcd", "weights"]:
        write(name, "old")
    weights.cache_clear()


def write(name, text):
    Path(f"{name}.txt").write_text(text)


def text_of(name):
    """$BEFORE_a is a command that runs before input "a" is read."""
    Log(os.environ["CALLS"]).note(name)
    if command := os.environ.get(f"BEFORE_{name}"):
        subprocess.run(command, shell=True, check=True)
    text = Path(f"{name}.txt").read_text()
    if text == "bad":
        raise OSError("not a TIFF file")
    if text == "fatal":
        cohort.fail("crash")
    if text:
        yield text


def make(path, names="abcd", listed=False, **options):
    source = for_each(list(names), text_of, files="{}.txt".format if listed else None)
    cache = build(source, None, path, **{"workers": 1, "progress": False} | options)
    return [bytes(sample).decode() for sample in cache]


def update(path, names="abcd", **options):
    return make(path, names, on_stale="rebuild", **options)


@functools.cache
def weights():
    return Path("weights.txt").read_text()


def weighted(number):
    yield weights()


@pytest.mark.parametrize("workers", [1, 2])
def test_what_a_memo_read_in_a_rehearsal_counts(path, workers):
    # A module that workers import keeps its memo from one copy of the source to the next.
    build(for_each(range(30), weighted), None, path, workers=workers)
    write("weights", "new")
    for count in (30, 32):
        weights.cache_clear()
        with pytest.raises(StaleCacheError, match=r"weights\.txt"):
            build(for_each(range(count), weighted), None, path, workers=workers)


@pytest.mark.parametrize("listed", [False, True])
def test_a_file_stays_watched_after_a_failed_update_is_undone(path, calls, listed):
    make(path, listed=listed)
    write("b", "bad")
    with pytest.raises(SourceError):
        update(path, listed=listed)
    write("b", "old")
    write("d", "new")
    calls.taken()
    assert update(path, listed=listed) == ["old", "old", "old", "new"]
    assert calls.taken() == "d"
    write("b", "new")
    with pytest.raises(StaleCacheError, match="'b'"):
        make(path, listed=listed)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("failing", "ac")
def test_an_update_resumed_while_a_file_is_absent(path, monkeypatch, listed, failing):
    make(path, listed=listed)
    write("a", "new")
    write("c", "new")
    with monkeypatch.context() as patch, pytest.raises(SourceError):
        patch.setenv(f"BEFORE_{failing}", "false")
        update(path, listed=listed)
    away = Path("a.txt").rename("away")
    assert update(path, listed=listed) == ["old" if failing == "a" else "new", "old", "new", "old"]
    away.rename("a.txt")
    assert update(path, listed=listed) == ["new", "old", "new", "old"]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("edited_at", "ad")
def test_a_file_that_is_edited_during_the_build_and_put_back(
    path, monkeypatch, listed, workers, edited_at
):
    with monkeypatch.context() as patch:
        patch.setenv(f"BEFORE_{edited_at}", "printf new > new-$$; mv new-$$ d.txt")
        assert make(path, listed=listed, workers=workers)[-1] == "new"
    write("d", "old")
    with pytest.raises(StaleCacheError, match="'d'"):
        make(path, listed=listed)
    assert update(path, listed=listed) == ["old"] * 4


@pytest.mark.parametrize("step", ["format", "repair"])
@pytest.mark.parametrize("n", [None, 2, 100])
@pytest.mark.filterwarnings("ignore:The source ended")
def test_the_skip_of_a_last_input_is_kept(path, monkeypatch, step, n):
    slides = cohort.table("abc")
    monkeypatch.setenv("FAIL", "c=raise")
    cohort.make(slides, path, skip_errors=1)
    monkeypatch.delenv("FAIL")
    if step == "format":
        cohort.make(slides, path, n, format="hdf5")
    else:
        flip(min(path.glob("*.data-*")))
        with pytest.warns(MaterializeWarning, match="Repairing"):
            cohort.make(slides, path, n)
    assert [skip.id for skip in cohort.make(slides, path).skipped] == ["c"]
    assert cohort.slides_in(cohort.make(slides, path, retry_skipped=True)) == "aaabbbccc"


@pytest.mark.parametrize("content", ["", "bad"])
@pytest.mark.parametrize("listed", [False, True])
def test_an_empty_or_failed_input_is_made_again_once_its_file_changes(path, content, listed):
    write("d", content)
    make(path, listed=listed, skip_errors=1)
    assert len(make(path, "dabc", listed=listed, format="hdf5")) == 3
    write("d", "new")
    assert update(path, "dabc", listed=listed) == ["new", "old", "old", "old"]


def test_an_input_whose_worker_died_is_made_again_once_its_file_changes(path):
    def texts(**options):
        source = for_each(["a.txt", "b.txt"], lambda name: text_of(name[0]))
        return len(build(source, None, path, workers=1, skip_errors=1, **options))

    write("b", "fatal")
    assert texts() == 1
    write("b", "new")
    assert texts(on_stale="rebuild") == 2


@pytest.mark.parametrize("lost", range(3))
def test_a_lost_chunk_takes_no_other_chunks_record_with_it(path, monkeypatch, lost):
    def samples(name):
        yield from (weights() + text for text in text_of(name))

    monkeypatch.setattr("materialize.building.drawing._CHUNK_ROWS", 1)
    write("d", "bad")
    with pytest.raises(SourceError):
        build(for_each(list("abcd"), samples), None, path, workers=1)
    for chunk in path.glob("*/*.chunk"):
        if item_at(int(chunk.name.split("-")[1])) == lost:
            chunk.unlink()
    write("d", "old")
    write("weights", "new")
    weights.cache_clear()
    with pytest.raises(StaleCacheError, match=r"weights\.txt"):
        build(for_each(list("abcd"), samples), None, path, workers=1)


@pytest.mark.parametrize("arrival", ["merge", "copy"])
def test_a_cache_that_arrives_beside_an_unfinished_build_is_built_on(
    path, tmp_path, calls, monkeypatch, arrival
):
    with monkeypatch.context() as patch, pytest.raises(SourceError):
        patch.setenv("BEFORE_b", "false")
        make(path, "ab")
    if arrival == "merge":
        for index in range(2):
            make(tmp_path / str(index), "abc", part=(index, 2))
        merge([tmp_path / "0", tmp_path / "1"], path)
    else:
        make(tmp_path / "other", "abc")
        copy(tmp_path / "other", path)
    calls.taken()
    assert make(path, "abcd") == ["old"] * 4
    assert calls.taken() == "d"


@pytest.mark.parametrize("edited_with_the_move", [False, True])
def test_an_input_that_moves_to_another_part_takes_its_record_along(
    path, tmp_path, edited_with_the_move
):
    parts = [tmp_path / "0", tmp_path / "1"]
    for index, part in enumerate(parts):
        update(part, "abcd", part=(index, 2))
    write("e", "old")
    if edited_with_the_move:
        write("b", "new")
    # The first part's machine has no file of the second's inputs.
    away = Path("b.txt").rename("away")
    update(parts[0], "eabcd", part=(0, 2))
    away.rename("b.txt")
    write("b", "new")
    update(parts[1], "eabcd", part=(1, 2))
    merge(parts, path)
    assert make(path, "eabcd") == ["old", "old", "new", "old", "old"]


def test_a_rebuild_in_the_same_process_does_not_store_what_a_memo_kept(path):
    for text in ("old", "new"):
        write("weights", text)
        cache = build(for_each([1, 2], weighted), None, path, workers=1, on_stale="rebuild")
        assert list(cache) == [text.encode()] * 2


def test_a_memo_that_cannot_be_emptied_is_named(path):
    def source(memo={}):  # noqa: B006
        if not memo:
            memo["weights"] = Path("weights.txt").read_text()
        yield memo["weights"]

    build(source, 1, path)
    write("weights", "newer")
    with pytest.warns(MaterializeWarning, match=r"weights\.txt has changed since this process"):
        build(source, 1, path, on_stale="rebuild")


@pytest.mark.parametrize("pattern", ["data/{}.txt", "data/scan_{}_left.txt"])
def test_a_removed_inputs_file_leaves_the_record(path, pattern):
    def samples(row):
        yield Path(pattern.format(row["id"])).read_text()

    def texts(names, **options):
        rows = [{"id": name, "site": "data/site", "label": 3} for name in names]
        return len(build(for_each(rows, samples, id="id"), None, path, workers=1, **options))

    names = [f"PAT{number}X" for number in range(4)]
    Path("data").mkdir()
    for name in names:
        Path(pattern.format(name)).write_text("scan")
    texts(names)
    assert texts(names[:3], on_stale="rebuild") == 3
    assert pattern.format("PAT3X") not in (path / "materialize.json").read_text()
    Path(pattern.format("PAT3X")).write_text("scrubbed")
    assert texts(names[:3]) == 3
    Path(pattern.format("PAT1X")).write_text("scanned again")
    with pytest.raises(StaleCacheError, match="a file of input 'PAT1X' changed"):
        texts(names[:3])


SHARED_MODEL = """
import functools, os, sys
from pathlib import Path
from materialize import build, for_each

@functools.cache
def cached():
    return Path(os.path.join("runs", "best", "weights")).read_text()

loaded = None

def lazy():
    global loaded
    loaded = loaded or Path(os.path.join("runs", "best", "weights")).read_text()
    return loaded

for model in (cached, lazy):
    for name, inputs in {"train": [1, 2], "validation": [3]}.items():
        source = for_each(inputs, lambda number: [model()])
        path = f"{model.__name__}-{name}"
        print(build(source, None, path, workers=1, on_stale="rebuild")[0].decode())
"""


def test_a_second_build_depends_on_what_the_first_read_into_a_memo(tmp_path):
    write_script(tmp_path / "script.py", SHARED_MODEL)
    for text in ("old", "new"):
        write_script(tmp_path / "runs" / "best" / "weights", text)
        assert run_python("script.py", cwd=tmp_path).split() == [text] * 4


def test_a_memo_of_an_unknown_file_is_named(path):
    @functools.cache
    def model():
        return Path("".join(map(chr, b"a.txt"))).read_text()

    model()
    with pytest.warns(MaterializeWarning, match=r"model\.cache_clear\(\)"):
        build(lambda: iter([model()]), 1, path)


def test_a_log_beside_a_filled_memo_is_no_data(path):
    def logged(number):
        with open("run.log", "a") as log:
            log.write("x")
        yield weights()

    for count in (2, 3, 3):
        assert len(build(for_each(range(count), logged), None, path, workers=1)) == count


def test_a_skipped_input_is_tried_again_when_its_file_arrives(path):
    def count():
        source = for_each(["a.txt", "e.txt"], lambda name: text_of(name[0]))
        return len(build(source, None, path, workers=1, skip_errors=1))

    assert (count(), count()) == (1, 1)
    write("e", "new")
    assert count() == 2
