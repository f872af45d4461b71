"""Looks at what a path holds. It takes no lock and writes nothing."""

from dataclasses import dataclass, replace

from materialize.errors import CorruptCacheError
from materialize.keys.read_record import changed_files
from materialize.keys.scope import ReadScope
from materialize.storage.folder import DAMAGE_NOTE, as_folder
from materialize.storage.journal import with_chunk_records
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.stores import Store
from materialize.storage.verify import evident_damage


@dataclass(frozen=True)
class Stored:
    """A finished cache, or an unfinished build."""

    manifest: Manifest
    # What has changed that its key cannot show, such as a file that the source reads.
    changes: tuple[str, ...] = ()
    # Whether some of its files are known to be missing or wrong.
    damaged: bool = False
    has_samples: bool = True
    # The changed files among those that were read for one input alone.
    changed_input_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Found:
    """All that a plan needs to know of the disk. An unreadable manifest stands as its error."""

    cache: Stored | CorruptCacheError | None = None
    draft: Stored | CorruptCacheError | None = None
    # Unfinished builds of other inputs, whose work the draft has taken over.
    earlier_drafts: tuple[Stored, ...] = ()


def survey(store: Store, scope: ReadScope) -> Found:
    cache, folder = _cache(store, scope), as_folder(store)
    if folder is None:
        return Found(cache)
    try:
        draft = folder.read_draft()
    except CorruptCacheError as error:
        return Found(cache, error)
    if draft is None:
        return Found(cache)
    earlier = tuple(_stored(one, scope) for one in folder.earlier_drafts())
    has_samples = folder.committed(draft) > 0 or bool(earlier)
    unfinished = replace(_stored(with_chunk_records(folder, draft), scope), has_samples=has_samples)
    return Found(cache, unfinished, earlier)


def _cache(store: Store, scope: ReadScope) -> Stored | CorruptCacheError | None:
    try:
        manifest = read_manifest(store)
    except CorruptCacheError as error:
        return error
    if manifest is None:
        return None
    damaged = DAMAGE_NOTE in store.sizes() or bool(evident_damage(store, manifest))
    return replace(_stored(manifest, scope), damaged=damaged)


def _stored(manifest: Manifest, scope: ReadScope) -> Stored:
    return Stored(
        manifest,
        changes=tuple(changed_files(scope, manifest.reads).values()),
        changed_input_files=tuple(changed_files(scope, manifest.input_reads)),
    )
