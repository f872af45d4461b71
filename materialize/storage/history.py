"""How two caches are related, and so whether one may replace the other.

Caches are compared by their samples. A manifest also lists the snapshots that it was published
over, since an update leaves no other sign of what it was made from. Releases up to 0.2 wrote no
such list, and only there a lineage has to be taken on trust.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from materialize.errors import CorruptCacheError, UsageError
from materialize.schema.fields import Schema
from materialize.storage.block import Block, Span, cut
from materialize.storage.digests import snapshot_of, with_digests
from materialize.storage.folder import as_folder, refuse_foreign
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.stores import Store

_REMEMBERED_SNAPSHOTS = 200


class Held(NamedTuple):
    """A manifest, with the spans in which its samples lie now."""

    manifest: Manifest
    spans: list[Span]

    @classmethod
    def at(cls, store: Store, manifest: Manifest) -> "Held":
        return cls(manifest, manifest.spans(store))

    @property
    def schema(self) -> Schema:
        assert self.manifest.schema
        return self.manifest.schema

    def snapshot(self) -> str | None:
        """None if a row table that it needs is damaged, or gone."""
        with contextlib.suppress(CorruptCacheError):
            return snapshot_of(self.schema, self.spans)
        return None

    def first(self, count: int) -> "Held":
        return Held(self.manifest, cut(self.spans, 0, count))

    def begins_with(self, other: "Held") -> bool:
        start = self.first(sum(span.rows for span in other.spans))
        if same_rows(start.spans, other.spans) or start._equals(other):
            return True
        lacks_raw_checks = self.manifest.lacks_raw_checks or other.manifest.lacks_raw_checks
        is_stored_alike = self.schema.codecs == other.schema.codecs
        return (
            lacks_raw_checks and is_stored_alike and start._as_stored()._equals(other._as_stored())
        )

    def _equals(self, other: "Held") -> bool:
        snapshot = other.snapshot()
        return snapshot is not None and snapshot == self.snapshot()

    def _as_stored(self) -> "Held":
        """As a release without snapshots would have written it."""
        blocks = (
            msgspec.structs.replace(span.block, has_raw_checks=False, digests=())
            for span in self.spans
        )
        spans = [span._replace(block=block) for span, block in zip(self.spans, blocks, strict=True)]
        return Held(self.manifest, spans)

    def was_made_from(self, other: "Held") -> bool:
        """Whether `other` is an earlier state of this cache."""
        new, old = self.manifest, other.manifest
        if new.key != old.key:
            return False
        has_no_record = not (new.has_digests and old.has_digests) or _awaits_lossy_codec(
            self, other
        )
        if has_no_record and old.lineage in new.ancestors:
            return True
        return bool(new.earlier) and other.snapshot() in new.earlier


def same_rows(one: Sequence[Span], other: Sequence[Span]) -> bool:
    """Whether both are the same rows of the same shards, whose names tell their content."""
    return [*map(_rows_of, one)] == [*map(_rows_of, other)]


def _rows_of(span: Span) -> tuple[str, int, int]:
    return span.block.table, span.low, span.high


def succeeding(old: Manifest | None, new: Manifest, store: Store) -> Manifest:
    """`new` as it is to be published over `old`. The files of both are in `store`."""
    shards = tuple(_with_digests(store, new, shard) for shard in new.shards)
    new = msgspec.structs.replace(new, shards=shards)
    if old is None or old.key != new.key or new.replaced:
        return new
    # Extending a plain cache needs no record, and so gives the manifest of a single build.
    is_plain = old.has_digests and not old.inputs and not old.skipped
    if is_plain and Held.at(store, new).begins_with(Held.at(store, old)):
        return msgspec.structs.replace(new, earlier=old.earlier)
    return descended_from(Held.at(store, old), Held.at(store, new))


def descended_from(old: Held, new: Held) -> Manifest:
    """The new manifest, with the old cache as the last in its history."""
    earlier, snapshot = old.manifest.earlier, old.snapshot()
    # A reader of a released cache goes by this entry too, to tell that it was not made anew.
    if snapshot and (snapshot != new.snapshot() or not old.manifest.has_digests):
        earlier = (*earlier, snapshot)[-_REMEMBERED_SNAPSHOTS:]
    return msgspec.structs.replace(new.manifest, earlier=earlier)


def _with_digests(store: Store, manifest: Manifest, shard: Block) -> Block:
    """A shard that an earlier release sealed has none. Damage to it is left for `verify`."""
    assert manifest.schema
    with contextlib.suppress(CorruptCacheError):
        return with_digests(Span(store, shard, 0, shard.rows), manifest.schema)
    return shard


def refuse_other_cache(new: Held, target: Store, remedy: str) -> None:
    """Passes only if `target` holds no samples but the first ones of `new`, or an earlier state."""
    refuse_foreign(target)
    folder = as_folder(target)
    try:
        stored = read_manifest(target)
        draft = folder.read_draft() if folder else None
    except CorruptCacheError:
        raise UsageError(f"{target.url} holds a cache with a damaged manifest. {remedy}") from None
    if draft and draft.key != new.manifest.key:
        loss: str | None = f"an unfinished build of a different cache, from {draft.source}"
    else:
        loss = _loss_in_replacing(Held.at(target, stored), new) if stored else None
    if loss:
        raise UsageError(f"{target.url} holds {loss}. {remedy}")


def is_later(one: Held, other: Held) -> bool:
    """Whether `one` is a later state of the same cache, with other samples."""
    if not one.was_made_from(other) or one.snapshot() == other.snapshot():
        return False
    # After an update was undone, each is in the other's history.
    has_longer_history = len(one.manifest.earlier) > len(other.manifest.earlier)
    return has_longer_history or not other.was_made_from(one)


def _loss_in_replacing(stored: Held, wanted: Held) -> str | None:
    old, new = stored.manifest, wanted.manifest
    if old.key != new.key:
        # Even with the same samples, its own source would no longer find it.
        return f"a different cache, from {old.source}"
    if is_later(stored, wanted):
        return "a different cache: a later update of this one, so this would lose the newer work"
    if wanted.was_made_from(stored) or wanted.begins_with(stored):
        return None
    is_same_lineage = old.lineage == new.lineage
    if is_same_lineage and old.replaced != new.replaced:
        return "a different window of this source's samples"
    if is_same_lineage and _cannot_be_compared(stored, wanted) and old.count <= new.count:
        return None
    if old.count > new.count and stored.begins_with(wanted):
        return f"more samples of this source, {old.count:,} against {new.count:,}"
    return f"a different cache, with other samples of {old.source}"


def _cannot_be_compared(one: Held, other: Held) -> bool:
    """Whether the same samples could have other snapshots, or none."""
    if _awaits_lossy_codec(one, other) or None in (one.snapshot(), other.snapshot()):
        return True
    lacks_raw_checks = one.manifest.lacks_raw_checks or other.manifest.lacks_raw_checks
    return lacks_raw_checks and one.schema.codecs != other.schema.codecs


def _awaits_lossy_codec(one: Held, other: Held) -> bool:
    """Under one key, it is so only for a cache that `convert` has yet to write."""
    return one.schema.lossy_codecs != other.schema.lossy_codecs
