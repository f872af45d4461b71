"""Keeps the status file fresh, so that followers learn of new samples and of a dead builder."""

import contextlib
import threading

from materialize.storage.folder import Folder
from materialize.storage.status import Snapshot, State, status_of, write_status

_BEAT_SECONDS = 1


class Heartbeat:
    """Has a thread of its own, since sealing a large shard can hold up the collector's."""

    def __init__(self, folder: Folder, key: str, target: int | None) -> None:
        self._folder, self._key, self._target = folder, key, target
        self._status = status_of(key, target, Snapshot(None, 0, []))
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def show(self, snapshot: Snapshot) -> None:
        self._status = status_of(self._key, self._target, snapshot)
        self._write("running")
        if self._thread.ident is None:
            self._thread.start()

    def end(self, state: State, message: str = "") -> None:
        self._ended.set()
        if self._thread.ident is not None:
            self._thread.join()
        # The disk may be the very thing that failed. Followers then see the beat stop.
        with contextlib.suppress(OSError):
            self._write(state, message)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._write("running")

    def _write(self, state: State, message: str = "") -> None:
        with self._lock:
            write_status(self._folder, self._status, state, message)
