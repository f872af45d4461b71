"""Three ways to copy ranges of a store's files into buffers, and when mapping is the best."""

import contextlib
import ctypes
import io
import mmap
import os
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from materialize.storage.stores import Store

# Fills a buffer from a place in a file. Returns False if the file ends first.
Fill = Callable[[int, memoryview], bool]

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
MAP_FAILED = ctypes.c_void_p(-1).value
# A process may have some 65,000 mappings in all.
_MOST_MAPPED_FILES = 4096
_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Where a group's limit is, in the second and the first version of control groups.
_MEMORY_LIMITS = (("", "memory.max"), ("memory", "memory.limit_in_bytes"))


class Files(Protocol):
    def open(self, store: Store, name: str) -> Fill:
        """Raises `FileNotFoundError` if there is no such file."""

    def close(self) -> None: ...


class LocalFiles:
    """Those of one folder. It reads from the disk no more than is asked for."""

    def __init__(self) -> None:
        self._files: dict[str, io.FileIO] = {}
        self._elsewhere = RemoteFiles()

    def open(self, store: Store, name: str) -> Fill:
        if name not in self._files:
            try:
                self._files[name] = io.FileIO(f"{store.url}/{name}")
            except FileNotFoundError:
                # A staging folder shows files that lie in a bucket.
                return self._elsewhere.open(store, name)
        descriptor = self._files[name].fileno()
        return lambda start, buffer: os.preadv(descriptor, [buffer], start) == len(buffer)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
        self._elsewhere.close()


class RemoteFiles:
    """Those of one store that is not a local folder."""

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._stack = contextlib.ExitStack()

    def open(self, store: Store, name: str) -> Fill:
        if name not in self._files:
            self._files[name] = self._stack.enter_context(store.open(name))
        file = self._files[name]

        def fill(start: int, buffer: memoryview) -> bool:
            try:
                file.seek(start)
                data = file.read(len(buffer))
            except FileNotFoundError:
                # An object that is open can still be deleted.
                return False
            buffer[: len(data)] = data
            return len(data) == len(buffer)

        return fill

    def close(self) -> None:
        self._files.clear()
        self._stack.close()


class _Mapping(NamedTuple):
    # The file's inode and size.
    identity: tuple[int, int]
    memory: memoryview

    def fill(self, start: int, buffer: memoryview) -> bool:
        try:
            buffer[:] = self.memory[start : start + len(buffer)]
        except ValueError:
            return False
        return True


class MappedFiles:
    """Maps each file once, which spares a system call for each value. Threads may share it."""

    def __init__(self) -> None:
        self._mappings: dict[str, _Mapping] = {}

    def open(self, store: Store, name: str) -> Fill:
        return self._mapping(store, name).fill

    def memory(self, store: Store, name: str) -> memoryview:
        """All of the file. Ask again for each read."""
        return self._mapping(store, name).memory

    def _mapping(self, store: Store, name: str) -> _Mapping:
        path = f"{store.url}/{name}"
        # Touching a mapped file past its end kills the process, so its size is looked at first.
        stat = os.stat(path)
        mapping = self._mappings.get(path)
        if mapping is None or mapping.identity != (stat.st_ino, stat.st_size):
            mapping = self._mappings[path] = _map(path)
        return mapping

    def close(self) -> None:
        """The mappings hold no descriptor, and stay for the next reader."""


def _map(path: str) -> _Mapping:
    """Python's own mmap would keep a file descriptor, of which a process may have only 1,024."""
    with open(path, "rb") as file:
        stat = os.fstat(file.fileno())
        size = stat.st_size
        if not size:
            return _Mapping((stat.st_ino, 0), memoryview(b""))
        address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    content = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit, when a loader's thread may still be reading.
    weakref.finalize(content, libc.munmap, address, size).atexit = False
    return _Mapping((stat.st_ino, size), memoryview(content).cast("B").toreadonly())


def are_worth_mapping(sizes: Collection[int]) -> bool:
    """Only if files of these sizes fit in memory.

    Each touch of a page that is not in memory reads far ahead on the disk. In a larger cache,
    those pages would be dropped again before their samples had their turn.
    """
    return sum(sizes) <= memory_bytes() // 2 and len(sizes) <= _MOST_MAPPED_FILES


def memory_bytes() -> int:
    """The most that the page cache could hold, within the limit of a container or a job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for group in _own_groups():
        for root, name in _MEMORY_LIMITS:
            # Without a limit, the file is missing or says "max".
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((_CONTROL_GROUPS / root / group / name).read_text()))
    return min(limits)


def _own_groups() -> set[Path]:
    """This process's control groups, and those above them. A container sees its own as the top."""
    groups = {Path()}
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(path.lstrip("/"))
                groups.update([group, *group.parents])
    return groups
