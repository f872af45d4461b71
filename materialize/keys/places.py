"""Paths to the parts of a source, such as `cfg.optimizer.lr`: in `ignore=`, and in a key's details.

A detail is the hash of one part, by which a change gets a path. Its name is its ingredient's and
then each step of the path, with tabs between them.
"""

import datetime
import difflib
import numbers
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from materialize.errors import UsageError
from materialize.keys.parts import BOUND_OBJECT, Step

_MOST_CHARACTERS = 1000
_WORD = r"[^.\[\]\s]+"
_STEP = re.compile(rf"""\.({_WORD})|\['([^']*)'\]|\["([^"]*)"\]|\[({_WORD})\]""")


class Pattern(NamedTuple):
    """A name as the user gave it, and those of its steps that are still to be matched."""

    text: str
    steps: tuple[str, ...]


Patterns = frozenset[Pattern]


class Ignore(NamedTuple):
    patterns: Patterns = frozenset()
    # Files and folders to leave out of the record of what the source reads.
    paths: tuple[str, ...] = ()


def parse_ignore(ignore: Iterable[str]) -> Ignore:
    patterns, paths = set(), []
    for name in ignore:
        if _is_path(name):
            paths.append(os.path.expanduser(name))
        else:
            patterns.add(_pattern(name))
    return Ignore(frozenset(patterns), tuple(paths))


def _is_path(name: str) -> bool:
    return "/" in name.partition("[")[0]


def _pattern(name: str) -> Pattern:
    if len(name) <= _MOST_CHARACTERS:
        found = list(_STEP.finditer(f".{name}"))
        if "".join(step[0] for step in found) == f".{name}":
            return Pattern(name, tuple(step[step.lastindex or 0] for step in found))
    raise UsageError(
        f"ignore takes names such as 'run_id', 'cfg.lr' or \"table['notes']\", got {name!r:.100}."
    )


def advanced(patterns: Iterable[Pattern], name: str) -> Patterns:
    """What remains of the patterns whose next step is `name`."""
    return frozenset(
        Pattern(text, steps[1:]) for text, steps in patterns if steps and steps[0] == name
    )


def spelling(steps: Iterable[str]) -> str:
    """The path as one would write it in `ignore=`."""
    first, *rest = steps
    texts = [first]
    for name in rest:
        if name.isidentifier():
            texts.append(f".{name}")
        else:
            texts.append(f"[{name}]" if name.isdigit() else f"[{name!r}]")
    return "".join(texts)


def can_be_spelled(steps: Sequence[str]) -> bool:
    """Whether `spelling` would be read as the same path. A key with a newline in it is not."""
    try:
        return _pattern(spelling(steps)).steps == tuple(steps)
    except UsageError:
        return False


def unmatched_error(name: str, known: Iterable[str]) -> UsageError:
    known = sorted(set(known))
    close = [path for path in known if path.endswith(f".{name}")]
    close = close or difflib.get_close_matches(name, known, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(
        f"ignore names {name!r}, which matches no variable, attribute or item in the source's "
        f"key.{hint} Correct it or take it out. A file needs a slash, as in './notes.csv'."
    )


SEPARATOR = "\t"
# Steps that describe the value at a path, and lead to no part of it.
SIZE, GENERATOR = Step("", "", "<size>"), Step("", "", "<generator>")
_MOST_IN_AN_INGREDIENT = 1500
_MOST_IN_ALL = 5000
_DEEPEST = 12
_LONGEST_STEP = 100
_SETTINGS = (type(None), numbers.Number, str, os.PathLike, datetime.date, uuid.UUID)
NO_SETTING = object()


@dataclass(frozen=True)
class Place:
    """Where in the source a value lies."""

    ingredient: str
    # The variable that holds the ingredient, such as ("self", "size"). Empty if there is none.
    variable: tuple[str, ...] = ()
    # The path from there, or None where parts are no longer named.
    steps: tuple[Step, ...] | None = ()
    # The patterns of `ignore=` that have matched so far, and whether others may begin here.
    patterns: Patterns = frozenset()
    searchable: bool = True
    # Whether the value belongs to a library's object, whose code may read all of it.
    in_library: bool = False
    # The number or word that lies there, as opposed to an array or a table.
    setting: Any = NO_SETTING

    def holding(self, value: Any) -> "Place":
        return replace(self, setting=value) if issubclass(type(value), _SETTINGS) else self

    @property
    def detail_name(self) -> str | None:
        if self.steps is None:
            return None
        return SEPARATOR.join([self.ingredient, *(step.stored for step in self.steps)])

    def shown(self) -> str:
        start = spelling(self.variable) if self.variable else ""
        return start + "".join(step.shown for step in self._steps_as_written())

    def names(self) -> list[str]:
        return [*self.variable, *(step.name for step in self._steps_as_written() if step.name)]

    def _steps_as_written(self) -> tuple[Step, ...]:
        """A source that is a bound method is called `self`, and so is its object."""
        steps = self.steps or ()
        is_the_sources_object = self.variable == ("self",) and steps[:1] == (BOUND_OBJECT,)
        return steps[1:] if is_the_sources_object else steps


class Detail(NamedTuple):
    place: Place
    text: str


class Details:
    """Collects details. Past its limits it drops whole levels, the deepest first."""

    def __init__(self) -> None:
        self._levels: dict[str, list[dict[str, Detail]]] = {}
        self._depths: dict[str, int] = {}

    def has_room_below(self, place: Place) -> bool:
        if place.steps is None:
            return False
        return len(place.steps) < self._depths.get(place.ingredient, _DEEPEST)

    def add(self, place: Place, text: str, value: Any = NO_SETTING) -> None:
        name, depth = place.detail_name, len(place.steps or ())
        if not name or not place.steps or len(place.steps[-1].stored) > _LONGEST_STEP:
            return
        if depth > self._depths.get(place.ingredient, _DEEPEST):
            return
        levels = self._levels.setdefault(place.ingredient, [])
        while len(levels) < depth:
            levels.append({})
        levels[depth - 1][name] = Detail(place.holding(value), text)
        while sum(map(len, levels)) > _MOST_IN_AN_INGREDIENT:
            levels.pop()
            self._depths[place.ingredient] = len(levels)

    def collected(self) -> dict[str, Detail]:
        kept: dict[str, Detail] = {}
        for depth in range(_DEEPEST):
            siblings = [levels[depth] for levels in self._levels.values() if depth < len(levels)]
            for level in sorted(siblings, key=len):
                if len(kept) + len(level) > _MOST_IN_ALL:
                    return kept
                kept.update(level)
        return kept
