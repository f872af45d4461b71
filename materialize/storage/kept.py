"""Snapshots that stay after their cache has moved on: for a tag, for a reader, or for a while.

Such a snapshot has a copy of its manifest beside the cache's own, and no file that one of these
lists is deleted. The copy stays as long as a hold names it, or a reader on this machine marks it.
"""

import contextlib
import hashlib
import io
import time
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from materialize.errors import CacheNotFoundError, CorruptCacheError, UsageError
from materialize.storage.block import Count
from materialize.storage.envelope import FORMAT_VERSION, unwrapped, wrap
from materialize.storage.folder import KEPT, KEPT_NAME, TAG, UNTIL, as_folder, names_with
from materialize.storage.locks import ReaderMark, is_marked
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.packed import PackedStore
from materialize.storage.snapshots import Held, rows_to_read
from materialize.storage.stores import Store

# A bucket cannot tell who reads it, so a replaced snapshot stays there for at least this long.
BUCKET_DAYS = 3
_DAY = 24 * 3600
_MOST_TAGS_NAMED = 20

_Snapshot = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
_KeptName = Annotated[str, msgspec.Meta(pattern=rf"^{KEPT_NAME}\Z")]


class Hold(msgspec.Struct, frozen=True, omit_defaults=True):
    """Keeps the manifest that is named `within`, for the sake of its first `samples`."""

    snapshot: _Snapshot
    samples: Count
    within: _KeptName
    # It has one of these: a name, or the time at which it ends.
    tag: str = ""
    until: Count = 0

    @property
    def file(self) -> str:
        return tag_file(self.tag) if self.tag else UNTIL + self.within


class Version(NamedTuple):
    """One of a cache's manifests, with the store that shows its files."""

    store: Store
    manifest: Manifest
    file: str

    @property
    def held(self) -> Held:
        return Held.at(self.store, self.manifest)


def tag_file(name: str) -> str:
    """A name is any text, so only its hash is in a path."""
    return TAG + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]


def inputs_told(manifest: Manifest) -> tuple[object, ...]:
    """What decides which input each sample is of. Equal snapshots may differ in it."""
    return manifest.inputs, sorted(manifest.input_reads.items()), manifest.skipped


def inputs_hash(manifest: Manifest) -> str:
    told = msgspec.json.encode(inputs_told(manifest))
    return hashlib.sha256(told).hexdigest()[:16]


def kept_name(snapshot: str, manifest: Manifest) -> str:
    """Under one name, a manifest is only ever replaced by one that a reader cannot tell from it."""
    if not (manifest.inputs or manifest.skipped):
        return snapshot
    return f"{snapshot}-{inputs_hash(manifest)}"


def snapshot_in(file: str) -> str:
    """That of a kept manifest's file."""
    return file.removeprefix(KEPT).partition("-")[0]


def store_for(store: Store, file: str) -> Store:
    """In a bucket, each manifest says how its own shards are packed."""
    if isinstance(store, PackedStore) and store.manifest_file != file:
        return PackedStore(store.objects, file)
    return store


def read_version(store: Store, file: str) -> Version | None:
    store = store_for(store, file)
    manifest = read_manifest(store, file)
    return Version(store, manifest, file) if manifest else None


def kept_versions(store: Store) -> Iterator[Version]:
    """Those that can be read."""
    for file in sorted(names_with(KEPT, store)):
        with contextlib.suppress(CorruptCacheError):
            if version := read_version(store, file):
                yield version


def read_hold(store: Store, file: str) -> Hold | None:
    try:
        text = store.read(file)
    except FileNotFoundError:
        return None
    try:
        with unwrapped(text, file) as body:
            hold = msgspec.json.decode(body, type=Hold)
        if hold.file == file:
            return hold
    except CorruptCacheError:
        pass
    raise CorruptCacheError(
        f"{store.url}/{file} is damaged. Restore it from a copy, or delete it to give up the "
        "snapshot that it kept."
    )


def holds_in(store: Store, prefix: str = TAG) -> list[Hold]:
    holds = (read_hold(store, file) for file in names_with(prefix, store))
    return sorted(filter(None, holds), key=lambda hold: hold.tag)


def put_hold(store: Store, hold: Hold) -> None:
    store.put(hold.file, io.BytesIO(wrap(FORMAT_VERSION, msgspec.to_builtins(hold))))


def encoded(store: Store, manifest: Manifest, version: int = 1) -> io.BytesIO:
    """A manifest's file for this store, declaring at least that format version."""
    if isinstance(store, PackedStore):
        return io.BytesIO(store.encoded(manifest, version))
    return io.BytesIO(manifest.encode(version))


def find(store: Store, at: str) -> tuple[Version, int, str]:
    """Finds a tag, or else a snapshot. Returns it, its count, and the tag's file if it is one."""
    if hold := read_hold(store, tag_file(at)):
        return version_of(store, hold), hold.samples, hold.file
    current = read_version(store, MANIFEST)
    if current and current.held.snapshot() == at:
        return current, current.manifest.count, ""
    for file in sorted(names_with(KEPT, store)):
        if snapshot_in(file) == at and (version := read_version(store, file)):
            return version, version.manifest.count, ""
    tags = holds_in(store)
    for hold in tags:
        if hold.snapshot == at:
            return version_of(store, hold), hold.samples, ""
    if not current and not tags:
        raise CacheNotFoundError(f"There is no cache at {store.url}. Check the path, or build it.")
    if current and at in (entry.snapshot for entry in current.manifest.earlier):
        problem = f"no longer keeps the snapshot {at}, since no tag or reader held it"
    else:
        problem = f"has no tag or snapshot {at!r}"
    raise CacheNotFoundError(f"The cache at {store.url} {problem}. {known_tags(tags)}")


def known_tags(tags: list[Hold]) -> str:
    if not tags:
        return "It has no tags."
    named = ", ".join(repr(hold.tag) for hold in tags[:_MOST_TAGS_NAMED])
    rest = len(tags) - _MOST_TAGS_NAMED
    return f"Its tags are {named}{f' and {rest:,} more' if rest > 0 else ''}."


def version_of(store: Store, hold: Hold) -> Version:
    version = read_version(store, KEPT + hold.within)
    if version is None or version.manifest.count < hold.samples:
        raise CorruptCacheError(
            f"{store.url}/{KEPT}{hold.within}, which the tag {hold.tag!r} needs, is missing. "
            "Restore it from a copy, or delete the tag."
        )
    return version


def is_on(store: Store, hold: Hold, snapshot: str, manifest: Manifest) -> bool:
    """Whether it keeps that snapshot of the manifest, with the same input ids."""
    if hold.snapshot != snapshot:
        return False
    # A damaged one is for its readers to report, and for a copy to mend.
    with contextlib.suppress(CorruptCacheError):
        return version_of(store, hold).manifest.has_ids_of(manifest)
    return True


def checked_tag(name: object) -> str:
    if not isinstance(name, str) or not name or name.encode(errors="replace").decode() != name:
        raise UsageError(f"A tag's name must be text, such as 'week-52', got {name!a}.")
    return name


def _mark_name(cache: Held) -> str:
    """Its snapshot, unless that would take a read. Then it is a name for the rows themselves."""
    snapshot = None if rows_to_read(cache.spans) else cache.snapshot()
    return snapshot or " ".join(f"{one.block.table} {one.low} {one.high}" for one in cache.spans)


def reader_mark(store: Store, manifest: Manifest, snapshot: str = "") -> ReaderMark | None:
    """While it lives, an update keeps this manifest. Give its `snapshot` if that is at hand."""
    folder = as_folder(store)
    if folder is None or manifest.replaced:
        return None
    return ReaderMark(folder.path, snapshot or _mark_name(Held.at(store, manifest)))


def has_reader(store: Store, manifest: Manifest) -> bool:
    folder = as_folder(store)
    if folder is None:
        return False
    cache = Held.at(store, manifest)
    with contextlib.suppress(OSError):
        names = {_mark_name(cache), cache.snapshot() or ""}
        return any(is_marked(folder.path, name) for name in names)
    return False


def keep_if_in_use(store: Store, old: Manifest, new: Manifest) -> None:
    """Comes before `new` is published. Whoever reads another source's samples is to be stopped."""
    if old.key != new.key or old.replaced or new.replaced:
        return
    if store.is_local and not has_reader(store, old):
        return
    before, after = Held.at(store, old), Held.at(store, new)
    snapshot = before.snapshot()
    if snapshot is None or (snapshot == after.snapshot() and inputs_told(old) == inputs_told(new)):
        return
    if store.is_local and not old.inputs and after.begins_with(before):
        # A reader finds its samples in the extended cache, and a dataset has pinned its files.
        return
    name = kept_name(snapshot, old)
    store.put(KEPT + name, encoded(store, old))
    if not store.is_local:
        midnight = (int(time.time()) // _DAY + 1 + BUCKET_DAYS) * _DAY
        put_hold(store, Hold(snapshot, old.count, name, until=midnight))


def follow_current(store: Store, manifest: Manifest) -> None:
    """If the same samples are kept too, they need no files but the ones that they now lie in."""
    kept = names_with(KEPT, store)
    snapshot = Held.at(store, manifest).snapshot() if kept else None
    if snapshot and (file := KEPT + kept_name(snapshot, manifest)) in kept:
        store.put(file, encoded(store, manifest))


def release(store: Store, *, waits: bool = True) -> None:
    """Deletes the kept manifests that nothing holds. Unless it `waits`, time holds none."""
    for file in _unheld(store, waits):
        store.remove(file)


def has_unheld(store: Store) -> bool:
    return bool(_unheld(store, waits=True))


def _unheld(store: Store, waits: bool) -> list[str]:
    """Holds that have ended, and then manifests."""
    kept = names_with(KEPT, store)
    try:
        holds = holds_in(store) + holds_in(store, UNTIL) if kept else []
    except CorruptCacheError:
        # It may have held any of them.
        return []
    lasting = {hold for hold in holds if hold.tag or (waits and hold.until > time.time())}
    free = sorted(kept - {KEPT + hold.within for hold in lasting})
    ended = [hold.file for hold in holds if hold not in lasting]
    return ended + [file for file in free if not _is_open(store, file)]


def _is_open(store: Store, file: str) -> bool:
    with contextlib.suppress(CorruptCacheError):
        version = read_version(store, file) if store.is_local else None
        return version is not None and has_reader(store, version.manifest)
    return False
