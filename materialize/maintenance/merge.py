"""Joins the parts of a split build into one cache, by copying their shards."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from materialize.building.planning.survey import describe
from materialize.building.planning.updates import list_inputs
from materialize.building.reports import warn_of_skips
from materialize.cache import Cache, finished_manifest
from materialize.cache.loading import open_for_python
from materialize.errors import CorruptCacheError, SampleError, SourceError, UsageError, warn
from materialize.keys.code import short_hash
from materialize.keys.key import Key
from materialize.limits import MAX_SAMPLES
from materialize.schema.fields import Schema
from materialize.schema.tree import Unstorable
from materialize.storage.assembly import assembled, laid_out, repacked, segments_of
from materialize.storage.block import Span
from materialize.storage.folder import Folder
from materialize.storage.manifest import MANIFEST, Manifest, manifest_from, readable_manifest
from materialize.storage.places import PathLike, open_store, same_place
from materialize.storage.publish import publish
from materialize.storage.records import InputId, Inputs, Part, Record, conflicts
from materialize.storage.segment import Segment
from materialize.storage.snapshots import (
    Held,
    Upstream,
    descended_from,
    is_later,
    refuse_other_cache,
)
from materialize.storage.staging import deliver, workspace
from materialize.storage.stores import Store
from materialize.storage.table import cursor_of, item_at

_NAMED_PARTS = 20


@dataclass(frozen=True)
class StoredPart:
    store: Store
    manifest: Manifest
    part: Part

    def __str__(self) -> str:
        return f"{self.part} at {self.store.url}"


def merge(parts: Iterable[PathLike], path: PathLike, *, overwrite: bool = False) -> Cache:
    """Joins the folders or URLs that `part=` builds wrote, in any order. No source runs.

    The result has the samples of a single build, and is a hit for the same call without `part`.
    It replaces an earlier cache of the same `for_each` source; any other needs `overwrite`.

        cache = merge([f"parts/{k}" for k in range(8)], "cache/crops")
    """
    stored, target = _checked_parts(parts), open_store(path)
    if any(same_place(part.store, target) for part in stored):
        raise UsageError(f"{target.url} is one of the parts. Merge into another folder.")
    segments = _wanted_segments(stored)
    merged = _merged_manifest(stored, segments)
    _refuse_unreadable(merged)
    spans = [segment.span for segment in segments]
    _in_place_of(target, Held(merged, spans), stored, overwrite)
    with workspace(target) as folder:
        # The target may have changed while a builder held the lock.
        merged = _in_place_of(target, Held(merged, spans), stored, overwrite)
        merged = _copied(merged, segments, folder)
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


def _copied(merged: Manifest, segments: Sequence[Segment], folder: Folder) -> Manifest:
    """A shard is written anew only if n cuts it short, or its part has the other format."""
    spans = {one.span.block.table: one.span for one in segments}
    whole = [Span(spans[shard.table].store, shard, 0, shard.rows) for shard in merged.shards]
    merged, last = assembled(merged, whole, folder), segments[-1].span
    is_cut_short = last.rows < last.listed.rows
    return repacked(merged, folder, [merged.shards[merged.runs[-1].shard]] if is_cut_short else [])


def _wanted_segments(stored: Sequence[StoredPart]) -> list[Segment]:
    """The parts' shards in order, cut off at n samples."""
    room, segments = stored[0].part.n or MAX_SAMPLES, []
    for part in stored:
        for segment in segments_of(part.manifest, part.store):
            if room:
                segments.append(segment.head(room))
                room -= segments[-1].rows
    if not segments:
        raise SourceError("The parts hold no samples. Check the source's arguments and inputs.")
    return segments


def _merged_manifest(stored: Sequence[StoredPart], segments: Sequence[Segment]) -> Manifest:
    """Its shards are still to be copied."""
    first, last = stored[0].manifest, stored[-1].manifest
    count = sum(segment.rows for segment in segments)
    has_all = count == sum(part.manifest.count for part in stored)
    reach = last.reach if has_all else segments[-1].stop
    record = _joined_record(stored)
    record.skipped = [skip for skip in record.skipped if skip.item < item_at(reach)]
    firsts = [0, *(segment.stop for segment in segments)]
    joined = [replace(one, first=first) for first, one in zip(firsts, segments, strict=False)]
    merged = msgspec.structs.replace(
        laid_out(first, joined),
        schema=_common_schema(stored),
        ended=has_all and last.ended,
        total=_samples_in_one_pass(stored[0].part.length, segments, reach),
        opening=first.opening,
        inputs=_joined_inputs(stored),
        part=None,
        reached=0,
        ancestors=(),
        earlier=(),
        origin=msgspec.structs.replace(first.origin, made="", changes=()),
        last_update=(),
    ).with_record(record)
    # All that, besides the key, decides which sample lies where.
    deciding = merged.inputs, merged.skipped, merged.reads, merged.input_reads
    lineage = (
        short_hash(msgspec.json.encode((merged.key, deciding))) if any(deciding) else merged.key
    )
    reached = 0 if merged.version == 1 else reach
    return msgspec.structs.replace(merged, lineage=lineage[:12], reached=reached)


def _refuse_unreadable(merged: Manifest) -> None:
    """Parts that each look sound may still contradict one another."""
    try:
        manifest_from(msgspec.json.encode(merged.written_fields()), finished=True)
    except (ValueError, msgspec.MsgspecError) as error:
        raise CorruptCacheError(
            f"The parts do not fit together, so one is damaged: {error}. "
            "Build them again in new folders."
        ) from None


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


def _checked_parts(paths: Iterable[PathLike]) -> list[StoredPart]:
    """The parts in their order."""
    if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable):
        raise UsageError(f"merge takes a list of the parts' folders, got {paths!r}.")
    parts = sorted(map(_open, paths), key=lambda stored: stored.part.index)
    if not parts:
        raise UsageError("merge was given no parts. Check the list of their folders.")
    for earlier, later in itertools.pairwise(parts):
        if differences := _differences(parts[0], later):
            raise UsageError(
                f"The {later} is of another build than the {parts[0]}:{describe(differences)}\n"
                "Build every part from the same source, inputs and options."
            )
        if later.part.index == earlier.part.index:
            raise UsageError(
                f"{later.part} is given twice: at {earlier.store.url} and at {later.store.url}. "
                "Leave one out."
            )
    _refuse_missing(parts)
    _refuse_gaps(parts)
    return parts


def _open(path: PathLike) -> StoredPart:
    store = open_for_python(path)
    manifest = finished_manifest(store)
    if manifest.part is None:
        raise UsageError(
            f"{store.url} holds a whole cache, not a part. Give only folders that were built "
            "with part=. To read whole caches as one, use concat()."
        )
    return StoredPart(store, manifest, manifest.part)


def _differences(one: StoredPart, other: StoredPart) -> list[str]:
    first, second = one.manifest, other.manifest
    changes = Key(second.ingredients, second.details).changes_since(
        first.ingredients, first.details
    )
    if one.part.count != other.part.count:
        changes.append(f"it is one of {other.part.count} parts, not of {one.part.count}")
    if one.part.n != other.part.n:
        changes.append(f"it was built for n={other.part.n}, not n={one.part.n}")
    if (first.inputs and first.inputs.values) != (second.inputs and second.inputs.values):
        changes.append("its list of inputs differs")
    elif ids := _derived_from_other_samples(first, second):
        changes.append(f"it was derived from other samples of {list_inputs(ids)}")
    if first.count and second.count and first.schema and second.schema:
        changes += ["its codecs differ"] * (first.schema.codecs != second.schema.codecs)
    return changes


def _derived_from_other_samples(first: Manifest, second: Manifest) -> tuple[InputId, ...]:
    """A part of a `derive` source has a hash of every input's samples, not only of its share's."""
    if not (first.inputs and second.inputs and Upstream.of(first) and Upstream.of(second)):
        return ()
    hashes = zip(first.inputs.ids, first.inputs.files, second.inputs.files, strict=True)
    return tuple(name for name, one, other in hashes if one != other)


def _refuse_missing(parts: Sequence[StoredPart]) -> None:
    count = parts[0].part.count
    present = {stored.part.index for stored in parts}
    missing = (f"{index}/{count}" for index in range(count) if index not in present)
    named = list(itertools.islice(missing, _NAMED_PARTS))
    if named:
        which = f"part {named[0]} is" if len(named) == 1 else f"parts {', '.join(named)} are"
        raise UsageError(
            f"Only {len(parts)} of {count} parts were given: {which} missing. "
            "Build what is missing, and give every part's folder."
        )


def _refuse_gaps(parts: Sequence[StoredPart]) -> None:
    """Parts of a source whose length or batches differ between machines do not meet."""
    for earlier, later in itertools.pairwise(parts):
        if (earlier.part.stop, earlier.part.length) != (later.part.first, later.part.length):
            raise UsageError(
                f"The {later} does not begin where the {earlier} ends. The source's length or "
                "batch size differed between them. Build them again from the same data."
            )


def _joined_inputs(parts: Sequence[StoredPart]) -> Inputs | None:
    """Each part has hashed the files of its own share."""
    files: list[str] = []
    for stored in parts:
        if stored.manifest.inputs:
            files += stored.manifest.inputs.files[stored.part.first : stored.part.stop]
    inputs = parts[0].manifest.inputs
    if inputs and len(files) != len(inputs.ids):
        raise UsageError("The parts do not cover their inputs. Build them again.")
    return inputs and msgspec.structs.replace(inputs, files=tuple(files))


def _joined_record(parts: Sequence[StoredPart]) -> Record:
    """They must all have read the same content."""
    joined = Record()
    for stored in parts:
        record = stored.manifest.record()
        differing = conflicts(joined.reads, record.reads)
        differing += conflicts(joined.input_reads, record.input_reads)
        if differing:
            raise UsageError(
                f"The {stored} read another version of {differing[0]} than an earlier part did. "
                "Build every part from the same files."
            )
        joined.add(record)
    return joined
