"""One finished cache in its store: finding it, following its samples, and where they came from."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from materialize.errors import CacheNotFoundError, CorruptCacheError, StaleCacheError, UsageError
from materialize.limits import BATCH_BITS
from materialize.schema.fields import Schema
from materialize.storage.block import BlockReader, Span, cut
from materialize.storage.folder import DAMAGE_NOTE, KEPT, TAG, as_folder, is_leftover, names_with
from materialize.storage.kept import (
    Hold,
    Version,
    checked_tag,
    encoded,
    inputs_told,
    is_on,
    kept_name,
    kept_versions,
    put_hold,
    read_hold,
    read_version,
    reader_mark,
    tag_file,
)
from materialize.storage.locks import ReaderMark
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.mirror import Mirror
from materialize.storage.packed import PackedStore
from materialize.storage.places import open_store
from materialize.storage.publish import put_manifest, tidy
from materialize.storage.snapshots import Digest, Held, dated, digest_of, rows_to_read, same_rows
from materialize.storage.stores import LocalStore, Store
from materialize.storage.table import AFTER, Columns, items_before
from materialize.storage.turns import turn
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
    # The manifest's file: the cache's own, or that of a kept snapshot.
    file: str = MANIFEST
    # The file that decided which samples these are. Empty if they were asked for by snapshot.
    named_by: str = MANIFEST
    mark: ReaderMark | None = None
    # Where loaders keep what they fetch.
    mirror: Mirror | None = None
    # For the copy that `load(local=)` keeps, the place that it is of.
    origin: str = ""

    @classmethod
    def opened(cls, store: Store, manifest: Manifest, count: int) -> "StoredCache":
        assert manifest.schema
        schema, spans, digest = manifest.schema, cut(manifest.spans(store), 0, count), None
        unlisted = rows_to_read(spans)
        if unlisted * Columns(schema).row_bytes <= (_EAGER_TABLE_BYTES if store.is_local else 0):
            with contextlib.suppress(CorruptCacheError):
                digest = digest_of(schema, spans)
        is_whole = count == manifest.count and not unlisted
        snapshot = digest.snapshot(schema) if digest and is_whole else ""
        return cls(
            store, manifest, count, schema, digest, mark=reader_mark(store, manifest, snapshot)
        )

    def spans(self) -> list[Span]:
        return cut(self.manifest.spans(self.store), 0, self.count)

    @property
    def _held(self) -> Held:
        return Held.at(self.store, self.manifest)

    def digest(self) -> Digest:
        return self.known_digest or digest_of(self.schema, self.spans())

    def reopened(self) -> "StoredCache":
        """The same samples in the files that hold them now."""
        cache, damage = self.inspected(evident_damage)
        if damage:
            raise damage_error(cache.store, damage)
        return cache

    def inspected(self, find_damage: _Check) -> tuple["StoredCache", dict[str, str]]:
        """The same, and what is wrong with those files. Ones that were just replaced are none."""
        cache = self._found()
        while damage := find_damage(cache.store, cache.manifest):
            earlier, cache = cache, cache._found()
            if cache.manifest == earlier.manifest:
                break
        return cache, damage

    def _found(self) -> "StoredCache":
        for version in self._versions():
            store, new, file = version
            if (new, file) == (self.manifest, self.file) and _is_packed_alike(store, self.store):
                return self
            is_alike = new.count >= self.count and self.manifest.has_ids_of(new)
            if is_alike and self._is_start_of(version.held):
                assert new.schema
                # An exact codec can change while the samples stay the same.
                schema = self.schema.with_codecs(new.schema.codecs)
                mark = reader_mark(store, new)
                return replace(self, store=store, manifest=new, schema=schema, file=file, mark=mark)
        raise StaleCacheError(
            f"The cache at {self.store.url} has been replaced since it was opened. "
            "Call load() again, or follow() if it is being refreshed."
        )

    def _versions(self) -> Iterator[Version]:
        """Where the samples may be, the likeliest first."""
        if self.file != MANIFEST and (own := read_version(_anew(self.store, self.file), self.file)):
            yield own
        store = _anew(self.store, MANIFEST)
        current = Version(store, finished_manifest(store), MANIFEST)
        # An update that only adds has the same first samples, but tells of other inputs.
        if inputs_told(current.manifest) == inputs_told(self.manifest):
            yield current
        snapshot = None if rows_to_read(self.spans()) else self._held.snapshot()
        if snapshot and (own := read_version(store, KEPT + kept_name(snapshot, self.manifest))):
            yield own
        yield current
        yield from kept_versions(store)

    def tag(self, name: str) -> None:
        if self.origin:
            there = open_store(self.origin, for_copy=True)
            replace(self, store=there, file=MANIFEST, origin="").tag(name)
            return
        name, snapshot = checked_tag(name), self.digest().snapshot(self.schema)
        if self.manifest.replaced:
            raise UsageError(
                f"{self.store.url} is a refreshed window, which keeps no snapshots. "
                "`materialize copy` it to keep its samples."
            )
        # A tag that was killed left the lock file, which is the only sign of what else it left.
        tidy(_anew(self.store, MANIFEST))
        with _locked_unless_busy(self.store) as is_locked:
            cache = self.reopened()
            store, manifest = cache.store, cache.manifest
            hold = read_hold(store, tag_file(name))
            if hold and not is_on(store, hold, snapshot, manifest):
                ids = " with other input ids" if hold.snapshot == snapshot else ""
                raise UsageError(
                    f"The tag {name!r} of {store.url} is on snapshot {hold.snapshot}{ids}, and a "
                    "tag does not move. Choose another name, or run `materialize tag --delete` "
                    "first."
                )
            if hold:
                return
            within = cache.file.removeprefix(KEPT)
            if cache.file == MANIFEST:
                whole = digest_of(cache.schema, manifest.spans(store)).snapshot(cache.schema)
                within = kept_name(whole, manifest)
                manifest = msgspec.structs.replace(manifest, origin=dated(store, manifest))
                store.put(KEPT + within, encoded(store, manifest))
            # A builder that has the lock sees the tag when it publishes.
            if is_locked and not names_with(TAG, store):
                main = _anew(store, MANIFEST)
                current = finished_manifest(main)
                current = msgspec.structs.replace(current, origin=dated(main, current))
                put_manifest(main, current, has_tags=True)
            put_hold(store, Hold(snapshot, self.count, within, tag=name))

    def _is_start_of(self, new: Held) -> bool:
        old = self._held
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


@contextlib.contextmanager
def _locked_unless_busy(store: Store) -> Iterator[bool]:
    """A job that tags its data does not wait for next week's build. Its mark keeps the files."""
    folder = as_folder(store)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(folder.locked() if folder else turn(store))
        except BlockingIOError:
            is_locked = False
        else:
            is_locked = True
        yield is_locked


def _anew(store: Store, file: str) -> Store:
    """A packed store goes by the manifest last read through it, and other views may share it."""
    return PackedStore(store.objects, file) if isinstance(store, PackedStore) else store


def _is_packed_alike(one: Store, other: Store) -> bool:
    if isinstance(one, PackedStore) and isinstance(other, PackedStore):
        return one.listed.packing_of_table == other.listed.packing_of_table
    return True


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
