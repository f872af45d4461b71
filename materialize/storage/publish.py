"""The one way in which a cache appears, and in which what it replaces is cleared away.

Builds, copies, conversions and merges all put their shards in place first, and then come here.
The caller holds a local folder's lock. In a bucket, it has held the turn since it began to upload.
"""

import contextlib
import io

import msgspec

from materialize.errors import CorruptCacheError
from materialize.storage.folder import (
    DAMAGE_NOTE,
    JOURNAL,
    KEPT,
    LOCK,
    TAG,
    Folder,
    as_folder,
    is_leftover,
    names_with,
)
from materialize.storage.journal import drop_chunks_of_damaged_notes
from materialize.storage.kept import (
    follow_current,
    has_unheld,
    keep_if_in_use,
    read_version,
    release,
)
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest, readable_manifest
from materialize.storage.packed import PackedStore
from materialize.storage.places import empty, remove_if_empty, staging_folder
from materialize.storage.snapshots import succeeding
from materialize.storage.stores import Store
from materialize.storage.turns import turn


def put_manifest(store: Store, manifest: Manifest, *, has_tags: bool = False) -> None:
    """The moment at which the cache changes. The file appears whole or not at all."""
    # An earlier release would delete the shards that only a tag needs.
    least_version = 3 if has_tags or names_with(TAG, store) else 1
    if isinstance(store, PackedStore):
        store.put_manifest(manifest, least_version)
    else:
        store.put(MANIFEST, io.BytesIO(manifest.encode(least_version)))


def publish(
    store: Store, manifest: Manifest, *, ends_build: bool = False, is_copy: bool = False
) -> None:
    """Makes `manifest` the cache, and then deletes the files that no kept snapshot needs.

    An unfinished build of the same source stays, unless this is its end. The cache that was there
    goes into the new one's history, unless that is a copy, which brings its own.
    """
    old = readable_manifest(store)
    if not is_copy:
        manifest = succeeding(old, manifest, store)
    if old:
        keep_if_in_use(store, old, manifest)
    put_manifest(store, manifest)
    follow_current(store, manifest)
    release(store)
    folder = as_folder(store)
    if folder is None:
        _remove_unlisted(store, manifest)
        return
    draft = None if ends_build else _draft_of_source(folder, manifest.key)
    if draft is None:
        folder.clear_journal()
    else:
        _build_on(manifest, draft, folder)
    # A dataset over another source's samples must fail rather than go on serving them.
    is_replaced = old and old.key != manifest.key and old.lineage != manifest.lineage
    folder.collect(manifest, draft, regardless=old.files if old and is_replaced else ())
    folder.remove(DAMAGE_NOTE)


def _build_on(manifest: Manifest, draft: Manifest, folder: Folder) -> None:
    """Lets an unfinished build take samples from a cache that was merged or copied in meanwhile."""
    is_known = manifest.lineage in (draft.lineage, *draft.ancestors)
    if not is_known and not manifest.replaced and not draft.replaced:
        ancestors = (*draft.ancestors, manifest.lineage)
        folder.write_draft(msgspec.structs.replace(draft, ancestors=ancestors))


def collect(store: Store, manifest: Manifest, *, waits: bool = True) -> None:
    """Deletes what the cache, its unfinished build and its kept snapshots do not need."""
    with turn(store):
        release(store, waits=waits)
        if folder := as_folder(store):
            folder.collect(manifest, folder.read_draft())
        # Another writer may have had its turn since the caller read the manifest.
        elif current := read_manifest(store):
            _remove_unlisted(store, current)


def _remove_unlisted(store: Store, manifest: Manifest) -> None:
    """For a remote store, which has no journal or pins."""
    try:
        kept = [*filter(None, (read_version(store, file) for file in names_with(KEPT, store)))]
    except CorruptCacheError:
        # It may have listed any shard.
        return
    if isinstance(store, PackedStore):
        store.remove_unlisted(
            [one.store.listed for one in kept if isinstance(one.store, PackedStore)]
        )
        return
    unlisted = set(store.sizes()).difference(manifest.files, *(one.manifest.files for one in kept))
    for name in filter(is_leftover, unlisted):
        store.remove(name)


def begin(folder: Folder, draft: Manifest, earlier: Manifest | None) -> None:
    """Starts a build's journal, and deletes what earlier builds left that it does not need.

    `earlier` is the journal's present draft, if its work is to be kept.
    """
    if earlier is None:
        folder.clear_journal()
    else:
        drop_chunks_of_damaged_notes(folder, earlier.lineage)
        if earlier.lineage != draft.lineage:
            folder.set_aside(earlier)
    folder.write_draft(draft)
    folder.sweep_journal(draft.lineage)
    release(folder)
    folder.collect(readable_manifest(folder), draft)


def tidy(store: Store) -> None:
    """Clears up after a build that was killed at its very end, or whose old shard was pinned.

    It takes the lock itself, and does nothing if the folder is busy or read-only.
    """
    folder = as_folder(store)
    with contextlib.suppress(OSError, CorruptCacheError):
        if folder is None:
            _tidy_after_upload(store)
        elif _is_untidy(folder):
            with folder.locked():
                _tidy(folder)


def _tidy_after_upload(store: Store) -> None:
    """A staging folder is the sign of one that was cut short, so other hits cost no request."""
    staging = staging_folder(store)
    if not staging.path.is_dir():
        return
    with staging.locked():
        manifest = read_manifest(store)
        staged = read_manifest(staging) or manifest
        if manifest and staged and _is_same(staged, manifest) and not staging.read_draft():
            with turn(store, lambda: None, waits=False):
                collect(store, manifest)
            empty(staging)
    remove_if_empty(staging)


def _is_same(staged: Manifest, uploaded: Manifest) -> bool:
    """An upload gives it the log of the cache that it replaces."""
    return (
        msgspec.structs.replace(staged, earlier=uploaded.earlier, origin=uploaded.origin)
        == uploaded
    )


def _is_untidy(folder: Folder) -> bool:
    was_written_to = folder.sizes().keys() & {JOURNAL, LOCK}
    if was_written_to or has_unheld(folder):
        return True
    # With tags, every hit would have to read all their manifests.
    return not names_with(TAG, folder) and bool(folder.leftovers(read_manifest(folder)))


def _tidy(folder: Folder) -> None:
    manifest, draft = read_manifest(folder), folder.read_draft()
    if manifest is None:
        return
    if draft is None or not folder.holds_work_past(manifest, draft):
        folder.clear_journal()
        draft = None
    release(folder)
    folder.collect(manifest, draft)


def _draft_of_source(folder: Folder, key: str) -> Manifest | None:
    """Another source's journal would make the next build there stale."""
    with contextlib.suppress(CorruptCacheError):
        draft = folder.read_draft()
        if draft and draft.key == key:
            return draft
    return None
