"""Hashes the content of files, reading only those that changed since they were last hashed."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from materialize.errors import UsageError
from materialize.keys import memory
from materialize.keys.code import short_hash
from materialize.storage.folder import is_ours

_NOT_INPUT = {".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db"}
# A folder with more files than this is one ingredient, to keep the manifest small.
_NAMED_FILES = 200
# A file of this size that was written a moment ago is waited for, so as to read it only once.
_WORTH_A_WAIT = 1 << 20
_SAVE_SECONDS = 5
_LONG_LIST = 1000
_READ_BYTES = 1 << 17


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
    if joined := memory.recall([label]).get((label, stamp)):
        return [digest or None for digest in joined.split(",")]
    digests, are_lasting = _one_by_one(names, stamps)
    if are_lasting:
        memory.remember([memory.Entry(label, stamp, ",".join(one or "" for one in digests))])
    return digests


class _Hashed(NamedTuple):
    digests: list[str | None]
    # Whether each of them holds for as long as its file's stamp does.
    are_lasting: bool


def _one_by_one(paths: list[str], stamps: list[str]) -> _Hashed:
    names = [os.fsencode(path) for path in paths]
    known = memory.recall(names) if any(stamps) else {}
    digests: list[str | None] = []
    learned: list[memory.Entry] = []
    are_lasting, saved_at = True, time.monotonic()
    try:
        for name, stamp in zip(names, stamps, strict=True):
            digest = known.get((name, stamp))
            if digest is None and stamp:
                settled = _settle(name)
                digest = _content(name)
                if digest and settled and _stamp(name) == stamp:
                    learned.append(memory.Entry(name, stamp, digest))
                else:
                    are_lasting = False
                # A first pass over a cohort takes long, and may be killed.
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    memory.remember(learned)
                    learned, saved_at = [], time.monotonic()
            digests.append(digest)
    finally:
        memory.remember(learned)
    return _Hashed(digests, are_lasting)


def derived_digest(path: str, view: str, compute: Callable[[], str]) -> str:
    """Remembers `compute()`, which must depend only on the file's content and on `view`."""
    name, stamp = os.fsencode(f"{path}\0{view}"), _stamp(path)
    if digest := memory.recall([name]).get((name, stamp)):
        return digest
    settled = _settle(path)
    digest = compute()
    if stamp and settled and _stamp(path) == stamp:
        memory.remember([memory.Entry(name, stamp, digest)])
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
    return "" if status is None else memory.stamp_of(status)


def _settle(path: str | bytes) -> bool:
    """Whether a later write is sure to change the file's stamp. May wait a moment for that."""
    status = regular_file(path)
    if status is None:
        return False
    if status.st_size >= _WORTH_A_WAIT and not memory.has_settled(status):
        time.sleep(memory.FINE_TICK_NS / 1e9)
    return memory.has_settled(status)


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
