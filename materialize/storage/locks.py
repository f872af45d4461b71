"""The writers' lock, and the readers' pins, which keep files in place.

Both are locks that die with their process. A pin never waits, and a file system without locks
does without pins.
"""

import contextlib
import errno
import fcntl
import functools
import itertools
import mmap
import os
import struct
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from materialize.storage.access import MAP_FAILED, libc
from materialize.storage.block import Span
from materialize.storage.files import (
    check_writable,
    is_gone,
    is_on_stacked_storage,
    is_refusal,
    make_folder,
    not_writable,
    share_like,
)

_held: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    for file in list(_held):
        file.close()


# A process that the source forks would otherwise keep the lock after its parent is killed.
os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextlib.contextmanager
def exclusive(path: Path, while_waiting: Callable[[], None] | None) -> Iterator[None]:
    """Holds the lock at `path`. Without `while_waiting`, raises `BlockingIOError` if it is held."""
    while True:
        make_folder(path.parent)
        with _opened(path) as file:
            try:
                is_locked = _lock(file, path)
            except BlockingIOError:
                if not while_waiting:
                    raise
                while_waiting()
                time.sleep(0.1)
                continue
            # The holder deletes the file as it leaves, so this may be a lock on a deleted file.
            if is_locked and _is_still_at(file, path):
                check_writable(path.parent)
                _held.add(file)
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                return


def _opened(path: Path) -> IO[bytes]:
    try:
        file = path.open("ab")
    except OSError as error:
        if not is_refusal(error):
            raise
        try:
            # Another user's file can still be waited on.
            return path.open("rb")
        except (PermissionError, FileNotFoundError):
            check_writable(path.parent)
            if path.exists():
                raise not_writable(path.parent) from None
            # Its holder has just left.
            file = path.open("ab")
    # NFS gives this lock only to those who may write the file.
    share_like(file.fileno(), path.parent.stat().st_mode & 0o666)
    return file


def _lock(file: IO[bytes], path: Path) -> bool:
    """Returns False if another NFS host has just deleted the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EBADF:
            raise not_writable(path.parent) from None
        if error.errno == errno.ESTALE:
            return False
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise OSError(
                error.errno,
                f"The file system of {path.parent} has no locks, so two builds could mix their "
                "files. Mount it with locking, or build elsewhere and copy the folder in.",
            ) from None
        raise
    return True


def _is_still_at(file: IO[bytes], path: Path) -> bool:
    """The count of links cannot tell: NFS keeps a deleted file that is open under another name."""
    # Opening the folder makes an NFS client check the names that it remembers.
    try:
        os.scandir(path.parent).close()
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        if is_gone(error):
            return False
        raise


# A process may have only 1,024 descriptors. Past the first number, only folders get one.
_MOST_OPEN_TABLES, _MOST_OPEN_LOCKS = 128, 384
_MOST_READER_LOCKS = 256
# Linux's `struct flock`: the kind, whence, start, length and process.
_RANGE_LOCK = struct.Struct("hhqqi4x")
_RANGE_BYTES = 1 << 30


class Pin:
    """While this lives, extending or pruning the cache leaves the files of these spans in place.

    Extending rewrites the last shard under a new name, and a dataset opens its files by name for
    every iteration.
    """

    def __init__(self, spans: list[Span]) -> None:
        # The last shards come first, so that they get the locks that every release sees.
        tables = dict.fromkeys(Path(span.url(span.block.table)) for span in reversed(spans))
        is_stacked = functools.cache(is_on_stacked_storage)
        self._locks = []
        for table in tables:
            with contextlib.suppress(OSError):
                self._locks.append(_locked(table, is_stacked(table.parent)))


class _MappedLock:
    """A shared lock that takes no file descriptor.

    A lock lasts as long as its open file, and a mapping keeps that open after `close`. Python's own
    mmap would keep a descriptor too.
    """

    def __init__(self, descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        address = libc.mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == MAP_FAILED:
            raise OSError("The file cannot be mapped.")
        weakref.finalize(self, libc.munmap, address, 1)


class _OpenLock:
    """A shared lock on a file or a folder, which keeps a descriptor."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        _open_locks.add(self)


class _Mark:
    """Stands for a lock on a file: a lock on one byte of its folder, in the range of its name.

    All the marks in a folder share one descriptor. Release 0.2 sees only the lock on the folder.
    """

    def __init__(self, path: Path) -> None:
        identity = _identity(path.parent)
        folder = _locks.get(identity)
        if folder is None and len(_open_locks) >= _MOST_OPEN_LOCKS:
            raise OSError("No descriptor can be spared.")
        folder = _locks.setdefault(identity, folder or _OpenLock(path.parent))
        # A byte of its own, so that the end of an earlier mark cannot undo this one.
        byte = _range_of(path.name) + next(_mark_numbers) % _RANGE_BYTES
        _set_byte(folder, byte, fcntl.F_RDLCK, os.getpid())
        weakref.finalize(self, _set_byte, folder, byte, fcntl.F_UNLCK, os.getpid()).atexit = False


class ReaderMark:
    """Says that a snapshot is open, to whoever updates its folder on this machine.

    It is no pin: it stops neither `prune` nor the same samples' move into other files.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                key = (*_identity(folder), name)
                self._lock = _reader_locks.get(key) or _ReaderLock(folder, name)
                _reader_locks[key] = self._lock

    def __reduce__(self) -> tuple[Any, ...]:
        return ReaderMark, (self._folder, self._name)


class _ReaderLock:
    """It ends when its descriptor is closed, here and in every forked process."""

    def __init__(self, folder: Path, name: str) -> None:
        if len(_reader_locks) >= _MOST_READER_LOCKS:
            raise OSError("No descriptor can be spared.")
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        request = _RANGE_LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, _range_of(name), 1, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


_reader_locks: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()
# All the pins of a file share one lock, since mappings are limited too.
_locks: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()
_open_locks: weakref.WeakSet[_OpenLock] = weakref.WeakSet()
_mark_numbers = itertools.count()


def _locked(path: Path, is_stacked: bool) -> object:
    identity = _identity(path)
    return _locks.setdefault(identity, _locks.get(identity) or _new_lock(path, is_stacked))


def _new_lock(path: Path, is_stacked: bool) -> object:
    if not is_stacked:
        with path.open("rb") as file:
            return _MappedLock(file.fileno())
    # On overlayfs, a mapping keeps open the file underneath, and not the one that is locked.
    return _OpenLock(path) if len(_open_locks) < _MOST_OPEN_TABLES else _Mark(path)


def _identity(path: Path) -> tuple[object, ...]:
    """A mark holds for one name of a file, and only for as long as the process that set it says."""
    stat = path.stat()
    return os.getpid(), path, stat.st_dev, stat.st_ino


def _range_of(name: str) -> int:
    return zlib.crc32(os.fsencode(name)) * _RANGE_BYTES


def _set_byte(folder: _OpenLock, byte: int, kind: int, owner: int) -> None:
    # A forked process shares its parent's locks, and must not release them.
    if os.getpid() == owner:
        request = _RANGE_LOCK.pack(kind, os.SEEK_SET, byte, 1, 0)
        fcntl.fcntl(folder.descriptor, fcntl.F_OFD_SETLK, request)


def is_marked(folder: Path, name: str) -> bool:
    """Whether any process has a mark for this name, of a file or of a snapshot."""
    if sys.platform != "linux":
        return False
    request = _RANGE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _range_of(name), _RANGE_BYTES, 0)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        kind, *_ = _RANGE_LOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, request))
    finally:
        os.close(descriptor)
    return bool(kind != fcntl.F_UNLCK)


class FolderPin:
    """While this lives, `prune` leaves the cache alone. Its builder may still replace any file."""

    def __init__(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            self._lock = _OpenLock(folder)


def is_pinned(path: Path) -> bool:
    """Whether any process holds a lock on this file or folder."""
    # NFS gives an exclusive lock only on a file that is open for writing. A local disk gives it on
    # any, such as a folder or another user's file.
    mode = os.O_RDWR if path.is_file() and os.access(path, os.W_OK) else os.O_RDONLY
    try:
        descriptor = os.open(path, mode)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
        return is_marked(path.parent, path.name)
    except OSError as error:
        return isinstance(error, BlockingIOError)
