"""Runs a build beside the trainer: in a process of its own, or else in a thread."""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from typing import IO, Protocol

from materialize.building.builder import ensure
from materialize.building.request import Request
from materialize.building.run import Stopped
from materialize.building.worker import NO_ACCELERATORS, WorkerTraceback
from materialize.errors import MaterializeError, MaterializeWarning, SourceError, warn
from materialize.quiet import quiet_tensorflow
from materialize.sources.shipping import Unshippable, ship

# How long a builder gets to put its files in order. Killing it loses nothing that is committed.
_GRACE_SECONDS = 5
_CHILD = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    "from materialize.streaming.background import child_main; child_main(int(sys.argv[1]))"
)


class Background(Protocol):
    def run(self) -> None:
        """Returns when the build has ended or stopped, and raises what it raised."""

    def stop(self) -> None: ...


def start(request: Request) -> Background:
    try:
        bare = dataclasses.replace(request, running=contextlib.nullcontext)
        return _InProcess(ship(bare, request.recipe.modules))
    except Unshippable as reason:
        warn(
            f"The source cannot be sent to another process ({reason}), so it runs in a thread: it "
            "shares the trainer's GIL and global random generators. Pass a function that creates "
            "that object itself."
        )
        return _InThread(request)


class _InThread:
    def __init__(self, request: Request) -> None:
        self._request, self._stop = request, threading.Event()

    def run(self) -> None:
        with contextlib.suppress(Stopped):
            ensure(self._request, self._stop)

    def stop(self) -> None:
        self._stop.set()


class _InProcess:
    def __init__(self, payload: bytes) -> None:
        self._payload, self._stopping = payload, False
        reading, writing = os.pipe()
        self._reports = os.fdopen(reading, "rb")
        self._child = subprocess.Popen(
            [sys.executable, "-c", _CHILD, str(writing)],
            stdin=subprocess.PIPE,
            pass_fds=[writing],
            env={**os.environ, **NO_ACCELERATORS},
            # Its own group: it and its workers can then be killed together.
            start_new_session=True,
        )
        os.close(writing)

    def run(self) -> None:
        stdin, reports = self._child.stdin, []
        assert stdin
        listener = threading.Thread(target=lambda: reports.extend(self._listen()), daemon=True)
        listener.start()
        with contextlib.suppress(BrokenPipeError), stdin:
            pickle.dump([str(entry) for entry in sys.path], stdin)
            stdin.write(self._payload)
        del self._payload
        code = self._child.wait()
        self._kill_group()
        listener.join(_GRACE_SECONDS)
        for error, trace in reports:
            raise error from WorkerTraceback(f"\n{trace}")
        if code and not self._stopping:
            raise SourceError(
                f"The background builder died with status {code}: it crashed, or was killed, most "
                "often for using too much memory. Finished samples are kept; start it again."
            )

    def _listen(self) -> list[tuple[Exception, str]]:
        with self._reports, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while isinstance(report := pickle.load(self._reports), str):
                with contextlib.suppress(MaterializeWarning):
                    warn(report)
            return [report]
        return []

    def stop(self) -> None:
        self._stopping = True
        self._child.terminate()
        try:
            self._child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)


def child_main(report_to: int) -> None:
    quiet_tensorflow()
    os.set_inheritable(report_to, False)
    reports = os.fdopen(report_to, "wb", buffering=0)
    _forward_warnings(reports)
    threading.Thread(target=_stop_with_parent, args=(os.getppid(),), daemon=True).start()
    signal.signal(signal.SIGTERM, _raise_stopped)
    try:
        ensure(pickle.load(sys.stdin.buffer))
    except Stopped:
        sys.exit(128 + signal.SIGTERM)
    except Exception as error:
        ours = isinstance(error, MaterializeError | OSError)
        sent = error if ours else SourceError(f"The background build failed: {error!r}")
        pickle.dump((sent, traceback.format_exc()), reports)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _forward_warnings(reports: IO[bytes]) -> None:
    show = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *where: object) -> None:
        if category is MaterializeWarning:
            reports.write(pickle.dumps(str(message)))
        else:
            show(message, category, *where)  # type: ignore[arg-type]

    warnings.showwarning = forward  # type: ignore[assignment]


def _raise_stopped(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Stopped


def _stop_with_parent(parent: int) -> None:
    while os.getppid() == parent != 1:
        time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)
