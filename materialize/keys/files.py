"""Hashes the content of files, reading only those that changed since this machine last did.

That memory only saves time. If it is missing, read-only, busy or damaged, files are read again.
"""

import contextlib
import functools
import hashlib
import os
import sqlite3
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from materialize.errors import UsageError
from materialize.keys.code import short_hash
from materialize.storage.folder import is_ours
from materialize.storage.records import SAMPLED

_NOT_INPUT = {".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db"}
# A folder with more files than this is one ingredient, to keep the manifest small.
_NAMED_FILES = 200
# A file of this size that was written a moment ago is waited for, so as to read it only once.
_WORTH_A_WAIT = 1 << 20
_SAVE_SECONDS = 5
_LONG_LIST = 1000
_READ_BYTES = 1 << 17
# Above the first size a file is sampled, and above the second it is never read whole.
LARGE_FILE, _HUGE_FILE = 1 << 24, 1 << 28
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16
_SMALL_FILE = 1 << 18

_unsaved: "list[Entry]" = []


def file_digests(paths: Iterable[str | os.PathLike[str]]) -> list[str | None]:
    """The hash of each file's content, or None where there is no regular file that can be read."""
    here = os.getcwd()
    texts = [os.fspath(path) for path in paths]
    names = [text if text[:1] == os.sep else f"{here}/{text}" for text in texts]
    stamps = [_stamp(name) for name in names]
    if len(names) < _LONG_LIST:
        return _one_by_one(names, stamps).digests

    # A long list is remembered whole as well. Until one of its files changes, that is one look-up.
    label = os.fsencode(f"{names[0]}\0and about 2**{len(names).bit_length()} more")
    stamp = short_hash("\0".join(names + stamps))
    if joined := recall([label]).get((label, stamp)):
        return [digest or None for digest in joined.split(",")]
    digests, are_lasting = _one_by_one(names, stamps)
    if are_lasting:
        remember([Entry(label, stamp, ",".join(one or "" for one in digests))])
    return digests


class _Hashed(NamedTuple):
    digests: list[str | None]
    # Whether each of them holds for as long as its file's stamp does.
    are_lasting: bool


def _one_by_one(paths: list[str], stamps: list[str]) -> _Hashed:
    names = [os.fsencode(path) for path in paths]
    known = recall(names) if any(stamps) else {}
    digests: list[str | None] = []
    learned: list[Entry] = []
    are_lasting, saved_at = True, time.monotonic()
    try:
        for name, stamp in zip(names, stamps, strict=True):
            digest = known.get((name, stamp))
            if digest is None and stamp:
                settled = _settle(name)
                digest = _content(name)
                if digest and settled and _stamp(name) == stamp:
                    learned.append(Entry(name, stamp, digest))
                else:
                    are_lasting = False
                # A first pass over a cohort takes long, and may be killed.
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    remember(learned)
                    learned, saved_at = [], time.monotonic()
            digests.append(digest)
    finally:
        remember(learned)
    return _Hashed(digests, are_lasting)


def digests_as_read(paths: Sequence[str]) -> list[str | None]:
    """`file_digests` for a few absolute paths at a time, over and over. End with `save_digests`.

    A small file is quicker to hash than to look up, and many are quicker to remember at once.
    """
    digests = {}
    for path in paths:
        status = regular_file(path)
        if status and status.st_size <= _SMALL_FILE and has_settled(status):
            digests[path] = _of_small_file(os.fsencode(path), stamp_of(status))
    others = [path for path in paths if path not in digests]
    digests.update(zip(others, file_digests(others) if others else (), strict=True))
    if len(_unsaved) >= _LONG_LIST:
        save_digests()
    return [digests[path] for path in paths]


@functools.lru_cache(1 << 14)
def _of_small_file(name: bytes, stamp: str) -> str | None:
    digest = _content(name)
    if digest and _stamp(name) == stamp:
        _unsaved.append(Entry(name, stamp, digest))
    return digest


def save_digests() -> None:
    entries = _unsaved[:]
    del _unsaved[: len(entries)]
    remember(entries)


def sampled_digest(path: str, recorded: str = "") -> str | None:
    """For a large file that native code reads, of which a source may need only a crop.

    It is the hash of samples, and then one that tells a change between them: that of the whole
    file, or for a huge one, of its time if this machine has seen that change. A machine that is
    new to the file takes the second from a `recorded` entry, if the first is equal.
    """
    name, status = os.fsencode(f"{os.path.abspath(path)}\0sampled"), regular_file(path)
    if status is None:
        return None
    stamp, known = stamp_of(status), recall([name])
    if digest := known.get((name, stamp)):
        return digest
    settled = _settle(path)
    if (samples := _samples(path, status.st_size)) is None:
        return None
    if not known and recorded.startswith(samples) and remember([Entry(name, stamp, recorded)]):
        return recorded
    if status.st_size <= _HUGE_FILE:
        digest = samples + (file_digests([path])[0] or "")
    else:
        digest = samples
        for (_, old_stamp), old in known.items():
            if old.startswith(samples):
                is_untouched = old_stamp.split()[2] == stamp.split()[2]
                digest = old if is_untouched else samples + short_hash(stamp.split()[2])
    if settled and _stamp(path) == stamp:
        remember([Entry(name, stamp, digest)])
    return digest


def _samples(path: str, size: int) -> str | None:
    digest, last = hashlib.sha256(str(size).encode()), max(size - _SAMPLE_BYTES, 0)
    try:
        with open(path, "rb", buffering=0) as file:
            for number in range(_SAMPLES):
                file.seek(last * number // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    except (FileNotFoundError, PermissionError):
        return None
    return digest.hexdigest()[:32] + SAMPLED


def derived_digest(path: str, view: str, compute: Callable[[], str]) -> str:
    """Remembers `compute()`, which must depend only on the file's content and on `view`."""
    name, stamp = os.fsencode(f"{path}\0{view}"), _stamp(path)
    if digest := recall([name]).get((name, stamp)):
        return digest
    settled = _settle(path)
    digest = compute()
    if stamp and settled and _stamp(path) == stamp:
        remember([Entry(name, stamp, digest)])
    return digest


def regular_file(path: str | bytes) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _stamp(path: str | bytes) -> str:
    """Empty if there is no such file."""
    status = regular_file(path)
    return "" if status is None else stamp_of(status)


def _settle(path: str | bytes) -> bool:
    """Whether a later write is sure to change the file's stamp. May wait a moment for that."""
    status = regular_file(path)
    if status is None:
        return False
    if status.st_size >= _WORTH_A_WAIT and not has_settled(status):
        time.sleep(FINE_TICK_NS / 1e9)
    return has_settled(status)


def _content(path: bytes) -> str | None:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while piece := file.read(_READ_BYTES):
                digest.update(piece)
    except (FileNotFoundError, PermissionError):
        return None
    return digest.hexdigest()[:32]


def file_ingredients(paths: Sequence[Path]) -> dict[str, str]:
    """The ingredients for `depends_on`."""
    # A long list of files is looked up in one go.
    listed = file_digests(paths)
    ingredients = {}
    for number, (path, digest) in enumerate(zip(paths, listed, strict=True), 1):
        label = f"depends_on {number}: "
        if digest:
            ingredients[label + path.name] = digest
            continue
        if not path.is_dir():
            raise _unreadable(path)
        # The folder's own name is left out: it may be the checkout's.
        files = folder_digests(path)
        if len(files) <= _NAMED_FILES:
            ingredients.update({label + name: digest for name, digest in files.items()})
        else:
            ingredients[label + "a large folder"] = short_hash(ascii(sorted(files.items())))
    return ingredients


def folder_digests(folder: Path) -> dict[str, str]:
    """The hash of each file in and below a folder, by its path from there."""
    top = os.path.join(folder, "")
    paths = sorted(files_in(top))
    digests = {}
    for path, digest in zip(paths, file_digests(paths), strict=True):
        if digest is None:
            raise _unreadable(path)
        digests[path[len(top) :]] = digest
    return digests


def files_in(folder: str, above: frozenset[tuple[int, int]] = frozenset()) -> Iterator[str]:
    """Follows links, as a source would, but not round in a circle."""
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in above:
        return
    with os.scandir(folder) as listing:
        entries = [e for e in listing if e.name not in _NOT_INPUT and not is_ours(e.name)]
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):
            continue
        if entry.is_file():
            yield entry.path
        elif entry.is_dir():
            yield from files_in(entry.path, above | {identity})


def _unreadable(path: str | Path) -> UsageError:
    if os.path.isfile(path):
        return UsageError(f"depends_on covers {path}, which cannot be read. Check its permissions.")
    return UsageError(f"depends_on names {path}, which is not a file or a folder.")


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


def remember(entries: Sequence[Entry]) -> bool:
    """Returns whether it could."""
    if not entries:
        return True
    with contextlib.suppress(OSError, sqlite3.Error), _database() as database, database:
        database.executemany("INSERT OR REPLACE INTO hashes VALUES (?, ?, ?)", entries)
        forget_oldest = "DELETE FROM hashes WHERE rowid <= (SELECT max(rowid) FROM hashes) - ?"
        database.execute(forget_oldest, [_MOST_ENTRIES])
        return True
    return False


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
