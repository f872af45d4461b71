"""Finds the caches under a folder, and deletes those that were used longest ago.

Finding them touches none of their times, and follows no link.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from materialize.errors import CorruptCacheError, MaterializeError
from materialize.storage.folder import (
    DAMAGE_NOTE,
    DRAFT,
    JOURNAL,
    LOCK,
    TAG,
    Folder,
    is_journal_file,
    is_leftover,
    is_ours,
    names_with,
)
from materialize.storage.locks import is_pinned
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.packed import laid_out
from materialize.storage.packs import PACKS, REST
from materialize.storage.verify import wrong_sizes
from materialize.text import counted

State = Literal["finished", "refreshed", "unfinished", "building", "damaged", "unreadable"]

_BEING_BUILT = "it is being built"


@dataclass(frozen=True)
class Entry:
    path: Path
    state: State
    samples: int | None
    manifest: Manifest | None
    bytes: int
    last_used: float


def find_caches(root: Path) -> list[Entry]:
    """Every cache at or under `root`, in the order of their paths."""
    entries: list[Entry] = []
    for parent, folders, files in os.walk(root):
        if JOURNAL in folders or any(name == MANIFEST or is_leftover(name) for name in files):
            entries += _entry(Path(parent))
        folders[:] = sorted(set(folders) - {JOURNAL, PACKS})
    return entries


def own_files(path: Path) -> list[Path]:
    """The cache's own files, with those that make it look like a cache first."""
    files = [path / name for name in _file_names(path) if is_ours(name)]
    files += [
        path / JOURNAL / name for name in _file_names(path / JOURNAL) if is_journal_file(name)
    ]
    return sorted(files, key=lambda file: (file.name != MANIFEST, file.name != DRAFT, file))


def _is_in_packs(path: Path) -> bool:
    """Whether it is a bucket that is mounted, or that another tool has copied."""
    return (path / PACKS).is_dir()


def _packed_files(path: Path) -> list[Path]:
    rests = [path / name for name in _file_names(path) if name.endswith(REST)]
    return [*rests, *(path / PACKS / name for name in _file_names(path / PACKS))]


def is_being_built(path: Path) -> bool:
    return _is_locked(path / LOCK)


def is_being_read(path: Path) -> bool:
    """A live dataset pins the folder, and any other the tables of its shards."""
    tables = [file for file in own_files(path) if file.suffix == ".rows"]
    return is_pinned(path) or any(map(_is_locked, tables))


def _is_locked(file: Path) -> bool:
    return not file.is_symlink() and is_pinned(file)


def _file_names(folder: Path) -> list[str]:
    if folder.name == JOURNAL and folder.is_symlink():
        return []
    try:
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _size(file: Path) -> int:
    try:
        return file.lstat().st_size
    except FileNotFoundError:  # A builder has just sealed it into a shard.
        return 0


def _entry(path: Path) -> Iterator[Entry]:
    last_used, files = path.stat().st_mtime, own_files(path)
    if _is_in_packs(path):
        files += _packed_files(path)
    state: State
    try:
        state, samples, manifest = _inspect(Folder(path))
    except CorruptCacheError:
        if files == [path / MANIFEST]:
            return  # A file of the user's that has our name.
        state, samples, manifest = "damaged", None, None
    except (MaterializeError, OSError):
        state, samples, manifest = "unreadable", None, None
    if is_being_built(path):
        state = "building"
    yield Entry(path, state, samples, manifest, sum(map(_size, files)), last_used)


def _inspect(folder: Folder) -> tuple[State, int | None, Manifest | None]:
    store = laid_out(folder)
    if manifest := read_manifest(store):
        if (folder.path / DAMAGE_NOTE).exists() or wrong_sizes(store, manifest.shards):
            return "damaged", manifest.count, manifest
        return "refreshed" if manifest.replaced else "finished", manifest.count, manifest
    if draft := folder.read_draft():
        return "unfinished", folder.committed(draft), draft
    return "unfinished", None, None


class Verdict(NamedTuple):
    entry: Entry
    # Why a cache that was due to go has stayed.
    spared: str | None
    failed: bool = False


def prune(
    root: Path, *, older_than: float | None, max_size: int | None, dry_run: bool = False
) -> Iterator[Verdict]:
    """Deletes caches unused for `older_than` seconds, then more until `max_size` bytes remain."""
    entries = sorted(find_caches(root), key=lambda entry: entry.last_used)
    total, now = sum(entry.bytes for entry in entries), time.time()
    for entry in entries:
        too_old = older_than is not None and now - entry.last_used > older_than
        if not too_old and (max_size is None or total <= max_size):
            return
        try:
            verdict = Verdict(entry, _reason_to_spare(entry))
            if not verdict.spared and not dry_run:
                _delete(Folder(entry.path))
        except BlockingIOError:
            verdict = Verdict(entry, _BEING_BUILT)
        except (MaterializeError, OSError) as error:
            verdict = Verdict(entry, str(error), failed=True)
        if not verdict.spared:
            total -= entry.bytes
        yield verdict


def _reason_to_spare(entry: Entry) -> str | None:
    # All this comes before locking, which would itself count as a use.
    if entry.state == "building":
        return _BEING_BUILT
    if entry.state == "unreadable":
        return "it cannot be read, so its files cannot be told from others"
    if _is_in_packs(entry.path):
        return "it is a bucket's folder, whose readers leave no trace"
    if tags := names_with(TAG, Folder(entry.path)):
        return f"it has {counted(len(tags), 'tag')}"
    if is_being_read(entry.path):
        return "a dataset is reading it"
    if entry.path.stat().st_mtime != entry.last_used:
        return "it was used just now"
    return None


def _delete(folder: Folder) -> None:
    with folder.locked():
        for file in own_files(folder.path):
            if file.name != LOCK:
                file.unlink(missing_ok=True)
        _remove_if_empty(folder.journal.path)
    _remove_if_empty(folder.path)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
