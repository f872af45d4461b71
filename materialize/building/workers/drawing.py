"""Draws items into the journal. The same code runs in a worker and in the caller."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from materialize.building.checks.comparing import DecodedSample, decode_sample
from materialize.building.workers.child import note_activity
from materialize.building.workers.committer import Committer, Journal
from materialize.building.workers.reads import Reads
from materialize.building.workers.spool import spooled
from materialize.errors import SourceError
from materialize.keys.scope import ReadScope
from materialize.schema.samples import Encoded
from materialize.sources.open_source import OpenSource, prepare_process
from materialize.sources.recipe import Recipe
from materialize.storage.table import cursor_of

_Result = TypeVar("_Result")


class _Abandoned(Exception):
    """The rest of the input in hand is not needed."""


class Producer:
    """A running copy of the source, whose samples and reads of files go to the journal."""

    def __init__(self, recipe: Recipe, journal: Journal, scope: ReadScope) -> None:
        self.journal, self._reads = journal, Reads(scope, journal)
        with self._reads.watching():
            prepare_process(recipe)
            self.source = OpenSource(recipe)
        # The item after the last one that was drawn whole.
        self.next_item = 0
        # The items of a rehearsal, until this copy draws in earnest.
        self.rehearsed: Sequence[int] = ()

    def draw(
        self,
        items: range,
        enough: Callable[[int], bool],
        abandon: Callable[[], bool] = lambda: False,
    ) -> None:
        """Commits items until `enough(samples so far)`. `abandon()` stops it within an input."""
        self.next_item, self.rehearsed, rows = items.start, (), 0
        with Committer(self.journal, cursor_of(items.start)) as committer:
            for item in items:
                try:
                    if self.source.adapter.lazy:
                        rows += self._draw_input(item, committer, abandon)
                    else:
                        rows += self._draw_item(item, committer)
                except _Abandoned:
                    return
                committer.advance_to(cursor_of(item + 1))
                self.next_item = item + 1
                if enough(rows):
                    return

    def rehearse(self, items: Sequence[int]) -> tuple[DecodedSample, ...]:
        """Shows the first sample of each item, for another copy's to be compared with."""
        self.rehearsed = items
        return tuple(decode_sample(self.peek(item)) for item in items)

    def peek(self, item: int) -> Encoded | None:
        """Draws an item's first sample ahead of `draw`, and commits nothing."""
        self._begin(item)
        note_activity(item)
        try:
            with self._reads.watching():
                return self.source.peek(item)
        finally:
            note_activity(None)

    def _begin(self, item: int) -> None:
        if self.source.adapter.lazy and not self.source.holds(item):
            self._reads.begin_input(self.source.recipe.source, item)

    def _draw_item(self, item: int, committer: Committer) -> int:
        samples = self._watched(item, lambda: list(self.source.each_sample(item)))
        for taken, sample in enumerate(samples, 1):
            after = cursor_of(item + 1) if taken == len(samples) else cursor_of(item, taken)
            committer.add(sample, after, self._opens_stream(item))
        return len(samples)

    def _draw_input(self, item: int, committer: Committer, abandon: Callable[[], bool]) -> int:
        samples = self._samples_of_input(item, abandon)
        if self.source.recipe.may_skip:
            # If it fails halfway, it must leave none of its samples.
            samples = spooled(samples, self.journal.path)
        taken = 0
        for taken, sample in enumerate(samples, 1):
            committer.add(sample, cursor_of(item, taken), opens_stream=False)
        return taken

    def _samples_of_input(self, item: int, abandon: Callable[[], bool]) -> Iterator[Encoded]:
        self._begin(item)
        samples = self.source.each_sample(item)
        while sample := self._watched(item, lambda: next(samples, None)):
            yield sample
            if abandon():
                raise _Abandoned

    def _watched(self, item: int, run: Callable[[], _Result]) -> _Result:
        """Runs the source, noting what it is busy with and which files it reads."""
        note_activity(item)
        try:
            with self._reads.watching():
                result = run()
        except SourceError:
            # An item that ends the build leaves no trace, so that its file can be mended.
            if self.source.recipe.may_skip:
                self._reads.save()
            raise
        finally:
            note_activity(None)
        self._reads.save()
        return result

    def _opens_stream(self, item: int) -> bool:
        """Whether this is the first sample of its own that a newly started copy gives."""
        adapter = self.source.adapter
        if adapter.fresh and item >= adapter.first_own_item:
            adapter.fresh = False
            return True
        return False
