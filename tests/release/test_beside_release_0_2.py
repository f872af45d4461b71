"""Runs one program with the code of release 0.2, and then with this code."""

import os
import shutil
import subprocess

import pytest

from tests.support.helpers import ROOT, contents, run_python

RELEASE = "2e9e27c"
FIRST_STAGE = """
import sys
import numpy as np
from materialize import build, for_each, load

def tiles_of(slide):
    for number in range(3):
        yield {"image": np.full((2, 2, 3), number, np.uint8), "slide": slide}

def make(path, slides):
    source = for_each(list(slides), tiles_of)
    return build(source, None, path, workers=1, codecs={"image": "png"}, shard_size=200)
"""
SECOND_STAGE = f"""{FIRST_STAGE}
from materialize import StaleCacheError, concat

tiles = make("tiles", "ab")
view = concat([tiles, tiles]).select([int(sys.argv[1]), 7]).split([0.5, 0.5], seed=1)[0]
view = concat([view, tiles.select([int(sys.argv[1])])])
if sys.argv[1] == "2":
    tiles = tiles.with_fields(score=np.arange(6))

def of_all():
    yield from tiles

def of_view():
    yield from view

def of_path():
    yield from load("tiles")

for name, source in dict(all=of_all, view=of_view, path=of_path, itself=view).items():
    try:
        build(source, None, name, workers=1)
    except StaleCacheError:
        print(name)
"""
READ_AND_EXTEND = f"""{FIRST_STAGE}
cache = load("tiles")
cache.verify()
print(len(list(cache.dataset(shuffle=True))), len(list(make("tiles", sys.argv[1]))))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script in a project that has either version of the package installed."""
    command = ["git", "archive", "-o", tmp_path / "code.tar", RELEASE, "materialize"]
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"this checkout's history lacks commit {RELEASE}")
    site = tmp_path / "venv" / "site-packages"
    (tmp_path / "pyproject.toml").touch()

    def run(version, script, *args):
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir(parents=True)
        if version == "released":
            subprocess.run(["tar", "xf", tmp_path / "code.tar"], cwd=site, check=True)
        else:
            shutil.copytree(ROOT / "materialize", site / "materialize")
        (tmp_path / "script.py").write_text(script)
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return run_python("script.py", *args, cwd=tmp_path, env=environment).split()

    return run


def test_its_second_stages_are_hits_until_their_samples_differ(run, tmp_path):
    assert run("released", SECOND_STAGE, "0") == []
    before = {name: contents(tmp_path / name) for name in ("all", "view", "path", "itself")}
    assert run("current", SECOND_STAGE, "0") == []
    assert run("current", SECOND_STAGE, "1") == ["view", "itself"]
    assert "all" in run("current", SECOND_STAGE, "2")
    assert {name: contents(tmp_path / name) for name in before} == before


@pytest.mark.slow
def test_it_reads_and_extends_a_cache_with_digests_and_raw_checks(run):
    run("current", f"{FIRST_STAGE}\nmake('tiles', 'ab')")
    assert run("released", READ_AND_EXTEND, "abc") == ["6", "9"]
    assert run("current", READ_AND_EXTEND, "abcd") == ["9", "12"]


TRY_TO_READ = f"""{FIRST_STAGE}
from materialize import MaterializeError

try:
    print(*load("tiles").input_ids()[::3])
except MaterializeError as error:
    print("upgrade" in str(error))
"""


def test_it_refuses_a_cache_with_runs_until_that_is_compacted(run):
    update = """
source = for_each(list("cba"), tiles_of)
build(source, None, "tiles", workers=1, on_stale="rebuild")
"""
    run("released", f"{FIRST_STAGE}\nbuild(for_each(list('abc'), tiles_of), None, 'tiles')")
    run("current", FIRST_STAGE + update)
    assert run("released", TRY_TO_READ) == ["True"]
    run("current", "from materialize.cli.main import main; main(['compact', 'tiles'])")
    assert run("released", TRY_TO_READ) == ["c", "b", "a"]
