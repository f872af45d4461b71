"""Carries out a plan in a locked folder: recovers what is stored, draws the rest, and seals it."""

import contextlib
import threading
from dataclasses import replace
from types import TracebackType

from materialize.building.assembly.assembler import Assembler, Collector
from materialize.building.assembly.order import Limits, limits_of, with_source
from materialize.building.assembly.recovery import ChunkFinder, recover
from materialize.building.checks.remaking import SuspectSample
from materialize.building.drawing import Journal, Producer
from materialize.building.fetching import Fetcher
from materialize.building.planning.plan import Work
from materialize.building.progress import Advice, Progress
from materialize.building.reports import list_skips
from materialize.building.request import Request, refuse_for_ordered_source
from materialize.building.shares import samples_for_last_part
from materialize.building.workers.skips import Allowance
from materialize.errors import SourceError
from materialize.limits import MAX_SAMPLES
from materialize.sources.open_source import OpenSource
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Part, Skip
from materialize.storage.status import Heartbeat


class Run:
    """Use it in a `with` block, whose end tells followers how the build ended."""

    def __init__(self, request: Request, folder: Folder, work: Work, stop: threading.Event) -> None:
        recipe = replace(request.recipe, codecs=work.draft.codecs, may_skip=work.skip_limit > 0)
        self._request = request = replace(request, recipe=recipe)
        self._folder, self._work, self._stop = folder, work, stop
        self._journal = Journal(folder.journal.path, work.draft.lineage)
        self._finder = ChunkFinder(folder, work.draft.lineage)
        self._heartbeat = Heartbeat(folder, work.draft.key, request.n)
        self._assembler = Assembler(request, folder, work.draft, self._heartbeat)
        self._limits = limits_of(request, work)
        self._producer: Producer | None = None
        # A sample that may have come from an unseeded generator.
        self.suspect: SuspectSample | None = None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self._heartbeat.end("failed", str(error))
        else:
            self._heartbeat.end("stopped")
        # Lets a generator close its files now, not at some later garbage collection.
        if self._producer:
            self._producer.close()
        self._producer = None

    def make_samples(self) -> Manifest:
        """Returns the manifest of the finished shards, for the caller to publish."""
        part = self._work.draft.part
        self._assemble_what_is_stored()
        self._fetch_what_is_shared()
        self._draw_what_is_missing()
        self._keep_reach()
        if part and part.index == part.count - 1:
            self._complete_last_part(part)
        if not part and not self._assembler.sequencer.count:
            skipped = self._skipped()
            raise SourceError(
                f"The source gave no samples. Check its arguments and inputs.{list_skips(skipped)}"
            )
        return self._assembler.finish(self._limits)

    @property
    def drawn_inputs(self) -> set[int]:
        return self._assembler.drawn_inputs

    def leaves_work(self) -> bool:
        """Whether an unfinished build of more samples has made some that lie past a gap."""
        sequencer, unfinished = self._assembler.sequencer, self._work.unfinished
        if unfinished is None or unfinished.part or self._request.refresh:
            return False
        wanted_more = (unfinished.target or MAX_SAMPLES) > sequencer.count
        has_more = self._assembler.backlog.rows_after(sequencer.cursor) > 0
        return wanted_more and has_more and sequencer.cursor < self._limits.end

    def _skipped(self) -> tuple[Skip, ...]:
        return self._work.draft.with_record(self._assembler.record).skipped

    def _keep_reach(self) -> None:
        """Items past the last sample that were skipped, or gave nothing, stay on record."""
        finished, sequencer = self._work.finished, self._assembler.sequencer
        is_own = finished and finished.lineage == self._work.draft.lineage
        if finished and is_own and sequencer.cursor >= finished.stop:
            sequencer.cursor = max(sequencer.cursor, finished.reach)

    def _fetch_what_is_shared(self) -> None:
        request, assembler = self._request, self._assembler
        fetcher = Fetcher(request, self._folder, self._work, assembler, self._stop)
        # A window is there to be made anew.
        for place in () if request.refresh else request.options.cache_from:
            if not assembler.sequencer.has_reached(self._limits):
                self._limits = fetcher.fetch(place, self._limits, self._limits_of_source)

    def _limits_of_source(self) -> Limits:
        self._open()
        return self._limits

    def _draw_what_is_missing(self) -> None:
        if not self._assembler.sequencer.has_reached(self._limits):
            self._draw()

    def _complete_last_part(self, part: Part) -> None:
        source = self._open().source
        is_at_end = part.stop == part.length and not source.adapter.cycles
        if is_at_end:
            self._limits = self._limits.ending_at(self._limits.end)
        elif part.n:
            made, skips = self._assembler.sequencer.count, self._work.skip_limit
            wanted = Limits(samples=samples_for_last_part(part, made, skips))
            self._limits = replace(with_source(wanted, source, False), pass_end=None)
            self._assembler.take_all(self._limits)
            # These items may not be needed, and the source may not even have them.
            with contextlib.suppress(SourceError):
                self._draw_what_is_missing()

    def _assemble_what_is_stored(self) -> None:
        segments, record = recover(self._request, self._folder, self._work, self._finder)
        self._assembler.record.add(record)
        for segment in segments:
            self._assembler.backlog.add(segment)
        has_chunks = any(segment.is_in_chunk for segment in segments)
        if (has_chunks or self._work.draft.ancestors) and self._work.draft.total is None:
            # The end of the first pass may lie among these, and only the source knows where.
            self._open()
        limits, unfinished = self._limits, self._work.unfinished
        if unfinished and not self._request.refresh:
            # What an unfinished build of more samples has made is kept, not thrown away.
            limits = replace(limits, samples=max(limits.samples, unfinished.target or MAX_SAMPLES))
        self._assembler.take_all(limits)

    def _open(self) -> Producer:
        """Starts the source in this process, and learns its length."""
        if self._producer is None:
            request = self._request
            if request.options.devices:
                from materialize.building.workers.dispatch import check_devices

                check_devices(request)
            self._producer = Producer(request.recipe, self._journal, request.scope)
            source = self._producer.source
            if not source.adapter.splits:
                refuse_for_ordered_source(request.options)
            if not request.part:
                wants_one_pass = request.n is None and self._work.draft.total is None
                self._limits = with_source(self._limits, source, wants_one_pass)
        return self._producer

    def _draw(self) -> None:
        # These import joblib, which takes a tenth of a second that a hit should not pay.
        from materialize.building.workers.dispatch import Dispatch
        from materialize.building.workers.pools import usable_workers

        producer, skipped = self._open(), self._skipped()
        allowance = Allowance(self._work.skip_limit, skipped)
        with self._collector(producer.source, usable_workers()) as collector:
            drawn = Dispatch(self._request, producer, allowance, self._stop).draw(collector)
        self.suspect = drawn.suspect
        if drawn.source_ended:
            self._limits = self._limits.ending_at(self._assembler.sequencer.cursor)

    def _collector(self, source: OpenSource, cores: int) -> Collector:
        request, path = self._request, self._folder.path
        count = self._assembler.sequencer.count
        progress = Progress(
            path.name, count, self._samples_expected(source), request.options.progress
        )
        wanted = None if request.part else request.n
        idle_cores = 0 if source.adapter.splits else cores - 1
        advice = Advice(path, wanted, idle_cores, request.is_live or request.refresh)
        return Collector(
            self._assembler, self._limits, self._finder, self._heartbeat, progress, advice
        )

    def _samples_expected(self, source: OpenSource) -> int | None:
        if self._request.refresh:
            return None
        part = self._work.draft.part
        if self._request.n is not None and not part:
            return self._limits.samples
        if source.batched or source.adapter.lazy:
            return None
        return (part.stop or 0) - part.first if part else source.adapter.length
