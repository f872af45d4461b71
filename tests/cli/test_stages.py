"""`warm` builds a config's stages in order."""

import os
import subprocess
import sys

from materialize import load
from tests.support.helpers import ROOT, write_script

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}

STAGES = """
from pathlib import Path
from materialize import derive, for_each, load

tiles = for_each(["a", "b"], lambda name: [int(Path(f"{name}.txt").read_text())] * 2)

def features():
    return derive(load("cache/tiles"), lambda x: x * 10, batch_size=8)

def bags():
    return derive(load("cache/features"), lambda samples: [sum(samples)])
"""
TABLE = '[caches.{0}]\nsource = "stages.py:{0}"\nn = "all"\npath = "cache/{0}"\nworkers = 1\n'


def test_stages_are_built_in_order_however_they_are_listed(tmp_path):
    write_script(tmp_path / "stages.py", STAGES)
    (tmp_path / "caches.toml").write_text("".join(map(TABLE.format, ["bags", "features", "tiles"])))
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("1")

    def warm(*flags):
        command = [sys.executable, "-m", "materialize", "warm", "--config", "caches.toml", *flags]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=ENVIRONMENT
        )
        lines = [line.split(",")[0].split(".")[0] for line in done.stdout.splitlines()]
        return done.returncode, lines

    waiting = ["features: waits for tiles", "bags: waits for features"]
    warmed = 0, ["tiles: warmed", "features: warmed", "bags: warmed"]
    assert warm("--check") == (3, ["tiles: missing", *waiting])
    assert warm() == warmed
    (tmp_path / "b.txt").write_text("2")
    status, lines = warm()
    assert status and lines == waiting
    assert warm("--on-stale", "rebuild") == warmed
    assert list(load(tmp_path / "cache" / "bags")) == [20, 40]
