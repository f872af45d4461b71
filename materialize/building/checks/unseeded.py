"""Warns of a random generator that `seed` does not reach.

On workers, the rehearsal finds it. A build in one process has nothing to compare with, and makes
a sample twice only if the source asked the system for randomness while drawing it.
"""

import contextlib
from dataclasses import dataclass

from materialize.building.assembly.collector import Position
from materialize.building.checks.comparing import (
    DecodedSample,
    decode_sample,
    differing_fields,
    in_words,
)
from materialize.building.checks.probe import probe_here
from materialize.building.workers.drawing import Producer
from materialize.errors import SampleError, SourceError, warn
from materialize.keys.scope import ReadScope
from materialize.sources.adapters import Exhausted
from materialize.sources.kinds import kind_of
from materialize.sources.recipe import Recipe
from materialize.sources.seeding import watching_entropy

_SOURCE_FAILED = (SourceError, SampleError, Exhausted)


def warn_of_unseeded(fields: set[str]) -> None:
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
            if fields := differing_fields(self.stored, again):
                warn_of_unseeded(fields)


def watch_first_sample(producer: Producer, position: Position) -> SuspectSample | None:
    """Draws the first missing sample ahead of time. The producer keeps it for the build."""
    if position.done:
        return None
    source, item = producer.source, position.missing[0].start
    starts_afresh = item == 0 and kind_of(source.recipe.source).is_called
    if not source.adapter.splits and not starts_afresh:
        return None
    # The producer raises an error again when it comes to this item.
    with contextlib.suppress(*_SOURCE_FAILED), watching_entropy() as entropy:
        sample = producer.peek(item)
        if entropy.seen:
            return SuspectSample(source.recipe, producer.scope, item, decode_sample(sample))
    return None
