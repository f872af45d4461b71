"""The writers' lock and the readers' pins. Both are `flock`s, which die with their process."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from materialize.storage.block import Span

_MAX_PINS = 64
_held: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    for file in list(_held):
        file.close()


# A process that the source forks would otherwise keep the lock after its parent is killed.
os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextlib.contextmanager
def exclusive(path: Path, while_waiting: Callable[[], None] | None) -> Iterator[None]:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not while_waiting:
                    raise
                while_waiting()
                time.sleep(0.1)
                continue
            # The holder deletes the file as it leaves, so this may be a lock on a deleted file.
            if os.fstat(file.fileno()).st_nlink:
                _held.add(file)
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                return


class Pin:
    """While this lives, extending the cache leaves the files of these spans in place.

    Extending rewrites the last shard under a new name, and a dataset opens its files by name for
    every iteration. A pin never waits, and a file system without locks does without.
    """

    def __init__(self, spans: list[Span]) -> None:
        files = contextlib.ExitStack()
        weakref.finalize(self, files.close)
        for span in spans[-_MAX_PINS:]:
            with contextlib.suppress(OSError):
                table = files.enter_context(span.store.open(span.block.table))
                fcntl.flock(table, fcntl.LOCK_SH | fcntl.LOCK_NB)


def is_pinned(table: Path) -> bool:
    try:
        with table.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
