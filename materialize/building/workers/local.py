"""Workers on this machine. They belong to one build, and end with it."""

import contextlib
import multiprocessing.connection
import os
import threading
import time
from collections.abc import Callable

import joblib

from materialize.building.assembly.collector import Collector
from materialize.building.stopping import check_stop
from materialize.building.workers.process import POLL_SECONDS, Died, Process
from materialize.building.workers.schedule import TaskSource
from materialize.building.workers.tasks import Failure, Job, Outcome, Task, run_task
from materialize.errors import SourceError


class Worker:
    """A process with a copy of the source. One that dies or hangs is replaced at its next task."""

    def __init__(self, job: Job, threads: int | None, told: set[str]) -> None:
        self._job, self._threads, self._told = job, threads, told
        self.process = Process(threads, told)
        self.task: Task | None = None
        self._has_source = self._has_died = False

    def wait_until_started(self) -> None:
        # If it has died, its first task will say so.
        with contextlib.suppress(Died):
            self.process.call(os.getpid)

    def start(self, task: Task) -> None:
        if self._has_died:
            self.process.close()
            self.process = Process(self._threads, self._told)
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
            self._workers.append(Worker(job, threads, told))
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
