"""Joins the parts of a split build into one cache, by copying their shards."""

import os
from collections.abc import Iterable, Sequence

import msgspec

from materialize.building.assembly.segment import Segment
from materialize.building.reports import warn_of_skips
from materialize.cache import Cache
from materialize.errors import SampleError, SourceError, UsageError, warn
from materialize.keys.code import short_hash
from materialize.limits import MAX_SAMPLES
from materialize.maintenance.parts import StoredPart, checked_parts, joined_inputs, joined_reads
from materialize.schema.fields import Schema
from materialize.schema.tree import Unstorable
from materialize.storage.block import Block
from materialize.storage.folder import Folder
from materialize.storage.history import Held, descended_from, is_later, refuse_other_cache
from materialize.storage.manifest import MANIFEST, Manifest, readable_manifest
from materialize.storage.places import PathLike, open_store, same_place
from materialize.storage.publish import publish
from materialize.storage.shard import seal
from materialize.storage.status import Snapshot, listing
from materialize.storage.stores import Store
from materialize.storage.table import cursor_of, item_at
from materialize.storage.transfer import deliver, send_shards, workspace


def merge(parts: Iterable[PathLike], path: PathLike, *, overwrite: bool = False) -> Cache:
    """Joins the folders or URLs that `part=` builds wrote, in any order. No source runs.

    The result has the samples of a single build, and is a hit for the same call without `part`.
    It replaces an earlier cache of the same `for_each` source; any other needs `overwrite`.

        cache = merge([f"parts/{k}" for k in range(8)], "cache/crops")
    """
    stored, target = checked_parts(parts), open_store(path)
    if any(same_place(part.store, target) for part in stored):
        raise UsageError(f"{target.url} is one of the parts. Merge into another folder.")
    segments = _wanted_segments(stored)
    merged = _merged_manifest(stored, segments)
    spans = [segment.span for segment in segments]
    _in_place_of(target, Held(merged, spans), stored, overwrite)
    with workspace(target) as folder:
        # The target may have changed while a builder held the lock.
        merged = _in_place_of(target, Held(merged, spans), stored, overwrite)
        shards = _copy_shards(segments, merged, folder)
        merged = msgspec.structs.replace(merged, shards=shards)
        snapshot = Snapshot(merged.schema, 0, merged.spans(folder))
        merged = msgspec.structs.replace(merged, listing=listing(snapshot))
        publish(folder, merged)
        deliver(merged, folder, target)
    n = stored[0].part.n
    if n and merged.count < n and not merged.ended:
        warn(
            f"The parts hold {merged.count:,} of {n:,} samples, since some items gave fewer than "
            f"expected. A build at {target.url} without part= makes the rest."
        )
    warn_of_skips(target.url, merged)
    return Cache(target, merged)


def _wanted_segments(stored: Sequence[StoredPart]) -> list[Segment]:
    """The parts' shards in order, cut off at n samples."""
    room, segments = stored[0].part.n or MAX_SAMPLES, []
    for part in stored:
        for shard in part.manifest.shards:
            if room:
                segments.append(
                    Segment.of_block(part.store, shard, part.manifest.schema).head(room)
                )
                room -= segments[-1].rows
    if not segments:
        raise SourceError("The parts hold no samples. Check the source's arguments and inputs.")
    return segments


def _merged_manifest(stored: Sequence[StoredPart], segments: Sequence[Segment]) -> Manifest:
    """Its shards have their final numbers of rows, and are still to be copied."""
    first, last = stored[0].manifest, stored[-1].manifest
    count = sum(segment.rows for segment in segments)
    has_all = count == sum(part.manifest.count for part in stored)
    reach = last.reach if has_all else segments[-1].stop
    inputs = joined_inputs(stored)
    skipped = (skip for part in stored for skip in part.manifest.skipped)
    merged = msgspec.structs.replace(
        first,
        schema=_common_schema(stored),
        shards=tuple(msgspec.structs.replace(s.span.block, rows=s.rows) for s in segments),
        ended=has_all and last.ended,
        total=_samples_in_one_pass(stored[0].part.length, segments, reach),
        opening=first.opening,
        reads=joined_reads(stored, lambda manifest: manifest.reads),
        input_reads=joined_reads(stored, lambda manifest: manifest.input_reads),
        inputs=inputs,
        skipped=tuple(skip for skip in skipped if skip.item < item_at(reach)),
        part=None,
        reached=0,
        ancestors=(),
        earlier=(),
        last_update=(),
    )
    # All that, besides the key, decides which sample lies where.
    deciding = inputs, merged.skipped, merged.reads, merged.input_reads
    lineage = (
        short_hash(msgspec.json.encode((merged.key, deciding))) if any(deciding) else merged.key
    )
    reached = 0 if merged.version == 1 else reach
    return msgspec.structs.replace(merged, lineage=lineage[:12], reached=reached)


def _in_place_of(
    target: Store, new: Held, parts: Sequence[StoredPart], overwrite: bool
) -> Manifest:
    """Refuses to destroy anything. A cache of last week's inputs counts as an earlier state."""
    old, merged = readable_manifest(target), new.manifest
    if old and old.key == merged.key and old.inputs and not old.part:
        held = Held.at(target, old)
        if overwrite or not _is_newer_than_parts(target, held, new, parts):
            is_same = old.lineage == merged.lineage
            ancestors = old.ancestors if is_same else (*old.ancestors, old.lineage)
            merged = msgspec.structs.replace(descended_from(held, new), ancestors=ancestors)
    if not overwrite:
        remedy = "Merge into another folder, or pass overwrite=True to replace it."
        refuse_other_cache(Held(merged, new.spans), target, remedy)
    return merged


def _is_newer_than_parts(target: Store, old: Held, new: Held, parts: Sequence[StoredPart]) -> bool:
    """Only the clock tells old parts from new ones that withdraw an input, or undo an update."""
    stores = [target, *(part.store for part in parts)]
    if not all(store.is_local for store in stores):
        return is_later(old, new)
    assert old.manifest.inputs and new.manifest.inputs
    has_other_inputs = not set(old.manifest.inputs.ids) <= set(new.manifest.inputs.ids)
    written, *parts_written = (os.stat(f"{store.url}/{MANIFEST}").st_mtime_ns for store in stores)
    return written >= max(parts_written) and (has_other_inputs or is_later(old, new))


def _samples_in_one_pass(length: int | None, segments: Sequence[Segment], reach: int) -> int | None:
    if length is None or reach < cursor_of(length):
        return None
    in_pass = (segment for segment in segments if segment.first < cursor_of(length))
    return sum(segment.until(cursor_of(length)).rows for segment in in_pass)


def _common_schema(stored: Sequence[StoredPart]) -> Schema:
    with_samples = [part for part in stored if part.manifest.count]
    schema = with_samples[0].manifest.schema
    for part in with_samples:
        assert schema and part.manifest.schema
        try:
            schema = schema.widened(part.manifest.schema)
        except Unstorable as problem:
            raise SampleError(f"Cannot join {part} to those before it: {problem}") from None
    assert schema
    return schema


def _copy_shards(
    segments: Sequence[Segment], merged: Manifest, folder: Folder
) -> tuple[Block, ...]:
    shards: list[Block] = []
    for segment in segments:
        first = shards[-1].stop if shards else 0
        shards.append(_copy_shard(segment, first, merged, folder))
    return tuple(shards)


def _copy_shard(segment: Segment, first: int, merged: Manifest, folder: Folder) -> Block:
    """A shard is written anew only if n cuts it short, or its part has the other format."""
    assert merged.schema
    block = segment.span.block
    if not segment.is_whole_block or block.format != merged.format:
        return seal(folder.path, merged.format, block.number, merged.schema, [segment.span], first)
    send_shards(msgspec.structs.replace(merged, shards=(block,)), segment.span.store, folder)
    return msgspec.structs.replace(block, first=first)
