"""A store in a bucket of S3, Google Cloud Storage or Azure. It never imports TensorFlow."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeVar

from materialize.errors import CacheNotFoundError, StaleCacheError
from materialize.storage import clouds
from materialize.storage.stores import in_threads, ranged_file, request_ranges

_Result = TypeVar("_Result")

# What one request moves. An upload holds a few parts in memory, and may have 10,000.
PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_PIECE_BYTES = 256 << 10
_REPEATS = 4
_CUT_SHORT = "response body"
# Google would serve a public object's old content for an hour.
_ATTRIBUTES = {"Cache-Control": "no-cache"}
_PAST_THE_END, _NOT_IMPLEMENTED, _CONDITION_FAILED = 416, 501, (409, 412)


class NoBucketError(CacheNotFoundError, OSError):
    """No `FileNotFoundError`, which would pass for a cache that has yet to be built."""


class OvertakenError(StaleCacheError):
    """Another writer came first."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"Another writer has changed {url} meanwhile, and its cache stands. Nothing that was "
            "made here is lost: run this again."
        )


class _RequestError(OSError):
    # None if no answer came.
    status: int | None = None


class Listed(NamedTuple):
    size: int
    # When it was written, in seconds. None for a folder.
    time: float | None


@dataclass
class Writer:
    """What a store and its subfolders must observe in writing (see storage.turns)."""

    thread: threading.RLock = field(default_factory=threading.RLock)
    # While it has the turn, this comes before each write. It raises if the turn was lost.
    check: Callable[[], None] | None = None
    # By URL, what an object must hold for a write to replace it. None if it must not exist.
    expected: dict[str, bytes | None] = field(default_factory=dict)


class ObjectStore:
    is_local = False

    def __init__(self, url: str, writer: Writer | None = None) -> None:
        self.url = self.identity = url
        self.writer = writer or Writer()
        scheme, _, rest = url.partition("://")
        bucket, _, self._prefix = f"{rest}/".partition("/")
        self._bucket = clouds.Bucket.named(scheme, bucket)

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, (self.url,)

    def subfolder(self, name: str) -> "ObjectStore":
        return ObjectStore(f"{self.url}/{name}", self.writer)

    def sizes(self) -> dict[str, int]:
        return {name: entry.size for name, entry in self.listing().items()}

    def listing(self) -> dict[str, Listed]:
        found = self._ask("", lambda to: to.reader.list_with_delimiter(self._prefix or None))
        entries = dict.fromkeys(found["common_prefixes"], Listed(0, None))
        for one in found["objects"]:
            entries[one["path"]] = Listed(one["size"], one["last_modified"].timestamp())
        # Some tools leave an empty object that stands for the folder itself.
        start = len(self._prefix)
        return {path[start:]: entry for path, entry in entries.items() if path[start:]}

    def open(self, name: str) -> IO[bytes]:
        """A missing file shows only when it is read, since asking would take a request."""
        return ranged_file(functools.partial(self._range, name))

    def read(self, name: str) -> bytes:
        return self._get(name, {})[0]

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._range(name, start, stop)[0] if start < stop else b""

    def copy_to(self, name: str, size: int, file: IO[bytes]) -> None:
        """Downloads a file that should have this size. If it is longer, so is the copy.

        Many ranges come at once, since a store limits each connection. Each is written as it
        comes: fresh memory for a whole one would take as long as the download.
        """
        writing = threading.Lock()

        def fetch(start: int, stop: int, to: clouds.Clients) -> OSError | None:
            reply = to.reader.get(self._prefix + name, options={"range": (start, stop)})
            for piece in reply.stream(_PIECE_BYTES):
                try:
                    with writing:
                        file.seek(start)
                        start += file.write(piece)
                except OSError as error:
                    # The disk's own error must not pass for the bucket's.
                    return error
            return None

        def copy_range(edges: tuple[int, int]) -> None:
            with _unless_past_the_end():
                if error := self._ask(name, functools.partial(fetch, *edges)):
                    raise error

        list(in_threads(copy_range, request_ranges(size, PART_BYTES)))

    def _range(self, name: str, start: int, stop: int) -> tuple[bytes, int]:
        """Also returns where the file ends, at the latest."""
        with _unless_past_the_end():
            data, facts = self._get(name, {"range": (int(start), int(stop))})
            return data, facts["size"]
        return b"", start

    def _get(self, name: str, options: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
        def get(to: clouds.Clients) -> tuple[bytes, dict[str, Any]]:
            reply = to.reader.get(self._prefix + name, options=options)
            facts = reply.meta
            return reply.bytes().to_bytes(), facts

        return self._ask(name, get)

    def put(self, name: str, content: IO[bytes]) -> None:
        url, expected = f"{self.url}/{name}", self.writer.expected
        self._check_turn()
        if url in expected:
            data = content.read()
            if not self.swap(name, expected[url], data):
                raise OvertakenError(self.url)
            expected[url] = data
            return
        head = _part_of(content)
        if len(head) < PART_BYTES:
            self._put(name, head, use_multipart=False)
            return
        failures: list[BaseException] = []

        def next_part() -> bytes:
            try:
                return _part_of(content)
            except BaseException as error:
                failures.append(error)
                raise

        parts = itertools.chain([head], iter(next_part, b""))
        try:
            self._put(name, parts, chunk_size=PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        finally:
            # The content's own error must not pass for the bucket's.
            if failures:
                raise failures[0]

    def _put(self, name: str, content: object, **options: object) -> None:
        def put(to: clouds.Clients) -> None:
            to.writer.put(self._prefix + name, content, attributes=_ATTRIBUTES, **options)

        self._ask(name, put, _REPEATS if isinstance(content, bytes) else 0)

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Writes `new` only if the file holds `old`, or is absent for None. Says whether it did."""
        for tries_left in reversed(range(1 + _REPEATS)):
            try:
                held, facts = self._get(name, {})
                condition: object = {key: facts[key] for key in ("e_tag", "version") if facts[key]}
            except FileNotFoundError:
                held, condition = None, "create"
            # An earlier try may have arrived though its answer did not.
            if held == new or held != old:
                return held == new
            try:
                self._put(name, new, mode=condition)
                return True
            except _RequestError as error:
                if error.status == _NOT_IMPLEMENTED:
                    # On such a server, the comparison above is all that can be done.
                    self._put(name, new, use_multipart=False)
                    return True
                if error.status not in (None, *_CONDITION_FAILED) or not tries_left:
                    raise
        return False

    def remove(self, name: str) -> None:
        self._check_turn()
        with contextlib.suppress(FileNotFoundError):
            self._ask(name, lambda to: to.reader.delete(self._prefix + name))

    def _check_turn(self) -> None:
        if check := self.writer.check:
            check()

    def _ask(
        self, name: str, request: Callable[[clouds.Clients], _Result], repeats: int = _REPEATS
    ) -> _Result:
        """obstore itself repeats a request that met a passing fault before its answer began."""
        clients = None
        try:
            clients = clouds.clients_for(self._bucket)
            return request(clients)
        except Exception as error:
            failure = self._explained(error, name, clients)
        if isinstance(failure, PermissionError):
            # In a long build, the keys may have expired, and new ones may lie in their place.
            clouds.forget(self._bucket)
            repeats = min(repeats, 1)
        elif _CUT_SHORT not in str(failure):
            repeats = 0
        if not repeats:
            raise failure
        return self._ask(name, request, repeats - 1)

    def _explained(self, error: Exception, name: str, clients: clouds.Clients | None) -> OSError:
        """obstore's classes differ from one request to the next, but each message has the reply."""
        text, url = str(error).partition("\n\nDebug source")[0], f"{self.url}/{name}".rstrip("/")
        status = int(found[1]) if (found := re.search(r"status code: (\d+)", text)) else None
        code, message = (re.search(f"<{tag}>(.*?)</", text, re.S) for tag in ("Code", "Message"))
        reply = f"{code[1]}: {message[1]}" if code and message else text
        if re.search("NoSuchBucket|ContainerNotFound|InvalidBucketName", reply):
            return NoBucketError(
                f"There is no bucket {self._bucket.name!r} for {self.url}. Check the name, or "
                "create the bucket."
            )
        if status == 404 and name:
            return FileNotFoundError(f"{url} does not exist.")
        if status in (401, 403) or re.match("ExpiredToken|InvalidToken", reply):
            is_anonymous = clients and clients.is_anonymous
            who = "No credentials were found, and the public" if is_anonymous else "This account"
            return PermissionError(
                f"{who} may not do that at {self.url}. To read a cache it needs to get and list "
                "objects, and to write one, to create and delete them too. If its keys have "
                f"expired, renew them and run this again. {reply}"
            )
        failure = _RequestError(f"{url}: {reply}")
        failure.status = status
        return failure


@contextlib.contextmanager
def _unless_past_the_end() -> Iterator[None]:
    try:
        yield
    except _RequestError as error:
        # Azure's emulator answers with an empty range.
        is_empty = re.search("Wanted range starting at|bytes 0--1/0", str(error))
        if error.status != _PAST_THE_END and not is_empty:
            raise


def _part_of(content: IO[bytes]) -> bytes:
    pieces, lacking = [], PART_BYTES
    while lacking and (piece := content.read(lacking)):
        pieces.append(piece)
        lacking -= len(piece)
    return b"".join(pieces)
