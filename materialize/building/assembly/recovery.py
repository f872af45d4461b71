"""Finds the samples that a plan keeps, and moves them, with their record, to their places."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from materialize.building.owners import narrowed
from materialize.building.planning.plan import Kept, Work
from materialize.building.planning.updates import Move, moved, moved_skips
from materialize.building.request import Request
from materialize.errors import CorruptCacheError, warn
from materialize.storage.assembly import is_update
from materialize.storage.block import Block, BlockReader
from materialize.storage.folder import DAMAGE_NOTE, Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Record
from materialize.storage.segment import NO_END, Segment
from materialize.storage.shard import narrowest_schema
from materialize.storage.stores import Store
from materialize.storage.table import cursor_of, item_at, items_before
from materialize.storage.verify import evident_damage, salvage, wrong_bytes


class ChunkFinder:
    """Finds each chunk of the journal once."""

    def __init__(self, folder: Folder, lineage: str) -> None:
        self.folder, self._lineage = folder, lineage
        self._seen: set[str] = set()

    def new_chunks(self) -> list[Segment]:
        """Those that landed since the last call, or since `intact_chunks`."""
        journal = self.folder.journal
        return [replace(Segment.of_chunk(journal, name), is_new=True) for name in self._new_names()]

    def intact_chunks(self, codecs: dict[str, str]) -> list[Segment]:
        """Reads the chunks through, and deletes damaged ones, so that they are made again."""
        intact = []
        for name in self._new_names():
            try:
                segment = Segment.of_chunk(self.folder.journal, name)
                if segment.schema and segment.schema.with_codecs(codecs) != segment.schema:
                    raise CorruptCacheError("left by a change of codecs that was killed")
                _read_through(segment)
            except CorruptCacheError:
                self.folder.journal.remove(name)
            else:
                intact.append(segment)
        return intact

    def _new_names(self) -> list[str]:
        earlier, self._seen = self._seen, set(self.folder.chunk_names(self._lineage))
        return sorted(self._seen - earlier)


def _read_through(segment: Segment) -> None:
    if segment.schema:
        with BlockReader(segment.span, segment.schema) as reader:
            for _ in reader.samples():
                pass


def recover(
    request: Request, folder: Folder, work: Work, finder: ChunkFinder
) -> tuple[list[Segment], Record]:
    """All that the plan keeps, in the cursors of its draft, and what that was made from.

    `finder` is for that draft's chunks.
    """
    segments: list[Segment] = []
    record = Record()
    for kept, found in _found(folder, work, finder):
        made_from = kept.manifest.record()
        for segment in found:
            made_from.add(segment.record)
        if kept.manifest.lineage != work.draft.lineage:
            has_signature = request.options.signature is not None
            found = borrowed(found, kept.moves, has_signature, newer=segments)
        if found:
            record.add(record_of(found, made_from, kept.moves, request))
        segments += found
    # The cache and the draft may both list a shard.
    distinct = {
        (one.span.block.table, one.span.low, one.first, one.stop): one for one in reversed(segments)
    }
    return list(distinct.values()), record


def _found(folder: Folder, work: Work, finder: ChunkFinder) -> list[tuple[Kept, list[Segment]]]:
    """The intact segments of each kept manifest, in its own cursors."""
    # Shards go first, since what is saved of a damaged one joins the chunks.
    found = [(kept, _listed_by(folder, kept, work.draft)) for kept in work.kept]
    finders = {
        kept.manifest.lineage: ChunkFinder(folder, kept.manifest.lineage) for kept in work.kept
    }
    finders[work.draft.lineage] = finder
    for kept, segments in found:
        # The newest of a lineage is its draft, to which its chunks belong.
        if chunks := finders.pop(kept.manifest.lineage, None):
            segments += chunks.intact_chunks(work.draft.codecs)
        if _may_hold_broken_items(kept, work):
            segments[:] = _without_broken_items(folder, segments)
    return found


def _listed_by(folder: Folder, kept: Kept, draft: Manifest) -> list[Segment]:
    """A manifest's intact shards, and the stretches in which it knows of no samples."""
    manifest = kept.manifest
    segments = listed_gaps(manifest, folder)
    # `convert` may have given the finished cache other codecs since the draft was begun.
    if manifest.schema and manifest.schema.codecs == draft.codecs:
        # A last shard that is about to be copied into a longer one is read through in any case.
        suspects = () if is_update(draft) else manifest.shards[-1:]
        segments += _intact_shards(folder, manifest, suspects, report=kept.is_finished)
    return segments


def listed_gaps(manifest: Manifest, store: Store) -> list[Segment]:
    """The stretches outside its shards in which a manifest knows of no samples."""
    gaps = [(cursor_of(skip.item), cursor_of(skip.item + 1)) for skip in manifest.skipped]
    if manifest.reach > manifest.stop:
        gaps.append((manifest.stop, manifest.reach))
    return [Segment.empty(store, first, stop) for first, stop in gaps]


def record_of(
    segments: list[Segment], whole: Record, moves: tuple[Move, ...], request: Request
) -> Record:
    """The part of a manifest's record that goes with segments taken from it, after their moves."""
    if not request.inputs or request.refresh:
        return msgspec.structs.replace(whole, skipped=moved_skips(whole.skipped, moves))
    items = {item for segment in segments for item in segment.items}
    files = ((moved(old, moves), hashes) for old, hashes in whole.files.items())
    return msgspec.structs.replace(
        narrowed(whole, request.recipe.source, items),
        files={item: hashes for item, hashes in files if item is not None and item in items},
        skipped=[skip for skip in moved_skips(whole.skipped, moves) if skip.item in items],
    )


def _without_broken_items(folder: Folder, segments: list[Segment]) -> list[Segment]:
    """Deletes their chunks too, which a later run would otherwise join to the new ones."""
    whole = whole_items(segments)
    in_use = {segment.span.block.table for segment in whole}
    for segment in segments:
        name = segment.span.block.table
        if segment.span.store is folder.journal and name not in in_use:
            folder.journal.remove(name)
    return whole


def _may_hold_broken_items(kept: Kept, work: Work) -> bool:
    """Whether an item that is stored in part must be made again from its start.

    It may fail this time, and then has to leave no samples. And an input that a kill cut short
    should not be pieced together from two runs. A window's samples are soon replaced in any case.
    """
    if kept.manifest.replaced:
        return False
    may_skip = work.skip_limit or work.draft.skipped
    return bool(may_skip or (work.draft.inputs and not kept.is_finished))


def _intact_shards(
    folder: Folder, manifest: Manifest, suspects: tuple[Block, ...], *, report: bool
) -> list[Segment]:
    """Also moves the intact samples of damaged shards to the journal."""
    assert manifest.schema
    if (folder.path / DAMAGE_NOTE).exists():
        suspects = manifest.shards
    damage = {**evident_damage(folder, manifest), **wrong_bytes(folder, suspects)}
    if damage and report:
        lines = "; ".join(f"{name} {what}" for name, what in damage.items())
        warn(f"Repairing the cache at {folder.url}: {lines}.")
    intact = []
    for span in manifest.entry_spans(folder):
        if damage.keys() & span.block.files.keys():
            salvage(span, manifest.schema, folder.journal.path, manifest.lineage)
        else:
            intact.append(Segment.of_entry(span, manifest.schema))
    return intact


# From one cursor up to another.
Stretch = tuple[int, int]


def whole_items(segments: Sequence[Segment]) -> list[Segment]:
    """The segments, less each item that they do not cover from its start to its end."""
    return _within(segments, _whole_stretches(segments))


def borrowed(
    segments: Sequence[Segment],
    moves: Sequence[Move],
    fixed_schema: bool,
    newer: Sequence[Segment] = (),
) -> list[Segment]:
    """Another lineage's segments in their new places, less the items that `newer` ones hold."""
    stretches = [(cursor_of(move.first), cursor_of(move.stop)) for move in moves]
    taken = []
    for segment in segments:
        among = _overlapping(stretches, segment)
        for part, move in zip(segment.parts(stretches[among]), moves[among], strict=True):
            moved = part.shifted(cursor_of(move.to) - cursor_of(move.first))
            taken.append(replace(moved, is_borrowed=True, opens_stream=False, record=None))
    edges = [0, *itertools.chain(*_whole_stretches(newer)), NO_END]
    lacking = list(zip(edges[::2], edges[1::2], strict=True))
    taken = _within(taken, [(first, stop) for first, stop in lacking if first < stop])
    return taken if fixed_schema else [_narrowed(segment) for segment in taken]


def _whole_stretches(segments: Sequence[Segment]) -> list[Stretch]:
    whole = []
    for first, stop in _covered(segments):
        if items_before(first) < item_at(stop):
            whole.append((cursor_of(items_before(first)), cursor_of(item_at(stop))))
    return whole


def _within(segments: Sequence[Segment], stretches: Sequence[Stretch]) -> list[Segment]:
    return [part for one in segments for part in one.parts(stretches[_overlapping(stretches, one)])]


def _narrowed(segment: Segment) -> Segment:
    """The samples that made a dimension vary may be among those that are gone."""
    if segment.rows and segment.schema and any(field.varies for field in segment.schema.fields):
        return replace(segment, schema=narrowest_schema(segment.span, segment.schema))
    return segment


def _covered(segments: Sequence[Segment]) -> list[Stretch]:
    covered: list[Stretch] = []
    for first, stop in sorted((segment.first, segment.stop) for segment in segments):
        if covered and first <= covered[-1][1]:
            covered[-1] = covered[-1][0], max(covered[-1][1], stop)
        else:
            covered.append((first, stop))
    return covered


def _overlapping(stretches: Sequence[Stretch], segment: Segment) -> slice:
    """Which of these sorted, disjoint stretches the segment has a part in."""
    low = bisect.bisect_right(stretches, segment.first, key=lambda stretch: stretch[1])
    high = bisect.bisect_left(stretches, segment.stop, key=lambda stretch: stretch[0])
    return slice(low, high)
