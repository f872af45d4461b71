"""Four checks on each of the programs beside this file.

An unchanged rerun is a hit, a real change is stale, one worker and two give the same samples, and
no sample repeats when a new process extends the cache.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from materialize import load
from tests.ecosystem.steps import EXTENDED
from tests.support.helpers import ROOT, plain, run_python

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("with_*.py"))
LIBRARIES = [program.stem.removeprefix("with_") for program in PROGRAMS]


def run(step, library, folder, hash_seed):
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    command = ("-m", "tests.ecosystem.steps", step, library, folder)
    return run_python(*command, cwd=ROOT, env=environment)


def written(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_four_checks(library, tmp_path):
    one, two = tmp_path / "one worker", tmp_path / "two workers"
    run("first", library, tmp_path, hash_seed="1")
    before = written(two)
    changes = run("second", library, tmp_path, hash_seed="2")

    assert written(two) == before, "an unchanged rerun was no hit"
    assert changes, "a real change was not stale"
    assert plain(list(load(one))) == plain(list(load(two))), (
        "one and two workers gave other samples"
    )
    samples = [list(s.values()) if isinstance(s, dict) else s for s in load(one)]
    for field in zip(*samples, strict=True):
        assert len({np.asarray(value).tobytes() for value in field}) == EXTENDED, "a repeat"
