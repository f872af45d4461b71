"""Remembers, on this machine, the hashes of files that have not changed since.

The memory only saves time. If it is missing, read-only, busy or damaged, files are read again.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

_MOST_ENTRIES = 4_000_000
_NAMES_IN_A_QUERY = 900
_BUSY_SECONDS = 2
_SECOND = 10**9
# File times move in ticks: of a few milliseconds on most file systems, of 1 or 2 s on old ones.
FINE_TICK_NS = _SECOND // 40
_COARSE_TICK_NS = 2 * _SECOND + FINE_TICK_NS


class Entry(NamedTuple):
    name: bytes
    stamp: str
    digest: str


def stamp_of(status: os.stat_result) -> str:
    """Text that changes when the file does. No program can set the change time back."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def has_settled(status: os.stat_result) -> bool:
    """Whether a write from now on would change the stamp. One in the same tick would not."""
    now = time.time_ns()
    tick = tick_of(status)
    return abs(now - status.st_ctime_ns) > tick and abs(now - status.st_mtime_ns) > tick


def tick_of(status: os.stat_result) -> int:
    """By how many nanoseconds a file's times may lag behind the clock."""
    return FINE_TICK_NS if status.st_ctime_ns % _SECOND else _COARSE_TICK_NS


def recall(names: Sequence[bytes]) -> dict[tuple[bytes, str], str]:
    """The digests that are known for these names, by name and stamp."""
    known = {}
    with contextlib.suppress(OSError, sqlite3.Error), _database() as database:
        for start in range(0, len(names), _NAMES_IN_A_QUERY):
            some = names[start : start + _NAMES_IN_A_QUERY]
            slots = ",".join("?" * len(some))
            query = f"SELECT name, stamp, digest FROM hashes WHERE name IN ({slots})"
            for name, stamp, digest in database.execute(query, some):
                known[name, stamp] = digest
    return known


def remember(entries: Sequence[Entry]) -> None:
    if not entries:
        return
    with contextlib.suppress(OSError, sqlite3.Error), _database() as database, database:
        database.executemany("INSERT OR REPLACE INTO hashes VALUES (?, ?, ?)", entries)
        forget_oldest = "DELETE FROM hashes WHERE rowid <= (SELECT max(rowid) FROM hashes) - ?"
        database.execute(forget_oldest, [_MOST_ENTRIES])


def location() -> Path:
    """Not among the caches, whose folder CI jobs carry to machines where this means nothing."""
    return Path(platformdirs.user_cache_dir("materialize-hashes")) / "files-1.sqlite"


@contextlib.contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = location()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute(
                "CREATE TABLE IF NOT EXISTS hashes (name BLOB UNIQUE, stamp TEXT, digest TEXT)"
            )
            yield database
    except sqlite3.DatabaseError as error:
        # The subclasses mean busy, read-only or full. The class itself means damaged.
        if type(error) is sqlite3.DatabaseError:
            path.unlink()
        raise
