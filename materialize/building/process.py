"""A child process that runs functions: a worker, a probe, or the builder of a stream.

It is a new interpreter, so it needs no main guard and inherits no thread or lock. It leads a
process group of its own, which Ctrl-C does not reach and which ends with this process. `serve` is
the child's side, and `Process` the parent's.
"""

import contextlib
import fcntl
import json
import logging
import logging.handlers
import multiprocessing
import os
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from materialize.building.devices import environment_with
from materialize.building.stopping import Stopped
from materialize.errors import MaterializeError, MaterializeWarning, SourceError, warn
from materialize.quiet import quiet_tensorflow

_ACTIVITY = struct.Struct("qd")
_IDLE = -1
# Asks a child to give up its call. SIGTERM from anyone else must still kill it, and be reported.
_END_CALL = signal.SIGUSR1
# The file in which a child notes its activity, and its parent. Any other process has neither.
_activity_file: int | None = None
_parent: "_Parent | None" = None
_THREAD_LIMITS = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS",
)  # fmt: skip
_START = (
    "import json, sys; settings = json.loads(sys.stdin.readline());"
    "sys.path[:], sys.argv[:] = settings.pop('path'), settings.pop('argv');"
    "from materialize.building.process import serve; serve(**settings)"
)
POLL_SECONDS = 0.1
# How long a child gets to end by itself.
_GRACE_SECONDS = 5
_lifelines: weakref.WeakSet[Connection] = weakref.WeakSet()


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


def _read_activity(file: int) -> Activity | None:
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

    signal.signal(_END_CALL, stop)
    try:
        yield
    finally:
        signal.signal(_END_CALL, signal.SIG_IGN)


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


def _drop_inherited_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


# A fork of this process would otherwise keep its children alive after it is killed.
os.register_at_fork(after_in_child=_drop_inherited_lifelines)


class ChildTraceback(Exception):
    """The text of an exception in another process, to stand as a cause."""


class Died(Exception):
    """The child ended without an answer. The message completes "It ..."."""

    def __init__(self, status: int) -> None:
        if status >= 0:
            how = f"exited with status {status}"
        elif status == -signal.SIGKILL:
            how = "was killed by SIGKILL, most often for using too much memory"
        else:
            names = {int(member): member.name for member in signal.Signals}
            how = f"crashed with {names.get(-status, f'signal {-status}')}"
        super().__init__(how)


class Process:
    """Runs one function at a time. The child's log records and our warnings are repeated here.

    `threads` limits the child's thread pools. Children that share a `told` give each warning once.
    It sees no GPU but `gpu`.
    """

    def __init__(
        self, threads: int | None = None, told: set[str] | None = None, gpu: str | None = None
    ) -> None:
        self._told = set() if told is None else told
        # What the child has reported so far, if it is a stream's builder.
        self.samples_made = 0
        self._is_busy, self._end_by = False, 0.0
        self._activity = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, child_connection = multiprocessing.Pipe()
        child_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        with child_connection, child_lifeline:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", _START],
                stdin=subprocess.PIPE,
                pass_fds=[
                    end.fileno() for end in (child_connection, child_lifeline, self._activity)
                ],
                env=_environment(threads, gpu),
                start_new_session=True,
            )
            _kill_when_closed(child_lifeline, self._child.pid)
            self._send_settings(child_connection.fileno())

    def _send_settings(self, connection: int) -> None:
        settings = {
            "path": [str(entry) for entry in sys.path],
            "argv": [str(word) for word in sys.argv],
            "connection": connection,
            "activity": self._activity.fileno(),
            "log_levels": _log_levels(),
        }
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError), self._child.stdin as stdin:
            stdin.write(json.dumps(settings).encode() + b"\n")

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        """Has the child begin `function(*args)`. Both must pickle by the standard rules."""
        self._is_busy = True
        # If the child has died, `poll` says how.
        with contextlib.suppress(ConnectionError):
            self.connection.send((function, args))

    def poll(self, seconds: float = 0) -> Returned | None:
        """The function's result if it has one. Raises what it raised, or `Died`."""
        has_ended = self._child.poll() is not None
        try:
            if self.connection.poll(seconds):
                return self._handle(self.connection.recv())
        except (EOFError, ConnectionError):
            has_ended = True
        if has_ended:
            raise Died(self._child.wait())
        return None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Starts `function(*args)`, and waits for its result."""
        self.start(function, *args)
        while (returned := self.poll(POLL_SECONDS)) is None:
            pass
        return returned.value

    def _handle(
        self, message: Returned | Raised | Warned | Counted | logging.LogRecord
    ) -> Returned | None:
        if isinstance(message, Returned | Raised):
            self._is_busy = False
        if isinstance(message, Returned):
            return message
        if isinstance(message, Raised):
            raise with_cause(message.error, message.trace)
        if isinstance(message, logging.LogRecord):
            logging.getLogger(message.name).handle(message)
        elif isinstance(message, Counted):
            self.samples_made += message.samples
        elif message.text not in self._told:
            self._told.add(message.text)
            warn(message.text)
        return None

    def activity(self) -> Activity | None:
        """The item that the child is drawing, or was when it died."""
        return _read_activity(self._activity.fileno())

    def terminate(self) -> None:
        """Sends SIGTERM to the child alone."""
        self._child.terminate()

    def kill(self) -> None:
        """Ends the child and all that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def wait(self) -> None:
        self._child.wait()

    def ask_to_end(self) -> None:
        """Lets the child clean up as any Python program does, such as its temporary files."""
        if not self.connection.closed:
            self._end_by = time.monotonic() + _GRACE_SECONDS
            self.connection.close()
            if self._is_busy:
                self._child.send_signal(_END_CALL)

    def close(self) -> None:
        if self._lifeline.closed:
            return
        try:
            self.ask_to_end()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(max(self._end_by - time.monotonic(), 0))
        finally:
            self.kill()
            self.wait()
            self._lifeline.close()
            self._activity.close()


def with_cause(error: BaseException, trace: str) -> BaseException:
    error.__cause__ = ChildTraceback(f"\n{trace}") if trace else None
    return error


def _environment(threads: int | None, gpu: str | None) -> dict[str, str]:
    environment = environment_with(gpu)
    # So that `list(set(names))` is the same in every worker, and after a resume.
    environment.setdefault("PYTHONHASHSEED", "0")
    if threads:
        environment.update(dict.fromkeys(_THREAD_LIMITS, str(threads)))
        environment.setdefault("OPENCV_FOR_THREADS_NUM", str(threads))
    return environment


def _kill_when_closed(lifeline: Connection, group: int) -> None:
    """Has the kernel kill the group once the pipe's other end closes.

    A thread that watched the parent could not run while the source holds the GIL in native code.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _log_levels() -> dict[str, int]:
    named = list(logging.root.manager.loggerDict.items())
    levels = {name: one.level for name, one in named if isinstance(one, logging.Logger)}
    return {"": logging.root.level} | {name: level for name, level in levels.items() if level}
