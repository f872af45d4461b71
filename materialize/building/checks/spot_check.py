"""`spot_check=`: makes some stored samples again, to find a change that no key can see."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from materialize.building.assembly.segment import place_in_source
from materialize.building.checks.comparing import (
    DecodedSample,
    decode_sample,
    differing_fields,
    in_words,
)
from materialize.building.checks.probe import Probe, probe_here
from materialize.building.planning.plan import Hit, decide
from materialize.building.planning.survey import Found, Stored
from materialize.building.request import Request
from materialize.errors import UsageError
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.sources.adapters import Exhausted
from materialize.sources.kinds import Kind, kind_of
from materialize.storage.block import BlockReader, Span, cut
from materialize.storage.manifest import Manifest
from materialize.storage.stores import Store
from materialize.storage.table import AFTER, SHAPE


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
    if span.low == 0:
        return span.block.first
    with BlockReader(span._replace(low=span.low - 1, high=span.low), schema) as reader:
        _, table = next(reader.tables())
        return int(table[0, AFTER])
