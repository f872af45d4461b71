"""The writers' lock. It is an `flock`, which dies with its process."""

import contextlib
import errno
import fcntl
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from materialize.storage.files import is_gone
from materialize.storage.permissions import (
    check_writable,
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
