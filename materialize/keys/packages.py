"""Tells an installed library from the user's own package, installed as it would be in CI."""

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SITE = re.compile(r"(.*/)?(site|dist)-packages(?=/)")
# Their generators only wrap the user's iterable.
_PROGRESS_BARS = ("rich", "alive_progress", "progressbar", "fastprogress")


def is_installed(file: str) -> bool:
    return _SITE.match(file) is not None


def is_library_object(core: Any, home: Mapping[str, Any], project_root: Path) -> bool:
    """Whether a source's class, or its method, is a library's. `home` is the module that has it.

    A plain function or generator is taken for the user's, as libraries rarely offer one as a
    source. So is any package that shows a sign of being theirs.
    """
    site = _SITE.match(home.get("__file__") or "")
    package = str(home.get("__name__")).partition(".")[0]
    if site is None:
        return False
    if package in _PROGRESS_BARS:
        return True
    if not inspect.isclass(core) and not inspect.ismethod(core):
        return False
    is_checked_out = any((project_root / above / package).is_dir() for above in ("", "src"))
    if is_checked_out or _is_calling(package) or _holds_an_instance(package, core):
        return False
    return _came_from_an_index(site[0], package)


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
    listed = re.compile(rb"^%b(/|\.py,)" % re.escape(package.encode()), re.MULTILINE)
    for folder in folders:
        if listed.search(_content(folder / "RECORD")):
            is_conda = _content(folder / "INSTALLER").startswith(b"conda")
            return is_conda or not (folder / "direct_url.json").exists()
    return False


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
