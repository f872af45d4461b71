"""Names samples by their content, and tells by that whether one cache may replace another.

A value's hash mixes its checksum in the row table, from before any exact codec, with its shape. A
field's digest is its values' hashes, read as one long number, modulo a prime. So the digests of two
runs give that of both, and those in a manifest give the cache's, wherever its shards were cut.

A manifest also lists the snapshots that it was published over, since an update leaves no other sign
of what it was made from. Releases up to 0.2 wrote neither, and only there a lineage is trusted.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from materialize.errors import CorruptCacheError, UsageError
from materialize.schema.checksums import mixed
from materialize.schema.fields import Schema
from materialize.storage.block import Block, BlockReader, Span, cut, rows_at
from materialize.storage.folder import TAG, as_folder, names_with, refuse_foreign
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.records import Change, Inputs, LogEntry, Origin, conflicts
from materialize.storage.stores import Store
from materialize.storage.table import SHAPE
from materialize.text import counted

# Half of one less is a prime too, so no two places in a run have the same weight.
_PRIME = 0xF39CC0605CEDC8341082276BF3A2878F
_SNAPSHOT_DIGITS = 16
_REMEMBERED_SNAPSHOTS = 200
_NAMED_INPUTS = 5
_UPSTREAM = "derived from"
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
# The audit event by which a build learns that its source uses a cache. Its arguments are "load",
# "read" or "inputs", and the `StoredCache`s.
CACHE_USE = "materialize.cache"


# By row and field.
Hashes = NDArray[np.uint64]


class Digest(NamedTuple):
    """Stands for a run of samples, with a number for each field."""

    rows: int
    fields: tuple[int, ...]

    @classmethod
    def of(cls, hashes: Hashes) -> "Digest":
        columns = hashes.T.astype(">u8", order="C")
        numbers = (int.from_bytes(column.tobytes(), "big") for column in columns)
        return cls(len(hashes), tuple(number % _PRIME for number in numbers))

    def followed_by(self, later: "Digest") -> "Digest":
        weight = pow(2, 64 * later.rows, _PRIME)
        pairs = zip(self.fields, later.fields, strict=True)
        return Digest(self.rows + later.rows, tuple((a * weight + b) % _PRIME for a, b in pairs))

    def as_text(self) -> tuple[str, ...]:
        return tuple(f"{number:032x}" for number in self.fields)

    def snapshot(self, schema: Schema) -> str:
        """Adds what else decides the samples. Sizes are left out: a schema's may be wider."""
        kinds = [
            (field.dtype, len(field.shape), "" if field.has_exact_codec else field.codec)
            for field in schema.fields
        ]
        text = msgspec.json.encode((schema.tree, kinds, self.rows, self.as_text()))
        return hashlib.sha256(text).hexdigest()[:_SNAPSHOT_DIGITS]


def input_digests(hashes: Hashes, stops: NDArray[np.int64]) -> list[str]:
    """What `derive` records of each input's samples, given the rows at which the inputs end."""
    data = np.ascontiguousarray(hashes, "<u8").data.cast("B")
    ends = (stops * 8 * hashes.shape[1]).tolist()
    runs = (data[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return [hashlib.sha256(run).hexdigest()[:_SNAPSHOT_DIGITS] for run in runs]


class Upstream(NamedTuple):
    """What `derive` was given. It is among the key's details, and so no part of the key."""

    # The name of that cache's source, and the fields that were read.
    source: str
    paths: tuple[tuple[str | int, ...], ...]
    # Whether each sample gave one row, and whether they were picked from those that are stored.
    is_batched: bool = False
    is_selection: bool = False
    # Whether the ids only number runs of samples, since no `for_each` came before.
    has_made_up_ids: bool = False

    def as_details(self) -> dict[str, str]:
        return {_UPSTREAM: msgspec.json.encode(self).decode()}

    @classmethod
    def of(cls, manifest: Manifest) -> "Upstream | None":
        with contextlib.suppress(KeyError, msgspec.DecodeError):
            return msgspec.json.decode(manifest.details[_UPSTREAM], type=cls)
        return None


def snapshot_of(schema: Schema, spans: Sequence[Span]) -> str:
    return digest_of(schema, spans).snapshot(schema)


def digest_of(schema: Schema, spans: Sequence[Span]) -> Digest:
    """Reads the row table of each span that is not a whole block with its digests."""
    return _joined(schema, (_of_span(schema, span) for span in spans))


def rows_to_read(spans: Sequence[Span]) -> int:
    """What `digest_of` would cost."""
    return sum(span.rows for span in spans if not _is_listed(span))


def digest_at(schema: Schema, spans: Sequence[Span], positions: NDArray[np.int64]) -> Digest:
    return Digest.of(hashes_at(schema, spans, positions))


def hashes_at(schema: Schema, spans: Sequence[Span], positions: NDArray[np.int64]) -> Hashes:
    """Those of the samples at these positions in the spans, in this order."""
    picked = np.empty((len(positions), len(schema.fields)), np.uint64)
    for span, groups in rows_at(spans, positions):
        rows, places = map(np.concatenate, zip(*groups, strict=True))
        needed = span._replace(low=int(rows[0]), high=int(rows[-1]) + 1)
        for first_row, hashes in value_hashes(schema, needed):
            among = slice(*np.searchsorted(rows, [first_row, first_row + len(hashes)]))
            picked[places[among]] = hashes[rows[among] - first_row]
    return picked


def with_digests(span: Span, schema: Schema) -> Block:
    """The block, which `span` covers, with its digests."""
    return msgspec.structs.replace(span.block, digests=_of_span(schema, span).as_text())


def value_hashes(schema: Schema, span: Span) -> Iterator[tuple[int, Hashes]]:
    """Yields the hashes of some rows at a time, with the number of the first."""
    with BlockReader(span, schema) as reader:
        for first_row, table in reader.tables():
            hashes = reader.content_checks(first_row, table).view(np.uint64)
            for index, field in enumerate(schema.fields):
                shapes = table[:, reader.columns.of[index]][:, SHAPE : SHAPE + len(field.shape)]
                hashes[:, index] = with_shapes(hashes[:, index], shapes)
            yield first_row, hashes


def with_shapes(checks: NDArray[Any], shapes: NDArray[np.int64]) -> Hashes:
    """The hashes of one field's values, from a checksum and a row of sizes for each."""
    hashes = checks.view(np.uint64)
    for sizes in shapes.T.astype(np.uint64):
        hashes = mixed(hashes) + sizes
    return mixed(hashes)


def _is_listed(span: Span) -> bool:
    return bool(span.listed.digests) and span.rows == span.listed.rows


def _of_span(schema: Schema, span: Span) -> Digest:
    if _is_listed(span):
        return Digest(span.rows, tuple(int(text, 16) for text in span.listed.digests))
    return _joined(schema, (Digest.of(hashes) for _, hashes in value_hashes(schema, span)))


def _joined(schema: Schema, digests: Iterable[Digest]) -> Digest:
    return functools.reduce(Digest.followed_by, digests, Digest(0, (0,) * len(schema.fields)))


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
        spans = [
            span._replace(block=block, run=None)
            for span, block in zip(self.spans, blocks, strict=True)
        ]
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
        earlier = {entry.snapshot for entry in new.earlier if entry.key == old.key}
        return bool(earlier) and other.snapshot() in earlier


def same_rows(one: Sequence[Span], other: Sequence[Span]) -> bool:
    """Whether both are the same rows of the same shards, whose names tell their content."""
    return [*map(_rows_of, one)] == [*map(_rows_of, other)]


def _rows_of(span: Span) -> tuple[str, int, int]:
    return span.block.table, span.low, span.high


def succeeding(old: Manifest | None, new: Manifest, store: Store) -> Manifest:
    """`new` as it is to be published over `old`. The files of both are in `store`."""
    shards = tuple(_with_digests(store, new, shard) for shard in new.shards)
    new = msgspec.structs.replace(new, shards=shards)
    if old is None or new.replaced:
        return new
    before, after = Held.at(store, old), Held.at(store, new)
    # Until a plain cache has a history, extending it gives the manifest of a single build.
    is_plain = old.has_digests and not (old.inputs or old.skipped or old.earlier)
    is_longer = old.key == new.key and old.count < new.count
    if is_plain and is_longer and not names_with(TAG, store) and after.begins_with(before):
        return new
    return descended_from(before, after)


def descended_from(old: Held, new: Held) -> Manifest:
    """The new manifest, with the old cache as the last in its log."""
    earlier, origin, entry = old.manifest.earlier, new.manifest.origin, log_entry(old)
    is_same = entry is not None and entry.snapshot == new.snapshot()
    # A reader of a released cache goes by this entry too, to tell that it was not made anew.
    if entry and not (is_same and old.manifest.has_digests):
        earlier = (*earlier, entry)[-_REMEMBERED_SNAPSHOTS:]
    if is_same and old.manifest.key == new.manifest.key:
        origin = old.manifest.origin
    else:
        made = _as_text(time.time()) if old.manifest.key == new.manifest.key else ""
        changes = tuple(_changes(old.manifest, new.manifest))
        origin = msgspec.structs.replace(origin, made=made, changes=changes)
    return msgspec.structs.replace(new.manifest, earlier=earlier, origin=origin)


def log_entry(cache: Held) -> LogEntry | None:
    """For the cache that a store holds now. None if its snapshot cannot be told."""
    snapshot, manifest = cache.snapshot(), cache.manifest
    if snapshot is None or not cache.spans:
        return None
    return LogEntry(snapshot, manifest.key, manifest.count, dated(cache.spans[0].store, manifest))


def dated(store: Store, manifest: Manifest) -> Origin:
    """Its origin, with the time of the manifest's file if it states none."""
    if manifest.origin.made or not store.is_local:
        return manifest.origin
    made = _as_text(os.stat(f"{store.url}/{MANIFEST}").st_mtime)
    return msgspec.structs.replace(manifest.origin, made=made)


def _as_text(seconds: float) -> str:
    return time.strftime(TIME_FORMAT, time.gmtime(seconds))


def _changes(old: Manifest, new: Manifest) -> Iterator[Change]:
    if old.key != new.key:
        names = {**old.ingredients, **new.ingredients}
        differing = [
            name for name in names if old.ingredients.get(name) != new.ingredients.get(name)
        ]
        yield Change(f"the source changed: {', '.join(differing[:_NAMED_INPUTS])}")
    if files := [name for name, entry in old.reads.items() if new.reads.get(name, entry) != entry]:
        yield Change(f"files that it reads changed: {', '.join(files[:_NAMED_INPUTS])}")
    if old.inputs and new.inputs:
        yield from _changes_of_inputs(old.inputs, new.inputs)
    if files := conflicts(old.input_reads, new.input_reads):
        # Their names would outlive an input that is erased.
        yield Change(f"{counted(len(files), 'file')} that inputs read changed")
    if len(old.skipped) != len(new.skipped):
        yield Change(f"skipped: from {len(old.skipped):,} to {len(new.skipped):,}")
    if old.count != new.count:
        yield Change(f"samples: from {old.count:,} to {new.count:,}")


def _changes_of_inputs(old: Inputs, new: Inputs) -> Iterator[Change]:
    before = dict(zip(old.ids, zip(old.values, old.files, strict=True), strict=True))
    now = dict(zip(new.ids, zip(new.values, new.files, strict=True), strict=True))
    shared = [name for name in now if name in before]
    kinds = {
        "added": [name for name in now if name not in before],
        "changed": [name for name in shared if before[name] != now[name]],
        "removed": [name for name in before if name not in now],
    }
    for what, ids in kinds.items():
        if ids:
            yield Change(what, len(ids), tuple(ids[:_NAMED_INPUTS]))
    if shared != [name for name in before if name in now]:
        yield Change("the inputs are in another order")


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
    is_ancestor = new.lineage in old.ancestors and old.lineage not in new.ancestors
    if is_later(stored, wanted) or (is_ancestor and not new.has_ids_of(old)):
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
