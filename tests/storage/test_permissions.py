"""Two users of one group, each with umask 022, in the group's folder."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from materialize import build, load
from materialize.storage.folder import JOURNAL, LOCK
from tests.support.helpers import ROOT, running_python, wait_for, write_script

GROUP, FIRST, SECOND = 61000, 61001, 61002
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")

SCRIPT = """
    import os, sys, tempfile
    import materialize

    def source():
        yield from range(3)
        if os.environ.get("PAUSE"):
            print("paused", flush=True)
            if not sys.stdin.readline():
                os._exit(1)
        yield from range(3, 100)

    path, user, n, pause = sys.argv[1:]
    # Another user may not be able to read this Python, so a first build imports what is needed.
    with tempfile.TemporaryDirectory() as scratch:
        materialize.build(source, 5, scratch, version="1")
    os.environ.update(PAUSE=pause)
    os.setgroups([])
    os.setgid(61000)
    os.setuid(int(user))
    os.umask(0o022)
    try:
        print(len(materialize.build(source, int(n), path, version="1")))
    except materialize.MaterializeError as error:
        print(error)
"""


@pytest.fixture
def shared():
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, GROUP)
        os.chmod(folder, 0o2775)
        yield Path(folder)


@pytest.fixture
def builder(shared):
    script = write_script(shared / "job" / "job.py", SCRIPT)
    (shared / "home").mkdir()
    (shared / "home").chmod(0o777)
    env = {**os.environ, "PYTHONPATH": str(ROOT), "MATERIALIZE_CACHE_DIR": str(shared / "home")}

    def start(user, n, pause=""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        arguments = script, shared / "cache", user, n, pause
        return running_python(*arguments, text=True, env=env, cwd=shared, **pipes)

    return start


def make_cache_folder(shared, mode):
    (shared / "cache").mkdir()
    (shared / "cache").chmod(mode)


def second_waits_for_first(builder, n):
    """Returns what the second printed."""
    with builder(FIRST, 5, pause="yes") as first:
        assert first.stdout.readline() == "paused\n"
        with builder(SECOND, n) as second:
            assert any(line.startswith("Waiting") for line in second.stderr)
            assert first.communicate("go on\n")[0] == "5\n"
            return second.stdout.read()


@needs_root
def test_the_second_waits_and_then_extends(shared, builder):
    make_cache_folder(shared, 0o2775)
    assert second_waits_for_first(builder, 8) == "8\n"


@needs_root
def test_the_second_waits_for_a_hit_even_in_a_folder_that_is_not_its_own(builder):
    assert second_waits_for_first(builder, 5) == "5\n"


@needs_root
def test_the_second_finishes_what_the_first_left(shared, builder):
    make_cache_folder(shared, 0o2775)
    with builder(FIRST, 5, pause="yes") as first:
        wait_for(lambda: list((shared / "cache" / JOURNAL).glob("*.chunk")))
        first.communicate("")
    with builder(SECOND, 5) as second:
        assert second.communicate()[0] == "5\n"
    assert list(load(shared / "cache")) == [0, 1, 2, 3, 4]
    assert not (shared / "cache" / JOURNAL).exists()


@needs_root
@pytest.mark.parametrize("mode", [None, 0o3775], ids=["the first's own", "sticky"])
def test_a_second_who_may_not_write_is_told_what_to_run(shared, builder, mode):
    if mode:
        make_cache_folder(shared, mode)
    with builder(FIRST, 5) as first:
        assert first.communicate()[0] == "5\n"
    with builder(SECOND, 8, pause="yes") as second:
        told = second.communicate("")[0]
    assert told.startswith("This user may not write")
    subprocess.run(told.split("`")[1], shell=True, check=True)
    with builder(SECOND, 8) as second:
        assert second.communicate()[0] == "8\n"


def test_the_lock_and_the_journal_are_as_open_as_their_folder(path):
    path.mkdir()
    path.chmod(0o770)

    def modes():
        yield [stat.S_IMODE(os.stat(f"{path}/{name}").st_mode) for name in (LOCK, JOURNAL)]

    umask = os.umask(0o077)
    try:
        assert build(modes, 1, path)[0].tolist() == [0o660, 0o770]
    finally:
        os.umask(umask)


ON_A_READ_ONLY_MOUNT = """
import sys, materialize as m
print(len(m.build([1, 2], 2, sys.argv[1])))
for path in (sys.argv[1], sys.argv[1] + "/new"):
    try:
        m.build([3, 4], 2, path, on_stale="rebuild")
    except m.MaterializeError as error:
        print(error)
"""


def test_a_read_only_mount_is_a_hit_or_is_named(path):
    build([1, 2], 2, path)
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system allows no new mount namespace")
    mount = 'mount --bind "$1" "$1" && mount -o remount,bind,ro "$1" && exec "$2" -c "$3" "$1"'
    command = ["unshare", "-rm", "sh", "-c", mount, "sh", path, sys.executable]
    hit, *errors = subprocess.check_output([*command, ON_A_READ_ONLY_MOUNT], text=True).splitlines()
    assert hit == "2"
    assert ["read-only" in error and "another path" in error for error in errors] == [True, True]
