"""Fails the Nth file operation of each kind of write, for every N, and checks what is left.

    python -m tests.faults.sweep SCENARIO FORMAT STRIDE SEED

It runs in a process of its own, without TensorFlow, so that it can fork for each trial.
"""

import errno
import itertools
import os
import random
import shutil
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import h5py

from materialize import CacheNotFoundError, MaterializeError, load
from materialize.storage import kept, snapshots
from materialize.storage.folder import JOURNAL, KEPT, UNTIL
from materialize.storage.kept import holds_in, read_version
from materialize.storage.manifest import MANIFEST
from materialize.storage.packed import PackedStore
from materialize.storage.packs import PACKS
from materialize.storage.places import open_store
from tests.faults.scenarios import WINDOW, make, scenarios
from tests.support.helpers import contents, plain
from tests.support.packs import objects, shrink_packs

EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "os.listdir"}
UNHARMED, REPORTED, DIED, CRASHED = range(4)


class Fault:
    """At operation number `at` under `root`: an error, a disk that stays full, or death."""

    def __init__(self, root, at, mode):
        self.root, self.left, self.mode = str(root), at, mode
        self.lock = threading.Lock()

    def strike(self, needs_space):
        with self.lock:
            self.left -= 1
            if self.left == -1 and self.mode == "death":
                os._exit(DIED)
            if self.left == -1 or (self.left < 0 and self.mode == "full" and needs_space):
                code = errno.ENOSPC if self.mode == "full" else errno.EIO
                raise OSError(code, os.strerror(code))

    def install(self):
        fault = self

        class Writer:
            def __init__(self, file):
                self.file = file

            def __getattr__(self, name):
                return getattr(self.file, name)

            def __enter__(self):
                return self

            def __exit__(self, *_):
                self.file.close()

            def write(self, data):
                half = self.file.write(data[: len(data) // 2])
                self.file.flush()
                fault.strike(True)
                return half + self.file.write(data[len(data) // 2 :])

            def writelines(self, lines):
                self.write(b"".join(lines))

        def audit(event, args):
            if event in EVENTS and str(args[0]).startswith(self.root):
                self.strike(False)

        def counted(function):
            return lambda *args, **kwargs: (self.strike(True), function(*args, **kwargs))[1]

        real_open = Path.open
        Path.open = lambda path, mode="r", *a, **k: (
            real_open(path, mode, *a, **k)
            if mode[0] == "r" and "+" not in mode
            else Writer(real_open(path, mode))
        )
        os.fsync, h5py.File = counted(os.fsync), counted(h5py.File)
        sys.addaudithook(audit)


def run_with(fault, action):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = CRASHED
    try:
        fault.install()
        action()
        code = UNHARMED if fault.left >= 0 else REPORTED
    except (OSError, MaterializeError):
        code = REPORTED
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(code)


def state(path):
    try:
        cache = load(path)
        return plain(list(cache)), cache.skipped
    except CacheNotFoundError:
        return "none"
    except MaterializeError:
        return "damaged"


def tagged(path):
    """Every tag must open whole, whatever state the cache is in."""
    caches = {hold.tag: load(path, at=hold.tag) for hold in holds_in(open_store(path))}
    for cache in caches.values():
        cache.verify()
    return {tag: plain(list(cache)) for tag, cache in caches.items()}


def listed_files(path):
    store = open_store(path)
    holds = holds_in(store) + holds_in(store, UNTIL)
    names = {hold.file for hold in holds}
    for file in (MANIFEST, *(KEPT + hold.within for hold in holds)):
        shown, manifest, _ = read_version(store, file)
        if isinstance(shown, PackedStore):
            packs = (f"{PACKS}/{name}" for name in shown.listed.pack_names())
            names.update([file], shown.listed.object_names(), packs)
        else:
            names.update([file], manifest.files)
    return names


def allowed_states(name, scenario, start, clean):
    allowed = [state(start), state(clean)]
    if scenario.has_no_journal:
        allowed.append("damaged")
    if name == "refresh":
        make(start.with_name("all"), 4)
        samples, skipped = state(start.with_name("all"))
        allowed += [(samples[i : i + WINDOW], skipped) for i in range(4 - WINDOW)]
    return allowed


def check_rerun(name, scenario, path, clean, where):
    scenario.action(path)
    assert tagged(path) == tagged(clean), where
    if scenario.is_update:
        assert state(path) == state(clean), where
        assert objects(path).keys() == listed_files(path), where
    elif name == "refresh":
        assert contents(path) == contents(clean), where
    else:
        differing = {name for name, _ in objects(path).items() ^ objects(clean).items()}
        assert not differing, f"{where}: {differing}"
    assert name == "refresh" or not (path / JOURNAL).exists(), where


def sweep(name, format, stride, seed):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        start, clean, path = root / "start", root / "clean", root / "trial"
        staging = root / "staging"
        os.environ["MATERIALIZE_CACHE_DIR"] = str(staging)
        scenario = scenarios(format, root / "origin")[name]
        start.mkdir()
        scenario.prepare(start)
        scenario.action(shutil.copytree(start, clean))
        allowed = allowed_states(name, scenario, start, clean)
        tags_before, tags_after = tagged(start), tagged(clean)

        def trials_from(first, mode):
            trials = 0
            for at in itertools.count(first, stride):
                shutil.rmtree(path, ignore_errors=True)
                shutil.copytree(start, path)
                outcome = run_with(Fault(root, at, mode), lambda: scenario.action(path))
                if outcome == UNHARMED:
                    break
                where = f"{name}, {format}, {mode} at operation {at}, with seed {seed}"
                assert outcome in (REPORTED, DIED), where
                assert state(path) in allowed, where
                tags = tagged(path)
                assert tags_before.keys() & tags_after.keys() <= tags.keys(), where
                assert tags == {tag: (tags_before | tags_after)[tag] for tag in tags}, where
                check_rerun(name, scenario, path, clean, where)
                assert not objects(staging), where
                trials += 1
            return trials

        total = 0
        for mode in ("error", "full", "death"):
            first = random.Random(f"{seed} {name} {format} {mode}").randrange(stride)
            # A scenario may have fewer operations than the stride.
            while not (trials := trials_from(first, mode)):
                assert first, f"{name} has no operation that fails by {mode}"
                first //= 2
            total += trials
        return total


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Still counted, and still made to fail. What a process has written outlives it regardless.
    os.fsync = lambda descriptor: None
    # Manifests and holds that state a time are compared byte by byte.
    snapshots.time = kept.time = SimpleNamespace(**vars(time) | {"time": time.time().__float__})
    shrink_packs(setattr, 500)
    print(sweep(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]))
