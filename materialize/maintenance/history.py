"""A cache's snapshots over time: its log, letting a tag go, and erasing what nothing needs."""

import itertools
from typing import NamedTuple

import msgspec

from materialize.cache.stored import finished_manifest
from materialize.errors import CacheNotFoundError, UsageError
from materialize.storage.assembly import compacted
from materialize.storage.folder import KEPT, as_folder, names_with
from materialize.storage.kept import (
    Version,
    checked_tag,
    holds_in,
    kept_versions,
    known_tags,
    snapshot_in,
    tag_file,
    version_of,
)
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.publish import collect, publish, put_manifest
from materialize.storage.records import InputId, LogEntry
from materialize.storage.snapshots import Held, log_entry, succeeding
from materialize.storage.staging import deliver, workspace
from materialize.storage.stores import Store
from materialize.storage.transfer import send_shards
from materialize.storage.turns import writers_lock


class Logged(NamedTuple):
    entry: LogEntry
    tags: list[str]
    # Whether `load(at=)` can open it.
    is_kept: bool


def log_of(store: Store) -> list[Logged]:
    """Newest first. Tags that were copied in, or are older than the log, come last."""
    current, tags = finished_manifest(store), holds_in(store)
    entries = [*filter(None, [log_entry(Held.at(store, current))]), *reversed(current.earlier)]
    kept = set(map(snapshot_in, names_with(KEPT, store)))
    kept.update(entry.snapshot for entry in entries[:1])
    # A released cache's entry is repeated when the same samples are written again.
    entries = [next(same) for _, same in itertools.groupby(entries, lambda one: one.snapshot)]
    for hold in tags:
        kept.add(hold.snapshot)
        if hold.snapshot not in (entry.snapshot for entry in entries):
            manifest = version_of(store, hold).manifest
            entries.append(LogEntry(hold.snapshot, manifest.key, hold.samples, manifest.origin))
    return [
        Logged(
            one, [hold.tag for hold in tags if hold.snapshot == one.snapshot], one.snapshot in kept
        )
        for one in entries
    ]


def delete_tag(store: Store, name: str) -> None:
    """Deletes the files that only this tag needed, too."""
    if tag_file(checked_tag(name)) not in store.sizes():
        finished_manifest(store)
        known = known_tags(holds_in(store))
        raise CacheNotFoundError(f"The cache at {store.url} has no tag {name!r}. {known}")
    with writers_lock(store):
        store.remove(tag_file(name))
        manifest = finished_manifest(store)
        # Without tags, an earlier release may use it again.
        put_manifest(store, manifest)
        collect(store, manifest)


class Remains(NamedTuple):
    """A snapshot that `compact` had to leave, with files or ids that the cache itself has not."""

    snapshot: str
    # Empty if only a reader holds it.
    tags: list[str]
    bytes: int
    # Those that it has, and the cache no longer does.
    removed_inputs: list[InputId]


class Compaction(NamedTuple):
    bytes: int
    remains: list[Remains]
    # Files that no snapshot lists, but that a running dataset or loop has pinned.
    pinned: list[str]


def compact(store: Store) -> Compaction:
    """Lays the shards as a build from nothing would, and deletes all that nothing holds."""
    finished_manifest(store)
    with workspace(store) as folder:
        manifest, staged = finished_manifest(store), read_manifest(folder)
        snapshot = Held.at(store, manifest).snapshot()
        is_uploaded = not staged or Held.at(folder, staged).snapshot() == snapshot
        if folder.read_draft() or not is_uploaded:
            raise UsageError(
                f"{store.url} has an unfinished build, whose samples would stay. Build again to "
                "finish it, and then compact."
            )
        if folder.url != store.url:
            send_shards(manifest, store, folder)
        manifest = succeeding(staged, compacted(manifest, folder), folder)
        manifest = _without_names_of_removed(manifest)
        publish(folder, manifest, is_copy=True)
        deliver(manifest, folder, store, is_copy=True)
        collect(store, finished_manifest(store), waits=False)
    tags = holds_in(store)
    remains = [
        _remains(
            version, manifest, [hold.tag for hold in tags if KEPT + hold.within == version.file]
        )
        for version in kept_versions(store)
    ]
    own = as_folder(store)
    pinned = sorted(own.leftovers(manifest)) if own else []
    remains = [one for one in remains if one.bytes or one.removed_inputs]
    return Compaction(manifest.stored_bytes, remains, pinned)


def _without_names_of_removed(manifest: Manifest) -> Manifest:
    """The log goes on telling how many inputs came and went."""
    ids = set(manifest.inputs.ids if manifest.inputs else ())
    earlier = (
        msgspec.structs.replace(entry, origin=entry.origin.naming_only(ids))
        for entry in manifest.earlier
    )
    origin = manifest.origin.naming_only(ids)
    return msgspec.structs.replace(manifest, origin=origin, earlier=tuple(earlier), last_update=())


def _remains(version: Version, current: Manifest, tags: list[str]) -> Remains:
    old, shared = version.manifest, current.files
    size = sum(file.size for name, file in old.files.items() if name not in shared)
    ids = set(current.inputs.ids if current.inputs else ())
    removed = [name for name in (old.inputs.ids if old.inputs else ()) if name not in ids]
    return Remains(snapshot_in(version.file), tags, size, removed)
