"""Makes stored samples again, to find what no key can see.

`spot_check=` asks for that on a hit. A build in one process does it for a sample for which the
source asked the system for randomness; on workers, the rehearsal finds those. An ordered source
has to do it in any case, to come back to where its cache ends.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from materialize.building.checks.probe import (
    DecodedSample,
    Probe,
    decode_sample,
    differing_fields,
    in_words,
    probe_here,
)
from materialize.building.drawing import Producer
from materialize.building.planning.plan import Hit, decide
from materialize.building.planning.survey import Found, Stored
from materialize.building.request import Request
from materialize.building.watching import Copy
from materialize.errors import SampleError, SourceError, UsageError, warn
from materialize.keys.scope import ReadScope
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.sources.adapters import Exhausted
from materialize.sources.kinds import Kind, kind_of
from materialize.sources.recipe import Recipe
from materialize.sources.seeding import Unseeded, watching_entropy
from materialize.storage.block import BlockReader, Span, cut, table_row
from materialize.storage.manifest import Manifest
from materialize.storage.segment import place_in_source
from materialize.storage.status import Readable
from materialize.storage.stores import Store
from materialize.storage.table import AFTER, CHECK, SHAPE, fingerprint
from materialize.text import counted

_SOURCE_FAILED = (SourceError, SampleError, Exhausted)


class StoredSample(NamedTuple):
    number: int
    item: int
    # How many samples of the same item come before it.
    place: int
    sample: DecodedSample


def spot_checked(request: Request, store: Store, found: Found) -> Found:
    """If what was found is a hit, adds to its changes the samples that now come out otherwise."""
    if not request.options.spot_check:
        return found
    if kind_of(request.recipe.source) is Kind.ITERATOR:
        raise UsageError(
            "spot_check= has to start the source again, and a generator object cannot be rewound. "
            "Pass the generator function without calling it, and its arguments as args= or kwargs=."
        )
    plan = decide(request, found)
    if not isinstance(plan, Hit) or plan.reused_despite:
        return found
    assert isinstance(found.cache, Stored)
    changes = _changes(request, store, plan.cache)
    return replace(found, cache=replace(found.cache, changes=changes))


def _changes(request: Request, store: Store, cache: Manifest) -> tuple[str, ...]:
    assert cache.schema
    recipe = replace(request.recipe, codecs=cache.schema.codecs)
    spans, served = cache.spans(store), min(request.n or cache.count, cache.count)
    with request.running(), probe_here(recipe, request.scope, prepares=True) as probe:
        remaker = _Remaker(probe)
        count = min(request.options.spot_check, served)
        for number in _numbers(count, served, probe.source.adapter.splits):
            stored = _read(spans, cache.schema, number)
            if change := _change(stored, remaker.sample(stored.item, stored.place)):
                return (change,)
    return ()


def _numbers(count: int, served: int, splits: bool) -> list[int]:
    # An ordered source would have to make all that comes before a later sample.
    last = served - 1 if splits else count - 1
    return [round(number) for number in np.linspace(0, last, count).tolist()]


def _change(stored: StoredSample, remade: Encoded | None) -> str | None:
    if remade is None:
        return f"the source no longer gives sample {stored.number:,} (spot_check)"
    if fields := differing_fields(stored.sample, decode_sample(remade)):
        return f"sample {stored.number:,}, made again, differs in {in_words(fields)} (spot_check)"
    return None


class _Remaker:
    """Gives samples in the source's order, and draws no item twice."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._adapter = probe, probe.source.adapter
        self._item = -1
        self._samples: enumerate[Encoded] = enumerate(())

    def sample(self, item: int, place: int) -> Encoded | None:
        length = self._adapter.length
        if length is not None and item >= length and not self._adapter.cycles:
            return None
        with contextlib.suppress(Exhausted):
            if item != self._item:
                self._item, self._samples = item, enumerate(self._probe.each_sample(item))
            return next((sample for at, sample in self._samples if at == place), None)
        return None


def _read(spans: list[Span], schema: Schema, number: int) -> StoredSample:
    (span,) = cut(spans, number, number + 1)
    with BlockReader(span, schema) as reader:
        group = next(reader.checked_row_groups())
        row = group.table[0]
        extents = [tuple(row[columns][SHAPE:].tolist()) for columns in reader.columns.of]
        sample = Encoded(schema, extents, [bytes(values[0]) for values in group.values])
    item, place = place_in_source(_cursor_before(span, schema), int(row[AFTER]))
    return StoredSample(number, item, place, decode_sample(sample))


def _cursor_before(span: Span, schema: Schema) -> int:
    if span.low == span.listed_low:
        return span.block.first
    return int(table_row(span, schema, span.low - 1)[AFTER])


def warn_of_unseeded(fields: set[str], seen: Unseeded | None) -> None:
    """`fields` differed when a sample was made twice. A coin's may not have, by chance."""
    if seen and (seen.is_a_librarys or not fields):
        warn(seen.warning)
        return
    if not fields:
        return
    warn(
        f"The same sample, made twice, differs in {in_words(fields)}, so each build stores other "
        "values. The source uses something that seed= does not reach, such as the clock or "
        "default_rng() with no seed. Draw from np.random or from an `rng` parameter instead, or "
        "seed that generator from one of them."
    )


@dataclass(frozen=True)
class SuspectSample:
    """A sample for which the source asked the system for randomness."""

    recipe: Recipe
    scope: ReadScope
    item: int
    stored: DecodedSample

    def warn_if_unseeded(self) -> None:
        """Makes it again. Call it after the build, since a draw may move a library's state on."""
        with contextlib.suppress(*_SOURCE_FAILED):
            with probe_here(self.recipe, self.scope) as probe:
                again = probe.first_sample(self.item)
            warn_of_unseeded(differing_fields(self.stored, again), probe.source.unseeded)


def watch_first_sample(producer: Producer, item: int) -> SuspectSample | None:
    """Draws an item's first sample ahead of time. The producer keeps it for the build."""
    source = producer.source
    starts_afresh = item == 0 and kind_of(source.recipe.source).is_called
    if not source.adapter.splits and not starts_afresh:
        return None
    # The producer raises an error again when it comes to this item.
    with contextlib.suppress(*_SOURCE_FAILED), watching_entropy() as entropy:
        sample = producer.peek(item)
        if entropy.seen:
            return SuspectSample(source.recipe, producer.scope, item, decode_sample(sample))
    return None


def replay(copy: Copy, items: range, stored: Readable, stop: threading.Event) -> None:
    skipped = (
        counted(len(items), "batch", "batches")
        if copy.source.batched
        else counted(len(items), "sample")
    )
    verb = "is" if len(items) == 1 else "are"
    warn(
        f"An ordered source resumes by replay: its first {skipped} {verb} drawn again and skipped. "
        "With independent=True, indexed(fn) or for_each(inputs, fn) it would go straight on."
    )
    # A window no longer holds its first samples, and a live iterator may be past them.
    expected = iter(()) if stored.first or items.start else _checks(stored)
    for item in items:
        if stop.is_set():
            return
        for sample, checks in zip(copy.samples(item), expected, strict=False):
            if [*map(fingerprint, sample.values)] != checks:
                expected = iter(())
                warn(
                    f"On replay, the source's item {item} differs from the stored one, so what it "
                    "adds may repeat or skip samples. It draws from an unseeded generator, its "
                    "input files have changed, or it changes its own state, as shuffling a global "
                    "list does. If that matters, delete the cache and build it in a new process."
                )
                break


def _checks(stored: Readable) -> Iterator[list[int]]:
    for span in stored.spans:
        assert stored.schema
        with BlockReader(span, stored.schema) as reader:
            for _, table in reader.tables():
                yield from table[:, reader.columns.every(CHECK)].tolist()
