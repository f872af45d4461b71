"""Makes the key of a recipe, and compares it with stored ones."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from materialize.errors import SourceError, UsageError, warn
from materialize.keys.files import file_ingredients
from materialize.keys.hasher import Comparison, Exemptions
from materialize.keys.inputs import value_digests
from materialize.keys.key import Change, Key, Snapshot, changes_between, snapshot_of
from materialize.keys.libraries import caches, gpu_use, is_unseeded
from materialize.keys.places import parse_ignore, spelling, unmatched_error
from materialize.keys.project import Project, Rules, is_cache
from materialize.keys.reads import changed_since_read, early_reads
from materialize.keys.scope import ReadScope, accounts_for, filled_memos, memo_name, reader_named
from materialize.keys.walker import CHECK, Walker
from materialize.schema.samples import Signature
from materialize.sources.adapters import history_of, paths_in
from materialize.sources.for_each import Derived, ForEach
from materialize.sources.indexed import Indexed
from materialize.sources.kinds import Kind, kind_of
from materialize.sources.recipe import Recipe, find_own_generators
from materialize.text import valid_unicode

SIGNATURE = "signature"
_LOADS = re.compile("open|load|read|from_pretrained|from_file")
# The files that builds in this process read while they filled each memo, by its name.
_read_into: dict[str, set[str]] = {}


class SourceKey:
    """The key of a recipe, and what was learned of the source on the way."""

    def __init__(
        self,
        recipe: Recipe,
        version: str | None,
        depends_on: Sequence[Path],
        place: str,
        ignore: Iterable[str],
        more: Mapping[str, str],
    ) -> None:
        """`place` is the cache's path, if given. `more` are ingredients to add as they are."""
        self._version, self._depends_on = version, depends_on
        self._ignore = parse_ignore(ignore)
        self._project = Project(recipe.source)
        self.recipe = recipe
        walker = self._walk()
        reach = walker.reach
        self._walked = _without_drift(walker)
        self.names_read = reach.attributes | reach.words | reach.imported_names
        self._names, self._filled_caches = reach.names, reach.filled_caches
        differing = walker.rules.differing_releases | self._project.differing_releases
        self._differing_releases = sorted(differing, reverse=True)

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
        self.recipe = dataclasses.replace(recipe, unseeded=_unseeded_places(recipe, walker.rules))
        self._feed = recipe.source.feed if isinstance(recipe.source, Derived) else None
        fed_by = (self._feed.snapshot,) if self._feed else ()
        self.derived_from = (*fed_by, *caches.held_snapshots(reach))
        self.gpu_use = gpu_use(reach)
        self.scope = self._read_scope(walker, place, depends_on)
        self._options = _option_ingredients(self.recipe, version) | file_ingredients(depends_on)
        self._options.update(more)
        key, self._snapshot = self._key_of(walker, found)
        self.key = dataclasses.replace(key, origin=self)

    def _read_scope(self, walker: Walker, place: str, depends_on: Sequence[Path]) -> ReadScope:
        reach, source = walker.reach, self.recipe.source
        scope = ReadScope.of(self._project.roots, filter(None, [place, *self._ignore.paths]))
        memos = filled_memos(reach, walker.ingredients, self._walked)
        scope = scope.led_by(reach, bool(memos))
        kept = sorted({path for memo in memos for path in _read_into.get(memo, ())})
        scope = dataclasses.replace(scope, presumed=(*scope.presumed, *kept))
        reader = reader_named(reach)
        per_input = source.files if isinstance(source, ForEach) else ()
        listed = itertools.chain(map(str, depends_on), self._ignore.paths, *per_input[:100])
        if self._version is not None or accounts_for(reader, listed):
            reader = ""
        held = caches.held_places(reach).union(
            source.feed.places if isinstance(source, Derived) else ()
        )
        return dataclasses.replace(scope, reader=reader, held_caches=held)

    @property
    def value_digests(self) -> Callable[[Iterable[Any]], list[str]]:
        """Gives one hash for each value, the same in another process or checkout. It pickles."""
        is_lenient = self._version is not None
        return functools.partial(value_digests, project=self._project, lenient=is_lenient)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the source's key, whatever the source does to itself meanwhile."""
        self._empty_outdated_memos()
        self._warn_of_unknown_memos()
        try:
            yield
        finally:
            after = self._walk()
            _remember_drift(self._walked, after)
            for memo in filled_memos(after.reach, after.ingredients, self._walked):
                _read_into.setdefault(memo, set()).update(early_reads(self.scope))

    def _warn_of_unknown_memos(self) -> None:
        if self.scope.presumed or self._version is not None or self._depends_on:
            return
        for function in self._filled_caches:
            if _may_read_files(function.__wrapped__) and memo_name(function) not in _read_into:
                warn(
                    f"{function.__name__}() was called before this build and has kept its result, "
                    "so a change to a file that it read would go unnoticed. Call "
                    f"{function.__name__}.cache_clear() first, or name the file in depends_on=."
                )

    def _empty_outdated_memos(self) -> None:
        """Otherwise what this process read before an edit would be stored under the new hash."""
        if not self.scope.has_filled_memo:
            return
        for function in self._filled_caches:
            # What it worked out from another cache must be seen to come from there.
            if _loads_a_cache(function.__wrapped__):
                function.cache_clear()
        source = self.recipe.source
        inputs = range(len(source.inputs)) if isinstance(source, ForEach) else ()
        of_inputs = (path for position in inputs for path in paths_in(source, position))
        changed = changed_since_read(itertools.chain(self.scope.presumed, of_inputs))
        for function in self._filled_caches if changed else ():
            function.cache_clear()
        if changed and not self._filled_caches:
            warn(
                f"{changed[0]} has changed since this process read it, and the source keeps what "
                "it has read. If it kept that file, delete the cache and build in a new process."
            )

    def released_ingredients(self) -> Iterator[dict[str, str]]:
        for release in () if self._has_moved_on else self._differing_releases:
            walker = self._walk(release)
            key, _ = self._key_of(walker, _without_drift(walker))
            yield key.ingredients

    def changes_since(self, old: Snapshot) -> list[Change]:
        """How the source differs from a stored key.

        If the keys differ, the source is walked again: first with the stored hashes in place of
        its ignored and reseeded parts, and then by each release's rules. The shortest list of
        changes is the answer.
        """
        # The first release stored no details, so its caches cannot be held to the checks.
        is_released = not old.details
        now = Snapshot(self.key.ingredients, {}, self._snapshot.places)
        changes = changes_between(old, now if is_released else self._snapshot)
        if not changes or self._has_moved_on:
            return changes
        reseeded = _reseeded_generators(self.recipe, self._names)
        comparison = Comparison({**old.details, **old.ingredients}, reseeded)
        if self._ignore.patterns or reseeded:
            changes = min(self._compare(old, comparison, release=None), changes, key=len)
        for release in self._differing_releases:
            if changes and (is_released or release > 1):
                changes = min(changes, self._compare(old, comparison, release), key=len)
        return changes

    def _compare(self, old: Snapshot, comparison: Comparison, release: int | None) -> list[Change]:
        walker = self._walk(release, comparison)
        key, new = self._key_of(walker, _without_drift(walker))
        if not old.details:
            new = Snapshot(key.ingredients, {}, new.places)
        if release:
            old = Snapshot(caches.without_released_code(old.ingredients), old.details, old.places)
        return changes_between(old.without(walker.excused), new.without(walker.excused))

    def _walk(self, release: int | None = None, comparison: Comparison | None = None) -> Walker:
        source = self.recipe.source
        project = Project(source, release) if release else self._project
        exemptions = Exemptions(self._ignore.patterns, comparison)
        while True:
            rules = Rules(project, reseeded=kind_of(source).has_index, release=release)
            walker = Walker(rules, exemptions)
            for root in _roots_of(self.recipe, rules):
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
        if self._feed:
            details |= self._feed.details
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


def _names_in(function: Any) -> tuple[str, ...]:
    return tuple(getattr(getattr(function, "__code__", None), "co_names", ()))


def _loads_a_cache(function: Any) -> bool:
    """Goes by the names in its code."""
    values = (getattr(function, "__globals__", {}).get(name) for name in _names_in(function))
    homes = (str(getattr(value, "__module__", getattr(value, "__name__", ""))) for value in values)
    return any(home.partition(".")[0] == "materialize" for home in homes)


def _may_read_files(function: Any) -> bool:
    return any(map(_LOADS.search, _names_in(function))) and not _loads_a_cache(function)


def _opaque_error(values: dict[str, str]) -> SourceError:
    lines = "".join(f"  - {name} holds a {what}\n" for name, what in values.items())
    return SourceError(
        f"Some values cannot be hashed, so a change to them would go unnoticed:\n{lines}"
        "Open it inside the source, where its file is watched. Or pass version='1' to settle it, "
        "and change that label whenever they change. "
        "Input files can go in depends_on=, and a value that the samples do not depend on in "
        "ignore=."
    )


# Through these, code gets at the seed that a generator was made with, which reseeding leaves.
_READ_THE_SEED = frozenset({"spawn", "seed_seq"})


class _Root(NamedTuple):
    name: str
    value: Any
    # What the source's code calls it, if anything.
    variable: str = ""


def _roots_of(recipe: Recipe, rules: Rules) -> Iterator[_Root]:
    source = recipe.source
    if isinstance(source, Indexed):
        yield _Root("length", source.length)
    if isinstance(source, ForEach):
        # Its inputs are hashed one by one, outside the key.
        yield _Root("for_each", True)
    if isinstance(source, Derived):
        yield _Root("the fields that derive reads", source.feed.layout)
        yield _Root("batch_size of derive", source.feed.batch_size, "batch_size")
    if is_cache(source) and not rules.uses_new_rule(after=2):
        yield from (_Root(*root) for root in caches.released_roots(source))
    else:
        yield _Root("the source", _function_of(source), "self")
    parameters = _parameters_for_args(source) if recipe.args else []
    for number, value in enumerate(recipe.args):
        variable = parameters[number] if number < len(parameters) else f"args{number}"
        yield _Root(f"argument {number} (args)", value, variable)
    for name, value in sorted(recipe.kwargs.items()):
        yield _Root(f"argument {name} (kwargs)", value, name)
    if recipe.worker_setup:
        yield _Root("worker_setup", recipe.worker_setup)


def _function_of(source: Any) -> Any:
    return source.fn if isinstance(source, Indexed | ForEach) else source


def _parameters_for_args(source: Any) -> list[str]:
    try:
        parameters = inspect.signature(_function_of(source)).parameters.values()
    except (TypeError, ValueError):
        return []
    names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    # An indexed function gets the sample's number first, and that of for_each its input.
    return names if _function_of(source) is source else names[1:]


def _option_ingredients(recipe: Recipe, version: str | None) -> dict[str, str]:
    kind = kind_of(recipe.source)
    ingredients = {"seed": str(recipe.seed)}
    if recipe.start:
        ingredients["the position in the live generator"] = str(recipe.start)
    if version is not None:
        ingredients["version"] = ascii(version)
    if recipe.independent and not kind.has_index:
        ingredients["independent"] = "True"
    # What a factory will return, and so what the default would be, is not known yet.
    is_the_default = kind is not Kind.FACTORY and recipe.batched == (kind is Kind.KERAS)
    if recipe.batched is not None and not is_the_default:
        ingredients["batched"] = str(recipe.batched)
    if recipe.signature:
        ingredients[SIGNATURE] = signature_ingredient(recipe.signature)
    return ingredients


def signature_ingredient(signature: Signature) -> str:
    return ascii([*zip(signature.tree.paths(), map(tuple, signature.specs), strict=True)])


def _unseeded_places(recipe: Recipe, rules: Rules) -> tuple[int, ...]:
    """For `Recipe.unseeded`. The key holds nothing of such a generator, so no sample may either."""
    if not recipe.independent or kind_of(recipe.source).has_index:
        return ()
    found = enumerate(recipe.own_generators())
    return tuple(place for place, own in found if is_unseeded(own.generator, rules))


def _reseeded_generators(recipe: Recipe, names_in_code: Set[str]) -> set[int]:
    """The ids of the source's own generators that are reseeded before anything draws from them."""
    if not kind_of(recipe.source).has_index or names_in_code & _READ_THE_SEED:
        return set()
    source = recipe.source.fn if isinstance(recipe.source, ForEach) else recipe.source
    found = find_own_generators([source, recipe.args, recipe.kwargs], recipe.modules)
    return {id(own.generator) for own in found}


class _Change(NamedTuple):
    """What one run did to one ingredient. A digest is None where the ingredient was absent."""

    holder: Callable[[], Any]
    before: str | None
    after: str | None


_runs: list[dict[str, _Change]] = []


def _reference(holder: Any) -> Callable[[], Any]:
    return weakref.ref(holder) if hasattr(holder, "__weakref__") else lambda: holder


def _remember_drift(before: dict[str, str], now: Walker) -> None:
    """Notes what a source did to its own state while this process ran it.

    One that fills a memo or counts its calls would otherwise be stale on the next call. A value
    counts as its earlier self only while it is just as the run left it, in the very same holder.
    """
    changes = {}
    for name in before.keys() | now.ingredients.keys():
        old, new = before.get(name), now.ingredients.get(name)
        if old != new:
            changes[name] = _Change(_reference(now.holders.get(name)), old, new)
    if changes:
        _runs.append(changes)


def _without_drift(now: Walker) -> dict[str, str]:
    """The ingredients as they were before this process first ran the source."""
    ingredients: dict[str, str | None] = dict(now.ingredients)
    for changes in _runs:
        lasting = {name: change for name, change in changes.items() if _lasts(name, change, now)}
        # Code, and an ingredient that is gone, have no holder, so they would match any source.
        # They are put back only along with a value whose holder shows that this is the same one.
        is_the_same_source = any(name in now.holders for name in lasting)
        if is_the_same_source:
            ingredients.update({name: change.before for name, change in lasting.items()})
    return {name: digest for name, digest in ingredients.items() if digest is not None}


def _lasts(name: str, change: _Change, now: Walker) -> bool:
    """Whether the ingredient is still as the run left it."""
    is_unchanged = change.after == now.ingredients.get(name)
    return is_unchanged and change.holder() is now.holders.get(name)
