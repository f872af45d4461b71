"""A reader in a process of its own. In a shared heap, some spent half their time in page faults."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.measure import epochs_rate

_datasets: dict[str, Any] = {}


class Contestant(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def enter(self, make: Callable[..., dict[str, Any]], *args: Any) -> list[str]:
        """Has the process keep the datasets that `make` returns, and gives their names."""
        return self.submit(_keep, make, *args).result()

    def rate(self, name: str, samples: int) -> float:
        return self.submit(_warm_rate, name, samples).result()


def _keep(make: Callable[..., dict[str, Any]], *args: Any) -> list[str]:
    _datasets.update(make(*args))
    return list(_datasets)


def _warm_rate(name: str, samples: int) -> float:
    # Untimed: a virtual machine may drop a file's pages while the others take their turns.
    epochs_rate(_datasets[name], samples, 0)
    return epochs_rate(_datasets[name], samples)
