"""Follows the tutorial in one shell, with OpenSlide, a pretrained encoder and MinIO."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bucket import namespace
from tests.ecosystem.test_stages import PRETRAINED
from tests.support.helpers import ROOT, write_script
from tests.support.manual import block, blocks

BESIDE_MINIO = ["-m", "tests.bucket.namespace", sys.executable, "-m", "tests.bucket.minio"]
SETUP = """
STORE=$BUCKET/caches
materialize() { python -m materialize "$@"; }
"""


@pytest.mark.timeout(900)
def test_the_whole_job(tmp_path):
    if reason := namespace.why_unavailable():
        pytest.skip(f"S3 is tested only in a loopback-only network namespace, and {reason}")
    for text in blocks("tutorial.md", "py"):
        write_script(tmp_path / re.match(r"# (\S+)", text)[1], text)
    shutil.copy(PRETRAINED, tmp_path / "laptop")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [
            sys.executable,
            *BESIDE_MINIO,
            "bash",
            "-exc",
            SETUP + "".join(blocks("tutorial.md", "sh")),
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output = done.stdout
    assert done.returncode == 0, output

    # Only the new slides are made, by CI and by each later stage.
    in_week_2 = re.findall(
        r"(?m)^(\w+): (\d+ samples) .*?(\d+ made.*)\]$", output.split("next_week")[1]
    )
    shown = re.findall(
        r"(?m)^(\w+): (\d+ samples) \[... (.*)\]$", block("tutorial.md", "text", "kept")
    )
    assert [*{line[0]: line for line in in_week_2}.values()] == shown
    assert not re.search(r"(?m)^tiles: ", output)

    first, second, repeated = re.findall(
        r"(?m)^week-\d: snapshot (\w+), (\d+) of (\d+)(.*)", output
    )
    assert repeated == first
    assert f"The worker read snapshot {first[0]}" in output
    assert second[0] != first[0]
    assert int(second[1]) >= 22 and (first[2], second[2]) == ("24", "25")
