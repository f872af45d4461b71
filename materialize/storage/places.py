"""The place that a path or URL names: opening it, and staging for it.

Object stores have no locks or renames, so a remote cache is written in a local staging folder.
"""

import contextlib
import errno
import hashlib
import os
import stat
from pathlib import Path

import platformdirs

from materialize.errors import UsageError
from materialize.storage.folder import Folder
from materialize.storage.manifest import MANIFEST
from materialize.storage.packed import PackedStore, laid_out
from materialize.storage.stores import (
    FsspecStore,
    LocalStore,
    Store,
    TensorFlowStore,
)

PathLike = str | os.PathLike[str]


def open_store(path: PathLike, *, for_copy: bool = False) -> Store:
    """Opens a folder or URL. Only a copy goes through fsspec, which a graph cannot use."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"path must be the name of a folder, got {path!r}.")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" in text:
        url = text.rstrip("/")
        _check_utf8(url)
        # TensorFlow reads Google's store itself, with no driver to install.
        if url.startswith(("gs://", "gcs://")):
            return PackedStore(TensorFlowStore("gs://" + url.split("://", 1)[1]))
        return (
            laid_out(FsspecStore(url)) if for_copy and url[:4] != "ram:" else TensorFlowStore(url)
        )
    if text.startswith(("gs:/", "s3:/", "ram:/")):
        raise UsageError(
            f"{text!r} looks like a URL that lost a slash, as it does in pathlib. "
            f"Pass it as a str: {text.replace(':/', '://', 1)!r}."
        )
    folder = _absolute(text)
    if not for_copy:
        _check_utf8(str(folder))
    _check_could_be_folder(folder)
    return laid_out(LocalStore(folder))


def _absolute(text: str) -> Path:
    """Leaves no `..`: TensorFlow cancels it against the name before it, even that of a link."""
    parts = Path(text).expanduser().absolute().parts
    if ".." not in parts:
        return Path(*parts)
    after_last = len(parts) - parts[::-1].index("..")
    return Path(os.path.realpath(Path(*parts[:after_last])), *parts[after_last:])


def _check_utf8(path: str) -> None:
    with contextlib.suppress(UnicodeError):
        if os.fsencode(path) == path.encode():
            return
    raise UsageError(
        f"The path {path!a} is not UTF-8, so TensorFlow cannot open it. "
        "Rename the folder, or give a link to it that has a plain name."
    )


def _check_could_be_folder(folder: Path) -> None:
    try:
        is_folder = stat.S_ISDIR(folder.stat().st_mode)
    except NotADirectoryError:
        is_folder = False
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise UsageError(
                f"{folder} cannot be used: {error.strerror}. Give another path."
            ) from None
        # It does not exist yet, or whatever opens it will say what is wrong.
        return
    if not is_folder:
        raise UsageError(f"{folder} is a file, or lies under one. Give a cache's own folder.")


def default_root() -> Path:
    root = os.environ.get("MATERIALIZE_CACHE_DIR") or platformdirs.user_cache_dir("materialize")
    return _absolute(root)


def staging_folder(store: Store) -> Folder:
    name = hashlib.sha256(store.url.encode()).hexdigest()[:16]
    return Folder(default_root() / f"staging-{name}")


def empty(staging: Folder) -> None:
    """The caller holds its lock."""
    staging.remove(MANIFEST)
    staging.clear_journal()
    staging.collect()


def remove_if_empty(staging: Folder) -> None:
    # Another process may already be using it again.
    with contextlib.suppress(OSError):
        staging.path.rmdir()


def same_place(one: Store, other: Store) -> bool:
    return one.identity == other.identity
