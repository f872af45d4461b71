"""The place that a path or URL names: opening it, and staging for it.

Object stores have no locks or renames, so a remote cache is written in a local staging folder.
"""

import contextlib
import errno
import hashlib
import importlib.util
import os
import re
import stat
import sys
from pathlib import Path

import platformdirs

from materialize.errors import UsageError
from materialize.storage import clouds
from materialize.storage.folder import Folder
from materialize.storage.manifest import MANIFEST
from materialize.storage.objects import ObjectStore
from materialize.storage.packed import PackedStore, laid_out
from materialize.storage.stores import (
    FsspecStore,
    LocalStore,
    Store,
    TensorFlowStore,
    tensorflow_reads,
)

PathLike = str | os.PathLike[str]


def open_store(path: PathLike, *, for_copy: bool = False) -> Store:
    """Opens a folder or URL. No graph reads a copy's folder, so that may have any name."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"path must be the name of a folder, got {path!r}.")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" in text:
        url = text.rstrip("/")
        _check_utf8(url)
        if url.startswith(("gs://", "gcs://")):
            return PackedStore(_store_at("gs://" + url.split("://", 1)[1]))
        return laid_out(_store_at(url))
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


def _store_at(url: str) -> Store:
    scheme, _, path = url.partition("://")
    # obstore cannot spell such a name, which a bucket takes literally.
    is_plain = not {"", ".", ".."} & {*path.split("/")}
    if scheme in clouds.SCHEMES and is_plain and not _is_set_up_for_fsspec(scheme):
        return ObjectStore(url)
    # Only a program that has imported TensorFlow can have given it another file system.
    if scheme in ("gs", "ram") or ("tensorflow" in sys.modules and tensorflow_reads(url)):
        return TensorFlowStore(url)
    return FsspecStore(url)


def _is_set_up_for_fsspec(scheme: str) -> bool:
    """Whether the user has a driver of fsspec's, and settings that only it would follow."""
    driver = {"gs": "", "s3": "s3fs", "s3a": "s3fs"}.get(scheme, "adlfs")
    if not driver or not importlib.util.find_spec(driver):
        return False
    from fsspec.config import conf

    if driver == "s3fs":
        return bool(conf.get("s3") or conf.get("s3a"))
    # Without a key, adlfs has many more ways to sign in.
    return bool(conf.get("abfs") or conf.get("az")) or "AZURE_STORAGE_ACCOUNT_KEY" not in os.environ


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


def is_staging_folder(path: Path) -> bool:
    return bool(re.fullmatch("staging-[0-9a-f]{16}", path.name))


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
