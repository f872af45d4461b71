"""The child's side of a `Process`: it runs the functions that it is sent, and reports back."""

import contextlib
import logging
import logging.handlers
import os
import signal
import struct
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from materialize.building.stopping import Stopped
from materialize.errors import MaterializeError, MaterializeWarning, SourceError
from materialize.quiet import quiet_tensorflow

_ACTIVITY = struct.Struct("qd")
_IDLE = -1
# Asks a child to give up its call. SIGTERM from anyone else must still kill it, and be reported.
END_CALL = signal.SIGUSR1
# The file in which a child notes its activity, and its parent. Any other process has neither.
_activity_file: int | None = None
_parent: "_Parent | None" = None


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    error: BaseException
    trace: str


class Warned(NamedTuple):
    text: str


class Counted(NamedTuple):
    samples: int


class Activity(NamedTuple):
    item: int
    # When the sample in hand was begun, by `time.monotonic`.
    since: float


def count_samples_made(samples: int) -> None:
    """Adds to the `samples_made` of the parent's `Process`."""
    assert _parent
    _parent.put_nowait(Counted(samples))


def busy_with(item: int) -> contextlib.AbstractContextManager[None]:
    """Lets the parent name the item at which this process crashed or hangs."""
    return contextlib.nullcontext() if _activity_file is None else _noting(_activity_file, item)


@contextlib.contextmanager
def _noting(file: int, item: int) -> Iterator[None]:
    os.pwrite(file, _ACTIVITY.pack(item, time.monotonic()), 0)
    try:
        yield
    finally:
        os.pwrite(file, _ACTIVITY.pack(_IDLE, time.monotonic()), 0)


def read_activity(file: int) -> Activity | None:
    record = os.pread(file, _ACTIVITY.size, 0)
    activity = Activity(*_ACTIVITY.unpack(record)) if record else None
    return activity if activity and activity.item != _IDLE else None


def trace_of_cause(error: BaseException) -> str:
    """The user's traceback, which would not survive pickling."""
    return "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""


class _Parent:
    """Any thread may send. To `logging`, it is a queue."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()
        self._pid = os.getpid()

    def put_nowait(self, message: Any) -> None:
        # A process that the source has forked would garble what this one sends.
        if os.getpid() == self._pid:
            # A parent that has gone is noticed at the next call.
            with self._lock, contextlib.suppress(ConnectionError):
                self._connection.send(message)


def serve(connection: int, activity: int, log_levels: dict[str, int]) -> None:
    global _activity_file, _parent
    _activity_file = activity
    quiet_tensorflow()
    os.set_inheritable(connection, False)
    calls = Connection(connection)
    _parent = parent = _Parent(calls)
    _forward_logs(parent, log_levels)
    _forward_warnings(parent)
    with contextlib.suppress(EOFError, ConnectionError, Stopped):
        while True:
            function, args = calls.recv()
            with _interruptible():
                outcome = _outcome_of(function, args)
            parent.put_nowait(outcome)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Stopped

    signal.signal(END_CALL, stop)
    try:
        yield
    finally:
        signal.signal(END_CALL, signal.SIG_IGN)


def _outcome_of(function: Any, args: tuple[Any, ...]) -> Returned | Raised:
    try:
        return Returned(function(*args))
    except (MaterializeError, OSError) as error:
        return Raised(error, trace_of_cause(error))
    except Exception as error:
        # Its class may be one that the parent cannot import.
        return Raised(SourceError(f"A worker process failed: {error!r}"), traceback.format_exc())


def _forward_logs(parent: _Parent, levels: dict[str, int]) -> None:
    logging.root.addHandler(logging.handlers.QueueHandler(parent))  # type: ignore[arg-type]
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def _forward_warnings(parent: _Parent) -> None:
    show = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is MaterializeWarning:
            parent.put_nowait(Warned(str(message)))
        else:
            show(message, category, *where)

    warnings.showwarning = forward  # type: ignore[assignment]
