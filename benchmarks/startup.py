"""How long the quick commands take, as whole processes."""

import functools
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measure import interleaved
from benchmarks.report import spread, table


def seconds(*args: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)
    return time.perf_counter() - started


def run(scratch: Path) -> list[str]:
    source = ("benchmarks.workloads:free", "-n", 2000, "--arg", "(224, 224, 3)")
    commands = {
        "`warm` on a hit": ("warm", *source, "--path", scratch / "cache"),
        "`key`": ("key", *source),
        "`info`": ("info", scratch / "cache"),
        "`ls`": ("ls", scratch),
    }
    trials = {k: functools.partial(seconds, "-m", "materialize", *v) for k, v in commands.items()}
    trials["`warm` on a hit"]()
    trials["For scale: `import tensorflow`"] = functools.partial(seconds, "-c", "import tensorflow")
    results = interleaved(trials, 5)
    return [table(["Command", "Seconds"], ([k, spread(v, 2)] for k, v in results.items()))]
