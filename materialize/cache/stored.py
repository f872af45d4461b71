"""One finished cache in its store: finding it, following its samples, and where they came from."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from materialize.errors import CacheNotFoundError, CorruptCacheError, StaleCacheError, UsageError
from materialize.limits import BATCH_BITS
from materialize.schema.fields import Schema
from materialize.storage.block import BlockReader, Span, cut
from materialize.storage.folder import DAMAGE_NOTE, as_folder, is_leftover
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.snapshots import Digest, Held, digest_of, rows_to_read, same_rows
from materialize.storage.stores import LocalStore, Store
from materialize.storage.table import AFTER, Columns, items_before
from materialize.storage.verify import damage_error, evident_damage
from materialize.text import counted

_Result = TypeVar("_Result")
_Check = Callable[[Store, Manifest], dict[str, str]]

# Opening a local cache reads this much of its row tables, if its manifest cannot name its samples.
_EAGER_TABLE_BYTES = 2 << 20


@dataclass(frozen=True, eq=False)
class StoredCache:
    """The first `count` samples that `manifest` lists."""

    store: Store
    manifest: Manifest
    count: int
    # As it was on opening. Samples that are added later may widen the manifest's.
    schema: Schema
    # Taken on opening if that is cheap, since the files may be gone when it is needed.
    known_digest: Digest | None = None

    @classmethod
    def opened(cls, store: Store, manifest: Manifest, count: int) -> "StoredCache":
        assert manifest.schema
        cache = cls(store, manifest, count, manifest.schema)
        table_bytes = rows_to_read(cache.spans()) * Columns(cache.schema).row_bytes
        if table_bytes <= (_EAGER_TABLE_BYTES if store.is_local else 0):
            with contextlib.suppress(CorruptCacheError):
                return replace(cache, known_digest=cache.digest())
        return cache

    def spans(self) -> list[Span]:
        return cut(self.manifest.spans(self.store), 0, self.count)

    def digest(self) -> Digest:
        return self.known_digest or digest_of(self.schema, self.spans())

    def reopened(self) -> "StoredCache":
        """The same samples in the files that hold them now."""
        new, damage = inspected_manifest(self.store, evident_damage)
        cache = self.following(new)
        if damage:
            raise damage_error(self.store, damage)
        return cache

    def following(self, new: Manifest) -> "StoredCache":
        """The same samples as `new` lists them. Raises `StaleCacheError` if it lists others."""
        if new == self.manifest:
            return self
        if new.count < self.count or not self._is_start_of(Held.at(self.store, new)):
            raise StaleCacheError(
                f"The cache at {self.store.url} has been replaced since it was opened. "
                "Call load() again, or follow() if it is being refreshed."
            )
        assert new.schema
        # An exact codec can change while the samples stay the same.
        return replace(self, manifest=new, schema=self.schema.with_codecs(new.schema.codecs))

    def _is_start_of(self, new: Held) -> bool:
        old = Held.at(self.store, self.manifest)
        start = new.first(self.count)
        if same_rows(self.spans(), start.spans):
            return True
        if self.known_digest:
            is_same = self.known_digest.snapshot(self.schema) == start.snapshot()
        else:
            is_same = new.begins_with(old) or new.begins_with(old.first(self.count))
        is_unknown = not self.known_digest and not self.manifest.has_digests and not old.snapshot()
        is_unsure = is_unknown or self.manifest.lacks_raw_checks or new.manifest.lacks_raw_checks
        return is_same or (is_unsure and _continues(self.manifest, new.manifest))


def _continues(old: Manifest, new: Manifest) -> bool:
    """All that can be told of a cache that a release without snapshots wrote, once it is gone."""
    is_made_anew = new.has_digests and not new.earlier
    # An input that was cut short, and then fails, takes its stored samples with it.
    failed = [skip for skip in new.skipped if skip.item < items_before(old.stop)]
    return (
        (old.key, old.lineage, old.replaced) == (new.key, new.lineage, new.replaced)
        and all(skip in old.skipped for skip in failed)
        and not is_made_anew
    )


def finished_manifest(store: Store) -> Manifest:
    if manifest := read_manifest(store):
        return manifest
    folder = as_folder(store)
    if folder and (draft := folder.read_draft()):
        done = folder.committed(draft)
        if draft.target:
            progress = f"{done:,} of {counted(draft.target, 'sample')}"
        else:
            progress = counted(done, "sample")
        raise CacheNotFoundError(
            f"The cache at {store.url} is not finished: it has {progress}. Build again to go on."
        )
    if any(map(is_leftover, store.sizes())):
        # It may have been published just now.
        if manifest := read_manifest(store):
            return manifest
        raise CorruptCacheError(
            f"{store.url}/{MANIFEST} is missing. Finish copying the cache, or build it again."
        )
    raise CacheNotFoundError(f"There is no cache at {store.url}. Check the path, or build it.")


def with_current_manifest(store: Store, action: Callable[[Manifest], _Result]) -> _Result:
    """Starts again if a builder has replaced the files that `action` was reading."""
    manifest = finished_manifest(store)
    while True:
        try:
            return action(manifest)
        except (CorruptCacheError, FileNotFoundError):
            earlier, manifest = manifest, finished_manifest(store)
            if manifest == earlier:
                raise


def inspected_manifest(store: Store, find_damage: _Check) -> tuple[Manifest, dict[str, str]]:
    """A finished cache's manifest and its damage. Files that a builder has replaced are none."""
    manifest = finished_manifest(store)
    while damage := find_damage(store, manifest):
        earlier, manifest = manifest, finished_manifest(store)
        if manifest == earlier:
            break
    return manifest, damage


def stored_bytes(manifest: Manifest) -> int:
    return sum(file.size for file in manifest.files.values())


def refuse_part(store: Store, manifest: Manifest) -> None:
    if manifest.part:
        raise CacheNotFoundError(
            f"{store.url} holds only {manifest.part} of a cache. Join all {manifest.part.count} "
            "parts with merge(), or `materialize merge`."
        )


def note_damage(store: Store, damage: dict[str, str]) -> CorruptCacheError:
    """Tells the next build to read every byte too. Returns the error to raise."""
    remedy = "Restore what is damaged from a copy, or build the cache again in a new place."
    if isinstance(store, LocalStore):
        with contextlib.suppress(OSError):
            os.close(os.open(store.path / DAMAGE_NOTE, os.O_CREAT | os.O_NOFOLLOW, 0o666))
            remedy = (
                "Build again, or run `materialize warm`: that remakes only what is damaged. "
                "If this is a copy that load(local=) keeps, the next load fetches it again."
            )
    lines = [f"{store.url}/{name} {what}." for name, what in damage.items()]
    return CorruptCacheError("\n".join([*lines, remedy]))


def mark_used(store: Store) -> None:
    """`prune` goes by the folder's modification time."""
    if isinstance(store, LocalStore):
        with contextlib.suppress(OSError):
            os.utime(store.path)


@dataclass(frozen=True)
class Skipped:
    """An input or item that `skip_errors` left out. An item's `id` is its number."""

    id: int | str
    error: str


def input_ids(cache: StoredCache) -> NDArray[Any]:
    inputs = cache.manifest.inputs
    if inputs is None:
        raise UsageError(
            f"The cache at {cache.store.url} was not built from for_each, so its samples have no "
            "inputs. Yield an id as a field, and read it with column()."
        )
    are_numbers = all(isinstance(name, int) for name in inputs.ids)
    ids = np.array(inputs.ids, np.int64 if are_numbers else object)
    items = [np.zeros(0, np.int64)]
    for span in cache.spans():
        with BlockReader(span, cache.schema) as reader:
            items += [table[:, AFTER] >> BATCH_BITS for _, table in reader.tables()]
    # A window goes over its inputs again and again.
    return ids[np.concatenate(items) % len(ids)]
