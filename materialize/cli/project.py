"""What a user's project names: its caches in TOML, and its objects by reference.

A reference is `package.module:name` or `file.py:name`.
"""

import contextlib
import difflib
import importlib
import importlib.util
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import tomli

from materialize.building.options import FLAGS, REFERENCES
from materialize.errors import SourceError, UsageError, warn

KEYS = ("source", "n", "path", *FLAGS)
_PLACES = ("source", "path", "depends_on", "cache_from", *REFERENCES)
_SLASHES = 'Write paths with forward slashes, as in "cache/crops", on Windows too.'
_EXAMPLE = 'a [tool.materialize.caches.NAME] table with source = "file.py:name" and n = 1000'


class Config(NamedTuple):
    file: Path
    caches: dict[str, dict[str, Any]]


def find_config(given: str | None) -> Config:
    """Reads the given file, or the nearest pyproject.toml at or above the working folder."""
    if given is not None:
        file = Path(given).expanduser().absolute()
        if not file.is_file():
            raise UsageError(f"There is no file at {file}. Check --config.")
        return read_config(file)
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").is_file():
            return read_config(folder / "pyproject.toml")
    raise UsageError(
        "Give a SOURCE, as package.module:name or file.py:name, or a --config file. "
        f"Or add to pyproject.toml {_EXAMPLE}."
    )


def read_config(file: Path) -> Config:
    document = _parse(file)
    tools = _table(document.get("tool", {}), f"{file}: tool")
    if "materialize" in tools:
        if "caches" in document:
            raise UsageError(f"{file} has both [caches] and [tool.materialize]. Use one of them.")
        own = _table(tools["materialize"], f"{file}: tool.materialize")
    elif "caches" in document or (file.name != "pyproject.toml" and not tools):
        own = {key: value for key, value in document.items() if key != "tool"}
    else:
        own = {}
    for key in own:
        _refuse_unknown(key, ["caches"], str(file))
    caches = _table(own.get("caches", {}), f"{file}: caches")
    if not caches:
        raise UsageError(
            f"{file} lists no caches. Add {_EXAMPLE}, or give a SOURCE as package.module:name."
        )
    return Config(
        file, {name: _cache(table, f"{file}, cache {name!r}") for name, table in caches.items()}
    )


def _parse(file: Path) -> dict[str, Any]:
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        at = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text
        if "\0" in text:
            remedy = "It looks like UTF-16. Save it again as UTF-8."
        elif "\\" in line:
            remedy = f"In double quotes, a backslash starts an escape. {_SLASHES}"
        else:
            remedy = f"Correct this line: {line.strip()[:200]!r}" if at else "Correct it."
        raise UsageError(f"{file} is not valid TOML: {error}. {remedy}") from None


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table, got {value!r}. Each cache is {_EXAMPLE}.")
    return value


def _refuse_unknown(key: str, known: Collection[str], where: str) -> None:
    if key.replace("-", "_") not in known:
        hint = suggestion(key.lower(), known) or f" The keys are: {', '.join(known)}."
        raise UsageError(f"{where}: unknown key {key!r}.{hint}")


def _cache(table: Any, where: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for written, value in _table(table, where).items():
        _refuse_unknown(written, KEYS, where)
        key = written.replace("-", "_")
        if key in options:
            raise UsageError(f"{where}: {key} is given twice, with - and with _. Keep one.")
        options[key] = value
    if "source" not in options:
        raise UsageError(f'{where} has no source. Add source = "package.module:name".')
    if not isinstance(options.get("args", []), list):
        raise UsageError(f"{where}: args must be an array, such as args = [224].")
    if not isinstance(options.get("kwargs", {}), dict):
        raise UsageError(f"{where}: kwargs must be a table, such as kwargs = {{ size = 224 }}.")
    for key in _PLACES:
        value = options.get(key)
        for place in (
            value if key in ("depends_on", "cache_from") and isinstance(value, list) else [value]
        ):
            if place is not None:
                _check_place(place, f"{where}: {key}")
    for text in _texts([options.get("args"), options.get("kwargs")]):
        # An argument may mean its tab or its newline, so this is no error.
        if re.fullmatch(r"[^ ]*[\w:.][\b\t\n\f\r\x1b]\w[^ ]*", text):
            warn(f"{where}: a backslash made a control character in {text!r}. {_SLASHES}")
    return options


def _check_place(value: Any, where: str) -> None:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{where} must be text in quotes, and not empty, got {value!r}.")
    if re.search(r"[\x00-\x1f\\]", value):
        raise UsageError(
            f"{where} has a backslash, or a control character that TOML made of one: {value!r}. "
            + _SLASHES
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def suggestion(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


class Importer(contextlib.ExitStack):
    """Forgets the user's modules on exit: the next cache may have a `helpers.py` of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._folders: set[Path] = set()
        self.callback(self._forget, set(sys.modules), list(sys.path))

    def find(self, what: str, reference: str, base: Path) -> Any:
        """Imports with `base` as the folder that the reference is relative to."""
        where, _, name = reference.rpartition(":")
        if not where or not all(part.isidentifier() for part in name.split(".")):
            raise UsageError(
                f"{what} must be package.module:name or file.py:name, got {reference!r}. "
                "Arguments go in --arg and --kwarg."
            )
        self._search_first(base)
        # What a module prints as it loads must not end up in the output of `key`.
        with contextlib.redirect_stdout(sys.stderr):
            if where.endswith(".py") or "/" in where:
                found: Any = self._import_file((base / Path(where).expanduser()).resolve())
            else:
                found = _import_module(where, base)
        for part in name.split("."):
            if not hasattr(found, part):
                raise UsageError(
                    f"{where} has no {name!r}.{suggestion(part, dir(found))} It must be defined "
                    "at the top level, outside any `if __name__ == '__main__':`."
                )
            found = getattr(found, part)
        return found

    def _search_first(self, folder: Path) -> None:
        self._folders.add(folder)
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()

    def _import_file(self, file: Path) -> ModuleType:
        if file.suffix != ".py" or not file.is_file():
            raise UsageError(f"There is no Python file at {file}. Check the path.")
        root = file.parent
        while (root / "__init__.py").is_file() and root.name.isidentifier():
            root = root.parent
        self._search_first(root)
        if root != file.parent:
            # It may import its neighbours either relatively or by their bare names.
            self._folders.add(file.parent)
            sys.path.append(str(file.parent))
        package = file.parent.relative_to(root).parts
        name = ".".join((*package, file.stem.replace(".", "_")))
        while name in sys.modules:
            if getattr(sys.modules[name], "__file__", None) == str(file):
                return sys.modules[name]
            name += "_"
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        with _blamed(str(file)):
            if package:
                importlib.import_module(".".join(package))
            if name not in sys.modules:
                sys.modules[name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def _forget(self, known: set[str], search_path: list[str]) -> None:
        new = sys.modules.keys() - known
        own = {name for name in new if "." not in name and self._is_own(sys.modules[name])}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.path[:] = search_path

    def _is_own(self, module: ModuleType) -> bool:
        members = getattr(module, "__dict__", {})
        places = members.get("__path__") or [members.get("__file__") or "/"]
        return any(Path(place).parent in self._folders for place in places)


def _import_module(name: str, base: Path) -> ModuleType:
    if not all(name.split(".")):
        raise UsageError(f"{name!r} is not a module's full name, such as package.module.")
    with _blamed(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise UsageError(
        f"There is no module {name!r} in {base} or among the installed packages. "
        "Run from the project's folder, or name the file, as in src/data.py:crops."
    )


@contextlib.contextmanager
def _blamed(module: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise SourceError(
            f"{module} exited while it was being imported. "
            "Put its script part under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        raise SourceError(f"Importing {module} raised {type(error).__name__}: {error}") from error
