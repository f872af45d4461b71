"""Tells the kinds of source apart, without running them or importing their libraries."""

import enum
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from materialize.errors import UsageError
from materialize.sources.for_each import ForEach
from materialize.sources.indexed import Indexed

_KERAS_PACKAGES = ("keras", "tf_keras", "keras_core", "keras_preprocessing")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Kind(enum.Enum):
    GENERATOR_FUNCTION = enum.auto()
    FACTORY = enum.auto()
    ITERATOR = enum.auto()
    ITERABLE = enum.auto()
    INDEXED = enum.auto()
    FOR_EACH = enum.auto()
    SEQUENCE = enum.auto()
    KERAS = enum.auto()

    @property
    def is_called(self) -> bool:
        return self in (Kind.GENERATOR_FUNCTION, Kind.FACTORY)

    @property
    def has_index(self) -> bool:
        return self in (Kind.INDEXED, Kind.FOR_EACH, Kind.SEQUENCE, Kind.KERAS)


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_a(value: Any, package: str, *names: str) -> bool:
    """`isinstance` by name, for the classes of a library that may not be imported."""
    packages = _KERAS_PACKAGES if package == "keras" else (package,)
    return any(
        kind.__name__ in names and package_of(kind) in packages for kind in type(value).__mro__
    )


def is_keras_source(value: Any) -> bool:
    return is_a(value, "keras", "PyDataset", "Sequence")


def is_image_flow(value: Any) -> bool:
    return is_keras_source(value) and is_a(value, "keras", "Iterator")


def kind_of(source: Any) -> Kind:
    if isinstance(source, Indexed):
        return Kind.INDEXED
    if isinstance(source, ForEach):
        return Kind.FOR_EACH
    if is_keras_source(source):
        return Kind.KERAS
    if isinstance(source, Iterator):
        return Kind.ITERATOR
    if isinstance(source, str | bytes | os.PathLike | Mapping | Set) or is_a(
        source, "pandas", "DataFrame", "Series"
    ):
        raise UsageError(
            f"A {type(source).__name__} has no clear order of samples. Pass a generator "
            "function, a list of samples, indexed(fn, length) or for_each(inputs, fn)."
        )
    if hasattr(type(source), "__len__") and _takes_an_index(source):
        return Kind.SEQUENCE
    if isinstance(source, Iterable):
        return Kind.ITERABLE
    if callable(source):
        return Kind.GENERATOR_FUNCTION if inspect.isgeneratorfunction(source) else Kind.FACTORY
    raise UsageError(
        "A source is a generator function, an iterable, indexed(fn), or a function that returns "
        f"one of these; got {type(source).__name__}."
    )


def _takes_an_index(source: Any) -> bool:
    getter = getattr(type(source), "__getitem__", None)
    if getter is None:
        return False
    # An iterable may inherit one that only raises, as PyTorch's IterableDataset does.
    names_used = getter.__code__.co_names if inspect.isfunction(getter) else ()
    only_raises = names_used == ("NotImplementedError",)
    return not (only_raises and isinstance(source, Iterable))


def wants_rng(fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether `fn` has an `rng` parameter that nobody fills. Checks that the call can work."""
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
        declared = inspect.signature(fn)
    except ValueError:
        return False
    wanted = "rng" in declared.parameters and "rng" not in getattr(fn, "keywords", ())
    try:
        wanted = wanted and "rng" not in signature.bind_partial(*args, **kwargs).arguments
        signature.bind(*args, **kwargs, **({"rng": None} if wanted else {}))
    except TypeError as error:
        raise _uncallable(fn, declared, args, str(error)) from None
    # A decorator that takes anything hides the clash until it passes the arguments on.
    takes_anything = all(one.kind in _VARIADIC for one in signature.parameters.values())
    if wanted and takes_anything and _after_filled_rng(declared, args):
        raise _uncallable(fn, declared, args, "multiple values for argument 'rng'")
    return wanted


def _after_filled_rng(declared: inspect.Signature, args: tuple[Any, ...]) -> list[str]:
    """If one of `args` lands in `rng`, the later parameters, for which it was probably meant."""
    named = [one for one in declared.parameters.values() if one.kind not in _VARIADIC]
    filled = [one.name for one in named[: len(args)] if one.kind is not one.KEYWORD_ONLY]
    return [one.name for one in named[filled.index("rng") + 1 :]] if "rng" in filled else []


def _uncallable(
    fn: Any, declared: inspect.Signature, args: tuple[Any, ...], problem: str
) -> UsageError:
    remedy = "Check args= and kwargs=; for a function of the sample's number, use indexed(fn)."
    if later := _after_filled_rng(declared, args):
        remedy = (
            "args= fills the parameters in order, so one of its values went to `rng`. "
            f"Pass kwargs={{{later[0]!r}: ...}} instead, or make `rng` the last parameter."
        )
    return UsageError(f"{name_of(fn)}{declared} cannot be called: {problem}. {remedy}")


def core_of(source: Any) -> Any:
    """The function, class or generator code that a source is named after."""
    while isinstance(source, Indexed | ForEach | functools.partial):
        source = source.func if isinstance(source, functools.partial) else source.fn
    if inspect.isgenerator(source):
        return source
    source = inspect.unwrap(source) if callable(source) else source
    return source if inspect.isroutine(source) or inspect.isclass(source) else type(source)


def name_of(source: Any) -> str:
    return str(core_of(source).__name__)
