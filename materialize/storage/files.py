"""Local files and folders: writing them safely, sharing them, and the disk that they are on.

A file appears in one way: whole, under its final name, or not at all.
"""

import contextlib
import errno
import os
import re
import shlex
import stat
import threading
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import google_crc32c

from materialize.errors import MaterializeError, UsageError

TEMPORARY = "materialize-tmp-"
# Files of samples are padded to a multiple of this, so that they can be mapped as whole lines.
LINE = 64
COPY_BYTES = 1 << 20
_HUGE_PAGE = 2 << 20
_FLUSH_SECONDS = 0.1


def temporary_name() -> str:
    return TEMPORARY + uuid.uuid4().hex


def is_gone(error: OSError) -> bool:
    """NFS has its own error for a file that another host has deleted."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_gone(error):
            raise


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` when the block ends without an error."""
    temporary = path.with_name(temporary_name())
    try:
        with temporary.open("wb") as file:
            yield file
        if durable:
            sync(temporary)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync(path.parent)


@contextlib.contextmanager
def flushing_meanwhile(paths: Collection[Path]) -> Iterator[None]:
    """Keeps the disk busy while files are written, and leaves them flushed."""
    written, failures = threading.Event(), []

    def flush() -> None:
        try:
            while not written.wait(_FLUSH_SECONDS):
                for path in paths:
                    sync(path)
        except OSError as error:
            # The kernel reports a failed write once, so the last flush would not.
            failures.append(error)

    # Not an executor, which refuses work once the interpreter has begun to exit.
    thread = threading.Thread(target=flush, daemon=True)
    thread.start()
    try:
        yield
    finally:
        written.set()
        thread.join()
    if failures:
        raise failures[0]
    for path in paths:
        sync(path)


class Appender:
    """Writes a run of a file in whole huge pages.

    The kernel then caches it in such pages, and reading it through a map takes half the time.
    """

    def __init__(self, file: IO[bytes], start: int = 0) -> None:
        self.end = self._written = start
        self._file, self._held = file, bytearray()

    def append(self, data: bytes | memoryview) -> None:
        self._held += data
        self.end += len(data)
        if self.end % _HUGE_PAGE < len(self._held):
            self.flush(len(self._held) - self.end % _HUGE_PAGE)

    def flush(self, size: int | None = None) -> None:
        self._file.seek(self._written)
        self._written += self._file.write(memoryview(self._held)[:size])
        del self._held[:size]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def checksum(file: IO[bytes]) -> int:
    """The CRC-32C of the rest of a file."""
    value = 0
    while piece := file.read(COPY_BYTES):
        value = google_crc32c.extend(value, piece)
    return value


class NotWritableError(MaterializeError, PermissionError):
    """This user may not change a folder."""


def is_refusal(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno == errno.EROFS


def not_writable(folder: Path) -> NotWritableError:
    if os.statvfs(folder).f_flag & os.ST_RDONLY:
        return NotWritableError(
            f"{folder} is on a file system that is mounted read-only, so a cache there can be "
            "read but not changed. Mount it for writing, or give another path."
        )
    return NotWritableError(
        f"This user may not write in {folder}. To share it with a group, have its owner run "
        f"`chmod -R g+rwX,-t {shlex.quote(str(folder))}`, and set `umask 002` before making new "
        "caches. Or give another path."
    )


def check_writable(folder: Path) -> None:
    """Raises if the folder exists and this user may not add files to it."""
    if folder.is_dir() and not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        raise not_writable(folder)


def check_replaceable(path: Path) -> None:
    """In a sticky folder, such as /tmp, only its owner may replace a file."""
    with contextlib.suppress(FileNotFoundError):
        folder = path.parent.stat()
        owners = (0, folder.st_uid, path.lstat().st_uid)
        if folder.st_mode & stat.S_ISVTX and os.geteuid() not in owners:
            raise not_writable(path.parent)


def make_folder(folder: Path) -> None:
    """Makes a folder and its parents, as the umask says."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        if not os.path.islink(error.filename):
            raise
        # Making its target could fill the local disk in place of one that is not mounted.
        raise UsageError(
            f"{error.filename} is a link to {os.readlink(error.filename)}, which does not exist. "
            "Make or mount that folder, or give another path."
        ) from None
    except OSError as error:
        if not is_refusal(error):
            raise
        raise not_writable(Path(error.filename).parent) from None


def make_shared_folder(folder: Path) -> None:
    """Makes a folder that whoever may write in its parent may write in too, whatever the umask."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        share_like(folder, folder.parent.stat().st_mode)
    check_writable(folder)


def share_like(path: Path | int, mode: int) -> None:
    """Adds the permissions of `mode` to a path or an open file of this user's."""
    # Some file systems have no modes, and a file may be another user's.
    with contextlib.suppress(OSError):
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode | mode) & ~stat.S_ISVTX)


MOUNT_TABLE = Path("/proc/self/mounts")
# Not `fuseblk`, which is a disk of this machine.
_FUSE = r"fuse(\..*)?"
_SHARED = re.compile(
    rf"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|wekafs|panfs|gfs2|ocfs2|afs|9p|virtiofs|{_FUSE}"
)
_STACKED = re.compile(rf"overlay|aufs|fuseblk|{_FUSE}")


def is_on_shared_storage(folder: Path) -> bool:
    """Whether other hosts can change the folder."""
    return bool(_SHARED.fullmatch(_kind_of_mount(folder)))


def is_on_stacked_storage(folder: Path) -> bool:
    """Whether a mapping there may be of another file, in a file system underneath."""
    return bool(_STACKED.fullmatch(_kind_of_mount(folder)))


def _kind_of_mount(folder: Path) -> str:
    """Empty on a system that has no table of mounts, such as macOS."""
    if not MOUNT_TABLE.exists():
        return ""
    folder = folder.resolve()
    kind, depth = "", 0
    for line in MOUNT_TABLE.read_text(errors="surrogateescape").split("\n")[:-1]:
        _, escaped, mount_kind, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped))
        # The deepest mount counts, and of two at one place, the later.
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            kind, depth = mount_kind, len(point.parts)
    return kind
