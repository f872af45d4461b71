"""Timing, memory, and fresh processes."""

import collections
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from tests.bucket.namespace import isolated


def interleaved(trials: Mapping[Any, Callable[[], Any]], repeats: int) -> dict[Any, list[Any]]:
    """Runs each trial in turn, round after round, so that drift in the machine hits all alike."""
    results = collections.defaultdict(list)
    for _ in range(repeats):
        for name, trial in trials.items():
            results[name].append(trial())
    return results


def epochs_rate(dataset: Iterable[Any], samples: int, seconds: float = 0.8) -> float:
    """Samples a second over whole epochs, each with a new iterator, as `fit` would read them."""
    spent, epochs = 0.0, 0
    while not epochs or spent < seconds:
        started = time.perf_counter()
        iterator = iter(dataset)
        collections.deque(iterator, 0)
        spent, epochs = spent + time.perf_counter() - started, epochs + 1
        # Not timed: TensorFlow may wait here for its autotuner to wake, as long again as the epoch.
        del iterator
    return epochs * samples / spent


def private_megabytes(process: psutil.Process) -> float:
    """Anonymous memory of a process and its children. Mapped files are the kernel's to drop."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        try:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text())
        except OSError:
            continue
        total += int(found[1]) if found else 0
    return total / 1000


class PeakMemory:
    def __enter__(self) -> "PeakMemory":
        self.megabytes, self._done = private_megabytes(psutil.Process()), threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self.megabytes = max(self.megabytes, private_megabytes(psutil.Process()))

    def __exit__(self, *_: object) -> None:
        self._done.set()


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as f;"
        "print(json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(args, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def in_ecosystem(module: str, scratch: Path) -> None:
    """Runs a module in the ecosystem environment, with no network."""
    python = os.environ.get("ECOSYSTEM_PYTHON", ".venv-ecosystem/bin/python")
    settings = {
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "DATA_OPTIMIZER_CACHE_FOLDER": str(scratch / "litdata-chunks"),
        "DATA_OPTIMIZER_DATA_CACHE_FOLDER": str(scratch / "litdata-data"),
    }
    command = ["unshare", "-rn", python, "-m", module, str(scratch)]
    subprocess.run(command, env=os.environ | settings, stdout=subprocess.DEVNULL, check=True)


def among_peers(module: str, scratch: Path) -> None:
    """Runs a module in the environment of the other loaders, with no network but loopback."""
    python = os.environ.get("PEERS_PYTHON", ".venv-peers/bin/python")
    command = isolated(python, "-m", module, scratch)
    settings = {"LITDATA_DISABLE_VERSION_CHECK": "1"}
    subprocess.run(command, env=os.environ | settings, stdout=subprocess.DEVNULL, check=True)


def read_into_page_cache(folder: Path) -> None:
    subprocess.run(["cat", *folder.iterdir()], stdout=subprocess.DEVNULL, check=True)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
