"""A hit over many files that native code read, and what watching them costs a build."""

import ctypes
import os
import time
from pathlib import Path

from benchmarks.measure import in_new_process
from benchmarks.report import spread, table
from materialize import build, for_each, indexed

FILES = int(os.environ.get("FILES", 100_000))


def first_byte(path: str) -> int:
    descriptor = ctypes.CDLL(None).open(os.fsencode(path), os.O_RDONLY)
    try:
        return os.read(descriptor, 1)[0]
    finally:
        os.close(descriptor)


def timed_build(scratch: str, kind: str) -> float:
    paths = [f"{scratch}/clips/{number // 1000}/{number}.wav" for number in range(FILES)]
    started = time.perf_counter()
    if kind == "for_each":
        source = for_each(paths, lambda path: [first_byte(path)])
    else:
        source = indexed(lambda number: first_byte(paths[number]), len(paths))
    build(source, None, f"{scratch}/{kind}", progress=False)
    return time.perf_counter() - started


def run(scratch: Path) -> list[str]:
    os.environ["XDG_CACHE_HOME"] = str(scratch / "hashes")
    for number in range(FILES):
        clip = scratch / "clips" / str(number // 1000) / f"{number}.wav"
        clip.parent.mkdir(parents=True, exist_ok=True)
        clip.write_bytes(os.urandom(1000))
    rows = []
    for kind in ("for_each", "indexed"):
        cold, *hits = (in_new_process(timed_build, str(scratch), kind) for _ in range(5))
        rows.append(
            [f"`{kind}`", f"{cold / FILES * 1e6:,.0f}", f"{hits[0]:.2f}", spread(hits[1:], 2)]
        )
    del os.environ["XDG_CACHE_HOME"]
    return [
        table([f"{FILES:,} files", "Build (µs a file)", "First hit (s)", "Later hits (s)"], rows)
    ]
