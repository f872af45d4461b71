"""Starts a source, and picks the adapter for its kind."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from materialize.errors import UsageError
from materialize.sources.adapters import (
    Adapter,
    ByIndex,
    Epochs,
    ImageFlow,
    Independent,
    Ordered,
)
from materialize.sources.each_input import EachInput
from materialize.sources.history import History, history_of
from materialize.sources.kinds import Kind, is_image_flow, kind_of, name_of, wants_rng
from materialize.sources.recipe import Recipe
from materialize.sources.seeding import Seeder


def adapter_for(recipe: Recipe, seeder: Seeder) -> Adapter:
    """Runs the user's code, so call it in the seeder's turn."""
    opened = _call(recipe, seeder)
    kind = _kind_returned(recipe.source, opened)
    if kind is Kind.FOR_EACH:
        return _for_inputs(recipe, opened, seeder)
    if kind.has_index:
        seeder.take_over(opened, recipe.args, recipe.kwargs)
        return _by_index(recipe, opened, kind, seeder)
    if recipe.independent:
        # The first start uses what was just opened, so that set-up is not paid twice.
        return Independent(
            iter(opened), lambda: iter(_call(recipe, seeder)), seeder, recipe.may_skip
        )
    if kind is Kind.ITERATOR and opened is recipe.source:
        history = history_of(opened)
        # With the same seed again, a generator that goes on would repeat its first samples.
        seeder.reseed("set-up", history.drawn)
        seeder.seed_the_unseeded(opened)
        return Ordered(opened, history, recipe.start)
    seeder.seed_the_unseeded(opened, recipe.source, recipe.args, recipe.kwargs)
    return Ordered(iter(opened), History(), 0)


def _call(recipe: Recipe, seeder: Seeder) -> Any:
    source, args, kwargs = recipe.source, recipe.args, recipe.kwargs
    if recipe.unseeded:
        # The set-up and the first sample draw from these before the rest are taken over.
        found = enumerate(recipe.own_generators())
        seeder.take_over(*(own.generator for place, own in found if place in recipe.unseeded))
        seeder.reseed("set-up")
    if not kind_of(source).is_called:
        return source
    if wants_rng(source, args, kwargs):
        kwargs = {**kwargs, "rng": seeder.rng}
    return source(*args, **kwargs)


def _for_inputs(recipe: Recipe, opened: Any, seeder: Seeder) -> Adapter:
    if opened is not recipe.source:
        raise UsageError(
            f"{name_of(recipe.source)}() returned for_each(...), whose inputs must be known "
            "before a build starts. Call it yourself, and pass what it returns."
        )
    seeder.take_over(opened.fn, recipe.args, recipe.kwargs)
    return EachInput(opened, _bound(opened.fn, recipe.args, recipe.kwargs, seeder), seeder)


def _by_index(recipe: Recipe, opened: Any, kind: Kind, seeder: Seeder) -> Adapter:
    if kind is Kind.KERAS:
        return (ImageFlow if is_image_flow(opened) else Epochs)(opened, seeder)
    if kind is Kind.SEQUENCE:
        adapter = ByIndex(opened.__getitem__, len(opened), seeder)
        adapter.in_memory = isinstance(opened, list | tuple | range | np.ndarray)
        return adapter
    # If a function returned this source, the arguments were that function's.
    args, kwargs = (recipe.args, recipe.kwargs) if opened is recipe.source else ((), {})
    adapter = ByIndex(_bound(opened.fn, args, kwargs, seeder), opened.length, seeder)
    adapter.may_give_none = True
    return adapter


def _bound(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], seeder: Seeder
) -> Callable[[Any], Any]:
    """`fn` as a function of its first argument alone."""
    if not wants_rng(fn, (0, *args), kwargs):
        return lambda first: fn(first, *args, **kwargs)

    def with_rng(first: Any) -> Any:
        # A new generator, since `rng.spawn` ignores a reseeding in place.
        rng = np.random.default_rng(seeder.rng.bit_generator.random_raw(2))
        return fn(first, *args, **kwargs, rng=rng)

    return with_rng


def _kind_returned(source: Any, opened: Any) -> Kind:
    with contextlib.suppress(UsageError):
        kind = kind_of(opened)
        # A function that returns one sample would otherwise have its fields taken for samples.
        if not kind.is_called and (opened is source or not isinstance(opened, tuple)):
            return kind
    raise UsageError(
        f"{name_of(source)}() returned a {type(opened).__name__}, not a source of samples. "
        "Make it yield samples; if it makes one sample, pass indexed(lambda i: ...)."
    )
