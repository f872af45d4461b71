"""Draws items into the journal. The same code runs in a worker and in the caller."""

from collections.abc import Callable, Iterator, Sequence

from materialize.building.checks.comparing import DecodedSample, decode_sample
from materialize.building.watching import Copy
from materialize.building.workers.committer import Committer, Journal
from materialize.building.workers.spool import spooled
from materialize.keys.scope import ReadScope
from materialize.schema.samples import Encoded
from materialize.sources.recipe import Recipe
from materialize.storage.records import Record
from materialize.storage.table import cursor_of


class _Abandoned(Exception):
    """The rest of the input in hand is not needed."""


class Producer(Copy):
    """A copy of the source whose samples go to the journal, each chunk with its record."""

    def __init__(self, recipe: Recipe, journal: Journal, scope: ReadScope) -> None:
        super().__init__(recipe, scope, prepares=True)
        self.journal = journal
        # The item in hand, or else the one after the last that was drawn whole.
        self.next_item = 0
        # The items of a rehearsal, until this copy draws in earnest.
        self.rehearsed: Sequence[int] = ()

    def draw(
        self,
        gaps: Sequence[range],
        enough: Callable[[int], bool],
        abandon: Callable[[], bool] = lambda: False,
    ) -> None:
        """Commits items until `enough(samples so far)`. `abandon()` stops it within an input."""
        self.rehearsed, rows = (), 0
        with Committer(self.journal, self.reads.record_of) as committer:
            for item in self._each_item(gaps, committer):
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

    def record_of_failure(self, item: int, *, is_unseen: bool = False) -> Record:
        """What a skip keeps. An item whose worker died `is_unseen`, as far as this copy goes."""
        if not self.source.recipe.may_skip:
            # An item that ends the build leaves no trace, so that its file can be mended.
            return Record()
        if is_unseen and self.source.adapter.lazy:
            self.reads.begin_input(self.source.recipe.source, item, is_unseen=True)
            self.reads.take()
        self.reads.claim(item)
        return self.reads.record_of(range(item, item + 1))

    def _each_item(self, gaps: Sequence[range], committer: Committer) -> Iterator[int]:
        for items in gaps:
            self.next_item = items.start
            committer.start_at(cursor_of(items.start))
            yield from items

    def _draw_item(self, item: int, committer: Committer) -> int:
        samples = self.samples(item)
        self.reads.claim(item)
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
        for sample in self.each_sample(item):
            self.reads.claim(item)
            yield sample
            if abandon():
                raise _Abandoned
        self.reads.claim(item)

    def _opens_stream(self, item: int) -> bool:
        """Whether this is the first sample of its own that a newly started copy gives."""
        adapter = self.source.adapter
        if adapter.fresh and item >= adapter.first_own_item:
            adapter.fresh = False
            return True
        return False
