"""Catches copies of a source that give the same samples as each other, or the same field.

Equal samples prove nothing: half of a slide is blank, and labels are few. So there are three steps,
each dearer and rarer than the last:

1. The stored hashes show a newly started copy beginning as the first copy began.
2. A stored sample is made again, twice. If it is the same, it follows from its number and the seed.
3. Two more copies are given different seeds. They are at fault only if they agree all the way
   on values that vary.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from materialize.building.checks.probe import (
    DecodedSample,
    Probe,
    child_probe,
    differing_anywhere,
    differing_fields,
    in_words,
    probe_here,
)
from materialize.errors import SampleError, SourceError
from materialize.keys.scope import ReadScope
from materialize.sources.kinds import kind_of
from materialize.sources.open_source import OpenSource
from materialize.sources.recipe import Recipe
from materialize.sources.shipping import Unshippable, ship
from materialize.storage.segment import Row, Segment
from materialize.storage.table import fingerprint

_COMPARED = 24
# Gives the first sample of an item, from its number.
_Draw = Callable[[int], DecodedSample]


class RepeatGuard:
    """Sees every stored segment in order, and holds back one that may repeat.

    It sees them on the collector's thread, where the user's code must not run. So it only notes
    its doubts, and the caller's thread settles them.
    """

    def __init__(self, recipe: Recipe, scope: ReadScope, opening: int | None) -> None:
        self._recipe, self._scope = recipe, scope
        # The hash of the first copy's first own sample.
        self.opening = opening
        # Every copy of an independent generator has the same item 0.
        self._first_own_item = int(recipe.independent and not kind_of(recipe.source).has_index)
        self._first_rows: list[Row] = []
        # The first sample that is not like the very first. Remaking a blank one proves little.
        self._varied_row: Row | None = None
        # Set when a new copy's first sample equals the first copy's. It may only be blank, so it
        # is settled by remaking `_varied_row`, once there is one.
        self._is_in_doubt = False
        # How many of the newest copy's samples were compared with the first copy's, and the
        # fields that were equal in all of them.
        self._followed_rows = 0
        self._following: set[str] = set()
        # Fields that are known to follow from a sample's number and the seed.
        self._cleared: set[str] = set()
        # The fields that may repeat, and where the last segment that was looked at begins.
        self.doubts: set[str] = set()
        self._seen_at = -1

    def admits(self, segment: Segment) -> bool:
        """If not, call `settle_doubts` and ask again."""
        is_of_interest = segment.opens_stream or self._wants_rows()
        if is_of_interest and segment.first > self._seen_at:
            self._seen_at = segment.first
            self._look_at(segment)
        return not self.doubts

    def settle_doubts(self) -> None:
        """Runs the source. Raises `SourceError` if its copies repeat each other."""
        fields = self.doubts
        if not fields:
            return
        with probe_here(self._recipe, self._scope) as probe:
            if not _is_made_again(probe, self._row_to_remake(fields), fields):
                refuse_repeated_streams(probe, fields, threading.Event())
        if self._varied_row:
            self._cleared |= fields
        self.doubts = set()

    def _look_at(self, segment: Segment) -> None:
        doubts: set[str] = set()
        echoed: set[str] = set()
        for number, row in enumerate(segment.each_row()):
            if segment.opens_stream and number == 0:
                doubts = self._open_stream(row)
            echoed |= self._follow(row)
            self._remember(row)
            if not self._wants_rows():
                break
        # A field that went its own way later in the segment only began alike by chance.
        doubts |= echoed & self._following
        if self._is_in_doubt and self._varied_row:
            self._is_in_doubt = False
            doubts |= set(self._varied_row.field_hashes)
        self.doubts = doubts - self._cleared

    def _wants_rows(self) -> bool:
        is_following = self._following and self._followed_rows < len(self._first_rows)
        return bool(is_following) or len(self._first_rows) < _COMPARED or not self._varied_row

    def _remember(self, row: Row) -> None:
        if row.item < self._first_own_item:
            return
        if len(self._first_rows) < _COMPARED:
            self._first_rows.append(row)
        if not self._varied_row and row.sample_hash != self._first_rows[0].sample_hash:
            self._varied_row = row

    def _open_stream(self, row: Row) -> set[str]:
        """Returns the fields that this row alone puts in doubt."""
        if self.opening is None:
            self.opening = row.sample_hash
        elif self._first_rows:
            self._followed_rows, self._following = 0, set(row.field_hashes) - self._cleared
            if row.sample_hash == self.opening and not self._is_in_doubt:
                self._is_in_doubt = True
                if not self._varied_row:
                    return set(row.field_hashes)
        return set()

    def _follow(self, row: Row) -> set[str]:
        """The fields in which the newest copy has by now followed the first too far for chance."""
        if not self._following or self._followed_rows >= len(self._first_rows):
            return set()
        expected = self._first_rows[self._followed_rows].field_hashes
        self._followed_rows += 1
        self._following = {
            name for name in self._following if row.field_hashes.get(name) == expected.get(name)
        }
        return {name for name in self._following if self._is_telling(name, self._followed_rows)}

    def _is_telling(self, name: str, length: int) -> bool:
        """Whether a field varies, and its first `length` values come in that order only once."""
        values = [row.field_hashes.get(name) for row in self._first_rows]
        runs = [values[start : start + length] for start in range(len(values) - length + 1)]
        return len(set(values)) > 1 and len(runs) > 1 and runs.count(values[:length]) == 1

    def _row_to_remake(self, fields: set[str]) -> Row:
        first = self._first_rows[0]
        for row in self._first_rows:
            if any(row.field_hashes.get(name) != first.field_hashes.get(name) for name in fields):
                return row
        return self._varied_row or first


def _is_made_again(probe: Probe, row: Row, fields: set[str]) -> bool:
    # Once could be luck: a cursor may stand at that very sample.
    for _ in range(2):
        try:
            sample = probe.sample(row.item, row.place)
        except (SourceError, SampleError):
            # A cluster's workers may see data that this process cannot.
            return False
        if sample is None:
            return False
        hashes = dict(zip(sample.schema.tree.names(), map(fingerprint, sample.values), strict=True))
        if any(hashes.get(name) != row.field_hashes.get(name) for name in fields):
            return False
    return True


def refuse_repeated_streams(probe: Probe, fields: set[str], stop: threading.Event) -> None:
    """Raises if new copies of the probe's source repeat each other in any of these fields."""
    items, offset = _items_to_compare(probe.source)
    with _new_copy(probe, stop) as first, _new_copy(probe, stop) as second:
        samples, shared = _draw_while_alike(first, second, items, offset, fields)
        varied = shared & differing_anywhere(samples, samples[1:])
        repeated = _not_made_again(first, dict(zip(items, samples, strict=False)), varied)
    if repeated:
        raise SourceError(
            "The source gives repeated streams: each copy of it, in another worker or after a "
            f"restart, yields the same {in_words(repeated)} whatever the seed. It keeps a counter, "
            "or a random generator that cannot be seeded from outside. Draw from np.random or from "
            "an `rng` parameter instead; or, if its samples have an order, leave out "
            "independent=True, make sample i depend on i alone, or use for_each(inputs, fn)."
        )


def _items_to_compare(source: OpenSource) -> tuple[range, int]:
    """The items for the first copy, and how far ahead of those the second copy draws."""
    start, length = source.adapter.first_own_item, source.adapter.length
    if length and source.adapter.cycles:
        # The same batches, one epoch later.
        return range(start, start + min(_COMPARED, length)), length
    count = _COMPARED if length is None else min(_COMPARED, length // 2)
    return range(start, start + count), count


def _draw_while_alike(
    first: _Draw, second: _Draw, items: range, offset: int, fields: set[str]
) -> tuple[list[DecodedSample], set[str]]:
    """The first copy's samples, and the fields in which the second copy's were all the same."""
    samples: list[DecodedSample] = []
    # These items may lie past what the build asks for, and past the source's end.
    with contextlib.suppress(SourceError, SampleError):
        for item in items:
            sample = first(item)
            fields = fields - differing_fields(sample, second(item + offset))
            if not fields:
                break
            samples.append(sample)
    return samples, fields


def _not_made_again(copy: _Draw, samples: dict[int, DecodedSample], fields: set[str]) -> set[str]:
    """Leaves out a periodic field, which is the same for an item whenever it is asked for."""
    if not fields:
        return set()
    for item in reversed(samples):
        try:
            changed = fields & differing_fields(samples[item], copy(item))
        except (SourceError, SampleError):
            # It gave this item before, so its cursor has run off the end.
            return fields
        if changed:
            return changed
    return set()


@contextlib.contextmanager
def _new_copy(like: Probe, stop: threading.Event) -> Iterator[_Draw]:
    recipe, scope = like.source.recipe, like.scope
    try:
        payload = ship(recipe, recipe.modules)
    except Unshippable:
        with probe_here(recipe, scope) as probe:
            yield probe.first_sample
        return
    # Two copies in one process would share a generator that a module holds, and so differ.
    with child_probe(payload, scope, stop) as child:
        yield child.first_sample
