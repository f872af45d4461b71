"""Compares the inputs that are asked for with those of a stored cache. It touches no disk."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from materialize.building.owners import owners_in
from materialize.building.planning.survey import Stored
from materialize.building.request import Request
from materialize.limits import MAX_SAMPLES
from materialize.sources.for_each import Derived, ForEach
from materialize.storage.manifest import Manifest
from materialize.storage.records import ABSENT, InputId, Inputs, Skip

_NAMED_INPUTS = 10


class Move(NamedTuple):
    """The stored items from `first` up to `stop` are now numbered from `to`."""

    first: int
    stop: int
    to: int


UNMOVED = (Move(0, MAX_SAMPLES, 0),)


@dataclass(frozen=True)
class Update:
    """How the stored items map to those that are asked for."""

    moves: tuple[Move, ...] = UNMOVED
    new: tuple[InputId, ...] = ()
    # Of the inputs that the cache holds samples of.
    changed: tuple[InputId, ...] = ()
    removed: tuple[InputId, ...] = ()
    # Those that are as they were, except for the content of a file.
    with_changed_files: tuple[InputId, ...] = ()
    changed_files: tuple[str, ...] = ()
    # For `derive`, where the samples lie that count as its inputs' files.
    upstream: str = ""
    column_changes: tuple[str, ...] = ()
    # The inputs that are asked for, with the stored hash for each file that is absent here.
    inputs: Inputs | None = None

    @property
    def is_needed(self) -> bool:
        return self.moves != UNMOVED

    @property
    def is_stale(self) -> bool:
        return bool(self.changed or self.removed or self.with_changed_files)

    def lines(self) -> list[str]:
        """One line for each kind of difference, naming the inputs."""
        kinds = [
            (self.changed, "changed", "changed"),
            (self.removed, "was removed", "were removed"),
            (self.new, "is new", "are new"),
        ]
        lines = [
            f"{list_inputs(ids)} {one if len(ids) == 1 else many}"
            for ids, one, many in kinds
            if ids
        ]
        if self.with_changed_files and self.upstream and not self.changed_files:
            lines.insert(0, f"the samples of {list_inputs(self.with_changed_files)} changed")
        elif self.with_changed_files:
            named = f": {', '.join(self.changed_files)}" if self.changed_files else ""
            lines.insert(0, f"a file of {list_inputs(self.with_changed_files)} changed{named}")
        lines += self.column_changes
        if self.is_needed and not lines:
            return ["the order or the list of inputs changed"]
        return [f"{line} in {self.upstream}" for line in lines] if self.upstream else lines


def moved(item: int, moves: Sequence[Move]) -> int | None:
    """The new number of a stored item, if it is kept."""
    at = _move_of(item, moves)
    return None if at is None else item - moves[at].first + moves[at].to


def moved_skips(skips: Iterable[Skip], moves: Sequence[Move]) -> list[Skip]:
    """The skips whose items are kept, under their new numbers."""
    pairs = ((skip, moved(skip.item, moves)) for skip in skips)
    return [msgspec.structs.replace(skip, item=item) for skip, item in pairs if item is not None]


def _move_of(item: int, moves: Sequence[Move]) -> int | None:
    """The position of the move that takes a stored item, if one does."""
    at = bisect.bisect_right(moves, item, key=lambda move: move.first) - 1
    return at if at >= 0 and item < moves[at].stop else None


def list_inputs(ids: tuple[InputId, ...]) -> str:
    names = ", ".join(map(repr, ids[:_NAMED_INPUTS]))
    if len(ids) == 1:
        return f"input {names}"
    more = f" and {len(ids) - _NAMED_INPUTS:,} more" if len(ids) > _NAMED_INPUTS else ""
    return f"inputs {names}{more}"


def compare(request: Request, stored: Stored) -> Update:
    wanted, held = request.inputs, stored.manifest.inputs
    if wanted is None or held is None:
        return Update(inputs=wanted)
    rewritten = _owners_of(request, stored)
    if (
        not rewritten
        and not stored.superseded
        and (wanted.values, wanted.files) == (held.values, held.files)
    ):
        return Update(inputs=wanted)

    now_at = _unchanged_inputs(held, wanted, {*rewritten, *stored.superseded})
    files = list(wanted.files)
    for old, new in now_at.items():
        files[new] = held.files[old]
    inputs = msgspec.structs.replace(wanted, files=tuple(files))
    moves = _runs(now_at)
    if moves == (Move(0, len(held.ids), 0),) and len(held.ids) == len(wanted.ids):
        return Update(inputs=inputs)

    wanted_values, wanted_ids = set(wanted.values), set(wanted.ids)
    changed, removed, with_changed_files = [], [], []
    for at in inputs_made(stored.manifest):
        if at in now_at:
            continue
        name = held.ids[at]
        if held.values[at] in wanted_values:
            with_changed_files.append(name)
        elif name in wanted_ids:
            changed.append(name)
        else:
            removed.append(name)
    source = request.recipe.source
    changed_files = list(dict.fromkeys(rewritten.values()))[:_NAMED_INPUTS]
    return Update(
        moves,
        new=_new_inputs(held, wanted, kept=set(now_at.values())),
        changed=tuple(changed),
        removed=tuple(removed),
        with_changed_files=tuple(with_changed_files),
        changed_files=tuple(file.removeprefix("./") for file in changed_files),
        upstream=source.feed.places[0] if isinstance(source, Derived) else "",
        column_changes=_column_changes(held.columns, wanted.columns) if changed or removed else (),
        inputs=inputs,
    )


def _unchanged_inputs(held: Inputs, wanted: Inputs, rewritten: set[int]) -> dict[int, int]:
    """The new position of each stored input whose value and files are as they were."""
    stored_at = {value: at for at, value in enumerate(held.values)}
    now_at = {}
    for new, value in enumerate(wanted.values):
        old = stored_at.get(value)
        if old is None or new in rewritten:
            continue
        if _same_files(wanted.files[new], held.files[old]):
            now_at[old] = new
    return now_at


def _new_inputs(held: Inputs, wanted: Inputs, kept: set[int]) -> tuple[InputId, ...]:
    held_ids = set(held.ids)
    unmatched = (name for at, name in enumerate(wanted.ids) if at not in kept)
    return tuple(name for name in unmatched if name not in held_ids)


def _column_changes(old: dict[str, str], new: dict[str, str]) -> tuple[str, ...]:
    lines = [f"column {name} is gone" for name in old if name not in new]
    for name, types in new.items():
        if name not in old:
            lines.append(f"column {name} is new (list it in ignore= if no sample depends on it)")
        elif set(types.split(" or ")).isdisjoint(old[name].split(" or ")):
            lines.append(f"column {name} went from {old[name]} to {types}")
    return tuple(lines)


def without(moves: Iterable[Move], items: Iterable[int]) -> tuple[Move, ...]:
    """The moves, less some stored items."""
    kept = list(moves)
    for item in items:
        at = _move_of(item, kept)
        if at is not None:
            first, stop, to = kept[at]
            kept[at : at + 1] = Move(first, item, to), Move(item + 1, stop, to + item + 1 - first)
    return tuple(move for move in kept if move.first < move.stop)


def _owners_of(request: Request, stored: Stored) -> dict[int, str]:
    """One changed file for each input that has any, by its position."""
    source, files = request.recipe.source, stored.changed_input_files
    if not files or not isinstance(source, ForEach):
        return {}
    owners, keys = owners_in(source), stored.manifest.input_keys
    return {at: file for file in files for at in owners.of(file, keys.get(file, ()))}


def _same_files(wanted: str, held: str) -> bool:
    """A file that is absent here, as on a training machine, is no change."""
    if wanted == held:
        return True
    now, then = wanted.split(","), held.split(",")
    return len(now) == len(then) and all(a in (ABSENT, b) for a, b in zip(now, then, strict=True))


def _runs(now_at: dict[int, int]) -> tuple[Move, ...]:
    """Joins inputs that were neighbours and still are."""
    moves: list[Move] = []
    for old, new in sorted(now_at.items()):
        last = moves[-1] if moves else None
        if last and last.stop == old and last.to - last.first == new - old:
            moves[-1] = last._replace(stop=old + 1)
        else:
            moves.append(Move(old, old + 1, new))
    return tuple(moves)


def inputs_made(manifest: Manifest) -> list[int]:
    """The inputs that the cache has reached, less those that it skipped."""
    assert manifest.inputs
    first, stop = manifest.items.start, min(manifest.items.stop, len(manifest.inputs.ids))
    skipped = {skip.item for skip in manifest.skipped}
    return [at for at in range(first, stop) if at not in skipped]
