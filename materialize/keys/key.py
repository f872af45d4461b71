"""A key: the named ingredients that decide a source's samples, and how two keys differ."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol

from materialize.keys.code import short_hash
from materialize.keys.places import (
    GENERATOR,
    NO_SETTING,
    SEPARATOR,
    SIZE,
    Place,
    can_be_spelled,
    spelling,
)
from materialize.keys.walker import CHECK, DTYPES, LABELS
from materialize.text import counted

# The ingredient that marks a cache with samples of two sources. Released caches hold this name.
MIXED = "a second source, whose samples follow the first one's"
_MIXED_SENTENCE = (
    "it holds samples of two sources, because on_stale='reuse' once let a changed source add to it"
)
_MOST_PARTS = 5


@dataclass(frozen=True)
class Change:
    text: str
    # Where the value lies, if `ignore=` could leave it out.
    place: Place | None = None


@dataclass(frozen=True)
class Snapshot:
    """A key's ingredients and details. Only a key made in this process knows their places."""

    ingredients: Mapping[str, str]
    details: Mapping[str, str]
    places: Mapping[str, Place] = field(default_factory=dict)

    def without(self, names: Sequence[str]) -> "Snapshot":
        """Less these ingredients, and their attributes, members and metadata."""
        endings = tuple(f" {word} {name}" for name in names for word in ("of", "in"))
        kept = {
            name: digest
            for name, digest in self.ingredients.items()
            if name not in names and not name.endswith(endings)
        }
        return Snapshot(kept, self.details, self.places)


def changes_between(old: Snapshot, new: Snapshot) -> list[Change]:
    """One for each difference: changed ingredients first, then new ones, then those gone."""
    before, now = old.ingredients, new.ingredients
    changed = [name for name in now if name in before and before[name] != now[name]]
    added = [name for name in now if name not in before]
    gone = [name for name in before if name not in now]
    return [change for name in (*changed, *added, *gone) for change in _explain(name, old, new)]


def _explain(name: str, old: Snapshot, new: Snapshot) -> list[Change]:
    before, now = old.ingredients.get(name), new.ingredients.get(name)
    if name == MIXED:
        return [Change(_MIXED_SENTENCE)]
    if name.startswith((DTYPES, LABELS)):
        return [_of_metadata(name, old, new)]
    place = new.places.get(name)
    if before is None or now is None:
        return [Change(f"{name} is {'gone' if before else 'new'}", place)]

    parts = list(_changed_parts(name, old, new))
    if not parts:
        text = f"{name} changed{_from_to(before, now)}"
        if place and len(place.variable) > 1:
            text += f" ({place.shown()})"
        return [Change(text, place)]
    changes = [Change(f"{name} changed: {part.text}", part.place) for part in parts[:_MOST_PARTS]]
    if len(parts) > _MOST_PARTS:
        more = counted(len(parts) - _MOST_PARTS, "more place")
        changes.append(Change(f"{name} changed in {more}"))
    return changes


def _of_metadata(name: str, old: Snapshot, new: Snapshot) -> Change:
    """It has details only for what is unusual, so one that comes or goes has changed too."""
    before, now = _children(old, name), _children(new, name)
    paths = [path for path in {**now, **before} if before.get(path) != now.get(path)]
    shown = ", ".join(_shown(path, new) for path in paths[:_MOST_PARTS])
    return Change(f"{name} changed" + (f", at {shown}" if shown else ""))


def _changed_parts(parent: str, old: Snapshot, new: Snapshot) -> Iterator[Change]:
    """The deepest parts that differ. Nothing, unless both keys have details here."""
    before, now = _children(old, parent), _children(new, parent)
    size = f"{parent}{SEPARATOR}{SIZE.stored}"
    if size in before and size in now and before[size] != now[size]:
        text = f"{_shown(parent, new)} went from {before[size]} to {now[size]}"
        yield Change(text.strip(), new.places.get(parent))
    for notes in (size, f"{parent}{SEPARATOR}{GENERATOR.stored}"):
        before.pop(notes, None)
        now.pop(notes, None)
    if not before or not now:
        return
    for name, digest in now.items():
        if name not in before:
            yield Change(f"{_shown(name, new)} is new", new.places.get(name))
        elif digest != before[name]:
            values = _from_to(before[name], digest)
            text = f"{_shown(name, new)} {'went' + values if values else 'differs'}"
            yield from list(_changed_parts(name, old, new)) or [Change(text, new.places.get(name))]
    for name in before:
        if name not in now:
            step = name.rpartition(SEPARATOR)[2]
            owner = _shown(parent, new)
            is_hashed = step.startswith("[#")
            yield Change(f"an item of {owner} is gone" if is_hashed else f"{owner}{step} is gone")


def _children(key: Snapshot, parent: str) -> dict[str, str]:
    start = parent + SEPARATOR
    return {
        name: text
        for name, text in key.details.items()
        if name.startswith(start) and SEPARATOR not in name[len(start) :]
    }


def _shown(name: str, key: Snapshot) -> str:
    if name in key.places:
        return key.places[name].shown()
    return "".join(name.split(SEPARATOR)[1:])


def _from_to(old: str, new: str) -> str:
    hashed = any(re.fullmatch("[0-9a-f]{32}", text) for text in (old, new))
    return "" if hashed else f" from {old} to {new}"


class Origin(Protocol):
    """The source that a key was made of, which can be looked at again."""

    names_read: set[str]

    def changes_since(self, old: Snapshot) -> list[Change]: ...

    def released_ingredients(self) -> Iterator[dict[str, str]]: ...


@dataclass(frozen=True)
class Key:
    ingredients: dict[str, str]
    # The parts of ingredients, by which a change is named more exactly. No part of the digest.
    details: dict[str, str] = field(default_factory=dict, compare=False)
    origin: Origin | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Key, (self.ingredients, self.details)

    @property
    def digest(self) -> str:
        return short_hash(ascii(sorted(self.ingredients.items())))

    def released_digests(self) -> Iterator[str]:
        """The other digests that releases gave this source, the latest first."""
        for ingredients in self.origin.released_ingredients() if self.origin else ():
            yield Key(ingredients).digest

    def changes_since(
        self, ingredients: Mapping[str, str], details: Mapping[str, str] | None = None
    ) -> list[str]:
        """One line for each way in which a stored key is another source's.

        Digests do not settle this. They may differ only in what cannot matter, such as a value
        that `ignore=` names, and they may be equal though a detail that counts has changed.
        """
        return [change.text for change in self._changes(ingredients, details or {})]

    def advice(
        self, ingredients: Mapping[str, str], details: Mapping[str, str] | None = None
    ) -> str:
        """Lines on how to avoid a needless miss, or nothing."""
        names_read = self.origin.names_read if self.origin else set()
        return "\n".join(_advice_on(self._changes(ingredients, details or {}), names_read))

    def _changes(self, ingredients: Mapping[str, str], details: Mapping[str, str]) -> list[Change]:
        if ingredients == self.ingredients and not details:
            return []
        old, new = snapshot_of(ingredients, details), snapshot_of(self.ingredients, self.details)
        if old.ingredients == new.ingredients:
            return []
        return self.origin.changes_since(old) if self.origin else changes_between(old, new)


def snapshot_of(ingredients: Mapping[str, str], details: Mapping[str, str]) -> Snapshot:
    """Puts the checks among the ingredients."""
    checks = {
        name.removeprefix(CHECK): digest
        for name, digest in details.items()
        if name.startswith(CHECK)
    }
    return Snapshot({**ingredients, **checks}, details)


_RANDOM_OBJECT = (
    "If the source object is shuffled or seeded at random when it is made, pass its class, or a "
    "function that makes it."
)
_MOST_OFFERED = 8


def _advice_on(changes: list[Change], names_read: Set[str]) -> list[str]:
    """Lines to follow the usual remedies. `names_read` are those that the user's code reads."""
    places = _places_to_ignore(changes)
    paths = list(dict.fromkeys(spelling(place.names()) for place in places))
    can_be_ignored = 0 < len(paths) <= _MOST_OFFERED
    if can_be_ignored and all(_is_unread(place, names_read) for place in places):
        return [_offer_for_unread(paths)]

    lines = []
    if any("the source" in change.text for change in changes):
        lines.append(_RANDOM_OBJECT)
    if can_be_ignored and all(_is_setting(place.setting) for place in places):
        lines.append(_offer_for_read(paths))
    return lines


def _places_to_ignore(changes: list[Change]) -> list[Place]:
    """Empty unless `ignore=` can name every change, since it gives no hit otherwise."""
    places = []
    for change in changes:
        place = change.place
        if place is None or not place.variable or not can_be_spelled(place.names()):
            return []
        # A library may keep its data under any name, and a path stands for its file's content.
        if place.in_library or _names_a_file(place.setting):
            return []
        places.append(place)
    return places


def _names_a_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)


def _is_setting(value: Any) -> bool:
    """Whether it is a number or a word, as opposed to an array, a table or a folder of data."""
    if isinstance(value, str | os.PathLike):
        return not os.path.isdir(value)
    return value is not NO_SETTING


def _is_unread(place: Place, names_read: Set[str]) -> bool:
    """Only a member of an object or a table can be in the key with no code that names it."""
    names = place.names()
    is_a_member = len(names) > 1 and names[-1].isidentifier()
    is_an_argument = bool(place.steps and place.steps[-1].is_argument)
    if not is_a_member or is_an_argument:
        return False
    return names[-1] not in names_read


def _offer_for_unread(paths: list[str]) -> str:
    return (
        f"Your code does not read {' or '.join(paths)} by name, though a loop or a library may. "
        f"If no sample depends on that, pass ignore={paths!r} to keep the cache."
    )


def _offer_for_read(paths: list[str]) -> str:
    return (
        f"This change most likely alters the samples. Only if it cannot, as with a run's name in "
        f"a log line, would ignore={paths!r} be right: it hides every later change there too."
    )
