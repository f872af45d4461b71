"""Stores of bytes: a local folder, one of TensorFlow's file systems, or one of fsspec's.

`objects.py` has the one for buckets. A store knows nothing of caches. `packed.py` lays one out over
any store, and `places.py` opens the store that a path names.
"""

import collections
import contextlib
import io
import itertools
import os
import re
import shutil
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar, cast

from materialize.errors import MaterializeError, UsageError
from materialize.storage.files import COPY_BYTES, is_gone, replacing, temporary_name, unless_gone

_MOST_READ_AHEAD = 16 << 20


class Store(Protocol):
    """A folder of named bytes. Every failure is an `OSError`."""

    url: str
    # Whether its files lie whole in a folder of this machine, where they can be mapped and locked.
    is_local: bool

    @property
    def identity(self) -> str:
        """The same for every way to spell this place."""

    def sizes(self) -> Mapping[str, int]:
        """The size of each entry, by name. A folder that does not exist is empty.

        The names cost one listing. In a bucket, each size that is looked up costs a request.
        """

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]: ...

    def read(self, name: str) -> bytes:
        """A whole file, in one request."""

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """In one request. It is shorter if the file ends first."""

    def put(self, name: str, content: IO[bytes]) -> None:
        """Writes a file, which appears whole or not at all. Threads may do so side by side."""

    def remove(self, name: str) -> None: ...

    def subfolder(self, name: str) -> "Store": ...


def range_of(store: Store, name: str, start: int, stop: int) -> bytes:
    """`read_range`, for a store whose files cost little to open."""
    with store.open(name) as file:
        file.seek(start)
        return file.read(max(0, stop - start))


def request_ranges(size: int, step: int) -> list[tuple[int, int]]:
    """The last asks for a byte more, which shows if the file is too long."""
    return [*itertools.pairwise([0, *range(step, size, step), size + 1])]


def ranged_file(fetch: Callable[[int, int], tuple[bytes, int]]) -> IO[bytes]:
    """`fetch` gives the bytes of a range, and where the file ends at the latest."""
    return cast("IO[bytes]", _RangedFile(fetch))


class _RangedFile(io.BufferedIOBase):
    """Fetches only what a read asks for, and ever more while one read follows another."""

    def __init__(self, fetch: Callable[[int, int], tuple[bytes, int]]) -> None:
        self._fetch, self._position, self._end = fetch, 0, 1 << 62
        self._start, self._held, self._ahead = 0, b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self._fetch(0, 1)[1]
        elif whence == io.SEEK_CUR:
            offset += self._position
        self._position, self._ahead = offset, 0
        return offset

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._end if size is None or size < 0 else min(start + size, self._end)
        if start >= stop:
            return b""
        if start < self._start or stop > self._start + len(self._held):
            self._held, self._end = self._fetch(start, max(stop, start + self._ahead))
            self._start, self._ahead = start, min(4 * len(self._held), _MOST_READ_AHEAD)
        data = self._held[start - self._start : stop - self._start]
        self._position += len(data)
        return data


class LazySizes(Mapping[str, int]):
    def __init__(self, names: Iterable[str], size_of: Callable[[str], int]) -> None:
        self._names, self._size_of = dict.fromkeys(names), size_of

    def __getitem__(self, name: str) -> int:
        if name in self._names:
            # It may have been deleted since it was listed.
            with contextlib.suppress(FileNotFoundError):
                return self._size_of(name)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


# NFS and FUSE rename a file that is deleted while it is open, and remove it once it is closed.
_DELETED_BUT_OPEN = re.compile(r"\.(nfs|fuse_hidden)[0-9a-fA-F]+")


class LocalStore:
    is_local = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = str(path)

    @property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    def subfolder(self, name: str) -> "LocalStore":
        return LocalStore(self.path / name)

    def sizes(self) -> dict[str, int]:
        sizes = {}
        with unless_gone():
            for name in os.listdir(self.path):
                if _DELETED_BUT_OPEN.fullmatch(name):
                    continue
                try:
                    sizes[name] = (self.path / name).stat().st_size
                except OSError as error:
                    if not is_gone(error):
                        raise
        return sizes

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return range_of(self, name, start, stop)

    def put(self, name: str, content: IO[bytes]) -> None:
        with replacing(self.path / name) as file:
            shutil.copyfileobj(content, file, COPY_BYTES)

    def remove(self, name: str) -> None:
        with unless_gone():
            (self.path / name).unlink()


# TensorFlow's gs:// client zeroes and fills a block of up to 512 MiB for any smaller read. A larger
# one goes straight to the caller's buffer, of which only the part that the object fills is touched.
WHOLE_OBJECT_BUFFER = 513 << 20
# Up to this size, an object is held in memory and written under its own name.
_DIRECT_WRITE_BYTES = 32 << 20


def tensorflow_reads(url: str) -> bool:
    import tensorflow as tf

    scheme, is_url, _ = url.partition("://")
    return not is_url or scheme in tf.io.gfile.get_registered_schemes()


class TensorFlowStore:
    is_local = False

    def __init__(self, url: str) -> None:
        self.url = self.identity = url

    @contextlib.contextmanager
    def _gfile(self) -> Iterator[Any]:
        import tensorflow as tf

        try:
            yield tf.io.gfile
        except tf.errors.NotFoundError as error:
            raise FileNotFoundError(error.message) from error
        except (tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
            raise PermissionError(
                f"This account may not do that at {self.url}. To read a cache it needs to get and "
                f"list objects, and to write one, to create and delete them too. {error.message}"
            ) from error
        except tf.errors.OpError as error:
            raise OSError(error.message) from error

    def subfolder(self, name: str) -> "TensorFlowStore":
        return TensorFlowStore(f"{self.url}/{name}")

    def sizes(self) -> Mapping[str, int]:
        # gfile.listdir takes a request that is refused, or that fails, for a missing folder.
        from tensorflow.python.lib.io._pywrap_file_io import GetChildren

        with contextlib.suppress(FileNotFoundError), self._gfile():
            return LazySizes((name.strip("/") for name in GetChildren(self.url)), self._size)
        return {}

    def _size(self, name: str) -> int:
        with self._gfile() as gfile:
            return int(gfile.stat(f"{self.url}/{name}").length)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._gfile() as gfile, gfile.GFile(f"{self.url}/{name}", "rb") as file:
            yield file

    def read(self, name: str) -> bytes:
        from tensorflow.python.lib.io._pywrap_file_io import BufferedInputStream

        with self._gfile():
            stream = BufferedInputStream(f"{self.url}/{name}", WHOLE_OBJECT_BUFFER)
            parts = [stream.read(WHOLE_OBJECT_BUFFER)]
            while len(parts[-1]) == WHOLE_OBJECT_BUFFER:
                parts.append(stream.read(WHOLE_OBJECT_BUFFER))
        return b"".join(parts)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        # TensorFlow refuses to seek past the end.
        size = self._size(name)
        return range_of(self, name, min(start, size), min(stop, size))

    def put(self, name: str, content: IO[bytes]) -> None:
        # A bucket has no folders, and asking for one needs a permission on the bucket itself.
        is_bucket = self.url.startswith("gs://")
        head, url = content.read(_DIRECT_WRITE_BYTES), f"{self.url}/{name}"
        following = content.read(1)
        # An object appears only when it is closed. But it is closed after an error too, so one
        # whose content could still fail to come goes under another name first.
        written = url if is_bucket and not following else f"{self.url}/{temporary_name()}"
        with self._gfile() as gfile:
            if not is_bucket:
                gfile.makedirs(self.url)
            file = gfile.GFile(written, "wb")
            try:
                with file:
                    file.write(head + following)
                    shutil.copyfileobj(content, file, COPY_BYTES)
            finally:
                # TensorFlow tries a failed upload again as it frees this. That must not be hours
                # later, when the error is collected, and over a newer object.
                file._writable_file = None
            if written != url:
                gfile.rename(written, url, overwrite=True)

    def remove(self, name: str) -> None:
        with self._gfile() as gfile:
            gfile.remove(f"{self.url}/{name}")


# fsspec shares a file system among all its users in a process. That has one transaction, and
# unless it is asynchronous, one connection.
_one_at_a_time = threading.RLock()


class FsspecStore:
    is_local = False

    def __init__(self, url: str) -> None:
        self.url = self.identity = url
        is_ssh = url.startswith(("sftp://", "ssh://"))
        # That driver remembers no listings, and takes every option for one of ssh's.
        options = {} if is_ssh else {"use_listings_cache": False}
        try:
            import fsspec.core
            from fsspec.implementations.arrow import ArrowFSWrapper

            self._files, self._root = fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"Cannot reach {url}: {error}. Install fsspec and that store's driver."
            ) from error
        # Arrow's files cannot commit, and ssh's do so from /tmp, which may be another disk.
        self._has_transactions = not is_ssh and not isinstance(self._files, ArrowFSWrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return FsspecStore, (self.url,)

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        try:
            with contextlib.nullcontext() if self._files.async_impl else _one_at_a_time:
                yield
        except (OSError, MaterializeError):
            raise
        except Exception as error:  # Each driver has its own, for credentials and connections.
            raise OSError(f"{self.url}: {error}") from error

    def sizes(self) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError), self._request():
            entries = self._files.ls(self._root, detail=True)
            sizes = {entry["name"].rsplit("/", 1)[-1]: entry["size"] for entry in entries}
            return {name: size for name, size in sizes.items() if name}
        return {}

    def open(self, name: str) -> IO[bytes]:
        path = f"{self._root}/{name}"
        with self._request():
            size = self._files.size(path)

        def fetch(start: int, stop: int) -> tuple[bytes, int]:
            if start >= size:
                return b"", size
            with self._request():
                if self._files.async_impl:
                    return self._files.cat_file(path, start=start, end=min(stop, size)), size
                # Arrow's cat_file fails on a range from 0.
                with self._files.open(path, "rb") as file:
                    file.seek(start)
                    return file.read(min(stop, size) - start), size

        return ranged_file(fetch)

    def read(self, name: str) -> bytes:
        with self._request():
            return bytes(self._files.cat_file(f"{self._root}/{name}"))

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        # Some drivers refuse a range that starts past the end, so this needs the size too.
        return range_of(self, name, start, stop)

    def subfolder(self, name: str) -> "FsspecStore":
        return FsspecStore(f"{self.url}/{name}")

    def put(self, name: str, content: IO[bytes]) -> None:
        files, path = self._files, f"{self._root}/{name}"
        # Closing a file commits what it has, even after an error, unless it is in a transaction.
        written = path if self._has_transactions else f"{self._root}/{temporary_name()}"
        with self._request(), _one_at_a_time:
            # A path from the root has real folders. In a bucket, this could make the bucket itself.
            if self._root.startswith("/"):
                files.makedirs(self._root, exist_ok=True)
            with (
                files.transaction if self._has_transactions else contextlib.nullcontext(),
                files.open(written, "wb") as file,
            ):
                shutil.copyfileobj(content, file, COPY_BYTES)
            if written != path:
                files.mv(written, path)

    def remove(self, name: str) -> None:
        with self._request():
            self._files.rm_file(f"{self._root}/{name}")


_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AT_ONCE = 16


def in_threads(
    work: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Generator[_Result, None, None]:
    """Like `map`. It takes only a few items ahead, so memory stays bounded."""
    running: collections.deque[Future[_Result]] = collections.deque()
    try:
        for item in items:
            running.append(_started(work, item))
            if len(running) == _AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # After an error, nothing may go on writing.
        wait(running)


def _started(work: Callable[[_Item], _Result], item: _Item) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    # Not an executor, which refuses work once the interpreter has begun to exit.
    threading.Thread(target=run, daemon=True).start()
    return future
