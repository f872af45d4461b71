"""Keeps TensorFlow's start-up log out of the processes that this package starts."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def quiet_tensorflow() -> None:
    """Call it before anything imports TensorFlow. A log level that the user chose is kept."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3" and _MUTER not in sys.meta_path:
        sys.meta_path.insert(0, _MUTER)


class _ImportMuter:
    """On some CPUs the import logs a notice about oneDNN, whatever the level.

    Only turning oneDNN off stops it, and that would change a source's speed and its rounding.
    """

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name) if name == "tensorflow" else None
        if spec and spec.loader:
            spec.loader.exec_module = _muted()(spec.loader.exec_module)
            return spec  # type: ignore[no-any-return]
        return None


_MUTER = _ImportMuter()


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
