import shlex

import pytest
from click.testing import CliRunner

from materialize.cli.main import main
from tests.support.helpers import write_script

SOURCES = """
    import itertools
    import os
    import signal

    import numpy as np

    from materialize import indexed

    def note(i):
        with open(os.environ["DRAWN"], "a") as file:
            file.write(f"{i}\\n")

    def sample(i, size=8):
        note(i)
        if str(i) == os.environ.get("SIGNAL_AT"):
            signal.raise_signal(getattr(signal, os.environ["SIGNAL"]))
        return np.full((size, size, 3), i % 251, np.uint8), i

    def crops(size=8):
        for i in itertools.count():
            yield sample(i, size)

    def echo(*args, **kwargs):
        yield repr((args, sorted(kwargs.items())))

    tiles = indexed(sample, 1000)
    five = indexed(sample, 5)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with sources in data.py."""
    folder = tmp_path / "project"
    write_script(folder / "data.py", SOURCES)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DRAWN", str(tmp_path / "drawn"))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return folder


@pytest.fixture
def drawn(tmp_path):
    """Gives the numbers of the samples made since it was last asked."""

    def take():
        log = tmp_path / "drawn"
        numbers = [*map(int, log.read_text().split())] if log.exists() else []
        log.unlink(missing_ok=True)
        return numbers

    return take


@pytest.fixture
def cli(project):
    def run(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
