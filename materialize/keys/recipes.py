"""What of a recipe goes into its key: the values to walk, and the options that shape samples."""

import inspect
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from materialize.keys.libraries import is_unseeded
from materialize.keys.rules import Rules
from materialize.sources.for_each import ForEach
from materialize.sources.indexed import Indexed
from materialize.sources.kinds import Kind, kind_of
from materialize.sources.own_generators import find_own_generators
from materialize.sources.recipe import Recipe

# Through these, code gets at the seed that a generator was made with, which reseeding leaves.
_READ_THE_SEED = frozenset({"spawn", "seed_seq"})


class Root(NamedTuple):
    name: str
    value: Any
    # What the source's code calls it, if anything.
    variable: str = ""


def roots_of(recipe: Recipe) -> Iterator[Root]:
    source = recipe.source
    if isinstance(source, Indexed):
        yield Root("length", source.length)
    if isinstance(source, ForEach):
        # Its inputs are hashed one by one, outside the key.
        yield Root("for_each", True)
    yield Root("the source", _function_of(source), "self")
    parameters = _parameters_for_args(source) if recipe.args else []
    for number, value in enumerate(recipe.args):
        variable = parameters[number] if number < len(parameters) else f"args{number}"
        yield Root(f"argument {number} (args)", value, variable)
    for name, value in sorted(recipe.kwargs.items()):
        yield Root(f"argument {name} (kwargs)", value, name)
    if recipe.worker_setup:
        yield Root("worker_setup", recipe.worker_setup)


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


def option_ingredients(recipe: Recipe, version: str | None) -> dict[str, str]:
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
        names, specs = recipe.signature.tree.paths(), recipe.signature.specs
        ingredients["signature"] = ascii([*zip(names, map(tuple, specs), strict=True)])
    return ingredients


def unseeded_places(recipe: Recipe, rules: Rules) -> tuple[int, ...]:
    """For `Recipe.unseeded`. The key holds nothing of such a generator, so no sample may either."""
    if not recipe.independent or kind_of(recipe.source).has_index:
        return ()
    found = enumerate(recipe.own_generators())
    return tuple(place for place, own in found if is_unseeded(own.generator, rules))


def reseeded_generators(recipe: Recipe, names_in_code: Set[str]) -> set[int]:
    """The ids of the source's own generators that are reseeded before anything draws from them."""
    if not kind_of(recipe.source).has_index or names_in_code & _READ_THE_SEED:
        return set()
    source = recipe.source.fn if isinstance(recipe.source, ForEach) else recipe.source
    found = find_own_generators([source, recipe.args, recipe.kwargs], recipe.modules)
    return {id(own.generator) for own in found}
