"""A `for_each` source on the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from materialize import load
from tests.support.helpers import write_script

COHORT = """
    import csv
    from pathlib import Path

    from materialize import for_each

    def words_of(slide, rng):
        text = Path(slide["path"]).read_text()
        yield text, rng.random()
        yield text, 1 / len(text)

    def slides():
        with open("slides.csv") as table:
            return for_each(list(csv.DictReader(table)), words_of, id="id", files="path")
"""


@pytest.fixture
def cohort(project):
    def write_table(ids):
        write_script("slides.csv", "id,path\n" + "".join(f"{i},slides/{i}.txt\n" for i in ids))

    write_script("cohort.py", COHORT)
    write_script(
        "pyproject.toml",
        '[tool.materialize.caches.train]\nsource = "cohort.py:slides"\nn = "all"\npath = "cache"',
    )
    for name in "abcdef":
        write_script(f"slides/{name}.txt", name)
    write_table("abcde")
    return write_table


def test_check_key_and_info_say_which_inputs_differ(cli, cohort):
    cli("warm")
    key = cli("key").stdout
    cohort("abdef")
    write_script("slides/b.txt", "B")
    expected = ["input 'b' changed", "input 'c' was removed", "input 'f' is new"]
    for output in (cli("warm --check", 3).stdout, cli("warm", 1).stderr, cli("info train").stdout):
        assert all(line in output for line in expected), output
    assert cli("key").stdout != key
    cli("warm --on-stale rebuild")
    assert "input 'f' is new" in cli("info cache").stdout
    assert b"".join(load("cache").column(0)) == b"aaBBddeeff"


def test_skips_are_told_shown_and_retried(cli, cohort):
    write_script("slides/c.txt", "")
    assert "--retry-skipped" in cli("warm --skip-errors 1 --sample-timeout 60").stderr
    assert "ZeroDivisionError" in cli("info cache").stdout
    assert json.loads(cli("info cache --json").stdout)["skipped"][0]["id"] == "c"
    assert "already warm" in cli("warm").stdout
    assert "1 input was skipped" in cli("warm --retry-skipped").stderr
    write_script("slides/c.txt", "c")
    cli("warm")
    assert (len(load("cache")), load("cache").skipped) == (10, [])


def test_a_matrix_of_runners_that_share_no_disk(cli, cohort, tmp_path):
    def run(folder, *words):
        subprocess.run([sys.executable, "-m", "materialize", *words], cwd=folder, check=True)

    for index, own in enumerate(["a", "bc", "de"]):
        runner = shutil.copytree(".", tmp_path / f"runner{index}", copy_function=shutil.copy)
        # A runner needs only its own slides.
        for slide in (runner / "slides").iterdir():
            if slide.stem not in own:
                slide.unlink()
        run(runner, "warm", "train", "--part", f"{index}/3", "--path", "part", "--workers", "1")
        shutil.move(runner / "part", Path("parts") / f"part-{index}")
        shutil.rmtree(runner)
    assert "part 1/3 is missing" in cli("merge parts/part-0 parts/part-2 cache", 2).stderr
    assert "Merged 10 samples" in cli("merge parts/part-0 parts/part-2 parts/part-1 cache").stdout
    cli("warm --check")
    cli("warm --path single")
    assert list(load("cache")) == list(load("single"))
    assert "numbered from 0" in cli("warm --part 3/3", 2).stderr
