"""The one way in which stored samples become the shards of a cache, in a locked folder.

A build, an update, a merge, a conversion and a compaction differ only in where their samples lie,
and in which stored shards they leave as they are. Nothing here publishes or deletes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from materialize.schema.fields import Schema
from materialize.storage.block import Block, Run, Span, table_row
from materialize.storage.manifest import Manifest
from materialize.storage.recoding import Recoder
from materialize.storage.segment import Segment
from materialize.storage.shard import narrowest_schema, seal
from materialize.storage.snapshots import digest_of
from materialize.storage.status import Readable, listing
from materialize.storage.stores import LocalStore, Store
from materialize.storage.table import CHECK, Columns, fingerprint
from materialize.storage.transfer import send_shards

# A stock TF cache stops at ten million items.
_SHARD_ROWS = 1 << 22
_WINDOW_SHARDS = 16
# How full a shard may be, so that the stored shards after it need not be written again.
_LEAST_FILL, _MOST_FILL = 0.5, 1.5
_SHARD_BYTES = 2 << 30
# An update tidies up if it finds so many unused bytes for each used one, or would leave so many.
_PILED_UP_WASTE, _MOST_WASTE = 0.2, 1.0
_WASTE_LEFT = 0.15
# The same for runs, each of which costs a little on opening.
_PILED_UP_RUNS, _MOST_RUNS = 10_000, 100_000
MOST_UPDATE_SHARDS = 12


def is_update(draft: Manifest) -> bool:
    """Whether the build leaves all stored rows where they lie, and writes only the new ones."""
    return bool(draft.inputs and draft.ancestors)


def keep_every_shard(shard: Block) -> bool:
    return True


class Sealer:
    """Takes segments in order, gathers them until they fill a shard, and seals it.

    The rows of a stored shard that `stays` are left where they lie, and the rest go into new
    shards. With no such rule, a stored shard stays if it comes whole and is about full.
    """

    def __init__(
        self,
        folder: LocalStore,
        draft: Manifest,
        window: int | None = None,
        stays: Callable[[Block], bool] | None = None,
    ) -> None:
        self._folder, self._draft, self._window, self._stays = folder, draft, window, stays
        self.shard_bytes = draft.shard_size or _SHARD_BYTES
        self.shard_rows = _SHARD_ROWS
        if window:
            self.shard_rows = min(-(-window // _WINDOW_SHARDS), _SHARD_ROWS)
        # The samples that lie in shards, and the cursor after them.
        self.sealed: list[Segment] = []
        self.sealed_to = draft.first
        self._pending: list[Segment] = []
        # Of the pending samples that are to be written.
        self._rows = self._bytes = 0
        self._number = 0

    def spans(self) -> list[Span]:
        """Every sample so far, sealed or not."""
        return [segment.span for segment in (*self.sealed, *self._pending)]

    def is_due_before(self, segment: Segment) -> bool:
        """Whether to seal early, so that the stored shard that `segment` begins can stay."""
        begins_shard = self._may_stay_whole(segment) and segment.span.low == 0
        return begins_shard and self._fill() >= _LEAST_FILL and self._fill_with(segment) > 1

    def fitting(self, segment: Segment) -> Segment:
        """As much of `segment` as belongs in the shard that is being filled."""
        if self._stays_in_place(segment):
            return segment
        if self._may_stay_whole(segment):
            if segment.is_whole_block and not self._pending:
                return segment
            ends_shard = segment.span.high == segment.span.block.rows
            if ends_shard and self._fill_with(segment) <= _MOST_FILL:
                return segment
        if self._fill_with(segment) < 1:
            return segment
        # The sample that reaches the shard's size is its last.
        room = self.shard_bytes - self._bytes
        rows_to_fill = int(np.searchsorted(segment.sizes().cumsum(), room)) + 1
        return segment.head(min(rows_to_fill, self.shard_rows - self._rows))

    def add(self, segment: Segment) -> None:
        if segment.rows:
            self._pending.append(segment)
            if not self._stays_in_place(segment):
                self._rows += segment.rows
                self._bytes += segment.bytes()

    def relocate(self, pending: list[Segment]) -> None:
        """The same pending samples now lie in these segments."""
        self._pending = pending

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def is_full(self) -> bool:
        if self._window and _is_whole_shard([one.span for one in self._pending], self._draft):
            # A window's shards are never merged.
            return True
        return self._fill() >= 1

    def seal(self, schema: Schema) -> bool:
        """Puts what is pending in its place. Returns whether files had to be written."""
        moving = [one.span for one in self._pending if not self._stays_in_place(one)]
        writes = bool(moving) and not self._can_keep(moving)
        shard = self._shard_of(moving, schema, writes) if moving else None
        row = 0
        for segment in self._pending:
            span = segment.span
            if shard and not self._stays_in_place(segment):
                span = Span(self._folder, shard, row, row + segment.rows)
                row = span.high
            self._append(Segment(span, schema, self.sealed_to, segment.stop))
        if shard and self.sealed[-1].span.block is shard:
            # So that it lies alike wherever the chunks happened to end.
            self.sealed[-1] = replace(self.sealed[-1], stop=shard.stop)
            self.sealed_to = shard.stop
        self._pending, self._rows, self._bytes = [], 0, 0
        return writes

    def seal_all(self, segments: Iterable[Segment], schema: Schema) -> None:
        """For segments that are all at hand."""
        for segment in segments:
            while segment.rows:
                part = self.fitting(segment)
                self.add(part)
                if self.is_full:
                    self.seal(schema)
                segment = segment.since(part.stop)
        if self.has_pending:
            self.seal(schema)

    def seal_again(self, changed: Callable[[Segment], list[Segment]], schema: Schema) -> None:
        """Puts what `changed` makes of each sealed segment in its place."""
        format, path = self._draft.format, self._folder.path
        for at, old in enumerate(self.sealed):
            spans = [part.span for part in changed(old)]
            shard = seal(path, format, old.span.block.number, schema, spans, old.first)
            self.sealed[at] = replace(Segment.of_block(self._folder, shard, schema), stop=old.stop)

    def _shard_of(self, spans: list[Span], schema: Schema, writes: bool) -> Block:
        shard = spans[0].block
        if writes:
            format, path = self._draft.format, self._folder.path
            shard = seal(path, format, self._number, schema, spans, self.sealed_to)
        return msgspec.structs.replace(shard, from_update=self._stays is keep_every_shard)

    def _append(self, segment: Segment) -> None:
        """Joins it to the run before, if it goes on from there."""
        last, span = self.sealed[-1] if self.sealed else None, segment.span
        if last and _goes_on(last.span, span):
            span = last.span._replace(high=span.high, run=None)
            segment = replace(self.sealed.pop(), span=span, stop=segment.stop)
        self.sealed.append(segment)
        self._number = span.block.number + 1
        self.sealed_to = segment.stop

    def _can_keep(self, spans: list[Span]) -> bool:
        """Under a rule, only a shard that would come out the same."""
        block = spans[0].block
        is_as_new = block.format != "chunk" and not block.shift and block.number == self._number
        return _is_whole_shard(spans, self._draft) and (self._stays is None or is_as_new)

    def _is_in_shard(self, segment: Segment) -> bool:
        return segment.rows > 0 and segment.span.block.format == self._draft.format

    def _may_stay_whole(self, segment: Segment) -> bool:
        return self._stays is None and self._is_in_shard(segment)

    def _stays_in_place(self, segment: Segment) -> bool:
        if self._stays is None or not self._is_in_shard(segment):
            return False
        return self._stays(segment.span.block)

    def _fill(self, more_rows: int = 0, more_bytes: int = 0) -> float:
        """How full the shard is, where 1 is full."""
        by_rows = (self._rows + more_rows) / self.shard_rows
        by_bytes = (self._bytes + more_bytes) / self.shard_bytes
        return max(by_rows, by_bytes)

    def _fill_with(self, segment: Segment) -> float:
        return self._fill(segment.rows, segment.bytes())


def _goes_on(earlier: Span, later: Span) -> bool:
    one, other = earlier.block, later.block
    return (one.table, one.shift, earlier.high) == (other.table, other.shift, later.low)


def _is_whole_shard(spans: Sequence[Span], wanted: Manifest) -> bool:
    """Whether these samples are one stored shard, which `wanted` can list as it is."""
    if len(spans) != 1:
        return False
    return spans[0].block.format == wanted.format and spans[0].rows == spans[0].block.rows


def segments_of(manifest: Manifest, store: Store) -> list[Segment]:
    return [Segment.of_entry(span, manifest.schema) for span in manifest.entry_spans(store)]


def laid_out(manifest: Manifest, segments: Sequence[Segment]) -> Manifest:
    """The manifest, listing these segments of shards. It has runs only if it needs them."""
    blocks = {segment.span.block.table: segment.span.block for segment in segments}
    if len(blocks) == len(segments) and all(segment.is_whole_block for segment in segments):
        whole = (
            msgspec.structs.replace(one.span.block, first=one.first, stop=one.stop)
            for one in segments
        )
        return msgspec.structs.replace(manifest, shards=tuple(whole), runs=())
    numbers = {table: number for number, table in enumerate(blocks)}
    shards = (msgspec.structs.replace(one, first=0, stop=0, shift=0) for one in blocks.values())
    runs = (_run_of(segment, numbers[segment.span.block.table]) for segment in segments)
    return msgspec.structs.replace(manifest, shards=tuple(shards), runs=tuple(runs))


def _run_of(segment: Segment, shard: int) -> Run:
    span, listed = segment.span, segment.span.listed
    run = Run(shard, span.low, span.high, segment.first, segment.stop, span.block.shift)
    if span.rows != listed.rows:
        return run
    return msgspec.structs.replace(run, bytes=listed.bytes, digests=listed.digests)


def described(segment: Segment) -> Segment:
    """The segment as a run of its own, with its size and digests. That may read its row table."""
    run, span = _run_of(segment, 0), segment.span
    if not run.digests:
        assert segment.schema
        digests = digest_of(segment.schema, [span]).as_text()
        run = msgspec.structs.replace(run, bytes=segment.bytes(), digests=digests)
    return replace(segment, span=span._replace(run=run))


def finished(manifest: Manifest, folder: LocalStore, reach: int) -> Manifest:
    """Adds what a draft leaves out: each run's size and digests, the reach, and the listing."""
    if manifest.runs:
        manifest = laid_out(manifest, [*map(described, segments_of(manifest, folder))])
    # Format 1 does not record it.
    reached = reach if manifest.version > 1 else 0
    manifest = msgspec.structs.replace(manifest, reached=reached)
    readable = Readable(manifest.schema, manifest.replaced, manifest.spans(folder))
    return msgspec.structs.replace(manifest, listing=listing(readable))


def compacted(cache: Manifest, folder: LocalStore) -> Manifest:
    """The cache in the shards that a build from nothing gives it. A window has no such build."""
    return cache if cache.replaced else repacked(cache, folder, cache.shards)


def repacked(cache: Manifest, folder: LocalStore, shards: Iterable[Block]) -> Manifest:
    """The cache, with the rows that it uses of these shards in new ones."""
    tables = {shard.table for shard in shards}
    if not tables:
        return cache
    assert cache.schema
    sealer = Sealer(folder, cache, stays=lambda shard: shard.table not in tables)
    sealer.seal_all(segments_of(cache, folder), cache.schema)
    return finished(laid_out(cache, sealer.sealed), folder, cache.reach)


def tidied(cache: Manifest, before: Manifest | None, folder: LocalStore) -> Manifest:
    """The result of an update, less the unused rows and small shards, if they have piled up.

    It goes mostly by what the update found, so that one alone costs no more than its own size.
    """
    if len(cache.runs) > _MOST_RUNS or (before and len(before.runs) > _PILED_UP_RUNS):
        return compacted(cache, folder)
    full = cache.shard_size or _SHARD_BYTES
    small = [one for one in cache.shards if one.from_update and one.bytes < full * _LEAST_FILL]
    in_use, chosen = _shares_in_use(cache), []
    if _waste(cache) > _MOST_WASTE or (before and is_wasteful(before)):
        chosen = small + _most_wasteful(cache, in_use)
    elif len(small) > MOST_UPDATE_SHARDS or sum(shard.bytes for shard in small) > full:
        chosen = small
    known = before.files if before and before.schema == cache.schema else {}
    for span in cache.shard_spans(folder):
        is_in_doubt = in_use[span.block.table] < 1 and span.block.table not in known
        if is_in_doubt and _has_other_shapes(span, cache.schema):
            chosen.append(span.block)
    return repacked(cache, folder, chosen)


def _most_wasteful(cache: Manifest, in_use: dict[str, float]) -> list[Block]:
    """The fewest shards whose unused rows must go."""
    used = sum(map(_weight, cache.entries))
    excess, chosen = sum(map(_weight, cache.shards)) - used * (1 + _WASTE_LEFT), []
    for shard in sorted(cache.shards, key=lambda shard: in_use[shard.table]):
        if excess > 0:
            chosen.append(shard)
            excess -= _weight(shard) * (1 - in_use[shard.table])
    return chosen


def _weight(entry: Block | Run) -> int:
    """About what its samples take, with their rows of the table."""
    return entry.bytes + 64 * entry.rows


def _shares_in_use(cache: Manifest) -> dict[str, float]:
    """By each shard's table."""
    used = [0 if cache.runs else _weight(shard) for shard in cache.shards]
    for run in cache.runs:
        used[run.shard] += _weight(run)
    return {
        one.table: weight / _weight(one) for one, weight in zip(cache.shards, used, strict=True)
    }


def is_wasteful(cache: Manifest) -> bool:
    return _waste(cache) > _PILED_UP_WASTE


def _waste(cache: Manifest) -> float:
    """How much larger its files are than new ones, for unused rows and small files' headers."""
    if not cache.shards:
        return 0
    sizes = [sum(file.size for file in shard.files.values()) for shard in cache.shards]
    tightest = min(size / _weight(shard) for size, shard in zip(sizes, cache.shards, strict=True))
    return sum(sizes) / (tightest * sum(map(_weight, cache.entries))) - 1


def _has_other_shapes(shard: Span, schema: Schema | None) -> bool:
    """Whether a shard's unused rows do not fit the schema, by which readers find the others."""
    assert schema
    return schema.widened(narrowest_schema(shard, schema)) != schema


def assembled(
    wanted: Manifest,
    spans: Sequence[Span],
    folder: LocalStore,
    codecs: Mapping[str, str] | None = None,
) -> Manifest:
    """`wanted`, once each of its shards is made of the span that has its rows.

    The spans have its schema. `codecs` are all that the result has, if they are to change.
    """
    if wanted.schema is None or (wanted.part and not spans):
        return wanted
    recoder = Recoder(wanted.schema, wanted.schema.codecs if codecs is None else codecs)
    result = msgspec.structs.replace(wanted, schema=recoder.new)
    shards, sample = [], wanted.replaced - wanted.skip
    for planned, stored in zip(wanted.shards, spans, strict=True):
        with recoder.recoded(stored, folder.path, sample) as span:
            shard = _fetched_or_sealed(span, planned.number, result, folder)
        shards.append(msgspec.structs.replace(shard, first=planned.first, stop=planned.stop))
        sample += shard.rows
    result = msgspec.structs.replace(result, shards=tuple(shards))
    opening = wanted.opening
    if recoder.new != recoder.old:
        # It is a hash of stored bytes, so it holds on only if its sample can be found.
        is_first = spans and not wanted.runs and opening == _hash_of_first(spans[0], recoder.old)
        first_shard = result.shard_spans(folder)[:1]
        opening = _hash_of_first(first_shard[0], recoder.new) if is_first else None
        runs = (msgspec.structs.replace(run, bytes=0, digests=()) for run in wanted.runs)
        result = msgspec.structs.replace(result, runs=tuple(runs))
    return finished(msgspec.structs.replace(result, opening=opening), folder, wanted.reach)


def _fetched_or_sealed(span: Span, number: int, wanted: Manifest, folder: LocalStore) -> Block:
    assert wanted.schema
    if not _is_whole_shard([span], wanted):
        return seal(folder.path, wanted.format, number, wanted.schema, [span], 0)
    if span.store.identity != folder.identity:
        send_shards(wanted.with_only(span.block), span.store, folder)
    return span.block


def _hash_of_first(span: Span, schema: Schema) -> int:
    return fingerprint(table_row(span, schema, span.low)[Columns(schema).every(CHECK)].copy())
