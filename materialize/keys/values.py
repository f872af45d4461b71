"""What counts of a value from Python or a library, as simpler values."""

import copyreg
import enum
import functools
import hashlib
import io
import os
import random
import types
import warnings
from collections.abc import Iterator, MappingView
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.sources.kinds import is_a, is_image_flow, is_keras_source

# Objects that coordinate or report, and hold nothing that goes into a sample.
_INERT_MODULES = ("_thread", "threading", "logging", "tqdm", "multiprocessing.synchronize")
_LOADER_SETTINGS = {"_workers", "_use_multiprocessing", "_max_queue_size"}
_FLOW_POSITION = {"batch_index", "total_batches_seen", "index_array", "index_generator", "lock"}
_DATASET_PLUMBING = {
    "_variant_tensor_attr", "_graph_attr", "_options_attr", "_name", "_structure",
    "_element_spec", "_self_setattr_tracking", "_metadata",
}  # fmt: skip
_HASHED_AT_ONCE = 1 << 24


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's attributes, less a Keras source's position and loader settings."""
    skipped: set[str] = set()
    if is_keras_source(value):
        skipped = _LOADER_SETTINGS | (_FLOW_POSITION if is_image_flow(value) else set())
    return {name: item for name, item in sorted(vars(value).items()) if name not in skipped}


def array_digest(array: NDArray[Any]) -> str:
    digest = hashlib.sha256(f"{array.dtype.str} {array.dtype.name} {array.shape}".encode())
    step = max(_HASHED_AT_ONCE // max(array[:1].nbytes, 1), 1) if array.ndim else 1
    for start in range(0, len(array) if array.ndim else 1, step):
        digest.update(np.atleast_1d(array)[start : start + step].tobytes())
    return digest.hexdigest()


def library_name(thing: Any) -> str:
    """A dotted name without private modules, which move between releases."""
    module = getattr(thing, "__module__", None) or ""
    parts = [part for part in module.lstrip("_").split(".") if not part.startswith("_")]
    return ".".join([*parts, getattr(thing, "__qualname__", None) or thing.__name__])


def content_of(value: Any) -> Any:
    """Returns simpler values that are equal when two such objects would behave alike.

    Raises if the content cannot be seen.
    """
    kind = type(value)
    if (
        kind.__module__.startswith(_INERT_MODULES)
        or value is os.environ
        or value is np.random.random.__self__  # type: ignore[attr-defined]
        or value is random.random.__self__  # type: ignore[attr-defined]
        or (isinstance(value, io.IOBase) and _is_output(value))
    ):
        return "inert"
    if isinstance(value, os.PathLike):
        return "path", os.fspath(value)
    if isinstance(value, enum.Enum):
        return kind, value.name, value.value
    if isinstance(value, functools.partial):
        return "partial", value.func, value.args, sorted(value.keywords.items())
    if isinstance(value, types.MethodType):
        return "method", value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return kind.__name__, value.__func__
    if isinstance(value, property):
        return "property", value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return "property", value.func
    if isinstance(value, MappingView):
        return list(value)  # type: ignore[call-overload]
    if isinstance(value, types.MappingProxyType) or is_a(value, "numpy", "NpzFile"):
        return dict(value)
    if isinstance(value, np.ma.MaskedArray):
        return "masked", np.asarray(value.data), np.ma.getmaskarray(value)
    if isinstance(value, np.ndarray):
        return "objects", value.shape, value.tolist()
    if isinstance(value, np.dtype):
        return "dtype", str(value)
    if isinstance(value, np.random.Generator):
        seeds: Any = value.bit_generator.seed_seq
        if isinstance(getattr(seeds, "entropy", None), int) and seeds.entropy >= 2**96:
            return "a generator seeded by the system"
        return value.bit_generator.state
    if is_a(value, "multiprocessing", "Synchronized"):
        return value.value
    if is_a(value, "pandas", "DataFrame"):
        return "frame", value.index.tolist(), [(name, column) for name, column in value.items()]
    if is_a(value, "pandas", "Series", "Index"):
        return "column", np.asarray(value), list(value.index) if hasattr(value, "iloc") else None
    if is_keras_source(value):
        return kind, attributes_of(value)
    if is_a(value, "keras", "Layer"):
        return kind, _without_names(value.get_config()), value.get_weights()
    if is_a(value, "tensorflow", "DatasetV2"):
        items = sorted(vars(value).items())
        return kind, {name: item for name, item in items if name not in _DATASET_PLUMBING}
    if is_a(value, "tensorflow", "StructuredFunctionWrapper"):
        return value._func
    if is_a(value, "tensorflow", "_GeneratorState"):
        return value._generator
    return _as_pickle_sees(value)


def _is_output(file: Any) -> bool:
    mode = getattr(file, "mode", "")
    return (isinstance(mode, str) and mode[:1] in ("w", "a", "x")) or (
        not file.closed and not file.readable()
    )


def _without_names(config: Any) -> Any:
    """Numbers a model's layers in order, since Keras names them by how many came before."""
    numbers: dict[str, int] = {}

    def renamed(node: Any, key: Any = None) -> Any:
        if key == "dtype":
            return node.get("config") if isinstance(node, dict) else node
        if isinstance(node, dict):
            return {k: renamed(v, k) for k, v in node.items() if k != "shared_object_id"}
        if isinstance(node, list | tuple):
            return [renamed(item) for item in node]
        if isinstance(node, str) and (key == "name" or node in numbers):
            return numbers.setdefault(node, len(numbers))
        return node

    return renamed(config)


def _as_pickle_sees(value: Any) -> Any:
    """Pickle's view of an object is complete, or else it refuses. Nothing is pickled."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return type(value), parts
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
