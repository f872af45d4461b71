"""`load(url, local=)` beside `rclone copy`, from MinIO on loopback, into an empty folder.

It runs in a network namespace that has nothing else (see tests/bucket). Each client has a process
of its own, and shares the machine's cores with the server.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import workloads
from benchmarks.measure import in_new_process, interleaved
from benchmarks.report import against, ratio, spread, table
from materialize import build, load
from materialize.maintenance.copy import copy
from tests.bucket import minio
from tests.bucket.namespace import ROOT, isolated, require_isolation

SAMPLES, REPEATS, TARGET = 10_000, 5, 0.8
OURS = "`load(url, local=)`, checked and flushed to disk"
RCLONES = {
    "`rclone copy`": [],
    "`rclone copy`, tuned and with no checksums": [
        *("--ignore-checksum", "--transfers=4", "--multi-thread-streams=0", "--buffer-size=0")
    ],
}


def load_seconds(url: str, folder: str) -> float:
    """With all that the first call has to import and to set up."""
    require_isolation()
    started = time.perf_counter()
    load(url, local=folder)
    return time.perf_counter() - started


def rclone_seconds(options: list[str], url: str, folder: Path) -> float:
    command = [minio.program("rclone"), "copy", *options, url.replace("s3://", "minio:"), folder]
    started = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - started


def measure(scratch: Path) -> str:
    cache = build(workloads.free, SAMPLES, scratch / "cache", args=(workloads.LARGE,), workers=1)
    with minio.serving() as bucket:
        url, folder = f"{bucket}/cache", scratch / "copy"
        megabytes = copy(cache.path, url) / 1e6
        shutil.rmtree(cache.path)

        def rate(client: Callable[[str, Path], float]) -> float:
            os.sync()
            seconds = client(url, folder)
            shutil.rmtree(folder)
            return megabytes / seconds

        clients = {
            name: functools.partial(rclone_seconds, flags) for name, flags in RCLONES.items()
        }
        clients[OURS] = functools.partial(in_new_process, load_seconds)
        rates = interleaved({n: functools.partial(rate, c) for n, c in clients.items()}, REPEATS)
    rows = [
        [name, spread(rates[name]), against(ratio(rates[OURS], rates[name]), TARGET)]
        for name in RCLONES
    ]
    header = [f"{megabytes / 1000:.1f} GB from S3", "MB a second", "Ours, as a ratio"]
    return table(header, [[OURS, spread(rates[OURS]), ""], *rows])


def run(scratch: Path) -> list[str]:
    command = isolated(sys.executable, "-m", __name__, scratch)
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(done.stdout.splitlines()[-1])]


if __name__ == "__main__":
    from benchmarks import s3

    print(json.dumps(s3.measure(Path(sys.argv[1]))))
