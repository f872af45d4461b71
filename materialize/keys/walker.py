"""Follows a source through the user's code and values, naming an ingredient for each."""

import collections
import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from materialize.keys.code import Import, facts_of, short_hash
from materialize.keys.project import Project, namespace_of
from materialize.keys.values import array_digest, attributes_of, content_of, library_name
from materialize.sources.kinds import is_keras_source

_CLASS_PLUMBING = {"_abc_impl", "_is_protocol", "_field_defaults", "_api_export_path"}
_LEAVES = (type(None), bool, int, float, complex, type(...))


class Walker:
    def __init__(self, project: Project) -> None:
        self.ingredients: dict[str, str] = {}
        # The object in which each ingredient's value lives (see keys.drift).
        self.holders: dict[str, Any] = {}
        # The type of each ingredient that could not be hashed.
        self.opaque: dict[str, str] = {}
        self.mentions: set[str] = set()
        self.modules: set[str] = set()
        self._project = project
        self._seen: dict[int, tuple[Any, str]] = {}
        self._uses: collections.Counter[str] = collections.Counter()

    def add(self, name: str, value: Any, holder: Any = None) -> None:
        """Adds a value. An object of the user's is split, so that a change has a name."""
        name = self._unique(name)
        holder = value if holder is None else holder
        self.holders[name] = holder
        if id(value) not in self._seen and self._is_plain_instance(value):
            self._seen[id(value)] = value, f"the object in {name}"
            self.ingredients[name] = self._digest(type(value), name)
            for attribute, item in attributes_of(value).items():
                self.add(f"attribute {attribute} of {name}", item, value)
            return
        try:
            self.ingredients[name] = self._digest(value, name)
        except RecursionError:
            self.opaque[name] = self.ingredients[name] = "very deeply nested value"

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"

    def _is_plain_instance(self, value: Any) -> bool:
        kind = type(value)
        return is_keras_source(value) or (
            hasattr(value, "__dict__")
            and all(base is object or self._owns(base) for base in kind.__mro__)
            and not any(
                hook in vars(base)
                for base in kind.__mro__[:-1]
                for hook in ("__slots__", "__getstate__", "__reduce__", "__reduce_ex__")
            )
        )

    def _owns(self, thing: Any) -> bool:
        return self._project.owns(namespace_of(thing))

    def _digest(self, value: Any, where: str) -> str:
        # Numbers stand as they are, for the error message. Text may be a secret, so it is hashed.
        if type(value) in _LEAVES:
            return hex(value) if type(value) is int and abs(value) > 2**128 else repr(value)
        if type(value) is str:
            return short_hash("text " + self._project.portable(value))
        if type(value) is bytes:
            return short_hash(b"bytes " + value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            try:
                digest = self._digest_object(value, where)
            except (RecursionError, MemoryError):
                raise
            except Exception:
                # It refuses to be pickled, or its own code fails when it is looked at.
                self.opaque[where] = type(value).__name__
                digest = f"some {type(value).__name__}"
            self._seen[id(value)] = value, digest
        return self._seen[id(value)][1]

    def _digest_object(self, value: Any, where: str) -> str:
        kind = type(value)
        if kind in (list, tuple, dict, set, frozenset):
            items = value.items() if kind is dict else value
            digests = (self._digest(item, where) for item in items)
            digest = hashlib.sha256(kind.__name__.encode())
            for part in sorted(digests) if kind in (set, frozenset) else digests:
                digest.update(part.encode() + b",")
            return digest.hexdigest()[:32]
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            if value.dtype.kind not in "OUT":
                return short_hash(array_digest(np.asarray(value)))
        elif isinstance(value, types.ModuleType):
            return self._module(value, None, where)
        elif inspect.isclass(value):
            return self._class(value) if self._owns(value) else library_name(value)
        elif inspect.isfunction(value) and self._owns(value):
            return self._function(value)
        elif inspect.isgenerator(value) and value.gi_frame:
            return self._generator(value)
        return self._digest(self._library_content(value), where)

    def _library_content(self, value: Any) -> Any:
        if inspect.ismethod(value) or not callable(value):
            return content_of(value)
        wrapped = inspect.unwrap(value)
        decorates = wrapped is not value and inspect.isfunction(wrapped) and self._owns(wrapped)
        if inspect.isfunction(value):
            if decorates or "<" in value.__qualname__:
                name = value.__globals__.get("__name__"), value.__code__.co_name
                return name, {n: cell.cell_contents for n, cell in _cells(value).items()}
            self.mentions.add(str(value.__module__).partition(".")[0])
            return library_name(value)
        if decorates:
            return type(value), value.__wrapped__
        if inspect.isroutine(value) or wrapped is not value:
            owner = getattr(value, "__self__", None)
            return library_name(value), None if isinstance(owner, types.ModuleType) else owner
        return content_of(value)

    def _function(self, function: types.FunctionType) -> str:
        code = function.__code__
        name = self._unique(code.co_name)
        self._seen[id(function)] = function, f"function {name}"
        names, write_only = self._code(name, code, function.__globals__)
        for variable, cell in _cells(function).items():
            if variable not in write_only:
                self._variable(f"{variable} (closure of {name})", cell.cell_contents, cell, names)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for parameter, value in sorted({**defaults, **(function.__kwdefaults__ or {})}.items()):
            self.add(f"{parameter} (default of {name})", value, function)
        for attribute, value in sorted(vars(function).items()):
            if not attribute.startswith("__"):
                self.add(f"attribute {attribute} of {name}", value, function)
        return f"function {name}"

    def _generator(self, generator: Any) -> str:
        frame = generator.gi_frame
        name = self._unique(frame.f_code.co_name)
        names, write_only = self._code(name, frame.f_code, frame.f_globals)
        for variable, value in sorted(frame.f_locals.items()):
            if variable not in write_only:
                self._variable(f"{variable} (variable of {name})", value, generator, names)
        started = inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
        return f"generator {name}" + (f" paused at {frame.f_lasti}" if started else "")

    def _code(
        self, name: str, code: types.CodeType, namespace: Mapping[str, Any]
    ) -> tuple[frozenset[str], frozenset[str]]:
        facts = facts_of(code)
        self.ingredients[f"code of {name}"] = facts.digest
        self.mentions.update(word.partition(".")[0] for word in facts.names)
        self.modules.add(str(namespace.get("__name__")))
        for variable in facts.global_names:
            if variable in namespace and variable not in facts.write_only | {"__name__"}:
                label = f"{variable} (read by {name})"
                self._variable(label, namespace[variable], namespace, facts.names)
        for statement in facts.imports:
            if module := self._imported(statement, namespace, facts.names):
                label = f"{statement.module} (imported by {name})"
                self._variable(label, module, namespace, facts.names)
        return facts.names, facts.write_only

    def _variable(self, label: str, value: Any, holder: Any, names: frozenset[str]) -> None:
        if isinstance(value, types.ModuleType):
            self.ingredients[self._unique(label)] = self._module(value, names, label)
        else:
            self.add(label, value, holder)

    def _module(self, module: types.ModuleType, names: frozenset[str] | None, label: str) -> str:
        """Follows the members that the code names, or all of them if it names none."""
        members = vars(module)
        if not self._project.owns(members):
            self.mentions.add(module.__name__.partition(".")[0])
            return f"module {module.__name__}"
        self.modules.add(module.__name__)
        used = [] if names is None or "getattr" in names else sorted(names & members.keys())
        visit = f"{id(module)} {used}"
        self._uses[visit] += 1
        if self._uses[visit] == 1:
            for name in used or sorted(name for name in members if not name.startswith("__")):
                self._variable(f"{name} in {label}", members[name], members, names or frozenset())
        return "a module of the project"

    def _imported(
        self, statement: Import, namespace: Mapping[str, Any], names: frozenset[str]
    ) -> types.ModuleType | None:
        """Runs an import that stands inside a function, if it is of the user's own code."""
        with contextlib.suppress(ImportError, ValueError):
            relative = "." * statement.level + statement.module
            name = importlib.util.resolve_name(relative, namespace.get("__package__"))
            top = name.partition(".")[0]
            spec = None if top in sys.modules else importlib.util.find_spec(top)
            found = sys.modules.get(top) or (spec and importlib.util.module_from_spec(spec))
            if found and self._project.owns(vars(found)):
                module = importlib.import_module(name)
                for part in (
                    sorted(names - vars(module).keys()) if hasattr(module, "__path__") else ()
                ):
                    if part.isidentifier() and importlib.util.find_spec(f"{name}.{part}"):
                        importlib.import_module(f"{name}.{part}")
                return module
        return None

    def _class(self, kind: type) -> str:
        name = self._unique(f"class {kind.__name__}")
        self._seen[id(kind)] = kind, name
        self.modules.add(kind.__module__)
        self.add(f"bases of {name}", kind.__bases__)
        for attribute, value in sorted(vars(kind).items()):
            function = getattr(value, "__func__", value)
            if inspect.isfunction(function):
                # Dataclasses and named tuples generate methods, differently on each Python.
                inner = inspect.unwrap(function)
                counts = inspect.isfunction(inner) and self._owns(inner)
                counts = counts and not (
                    attribute.startswith("__")
                    and (hasattr(kind, "__dataclass_fields__") or issubclass(kind, tuple))
                    and inner.__code__.co_filename.startswith("<string")
                )
                counts = counts or not attribute.startswith("_")
            else:
                counts = not (
                    attribute.startswith("__")
                    or (attribute.startswith("_") and attribute.endswith("_"))
                    or attribute in _CLASS_PLUMBING
                    or type(value).__name__ in ("member_descriptor", "_tuplegetter")
                )
            if counts:
                self.add(f"{attribute} of {name}", value, kind)
        for field in getattr(kind, "__dataclass_fields__", {}).values():
            self.add(f"field {field.name} of {name}", field.default_factory, kind)
        return name


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in sorted(pairs) if cell != types.CellType()}
