"""Makes sure that a folder holds what was asked for: by a hit, a wait or a run."""

import contextlib
import dataclasses
import hashlib
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from materialize.building.request import Request
from materialize.building.run import Run, Stopped
from materialize.building.staleness import describe, differences, has_enough, stale_error
from materialize.errors import CorruptCacheError, warn
from materialize.keys.key import Key
from materialize.schema.fields import Schema
from materialize.sources.kinds import name_of
from materialize.storage.folder import DAMAGE_NOTE, DRAFT, JOURNAL, LOCK, Folder, refuse_foreign
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.stores import LocalStore, Store, default_root, open_store
from materialize.storage.transfer import transfer
from materialize.storage.verify import evident_damage

_MIXED = "a second source, whose samples follow the first one's"


def ensure(request: Request, stop: threading.Event | None = None) -> Manifest:
    store = open_store(request.url)
    stop = stop or threading.Event()
    if manifest := find_hit(request, store):
        if isinstance(store, LocalStore):
            _tidy(Folder(store.path))
        return manifest
    if isinstance(store, LocalStore):
        return _build(request, Folder(store.path), stop)
    # Object stores have no locks or renames, so the work is done in a local folder.
    refuse_foreign(store)
    with staged(store) as staging:
        stored = _usable(request, store)
        if stored and not (staging.path / MANIFEST).exists():
            transfer(stored, store, staging)
        return _build(dataclasses.replace(request, url=staging.url), staging, stop)


@contextlib.contextmanager
def staged(store: Store) -> Iterator[Folder]:
    """Gives a local folder whose cache is then uploaded. After an error it stays, to resume."""
    staging = Folder(
        default_root() / f"staging-{hashlib.sha256(store.url.encode()).hexdigest()[:16]}"
    )
    yield staging
    with staging.locked(lambda: None):
        if manifest := read_manifest(staging):
            transfer(manifest, staging, store)
        shutil.rmtree(staging.path)


def _usable(request: Request, store: Store, name: str = MANIFEST) -> Manifest | None:
    """The stored manifest, if the request may build on it. Raises if it is in the way."""
    try:
        stored = read_manifest(store, name)
    except CorruptCacheError:
        if request.on_stale == "rebuild":
            return None
        raise
    if stored is None:
        return None
    changes = differences(request, stored)
    if name == DRAFT and not Folder(Path(store.url).parent).committed(stored):
        return None if changes else stored
    if changes and request.on_stale == "error":
        raise stale_error(request, changes, "cache" if name == MANIFEST else "unfinished build")
    return None if changes and request.on_stale == "rebuild" else stored


def check_not_stale(request: Request, folder: Folder) -> None:
    """Raises now what a build would raise of the folder."""
    refuse_foreign(folder)
    _usable(request, folder)
    _usable(request, folder.journal, DRAFT)


def find_hit(request: Request, store: Store) -> Manifest | None:
    """Takes no lock and writes nothing, so a read-only cache is a hit too."""
    stored = _usable(request, store)
    if stored is None or not has_enough(request, stored):
        return None
    if DAMAGE_NOTE in store.sizes() or evident_damage(store, stored):
        return None
    _warn_if_reused(request, stored)
    return stored


def _warn_if_reused(request: Request, stored: Manifest) -> None:
    if changes := differences(request, stored):
        warn(f"Reusing the stale cache at {request.url}:{describe(changes)}")


def _tidy(folder: Folder) -> None:
    """Clears up after a build that was killed at its very end, or whose old shard was pinned."""
    with contextlib.suppress(OSError, CorruptCacheError):
        if folder.sizes().keys() & {JOURNAL, LOCK} or folder.leftovers(read_manifest(folder)):
            with folder.locked():
                manifest, draft = read_manifest(folder), folder.read_draft()
                if manifest:
                    if draft is None or not folder.holds_work_past(manifest, draft):
                        folder.clear_journal()
                        draft = None
                    folder.collect(manifest, draft)


def _build(request: Request, folder: Folder, stop: threading.Event) -> Manifest:
    told = False

    def while_waiting() -> None:
        nonlocal told
        if stop.is_set():
            raise Stopped
        if not told and request.progress is not False:
            print(f"Waiting for another process that is building {folder.url}", file=sys.stderr)
        told = True

    with folder.locked(while_waiting):
        if manifest := find_hit(request, folder):
            return manifest
        finished = _usable(request, folder)
        unfinished = _usable(request, folder.journal, DRAFT)
        if finished and unfinished and finished.lineage != unfinished.lineage:
            # With on_stale="reuse" both pass. The one that is not stale has the better claim.
            finished, unfinished = (
                (finished, None) if differences(request, unfinished) else (None, unfinished)
            )
        old = None
        with contextlib.suppress(CorruptCacheError):
            old = read_manifest(folder)
        if unfinished is None:
            folder.clear_journal()
        draft = _new_draft(request, finished, unfinished, old)
        folder.write_draft(draft)
        folder.sweep_journal(draft.lineage)
        folder.collect(old, draft)
        with request.running():
            manifest = Run(request, folder, draft, stop).complete(finished, unfinished)
        folder.clear_journal()
        folder.collect(manifest, regardless=old.files if old and not finished else ())
        folder.remove(DAMAGE_NOTE)
    assert manifest.schema
    if not finished and not request.recipe.signature:
        _tell_of_varying_shapes(manifest.schema)
    return manifest


def _tell_of_varying_shapes(schema: Schema) -> None:
    for name, field in zip(schema.tree.names(), schema.fields, strict=True):
        if field.varies:
            warn(
                f"The shape of field {name!r} varies, so it is {field.shape} and its batches are "
                "ragged. pad_to= makes them dense; declaring it in signature= silences this."
            )


def _new_draft(
    request: Request, finished: Manifest | None, unfinished: Manifest | None, old: Manifest | None
) -> Manifest:
    key, base = request.key, finished or unfinished
    formats = [earlier.format for earlier in (unfinished, old) if earlier]
    format = request.format or (formats[0] if formats else "tf")
    if base is None:
        name = name_of(request.recipe.source)
        return Manifest(
            format, name, key.digest, key.ingredients, key.digest[:12], target=request.n
        )
    if other := next((m for m in (finished, unfinished) if m and m.key != key.digest), None):
        _warn_if_reused(request, other)
        # Samples of two sources must never pass for those of either.
        key = Key({**other.ingredients, _MIXED: key.digest})
    if unfinished and not base.replaced:
        base = unfinished
    larger = unfinished and unfinished.target and request.n and unfinished.target > request.n
    return msgspec.structs.replace(
        base,
        format=format,
        key=key.digest,
        ingredients=key.ingredients,
        target=unfinished.target if larger and unfinished else request.n,
        listing="",
    )
