"""A build's own processes, wherever the build runs and however it ends."""

import gc
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import psutil
import pytest

from materialize import SourceError, build, for_each, indexed, stream
from materialize.building.process import Process
from tests.support.helpers import Log, all_gone, run_python, running_python, wait_for, write_script

SQUARES = indexed(lambda i: i * i)


def test_a_slim_container_has_no_psutil_or_pgrep(path):
    script = (
        "import sys; sys.modules['psutil'] = None; import materialize as m;"
        "print(*m.build(m.indexed(abs), 3, sys.argv[1], workers=2, progress=False))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, path],
        env={**os.environ, "PATH": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 1 2\n", "")


STUCK = """
import ctypes, os, sys, materialize

def sample(i):
    if i > 5:
        open(f"{sys.argv[1]}.stuck.{os.getpid()}", "w").close()
        ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL.
    return i

if sys.argv[2] == "stream":
    materialize.stream(materialize.indexed(sample), 50, sys.argv[1], workers=2).wait()
materialize.build(materialize.indexed(sample), 50, sys.argv[1], workers=2)
"""


@pytest.mark.parametrize(
    ("call", "signals"),
    [("build", [signal.SIGKILL]), ("stream", [signal.SIGKILL]), ("build", [signal.SIGINT] * 2)],
)
def test_workers_stuck_in_native_code_end_with_their_parent(path, call, signals):
    options = {"start_new_session": True, "stderr": subprocess.DEVNULL}
    with running_python("-c", STUCK, path, call, **options) as parent:
        wait_for(lambda: len(list(path.parent.glob("*.stuck.*"))) == 2)
        family = psutil.Process(parent.pid).children(recursive=True)
        for number in signals:
            os.killpg(parent.pid, number)
        assert parent.wait(120)
        wait_for(lambda: all_gone(family))
    assert len(family) == (3 if call == "stream" else 2)


def test_builds_in_two_threads_leave_the_users_own_pool_alone(tmp_path):
    theirs = joblib.Parallel(2, return_as="generator")(joblib.delayed(abs)(-i) for i in range(20))
    assert next(theirs) == 0
    with ThreadPoolExecutor(2) as threads:
        caches = threads.map(lambda name: build(SQUARES, 9, tmp_path / name, workers=2), "ab")
        assert [list(cache) for cache in caches] == [[i * i for i in range(9)]] * 2
    assert list(theirs) == list(range(1, 20))


def test_a_build_inside_a_multiprocessing_pool(tmp_path, path):
    script = write_script(
        tmp_path / "outer.py",
        """
        import multiprocessing, os, sys, materialize

        def inner(path):
            source = materialize.indexed(lambda i: (i, os.getpid()))
            cache = materialize.build(source, 3, path, workers=2)
            return [int(i) for i, pid in cache if pid != os.getpid()]

        if __name__ == "__main__":
            with multiprocessing.Pool(1) as pool:
                print(pool.apply(inner, sys.argv[1:]))
        """,
    )
    assert run_python(script, path) == "[0, 1, 2]\n"


def test_a_stream_in_a_trainer_that_is_process_1(path):
    as_init = ["unshare", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*as_init, "true"]).returncode:
        pytest.skip("this system allows no new PID namespace")
    script = (
        "import os, sys, time, materialize as m;"
        "source = m.indexed(lambda i: time.sleep(0.2) or i);"
        "print(os.getpid(), *m.stream(source, 3, sys.argv[1], workers=2).wait())"
    )
    command = [*as_init, sys.executable, "-c", script, path]
    assert subprocess.check_output(command, text=True, timeout=120) == "1 0 1 2\n"


def test_a_worker_that_grows_by_350_mb_is_not_restarted(tmp_path, path):
    log, slides = Log(tmp_path / "log"), {}

    def sample(i):
        if i > 3 and not slides:
            slides["open"] = b"x" * 350_000_000
            log.note(os.getpid())
        return i, os.getpid()

    cache = build(indexed(sample), 3000, path, workers=2)
    assert len(log.lines()) <= 2
    assert len(set(cache.column(1))) <= 2


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGSEGV, "crashed with SIGSEGV"), (signal.SIGKILL, "was killed by SIGKILL.*memory")],
)
def test_a_death_names_the_signal_and_the_item(path, number, message):
    source = indexed(lambda i: os.kill(os.getpid(), number) if i == 9 else i)
    with pytest.raises(SourceError, match=f"died at sample 9: it {message}") as caught:
        build(source, 20, path, workers=2)
    assert ("memory" in str(caught.value)) == (number == signal.SIGKILL)


def test_log_records_reach_the_callers_handlers_at_the_callers_levels(path, caplog):
    def sample(i):
        logging.getLogger("slides.reader").info("read %d", i)
        logging.getLogger("slides.reader").debug("too much detail")
        return i

    with caplog.at_level(logging.INFO, "slides"):
        build(indexed(sample), 6, path, workers=2)
    from_workers = [r for r in caplog.records if r.process != os.getpid()]
    assert {record.getMessage() for record in from_workers} == {f"read {i}" for i in range(6)}


@pytest.mark.parametrize("call", ["build", "for_each", "stream"])
def test_workers_clean_up_before_they_end(path, tmp_path, call):
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    def crops(*_):
        with tempfile.TemporaryDirectory(dir=scratch):
            while True:
                time.sleep(0.01)
                yield np.random.rand()

    if call == "stream":
        stream(crops, 20, path, independent=True, workers=2).wait()
    else:
        source = for_each([1, 2], crops) if call == "for_each" else crops
        build(source, 20, path, independent=call == "build", workers=2)
    gc.collect()
    assert list(scratch.iterdir()) == []


def test_every_process_puts_a_set_of_text_in_one_order(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with Process(threads=1) as one, Process(threads=1) as other:
        assert one.call(hash, "tumour") == other.call(hash, "tumour")
