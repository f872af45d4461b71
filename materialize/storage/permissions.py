"""Folders that several users share, and what to say to one who may not write there."""

import contextlib
import errno
import os
import shlex
import stat
from pathlib import Path

from materialize.errors import MaterializeError, UsageError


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
