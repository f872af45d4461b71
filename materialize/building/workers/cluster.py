"""Workers on a cluster, such as Dask or Ray, through the backend of `joblib.parallel_config`."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import joblib
from joblib.parallel import LokyBackend, get_active_backend

from materialize.building.assembly.collector import Collector
from materialize.building.stopping import check_stop
from materialize.building.workers.local import Worker
from materialize.building.workers.process import POLL_SECONDS
from materialize.building.workers.schedule import TaskSource
from materialize.building.workers.tasks import Job, Outcome, Task, run_task

# A backend that returns nothing until all its tasks end gets this many for each worker at a time.
_TASKS_IN_A_WAVE = 8
# In a cluster's worker: the child that draws for the latest run, and one task at a time for it.
_children: dict[str, Worker] = {}
_one_task = threading.Lock()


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
