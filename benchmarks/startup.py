"""How long the quick commands take, as whole processes, and how long a key takes to make."""

import functools
import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

from benchmarks.measure import interleaved
from benchmarks.report import missed_if, spread, table
from benchmarks.startup_sources import FILES_IN_A_FOLDER, file_number
from materialize.building.request import make_request

FILES, FILE_BYTES = 100_000, 1000
ROWS, COLUMNS = 100_000, 10
REPEATS = 5


def seconds(scratch: Path, *args: object) -> float:
    environment = {**os.environ, "XDG_CACHE_HOME": str(scratch / "home")}
    started = time.perf_counter()
    command = [sys.executable, *map(str, args)]
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return time.perf_counter() - started


def write_files(folder: Path) -> None:
    for number in range(FILES):
        path = file_number(str(folder), number)
        if number % FILES_IN_A_FOLDER == 0:
            path.parent.mkdir(parents=True)
        path.write_bytes(number.to_bytes(FILE_BYTES, "little"))


def commands(scratch: Path) -> str:
    caches, data = scratch / "caches", scratch / "data"
    write_files(data)
    plain = ("benchmarks.workloads:free", "-n", 2000, "--arg", "(224, 224, 3)")
    reader = ("benchmarks.startup_sources:reads_files", "--arg", data, "--arg", FILES)
    hits = {
        "`warm` on a hit": (1, (*plain, "--path", caches / "plain")),
        f"The same, with {FILES:,} files in `depends_on`": (
            2,
            (*plain, "--path", caches / "listed", "--depends-on", data),
        ),
        f"A hit whose source read {FILES:,} files itself": (
            2,
            (*reader, "-n", FILES // 100, "--path", caches / "read"),
        ),
    }
    run = functools.partial(seconds, scratch, "-m", "materialize")
    trials = {name: functools.partial(run, "warm", *args) for name, (_, args) in hits.items()}
    for first_build in trials.values():
        first_build()
    trials["`key`"] = functools.partial(run, "key", *plain)
    trials["`info`"] = functools.partial(run, "info", caches / "plain")
    trials["`ls`"] = functools.partial(run, "ls", caches)
    trials["For scale: `import tensorflow`"] = functools.partial(
        seconds, scratch, "-c", "import tensorflow"
    )
    rows = []
    for name, times in interleaved(trials, REPEATS).items():
        is_missed = name in hits and np.median(times) >= hits[name][0]
        rows.append([name, spread(times, 2) + missed_if(is_missed)])
    return table(["Command", "Seconds"], rows)


def takes(value: Any) -> Any:
    yield 1


def milliseconds(function: Any, *args: Any, **options: Any) -> float:
    started = time.perf_counter()
    function(*args, **options)
    return 1000 * (time.perf_counter() - started)


def hashing() -> str:
    array = np.random.default_rng(0).random((ROWS, COLUMNS))
    frame = pd.DataFrame(array)

    def of_a_key(value: Any) -> Any:
        return functools.partial(milliseconds, make_request, takes, 1, args=(value,))

    def with_pandas() -> None:
        hashlib.sha256(pd.util.hash_pandas_object(frame).to_numpy())

    trials = {
        "Our key, of an array": of_a_key(array),
        "Our key, of a data frame": of_a_key(frame),
        "`joblib.hash` of the frame": functools.partial(milliseconds, joblib.hash, frame),
        "`hash_pandas_object` of the frame": functools.partial(milliseconds, with_pandas),
    }
    rows = ([name, spread(times, 1)] for name, times in interleaved(trials, 15).items())
    return table([f"{ROWS:,} x {COLUMNS} floats", "Milliseconds"], rows)


def run(scratch: Path) -> list[str]:
    return [commands(scratch), hashing()]
