"""Finds the object that `package.module:name` or `file.py:name` stands for."""

import contextlib
import difflib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from materialize.errors import SourceError, UsageError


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
