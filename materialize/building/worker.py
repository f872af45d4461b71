"""What runs in a worker process."""

import os
import pickle
import signal
import threading
import time
import traceback
from typing import Any, NamedTuple

from materialize.building.drawing import DRAWING, JournalAddress, draw_items
from materialize.errors import MaterializeError, SourceError
from materialize.quiet import quiet_tensorflow
from materialize.sources.recipe import OpenSource
from materialize.storage.table import fingerprint

_IDLE_SECONDS = 0.02
# The trainer's accelerators are not a worker's to take.
NO_ACCELERATORS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOAD_LIBRARY": "0",
}


class WorkerTraceback(Exception):
    """The text of an exception in another process, to stand as a cause."""


class Task(NamedTuple):
    run: str
    items: range
    journal: JournalAddress
    # Whether to start a new copy of the source even if this worker has one.
    restart: bool
    patience: float


class Outcome(NamedTuple):
    items: range
    drawn: int
    seconds: float
    error: Exception | None = None
    trace: str = ""


# The source of the latest run. Keeping it alive means that set-up is paid once.
_open: dict[str, OpenSource] = {}


def start_local_worker(parent: int, threads: int, run: str) -> None:
    """Prepares a process of our own. `run` keeps joblib from handing out an older one."""
    os.environ.update(NO_ACCELERATORS)
    os.environ.update(TF_NUM_INTRAOP_THREADS=str(threads), TF_NUM_INTEROP_THREADS=str(threads))
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(threads))
    quiet_tensorflow()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _open_shipped(payload: Any) -> OpenSource:
    try:
        recipe = pickle.loads(payload)
    except Exception as error:
        raise SourceError(
            f"A worker could not load the source: {error!r}. Make its modules importable where "
            "the workers run, or pass workers=1."
        ) from error
    return OpenSource(recipe)


def run_task(task: Task, payload: Any) -> Outcome:
    """Returns a failure instead of raising it, at which joblib would kill the other tasks."""
    try:
        with DRAWING:
            if task.restart or task.run not in _open:
                _open.clear()
                _open[task.run] = _open_shipped(payload)
            started = time.monotonic()
            drawn = draw_items(
                _open[task.run],
                task.items,
                task.journal,
                lambda _: time.monotonic() - started > task.patience,
            )
    except (MaterializeError, OSError) as error:
        _open.clear()
        cause = error.__cause__
        trace = "".join(traceback.format_exception(cause)) if cause else ""
        return Outcome(task.items, 0, 0, error, trace)
    return Outcome(task.items, drawn, time.monotonic() - started)


def hash_item(source: OpenSource, item: int) -> int:
    return fingerprint(b"".join(value for one in source.samples(item) for value in one.values))


def hash_shipped_item(payload: bytes, item: int) -> int:
    if not _open:
        _open[""] = _open_shipped(payload)
    return hash_item(_open[""], item)


def idle() -> None:
    """Stands in for a task when there is none yet: joblib stops for good once it runs out."""
    time.sleep(_IDLE_SECONDS)
