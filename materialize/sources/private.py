"""Finds the random generators that a source keeps for itself, so that they can be seeded too.

Left alone, each copy of a split source would draw the same numbers from them.
"""

import collections
import functools
import inspect
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from materialize.sources.kinds import is_a

# A larger container holds data. The search is a help, not a proof (see building.repeats).
_LARGEST_CONTAINER = 256
_MOST_OBJECTS = 20_000


def private_generators(roots: Iterable[Any], modules: frozenset[str]) -> list[Any]:
    """In an order that is the same for every copy of the source. `modules` are the user's."""
    queue, found = collections.deque(roots), []
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if id(value) not in seen and not issubclass(type(value), str | bytes | int | float):
            seen[id(value)] = value
            if _is_generator(value):
                found.append(value)
            else:
                queue.extend(_parts(value, modules))
    return found


def _is_generator(value: Any) -> bool:
    return (
        type(value) in (np.random.Generator, np.random.RandomState, random.Random)
        or is_a(value, "keras", "SeedGenerator")
        or is_a(value, "tensorflow", "Generator")
    )


def _parts(value: Any, modules: frozenset[str]) -> Iterable[Any]:
    # By type, since isinstance can run an object's own code.
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        items = value.values() if issubclass(kind, dict) else value
        return items if len(value) <= _LARGEST_CONTAINER else ()
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is types.FunctionType:
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        named = _globals(value.__code__, value.__globals__, modules)
        return *cells, value.__defaults__, value.__kwdefaults__, *named
    if kind is types.GeneratorType:
        if (frame := value.gi_frame) is None:
            return ()
        named = _globals(frame.f_code, frame.f_globals, modules)
        return *(item for _, item in sorted(frame.f_locals.items())), value.gi_yieldfrom, *named
    if issubclass(kind, types.ModuleType):
        return _members(value) if value.__name__ in modules else ()
    if issubclass(kind, type):
        return (*_members(value), *value.__bases__) if value.__module__ in modules else ()
    if inspect.getattr_static(value, "__dict__", None) is None:
        return ()
    return *_members(value), kind


def _members(value: Any) -> list[Any]:
    members = object.__getattribute__(value, "__dict__")
    names = (
        name
        for name in members
        if name == "__wrapped__" or str(name)[:2] != "__" or inspect.isfunction(members[name])
    )
    return [members[name] for name in sorted(names, key=str)]


def _globals(code: types.CodeType, namespace: dict[str, Any], modules: frozenset[str]) -> list[Any]:
    if str(namespace.get("__name__")) not in modules:
        return []
    inner = (
        _globals(c, namespace, modules) for c in code.co_consts if isinstance(c, types.CodeType)
    )
    named = [namespace[name] for name in sorted(code.co_names) if name in namespace]
    return named + [value for values in inner for value in values]


def reseed(generator: Any, seed: int) -> None:
    """Takes 128 bits."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        bits = generator._bit_generator
        generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif is_a(generator, "keras", "SeedGenerator"):
        generator.state.assign(np.array([seed % 2**31, (seed >> 31) % 2**30]))
    else:
        generator.reset_from_seed(seed % 2**63)


def restorer(generator: Any) -> Callable[[], object]:
    """Returns a function that puts the generator back as it is now."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.state.assign, generator.state.numpy())
