"""Runs drawing tasks on joblib: local processes, or the backend of `parallel_config`."""

import contextlib
import math
import os
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import joblib
import numpy as np
from joblib.parallel import LokyBackend, get_active_backend

from materialize.building.drawing import JournalAddress
from materialize.building.keeper import Keeper
from materialize.building.schedule import TASK_SECONDS, Schedule
from materialize.building.worker import (
    Outcome,
    Task,
    WorkerTraceback,
    idle,
    run_task,
    start_local_worker,
)
from materialize.errors import SourceError

_ROUNDS_WITHOUT_PROGRESS = 3


def _chosen_backend() -> Any:
    backend, _ = get_active_backend()
    return None if isinstance(backend, LokyBackend) else backend


def on_cluster() -> bool:
    return _chosen_backend() is not None and not _chosen_backend().uses_threads


def usable_workers() -> int:
    backend, configured = get_active_backend()
    return int(backend.effective_n_jobs(configured or -1))


def draw_in_pool(
    keeper: Keeper, payload: bytes, journal: JournalAddress, workers: int, first_own_item: int
) -> None:
    try:
        with _Pool(keeper, payload, journal, workers, first_own_item).running() as pool:
            stalled = 0
            while not keeper.settle():
                cursor = keeper.assembler.cursor
                pool.round()
                keeper.settle()
                stalled = stalled + 1 if keeper.assembler.cursor == cursor else 0
                if stalled == _ROUNDS_WITHOUT_PROGRESS:
                    raise SourceError(
                        f"The workers' files do not appear in {journal.path}. Put the cache on "
                        "storage that every worker shares, under the same path."
                    )
    except BrokenProcessPool as error:
        raise SourceError(
            "A worker process died: it crashed, or was killed, most often for using too much "
            "memory. Finished samples are kept, so run again, with fewer workers= if need be."
        ) from error


class _Pool:
    def __init__(
        self, keeper: Keeper, payload: bytes, journal: JournalAddress, workers: int, first_own: int
    ) -> None:
        self._keeper, self._journal, self._workers = keeper, journal, workers
        self._first_own, self._run = first_own, uuid.uuid4().hex
        self._schedule = Schedule(keeper, workers)
        self._failures: list[Outcome] = []
        self._sent = 0
        self._chosen = _chosen_backend()
        # loky sends an array once, not with each task. So would Dask, but to a single worker,
        # whose death would then end the build.
        self._payload = payload if self._chosen else np.frombuffer(payload, np.uint8)
        self._streams = self._chosen is None or self._chosen.supports_return_generator

    @contextlib.contextmanager
    def running(self) -> Iterator["_Pool"]:
        options: dict[str, Any] = {"backend": self._chosen}
        if self._chosen is None:
            threads = max(joblib.cpu_count() // self._workers, 1)
            options = {
                "backend": LokyBackend(inner_max_num_threads=threads),
                "initializer": start_local_worker,
                "initargs": (os.getpid(), threads, self._run),
            }
        self._parallel = joblib.Parallel(
            # With one job, joblib would run tasks here and not on the cluster.
            n_jobs=max(self._workers, 2),
            batch_size=1,
            return_as="generator_unordered" if self._streams else "list",
            **options,
        )
        with self._parallel:
            try:
                yield self
            finally:
                if self._chosen is None and options["backend"]._workers is not None:
                    # Left alone, they would hold the source's memory for minutes.
                    options["backend"].abort_everything(ensure_ready=False)

    def round(self) -> None:
        """Draws what is known to be missing."""
        self._schedule.look_for_gaps()
        outcomes = self._parallel(self._tasks())
        try:
            for outcome in outcomes:
                if self._keeper.failure:
                    raise self._keeper.failure
                if outcome is not None:
                    if outcome.error:
                        self._failures.append(outcome)
                    self._schedule.finished(outcome.items, outcome.drawn, outcome.seconds)
        finally:
            if self._streams:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", module="joblib")
                    outcomes.close()
        if self._failures:
            # An earlier sample may be the real fault.
            self._keeper.settle()
            first = min(self._failures, key=lambda outcome: outcome.items.start)
            assert first.error
            raise first.error from WorkerTraceback(f"\n{first.trace}") if first.trace else None

    def _tasks(self) -> Iterator[Any]:
        # A backend that returns nothing until the end goes in waves, so that sizes can adapt.
        last = math.inf if self._streams else self._sent + 8 * self._workers
        while not self._failures and not self._keeper.failure and self._sent < last:
            # The first copy goes as far as its first own sample, which the others are compared to.
            items = self._schedule.take(1 if self._sent else 1 + self._first_own)
            if items:
                # Two restarts make sure of two streams to compare, however the tasks fall.
                patience = 2 * TASK_SECONDS if self._streams and self._sent else math.inf
                task = Task(self._run, items, self._journal, self._sent < 2, patience)
                self._sent += 1
                yield joblib.delayed(run_task)(task, self._payload)
            elif self._streams and self._schedule.running:
                yield joblib.delayed(idle)()
            else:
                return
