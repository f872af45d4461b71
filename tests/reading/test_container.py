"""On a real overlay mount and under a memory limit, in a mount namespace of the test's own."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

UNSHARE = "unshare", "-rm"


def test_pins_and_the_memory_limit_hold_in_a_container(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("`unshare -rm` is not allowed")
    command = [*UNSHARE, sys.executable, "-m", "tests.reading.container", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-4000:]
    results = json.loads(done.stdout)
    if results is None:
        pytest.skip("an overlay cannot be mounted")
    assert [name for name, holds in results.items() if not holds] == []
