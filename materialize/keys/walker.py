"""Follows a source through the user's code and values, naming an ingredient for each."""

import collections
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from materialize.keys import libraries
from materialize.keys.code import CodeFacts, Import, facts_of, is_in_magic
from materialize.keys.hasher import Exemptions, Hasher
from materialize.keys.libraries.pipelines import attributes_of
from materialize.keys.members import (
    field_defaults,
    is_only_recorded_to,
    is_plain_instance,
    layout_of,
    members_that_count,
)
from materialize.keys.parts import Annotated, Group, Named, Step, Unnamed
from materialize.keys.places import Place
from materialize.keys.project import Hidden, Project, Rules
from materialize.keys.values import cells_of, library_name

# The start of the name of an ingredient that holds another's dtypes, or its labels.
DTYPES, LABELS = "the dtypes of ", "the labels of "
# The start of the name of one that is compared through the key's details, and is not in its digest.
CHECK = "check: "


class Walker:
    """`add` each of a source's values, and then call `finish`."""

    def __init__(self, rules: Rules, exemptions: Exemptions | None = None) -> None:
        self.rules, self.reach = rules, rules.reach
        self.exemptions = exemptions or Exemptions()
        self.ingredients: dict[str, str] = {}
        # The ingredients that a comparison leaves out on both sides.
        self.excused: list[str] = []
        # For each value: its place, and the object that it lives in (for drift).
        self.places: dict[str, Place] = {}
        self.holders: dict[str, Any] = {}
        self.has_metadata = False
        self._uses: collections.Counter[str] = collections.Counter()
        self._definitions = _Definitions(self)
        self.hasher = Hasher(rules, self.exemptions, self._definitions.digest)

    def add(
        self,
        name: str,
        value: Any,
        variable: str = "",
        holder: Any = None,
        owner: Place | None = None,
    ) -> None:
        """Adds a value. `variable` is what the code calls it, and `owner` is where it lies."""
        place = self.place_of(self.unique(name), variable, owner)
        if not self.is_left_out(value, place):
            self._add_at(place, value, value if holder is None else holder)

    def place_of(self, name: str, variable: str, owner: Place | None) -> Place:
        if not variable:
            return Place(name)
        owner = owner or Place(name)
        patterns = self.exemptions.after_step(owner, variable)
        return Place(name, (*owner.variable, variable), patterns=patterns)

    def is_left_out(self, value: Any, place: Place) -> bool:
        if not self.exemptions.ignores(place) and not self.exemptions.is_reseeded(value, place):
            return False
        self.reach.left_out[id(value)] = value
        stored = self.exemptions.stored_digest(place)
        if stored is None:
            return True
        # It is walked all the same, since the code inside it gave the stored key ingredients.
        self.excused.append(place.ingredient)
        self.hasher.fix_digest(value, stored)
        return False

    def _add_at(self, place: Place, value: Any, holder: Any) -> None:
        name = place.ingredient
        self.places[name], self.holders[name] = place.holding(value), holder
        if id(value) not in self.reach.seen and is_plain_instance(value, self.rules.project):
            self._add_by_attribute(place, value)
            return
        try:
            self.ingredients[name] = self.hasher.digest(value, place)
        except RecursionError:
            self.hasher.opaque[name] = self.ingredients[name] = "very deeply nested value"

    def _add_by_attribute(self, place: Place, instance: Any) -> None:
        name = place.ingredient
        place = self.hasher.arrive_at(instance, place)
        self.reach.seen[id(instance)] = instance, f"the object in {name}"
        self.ingredients[name] = self.hasher.digest(type(instance), place)
        for attribute, item in attributes_of(instance).items():
            self.add(f"attribute {attribute} of {name}", item, attribute, instance, place)

    def unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} #{self._uses[name]}"

    def finish(self) -> None:
        """Adds what can be known only once all the code has been reached."""
        opaque = dict(self.hasher.opaque)
        self._add_indirect_values()
        annotations, self.hasher.annotations = self.hasher.annotations, []
        self.has_metadata = bool(annotations)
        if any(notes.dtype is not None for _, notes in annotations) and self.rules.uses_new_rule():
            self._add_metadata(DTYPES, annotations, lambda notes: notes.dtype)
        if self.rules.release != 1:
            self._add_checks(annotations)
        # The source may never read these values, so one that cannot be hashed is no error.
        self.hasher.opaque = opaque

    def _add_indirect_values(self) -> None:
        """Each of these may lead to more code, and that to more of them."""
        added: set[str] = set()
        count = None
        while count != len(self.ingredients):
            count = len(self.ingredients)
            self._definitions.modules.follow_those_passed_on()
            for setting in list(libraries.settings(self.rules)):
                if setting.name not in added:
                    added.add(setting.name)
                    self._add_setting(*setting)
            if count == len(self.ingredients):
                self._add_what_is_still_missed()

    def _add_what_is_still_missed(self) -> None:
        """Only once all else is in, so that a source which reaches these anyway keeps its key."""
        self._definitions.modules.follow_those_met_again()
        if "__subclasses__" in self.reach.names:
            self.reach.hidden += self._definitions.subclasses()
        while self.reach.hidden:
            name, value, holder = self.reach.hidden.pop(0)
            if id(value) not in self.reach.seen and id(value) not in self.reach.left_out:
                self.add(name, value, holder=holder)

    def _add_setting(self, name: str, variable: tuple[str, ...], value: Any) -> None:
        if not variable:
            self.add(name, value)
            return
        owner = self.place_of(name, variable[0], None)
        if not self.exemptions.ignores(owner):
            self.add(name, value, variable[1], owner=owner)

    def _add_metadata(
        self,
        prefix: str,
        annotations: list[tuple[Place, Annotated]],
        pick: Callable[[Annotated], Any],
    ) -> None:
        by_ingredient = collections.defaultdict(list)
        for place, notes in annotations:
            if pick(notes) is not None:
                by_ingredient[place.ingredient].append(_at_path(place, Unnamed(pick(notes))))
        for name, items in by_ingredient.items():
            variable = self.places[name].variable if name in self.places else ()
            place = Place(prefix + name, variable, searchable=False)
            self._add_at(place, Group(list, items), self.holders.get(name))

    def _add_checks(self, annotations: list[tuple[Place, Annotated]]) -> None:
        """Adds what the first release missed in sources so common that their keys must stay."""
        mentions, modules = set(self.reach.mentions), set(self.reach.modules)
        in_the_key = set(self.ingredients)
        self._add_metadata(LABELS, annotations, lambda notes: notes.labels)
        # The list grows as it is read, if a default is an object of another class.
        for kind, place in self._definitions.classes:
            for field, default in field_defaults(kind).items():
                self.add(f"default {field} of {place.ingredient}", default, field, kind, place)
            if kind.__name__ in self.reach.names:
                self._add_layout(kind, place)
        for name in [name for name in self.ingredients if name not in in_the_key]:
            self.ingredients[CHECK + name] = self.ingredients.pop(name)
            if name in self.holders:
                self.holders[CHECK + name] = self.holders.pop(name)
        # Checks must not alter how the source is seeded.
        self.reach.mentions, self.reach.modules = mentions, modules

    def _add_layout(self, kind: type, place: Place) -> None:
        layout = layout_of(kind, self.rules.project)
        if layout and self.rules.uses_new_rule(after=2):
            for what, value in layout.items():
                self.add(f"{what} of {place.ingredient}", value, holder=kind)


def _at_path(place: Place, value: Any) -> Any:
    """Names a value after the whole path to a place, as one step."""
    if not place.steps:
        return value
    shown = "".join(step.shown for step in place.steps)
    stored = "".join(step.stored for step in place.steps)
    return Named(Step("", shown, stored), value)


class _Definitions:
    """Adds the ingredients of the user's functions, generators and classes."""

    def __init__(self, walker: Walker) -> None:
        self.modules = _Modules(walker)
        # The user's classes that were reached.
        self.classes: list[tuple[type, Place]] = []
        self._walker, self._reach, self._project = walker, walker.reach, walker.rules.project

    def digest(self, value: Any, place: Place) -> str | None:
        """Adds a definition's ingredients and returns its name. None for any other value."""
        if isinstance(value, types.ModuleType):
            return self.modules.follow(value, None, place)
        if inspect.isclass(value) or inspect.isbuiltin(value):
            # OpenCV's functions name no module.
            self._reach.packages.add(str(value.__module__ or "cv2").partition(".")[0])
        if inspect.isclass(value):
            return (
                self._class(value, place) if self._project.defines(value) else library_name(value)
            )
        if inspect.isfunction(value) and self._project.defines(value):
            return self._function(value)
        if inspect.isgenerator(value) and value.gi_frame:
            return self._generator(value)
        return None

    def _function(self, function: types.FunctionType) -> str:
        name = self._walker.unique(function.__code__.co_name)
        self._reach.seen[id(function)] = function, f"function {name}"
        facts = self._code(name, function.__code__, function.__globals__)
        for variable, cell in cells_of(function).items():
            label = f"{variable} (closure of {name})"
            self._variable(label, variable, cell.cell_contents, cell, facts)
        for parameter, value in sorted(_defaults(function).items()):
            self._walker.add(f"{parameter} (default of {name})", value, parameter, function)
        owner = self._walker.place_of(name, function.__name__, None)
        for attribute, value in sorted(vars(function).items()):
            if not attribute.startswith("__"):
                label = f"attribute {attribute} of {name}"
                self._walker.add(label, value, attribute, function, owner)
        return f"function {name}"

    def _generator(self, generator: Any) -> str:
        frame = generator.gi_frame
        name = self._walker.unique(frame.f_code.co_name)
        facts = self._code(name, frame.f_code, frame.f_globals)
        for variable, value in sorted(frame.f_locals.items()):
            self._variable(f"{variable} (variable of {name})", variable, value, generator, facts)
        if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED:
            return f"generator {name}"
        return f"generator {name} paused at {frame.f_lasti}"

    def _code(self, name: str, code: types.CodeType, namespace: Mapping[str, Any]) -> CodeFacts:
        facts = facts_of(code, is_in_magic(code) and self._walker.rules.uses_new_rule(after=2))
        self._walker.ingredients[f"code of {name}"] = facts.digest
        self._reach.names.update(facts.names)
        self._reach.passed_on.update(facts.passed_on)
        self._reach.calls.update(facts.calls)
        self._reach.phrases.update(facts.phrases)
        self._reach.words.update(facts.words)
        self._reach.attributes.update(facts.attributes)
        self._reach.imported_names.update(facts.imported_names)
        self._reach.mentions.update(word.partition(".")[0] for word in facts.names)
        self._reach.modules.add(str(namespace.get("__name__")))
        for variable in facts.global_names:
            if variable in namespace and variable != "__name__":
                label = f"{variable} (read by {name})"
                self._variable(label, variable, namespace[variable], namespace, facts)
        for statement in facts.imports:
            if module := _imported(statement, namespace, facts.names, self._project):
                label = f"{statement.module} (imported by {name})"
                self.modules.add(label, statement.module.rpartition(".")[2], module, facts)
        return facts

    def _variable(
        self, label: str, variable: str, value: Any, holder: Any, facts: CodeFacts
    ) -> None:
        calls = facts.write_only.get(variable)
        if calls is not None and is_only_recorded_to(value, calls, self._project):
            return
        hasher = self._walker.hasher
        opaque_before = dict(hasher.opaque)
        if isinstance(value, types.ModuleType):
            self.modules.add(label, variable, value, facts)
        else:
            self._walker.add(label, value, variable, holder)
        if calls is not None:
            # The code only writes to it, so it may be a log. An open database in it is no error.
            hasher.opaque = opaque_before

    def subclasses(self) -> Iterator[Hidden]:
        for kind, place in self.classes:
            subclasses: list[type] = type.__subclasses__(kind)
            for subclass in filter(self._project.defines, subclasses):
                yield Hidden(f"a subclass of {place.ingredient}", subclass, kind)

    def _class(self, kind: type, reached_at: Place) -> str:
        name = self._walker.unique(f"class {kind.__name__}")
        self._reach.seen[id(kind)] = kind, name
        self._reach.modules.add(kind.__module__)
        place = self._walker.place_of(name, kind.__name__, None)
        place = dataclasses.replace(place, patterns=place.patterns | reached_at.patterns)
        self.classes.append((kind, place))
        self._walker.add(f"bases of {name}", kind.__bases__)
        for attribute, value in members_that_count(kind, self._walker.rules):
            self._walker.add(f"{attribute} of {name}", value, attribute, kind, place)
        for field in getattr(kind, "__dataclass_fields__", {}).values():
            label = f"field {field.name} of {name}"
            self._walker.add(label, field.default_factory, field.name, kind, place)
        return name


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(values), strict=False))
    return {**defaults, **(function.__kwdefaults__ or {})}


class _Use(NamedTuple):
    module: types.ModuleType
    place: Place
    # Whether the code hands the module itself to other code, which may read more of it.
    is_passed_on: bool


class _Modules:
    """Follows the user's modules, member by member, as far as the code names them."""

    def __init__(self, walker: Walker) -> None:
        self._walker, self._reach = walker, walker.reach
        self._uses: list[_Use] = []
        self._visits: set[tuple[int, tuple[str, ...]]] = set()
        self._followed: set[tuple[int, str]] = set()
        self._met_again: list[tuple[types.ModuleType, CodeFacts, Place]] = []

    def add(
        self,
        label: str,
        variable: str,
        module: types.ModuleType,
        facts: CodeFacts | None,
        owner: Place | None = None,
    ) -> None:
        """Adds a variable that holds a module."""
        place = self._walker.place_of(label, variable, owner)
        if not self._walker.is_left_out(module, place):
            digest = self.follow(module, facts, place)
            self._walker.ingredients[self._walker.unique(label)] = digest

    def follow(self, module: types.ModuleType, facts: CodeFacts | None, place: Place) -> str:
        """Adds the members that the code names, or all of them if it names none."""
        members = vars(module)
        if not self._walker.rules.project.owns(members):
            self._reach.mentions.add(module.__name__.partition(".")[0])
            return f"module {module.__name__}"
        self._reach.modules.add(module.__name__)
        named: tuple[str, ...] = ()
        if facts and "getattr" not in facts.names:
            named = tuple(sorted(facts.names & members.keys()))
        if facts and named:
            is_passed_on = not facts.passed_on.isdisjoint(place.variable[-1:])
            self._uses.append(_Use(module, place, is_passed_on or "__dict__" in facts.names))
        if (id(module), named) not in self._visits:
            self._visits.add((id(module), named))
            self._add_members(module, named or _all_members(module), facts, place)
        elif facts:
            self._met_again.append((module, facts, place))
        return "a module of the project"

    def follow_those_met_again(self) -> None:
        """`lib.ops.scale` and `lib.ops.shift` name the same of `lib`, and differ only inside."""
        while self._met_again:
            self._follow_submodules(*self._met_again.pop(0), above=())

    def _follow_submodules(
        self, module: types.ModuleType, facts: CodeFacts, place: Place, above: tuple[Any, ...]
    ) -> None:
        for name in sorted(facts.names & vars(module).keys()):
            inner = vars(module)[name]
            if not inspect.ismodule(inner) or inner in above:
                continue
            inside = self._walker.place_of(f"{name} in {place.ingredient}", name, place)
            is_the_users = self._walker.rules.project.owns(vars(inner))
            if is_the_users and not self._walker.exemptions.ignores(inside):
                self._add_members(inner, self._missed(inner, facts), facts, inside)
                if name in facts.passed_on:
                    self._uses.append(_Use(inner, inside, is_passed_on=True))
                self._follow_submodules(inner, facts, inside, (*above, module))

    def _missed(self, module: types.ModuleType, facts: CodeFacts) -> Iterator[str]:
        project = self._walker.rules.project
        for name in _all_members(module):
            value = vars(module)[name]
            is_in_the_key = (id(module), name) in self._followed or id(value) in self._reach.seen
            is_named = name in facts.names or "getattr" in facts.names
            is_a_library = inspect.ismodule(value) and not project.owns(vars(value))
            if is_named and not is_in_the_key and not is_a_library:
                yield name

    def follow_those_passed_on(self) -> None:
        """Adds the members that any code names, of each module that such code may have got."""
        for module, place, is_passed_on in list(self._uses):
            if not is_passed_on:
                continue
            names = _all_members(module)
            if not self._reach.is_reflective:
                names = [name for name in names if name in self._reach.attributes]
            fresh = [name for name in names if (id(module), name) not in self._followed]
            self._add_members(module, fresh, None, place)

    def _add_members(
        self, module: types.ModuleType, names: Iterable[str], facts: CodeFacts | None, place: Place
    ) -> None:
        members = vars(module)
        for name in names:
            self._followed.add((id(module), name))
            label, value = f"{name} in {place.ingredient}", members[name]
            if isinstance(value, types.ModuleType):
                self.add(label, name, value, facts, place)
            else:
                self._walker.add(label, value, name, members, place)


def _all_members(module: types.ModuleType) -> list[str]:
    return sorted(name for name in vars(module) if not name.startswith("__"))


def _imported(
    statement: Import, namespace: Mapping[str, Any], names: frozenset[str], project: Project
) -> types.ModuleType | None:
    """Runs an import that stands inside a function, if it is of the user's own code."""
    with contextlib.suppress(ImportError, ValueError):
        relative = "." * statement.level + statement.module
        name = importlib.util.resolve_name(relative, namespace.get("__package__"))
        if _is_the_users(name.partition(".")[0], project):
            module = importlib.import_module(name)
            _import_submodules(module, name, names)
            return module
    return None


def _is_the_users(package: str, project: Project) -> bool:
    """Tells without running the package, which may be a library that is slow to import."""
    module = sys.modules.get(package)
    if package not in sys.modules and (spec := importlib.util.find_spec(package)):
        module = importlib.util.module_from_spec(spec)
    return module is not None and project.owns(vars(module))


def _import_submodules(package: types.ModuleType, name: str, names: frozenset[str]) -> None:
    """`from package import part` may import a module that is not yet a member of the package."""
    if not hasattr(package, "__path__"):
        return
    for part in sorted(names - vars(package).keys()):
        if part.isidentifier() and importlib.util.find_spec(f"{name}.{part}"):
            importlib.import_module(f"{name}.{part}")
