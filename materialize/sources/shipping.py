"""Sends a source to another process. These bytes are never part of a cache."""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import marshal
import mmap
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Set
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from materialize.errors import SourceError
from materialize.sources.for_each import ForEach
from materialize.sources.kinds import is_a, is_image_flow
from materialize.sources.recipe import Recipe
from materialize.sources.seeding import between_turns

_Value = TypeVar("_Value")

_PICKLING_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_CACHED_FUNCTION = type(functools.cache(len))
_DISPATCHING_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


class Unshippable(Exception):
    """Why a source cannot leave this process."""


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _dispatching(registry: dict[type, Callable[..., Any]]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


def _is_dispatching(value: Any) -> bool:
    return inspect.isfunction(value) and value.__code__ is _DISPATCHING_CODE


def _numpys_own_generator() -> Any:
    return np.random.mtrand._rand


def _pythons_own_generator() -> Any:
    return vars(random)["_inst"]


class _EmptyCell:
    """Arrives as `np.nan` itself, for code that asks `cell is np.nan`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (np, "nan")


def _with_empty_cells(row: Any) -> Any:
    if type(row) is not dict or not any(cell is np.nan for cell in row.values()):
        return row
    return {name: _EmptyCell() if cell is np.nan else cell for name, cell in row.items()}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, same_machine: bool, buffers: Set[int]) -> None:
        """`buffers` are the ids of arrays whose views are to stay views of them."""
        super().__init__(file)
        self._same_machine, self._buffers = same_machine, buffers
        # The ids of the arrays that were sent, and of those of which a view was.
        self.arrays: set[int] = set()
        self.viewed: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if self._same_machine and (mapped := _mapped_array(value)):
            return MappedArray.open, (mapped,)
        if type(value) is np.ndarray and (view := self._reduced_view(value)):
            return view
        if type(value) is ForEach:
            state = {**vars(value), "inputs": list(map(_with_empty_cells, value.inputs))}
            return object.__new__, (ForEach,), state
        # cloudpickle may drop the file's name, which a traceback needs, and so does the key of a
        # build inside the source.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # These pickle by name, which a notebook's or a script's functions do not have elsewhere.
        if type(value) is _CACHED_FUNCTION:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if flags := _reduced_flags(value):
            return flags
        if is_image_flow(value):
            # Only `next` uses these two, and a flow is drawn by index.
            state = {**vars(value), "lock": None, "index_generator": None}
            return object.__new__, (type(value),), state
        # SciPy's distributions hold the one, and `from random import choice` the other. A copy
        # would not share its stream with the module.
        for own_generator in (_numpys_own_generator, _pythons_own_generator):
            if value is own_generator():
                return own_generator, ()
        reduced = super().reducer_override(value)
        # Sent by value, it would take along a memo of weak references.
        if reduced is not NotImplemented and _is_dispatching(value):
            return _dispatching, (dict(value.registry),)
        return reduced

    def _reduced_view(self, array: NDArray[Any]) -> tuple[Any, ...] | None:
        """Pickled apart, `canvas` would not see what is written to `canvas[1:-1]`."""
        whole = array.base
        if array.dtype.hasobject or not array.flags.writeable or not array.size:
            return None
        if type(whole) is not np.ndarray or not whole.flags.forc:
            self.arrays.add(id(array))
            return None
        self.viewed.add(id(whole))
        if id(whole) not in self._buffers:
            return None
        offset = array.ctypes.data - whole.ctypes.data
        return np.ndarray, (array.shape, array.dtype, whole, offset, array.strides)


class _Copier(_Pickler):
    """For a copy that stays in this process."""

    def reducer_override(self, value: Any) -> Any:
        if _may_pickle_in_part(value):
            raise Unshippable(f"a {type(value).__name__} may not be copied whole")
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type):
            return reduced
        # cloudpickle would know the class again by this id, and give it the copy's methods.
        known_as = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(value)
        make, arguments, *rest = reduced
        return make, tuple(None if one is known_as else one for one in arguments), *rest


def _may_pickle_in_part(value: Any) -> bool:
    """Whether it is an array with attributes, or the user's own code says how it is pickled."""
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
        return bool(getattr(value, "__dict__", None))
    hooks = (getattr(type(value), name, None) for name in _PICKLING_HOOKS)
    modules = {hook.__module__ for hook in hooks if inspect.isfunction(hook)}
    return bool(modules and modules & cloudpickle.list_registry_pickle_by_value())


def copy_of(value: _Value, modules: frozenset[str]) -> _Value:
    """A copy that shares none of the user's objects, or `value` itself if none can be made.

    It has this process's libraries, with their settings. It is never less than the original, since
    a check compares it with a worker's copy to learn whether that one is.
    """
    with between_turns(), contextlib.suppress(Exception):
        with _by_value(modules):
            payload = _pickled(value, _Copier)
        copied: _Value = pickle.loads(payload)
        return copied
    return value


def ship(value: Any, modules: frozenset[str], same_machine: bool = True) -> bytes:
    """Pickles `value`, with the code of the user's `modules` inside it if that can be done.

    A worker that imported them afresh might run other code than the key describes: the files
    may have been edited since, or a global set. Importing is left for modules whose globals,
    such as an open slide, cannot be pickled.
    """
    # Generators are sent as their owner left them, not as a running source has seeded them.
    with between_turns():
        with contextlib.suppress(Unshippable), _by_value(modules):
            return _pickled(value, _Pickler, same_machine)
        return _pickled(value, _Pickler, same_machine)


def load_recipe(payload: bytes) -> Recipe:
    try:
        recipe: Recipe = pickle.loads(payload)
    except Exception as error:
        raise SourceError(
            f"A worker could not load the source: {error!r}. Make its modules importable where "
            "the workers run, or pass workers=1."
        ) from error
    return recipe


@contextlib.contextmanager
def _by_value(modules: frozenset[str]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in modules - cloudpickle.list_registry_pickle_by_value():
            if module := sys.modules.get(name):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _pickled(value: Any, pickler: type[_Pickler], same_machine: bool = True) -> bytes:
    buffers: set[int] = set()
    while True:
        file = io.BytesIO()
        attempt = pickler(file, same_machine, buffers)
        try:
            attempt.dump(value)
        except Exception as error:
            raise Unshippable(str(error).splitlines()[0] if str(error) else repr(error)) from error
        # Only now is it known which arrays are sent along with a view of them.
        shared = attempt.arrays & attempt.viewed
        if buffers or not shared:
            return file.getvalue()
        buffers = shared


def class_held_twice(mentions: Set[str]) -> str:
    """A class that came with the source, and that this process has also imported from its file.

    `pickle.load` does that, as does an import inside a function. The two are not one, which
    matters for an enum, and for a record whose type the code asks for.
    """
    for kind in list(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS):
        is_asked_for = dataclasses.is_dataclass(kind) and "isinstance" in mentions
        members = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        is_imported = members.get(kind.__qualname__, kind) is not kind
        if is_imported and (issubclass(kind, enum.Enum) or is_asked_for):
            return str(kind.__qualname__)
    return ""


def _reduced_flags(value: Any) -> tuple[Any, ...] | None:
    """absl's flags refuse to be pickled, so a worker gets a copy of their values."""
    if not is_a(value, "absl", "FlagValues") or not value.is_parsed():
        return None
    return _flags_with, (value.flag_values_dict(),)


def _flags_with(values: dict[str, Any]) -> Any:
    flags = importlib.import_module("absl.flags")
    copy = flags.FlagValues()
    for name, value in values.items():
        copy[name] = flags.Flag(flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, "")
        copy[name].value = value
    copy.mark_as_parsed()
    return copy


# How many bytes are compared, to see that the file is still the one that was mapped.
_PROBES = 64


class MappedArray(NamedTuple):
    """An array that is mapped from a file goes as the file's name, so that it stays mapped."""

    path: str
    # Where its first element lies in the file.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool
    is_memmap: bool

    def open(self) -> NDArray[Any]:
        # What a worker writes stays its own, as it would in a copy.
        file = np.memmap(self.path, np.uint8, "c" if self.writeable else "r")
        array: NDArray[Any] = np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)
        if not self.is_memmap:
            return array
        mapped = array.view(np.memmap)
        # Takes on the file's name and mode, as a slice of `file` would.
        mapped.__array_finalize__(file)
        return mapped


def _mapped_array(value: Any) -> MappedArray | None:
    """Describes a `np.memmap`, or a view of one, if mapping its file again gives its values."""
    if type(value) not in (np.ndarray, np.memmap) or not value.size:
        return None
    whole = value
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or not isinstance(whole.base, mmap.mmap):
        return None
    # In mode "c", changes are not written to the file.
    if whole.filename is None or whole.mode == "c" or not _is_still_the_file(whole):
        return None
    offset = whole.offset + value.ctypes.data - whole.ctypes.data
    return MappedArray(
        os.fspath(whole.filename),
        offset,
        value.shape,
        value.strides,
        value.dtype,
        value.flags.writeable,
        type(value) is np.memmap,
    )


def _is_still_the_file(whole: "np.memmap[Any, Any]") -> bool:
    try:
        again = np.memmap(str(whole.filename), np.uint8, "r", whole.offset, (whole.nbytes,))
    except (OSError, ValueError):
        return False
    held = np.asarray(whole).ravel("K").view(np.uint8)
    # An odd step meets every byte of an element, not only the same one of each.
    step = (whole.nbytes // _PROBES) | 1
    return np.array_equal(held[::step], again[::step])
