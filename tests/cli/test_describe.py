"""`info`'s counts, `preview`'s choice of samples, and caches that are given by name."""

import json

import numpy as np
import pytest
from PIL import Image

from materialize import SourceError, build, indexed
from materialize.cli import describe
from materialize.preview import drawing
from materialize.reading.arrays import ArrayReader
from tests.support.helpers import flip, write_script


def sample(i, fail_at=None):
    assert i != fail_at
    return {
        "image": np.full((8, 8, 3), i, np.uint8),
        "id": i,
        "label": int(i % 4 == 0),
        "site": ["north", "south", "a=\x1b[2J"][i % 3],
        "hot": np.eye(3, dtype=np.float32)[i % 2],
        "flag": i < 2,
        "score": np.float32(i % 2 / 10),
        "file": b"x" * 1000,
    }


@pytest.fixture
def cache(project):
    return build(indexed(sample), 40, "c", workers=1, shard_size=20_000)


@pytest.fixture
def drew(cli, monkeypatch):
    """Runs `preview`, and gives the id of each sample on the sheet."""

    def run(arguments):
        ids, real = [], drawing.show
        with monkeypatch.context() as patch:
            patch.setattr(drawing, "show", lambda *args: ids.append(args[1]["id"]) or real(*args))
            run.said = cli(f"preview {arguments}").stdout
        return ids

    return run


def test_info_counts_labels_and_nothing_else(cli, cache):
    assert json.loads(cli("info c --json").stdout)["counts"] == {
        "flag": {"False": 38, "True": 2},
        "hot": {"0": 20, "1": 20},
        "label": {"0": 30, "1": 10},
        "site": {"north": 14, "a=\x1b[2J": 13, "south": 13},
    }
    text = cli("info c").stdout
    assert "label = 0: 30 (75%), 1: 10 (25%)" in text and "a=\\x1b[2J: 13" in text


def test_info_estimates_the_counts_of_a_large_cache(cli, project, monkeypatch):
    labels = np.repeat(np.arange(12), [3000] * 2 + [300] * 10)
    build([(labels,)], None, "c", batched=True, workers=1)
    monkeypatch.setattr("materialize.preview.labels._MOST_VALUES_READ", 1000)
    monkeypatch.setattr("materialize.preview.labels._RUNS", 90)
    text = cli("info c").stdout
    assert "0 = 0: 33.3%, 1: 33.3%, 2: 3.33%," in text and "and 2 more" in text
    assert "estimated from 1,800 samples" in text


def test_info_reads_one_value_of_a_field_that_is_no_label(cli, cache, monkeypatch):
    read, real = [], ArrayReader.stacked
    monkeypatch.setattr(ArrayReader, "stacked", lambda *a: read.extend(a[2]) or real(*a))
    cli("info c")
    names = sorted(sample(0))
    assert (read.count(names.index("file")), read.count(names.index("image"))) == (1, 0)


def test_one_sample_is_not_plural(cli, project):
    cli("warm data:five -n 1 --path c")
    assert "intact: 1 sample," in cli("verify c").stdout
    assert "Drew 1 of 1 sample in" in cli("preview c").stdout


def test_verify_does_not_send_the_user_to_verify(cli, cache):
    flip(next(cache.path.glob("*.rows")))
    stderr = cli("verify c", 1).stderr
    assert "materialize warm" in stderr and "materialize verify" not in stderr


@pytest.mark.parametrize(
    ("arguments", "ids"),
    [
        ("--index 7,3 --index -1", [7, 3, 39]),
        (f"--index {','.join(map(str, range(30)))}", [*range(30)]),
        ("--where label=1 -n 3", [0, 4, 8]),
        ("--where label=1 --where site=south", [4, 16, 28]),
        ("--where 'site=a=\x1b[2J' -n 1", [2]),
        ("--where flag=true", [0, 1]),
        ("--where score=0.1 --where hot=1 -n 2", [1, 3]),
        ("--where label=1 --index 3,4,5", [4]),
    ],
    ids=range(8),
)
def test_preview_draws_what_is_asked_for(drew, cache, arguments, ids):
    assert drew(f"c {arguments}") == ids


def test_a_sample_is_captioned_with_its_own_number(cli, cache):
    cli("preview c --index 5 -o five.png")
    with Image.open("five.png") as drawn:
        for number, is_same in [(5, True), (0, False)]:
            wanted = drawing.contact_sheet(cache._schema, [cache[5]], [number])
            assert (drawn.tobytes() == wanted.tobytes()) == is_same


def test_preview_draws_at_random(drew, cache):
    first, second = drew("c --random -n 15"), drew("c --random -n 15")
    assert len(set(first)) == 15 and first != second
    some = drew("c --random --where label=0 -n 12")
    assert len(set(some)) == 12 and all(i % 4 for i in some) and max(some) > 15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--index 40", "no sample 40"),
        ("--index one", "whole numbers"),
        ("--where label", "FIELD=VALUE"),
        ("--where lable=1", "no field 'lable'"),
        ("--where label=7", "No sample has label=7"),
        ("--where label=7 --where site=north", "No sample has"),
        ("--where label=cat", "no sample can match"),
        ("--where hot=3", "no sample can match"),
        ("--where image=0", "one value for each sample"),
    ],
)
def test_preview_refuses_what_it_cannot_draw(cli, cache, project, arguments, message):
    assert message in cli(f"preview c {arguments}", 2).stderr
    assert not (project / "preview.png").exists()


def stopped_build(fail_at, **options):
    with pytest.raises(SourceError):
        build(indexed(sample), 40, "c", args=(fail_at,), workers=1, **options)


@pytest.mark.parametrize("shard_size", ["1GB", 5000])
def test_preview_draws_an_unfinished_build(cli, drew, shard_size):
    stopped_build(14, shard_size=shard_size)
    assert drew("c") == [*range(14)]
    assert "14 of 14 samples of an unfinished build" in drew.said
    assert drew("c --where label=1") == [0, 4, 8, 12]
    assert "not finished" in cli("info c", 1).stderr


def test_preview_follows_samples_that_the_build_moves_meanwhile(drew, monkeypatch):
    build(indexed(sample), 5, "c", workers=1)
    real = ArrayReader.sample

    def extend_first(reader, position):
        monkeypatch.setattr(ArrayReader, "sample", real)
        build(indexed(sample), 9, "c", workers=1)
        return real(reader, position)

    monkeypatch.setattr(ArrayReader, "sample", extend_first)
    assert drew("c") == [*range(9)]


def test_preview_prefers_a_rebuild_to_what_it_replaces(drew, cache):
    stopped_build(3, on_stale="rebuild")
    assert drew("c") == [0, 1, 2]


CONFIG = """
    [tool.materialize.caches.train]
    source = "data:tiles"
    n = 3
    path = "caches/train"

    [tool.materialize.caches.unplaced]
    source = "data:five"
    n = "all"
"""


def test_a_cache_is_found_by_its_name(cli, project, monkeypatch):
    write_script(project / "pyproject.toml", CONFIG)
    assert "caches/train. Check" in cli("info train", 1).stderr
    cli("warm")
    # A folder of the user's own data may well have the same name.
    (project / "deep" / "train").mkdir(parents=True)
    monkeypatch.chdir(project / "deep")
    assert json.loads(cli("info unplaced --json").stdout)["samples"] == 5
    (project / "data.py").unlink()
    assert "3 samples" in cli("verify train").stdout
    assert "Drew 3 of 3" in cli("preview train").stdout
    assert "Did you mean" in cli("info trian", 1).stderr


def test_a_path_comes_before_a_name_unless_a_config_is_given(cli, project):
    write_script(project / "pyproject.toml", CONFIG)
    cli("warm train")
    cli("warm data:tiles -n 2 --path train")
    assert "2 samples" in cli("verify train").stdout
    assert "3 samples" in cli("verify train --config pyproject.toml").stdout
    assert "no cache 'x'" in cli("verify x --config pyproject.toml", 2).stderr


def test_info_gives_the_stored_and_raw_size_of_encoded_fields(cli, project, monkeypatch):
    build(indexed(sample), 40, "c", workers=1, codecs={"image": "zlib", "hot": "float16"})
    fields = {field["name"]: field for field in json.loads(cli("info c --json").stdout)["fields"]}
    assert fields["image"]["codec"] == "zlib"
    assert 0 < fields["image"]["bytes"] < fields["image"]["raw_bytes"] == 40 * 8 * 8 * 3
    assert "hot: float32 (3,) as float16, 240 bytes (480 bytes raw)" in cli("info c").stdout
    for name, value in {"_MOST_ROWS_MEASURED": 10, "_RUNS": 4, "_RUN_LENGTH": 2}.items():
        monkeypatch.setattr(describe, name, value)
    assert "as float16, about 240 bytes (480 bytes raw)" in cli("info c").stdout


COHORT = """
    import os

    from materialize import for_each

    print("imported")

    def crops(name):
        if name == "bad":
            raise ValueError("torn\\x1b[2J")
        for i in range(2):
            yield {"id": 10 * ord(name) + i}

    slides = for_each(os.environ["SLIDES"].split(), crops)
"""
COHORT_CONFIG = """
    [tool.materialize.caches.slides]
    source = "cohort.py:slides"
    n = "all"
    path = "c"
    workers = 1
"""


@pytest.fixture
def set_slides(project, monkeypatch):
    write_script(project / "cohort.py", COHORT)
    write_script(project / "pyproject.toml", COHORT_CONFIG)
    return lambda names: monkeypatch.setenv("SLIDES", names)


def test_info_tells_of_inputs_skips_and_changes(cli, set_slides, project):
    for names in ("a bad", "a bad b"):
        set_slides(names)
        cli("warm --skip-errors 1")
    text = cli("info slides").stdout
    assert "inputs   3" in text and "--retry-skipped" in text and "the same inputs" in text
    assert "once mended" in text and "retry_skipped=True" in text
    assert "'bad': " in text and "torn\\x1b[2J" in text and "\x1b" not in text
    assert "updated  input 'b' is new" in text

    set_slides("bad b c")
    changes = json.loads(cli("info slides --json").stdout)["input_changes"]
    assert changes == ["input 'a' was removed", "input 'c' is new"]
    assert json.loads(cli("info c --json").stdout)["input_changes"] is None

    write_script(project / "cohort.py", "import no_such_library")
    result = cli("info slides")
    assert "not compared" in result.stderr and "inputs   3" in result.stdout


def test_a_part_can_be_looked_at_even_if_it_is_empty(cli, drew, set_slides):
    set_slides("bad b")
    for index in (0, 1):
        cli(f"warm --skip-errors 1 --part {index}/2 --path p{index}")
    assert "part     0/2" in cli("info p0").stdout
    assert "0 samples" in cli("verify p0").stdout
    assert "no samples" in cli("preview p0", 1).stderr
    assert drew("p1") == [980, 981]


def test_preview_draws_an_unfinished_cohort(cli, drew, set_slides):
    set_slides("a b bad c")
    cli("warm", 1)
    assert drew("slides") == [970, 971, 980, 981]
