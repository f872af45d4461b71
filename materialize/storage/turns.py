"""How the writers of one cache in a bucket keep out of each other's way.

They take turns to upload, publish and delete, so no clean-up meets an upload under way. The turn
is an object, which its holder rewrites every few seconds. A holder that falls silent loses it.

A build takes the turn only once its samples are made. So the manifest is replaced only on the
condition that it is still the one on which the writer made its plan.
"""

import contextlib
import errno
import itertools
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from materialize.storage.folder import LOCK, as_folder
from materialize.storage.manifest import MANIFEST
from materialize.storage.objects import ObjectStore, OvertakenError
from materialize.storage.packed import PackedStore
from materialize.storage.stores import Store

# After this long without a sign of life, by its own clock, a waiting writer takes the turn.
SILENT_SECONDS = 30.0
_RENEWAL_SHARE, _POLL_SHARE, _TRUSTED_SHARE = 1 / 6, 1 / 30, 1 / 2


def as_bucket(store: Store) -> ObjectStore | None:
    """None unless the store can write on a condition."""
    objects = store.objects if isinstance(store, PackedStore) else store
    return objects if isinstance(objects, ObjectStore) else None


def writers_lock(store: Store) -> contextlib.AbstractContextManager[None]:
    """Waits for a folder's lock, or for the turn in a bucket."""
    folder = as_folder(store)
    return folder.locked(lambda: None) if folder else turn(store)


@contextlib.contextmanager
def turn(
    store: Store, while_waiting: Callable[[], None] | None = None, *, waits: bool = True
) -> Iterator[None]:
    """It may be nested. Unless it `waits`, a holder that is alive raises `BlockingIOError`."""
    bucket = as_bucket(store)
    with contextlib.ExitStack() as stack:
        if bucket:
            stack.enter_context(bucket.writer.thread)
        if bucket and not bucket.writer.check:
            stack.enter_context(_Lease(bucket).held(while_waiting, waits))
            stack.enter_context(_expecting(bucket))
        yield


@contextlib.contextmanager
def planning_on(store: Store, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Within it, a turn raises `OvertakenError` if another writer has published meanwhile.

    It waits for an upload under way, and shows before any work is done that one may write.
    """
    bucket = as_bucket(store)
    with contextlib.ExitStack() as stack:
        if bucket:
            with bucket.writer.thread, _Lease(bucket).held(while_waiting, waits=True):
                stack.enter_context(_expecting(bucket))
        yield


@contextlib.contextmanager
def _expecting(bucket: ObjectStore) -> Iterator[None]:
    url, expected = f"{bucket.url}/{MANIFEST}", bucket.writer.expected
    manifest, is_nested = _content(bucket, MANIFEST), url in expected
    if expected.setdefault(url, manifest) != manifest:
        raise OvertakenError(bucket.url)
    try:
        yield
    finally:
        if not is_nested:
            del expected[url]


def _content(bucket: ObjectStore, name: str) -> bytes | None:
    try:
        return bucket.read(name)
    except FileNotFoundError:
        return None


class _Lease:
    def __init__(self, bucket: ObjectStore) -> None:
        self._bucket, self._renewing, self._ended = bucket, threading.RLock(), threading.Event()
        self._texts = map(f"{uuid.uuid4().hex} {{}}".format, itertools.count())
        # What the object holds, and what it may hold if the last write got no answer.
        self._held: bytes | None = None
        self._next, self._renewed = next(self._texts).encode(), 0.0

    @contextlib.contextmanager
    def held(self, while_waiting: Callable[[], None] | None, waits: bool) -> Iterator[None]:
        self._take(while_waiting, waits)
        keeper = threading.Thread(target=self._keep, daemon=True)
        keeper.start()
        self._bucket.writer.check = self._check
        try:
            yield
        finally:
            self._ended.set()
            keeper.join()
            # If this fails, it runs out.
            with contextlib.suppress(OSError, OvertakenError):
                self._bucket.remove(LOCK)
            self._bucket.writer.check = None

    def _take(self, while_waiting: Callable[[], None] | None, waits: bool) -> None:
        seen, since, is_told = None, 0.0, False
        while not self._write():
            text = _content(self._bucket, LOCK)
            if text != seen:
                if seen is not None and not waits:
                    raise BlockingIOError(errno.EAGAIN, f"{self._bucket.url} is being written")
                seen, since = text, time.monotonic()
            is_silent = time.monotonic() - since > SILENT_SECONDS
            self._held = text if is_silent else None
            if while_waiting:
                while_waiting()
            elif not is_told:
                print(f"Waiting for another writer of {self._bucket.url}", file=sys.stderr)
                is_told = True
            time.sleep(SILENT_SECONDS * _POLL_SHARE)

    def _write(self) -> bool:
        # This clock goes on while the machine sleeps.
        began = time.time()
        if not self._bucket.swap(LOCK, self._held, self._next):
            return False
        self._held, self._next, self._renewed = self._next, next(self._texts).encode(), began
        return True

    def _keep(self) -> None:
        while not self._ended.wait(SILENT_SECONDS * _RENEWAL_SHARE):
            with self._renewing, contextlib.suppress(OSError):
                self._write()

    def _is_fresh(self) -> bool:
        return 0 <= time.time() - self._renewed < SILENT_SECONDS * _TRUSTED_SHARE

    def _check(self) -> None:
        """A process that was paused for long must not write or delete as if it had not been."""
        if not self._is_fresh():
            with self._renewing:
                if not self._is_fresh() and not self._write():
                    raise OvertakenError(self._bucket.url)
