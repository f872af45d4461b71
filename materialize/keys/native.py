"""Hears from Linux which files are opened, so that a read in native code is seen like any other.

The kernel reports on folders, so the source's own text has to lead to them: the paths among its
values, in its code and in the tables that it reads. fanotify also tells which process opened a
file. Where that is not allowed, as under Docker, inotify tells only that some process did.
"""

import bisect
import collections
import contextlib
import ctypes
import functools
import os
import re
import select
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from materialize.keys.scope import TEXT_SUFFIXES, ReadScope
from materialize.storage.folder import is_ours

# Both interfaces give these the same values.
_MODIFY, _CLOSE_NOWRITE, _OPEN, _OVERFLOW = 0x2, 0x10, 0x20, 0x4000
_WANTED = _MODIFY | _CLOSE_NOWRITE | _OPEN
_IN_ISDIR = 0x40000000
# Closed on exec, not blocking, and events name a folder and an entry in it.
_FAN_FLAGS = 0x1 | 0x2 | 0xC00
_FAN_MARK_ADD, _FAN_EVENT_ON_CHILD, _AT_FDCWD, _AT_SYMLINK_FOLLOW = 0x1, 0x08000000, -100, 0x400
_MOST_HANDLE_BYTES = 128

# The most folders, and the most seconds to look for them. A source that is not known to call a
# native reader may well call none, and is not kept waiting.
_LIMITS, _LIMITS_FOR_ANY_SOURCE = (100_000, 10.0), (5_000, 0.5)
_LONGEST_PATH = 1024
_ANCESTORS = 3
_MOST_TABLES, _MOST_TABLE_BYTES, _MOST_FOLDERS_IN_A_TABLE = 32, 1 << 23, 2_000
_FOLDER_IN_A_CELL = re.compile(rb"""(?<![^\n\t,;"'>=])[^\n\t,;"'<>]*/""")
# Text files in which native code finds the paths of others, such as the tiles of a mosaic.
_INDEXES = (".vrt", ".mhd", ".nhdr", ".m3u8", ".ffconcat", ".mpd")
_NO_DATA = ("node_modules", "__pycache__", "site-packages", "dist-packages")


class Opened(NamedTuple):
    path: str
    # False if another process may have done it.
    is_ours: bool
    was_written: bool
    # Whether it has been closed again, by one that could only read it.
    was_closed: bool


class _Event(NamedTuple):
    # What `watch` returned for its folder.
    folder: object
    name: str
    mask: int
    # None where the kernel does not say.
    is_ours: bool | None


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)


class _Inotify:
    def __init__(self) -> None:
        self.descriptor: int = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, folder: bytes) -> object:
        """None if it cannot."""
        number = _libc().inotify_add_watch(self.descriptor, folder, _WANTED)
        return None if number < 0 else number

    def parse(self, data: bytes) -> Iterator[_Event]:
        at = 0
        while at < len(data):
            number, mask, _, length = struct.unpack_from("iIII", data, at)
            name = data[at + 16 : at + 16 + length].rstrip(b"\0")
            at += 16 + length
            if mask & (_WANTED | _OVERFLOW) and not mask & _IN_ISDIR:
                yield _Event(number, os.fsdecode(name), mask, None)


class _Fanotify:
    def __init__(self) -> None:
        self.descriptor: int = _libc().fanotify_init(_FAN_FLAGS, os.O_RDONLY)

    def watch(self, folder: bytes) -> object:
        """Events name a folder by its file system's id and its handle, which not all have."""
        handle = ctypes.create_string_buffer(struct.pack("I", _MOST_HANDLE_BYTES), 256)
        mount, libc = ctypes.byref(ctypes.c_int()), _libc()
        if libc.name_to_handle_at(_AT_FDCWD, folder, handle, mount, _AT_SYMLINK_FOLLOW):
            return None
        mask = ctypes.c_uint64(_WANTED | _FAN_EVENT_ON_CHILD)
        if libc.fanotify_mark(self.descriptor, _FAN_MARK_ADD, mask, _AT_FDCWD, folder):
            return None
        (length,) = struct.unpack_from("I", handle.raw)
        return struct.pack("Q", os.statvfs(folder).f_fsid) + handle.raw[: 8 + length]

    def parse(self, data: bytes) -> Iterator[_Event]:
        at, pid = 0, os.getpid()
        while at < len(data):
            length, header, mask, _, process = struct.unpack_from("I2xHQii", data, at)
            # After a header of 4 bytes: 8 of the id, 8 that describe the handle, it, and the name.
            info = data[at + header + 4 : at + length]
            at += length
            end = 16 + int.from_bytes(info[8:12], sys.byteorder)
            name = info[end:].partition(b"\0")[0]
            yield _Event(info[:end], os.fsdecode(name), mask, process == pid)


def _channels() -> list[_Fanotify | _Inotify]:
    channels: list[_Fanotify | _Inotify] = []
    for kind in (_Fanotify, _Inotify):
        # Other systems have neither function.
        with contextlib.suppress(AttributeError):
            if (channel := kind()).descriptor >= 0:
                channels.append(channel)
    return channels


class Listener:
    """Hears of the files that are opened in the folders that it has been led to.

    All copies of one source in a process share one.
    """

    def __init__(self, scope: ReadScope) -> None:
        self._scope, self._lock = scope, threading.RLock()
        self._most_folders, self._seconds = _LIMITS if scope.reader else _LIMITS_FOR_ANY_SOURCE
        # Whether some file that the source's text leads to could be opened unheard.
        self.has_gap = False
        # Whether the source has started other processes, whose reads are its own.
        self.has_children = scope.starts_processes
        self._channels = _channels()
        self._poll = select.poll()
        for channel in self._channels:
            self._poll.register(channel.descriptor, select.POLLIN)
        # Each watched folder's names, as they are to begin a file's path.
        self._names: dict[object, list[str]] = {}
        # The links that lead to a file, by its folder and name.
        self._links: dict[tuple[object, str], list[str]] = {}
        self._watches: dict[str, object] = {}
        self._subfolders: dict[str, list[str]] = {}
        self._followed: set[str] = set()
        self._walked: set[str] = set()
        self._tables_read = 0
        # What this process has opened through Python since `heard`, and what the source wrote.
        self._by_python: set[str] = set()
        self._written: set[str] = set()
        self.follow(scope.leads)

    def close(self) -> None:
        with self._lock:
            self._poll = select.poll()
            while self._channels:
                os.close(self._channels.pop().descriptor)

    @property
    def is_deaf(self) -> bool:
        return not self._channels

    def note_output(self, path: str) -> None:
        self._written.add(os.path.abspath(path))

    def note_python(self, path: str) -> None:
        """Python's own calls need no second report, and may be those of any thread."""
        self._by_python.add(os.path.abspath(path))

    def heard(self, *, may_have_idled: bool = False) -> list[Opened]:
        """The files opened since the last call. An idle process fills up with others' events."""
        if not self._poll.poll(0):
            self._by_python.clear()
            return []
        with self._lock:
            masks: dict[tuple[str, bool], int] = collections.defaultdict(int)
            for event in self._events():
                if event.is_ours is False and not self.has_children and event.folder:
                    continue
                if event.folder not in self._names:
                    self.has_gap |= not may_have_idled
                    continue
                paths = [folder + event.name for folder in self._names[event.folder]]
                for path in (*paths, *self._links.get((event.folder, event.name), ())):
                    masks[path, bool(event.is_ours)] |= event.mask
            by_python, self._by_python = self._by_python, set()
        return [
            Opened(path, is_ours, bool(mask & _MODIFY), bool(mask & _CLOSE_NOWRITE))
            for (path, is_ours), mask in masks.items()
            if mask & (_OPEN | _MODIFY)
            and (whole := os.path.abspath(path)) not in by_python
            and whole not in self._written
        ]

    def _events(self) -> Iterator[_Event]:
        for channel in self._channels:
            with contextlib.suppress(BlockingIOError):
                while True:
                    yield from channel.parse(os.read(channel.descriptor, 1 << 16))

    def follow(self, texts: Iterable[str], also_from: tuple[str, ...] = ()) -> None:
        """Listens wherever these could be a path, a pattern or the start of one."""
        with self._lock:
            below: list[str] = []
            for text in texts:
                if len(text) <= _LONGEST_PATH and "\n" not in text and "://" not in text:
                    for path in self._scope.meanings_of(text, also_from):
                        if path.endswith(_INDEXES):
                            self._follow_table(path)
                        below += self._lead(path)
            self._walk(below)

    def follow_file(self, path: str) -> None:
        """For one that Python opens. Its data may lie beside it, or where its text says."""
        if not path.endswith(TEXT_SUFFIXES) or self._tables_read >= _MOST_TABLES:
            if os.path.dirname(path) not in self._subfolders:
                with self._lock:
                    self._walk(self._lead(os.path.normpath(path)))
            return
        self._tables_read += f"table {path}" not in self._followed
        self._follow_table(path)

    def _follow_table(self, path: str) -> None:
        if f"table {path}" in self._followed or not os.path.isfile(path):
            return
        self._followed.add(f"table {path}")
        self.note_python(path)
        cells: dict[bytes, None] = {}
        with contextlib.suppress(OSError), open(path, "rb") as table:
            cells = dict.fromkeys(_FOLDER_IN_A_CELL.findall(table.read(_MOST_TABLE_BYTES)))
        # A line may also be "name /path", or "name: /path".
        named = (one for cell in cells for one in (cell.strip(), cell.split()[-1]))
        folders = list(dict.fromkeys(map(os.fsdecode, named)))
        while len(folders) > _MOST_FOLDERS_IN_A_TABLE and any("/" in one for one in folders):
            folders = list(dict.fromkeys(map(os.path.dirname, folders)))
        beside = os.path.dirname(path) or "."
        self.follow([beside, *folders[:_MOST_FOLDERS_IN_A_TABLE]], also_from=(beside,))

    def _lead(self, path: str) -> list[str]:
        """Watches the nearest folder on a path. Returns those to be watched with all below them."""
        if path in self._followed:
            return []
        self._followed.add(path)
        folder, name = path, ""
        while not os.path.isdir(folder or "."):
            folder, name = os.path.split(folder)
        if not self._scope.may_hold_data(folder):
            return []
        subfolders = self._list(folder, time.monotonic() + self._seconds)
        # "case_" and "case_*/a.nii" lead to `case_1`, and "slide.mrxs" to `slide`.
        start = re.split(r"[.*?{%\[]", name)[0]
        first, stop = (bisect.bisect_left(subfolders, start + end) for end in ("", "\U0010ffff"))
        is_suffix = name.startswith(".")
        below = [] if is_suffix else [os.path.join(folder, one) for one in subfolders[first:stop]]
        return below + self._named_near(folder)

    def _named_near(self, folder: str) -> list[str]:
        """For code such as `path.replace("images", "labels")`."""
        found: list[str] = []
        for _ in range(_ANCESTORS):
            folder = os.path.dirname(folder)
            if folder in ("", "/") or f"near {folder}" in self._followed:
                break
            self._followed.add(f"near {folder}")
            found += filter(os.path.isdir, (f"{folder}/{word}" for word in self._scope.words))
        return found

    def _walk(self, tops: list[str]) -> None:
        waiting, deadline = collections.deque(tops), time.monotonic() + self._seconds
        while waiting:
            folder = waiting.popleft()
            if folder in self._walked or not self._scope.may_hold_data(folder):
                continue
            if time.monotonic() > deadline:
                self.has_gap = True
                return
            self._walked.add(folder)
            waiting += (os.path.join(folder, name) for name in self._list(folder, deadline))

    def _list(self, folder: str, deadline: float) -> list[str]:
        """Watches one folder, and what its links lead to. Returns its subfolders' names, sorted."""
        if folder in self._subfolders:
            return self._subfolders[folder]
        subfolders = self._subfolders[folder] = []
        if (watch := self._watch(folder)) is None:
            return subfolders
        self._names[watch].append(os.path.join(folder, ""))
        indexes = []
        with contextlib.suppress(OSError), os.scandir(folder or ".") as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    self.has_gap = True
                    break
                if entry.name.endswith(_INDEXES):
                    indexes.append(entry.name)
                if entry.is_file(follow_symlinks=False) or entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    if not _is_passed_over(entry):
                        subfolders.append(entry.name)
                elif entry.is_symlink():
                    self._watch_target(os.path.join(folder, entry.name))
        subfolders.sort()
        for index in sorted(indexes)[:_MOST_TABLES]:
            self._follow_table(os.path.join(folder, index))
        return subfolders

    def _watch_target(self, link: str) -> None:
        """The kernel tells only the folder in which the file itself lies."""
        folder, name = os.path.split(os.path.realpath(link))
        if (watch := self._watch(folder)) is not None:
            self._links.setdefault((watch, name), []).append(link)

    def _watch(self, folder: str) -> object:
        if folder not in self._watches:
            name = os.fsencode(folder or ".")
            channels = self._channels if len(self._watches) < self._most_folders else []
            made = (channel.watch(name) for channel in channels)
            self._watches[folder] = watch = next((one for one in made if one is not None), None)
            if watch is None:
                self.has_gap |= os.access(name, os.X_OK)
            else:
                self._names.setdefault(watch, [])
        return self._watches[folder]


def _is_passed_over(folder: os.DirEntry[str]) -> bool:
    if folder.name in _NO_DATA or is_ours(folder.name):
        return True
    # A link to a folder above it would lead round in a circle.
    above = os.path.realpath(os.path.dirname(folder.path)) if folder.is_symlink() else None
    return above is not None and f"{above}/".startswith(os.path.join(os.path.realpath(folder), ""))
