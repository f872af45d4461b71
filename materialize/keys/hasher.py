"""Hashes values by content, and notes a detail for each named part on the way."""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Iterable, Mapping, Set, Sized
from dataclasses import dataclass
from typing import Any

import msgspec

from materialize.errors import CacheNotFoundError, CorruptCacheError, StaleCacheError
from materialize.keys import parts
from materialize.keys.code import short_hash
from materialize.keys.libraries import generator_kind
from materialize.keys.libraries.arrays import ArrayBytes
from materialize.keys.parts import Annotated, Attributes, Entry, Group, Named, Step, Unnamed
from materialize.keys.places import GENERATOR, SEPARATOR, SIZE, Details, Patterns, Place, advanced
from materialize.keys.project import Rules
from materialize.keys.values import content_of
from materialize.sources.kinds import package_of


@dataclass(frozen=True)
class Comparison:
    # The stored key's ingredients and details together.
    stored: Mapping[str, str]
    # The ids of the generators whose state cannot matter.
    reseeded: Set[int]


class Exemptions:
    """Decides which parts of a source are left out as it is walked: those that `ignore=` names.

    A stored key may have been made with them in. So when a source is compared with one, each such
    part is given the hash that the stored key has for it. So is a generator that is reseeded before
    it is used. If the result is the stored key, nothing else has changed.
    """

    def __init__(self, patterns: Patterns = frozenset(), comparison: Comparison | None = None):
        self._patterns, self._comparison = patterns, comparison
        self.matched: set[str] = set()
        # An object is walked once, though it may have several names. These are the patterns
        # that apply to it under any of them, by its id.
        self._by_object: dict[int, Patterns] = collections.defaultdict(frozenset)
        self._held: list[Any] = []
        # Set when a pattern reaches an object that was walked without it.
        self.needs_another_walk = False

    def is_searching(self, place: Place) -> bool:
        return bool(place.patterns or (self._patterns and place.searchable))

    def after_step(self, place: Place, name: str) -> Patterns:
        if not self.is_searching(place):
            return place.patterns
        starting = self._patterns if place.searchable else frozenset()
        return advanced(place.patterns | starting, name)

    def for_object(self, value: Any, patterns: Patterns, was_walked: bool) -> Patterns:
        """All the patterns that apply to an object, given those of the path that led to it."""
        if not self._patterns:
            return patterns
        unfinished = frozenset(pattern for pattern in patterns if pattern.steps)
        if not unfinished <= self._by_object.get(id(value), frozenset()):
            self._by_object[id(value)] |= unfinished
            self._held.append(value)
            self.needs_another_walk |= was_walked
        return self._by_object.get(id(value), frozenset())

    def ignores(self, place: Place) -> bool:
        finished = [pattern.text for pattern in place.patterns if not pattern.steps]
        self.matched.update(finished)
        return bool(finished)

    def stored_digest(self, place: Place) -> str | None:
        if self._comparison is None:
            return None
        return self._comparison.stored.get(place.detail_name or "")

    def is_reseeded(self, value: Any, place: Place) -> bool:
        """Whether this is such a generator, in a place that held one of its kind before."""
        if self._comparison is None or id(value) not in self._comparison.reseeded:
            return False
        before = self._comparison.stored.get(f"{place.detail_name}{SEPARATOR}{GENERATOR.stored}")
        return before is not None and before == generator_kind(value)


_NUMBERS = frozenset({type(None), bool, int, float, complex, type(...)})
_WIDEST_DECIMAL = 2**128
_UNREADABLE_CACHE = (CacheNotFoundError, CorruptCacheError, StaleCacheError)
# The libraries whose objects hold only what the user put there, under the user's names.
_HOLD_SETTINGS = sys.stdlib_module_names | {
    "absl", "addict", "box", "easydict", "ml_collections", "mmengine", "munch", "omegaconf",
    "pandas", "wandb", "yacs",
}  # fmt: skip
# A larger container holds data, and its items get no details of their own.
_MOST_NAMED: dict[type, int] = {list: 64, tuple: 64, dict: 256}

# Gives the digest of a function, class, generator or module, or None for any other value.
DigestOfCode = Callable[[Any, Place], str | None]


class Hasher:
    def __init__(self, rules: Rules, exemptions: Exemptions, digest_of_code: DigestOfCode) -> None:
        self.details = Details()
        # The type of what could not be hashed, by ingredient.
        self.opaque: dict[str, str] = {}
        # Metadata that is still to be added as ingredients.
        self.annotations: list[tuple[Place, Annotated]] = []
        self._rules, self._reach, self._exemptions = rules, rules.reach, exemptions
        self._digest_of_code = digest_of_code

    def digest(self, value: Any, place: Place) -> str:
        kind = type(value)
        # Numbers stand as they are, for the error message. Text may be a secret, so it is hashed.
        if kind in _NUMBERS:
            return hex(value) if kind is int and abs(value) > _WIDEST_DECIMAL else repr(value)
        if kind is str:
            self._reach.note_text(value, is_named=place.steps is not None)
            return short_hash("text " + self._rules.project.portable(value))
        if kind is bytes:
            return short_hash(b"bytes " + value)
        if kind is Unnamed:
            return self.digest(value.value, _unnamed(place))
        if kind is Annotated:
            self.annotations.append((place, value))
            return self.digest(value.content, place)
        if kind is Group:
            return self._joined(value.kind, value.items, place)

        identity = value.state if kind is Attributes else value
        seen = self._reach.seen
        place = self.arrive_at(identity, place)
        if id(identity) not in seen:
            seen[id(identity)] = identity, "a cycle"
            try:
                digest = self._object(value, place)
            except (RecursionError, MemoryError, *_UNREADABLE_CACHE):
                raise
            except Exception:
                # It refuses to be pickled, or its own code fails when it is looked at.
                self.opaque[place.ingredient] = kind.__name__
                digest = f"some {kind.__name__}"
            seen[id(identity)] = identity, digest
        return seen[id(identity)][1]

    def arrive_at(self, value: Any, place: Place) -> Place:
        """Adds the patterns that reach an object under its other names."""
        was_walked = id(value) in self._reach.seen
        patterns = self._exemptions.for_object(value, place.patterns, was_walked)
        return (
            place if patterns == place.patterns else dataclasses.replace(place, patterns=patterns)
        )

    def _object(self, value: Any, place: Place) -> str:
        kind = type(value)
        if kind in (list, tuple, dict):
            return self._container(value, place)
        if kind in (set, frozenset):
            inside = _unnamed(place)
            items = self._in_a_steady_order(value)
            return _hash_of(kind, sorted([self.digest(item, inside) for item in items]))
        if kind is Attributes:
            return self._joined(dict, value.entries(), place)
        if kind is parts.Ints:
            self._describe(place, SIZE, _count(value.values))
            # JSON spells ints as `repr` does, many times faster.
            return _hash_of(list, [msgspec.json.encode(value.values)[1:-1].decode()])
        if type(value) is ArrayBytes:
            if place.steps is not None:
                self._describe(place, SIZE, value.description)
            return value.digest()
        if digest := self._digest_of_code(value, place):
            return digest

        if place.patterns:
            # `cfg.lr` in `ignore=` covers the default that the class of `cfg` gives it.
            self.arrive_at(kind, place)
        if generator := generator_kind(value):
            self._describe(place, GENERATOR, generator)
            place = _unnamed(place)
        elif self._is_machinery(value):
            place = dataclasses.replace(place, searchable=False, in_library=True)
        elif not self._rules.project.defines(kind) and package_of(kind) not in _HOLD_SETTINGS:
            place = dataclasses.replace(place, in_library=True)
        return self.digest(content_of(value, self._rules), place)

    def _in_a_steady_order(self, items: Set[Any]) -> Iterable[Any]:
        """The first member of an enum leads to its class, and which is first differs by process."""
        are_members = len(items) > 1 and all(isinstance(item, enum.Enum) for item in items)
        if are_members and any(id(type(item)) not in self._reach.seen for item in items):
            return sorted(items, key=repr) if self._rules.uses_new_rule(after=2) else items
        return items

    def _is_machinery(self, value: Any) -> bool:
        """Whether this is a library's transform or model, as opposed to a holder of settings."""
        if not callable(value) or self._rules.project.defines(type(value)):
            return False
        return package_of(type(value)) not in ("builtins", "functools")

    def _container(self, value: Any, place: Place) -> str:
        kind = type(value)
        if len(value) > _MOST_NAMED[kind]:
            self._describe(place, SIZE, _count(value))
            place = dataclasses.replace(place, steps=None)
        searches_keys = kind is dict and self._exemptions.is_searching(place)
        if self.details.has_room_below(place) or place.patterns or searches_keys:
            if kind is dict:
                return self._joined(dict, parts.items_of(value.items()), place)
            named = [Named(parts.position(number), item) for number, item in enumerate(value)]
            return self._joined(kind, named, place)
        place = _unnamed(place)
        if kind is dict:
            return _hash_of(dict, [self.digest(pair, place) for pair in value.items()])
        return _hash_of(kind, [self.digest(item, place) for item in value])

    def _joined(self, kind: type, items: Iterable[Any], place: Place) -> str:
        digests = []
        for item in items:
            if type(item) is Named:
                digests.append(self._part(item.step, item.value, place) or "ignored")
            elif type(item) is Entry:
                key = self.digest(item.key, _unnamed(place))
                if value := self._part(item.step, item.value, place):
                    digests.append(_hash_of(tuple, [key, value]))
            else:
                digests.append(self.digest(item, place))
        return _hash_of(kind, digests)

    def _part(self, step: Step | None, value: Any, owner: Place) -> str | None:
        """The digest of a part, or None if it is left out."""
        if step is None:
            return self.digest(value, owner)
        place = self._below(owner, step)
        if self._exemptions.ignores(place) or self._exemptions.is_reseeded(value, place):
            return self._as_stored(value, place)
        digest = self.digest(value, place)
        self.details.add(place, digest, value)
        return digest

    def _as_stored(self, value: Any, place: Place) -> str | None:
        self._reach.left_out[id(value)] = value
        stored = self._exemptions.stored_digest(place)
        if stored is not None:
            # The code inside it gave the stored key ingredients of its own.
            self.digest(value, place)
            self.details.add(place, stored)
            self.fix_digest(value, stored)
        return stored

    def fix_digest(self, generator: Any, digest: str) -> None:
        """Gives a generator this digest wherever else it is met."""
        if generator_kind(generator):
            self._reach.seen[id(generator)] = generator, digest

    def _below(self, place: Place, step: Step) -> Place:
        has_room = self.details.has_room_below(place)
        return Place(
            place.ingredient,
            place.variable,
            steps=(*(place.steps or ()), step) if has_room else None,
            patterns=self._exemptions.after_step(place, step.name),
            searchable=place.searchable and step.searchable,
            in_library=place.in_library,
        )

    def _describe(self, place: Place, step: Step, text: str) -> None:
        if place.steps is not None:
            self.details.add(dataclasses.replace(place, steps=(*place.steps, step)), text)


def _unnamed(place: Place) -> Place:
    if place.steps is None and not place.patterns and not place.searchable:
        return place
    return Place(place.ingredient, place.variable, steps=None, searchable=False)


def _hash_of(kind: type, digests: list[str]) -> str:
    return short_hash(kind.__name__ + ",".join([*digests, ""]))


def _count(items: Sized) -> str:
    return f"{len(items):,} items"
