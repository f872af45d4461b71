"""`load`, which opens a finished cache without its source, and the local copy that it can keep."""

import functools
import io
import os
import sys
from dataclasses import replace

import msgspec

from materialize.cache.cache import Cache, untraced
from materialize.cache.stored import (
    StoredCache,
    inspected_manifest,
    mark_used,
    refuse_part,
    with_current_manifest,
)
from materialize.cache.view import View
from materialize.errors import UsageError
from materialize.limits import size_in_bytes
from materialize.storage.folder import COPY_NOTE, DAMAGE_NOTE, Folder
from materialize.storage.kept import find, reader_mark
from materialize.storage.manifest import Manifest, readable_manifest
from materialize.storage.mirror import Mirror
from materialize.storage.places import PathLike, open_store, same_place
from materialize.storage.publish import tidy
from materialize.storage.snapshots import CACHE_USE, Held, refuse_other_cache, rows_to_read
from materialize.storage.stores import LocalStore, Store
from materialize.storage.transfer import transfer
from materialize.storage.verify import damage_error, evident_damage

_REMEDY = "Give local= a folder for this cache alone, or delete that one."


@untraced
def load(
    path: PathLike,
    *,
    local: PathLike | None = None,
    local_limit: int | str | None = None,
    at: str | None = None,
) -> Cache:
    """Opens a finished cache, without its source. An unfinished one is never served.

    With `local`, it keeps a checked copy in that folder, fetches only what the copy lacks, and
    serves from it. Processes that share the folder fetch each file once. With `local_limit` too,
    it fetches nothing: a loader does as it goes, and keeps at most that much in the folder. `at` is
    a tag, or a snapshot that is still kept.

        ds = load("cache/crops").dataset(batch_size=64)
        cache = load("gs://bucket/crops", local="/scratch/crops")
        cache = load("cache/crops", at="week-52")
    """
    if local_limit is not None:
        return _with_mirror(path, local, size_in_bytes("local_limit", local_limit), at)
    if at is not None:
        return _load_at(path, local, at)
    store = open_store(path) if local is None else _local_copy(path, local)
    manifest, damage = inspected_manifest(store, evident_damage)
    if damage:
        raise damage_error(store, damage)
    refuse_part(store, manifest)
    mark_used(store)
    if local is None:
        return Cache(store, manifest)
    # A source that calls this depends on the origin, since the copy lags behind.
    assert manifest.schema
    origin = StoredCache(open_for_python(path), manifest, manifest.count, manifest.schema)
    copy = replace(StoredCache.opened(store, manifest, manifest.count), origin=origin.store.url)
    sys.audit(CACHE_USE, "load", (origin, copy))
    return Cache._of(View((copy,)), {})


def _with_mirror(path: PathLike, local: PathLike | None, limit: int, at: str | None) -> Cache:
    if local is None:
        raise UsageError("local_limit bounds the folder that local= names. Pass that too.")
    folder, cache = _local_folder(local), load(path, at=at)
    (part,) = cache._view.parts
    if same_place(part.store, folder):
        return cache
    mirror = Mirror.prepared(folder, part.spans(), limit)
    return Cache._of(View((replace(part, mirror=mirror),)), {})


def _load_at(path: PathLike, local: PathLike | None, at: str) -> Cache:
    if not isinstance(at, str):
        raise UsageError(f"at must be a tag or a snapshot, as text, got {at!r}.")
    folder = None if local is None else _local_folder(local)
    origin = open_for_python(path) if folder else open_store(path)
    (store, manifest, file), count, named_by = find(origin, at)
    refuse_part(origin, manifest)
    mark_used(origin)
    cache = replace(StoredCache.opened(store, manifest, count), file=file, named_by=named_by)
    sys.audit(CACHE_USE, "load", (cache,))
    if folder and not same_place(origin, folder):
        # It is opened first, so that it is kept if another process moves the copy on at once.
        cache = replace(StoredCache.opened(folder, manifest, count), named_by="")
        _update(folder, store, manifest)
        cache = replace(cache, mark=reader_mark(folder, manifest), origin=origin.url)
    return Cache._of(View((cache.reopened(),)), {})


class _Note(msgspec.Struct):
    """Says that a folder is a copy of `origin`, as long as it holds one of these caches."""

    origin: str
    caches: list[str]


def open_for_python(path: PathLike) -> Store:
    """Opens a place whose files no graph has to read, so that it may be any of fsspec's."""
    return open_store(path, for_copy=True)


def _local_copy(path: PathLike, local: PathLike) -> Store:
    """Makes the folder `local` hold what `path` holds now, and returns it."""
    origin, folder = open_for_python(path), _local_folder(local)
    if same_place(origin, folder):
        return folder
    mark_used(origin)
    try:
        with_current_manifest(origin, functools.partial(_update, folder, origin))
    except PermissionError as error:
        if not _holds_whole_copy(folder, origin):
            raise
        raise type(error)(
            f"{error}\nThe copy in {folder.url} is whole, but may be out of date. To use it "
            f"anyway, call load({folder.url!r})."
        ) from error
    return folder


def _holds_whole_copy(folder: Folder, origin: Store) -> bool:
    held = readable_manifest(folder)
    return held is not None and _is_our_copy(folder, origin, held) and _looks_whole(folder, held)


def _local_folder(local: PathLike) -> Folder:
    store = open_store(local) if isinstance(local, str | os.PathLike) and local else None
    if not isinstance(store, LocalStore):
        raise UsageError(f"local must be the name of a folder on this machine, got {local!r}.")
    return Folder(store.path)


def _update(folder: Folder, origin: Store, manifest: Manifest) -> None:
    """Processes that share the folder take turns, and all but the first find nothing to fetch."""
    refuse_part(origin, manifest)
    held = readable_manifest(folder)
    if held == manifest and _looks_whole(folder, manifest):
        tidy(folder)
        return
    if not _is_our_copy(folder, origin, held):
        refuse_other_cache(Held.at(origin, manifest), folder, _REMEDY)
    _write_note(folder, origin, [held, manifest] if held else [manifest])
    transfer(manifest, origin, folder, trust_listed=True)
    if not _looks_whole(folder, manifest):
        transfer(manifest, origin, folder)


def _looks_whole(folder: Folder, manifest: Manifest) -> bool:
    return DAMAGE_NOTE not in folder.sizes() and not evident_damage(folder, manifest)


def _write_note(folder: Folder, origin: Store, caches: list[Manifest]) -> None:
    """It comes before the copy, so it names both what the folder holds and what it is about to."""
    note = _Note(origin.url, [_name_of(Held.at(folder, cache)) for cache in caches])
    # Under the lock, or another process would clear it away as a half-written file.
    with folder.locked(lambda: None):
        folder.put(COPY_NOTE, io.BytesIO(msgspec.json.encode(note)))


def _name_of(cache: Held) -> str:
    """Its snapshot, if the manifest alone tells it. Otherwise, what release 0.2 noted."""
    manifest = cache.manifest
    if rows_to_read(cache.spans):
        return f"{manifest.key} {manifest.lineage} {manifest.count}"
    return f"{manifest.key} {cache.snapshot()}"


def _is_our_copy(folder: Folder, origin: Store, held: Manifest | None) -> bool:
    """Whether all that the folder holds came from `origin`, so that replacing it loses no work."""
    try:
        note = msgspec.json.decode((folder.path / COPY_NOTE).read_bytes(), type=_Note)
    except (FileNotFoundError, ValueError, msgspec.MsgspecError):
        return False
    if note.origin != origin.url or folder.journal.sizes():
        return False
    return held is None or _name_of(Held.at(folder, held)) in note.caches
