"""Copies a cache between folders and object stores, with its tags."""

import msgspec

from materialize.cache.stored import finished_manifest, mark_used, with_current_manifest
from materialize.errors import CorruptCacheError, UsageError
from materialize.storage.folder import TAG, names_with
from materialize.storage.kept import (
    Hold,
    encoded,
    follow_current,
    holds_in,
    is_on,
    put_hold,
    read_hold,
    version_of,
)
from materialize.storage.manifest import Manifest, readable_manifest
from materialize.storage.places import PathLike, open_store, same_place
from materialize.storage.publish import collect, put_manifest
from materialize.storage.snapshots import Held, is_later, refuse_other_cache
from materialize.storage.stores import Store
from materialize.storage.transfer import send_shards, transfer
from materialize.storage.turns import turn, writers_lock
from materialize.storage.verify import evident_damage

_REMEDY = "Give another DST, or pass --overwrite to replace it."


def copy(source: PathLike, destination: PathLike, *, overwrite: bool = False) -> int:
    """Returns the bytes sent. Files that an earlier, interrupted copy left whole are kept."""
    origin, target = open_store(source, for_copy=True), open_store(destination, for_copy=True)
    if same_place(origin, target):
        raise UsageError(f"{origin.url} and {target.url} are the same place. Give another DST.")

    def send(manifest: Manifest) -> int:
        mark_used(origin)
        cache = Held.at(origin, manifest)
        if not overwrite:
            refuse_other_cache(cache, target, _REMEDY)
        return transfer(manifest, origin, target, trust_listed=_updates_bucket(cache, target))

    with turn(target):
        tags = _tags_to_send(origin, target, overwrite)
        sent = with_current_manifest(origin, send)
        return sent + (_send_tags(tags, origin, target) if tags else 0)


def _tags_to_send(origin: Store, target: Store, overwrite: bool) -> list[Hold]:
    tags = holds_in(origin)
    for hold in [] if overwrite else tags:
        there = read_hold(target, hold.file)
        if there and not is_on(target, there, hold.snapshot, version_of(origin, hold).manifest):
            raise UsageError(
                f"{target.url} has the tag {hold.tag!r} on another snapshot, and a tag does not "
                "move. Delete it there, or pass --overwrite."
            )
    return tags


def _send_tags(tags: list[Hold], origin: Store, target: Store) -> int:
    """Each goes last, after its shards and its manifest. The target's other tags stay."""
    sent = 0
    with writers_lock(target):
        current = finished_manifest(target)
        if not names_with(TAG, target):
            put_manifest(target, current, has_tags=True)
        for hold in tags:
            if not _is_kept_whole(target, hold):
                store, manifest, file = version_of(origin, hold)
                own = tuple(shard for shard in manifest.shards if shard.table not in current.files)
                sent += send_shards(msgspec.structs.replace(manifest, shards=own), store, target)
                target.put(file, encoded(target, manifest))
            if not _has_hold(target, hold):
                put_hold(target, hold)
        follow_current(target, current)
        collect(target, current)
    return sent


def _is_kept_whole(store: Store, hold: Hold) -> bool:
    try:
        version = version_of(store, hold)
    except CorruptCacheError:
        return False
    return not evident_damage(version.store, version.manifest)


def _has_hold(store: Store, hold: Hold) -> bool:
    try:
        return read_hold(store, hold.file) == hold
    except CorruptCacheError:
        return False


def _updates_bucket(cache: Held, target: Store) -> bool:
    """Reading back the shards that an update has kept would cost as much as a whole download.

    A copy of the same cache does read them all, since that is how a damaged one is mended.
    """
    stored = None if target.is_local else readable_manifest(target)
    return stored is not None and is_later(cache, Held.at(target, stored))
