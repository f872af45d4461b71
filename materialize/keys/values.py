"""What counts of a value that is not the user's code, as simpler values."""

import concurrent.futures
import enum
import functools
import inspect
import io
import logging
import os
import re
import sys
import types
from collections.abc import Iterator, MappingView
from typing import Any

from materialize.keys import libraries, parts
from materialize.keys.objects import as_pickle_sees
from materialize.keys.parts import Entry, Group, Named, Unnamed
from materialize.keys.project import Hidden, Rules
from materialize.sources.kinds import package_of

# Objects that coordinate or report, and hold nothing that goes into a sample.
_INERT_MODULES = ("_thread.", "threading.", "logging.", "multiprocessing.synchronize.")
# Released keys name our own functions and classes by these modules, wherever they lie now.
_OUR_NAMES = {
    "api": ("build", "materialize"),
    "cache.cache": ("Cache", "concat"),
    "cache.loading": ("load",),
    "cache.stages": ("derive",),
    "maintenance.adopt": ("adopt",),
    "maintenance.merge": ("merge",),
    "sources.for_each": ("ForEach", "for_each"),
    "sources.indexed": ("Indexed", "indexed"),
    "streaming.following": ("follow",),
    "streaming.stream": ("Stream", "StreamStats", "stream"),
    "tpu.check": ("check_tpu",),
}
_OUR_MODULES = {name: module for module, names in _OUR_NAMES.items() for name in names}
_LOGGING_METHODS = ("debug", "info", "warning", "error")


def library_name(thing: Any) -> str:
    """A dotted name without private modules, which move between releases."""
    module = getattr(thing, "__module__", None) or ""
    name = getattr(thing, "__qualname__", None) or thing.__name__
    if module.startswith("materialize.") and (ours := _OUR_MODULES.get(name.partition(".")[0])):
        return f"materialize.{ours}.{name}"
    public = [part for part in module.lstrip("_").split(".") if not part.startswith("_")]
    return ".".join([*public, name])


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables that a function closes over, less those that have no value yet."""
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in sorted(pairs) if cell != types.CellType()}


def content_of(value: Any, rules: Rules) -> Any:
    """Returns simpler values that are equal when two such objects would behave alike.

    Raises if the content cannot be seen.
    """
    content = None
    # A partial can pass for a routine or a wrapper, whose arguments would not count.
    if callable(value) and not isinstance(value, types.MethodType | functools.partial):
        content = _of_routine(value, rules)
    if content is None and _is_inert(value, rules):
        content = "inert"
    if content is None:
        content = _of_standard_type(value)
    if content is None:
        content = libraries.content_of(value, rules)
    if content is None:
        content = as_pickle_sees(value, rules)
    # The positions in such a tuple mean nothing to the user.
    return Group(tuple, content) if type(content) is tuple else content


def _of_routine(value: Any, rules: Rules) -> Any:
    """A library's function counts by its name, and a wrapper by what it wraps."""
    innermost = inspect.unwrap(value)
    is_wrapper = innermost is not value
    wraps_users_code = (
        is_wrapper and inspect.isfunction(innermost) and rules.project.defines(innermost)
    )
    if inspect.isfunction(value):
        is_closure = "<" in value.__qualname__
        if wraps_users_code or is_closure:
            name = value.__globals__.get("__name__"), value.__code__.co_name
            variables = {key: cell.cell_contents for key, cell in cells_of(value).items()}
            return Unnamed(name), parts.Attributes(variables)
        rules.reach.mentions.add(str(value.__module__).partition(".")[0])
        return _by_name(value, rules)
    if is_wrapper and rules.project.defines(type(value)):
        # A decorator that is an object of the user's keeps its settings in attributes.
        settings = {name: item for name, item in vars(value).items() if not name.startswith("__")}
        if any(item is not value.__wrapped__ for item in settings.values()):
            return type(value), value.__wrapped__, parts.Attributes(settings)
    wraps_users_method = inspect.ismethod(innermost) and rules.project.defines(innermost)
    is_a_memo = (wraps_users_code or wraps_users_method) and hasattr(value, "cache_info")
    if is_a_memo and value.cache_info().currsize:
        rules.reach.filled_caches.append(value)
    if package_of(type(value)) == "toolz":
        _hide_parts_of_toolz(value, rules)
    if wraps_users_code:
        return type(value), value.__wrapped__
    if inspect.isroutine(value) or is_wrapper:
        owner = getattr(value, "__self__", None)
        return _by_name(value, rules), None if isinstance(owner, types.ModuleType) else owner
    return None


def _by_name(routine: Any, rules: Rules) -> str:
    """A name says nothing of the model in `jit(model.apply)`, or of a partial's arguments."""
    name = library_name(routine)
    if not _is_a_librarys_own(routine, rules):
        for held in _held_by_wrapper(routine, rules):
            rules.reach.hidden.append(Hidden(f"what {routine.__name__} wraps", held, routine))
    return name


def _is_a_librarys_own(routine: Any, rules: Rules) -> bool:
    members = getattr(sys.modules.get(getattr(routine, "__module__", None) or ""), "__dict__", {})
    return members.get(routine.__name__) is routine and not rules.project.owns(members)


def _held_by_wrapper(wrapper: Any, rules: Rules) -> Iterator[Any]:
    inner = inspect.unwrap(wrapper, stop=inspect.ismethod)
    if inner is wrapper:
        return
    if inspect.ismethod(inner):
        yield inner.__self__
        if rules.project.defines(inner):
            yield inner.__func__
    elif isinstance(inner, functools.partial) or not inspect.isroutine(inner):
        yield inner


def _hide_parts_of_toolz(routine: Any, rules: Rules) -> None:
    """`compose` passes for a wrapper of its first function, and `curry` for a method."""
    if _is_a_librarys_own(routine, rules):
        return
    for name in ("first", "funcs", "func", "args", "keywords"):
        if part := getattr(routine, name, None):
            rules.reach.hidden.append(Hidden(f"{name} of {routine.__name__}", part, routine))


def _is_inert(value: Any, rules: Rules) -> bool:
    kind = type(value)
    if f"{kind.__module__}.".startswith(_INERT_MODULES) or value is os.environ:
        return True
    if isinstance(value, io.IOBase) and _is_output(value):
        return True
    if kind is concurrent.futures.ThreadPoolExecutor or _is_logger(kind):
        return not rules.project.defines(kind) and rules.uses_new_rule()
    return False


def _is_logger(kind: type) -> bool:
    """Goes by what logging libraries have in common. Python's own loggers count by their names."""
    if issubclass(kind, logging.Logger):
        return False
    is_called_one = "Logger" in re.findall("[A-Z][a-z]*", kind.__name__)
    return is_called_one or all(hasattr(kind, name) for name in _LOGGING_METHODS)


def _is_output(file: Any) -> bool:
    mode = getattr(file, "mode", "")
    if isinstance(mode, str) and mode.startswith(("w", "a", "x")):
        return True
    return not file.closed and not file.readable()


def _of_standard_type(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, os.PathLike):
        return "path", os.fspath(value)
    if isinstance(value, enum.Enum):
        return kind, value.name, value.value
    if isinstance(value, functools.partial):
        keywords = sorted(value.keywords.items())
        entries = [Entry(parts.argument(name), name, item) for name, item in keywords]
        arguments = Named(parts.argument("args"), value.args)
        return "partial", value.func, arguments, Group(list, entries)
    if isinstance(value, types.MethodType):
        return "method", value.__func__, Named(parts.BOUND_OBJECT, value.__self__)
    if isinstance(value, staticmethod | classmethod):
        return kind.__name__, value.__func__
    if isinstance(value, property):
        return "property", value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return "property", value.func
    if isinstance(value, MappingView):
        return list(value)  # type: ignore[call-overload]
    if isinstance(value, types.MappingProxyType):
        return dict(value)
    return None
