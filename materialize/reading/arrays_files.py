"""Two ways to read ranges of a block's files for NumPy. Neither keeps a file open."""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from materialize.errors import CorruptCacheError
from materialize.storage.block import REMEDY, Span

# Where to start in a file, and the buffer to fill from there.
Read = tuple[int, memoryview]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
# A process may have some 65,000 mappings in all.
_MOST_MAPPED_FILES = 4096
_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Where a group's limit is, in the second and the first version of control groups.
_MEMORY_LIMITS = (("", "memory.max"), ("memory", "memory.limit_in_bytes"))


def damaged(span: Span, name: str, what: str) -> CorruptCacheError:
    return CorruptCacheError(f"{span.url(name)} {what}. {REMEDY}")


class Files(Protocol):
    def fill(self, span: Span, name: str, reads: Iterable[Read]) -> Iterator[memoryview]:
        """Yields each buffer as soon as it is full, so that it is checked from the CPU's cache."""


class OpenedFiles:
    """Opens a file for each call. It reads from the disk no more than is asked for."""

    def fill(self, span: Span, name: str, reads: Iterable[Read]) -> Iterator[memoryview]:
        fill = _fill_local if span.store.is_local else _fill_remote
        try:
            yield from fill(span, name, reads)
        except FileNotFoundError:
            raise damaged(span, name, "is missing") from None


def _fill_local(span: Span, name: str, reads: Iterable[Read]) -> Iterator[memoryview]:
    descriptor = os.open(span.url(name), os.O_RDONLY)
    try:
        for start, buffer in reads:
            if os.preadv(descriptor, [buffer], start) != len(buffer):
                raise damaged(span, name, "is cut short")
            yield buffer
    finally:
        os.close(descriptor)


def _fill_remote(span: Span, name: str, reads: Iterable[Read]) -> Iterator[memoryview]:
    with span.store.open(name) as file:
        for start, buffer in reads:
            file.seek(start)
            data = file.read(len(buffer))
            if len(data) != len(buffer):
                raise damaged(span, name, "is cut short")
            buffer[:] = data
            yield buffer


class _Mapping(NamedTuple):
    # The file's inode and size.
    identity: tuple[int, int]
    memory: memoryview


class MappedFiles:
    """Maps each file once, which spares a system call for each value."""

    def __init__(self) -> None:
        self._mappings: dict[str, _Mapping] = {}

    def fill(self, span: Span, name: str, reads: Iterable[Read]) -> Iterator[memoryview]:
        path = span.url(name)
        try:
            # Touching a mapped file past its end kills the process, so its size is looked at first.
            stat = os.stat(path)
            mapping = self._mappings.get(path)
            if mapping is None or mapping.identity != (stat.st_ino, stat.st_size):
                mapping = self._mappings[path] = _map(path)
        except FileNotFoundError:
            raise damaged(span, name, "is missing") from None
        memory = mapping.memory
        for start, buffer in reads:
            try:
                buffer[:] = memory[start : start + len(buffer)]
            except ValueError:
                raise damaged(span, name, "is cut short") from None
            yield buffer


def _map(path: str) -> _Mapping:
    """Python's own mmap would keep a file descriptor, of which a process may have only 1,024."""
    with open(path, "rb") as file:
        stat = os.fstat(file.fileno())
        size = stat.st_size
        if not size:
            return _Mapping((stat.st_ino, 0), memoryview(b""))
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    content = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit, when a loader's thread may still be reading.
    weakref.finalize(content, _libc.munmap, address, size).atexit = False
    return _Mapping((stat.st_ino, size), memoryview(content).cast("B").toreadonly())


def files_for_many_reads(spans: list[Span]) -> Files:
    """Maps a cache only if it fits in memory.

    Each touch of a page that is not in memory reads far ahead on the disk. In a larger cache,
    those pages would be dropped again before their samples had their turn.
    """
    if not all(span.store.is_local for span in spans):
        return OpenedFiles()
    sizes = {span.url(name): file.size for span in spans for name, file in span.block.files.items()}
    fits = sum(sizes.values()) <= memory_bytes() // 2 and len(sizes) <= _MOST_MAPPED_FILES
    return MappedFiles() if fits else OpenedFiles()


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
