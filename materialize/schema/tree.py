"""The nesting of a sample: tuples, named tuples and dicts around its fields."""

import collections
import dataclasses
import functools
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, cast

import msgspec
import numpy as np

from materialize.errors import UsageError
from materialize.limits import MAX_FIELDS, MAX_NESTING

Key = int | str
Path = tuple[Key, ...]
TEXT = (str, bytes, bytearray, os.PathLike)
_STORED_BY_CONTENT = (dict, tuple, list, str, bytes, np.ndarray)
_CONTENT = ("__array__", "__array_interface__", "__getitem__", "__fspath__")
_STACK_RECORDS = (
    "Stack a list of records into a list for each key, which may have any length: "
    "{key: [record[key] for record in records] for key in KEYS}."
)


class Unstorable(Exception):
    """What is wrong with a sample. The caller knows which sample it is."""


class Tree(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Literal["field", "tuple", "namedtuple", "dict"]
    keys: tuple[Key, ...] = ()
    # Quoted whole: Python 3.10 does not resolve a quoted name inside tuple[...].
    children: "tuple[Tree, ...]" = ()
    name: str = ""

    def paths(self) -> list[Path]:
        """The keys that lead to each field, in the order of `tf.nest.flatten`."""
        if self.kind == "field":
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *path) for key, child in pairs for path in child.paths()]

    def names(self) -> list[str]:
        return [field_name(path) for path in self.paths()]

    def parts_named(self, name: Any) -> "list[Part]":
        """The fields or groups of fields that a user's `name` stands for.

        A name is a top-level key or position, or a dotted name. "a.b" can be both, and then the
        key comes first.
        """
        if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
            return []
        parts = [part for part in self._parts(()) if part.path or part.tree.kind == "field"]
        by_key = [part for part in parts if [str(key) for key in part.path] == [str(name)]]
        by_dots = [part for part in parts if field_name(part.path) == str(name)]
        return list(dict.fromkeys(by_key + by_dots))

    def _parts(self, path: Path) -> "Iterator[Part]":
        yield Part(path, self)
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child._parts((*path, key))

    def part(self, name: Any) -> "Part":
        for part in self.parts_named(name):
            return part
        raise UsageError(f"There is no field {name!r}. The fields are {self.names()}.")

    def positions(self, name: Any) -> list[int]:
        """Of the single fields among `parts_named`."""
        paths = self.paths()
        return [paths.index(path) for path, _ in self.parts_named(name) if path in paths]

    def with_branch(self, path: Path, branch: "Tree") -> "Tree":
        """`path` leads through dicts. Its last key may be new."""
        if not path:
            return branch
        children = dict(zip(self.keys, self.children, strict=True))
        children[path[0]] = children.get(path[0], FIELD).with_branch(path[1:], branch)
        keys = tuple(sorted(children))
        return Tree("dict", keys, tuple(children[key] for key in keys))

    def pack(self, values: Iterable[Any]) -> Any:
        """Nests flat values: the inverse of `flatten`."""
        return self._pack(iter(values))

    def _pack(self, values: Iterator[Any]) -> Any:
        if self.kind == "field":
            return next(values)
        items = [child._pack(values) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        if self.kind == "namedtuple":
            return _namedtuple(self.name, self.keys)(*items)
        return tuple(items)


class Part(NamedTuple):
    """A field of a sample, or a group of them."""

    path: Path
    tree: Tree


FIELD = Tree("field")


@functools.cache
def _namedtuple(name: str, keys: tuple[str, ...]) -> Any:
    # namedtuple itself refuses anything that is not an identifier.
    kind = cast(Any, collections.namedtuple(name, keys, rename=True))
    # No module holds this class, so pickle could not find it by name.
    kind.__reduce__ = lambda self: (_unpickled, (name, keys, tuple(self)))
    return kind


def _unpickled(name: str, keys: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _namedtuple(name, keys)(*values)


def field_name(path: Path) -> str:
    """Joins keys with dots, escaping what HDF5 or the dots would misread."""
    parts = (re.sub(r"[%./\0]", lambda c: f"%{ord(c[0]):02X}", str(key)) or "%" for key in path)
    return ".".join(parts) or "value"


_PLAIN_FIELDS = frozenset({np.ndarray, int, float, bool, str, bytes})
_PLAIN = _PLAIN_FIELDS | {dict, tuple, list}


def flatten(sample: Any) -> tuple[Tree, list[Any]]:
    leaves: list[Any] = []
    return _flatten(sample, leaves, 0), leaves


def _flatten(node: Any, leaves: list[Any], depth: int) -> Tree:
    # This runs for every sample, and most hold nothing but plain types.
    is_plain = type(node) in _PLAIN
    node = node if is_plain else _dataclass_as_dict(node)
    if type(node) in _PLAIN_FIELDS or _is_field(node):
        leaves.append(node)
        if len(leaves) > MAX_FIELDS:
            raise Unstorable(
                f"it has more than {MAX_FIELDS} fields. Use np.stack for arrays. {_STACK_RECORDS}"
            )
        return FIELD
    if depth == MAX_NESTING:
        raise Unstorable(f"it is nested more than {MAX_NESTING} deep. Yield a flatter sample.")
    if not is_plain:
        _refuse_in_part(node)

    if not isinstance(node, tuple | list):
        keys = _plain_keys(node)
        if len(set(keys)) < len(keys):
            raise Unstorable(f"its dict keys repeat: {list(keys)!r}. Give each value its own.")
        return Tree("dict", keys, _children([node[key] for key in keys], leaves, depth))
    children = _children(node, leaves, depth)
    positions = tuple(range(len(node)))
    if hasattr(node, "_fields"):
        return Tree("namedtuple", node._fields or positions, children, type(node).__name__)
    return Tree("tuple", positions, children)


def _dataclass_as_dict(node: Any) -> Any:
    """One that is also a container, a path or an array is stored as that."""
    kind = type(node)
    if not hasattr(kind, "__dataclass_fields__") or any(hasattr(kind, name) for name in _CONTENT):
        return node
    try:
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    except AttributeError as error:
        raise Unstorable(f"it holds a {kind.__name__} with no {error.name!r}. Set it.") from None
    if loss := _attribute_beside(node, fields):
        raise Unstorable(f"it {loss}")
    return fields


def _refuse_in_part(node: Any) -> None:
    if loss := lost_attribute(node):
        raise Unstorable(f"it {loss}")


def lost_attribute(value: Any) -> str:
    """A complaint, if a subclass of a container, of text or of an array has data beside its own."""
    if not isinstance(value, _STORED_BY_CONTENT) or isinstance(value, np.memmap):
        return ""
    return _attribute_beside(value, value if isinstance(value, dict) else {})


def _attribute_beside(value: Any, items: Mapping[Any, Any]) -> str:
    for name, item in getattr(value, "__dict__", {}).items():
        is_derived = isinstance(getattr(type(value), str(name), None), functools.cached_property)
        if not (name in items or is_derived or str(name).startswith("_")) and _is_data(item):
            return (
                f"holds a {type(value).__name__}, whose attribute {name!r} would be lost. "
                "Convert it to the plain type, and yield that attribute as a field of its own."
            )
    return ""


def _is_data(item: Any) -> bool:
    """As opposed to the switches, callbacks and histories that libraries keep on their objects."""
    if isinstance(item, list | tuple):
        return bool(item) and _is_array(list(item))
    is_value = isinstance(item, (*TEXT, numbers.Number)) or hasattr(type(item), "__array__")
    return is_value and not isinstance(item, bool)


def _is_field(node: Any) -> bool:
    if isinstance(node, list):
        return _is_array(node)
    return not isinstance(node, (tuple, Mapping))


def _children(items: Iterable[Any], leaves: list[Any], depth: int) -> tuple[Tree, ...]:
    return tuple([_flatten(item, leaves, depth + 1) for item in items])


def _plain_keys(node: Mapping[Any, Any]) -> tuple[Key, ...]:
    """The keys, sorted, as the manifest will give them back."""
    if all(isinstance(key, str) for key in node):
        try:
            # str() would give an enum member's name, not its value.
            return tuple(sorted(key.encode().decode() for key in node))
        except UnicodeError:
            raise Unstorable(
                f"one of its dict keys is not valid Unicode: {list(node)!r}."
            ) from None
    if all(isinstance(key, numbers.Integral) and int(key).bit_length() < 64 for key in node):
        return tuple(sorted(map(int, node)))
    raise Unstorable(f"its dict keys must be all text or all ints of 64 bits, got {list(node)!r}.")


def _is_array(items: list[Any]) -> bool:
    """A list of numbers or of text is one field. A list of anything else is a tuple of them."""
    level: list[Any] = items
    for _ in range(MAX_NESTING):
        if not level or not all(isinstance(item, list | tuple) for item in level):
            break
        level = [inner for item in level for inner in item]
    return all(isinstance(item, TEXT) for item in level) or all(map(_is_number, level))


def _is_number(item: Any) -> bool:
    if isinstance(item, TEXT):
        return False
    return isinstance(item, int | float | complex) or (
        hasattr(item, "__array__") and getattr(item, "shape", None) == ()
    )


def flatten_like(tree: Tree, sample: Any) -> list[Any]:
    """Flattens as far as a declared `tree` goes, so that a list there may be either thing."""
    if tree.kind == "field":
        return [sample]
    sample = _dataclass_as_dict(sample)
    if tree.kind == "dict":
        fits = isinstance(sample, Mapping) and set(sample) == set(tree.keys)
        items = [sample[key] for key in tree.keys] if fits else []
    else:
        fits = isinstance(sample, tuple | list) and len(sample) == len(tree.keys)
        items = sample
    if not fits:
        raise Unstorable(different_fields(tree, flatten(sample)[0]))
    _refuse_in_part(sample)
    pairs = zip(tree.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in flatten_like(child, item)]


def different_fields(expected: Tree, got: Tree) -> str:
    """Says how two structures differ."""
    if advice := _list_of_other_length(expected, got, ()):
        return advice
    wanted, came = expected.names(), got.names()
    notes = [f"field {name!r} is missing" for name in wanted if name not in came]
    notes += [f"field {name!r} is new" for name in came if name not in wanted]
    return (
        f"{', '.join(notes) or 'its nesting differs'}: expected a {expected.kind} of {wanted}, "
        f"got a {got.kind} of {came}. Yield the same fields in every sample."
    )


def _list_of_other_length(one: Tree, other: Tree, path: Path) -> str:
    """Advice, if somewhere both have a list of like things. An empty list looks like a field."""
    items = {*one.children, *other.children}
    kinds = {one.kind, other.kind}
    if len(one.children) != len(other.children) and len(items) == 1:
        (item,) = items
        are_records = item.kind in ("dict", "namedtuple") and kinds <= {"tuple", "field"}
        # At the top, a tuple of plain fields is the sample itself.
        if are_records or (path and kinds == {"tuple"}):
            remedy = _STACK_RECORDS.replace("KEYS", repr(item.keys))
            return (
                f"{f'field {field_name(path)!r}' if path else 'it'} is a list whose length varies, "
                "and each item of a list of records or arrays is stored as fields of its own. "
                f"{remedy if are_records else 'Make it one array, with np.stack.'}"
            )
    if one.keys != other.keys:
        return ""
    children = zip(one.keys, one.children, other.children, strict=True)
    advice = (_list_of_other_length(a, b, (*path, key)) for key, a, b in children)
    return next(filter(None, advice), "")
