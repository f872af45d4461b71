"""Which code is the user's own, where their project lies, and what a walk has learned of it."""

import functools
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from materialize.sources.kinds import core_of

# These are never the user's, even if one of them defines the source.
_FRAMEWORKS = {
    "keras", "tf_keras", "tensorflow", "tensorflow_datasets", "numpy", "scipy", "pandas", "h5py",
    "zarr", "jax", "torch", "torchvision", "datasets", "grain", "skimage", "sklearn", "PIL",
    "tqdm", "materialize",
} | sys.stdlib_module_names  # fmt: skip
_CACHE_MODULE = "materialize.cache.cache"
_ROOT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_MOST_TEXTS, _MOST_NAMED_TEXTS, _MOST_FOLDERS = 256, 1024, 1024
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def namespace_of(thing: Any) -> Mapping[str, Any]:
    """The globals of the module that defined a function, method, class or generator."""
    if inspect.isgenerator(thing):
        return thing.gi_frame.f_globals if thing.gi_frame else {}
    function = thing.__func__ if inspect.ismethod(thing) else thing
    if inspect.isfunction(function):
        return function.__globals__
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    return vars(module) if module else {}


def is_cache(value: Any) -> bool:
    """Whether it is one of our own `Cache`s, whose module imports this one."""
    return type(value) is getattr(sys.modules.get(_CACHE_MODULE), "Cache", None)


class Project:
    """The user's code is all that is not installed, and the package that defines the source.

    That package may be installed, as in CI. But if the source is a library's own object, such as
    a MONAI `Dataset`, the library is not the user's. The first release made no such exception.
    """

    def __init__(self, source: Any, release: int | None = None) -> None:
        self._release = release
        # The releases that took more for the user's code, as far as has been asked.
        self.differing_releases: set[int] = set()
        core = core_of(source)
        home = namespace_of(core)
        self._module = str(home.get("__name__"))
        package = self._module.partition(".")[0]
        self._package = None if package in _FRAMEWORKS else package
        if self._package and self._is_library_source(core, home):
            self._package = None

        folder = Path.cwd()
        # A `Cache` is no code of the user's, though release 0.2 looked for the project there.
        is_ours = self._module == _CACHE_MODULE and release is None
        if home.get("__file__") and self.owns(home) and not is_ours:
            folder = Path(home["__file__"]).absolute().parent
        root = _root_above(folder)
        self.roots = (str(root), str(root.resolve()))
        if self._module == _CACHE_MODULE:
            self._module = ""

    def _is_library_source(self, core: Any, home: Mapping[str, Any]) -> bool:
        site = self._site_of(home.get("__file__") or "", self._module)
        if site is None or not _is_library_object(core, self._module, site):
            return False
        self.differing_releases.add(1)
        return self._release != 1

    def _site_of(self, file: str, module: str) -> str | None:
        """The folder of installed packages in which a module's file lies, if it does."""
        if site := _SITE.match(file):
            return site[0]
        # `pip install --target` makes any folder one, and the user's modules may lie there too.
        folder = _folder_holding(file, module)
        if folder and _came_from_an_index(folder, module.partition(".")[0]):
            self.differing_releases.update((1, 2))
            return None if self._release else folder
        return None

    def defines(self, thing: Any) -> bool:
        """Whether a function or class is the user's."""
        return self.owns(namespace_of(thing))

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Whether a module, given by its globals, is the user's."""
        name = str(namespace.get("__name__"))
        package = name.partition(".")[0]
        if package in ("__main__", self._package):
            return True
        if package == "materialize":
            return name == self._module
        file = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), None)
        if file is not None:
            return not file.startswith(_STANDARD_LIBRARY) and not self._site_of(file, name)
        if package != name and package in sys.modules:
            return self.owns(vars(sys.modules[package]))
        return package not in _FRAMEWORKS

    def portable(self, text: str) -> str:
        """Rewrites a path inside the project so that it survives a move of the project."""
        if not text.startswith(self.roots):
            return text
        for root in self.roots:
            rest = text[len(root) :]
            if text.startswith(root) and rest[:1] in ("", os.sep):
                return "\0" + rest
        return text


def _root_above(folder: Path) -> Path:
    """The nearest folder that is marked as a project's, or else the one that holds the package."""
    for candidate in (folder, *folder.parents):
        if any((candidate / mark).exists() for mark in _ROOT_MARKS):
            return candidate
    while (folder / "__init__.py").exists():
        folder = folder.parent
    return folder


_SITE = re.compile(r"(.*/)?(site|dist)-packages(?=/)")
# Their generators only wrap the user's iterable.
_PROGRESS_BARS = ("rich", "alive_progress", "progressbar", "fastprogress")


def _folder_holding(file: str, module: str) -> str:
    """The folder from which a module's top package was imported."""
    depth = module.count(".") + os.path.basename(file).startswith("__init__.")
    return file.rsplit(os.sep, depth + 1)[0]


def _is_library_object(core: Any, module: str, site: str) -> bool:
    """Whether a source's class, or its method, is a library's. `module` has it, and lies in `site`.

    A plain function or generator is taken for the user's, as libraries rarely offer one as a
    source. So is any package that shows a sign of being theirs.
    """
    package, project_root = module.partition(".")[0], _root_above(Path.cwd())
    if package in _PROGRESS_BARS:
        return True
    if not inspect.isclass(core) and not inspect.ismethod(core):
        return False
    is_checked_out = any((project_root / above / package).is_dir() for above in ("", "src"))
    if is_checked_out or _is_calling(package) or _holds_an_instance(package, core):
        return False
    return _came_from_an_index(site, package)


def _is_calling(package: str) -> bool:
    """Whether the package's own code asks for the cache."""
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    return any(name.partition(".")[0] == package for name in modules)


def _holds_an_instance(package: str, core: Any) -> bool:
    """Whether the source may be one of the package's globals, as the command line would find it."""
    kind = type(core.__self__) if inspect.ismethod(core) else core
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            members = list(getattr(module, "__dict__", {}).values())
            if any(type(member) is kind for member in members):
                return True
    return False


@functools.cache
def _came_from_an_index(site: str, package: str) -> bool:
    """pip and uv leave a `direct_url.json` beside what they install from a folder, file or repo."""
    folders = list(Path(site).glob("*.dist-info"))
    folders.sort(key=lambda folder: not folder.name.lower().startswith(package.lower()))
    listed = re.compile(rb"^%b(/|\.py,|\.[\w.-]*so,)" % re.escape(package.encode()), re.MULTILINE)
    for folder in folders:
        if listed.search(_content(folder / "RECORD")):
            is_conda = _content(folder / "INSTALLER").startswith(b"conda")
            return is_conda or not (folder / "direct_url.json").exists()
    return False


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


class Hidden(NamedTuple):
    """What a library's object holds out of sight. It is added last, unless reached by then."""

    name: str
    value: Any
    holder: Any


@dataclass
class Reach:
    """The user's code that a walk has reached so far."""

    # Every global, attribute and imported name, and every piece of text that could be a name.
    names: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    # The attributes that it reads, and the members of modules that it imports by name.
    attributes: set[str] = field(default_factory=set)
    imported_names: set[str] = field(default_factory=set)
    # The methods that it calls, as in `CodeFacts`.
    calls: set[str] = field(default_factory=set)
    # The names whose values it uses whole, and may hand to other code.
    passed_on: set[str] = field(default_factory=set)
    # The libraries that it mentions, and the user's modules that it lies in.
    mentions: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    # The first pieces of text among its values, and each `functools.cache` that holds anything.
    texts: set[str] = field(default_factory=set)
    # The folders in its other texts, and the text in its code that has both a space and a slash.
    folders: set[str] = field(default_factory=set)
    phrases: set[str] = field(default_factory=set)
    # The libraries whose classes and native functions it holds. Unlike mentions, they seed nothing.
    packages: set[str] = field(default_factory=set)
    filled_caches: list[Any] = field(default_factory=list)
    hidden: list[Hidden] = field(default_factory=list)
    # The objects that `ignore=` names, by id.
    left_out: dict[int, Any] = field(default_factory=dict)
    # Each object that was hashed, by id, with its digest. Holding it keeps the id its own.
    seen: dict[int, tuple[Any, str]] = field(default_factory=dict)

    def note_text(self, text: str, is_named: bool) -> None:
        """One that `is_named` lies in an attribute or a short list, and not in a long one."""
        if len(self.texts) < (_MOST_NAMED_TEXTS if is_named else _MOST_TEXTS):
            self.texts.add(text)
        elif "/" in text and len(self.folders) < 2 * _MOST_FOLDERS:
            folder = text.rpartition("/")[0]
            is_crowded = len(self.folders) >= _MOST_FOLDERS and folder not in self.folders
            self.folders.add(os.path.dirname(folder) if is_crowded else folder)

    @property
    def is_reflective(self) -> bool:
        """Whether the code may get at an attribute without naming it."""
        return not self.names.isdisjoint(("getattr", "vars", "__dict__", "attrgetter"))


@dataclass
class Rules:
    project: Project
    # Whether the source's own generators are reseeded for every item, as a split source's are.
    reseeded: bool = False
    # The release (1 or 2) as which to make the key, to recognise a cache that it built.
    release: int | None = None
    # The releases that gave this source another key.
    differing_releases: set[int] = field(default_factory=set)
    # The ids of generators that a transform is known to have had seeded by the system.
    unseeded: set[int] = field(default_factory=set)
    # The ids of OmegaConf configs that count whole, and not only by a part.
    whole_configs: set[int] = field(default_factory=set)
    # Sets of command-line flags that the source holds, of which it may read any.
    flag_sets: list[Any] = field(default_factory=list)
    reach: Reach = field(default_factory=Reach)

    def uses_new_rule(self, after: int = 1) -> bool:
        """Whether to apply a rule that came after that release. Ask only if it would apply."""
        self.differing_releases.update(range(1, after + 1))
        return self.release is None or self.release > after
