"""Which of the members and variables that the user's code reaches count.

Those that Python or a library adds to a class do not. Nor does a variable that the code only
records to: `calls.append(image)` cannot affect a sample. `noise.add(image)` looks alike, and can.
"""

import dataclasses
import enum
import inspect
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from materialize.keys.code import ANY_ITEM, Call, facts_of
from materialize.keys.parts import Unnamed
from materialize.keys.project import Project, Rules
from materialize.sources.kinds import is_keras_source
from materialize.sources.recipe import ANNOTATORS

_PLUMBING = {"_abc_impl", "_is_protocol", "_field_defaults", "_api_export_path"}
_SLOT_TYPES = ("member_descriptor", "_tuplegetter")
_PICKLING_HOOKS = {"__slots__", "__getstate__", "__reduce__", "__reduce_ex__"}


def is_plain_instance(value: Any, project: Project) -> bool:
    """Whether an object is the user's, and nothing but its `__dict__`."""
    if is_keras_source(value):
        return True
    classes = type(value).__mro__[:-1]
    if not all(project.defines(kind) for kind in classes) or not hasattr(value, "__dict__"):
        return False
    return all(_PICKLING_HOOKS.isdisjoint(vars(kind)) for kind in classes)


def members_that_count(kind: type, rules: Rules) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(vars(kind).items()):
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function) and name not in ANNOTATORS:
            counts = _method_counts(kind, name, function, rules)
        else:
            counts = _value_counts(name, value) or _is_decorated_method(value, rules.project)
        if counts:
            yield name, value


def _method_counts(kind: type, name: str, function: Any, rules: Rules) -> bool:
    if not name.startswith("_"):
        return True
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or not rules.project.defines(inner):
        return False
    file = inner.__code__.co_filename
    # attrs writes a number into this method that differs in each process.
    if name == "__hash__" and file.startswith("<attrs"):
        return not rules.uses_new_rule()
    # Dataclasses and named tuples generate methods, differently on each Python.
    generates_methods = hasattr(kind, "__dataclass_fields__") or issubclass(kind, tuple)
    return not (generates_methods and name.startswith("__") and file.startswith("<string"))


def _value_counts(name: str, value: Any) -> bool:
    is_special = name.startswith("__") or (name.startswith("_") and name.endswith("_"))
    return not (is_special or name in _PLUMBING or type(value).__name__ in _SLOT_TYPES)


def _is_decorated_method(value: Any, project: Project) -> bool:
    """Under `lru_cache` or `tf.function`, a `__call__` is an object and no function."""
    inner = inspect.unwrap(value) if callable(value) else None
    return inner is not value and inspect.isfunction(inner) and project.defines(inner)


def layout_of(kind: type, project: Project) -> dict[str, Any]:
    """What matters to code that makes a record of its own, or goes through an enum's members."""
    members = vars(kind)
    layout: dict[str, Any] = {}
    if issubclass(kind, enum.Enum):
        layout["the order of the members"] = Unnamed(list(kind.__members__))
    elif "__dataclass_fields__" in members or "__struct_fields__" in members:
        layout["the order of the fields"] = Unnamed(list(members.get("__match_args__", ())))
    for name, field in _pydantic_fields(kind).items():
        inside = filter(project.defines, _classes_inside(field.annotation))
        if classes := list(inside):
            layout[f"the types in field {name}"] = Unnamed(classes)
    return layout


def _classes_inside(annotation: Any) -> Iterator[type]:
    """`Step`, for `list[Step] | None`."""
    for argument in typing.get_args(annotation):
        if typing.get_args(argument):
            yield from _classes_inside(argument)
        elif inspect.isclass(argument):
            yield argument


def field_defaults(kind: type) -> dict[str, Any]:
    """The defaults that a record class keeps elsewhere than in attributes of the same names."""
    members = vars(kind)
    if "_field_defaults" in members:
        return dict(members["_field_defaults"])
    if "__dataclass_fields__" in members and "__slots__" in members:
        fields = members["__dataclass_fields__"].values()
        return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    if hasattr(kind, "__struct_defaults__"):
        names, values = kind.__struct_fields__, kind.__struct_defaults__  # type: ignore[attr-defined]
        pairs = zip(reversed(names), reversed(values), strict=False)
        return {name: getattr(value, "factory", value) for name, value in pairs}
    return {name: _of_pydantic_field(field) for name, field in _pydantic_fields(kind).items()}


def _pydantic_fields(kind: type) -> dict[str, Any]:
    fields = vars(kind).get("__pydantic_fields__") or vars(kind).get("model_fields")
    return fields if type(fields) is dict else {}


def _of_pydantic_field(field: Any) -> Any:
    """Pydantic converts a value to its field's type, so the type counts too."""
    kind = field.annotation if inspect.isclass(field.annotation) else None
    return Unnamed((field.default, field.default_factory, field.alias, kind))


_MOST_ITEMS = 256


def is_only_recorded_to(value: Any, calls: Iterable[Call], project: Project) -> bool:
    """Whether none of these calls on the value runs code of the user's that does more than that."""
    for call in calls:
        for receiver in _receivers(value, call[:-1]):
            method = inspect.getattr_static(receiver, call[-1], None)
            if _may_act(method, receiver, project):
                return False
    return True


def _receivers(value: Any, path: Call) -> Iterator[Any]:
    """The objects that `value.a[i].b` may be, found without running any of their code."""
    if not path:
        yield value
    elif path[0] != ANY_ITEM:
        yield from _receivers(inspect.getattr_static(value, path[0], None), path[1:])
    elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _receivers(item, path[1:])


def _may_act(method: Any, receiver: Any, project: Project) -> bool:
    if inspect.ismodule(receiver):
        return project.owns(vars(receiver)) and callable(method)
    function = inspect.unwrap(getattr(method, "__func__", method))
    function = getattr(function, "func", function)
    if not inspect.isfunction(function):
        return callable(function) and project.defines(type(function))
    if not project.defines(function):
        return False
    is_bound = method is function and not inspect.isclass(receiver)
    return not (is_bound and facts_of(function.__code__).only_records)
