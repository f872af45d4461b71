"""Finds the caches under a folder, without touching their times or following a link."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from materialize.errors import CorruptCacheError, MaterializeError
from materialize.storage.folder import (
    DAMAGE_NOTE,
    DRAFT,
    JOURNAL,
    LOCK,
    Folder,
    is_journal_file,
    is_leftover,
    is_ours,
)
from materialize.storage.locks import is_pinned
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.packed import PackedStore
from materialize.storage.packs import PACKS, REST
from materialize.storage.verify import wrong_sizes

State = Literal["finished", "refreshed", "unfinished", "building", "damaged", "unreadable"]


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


def is_in_packs(path: Path) -> bool:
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
    if is_in_packs(path):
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
    store = PackedStore(folder) if is_in_packs(folder.path) else folder
    if manifest := read_manifest(store):
        if (folder.path / DAMAGE_NOTE).exists() or wrong_sizes(store, manifest.shards):
            return "damaged", manifest.count, manifest
        return "refreshed" if manifest.replaced else "finished", manifest.count, manifest
    if draft := folder.read_draft():
        return "unfinished", folder.committed(draft), draft
    return "unfinished", None, None
