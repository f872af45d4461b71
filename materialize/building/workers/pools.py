"""Runs tasks on workers, round after round.

Workers on this machine belong to one build, and end with it. Those on a cluster, such as Dask or
Ray, are reached through the backend of `joblib.parallel_config`.
"""

import contextlib
import functools
import itertools
import multiprocessing.connection
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import joblib
from joblib.parallel import LokyBackend, get_active_backend

from materialize.building.assembly.assembler import Collector
from materialize.building.checks.rehearsal import Rehearsal
from materialize.building.drawing import Failure
from materialize.building.process import POLL_SECONDS, Died, Process
from materialize.building.stopping import check_stop
from materialize.building.workers.tasks import (
    FirstTasks,
    Job,
    Outcome,
    Schedule,
    Task,
    TaskSource,
    run_task,
)
from materialize.errors import SourceError

# A backend that returns nothing until all its tasks end gets this many for each worker at a time.
_TASKS_IN_A_WAVE = 8
# In a cluster's worker: the child that draws for the latest run, and one task at a time for it.
_children: dict[str, "Worker"] = {}
_one_task = threading.Lock()
_ROUNDS_WITHOUT_PROGRESS = 3


class Worker:
    """A process with a copy of the source. One that dies or hangs is replaced at its next task."""

    def __init__(
        self, job: Job, threads: int | None, told: set[str], gpu: str | None = None
    ) -> None:
        self._job, self._new_process = job, functools.partial(Process, threads, told, gpu)
        self.process = self._new_process()
        self.task: Task | None = None
        self._has_source = self._has_died = False

    def wait_until_started(self) -> None:
        # If it has died, its first task will say so.
        with contextlib.suppress(Died):
            self.process.call(os.getpid)

    def start(self, task: Task) -> None:
        if self._has_died:
            self.process.close()
            self.process = self._new_process()
            self._has_source = self._has_died = False
        # The source may be large, so it is sent only when it is to be opened.
        opens = task.restart or not self._has_source
        job = self._job if opens else self._job._replace(payload=b"")
        self.process.start(run_task, job, task)
        self.task = task

    def poll(self, seconds: float = 0) -> Outcome | None:
        """How the task went, once it has ended."""
        assert self.task
        outcome: Outcome | None
        try:
            returned = self.process.poll(seconds)
            outcome = returned.value if returned else self._end_if_it_hangs(self.task)
        except Died as death:
            self._has_died = True
            activity = self.process.activity()
            item = activity.item if activity else None
            outcome = Outcome(self.task, 0, 0, Failure(SourceError(str(death)), "", item, "died"))
        if outcome:
            self.task = None
            failed_to_start = outcome.failure and outcome.failure.item is None
            # After a rehearsal, it may start its copy again.
            self._has_source = not failed_to_start and not outcome.task.rehearsal
        return outcome

    def _end_if_it_hangs(self, task: Task) -> Outcome | None:
        timeout, activity = self._job.sample_timeout, self.process.activity()
        if not timeout or not activity or time.monotonic() - activity.since < timeout:
            return None
        self.process.kill()
        self.process.wait()
        self._has_died = True
        if self.process.activity() != activity:
            # It finished the sample at the last moment, so no item is to blame.
            return Outcome(task, 0, 0)
        error = SourceError(f"a sample took more than sample_timeout={timeout:g} s")
        return Outcome(task, 0, 0, Failure(error, "", activity.item, "timed out"))

    def close(self) -> None:
        self.process.close()


class LocalPool(contextlib.ExitStack):
    def __init__(self, job: Job, count: int, stop: threading.Event) -> None:
        super().__init__()
        self._stop = stop
        self._workers: list[Worker] = []
        try:
            self._start_workers(job, count)
        except BaseException:
            self.close()
            raise

    def _start_workers(self, job: Job, count: int) -> None:
        cores = joblib.cpu_count()
        threads = max(cores // count, 1)
        told: set[str] = set()
        for number in range(count):
            if number == max(cores, 2):
                # Started all at once, more workers than cores would all be ready late. This way
                # the first ones are rehearsed while the rest start.
                for worker in self._workers:
                    worker.wait_until_started()
            gpu = job.gpus[number % len(job.gpus)] if job.gpus else None
            self._workers.append(Worker(job, threads, told, gpu))
            self.callback(self._workers[-1].close)
        self.callback(self._ask_all_to_end)

    def _ask_all_to_end(self) -> None:
        for worker in self._workers:
            worker.process.ask_to_end()

    def run_round(
        self,
        schedule: TaskSource,
        collector: Collector,
        may_return: Callable[[], bool] = lambda: False,
    ) -> None:
        """Keeps the workers busy until there is no task left, or the build has enough.

        It also returns once `may_return()`. Tasks that still run are then left for the next call.
        """
        while not (position := collector.position()).done and not may_return():
            check_stop(self._stop)
            for worker in self._workers:
                if worker.task is None and (task := schedule.next_task(position)):
                    worker.start(task)
            busy = [worker for worker in self._workers if worker.task]
            if not busy:
                return
            connections = [worker.process.connection for worker in busy]
            multiprocessing.connection.wait(connections, POLL_SECONDS)
            for worker in busy:
                if outcome := worker.poll():
                    schedule.finished(outcome)


def cluster_backend() -> Any:
    """The backend that the user chose, unless it is one of joblib's own for this machine."""
    backend, _ = get_active_backend()
    is_local = isinstance(backend, LokyBackend) or getattr(backend, "uses_threads", False)
    return None if is_local else backend


def usable_workers() -> int:
    backend, configured = get_active_backend()
    if cluster_backend():
        return int(backend.effective_n_jobs(configured or -1))
    if configured and configured > 0:
        return int(configured)
    # As in joblib, -1 is every core and -2 all but one.
    return max(int(joblib.cpu_count()) + 1 + int(configured or -1), 1)


def _run_in_child(job: Job, task: Task) -> Outcome:
    """Runs on the cluster, which would not say at which item a worker crashed, or end a hang."""
    with _one_task:
        if job.run not in _children:
            while _children:
                _children.popitem()[1].close()
            _children[job.run] = Worker(job, threads=None, told=set())
        child = _children[job.run]
        child.start(task)
        while (outcome := child.poll(POLL_SECONDS)) is None:
            pass
        return outcome


class ClusterPool(contextlib.ExitStack):
    def __init__(self, job: Job, count: int, stop: threading.Event) -> None:
        super().__init__()
        self._job, self._count, self._stop = job, count, stop
        backend = cluster_backend()
        self._streams = backend.supports_return_generator
        parallel = joblib.Parallel(
            # With one job, joblib would run the tasks here and not on the cluster.
            n_jobs=max(count, 2),
            backend=backend,
            batch_size=1,
            return_as="generator_unordered" if self._streams else "list",
        )
        self._parallel = self.enter_context(parallel)

    def run_round(
        self,
        schedule: TaskSource,
        collector: Collector,
        may_return: Callable[[], bool] = lambda: False,
    ) -> None:
        """Runs tasks until the schedule has none to give at the moment that joblib asks.

        It never returns early, since joblib would cancel the tasks that still run.
        """
        tasks = self._tasks(schedule, collector)
        if not self._streams:
            tasks = itertools.islice(tasks, _TASKS_IN_A_WAVE * self._count)
        # The source travels with each task. Dask would send shared data to a single worker, whose
        # death would then end the build.
        run = _run_in_child if self._job.is_guarded else run_task
        outcomes = self._parallel(joblib.delayed(run)(self._job, task) for task in tasks)
        try:
            for outcome in outcomes:
                check_stop(self._stop)
                # Assembly may have failed, or may be waiting for this thread.
                collector.position()
                schedule.finished(outcome)
        finally:
            if self._streams:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", module="joblib")
                    outcomes.close()

    def _tasks(self, schedule: TaskSource, collector: Collector) -> Iterator[Task]:
        # joblib calls this in threads of its own, where an error of assembly would be lost.
        with contextlib.suppress(Exception):
            while task := schedule.next_task(collector.position()):
                yield task


def draw_on_workers(
    job: Job,
    count: int,
    schedule: Schedule,
    collector: Collector,
    stop: threading.Event,
    rehearsal: Rehearsal | None,
) -> None:
    """Raises `NeedsCaller` if the workers do not make what this process makes."""
    pool_class = ClusterPool if cluster_backend() else LocalPool
    with pool_class(job, count, stop) as pool:
        position, idle_rounds = collector.settle(), 0
        if rehearsal:
            first_tasks = FirstTasks(schedule, position, count)
            pool.run_round(first_tasks, collector, may_return=first_tasks.are_enough)
            rehearsal.compare([(one.task.items, one.samples) for one in first_tasks.to_compare()])
            # The other workers went on meanwhile. Each must be idle, to be given the item it holds.
            pool.run_round(first_tasks, collector)
        while not position.done:
            if schedule.failures:
                raise schedule.skips.error_for(schedule.failures)
            if idle_rounds == _ROUNDS_WITHOUT_PROGRESS:
                raise SourceError(
                    f"The workers' files do not appear in {job.journal.path}. Put the cache on "
                    "storage that every worker shares, under the same path."
                )
            schedule.begin_round(position)
            pool.run_round(schedule, collector)
            # If an earlier sample cannot be stored, this raises that before any task's failure.
            earlier, position = position, collector.settle()
            idle_rounds = idle_rounds + 1 if position.cursor == earlier.cursor else 0
