"""Makes the key of a recipe, and compares it with stored ones."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from materialize.errors import SourceError, UsageError
from materialize.keys import drift
from materialize.keys.exemptions import Comparison, Exemptions
from materialize.keys.explaining import Change, Snapshot, changes_between
from materialize.keys.files import file_ingredients
from materialize.keys.ignoring import parse_ignore, spelling, unmatched_error
from materialize.keys.inputs import value_digests
from materialize.keys.key import Key, snapshot_of
from materialize.keys.memos import files_behind_memos
from materialize.keys.project import Project
from materialize.keys.recipes import (
    option_ingredients,
    reseeded_generators,
    roots_of,
    unseeded_places,
)
from materialize.keys.rules import Rules
from materialize.keys.scope import ReadScope
from materialize.keys.walker import CHECK, Walker
from materialize.sources.history import history_of
from materialize.sources.kinds import Kind, kind_of
from materialize.sources.recipe import Recipe
from materialize.text import valid_unicode


class SourceKey:
    """The key of a recipe, and what was learned of the source on the way."""

    def __init__(
        self,
        recipe: Recipe,
        version: str | None,
        depends_on: Sequence[Path],
        place: str,
        ignore: Any = (),
        more: Mapping[str, str] | None = None,
    ) -> None:
        """`place` is the cache's path, if given. `more` are ingredients to add as they are."""
        self._version = version
        self._ignore = parse_ignore(ignore)
        self._project = Project(recipe.source)
        self.recipe = recipe
        walker = self._walk()
        reach = walker.reach
        self._walked = drift.undone(walker)
        self.names_read = reach.attributes | reach.words | reach.imported_names
        self._names = reach.names
        self._differs_from_release = (
            walker.rules.differs_from_release or self._project.has_library_source
        )

        history = history_of(recipe.source) if kind_of(recipe.source) is Kind.ITERATOR else None
        earlier = history.ingredients if history and history.drawn else None
        # A live iterator that has been drawn from keeps the key that it had before.
        self._has_moved_on = earlier is not None
        if earlier is None:
            self._refuse_if_unreliable(walker)
        found = self._walked if earlier is None else earlier
        start = 0
        if history:
            history.ingredients = found
            start = history.starts.setdefault(place, history.drawn)

        recipe = dataclasses.replace(
            recipe,
            mentions=frozenset(reach.mentions),
            modules=frozenset(reach.modules),
            start=start,
        )
        self.recipe = dataclasses.replace(recipe, unseeded=unseeded_places(recipe, walker.rules))
        self.scope = self._read_scope(walker, place)
        self._options = option_ingredients(self.recipe, version) | file_ingredients(depends_on)
        self._options.update(more or {})
        key, self._snapshot = self._key_of(walker, found)
        self.key = dataclasses.replace(key, origin=self)

    def _read_scope(self, walker: Walker, place: str) -> ReadScope:
        roots = self._project.roots
        presumed = files_behind_memos(walker.reach, walker.ingredients, self._walked, roots[0])
        scope = ReadScope.of(roots, left_out=filter(None, [place, *self._ignore.paths]))
        return dataclasses.replace(scope, presumed=tuple(presumed))

    def value_digests(self, values: Iterable[Any]) -> list[str]:
        """One hash for each value, the same in another process or checkout."""
        return value_digests(values, self._project, lenient=self._version is not None)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the source's key, whatever the source does to itself meanwhile."""
        try:
            yield
        finally:
            drift.remember(self._walked, self._walk())

    def released_ingredients(self) -> dict[str, str]:
        if self._has_moved_on or not self._differs_from_release:
            return self.key.ingredients
        walker = self._walk(as_released=True)
        key, _ = self._key_of(walker, drift.undone(walker))
        return key.ingredients

    def changes_since(self, old: Snapshot) -> list[Change]:
        """How the source differs from a stored key.

        If the keys differ, the source is walked again: first with the stored hashes in place of
        its ignored and reseeded parts, and then by the first release's rules. The shortest list of
        changes is the answer.
        """
        # The first release stored no details, so its caches cannot be held to the checks.
        is_released = not old.details
        now = Snapshot(self.key.ingredients, {}, self._snapshot.places)
        changes = changes_between(old, now if is_released else self._snapshot)
        if not changes or self._has_moved_on:
            return changes
        reseeded = reseeded_generators(self.recipe, self._names)
        comparison = Comparison({**old.details, **old.ingredients}, reseeded)
        if self._ignore.patterns or reseeded:
            changes = min(self._compare(old, comparison, as_released=False), changes, key=len)
        if changes and is_released and self._differs_from_release:
            changes = min(changes, self._compare(old, comparison, as_released=True), key=len)
        return changes

    def _compare(self, old: Snapshot, comparison: Comparison, as_released: bool) -> list[Change]:
        walker = self._walk(as_released, comparison)
        key, new = self._key_of(walker, drift.undone(walker))
        if not old.details:
            new = Snapshot(key.ingredients, {}, new.places)
        return changes_between(old.without(walker.excused), new.without(walker.excused))

    def _walk(self, as_released: bool = False, comparison: Comparison | None = None) -> Walker:
        source = self.recipe.source
        project = Project(source, as_released=True) if as_released else self._project
        exemptions = Exemptions(self._ignore.patterns, comparison)
        while True:
            rules = Rules(project, reseeded=kind_of(source).has_index, as_released=as_released)
            walker = Walker(rules, exemptions)
            for root in roots_of(self.recipe):
                walker.add(root.name, root.value, root.variable)
            walker.finish()
            if not exemptions.needs_another_walk:
                return walker
            exemptions.needs_another_walk = False

    def _key_of(self, walker: Walker, found: dict[str, str]) -> tuple[Key, Snapshot]:
        """`found` are the walker's ingredients and checks, with drift undone."""
        parts = walker.hasher.details.collected()
        checks = {name: digest for name, digest in found.items() if name.startswith(CHECK)}
        ingredients = {name: digest for name, digest in found.items() if name not in checks}
        details = {name: part.text for name, part in parts.items()} | checks
        if walker.has_metadata:
            # Without any details, the key would later be taken for one of the first release.
            details["metadata"] = "covered"
        places = walker.places | {name: part.place for name, part in parts.items()}
        key = Key(_with_valid_names(ingredients | self._options), _with_valid_names(details))
        return key, dataclasses.replace(snapshot_of(key.ingredients, key.details), places=places)

    def _refuse_if_unreliable(self, walker: Walker) -> None:
        source = self.recipe.source
        if inspect.isgenerator(source) and source.gi_frame is None:
            raise UsageError("This generator is used up. Pass a new one, or its function.")
        for pattern in sorted(self._ignore.patterns):
            if pattern.text not in walker.exemptions.matched:
                raise unmatched_error(pattern.text, _paths_in(walker))
        # What the source itself opened in an earlier run is no input of its.
        unreadable = {
            name: kind
            for name, kind in walker.hasher.opaque.items()
            if self._walked.get(name) == walker.ingredients.get(name)
        }
        if unreadable and self._version is None:
            raise _opaque_error(unreadable)


def _paths_in(walker: Walker) -> Iterator[str]:
    parts = (part.place for part in walker.hasher.details.collected().values())
    return (
        spelling(place.names()) for place in (*walker.places.values(), *parts) if place.variable
    )


def _with_valid_names(named: Mapping[str, str]) -> dict[str, str]:
    return {valid_unicode(name): digest for name, digest in named.items()}


def _opaque_error(values: dict[str, str]) -> SourceError:
    lines = "".join(f"  - {name} holds a {what}\n" for name, what in values.items())
    return SourceError(
        f"Some values cannot be hashed, so a change to them would go unnoticed:\n{lines}"
        "Pass version='1' to settle it, and change that label whenever they change. "
        "Input files can go in depends_on=, and a value that the samples do not depend on in "
        "ignore=."
    )
