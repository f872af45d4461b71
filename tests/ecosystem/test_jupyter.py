"""A real kernel, driven as a notebook drives it."""

import time

import pytest
from jupyter_client import KernelManager

from materialize import load
from tests.support.helpers import ROOT, Log, wait_for

DEFINITIONS = """
import time, numpy as np
from materialize import build, indexed
from tests.support.helpers import Log

SCALE = 2
log = Log("calls.log")

def crop(i, rng):
    time.sleep(PAUSE)
    log.note(i)
    return i, SCALE * rng.random(3)
"""
BUILD = "cache = build(indexed(crop), 40, 'cache', workers=2)"


class Notebook:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def error_of(self, cell):
        """The name of the exception that the cell raised, if any."""
        self.client.execute(cell, stop_on_error=False)
        return self.next_error()

    def next_error(self):
        while True:
            reply = self.client.get_shell_msg(timeout=120)
            if reply["msg_type"] == "execute_reply":
                return reply["content"].get("ename")

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(60)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=tmp_path)
    notebook = Notebook(manager)
    yield notebook
    notebook.client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_rerun_or_a_restart_hits_and_an_edit_is_stale(notebook, tmp_path):
    log, cells = Log(tmp_path / "calls.log"), ["PAUSE = 0", DEFINITIONS, BUILD]
    assert not any(map(notebook.error_of, cells))
    calls = log.lines()
    assert not any(map(notebook.error_of, cells))
    notebook.restart()
    assert not any(map(notebook.error_of, cells))
    assert log.lines() == calls

    notebook.error_of(DEFINITIONS.replace("SCALE = 2", "SCALE = 3"))
    assert notebook.error_of(BUILD) == "StaleCacheError"


def test_an_interrupted_cell_goes_on_where_it_stopped(notebook, tmp_path):
    log = Log(tmp_path / "calls.log")
    assert not any(map(notebook.error_of, ["PAUSE = 0.25", DEFINITIONS]))
    notebook.client.execute(BUILD, stop_on_error=False)
    wait_for(lambda: len(log.lines()) >= 24)
    notebook.manager.interrupt_kernel()
    assert notebook.next_error() == "KeyboardInterrupt"
    calls = log.lines()
    time.sleep(0.6)
    assert log.lines() == calls, "a worker outlived the cell"

    assert notebook.error_of(BUILD) is None
    assert [i for i, _ in load(tmp_path / "cache")] == list(range(40))
    assert len(log.lines()) - len(calls) < 40


def test_timing_a_cell_is_no_change(notebook, tmp_path):
    log = Log(tmp_path / "calls.log")
    one_line = "build(indexed(lambda i: crop(i, np.random)), 2, 'other', workers=1)"
    assert not any(map(notebook.error_of, ["PAUSE = 0", DEFINITIONS, BUILD, one_line]))
    calls = log.lines()
    timed = [f"%%time\n{DEFINITIONS}\n%pwd\n{BUILD}", f"%time {one_line}"]
    assert not any(map(notebook.error_of, timed))
    assert log.lines() == calls
    assert notebook.error_of(timed[0].replace("random(3)", "random(4)")) == "StaleCacheError"
