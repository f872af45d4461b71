"""Plays the CI recipes of docs/sharing.md, and the config and commands of docs/cli.md."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from materialize import load
from tests.support.helpers import write_script
from tests.support.manual import block, blocks

TRAIN = """
    import keras
    from data import crops
    from materialize import materialize

    ds = materialize(
        crops, 12, "cache/train", kwargs={"size": 64}, independent=True,
        depends_on="slides", batch_size=4,
    )
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    model.fit(ds, verbose=0, shuffle=False)
    steps = int(model.optimizer.iterations)
"""


def test_warm_in_ci_and_train_in_another_checkout(cli, drawn, tmp_path, monkeypatch):
    config, _ = block("cli.md", "toml", "train").split("\n\n")
    write_script("pyproject.toml", config.replace("100_000", "12"))
    write_script("slides/one.txt", "tissue")
    write_script("train.py", TRAIN)
    laptop = shutil.copytree(".", tmp_path / "laptop/elsewhere", copy_function=shutil.copy)

    key = cli("key").stdout
    cli("warm --time-limit 50m")
    assert len(drawn()) >= 12
    archive = shutil.make_archive(tmp_path / "artifact", "gztar", ".", "cache")
    shutil.rmtree(Path.cwd())

    monkeypatch.chdir(laptop)
    shutil.unpack_archive(archive, filter="data")
    assert cli("key").stdout == key
    cli("warm --check")
    monkeypatch.syspath_prepend(laptop)
    try:
        assert runpy.run_path("train.py")["steps"] == 3
    finally:
        sys.modules.pop("data", None)
    assert drawn() == []


class Actions:
    """Plays a job of GitHub Actions. Its cache keeps entries for good, and finds the newest."""

    def __init__(self, job, folder):
        self.job, self.folder, self.entries, self.runs = job, folder, {}, 0

    def run(self):
        """Returns whether every step succeeded."""
        self.runs += 1
        self.values = {"github.run_id": str(self.runs), "github.run_attempt": "1"}
        self.checkout = shutil.copytree(".", self.folder / f"run {self.runs}")
        is_green = True
        for step in self.job["steps"]:
            condition = step.get("if", "True").strip("${} ")
            if (is_green or "cancelled()" in condition) and self.value_of(condition):
                is_green &= self.take(step)
        return is_green

    def value_of(self, expression):
        for word, python in {"!cancelled()": "True", "&&": "and", "||": "or"}.items():
            expression = expression.replace(word, python)
        names = r"(steps|github)\.[\w.-]+"
        code = re.sub(names, lambda name: repr(self.values.get(name[0], "")), expression)
        return eval(code, {"format": str.format})

    def filled(self, text):
        return re.sub(r"\$\{\{(.*?)\}\}", lambda part: self.value_of(part[1]), str(text))

    def take(self, step):
        given = {name: self.filled(text) for name, text in step.get("with", {}).items()}
        outputs, succeeded = {}, True
        if "cache/restore" in step.get("uses", ""):
            outputs["cache-hit"] = str(given["key"] in self.entries).lower()
            starts = [given["key"], *given["restore-keys"].split()]
            newest = [
                key for start in starts for key in [*self.entries][::-1] if key.startswith(start)
            ]
            if newest:
                shutil.copytree(self.entries[newest[0]], self.checkout / given["path"])
        elif "cache/save" in step.get("uses", ""):
            self.entries.setdefault(given["key"], self.checkout / given["path"])
        elif "materialize" in step.get("run", ""):
            outputs, succeeded = self.shell(self.filled(step["run"]))
        name = f"steps.{step.get('id')}"
        self.values[f"{name}.outcome"] = "success" if succeeded else "failure"
        self.values |= {f"{name}.outputs.{key}": value for key, value in outputs.items()}
        return succeeded

    def shell(self, script):
        output = self.folder / "output"
        output.write_text("")
        program = f'materialize() {{ "{sys.executable}" -m materialize "$@"; }}'
        environment = {**os.environ, "GITHUB_OUTPUT": str(output)}
        command = ["bash", "-ec", f"{program}\n{script}"]
        done = subprocess.run(command, cwd=self.checkout, env=environment, check=False)
        return dict(line.split("=", 1) for line in output.read_text().split()), not done.returncode


LABELLED = """
    from pathlib import Path
    from data import sample
    from materialize import indexed

    source = indexed(lambda i: (sample(i), Path("label.txt").read_text()))
"""


def test_the_workflow_saves_unfinished_work_and_a_rebuild_once(
    project, drawn, tmp_path, monkeypatch
):
    config = 'source = "labelled.py:source"\nn = 4\npath = "cache/train"\non-stale = "rebuild"'
    write_script("pyproject.toml", f"[tool.materialize.caches.train]\n{config}")
    write_script("labelled.py", LABELLED)
    write_script("label.txt", "cat")
    actions = Actions(
        yaml.safe_load(block("sharing.md", "yaml", "cache/restore"))["jobs"]["warm"], tmp_path
    )

    with monkeypatch.context() as stopped:
        stopped.setenv("SIGNAL_AT", "2")
        stopped.setenv("SIGNAL", "SIGTERM")
        assert not actions.run()
    assert 0 in drawn()
    assert actions.run()
    assert 0 not in drawn()

    write_script("label.txt", "dog")
    assert actions.run()
    assert 0 in drawn()
    assert actions.run()
    assert (drawn(), len(actions.entries)) == ([], 3)
    assert load(actions.checkout / "cache/train")[0][1] == b"dog"


MANUALS_SOURCES = """
    import numpy as np
    from materialize import indexed

    def tile(i, rng, size=8):
        image = rng.integers(0, 256, (size, size, 3), np.uint8)
        return {"image": image, "mask": image[..., 0] // 128, "label": rng.integers(2)}

    def crops(rng, size=8):
        while True:
            yield tile(0, rng, size)

    tiles = indexed(tile, 20)
"""


def test_the_manuals_config_and_commands(cli):
    write_script("data.py", MANUALS_SOURCES)
    write_script("pyproject.toml", blocks("cli.md", "toml")[0].replace("100_000", "12"))
    write_script("slides/one.txt", "tissue")
    lines = [line for text in blocks("cli.md", "sh") for line in text.splitlines()]
    local = [line for line in lines if line.startswith("materialize") and "://" not in line]
    assert len(local) > 10
    for line in local:
        command = re.sub(r"-n \d+", "-n 12", line.removeprefix("materialize").partition("#")[0])
        if "merge" in command:
            shutil.rmtree("cache/crops", ignore_errors=True)
            for index in range(2):
                cli(f"warm data:tiles -n 4 --part {index}/2 --path parts/{index}")
        if not re.search("demo|--refresh", line):
            cli(command.replace("parts/*", "parts/0 parts/1"))
