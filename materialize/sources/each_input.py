"""Runs the function of a `for_each` source on one input at a time."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from materialize.errors import UsageError
from materialize.sources.adapters import Adapter
from materialize.sources.for_each import ForEach
from materialize.sources.kinds import name_of
from materialize.sources.seeding import Seeder

_SEARCH_DEPTH = 3


class EachInput(Adapter):
    """An item is an input. Drawing it gives an iterator, which does the work as it is read."""

    lazy = True
    # Each input starts from its own seed, so no copy of the source has a stream of its own.
    fresh = False
    length: int

    def __init__(self, source: ForEach, call: Callable[[Any], Any], seeder: Seeder) -> None:
        self._source, self._call, self._seeder = source, call, seeder
        self.length, self.cycles = len(source.inputs), source.cycles

    def id_of(self, item: int) -> int | str:
        name = self._source.ids[item % self.length]
        assert name is not None
        return name

    def draw(self, item: int) -> Iterator[Any]:
        passes, position = divmod(item, self.length)
        self._seeder.reseed("input", f"{self._source.seeds[position]} {passes}")
        returned = self._call(_fresh(self._source.inputs[position]))
        if not _holds_samples(returned):
            raise UsageError(
                f"{name_of(self._source)}() returned a {type(returned).__name__} for input "
                f"{self.id_of(item)!r}. for_each needs a function that yields its samples: "
                "write `yield` in place of `return`."
            )
        samples: Iterator[Any] = iter(returned)
        return samples


def _fresh(value: Any) -> Any:
    """A copy of an input for the function to change, so that no other call sees the change."""
    shared = {id(array): array for array in _unchanging_arrays(value, _SEARCH_DEPTH)}
    try:
        return copy.deepcopy(value, shared)
    except Exception:
        # It holds an open file or the like. What lies beside that is still copied.
        if type(value) is dict:
            return {name: _fresh(cell) for name, cell in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(_fresh, value))
        return value


def parts_of_input(value: Any) -> Collection[Any]:
    """The cells of a row, or else an object and its attributes."""
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    return (value, *getattr(value, "__dict__", {}).values())


def _unchanging_arrays(value: Any, depth: int) -> Iterator[Any]:
    """Those that are read-only or mapped. A copy could take all the memory."""
    if isinstance(value, np.ndarray):
        if isinstance(value, np.memmap) or not value.flags.writeable:
            yield value
    elif depth and not isinstance(value, str | int | float):
        for part in parts_of_input(value):
            yield from _unchanging_arrays(part, depth - 1)


def _holds_samples(returned: Any) -> bool:
    """Whether it is a series of samples, and not one sample that happens to be iterable."""
    is_one_sample = isinstance(returned, tuple | Mapping | str | bytes | np.ndarray)
    is_tensor = hasattr(returned, "shape") and hasattr(returned, "dtype")
    return isinstance(returned, Iterable) and not is_one_sample and not is_tensor
