"""Which of the files that a source opens are its data, and their names in a cache's record.

A name holds in another checkout. It is `data/labels.csv` for a file in the project,
`./labels.csv` for one that was opened from the working folder, and otherwise the absolute path.
"""

import os
import re
import sys
import sysconfig
import time
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass

from materialize.storage.folder import is_leftover

# Not ".pth": outside the folders of packages, that is a file of PyTorch's weights.
_CODE_ENDINGS = (".py", ".pyc", ".pyi", ".so", ".dylib")
_PACKAGE_FOLDERS = (
    "/site-packages/", "/dist-packages/", ".dist-info/", ".egg-info/", "/__pycache__/", "/.git/",
)  # fmt: skip
_SYSTEM_FOLDERS = (
    "/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/var/run/", "/var/cache/", "/lib/", "/usr/lib/",
    "/usr/share/", "/usr/local/lib/", "/usr/local/share/fonts/", "/System/", "/Library/",
)  # fmt: skip
_DATA_IN_SYSTEM_FOLDERS = ("/dev/shm/", "/run/media/")
# Starts a name that is percent-encoded, since the path is not valid Unicode and JSON must be.
_ENCODED = "//"
_URL = re.compile(r"[\w+.-]+://")


@dataclass(frozen=True)
class ReadScope:
    """Every folder here ends with a slash."""

    # The project's root as it was reached, and with links resolved.
    roots: tuple[str, ...]
    working_folder: str
    # Folders of the system, of Python and of tools, unless the project itself lies in one.
    foreign: tuple[str, ...]
    # The cache itself, and the files and folders named in `ignore=`.
    left_out: tuple[str, ...]
    started_ns: int
    # Files that count as read though nothing may open them (see keys.memos).
    presumed: tuple[str, ...] = ()
    # Where the caches lie whose samples are in the key.
    held_caches: frozenset[str] = frozenset()

    @classmethod
    def of(cls, roots: Iterable[str], left_out: Iterable[str] = ()) -> "ReadScope":
        python = [sysconfig.get_path("stdlib")]
        for prefix in (sys.prefix, sys.base_prefix):
            python += [f"{prefix}/{part}" for part in ("lib", "share", "etc", "ssl")]
        # Hidden folders at home hold tools' caches, settings and tokens.
        hidden = os.path.expanduser("~/.")
        tools = [os.environ.get(name) for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME")]
        folders = [_as_folder(folder) for folder in (*python, *tools) if folder]
        return cls(
            roots=tuple(map(_as_folder, roots)),
            working_folder=_as_folder(os.getcwd()),
            foreign=(*_SYSTEM_FOLDERS, *folders, hidden),
            left_out=tuple(_as_folder(os.path.abspath(path)) for path in left_out),
            started_ns=time.time_ns(),
        )

    def counts(self, path: str) -> bool:
        """Whether the file at an absolute path may be data."""
        if path.endswith(_CODE_ENDINGS) or f"{path}/".startswith(self.left_out):
            return False
        if any(folder in path for folder in _PACKAGE_FOLDERS):
            return False
        # Another cache counts by its samples (see keys.libraries.caches).
        if is_leftover(path.rpartition("/")[2]):
            return False
        if not path.startswith(self.foreign) or path.startswith(_DATA_IN_SYSTEM_FOLDERS):
            return True
        return any(path.startswith(root) and root.startswith(self.foreign) for root in self.roots)

    def counts_cache(self, place: str) -> bool:
        """Another cache is data even in a folder of tools, where ours lie by default."""
        return not f"{place}/".startswith(self.left_out)

    def name_of(self, opened: str) -> str:
        """The name for a path as the source gave it to `open`."""
        if _URL.match(opened):
            return opened
        if not os.path.isabs(opened) and _as_folder(os.getcwd()) == self.working_folder:
            return _encoded("./" + opened.removeprefix("./"))
        path = os.path.join(os.getcwd(), opened)
        for root in self.roots:
            if path.startswith(root):
                return _encoded(path[len(root) :].lstrip("/").removeprefix("./"))
        return _encoded("/" + path.lstrip("/"))

    def path_of(self, name: str) -> str:
        """Where the file of that name is on this machine."""
        if name.startswith(_ENCODED):
            name = os.fsdecode(urllib.parse.unquote_to_bytes(name.removeprefix(_ENCODED)))
        if name.startswith("./"):
            return self.working_folder + name[2:]
        return name if name.startswith("/") or _URL.match(name) else self.roots[0] + name


def _as_folder(path: str) -> str:
    return os.path.join(path, "")


def _encoded(name: str) -> str:
    try:
        name.encode()
    except UnicodeEncodeError:
        return _ENCODED + urllib.parse.quote(os.fsencode(name))
    return name
