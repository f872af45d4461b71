"""What counts of any other object: all that pickle would see, less what it keeps from its last use.

Nothing is pickled.
"""

import ast
import copyreg
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from materialize.keys.code import parsed, without_warnings
from materialize.keys.parts import Attributes, Group, Named, Unnamed, attribute, items_of
from materialize.keys.project import Rules

# Positions in what `__reduce_ex__` returns.
_ARGUMENTS, _STATE, _DICT_ITEMS = 1, 2, 4
_ENTRY_POINTS = ("__call__", "forward", "randomize")
ABSENT = object()


def as_pickle_sees(
    value: Any,
    rules: Rules,
    contents: tuple[str, ...] = (),
    without: Collection[str] = (),
    unused: Mapping[str, Any] | None = None,
) -> Any:
    """Raises if the object refuses. For `contents` see `Attributes`; `without` are left out.

    `unused` are attributes as they were before its first use, which may be `ABSENT`. They stand in
    for the present ones, so that a used object has the key that a new one always had.
    """
    reducer: Any = copyreg.dispatch_table.get(type(value))
    with without_warnings():
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return type(value), reduced

    # After the function and its arguments may come the state, a list's items, a dict's items and
    # a state setter. How many of them are there is a part of the hash.
    items = [list(item) if isinstance(item, Iterator) else item for item in reduced]
    if len(items) > _STATE:
        skipped = {*without, *_private_memos(value, items[_STATE], rules)}
        state = _as_unused(_without(items[_STATE], skipped, rules), unused or {}, rules)
        items[_STATE] = _state(value, state, contents)
    if len(items) > _DICT_ITEMS and items[_DICT_ITEMS] is not None:
        items[_DICT_ITEMS] = Group(list, items_of(items[_DICT_ITEMS]))
    items[_ARGUMENTS] = _arguments(value, items[_ARGUMENTS], rules)
    return Group(list, items)


def _private_memos(value: Any, state: Any, rules: Rules) -> Iterator[str]:
    """What a library's object has worked out from its other attributes, on its first use."""
    kind = type(value)
    for name in state if type(state) is dict else ():
        if type(name) is str and name.startswith("_"):
            member = inspect.getattr_static(kind, name, None)
            if type(member) is functools.cached_property and not rules.project.defines(member.func):
                yield name


def _without(state: Any, names: Collection[str], rules: Rules) -> Any:
    if type(state) is dict and not state.keys().isdisjoint(names) and rules.uses_new_rule():
        return {name: item for name, item in state.items() if name not in names}
    return state


def _as_unused(state: Any, unused: Mapping[str, Any], rules: Rules) -> Any:
    if type(state) is not dict:
        return state
    is_used = any(state.get(name, fresh) is not fresh for name, fresh in unused.items())
    if not is_used or not rules.uses_new_rule(after=2):
        return state
    items = ((name, unused.get(name, item)) for name, item in state.items())
    return {name: item for name, item in items if item is not ABSENT}


def _arguments(value: Any, arguments: Any, rules: Rules) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields") and len(arguments) == len(value) + 1:
        return Group(tuple, [arguments[0], *_fields(value._fields, arguments[1:])])
    is_a_set = isinstance(value, set | frozenset) and arguments == (list(value),)
    # Text lies in a set in another order in each process.
    if is_a_set and any(type(item) is not int for item in value) and rules.uses_new_rule():
        return set(value)
    return Unnamed(arguments)


def _state(value: Any, state: Any, contents: tuple[str, ...]) -> Any:
    if type(state) is dict:
        return Attributes(state, ("__dict__",) if "__dict__" in state else contents)
    # With slots, the state is a pair: the object's `__dict__`, if it has one, and its slots.
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        return Group(tuple, [_state(None, half, contents) for half in state])
    if dataclasses.is_dataclass(value) and type(state) is list:
        names = [field.name for field in dataclasses.fields(value)]
        if len(names) == len(state):
            return Group(list, _fields(names, state))
    return Unnamed(state)


def _fields(names: Any, values: Any) -> list[Named]:
    pairs = zip(names, values, strict=True)
    return [Named(attribute(name), value) for name, value in pairs]


def before_calls(value: object, rules: Rules, *methods: str) -> dict[str, Any]:
    """For `unused`: what a library's `methods` assign, as its constructor leaves it."""
    kind: Any = type(value)
    # The user's own class counts whole.
    library_class = next(base for base in kind.__mro__ if not rules.project.defines(base))
    unused = dict(_before_calls(library_class, methods))
    for base in kind.__mro__[: kind.__mro__.index(library_class)]:
        for member in filter(inspect.isfunction, vars(base).values()):
            for name in member.__code__.co_names:
                unused.pop(name, None)
    return unused


@functools.lru_cache(1024)
def _before_calls(kind: type, methods: tuple[str, ...]) -> dict[str, Any]:
    reached = _methods_reached(kind, methods)
    unused = {name: ABSENT for method in reached for name, _ in _assignments(method)}
    for constructor in _methods_reached(kind, ("__init__",)):
        for name, value in _assignments(constructor):
            if isinstance(value, ast.Constant) and unused.get(name, ...) in (ABSENT, value.value):
                unused[name] = value.value
            else:
                # It may come from an argument, and is then a setting.
                unused.pop(name, None)
    return unused


def scratch_attributes(transform: object) -> frozenset[str]:
    """Those in which a transform notes what it did last. Its next call overwrites them."""
    kind: Any = type(transform)
    return _of_class(kind)


@functools.lru_cache(1024)
def _of_class(kind: type) -> frozenset[str]:
    """Those that a call assigns, unless the constructor makes them from its arguments."""
    assigned: set[str] = set()
    for method in _methods_reached(kind, _ENTRY_POINTS):
        assigned.update(name for name, _ in _assignments(method))
    for constructor in _definitions(kind, "__init__"):
        for name, value in _assignments(constructor):
            if _uses_variables(value, constructor):
                assigned.discard(name)
    return frozenset(assigned)


def _methods_reached(kind: type, first: tuple[str, ...]) -> Iterator[ast.AST]:
    waiting, known = list(first), set(first)
    while waiting:
        for method in _definitions(kind, waiting.pop()):
            yield method
            names = {node.attr for node in _attributes_of_self(method)}
            waiting += names - known
            known |= names


def _definitions(kind: type, name: str) -> Iterator[ast.AST]:
    for base in kind.__mro__:
        method = vars(base).get(name)
        # torch.nn.Module is large, and keeps no such notes.
        if inspect.isfunction(method) and not base.__module__.startswith("torch."):
            yield _tree(method)


@functools.lru_cache(4096)
def _tree(method: Any) -> ast.AST:
    try:
        return parsed(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError, TypeError):
        return ast.Pass()


def _attributes_of_self(tree: ast.AST) -> Iterator[ast.Attribute]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            yield node


def _assignments(method: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each `self.name = value` in which the value does not come from the attribute itself."""
    for node in ast.walk(method):
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        read = {attribute.attr for attribute in _attributes_of_self(node.value)}
        for target in _attributes_of_self(node):
            if isinstance(target.ctx, ast.Store) and target.attr not in read:
                yield target.attr, node.value


def _uses_variables(value: ast.AST, function: ast.AST) -> bool:
    variables = set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            variables.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            variables.add(node.id)
    # What comes from other attributes counts through those.
    variables.discard("self")
    return any(isinstance(node, ast.Name) and node.id in variables for node in ast.walk(value))
