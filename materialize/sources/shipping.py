"""Sends a source to another process. These bytes are never part of a cache."""

import contextlib
import functools
import io
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from materialize.sources.kinds import is_image_flow

_CACHED_FUNCTION = type(functools.cache(len))


class Unshippable(Exception):
    """Why a source cannot leave this process."""


def _cached(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # These pickle by name, which a notebook's or a script's functions do not have elsewhere.
        if type(value) is _CACHED_FUNCTION:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if is_image_flow(value):
            # Only `next` uses these two, and a flow is drawn by index.
            state = {**vars(value), "lock": None, "index_generator": None}
            return object.__new__, (type(value),), state
        return super().reducer_override(value)


def ship(value: Any, modules: frozenset[str]) -> bytes:
    """Pickles `value`, with the code of the user's `modules` inside it if that can be done.

    A worker that imported them afresh might run other code than the key describes: the files
    may have been edited since, or a global set. Importing is left for modules whose globals,
    such as an open slide, cannot be pickled.
    """
    with contextlib.suppress(Unshippable), contextlib.ExitStack() as stack:
        for name in modules - cloudpickle.list_registry_pickle_by_value():
            if module := sys.modules.get(name):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return _pickled(value)
    return _pickled(value)


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise Unshippable(str(error).splitlines()[0] if str(error) else repr(error)) from error
    return file.getvalue()
