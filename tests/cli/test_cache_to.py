"""`warm --cache-to` puts a cache where `cache_from=` finds it."""

import shutil
from pathlib import Path

import pytest

from materialize import load
from tests.support.helpers import contents, write_script

COHORT = """
    from pathlib import Path
    from data import note
    from materialize import for_each

    def tiles_of(number, rng):
        note(number)
        for _ in range(4):
            yield rng.integers(0, 256, 8192, "uint8")

    def slides():
        return for_each([*map(int, Path("table.txt").read_text().split())], tiles_of)
"""
INPUT_BYTES = 4 * 8192
WARM = "warm cohort.py:slides -n all --on-stale rebuild --cache-from store --cache-to store"


@pytest.fixture(autouse=True)
def cohort(project):
    write_script("cohort.py", COHORT)
    Path("store").mkdir()


def set_table(numbers):
    Path("table.txt").write_text(" ".join(map(str, numbers)))


def shard_files():
    return {file: file.stat().st_size for file in Path("store").glob("*/shard-*")}


def test_a_machine_with_only_the_variable_fetches(cli, drawn, monkeypatch):
    assert "shared at" in cli("warm data.py:crops -n 6 --path ci --cache-to store").output
    drawn()
    monkeypatch.setenv("MATERIALIZE_CACHE_FROM", "store")
    cli("warm data.py:crops -n 6")
    assert drawn() == []


def test_a_store_that_has_it_all_is_left_alone(cli):
    cli("warm data.py:tiles -n 6 --path one/cache --cache-to store")
    (shared,) = Path("store").iterdir()
    before = contents(shared)
    for n in (6, 3):
        output = cli(f"warm data.py:tiles -n {n} --path {n}/cache --cache-to store").output
        assert "0 bytes sent" in output
    assert contents(shared) == before
    cli("warm data.py:tiles -n 9 --path one/cache --cache-to store")
    assert len(load(shared)) == 9


@pytest.mark.parametrize("keeps_its_folder", [False, True])
def test_each_week_sends_only_the_new_inputs(cli, drawn, keeps_its_folder):
    table = list(range(20))
    for week in range(4):
        before = drawn() is not None and shard_files()
        set_table(table)
        cli(f"{WARM} --path cache")
        assert len(drawn()) == (1 if week else 20)
        sent = sum(size for file, size in shard_files().items() if file not in before)
        assert not week or INPUT_BYTES <= sent < 1.2 * INPUT_BYTES
        (shared,) = map(load, Path("store").iterdir())
        shared.verify()
        assert shared.snapshot == load("cache").snapshot
        assert list(shared.input_ids()[::4]) == table
        table[5 * week] = 100 + week
        if not keeps_its_folder:
            shutil.rmtree("cache")


def test_eight_new_rows_over_four_runners_make_eight_inputs(cli, drawn):
    for table in (range(16), range(24)):
        set_table(table)
        drawn()
        for index in range(4):
            cli(f"{WARM} --part {index}/4 --path part")
            shutil.rmtree("part")
    assert sorted(drawn()) == list(range(16, 24))
    cli("warm cohort.py:slides -n all --path whole --cache-from store")
    assert drawn() == []
    cli("warm cohort.py:slides -n all --path fresh")
    assert load("whole").snapshot == load("fresh").snapshot


def test_two_cohorts_of_one_function_do_not_replace_each_other(cli):
    for name, table in (("train", [1, 2]), ("validation", [3])):
        set_table(table)
        cli(f"{WARM} --path {name}")
    assert sorted(len(load(folder)) for folder in Path("store").iterdir()) == [4, 8]


def test_the_config_names_a_store_from_its_own_folder(cli, drawn, monkeypatch):
    cli("warm data.py:tiles -n 3 --path ci --cache-to store")
    config = 'source = "data.py:tiles"\nn = 3\npath = "cache"\ncache-from = ["store"]'
    write_script("pyproject.toml", f"[tool.materialize.caches.train]\n{config}")
    drawn()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("warm --config ../pyproject.toml")
    assert drawn() == []


@pytest.mark.parametrize("flags", ["--cache-to store --check", "--cache-to no-such-driver://x"])
def test_a_mistake_is_refused_before_the_build(cli, drawn, flags):
    cli(f"warm data.py:tiles -n 3 --path cache {flags}", status=2)
    assert drawn() == []


WITH_FILES = """
    from pathlib import Path
    from materialize import for_each

    def number_in(name):
        yield int(Path(name).read_text())

    source = for_each(["a.txt", "b.txt"], number_in)
"""


def warm_files(cli, flags, status=0, **contents):
    write_script("files.py", WITH_FILES)
    for name in "ab":
        Path(f"{name}.txt").unlink(missing_ok=True)
    for name, number in contents.items():
        Path(f"{name}.txt").write_text(str(number))
    return cli(f"warm files.py:source -n all --on-stale rebuild {flags}", status)


def test_the_version_that_was_checked_last_is_fetched(cli):
    warm_files(cli, "--path one --cache-to store", a=1, b=2)
    warm_files(cli, "--path two --cache-to store", a=1, b=22)
    warm_files(cli, "--path one --cache-to store", a=1, b=2)
    warm_files(cli, "--path laptop --cache-from store")
    assert list(load("laptop")) == [1, 2]


def test_a_machine_without_the_files_cannot_roll_the_store_back(cli):
    warm_files(cli, "--path ci/cache --cache-to store", a=1, b=2)
    warm_files(cli, "--path laptop/cache --cache-from store")
    warm_files(cli, "--path ci/cache --cache-to store", a=1, b=22)
    refused = warm_files(cli, "--path laptop/cache --cache-to store", status=2)
    assert "holds a later cache" in refused.stderr
    warm_files(cli, "--path laptop/cache --cache-from store --cache-to store")
    assert [list(load(one)) for one in (*Path("store").iterdir(), "laptop/cache")] == [[1, 22]] * 2


def test_a_stale_cache_is_not_shared(cli):
    cli("warm data.py:tiles -n 3 --path cache")
    flags = "--seed 1 --on-stale reuse --cache-to store"
    assert "is stale" in cli(f"warm data.py:tiles -n 3 --path cache {flags}", status=2).stderr
    assert not list(Path("store").iterdir())
