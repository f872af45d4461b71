"""Finds the caches under a folder, and deletes those that were used longest ago.

Finding them touches none of their times, and follows no link. A bucket does not tell who reads
it, so there a cache was last used when it was last written.
"""

import contextlib
import os
import re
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
from materialize.storage.objects import Listed, ObjectStore
from materialize.storage.packed import laid_out
from materialize.storage.packs import PACK_FILE, PACKS, REST
from materialize.storage.places import is_staging_folder
from materialize.storage.stores import Store, in_threads
from materialize.storage.turns import SILENT_SECONDS, turn
from materialize.storage.verify import wrong_sizes
from materialize.text import counted

State = Literal["finished", "refreshed", "unfinished", "building", "damaged", "unreadable"]

_BEING_BUILT, _JUST_USED = "it is being built", "it was used just now"
_REASONS = {
    "building": _BEING_BUILT,
    "unreadable": "it cannot be read, so its files cannot be told from others",
}


@dataclass(frozen=True)
class Entry:
    # A folder, or a URL.
    path: Path | str
    state: State
    samples: int | None
    manifest: Manifest | None
    bytes: int
    last_used: float


def find_caches(root: Path | str) -> list[Entry]:
    """Every cache at or under a folder or a bucket's URL, in the order of their paths."""
    if isinstance(root, str):
        return _caches_in_bucket(ObjectStore(root))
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
    state, samples, manifest = _inspect(Folder(path))
    if state == "damaged" and not manifest and files == [path / MANIFEST]:
        return  # A file of the user's that has our name.
    if is_staging_folder(path) and manifest:
        # Its other shards lie in the bucket that it has yet to reach.
        state = "unfinished"
    if is_being_built(path):
        state = "building"
    yield Entry(path, state, samples, manifest, sum(map(_size, files)), last_used)


def _inspect(place: Folder | ObjectStore) -> tuple[State, int | None, Manifest | None]:
    try:
        store = laid_out(place)
        if manifest := read_manifest(store):
            if DAMAGE_NOTE in place.sizes() or wrong_sizes(store, manifest.shards):
                return "damaged", manifest.count, manifest
            return "refreshed" if manifest.replaced else "finished", manifest.count, manifest
        if isinstance(place, Folder) and (draft := place.read_draft()):
            return "unfinished", place.committed(draft), draft
    except CorruptCacheError:
        return "damaged", None, None
    except (MaterializeError, OSError):
        return "unreadable", None, None
    return "unfinished", None, None


def _caches_in_bucket(root: ObjectStore) -> list[Entry]:
    entries: list[Entry] = []
    level = [root]
    while level:
        visited, level = [*in_threads(_visit, level)], []
        for found, subfolders in visited:
            entries += found
            level += subfolders
    return sorted(entries, key=lambda entry: str(entry.path).split("/"))


def _visit(bucket: ObjectStore) -> tuple[list[Entry], list[ObjectStore]]:
    """The cache that lies here, if one does, and the folders that may hold more."""
    listing = bucket.listing()
    names = [name for name, one in listing.items() if one.time is None]
    subfolders = [bucket.subfolder(name) for name in names if name not in (JOURNAL, PACKS)]
    own = _own_objects(bucket, listing)
    if not own:
        return [], subfolders
    state, samples, manifest = _inspect(bucket)
    if state == "damaged" and not manifest and [*own] == [MANIFEST]:
        return [], subfolders
    if LOCK in listing and time.time() - (listing[LOCK].time or 0) < SILENT_SECONDS:
        state = "building"
    size = sum(one.size for one in own.values())
    return [Entry(bucket.url, state, samples, manifest, size, _last_written(own))], subfolders


def _own_objects(bucket: ObjectStore, listing: dict[str, Listed]) -> dict[str, Listed]:
    """By their paths below it. The lock is left out."""
    own = {name: one for name, one in listing.items() if is_ours(name.removesuffix(REST))}
    if PACKS in listing:
        packs = bucket.subfolder(PACKS).listing().items()
        own |= {f"{PACKS}/{name}": one for name, one in packs if re.fullmatch(PACK_FILE, name)}
    return {name: one for name, one in own.items() if one.time and name != LOCK}


def _last_written(objects: dict[str, Listed]) -> float:
    return max((one.time or 0 for one in objects.values()), default=0)


class Verdict(NamedTuple):
    entry: Entry
    # Why a cache that was due to go has stayed.
    spared: str | None
    failed: bool = False


def prune(
    root: Path | str, *, older_than: float | None, max_size: int | None, dry_run: bool = False
) -> Iterator[Verdict]:
    """Deletes caches unused for `older_than` seconds, then more until `max_size` bytes remain."""
    entries = sorted(find_caches(root), key=lambda entry: entry.last_used)
    total, now = sum(entry.bytes for entry in entries), time.time()
    for entry in entries:
        too_old = older_than is not None and now - entry.last_used > older_than
        if not too_old and (max_size is None or total <= max_size):
            return
        try:
            verdict = Verdict(entry, _REASONS.get(entry.state) or _pruned(entry, dry_run))
        except BlockingIOError:
            verdict = Verdict(entry, _BEING_BUILT)
        except (MaterializeError, OSError) as error:
            verdict = Verdict(entry, str(error), failed=True)
        if not verdict.spared:
            total -= entry.bytes
        yield verdict


def _pruned(entry: Entry, dry_run: bool) -> str | None:
    """Deletes it, or else returns the reason to spare it."""
    if isinstance(entry.path, Path):
        # This comes before locking, which would itself count as a use.
        reason = _reason_to_spare(entry.path, entry.last_used)
        if not reason and not dry_run:
            _delete(Folder(entry.path))
        return reason
    bucket = ObjectStore(entry.path)
    with contextlib.nullcontext() if dry_run else turn(bucket, lambda: None, waits=False):
        own = _own_objects(bucket, bucket.listing())
        reason = _tags_of(bucket) or (_JUST_USED if _last_written(own) != entry.last_used else None)
        if not reason and not dry_run:
            bucket.remove(MANIFEST)
            list(in_threads(bucket.remove, own.keys() - {MANIFEST}))
        return reason


def _tags_of(store: Store) -> str | None:
    tags = names_with(TAG, store)
    return f"it has {counted(len(tags), 'tag')}" if tags else None


def _reason_to_spare(path: Path, last_used: float) -> str | None:
    if _is_in_packs(path):
        return "it is a bucket's folder, whose readers leave no trace"
    if tags := _tags_of(Folder(path)):
        return tags
    if is_being_read(path):
        return "a dataset is reading it"
    return _JUST_USED if path.stat().st_mtime != last_used else None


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
