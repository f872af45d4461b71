"""A source with all that decides its samples, and the random generators that it keeps for itself.

Those are seeded too. Left alone, each copy of a split source would draw the same numbers from them.
"""

import collections
import functools
import gc
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from materialize.schema.samples import Signature
from materialize.sources.generators import (
    LIBRARIES,
    Library,
    Restore,
    seeds_itself,
    unseeded_generators,
)


@dataclass(frozen=True)
class Recipe:
    source: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int
    independent: bool
    batched: bool | None
    signature: Signature | None
    worker_setup: Callable[[], object] | None = None
    codecs: dict[str, str] = field(default_factory=dict)
    # Whether items that fail may be left out.
    may_skip: bool = False
    # Filled in from the key: names that the code mentions, the user's modules that it reaches,
    # and how many items of a live iterator came before this cache's first.
    mentions: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()
    start: int = 0
    # Also from the key: which of an independent source's own generators the system seeded, by
    # their places in `own_generators()`.
    unseeded: tuple[int, ...] = ()

    def own_generators(self) -> "list[OwnGenerator]":
        """Those that exist before the source is called."""
        return find_own_generators([self.source, self.args, self.kwargs], self.modules)


# A larger container holds data. The search is a help, not a proof (see building.checks.rehearsal).
_LARGEST_CONTAINER = 256
_MOST_OBJECTS = 20_000
# From Python 3.14, a class or module keeps its annotations in a function of such a name.
ANNOTATORS = ("__annotate__", "__annotate_func__")


class OwnGenerator(NamedTuple):
    generator: Any
    library: Library

    def save(self) -> Restore:
        return self.library.save_generator(self.generator)


def find_own_generators(roots: Iterable[Any], modules: frozenset[str]) -> list[OwnGenerator]:
    """In an order that is the same for every copy of the source. `modules` are the user's.

    A generator's place in the list decides its seeds, so stored caches depend on this order.
    """
    found, tucked_away = [], []
    for value, is_tucked_away in _reachable(roots, modules):
        own = _as_generator(value)
        if own and not is_tucked_away:
            found.append(own)
        elif own and not _is_global(value):
            tucked_away.append(own)
    # Older caches left these unseeded, and PyTorch's. They go last, so the rest keep their places.
    return sorted(found, key=lambda own: own.library.package == "torch") + tucked_away


def _is_global(generator: Any) -> bool:
    """Whether it is seeded anyway, as a library's own."""
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return any(
        generator is one for one in (vars(random)["_inst"], np.random.mtrand._rand, of_torch)
    )


def find_unseeded_generators(roots: Iterable[Any], modules: frozenset[str]) -> list[OwnGenerator]:
    """Those that are known to have had their seed from the system, and not from the user."""
    if "albumentations" not in sys.modules:
        return []
    values = (value for value, _ in _reachable(roots, modules))
    unseeded = (one for value in values for one in unseeded_generators(value))
    return [own for one in unseeded if (own := _as_generator(one))]


def _as_generator(value: Any) -> OwnGenerator | None:
    for library in LIBRARIES:
        if library.is_generator(value):
            return OwnGenerator(value, library)
    return None


def _reachable(roots: Iterable[Any], modules: frozenset[str]) -> Iterator[tuple[Any, bool]]:
    """Each object once, the nearest first, and last those that only `_tucked_away` leads to."""
    queue = collections.deque(roots)
    later: collections.deque[Any] = collections.deque()
    seen: dict[int, Any] = {}
    is_tucked_away = False
    while (queue or later) and len(seen) < _MOST_OBJECTS:
        is_tucked_away = is_tucked_away or not queue
        value = (queue or later).popleft()
        if id(value) in seen or issubclass(type(value), str | bytes | int | float):
            continue
        seen[id(value)] = value
        yield value, is_tucked_away
        if not _as_generator(value) and not seeds_itself(value):
            queue.extend(_parts(value, modules))
            later.extend(_tucked_away(value, modules))


def _tucked_away(value: Any, modules: frozenset[str]) -> Iterable[Any]:
    """The parts that stand in no `__dict__`, and in no variable."""
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return (value.fget,)
    if kind is types.GeneratorType:
        # The one that a `for` loop is going through.
        return [part for part in gc.get_referents(value) if type(part) is types.GeneratorType]
    if kind.__module__ in modules and "__slots__" in vars(kind):
        return gc.get_referents(value)
    return ()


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
        return _parts_of_function(value, modules)
    if kind is types.GeneratorType:
        return _parts_of_running_generator(value, modules)
    if issubclass(kind, types.ModuleType):
        return _members(value) if value.__name__ in modules else ()
    if issubclass(kind, type):
        return (*_members(value), *value.__bases__) if value.__module__ in modules else ()
    if inspect.getattr_static(value, "__dict__", None) is None:
        return ()
    return *_members(value), kind


def _parts_of_function(function: Any, modules: frozenset[str]) -> list[Any]:
    empty = types.CellType()
    closed_over = [cell.cell_contents for cell in function.__closure__ or () if cell != empty]
    named = _globals(function.__code__, function.__globals__, modules)
    return [*closed_over, function.__defaults__, function.__kwdefaults__, *named]


def _parts_of_running_generator(generator: Any, modules: frozenset[str]) -> list[Any]:
    frame = generator.gi_frame
    if frame is None:
        return []
    variables = [value for _, value in sorted(frame.f_locals.items())]
    named = _globals(frame.f_code, frame.f_globals, modules)
    return [*variables, generator.gi_yieldfrom, *named]


def _members(value: Any) -> list[Any]:
    """Attributes and methods in order of name, less Python's bookkeeping such as `__doc__`."""
    members = object.__getattribute__(value, "__dict__")
    kept = []
    for name in sorted(members, key=str):
        is_special = str(name).startswith("__") and name != "__wrapped__"
        is_method = inspect.isfunction(members[name]) and name not in ANNOTATORS
        if is_method or not is_special:
            kept.append(members[name])
    return kept


def _globals(code: types.CodeType, namespace: dict[str, Any], modules: frozenset[str]) -> list[Any]:
    """The globals that the user's code names, with those of the functions nested in it."""
    if str(namespace.get("__name__")) not in modules:
        return []
    named = [namespace[name] for name in sorted(code.co_names) if name in namespace]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            named += _globals(constant, namespace, modules)
    return named
