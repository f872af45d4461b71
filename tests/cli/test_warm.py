import os
import re
import signal
import subprocess
import sys

import pytest

from materialize import load
from materialize.storage.folder import Folder
from materialize.storage.manifest import read_manifest
from tests.support.helpers import flip, labels, running_python, wait_for, write_script


def test_builds_then_hits_then_extends(cli, drawn, format):
    assert "warmed, 4 samples" in cli(f"warm data:tiles -n 4 --path c --format {format}").stdout
    assert drawn() == [0, 1, 2, 3]
    assert "already warm" in cli("warm data.py:tiles -n 4 --path c").stdout
    assert drawn() == []
    cli("warm data:tiles -n 6 --path c")
    assert drawn() == [4, 5]
    assert (labels(load("c")), load("c").format) == ([0, 1, 2, 3, 4, 5], format)


def test_without_a_path_the_cache_goes_under_the_default_root(cli, cache_root):
    cli("warm data:five -n all")
    assert [len(load(folder)) for folder in cache_root.iterdir()] == [5]


def test_arguments_are_literals_or_else_text(cli):
    cli("warm data:echo -n 1 --path c --arg 3 --arg a/b.png --kwarg 'x=(1, 2)' --kwarg y=a=b")
    assert load("c")[0] == b"((3, 'a/b.png'), [('x', (1, 2)), ('y', 'a=b')])"


def test_a_warning_is_one_plain_line(cli):
    stderr = cli("warm data:five -n 8 --path c --no-progress").stderr
    assert stderr == "Warning: The source ended after 5 samples, short of n=8.\n"


def test_check_reports_and_builds_nothing(cli, drawn, project):
    assert "missing" in cli("warm data:tiles -n 4 --path c --check", 3).stdout
    assert not (project / "c").exists()
    cli("warm data:tiles -n 4 --path c")
    drawn()
    assert "warm, 4 samples" in cli("warm data:tiles -n 3 --path c --check").stdout
    for flags, reason in [
        ("-n 9", "short, 4 of 9"),
        ("-n 4 --seed 1", "seed changed from 0 to 1"),
        ("-n 4 --seed 1 --on-stale rebuild", "stale"),
        ("-n 4 --format hdf5", "stored as tf"),
    ]:
        assert reason in cli(f"warm data:tiles --path c --check {flags}", 3).stdout
    flip(next((project / "c").glob("*.rows")))
    assert "damaged" in cli("warm data:tiles -n 4 --path c --check", 3).stdout
    assert drawn() == []


def test_a_stale_cache_fails_and_names_the_flag(cli):
    cli("warm data:crops -n 2 --path c")
    stderr = cli("warm data:crops -n 2 --path c --kwarg size=9", 1).stderr
    assert "size" in stderr and "--on-stale rebuild" in stderr and "Traceback" not in stderr
    cli("warm data:crops -n 2 --path c --kwarg size=9 --on-stale rebuild")
    assert load("c")[0][0].shape == (9, 9, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Give a SOURCE"),
        ("data:crops", "-n 10000"),
        ("data:crops -n many", "whole number"),
        ("data:crops -n 0", "from 1"),
        ("data:crop -n 1", "Did you mean 'crops'"),
        ("data.py -n 1", "file.py:name"),
        ("'data:crops()' -n 1", "--arg"),
        ("dta:crops -n 1", "no module 'dta'"),
        (".data:crops -n 1", "full name"),
        ("dta.py:crops -n 1", "no Python file"),
        ("data:crops data:tiles -n 1", "one SOURCE"),
        ("data:crops -n 1 --kwarg size", "NAME=VALUE"),
        ("data:crops -n 1 --kwarg sise=3", "sise"),
        ("data:crops -n 1 --workers 2", "independent"),
        ("data:crops -n 1 --depends-on nowhere", "nowhere"),
        ("data:crops -n 1 --shard-size big", "size such as"),
        ("data:crops -n 1 --time-limit soon", "such as 90s"),
        ("data:crops -n 1 --time-limit 0", "more than 0"),
        ("data:crops -n 1 --check --refresh", "no --check"),
        ("data:crops -n 1 --path .", "not a cache's"),
        ("data:crops -n 1 --format zip", "hdf5"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(cli, drawn, line, message):
    stderr = cli(f"warm {line}", 2).stderr
    assert message in stderr and "Traceback" not in stderr
    assert drawn() == []


@pytest.mark.parametrize(
    "code",
    [
        "def source():\n    yield 1\n    yield {}['lost']",
        "x = 1\ny = 2\nsource = {}['lost']",
        "x = 1\ny = 2\nimport lost",
        "x = 1\ny = 2\ndef lost(:",
        "x = 1\ny = 2\nraise SystemExit('lost')",
    ],
)
@pytest.mark.parametrize("module", ["broken", "broken.py"])
def test_the_users_own_error_comes_with_their_traceback(cli, code, module):
    write_script("broken.py", code)
    stderr = cli(f"warm {module}:source -n 3 --path c", 1).stderr
    assert "lost" in stderr
    assert re.findall(r'File ".*/(.*)", line (\d+)', stderr) == [("broken.py", "3")]


@pytest.mark.parametrize(("name", "status"), [("SIGALRM", 4), ("SIGTERM", 4), ("SIGINT", 130)])
def test_a_stopped_build_goes_on_where_it_was(cli, drawn, monkeypatch, name, status):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setenv("SIGNAL", name)
    monkeypatch.setenv("SIGNAL_AT", "6")
    assert "again" in cli("warm data:tiles -n 10 --path c --time-limit 50m", status).stderr
    assert signal.getsignal(signal.SIGTERM) is before
    assert drawn() == [*range(7)]
    monkeypatch.delenv("SIGNAL_AT")
    cli("warm data:tiles -n 10 --path c")
    assert drawn() == [6, 7, 8, 9]
    assert labels(load("c")) == [*range(10)]


@pytest.mark.parametrize("reaction", ["pass", "raise ImportError"])
def test_a_stop_that_the_source_catches_is_still_a_stop(cli, reaction):
    write_script(
        "catching.py",
        f"""
        import signal
        def source():
            try:
                signal.raise_signal(signal.SIGTERM)
            except BaseException:
                {reaction}
            yield from range(100)
        """,
    )
    assert "Stopped early" in cli("warm catching:source -n 100 --path c", 4).stderr


def test_the_time_limit_ends_a_wait_for_another_builder(cli, project):
    with Folder(project / "c").locked():
        assert "Stopped early" in cli("warm data:tiles -n 1 --path c --time-limit 0.2", 4).stderr


def test_sigterm_stops_workers_and_keeps_their_samples(project, monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT")
    write_script(
        "slow.py",
        """
        import time
        def draws(rng):
            while True:
                time.sleep(0.01)
                yield rng.random(3)
        """,
    )
    line = "-m materialize warm slow.py:draws -n 1000000 --path c --independent --workers 2"
    folder = Folder(project / "c")
    with running_python(*line.split(), stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: (draft := folder.read_draft()) and folder.committed(draft))
        process.terminate()
        stderr = process.communicate()[1]
    assert (process.returncode, "Traceback" in stderr) == (4, False)
    assert folder.committed(folder.read_draft()) > 0


def test_refresh_ends_normally_when_it_is_stopped(cli, project, monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGTERM")
    monkeypatch.setenv("SIGNAL_AT", "30")
    cli("warm data:crops -n 8 --path c --refresh")
    assert labels(load("c")) == [*range(22, 30)]
    assert "refreshed" in cli("ls .").stdout
    assert "window from sample 22" in cli("info c").stdout


def test_a_window_that_never_filled_is_no_success(cli, monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGTERM")
    monkeypatch.setenv("SIGNAL_AT", "3")
    cli("warm data:crops -n 8 --path c --refresh", 4)
    assert "unfinished. " in cli("warm data:crops -n 8 --path c --check", 3).stdout


def test_a_cache_that_fails_does_not_keep_the_others_cold(cli):
    write_script("bad.py", "def source():\n    yield 1 / 0")
    tables = [("bad", "bad:source"), ("good", "data:tiles")]
    text = "".join(f'[caches.{name}]\nsource = "{source}"\nn = 1\n' for name, source in tables)
    write_script("pyproject.toml", text)
    result = cli("warm", 1)
    assert "ZeroDivisionError" in result.stderr
    assert "good: warmed, 1 sample at" in result.stdout


def test_key_starts_with_the_digest(cli, project, drawn):
    write_script("loud.py", "print('loading')\nfrom data import tiles")
    line = cli("key loud:tiles -n 4").stdout
    assert drawn() == []
    cli("warm data:tiles -n 4 --path c")
    digest = read_manifest(Folder(project / "c")).key
    assert line == f"{digest}-tf-4\n"
    assert cli("key data:tiles -n all --format hdf5 --workers 2").stdout == f"{digest}-hdf5-all\n"
    for flag in ["--seed 1", "--version 2", "--depends-on loud.py", "--batched", "--kwarg size=8"]:
        assert digest not in cli(f"key data:tiles -n 4 {flag}").stdout


@pytest.mark.parametrize("flags", ["", "--independent --workers 2"])
@pytest.mark.slow
def test_a_source_that_imports_tensorflow_makes_no_noise(project, flags):
    write_script(
        "spec.py",
        """
        import tensorflow as tf
        SPEC = tf.TensorSpec((), tf.float16)
        def ones():
            while True:
                yield tf.ones(()) + 1
        """,
    )
    line = "-m materialize warm spec:ones -n 8 --path c --signature spec:SPEC --no-progress"
    quiet = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    # With this, the import logs on every CPU, and not only on some.
    quiet["TF_ENABLE_ONEDNN_OPTS"] = "1"
    command = [sys.executable, *line.split(), *flags.split()]
    done = subprocess.run(command, capture_output=True, env=quiet)
    assert (done.returncode, done.stderr) == (0, b"")
    assert load("c")[0].dtype == "float16"


def test_no_command_speaks_of_1_samples(cli):
    write_script("one.py", "def source():\n    yield 1")
    commands = [
        "warm one:source -n 2 --path c",
        "warm one:source -n 2 --path c --check",
        "convert c d --format hdf5",
    ]
    for command in commands:
        result = cli(command)
        assert " 1 sample" in result.stdout
        assert not re.search(r"(?<![\d.])1 samples", result.stdout + result.stderr)


def test_check_says_that_it_reads_no_samples(cli):
    assert "Only `verify` reads every byte" in " ".join(cli("warm --help").stdout.split())
