import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, run_python

CHECK = """
import pathlib, materialize
from materialize.cli.main import main
print(pathlib.Path(materialize.__file__).parent, *materialize.build([4, 5], 2, "cache"))
"""
SERVE = "import materialize; print(*map(int, materialize.materialize([4, 5], 2, 'cache')))"
UV = Path(sys.executable).with_name("uv")


def committed_copy(folder):
    """A repository of the working tree as it is now, with what is not yet committed."""
    shutil.copytree(ROOT / "materialize", folder / "materialize", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


def test_an_install_from_a_git_url_works_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    install = [UV, "pip", "install", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([*install, f"git+{committed_copy(tmp_path / 'tree').as_uri()}"], check=True)
    found = run_python("-c", CHECK, cwd=site)
    assert found.split() == [str(site / "materialize"), "4", "5"]
    assert (site / "materialize" / "py.typed").exists()
    assert (site / "bin" / "materialize").exists()


@pytest.mark.slow
def test_the_manuals_commands_install_beside_another_build_of_tensorflow(tmp_path):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    (commands,) = re.findall(r"(?ms)^```sh\n(pip install --no-deps .*?)^```", manual)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([UV, "pip", "install", "--python", python, "tensorflow-cpu"], check=True)
    env = {**os.environ, "PATH": f"{python.parent}:{os.environ['PATH']}", "PYTHONPATH": ""}
    tree = committed_copy(tmp_path / "tree")
    subprocess.run(["bash", "-eo", "pipefail", "-c", commands], cwd=tree, env=env, check=True)

    def run(*args):
        return subprocess.run(
            [python, *args], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    (lacking,) = run("-m", "pip", "check").stdout.splitlines()
    assert lacking.endswith("requires tensorflow, which is not installed.")
    assert run("-c", SERVE).stdout.split() == ["4", "5"]
