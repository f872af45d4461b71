"""`cache_from=`: takes what a build lacks from other people's caches, which it only reads.

What is fetched joins the journal like what is drawn, so a fetch that is cut short goes on too.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from materialize.building.assembly.assembler import Assembler
from materialize.building.assembly.order import Limits
from materialize.building.assembly.recovery import borrowed, listed_gaps, record_of, whole_items
from materialize.building.planning.plan import Work
from materialize.building.planning.updates import compare, moved_skips, without
from materialize.building.recoding import as_chunks
from materialize.building.request import Request
from materialize.building.shared import Shared, shared_caches
from materialize.building.stopping import check_stop
from materialize.errors import MaterializeError, warn
from materialize.storage.assembly import segments_of
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Record, Skip, conflicts
from materialize.storage.segment import Segment
from materialize.storage.table import cursor_of
from materialize.storage.transfer import send_shards


class _Offer(NamedTuple):
    """What one shared cache adds to the build, in the build's own cursors."""

    cache: Manifest
    segments: list[Segment]
    record: Record
    # Whether it leaves out nothing that the cache knows of the source.
    is_whole: bool


class Fetcher:
    def __init__(
        self,
        request: Request,
        folder: Folder,
        work: Work,
        assembler: Assembler,
        stop: threading.Event,
    ) -> None:
        self._request, self._folder, self._work = request, folder, work
        self._assembler, self._stop = assembler, stop

    def fetch(self, place: str, limits: Limits, ask_source: Callable[[], Limits]) -> Limits:
        """Assembles what a place has. Returns the limits, with what it knows of the source's end.

        `ask_source` starts the source to learn that, where no cache there can tell.
        """
        failures: list[Exception] = []
        offers = []
        try:
            offers = self._offers(shared_caches(self._request, place, failures), limits)
        except (MaterializeError, OSError) as error:
            failures.append(error)
        whole = max((one for one in offers if one.is_whole), key=_reach, default=None)
        if not self._request.inputs and not all(offer.is_whole for offer in offers):
            limits, whole = ask_source(), None
        known = self._with_end_of(whole.cache, limits) if whole else limits
        if any(offer.segments for offer in offers) and self._request.options.progress is not False:
            print(f"Fetching samples from {place}", file=sys.stderr)
        for segment in self._fetched(offers, known, failures):
            self._assembler.add(segment)
            self._assembler.take_all(known)
        if failures:
            problem = str(failures[0]).splitlines()[0].split(". ")[0]
            warn(
                f"Cannot fetch from {place}: {problem.rstrip('.')}. What is lacking is made "
                "here. Check cache_from, or delete a damaged cache there so that it is filled anew."
            )
        sequencer = self._assembler.sequencer
        if whole and whole.cache.total is not None and sequencer.count >= whole.cache.total:
            sequencer.total = whole.cache.total
        return known if sequencer.has_reached(known) else limits

    def _with_end_of(self, cache: Manifest, limits: Limits) -> Limits:
        if cache.ended:
            return limits.ending_at(cache.reach)
        if self._request.n is None and cache.total is not None:
            return replace(limits, samples=cache.total)
        return limits

    def _offers(self, caches: list[Shared], limits: Limits) -> list[_Offer]:
        assembler, offers = self._assembler, []
        held = [Segment.empty(self._folder, 0, assembler.sequencer.cursor), *assembler.backlog]
        record = Record(reads=dict(assembler.record.reads), skipped=list(assembler.record.skipped))
        for shared in caches:
            if not conflicts(record.reads, shared.stored.manifest.reads):
                offer = self._offer(shared, held, record.skipped, limits)
                if offer.segments or offer.is_whole:
                    offers.append(offer)
                    held += offer.segments
                    record.add(offer.record)
        return offers

    def _offer(
        self, shared: Shared, held: list[Segment], skipped: list[Skip], limits: Limits
    ) -> _Offer:
        request, cache = self._request, shared.stored.manifest
        update = compare(request, shared.stored)
        skips = {skip.id for skip in (*skipped, *moved_skips(cache.skipped, update.moves))}
        takes_skips = len(skips) <= self._work.skip_limit and not request.options.retry_skipped
        moves = without(update.moves, [] if takes_skips else [s.item for s in cache.skipped])
        segments = [*segments_of(cache, shared.store), *listed_gaps(cache, shared.store)]
        has_enough = request.n and cache.count >= request.n and moves == update.moves
        if self._work.skip_limit and (update.is_needed or not has_enough):
            # An item that it holds in part may fail here, and must then leave no samples.
            segments = whole_items(segments)
        segments = borrowed(segments, moves, request.options.signature is not None, held)
        segments = [one.until(limits.end) for one in segments if one.first < limits.end]
        record = record_of(segments, cache.record(), moves, request)
        # Each skip comes with a gap of its own, unless its item is held already.
        gaps = {one.first for one in segments if not one.rows}
        record.skipped = [skip for skip in record.skipped if cursor_of(skip.item) in gaps]
        is_plain = not cache.inputs and not cache.part and not request.part
        return _Offer(cache, segments, record, is_plain and moves == update.moves)

    def _fetched(
        self, offers: list[_Offer], limits: Limits, failures: list[Exception]
    ) -> Iterator[Segment]:
        """Yields copies in the folder, in the source's order, as far as they may be needed."""
        room = limits.samples - self._assembler.sequencer.count
        pieces = [(segment, offer) for offer in offers for segment in offer.segments]
        for offer in offers:
            yield from self._noted(offer)
        try:
            for segment, offer in sorted(pieces, key=lambda piece: piece[0].first):
                if room <= 0:
                    return
                wanted = segment.head(room)
                room -= wanted.rows
                for copy in self._copies(wanted, offer.cache):
                    check_stop(self._stop)
                    yield copy
        except (MaterializeError, OSError) as error:
            failures.append(error)

    def _noted(self, offer: _Offer) -> Iterator[Segment]:
        """Puts its record in the draft, ahead of its samples. Yields a chunk for each skip."""
        folder, draft = self._folder, self._folder.read_draft()
        assert draft
        self._assembler.record.add(msgspec.structs.replace(offer.record, skipped=[]))
        folder.write_draft(draft.with_record(self._assembler.record))
        is_stored_alike = offer.cache.schema and offer.cache.schema.codecs == draft.codecs
        if self._assembler.guard.opening is None and is_stored_alike and not draft.part:
            self._assembler.guard.opening = offer.cache.opening if offer.cache.first == 0 else None
        for skip in offer.record.skipped:
            nothing = Segment.empty(folder, cursor_of(skip.item), cursor_of(skip.item + 1))
            yield from as_chunks(replace(nothing, record=Record(skipped=[skip])), folder, draft)

    def _copies(self, segment: Segment, cache: Manifest) -> Iterator[Segment]:
        draft, span, schema = self._work.draft, segment.span, segment.schema
        is_stored_alike = schema and segment.rows and schema.with_codecs(draft.codecs) == schema
        if segment.is_whole_block and is_stored_alike and span.block.format == draft.format:
            send_shards(cache.with_only(span.block), span.store, self._folder)
            yield replace(segment, span=span._replace(store=self._folder))
        else:
            yield from as_chunks(segment, self._folder, draft)


def _reach(offer: _Offer) -> int:
    return offer.cache.reach
