"""Arrays, tensors and tables: they count by their values, and by what their dtypes add."""

import hashlib
import mmap
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.keys.code import short_hash
from materialize.keys.files import derived_digest
from materialize.keys.libraries.randomness import of_numpy_generator
from materialize.keys.objects import as_pickle_sees
from materialize.keys.parts import (
    Annotated,
    Attributes,
    Entry,
    Group,
    Ints,
    Named,
    Unnamed,
    attribute,
    column,
)
from materialize.keys.project import Rules
from materialize.sources.kinds import is_a

_HASHED_AT_ONCE = 1 << 24
_WORTH_REMEMBERING = 1 << 20


@dataclass
class ArrayBytes:
    """An array that counts by its dtype, its shape and its bytes."""

    array: NDArray[Any]

    @property
    def description(self) -> str:
        return f"{self.array.dtype.name} {self.array.shape}"

    def digest(self) -> str:
        array = self.array
        mapped = _mapped_file(array) if array.nbytes >= _WORTH_REMEMBERING else None
        if mapped is None:
            return self._read()
        view = f"{mapped.offset} {array.dtype.str} {self.description} {array.strides}"
        return derived_digest(mapped.path, view, self._read)

    def _read(self) -> str:
        digest = hashlib.sha256(f"{self.array.dtype.str} {self.description}".encode())
        rows = np.atleast_1d(self.array)
        step = max(_HASHED_AT_ONCE // max(rows[:1].nbytes, 1), 1)
        for start in range(0, len(rows), step):
            digest.update(rows[start : start + step].tobytes())
        return short_hash(digest.hexdigest())


def of_numpy(value: Any, rules: Rules) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _array(value)
    if isinstance(value, np.dtype):
        return Annotated(Group(tuple, ["dtype", str(value)]), _metadata(value))
    if is_a(value, "numpy", "NpzFile"):
        return dict(value)
    return of_numpy_generator(value, rules)


def _array(value: Any) -> Any:
    dtype = value.dtype
    is_plain = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    if is_plain and dtype.kind not in "OUT" and not dtype.hasobject:
        stored = ArrayBytes(_without_padding(value))
        has_more = dtype.names or dtype.metadata
        return Annotated(stored, (str(dtype), _metadata(dtype))) if has_more else stored
    if isinstance(value, np.generic) and not dtype.names:
        return None
    if isinstance(value, np.ma.MaskedArray):
        data = Group(tuple, ["masked", np.asarray(value.data), Unnamed(np.ma.getmaskarray(value))])
        usual = np.ma.array(np.empty(0, dtype)).fill_value
        return Annotated(data, None if value.fill_value == usual else value.fill_value)
    items = Group(tuple, ["objects", Unnamed(value.shape), value.tolist()])
    if is_plain:
        return Annotated(items, str(dtype) if dtype.names else _metadata(dtype))
    # A subclass may keep a unit, or a voxel's size, in attributes.
    return Annotated(items, (type(value), str(dtype), getattr(value, "__dict__", None)))


def _without_padding(value: Any) -> NDArray[Any]:
    """On x86 a long double fills only ten of its bytes, and the rest hold whatever was there."""
    array = np.asarray(value)
    if isinstance(value, np.longdouble | np.clongdouble) and np.finfo(np.longdouble).nmant == 63:
        array.reshape(1).view(np.uint8).reshape(-1, np.longdouble().itemsize)[:, 10:] = 0
    return array


def _metadata(dtype: np.dtype[Any]) -> Any:
    return dict(dtype.metadata) if dtype.metadata else None


_MAPS = Path("/proc/self/maps")


class _MappedFile(NamedTuple):
    path: str
    # Where in the file the array's first element lies.
    offset: int


def _mapped_file(array: NDArray[Any]) -> _MappedFile | None:
    """Asks Linux, since the array's own `filename` may by now be another file's."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or not _MAPS.exists():
        return None
    address = array.ctypes.data
    for line in os.fsdecode(_MAPS.read_bytes()).splitlines():
        addresses, permissions, offset, *_, path = line.split(maxsplit=5)
        start, end = (int(text, 16) for text in addresses.split("-"))
        # Writing through a map need not change the file's times.
        if start <= address < end and permissions == "r--s":
            return _MappedFile(path, int(offset, 16) + address - start)
    return None


_LONG_INDEX = 64


def of_pandas(value: Any, rules: Rules) -> Any:
    """pandas's frames, series and indexes: their values, and what their dtypes and names add."""
    if is_a(value, "pandas", "DataFrame"):
        return _frame(value)
    if is_a(value, "pandas", "Series"):
        labels = _labels(name=value.name, attrs=value.attrs, index=_index_labels(value.index))
        dtypes = _labels(values=_dtype(value), index=_dtype(value.index))
        index = Named(attribute("index"), _iterated(value.index))
        return Annotated(Group(tuple, ["column", np.asarray(value), index]), dtypes, labels)
    if is_a(value, "pandas", "Index"):
        values = Group(tuple, ["column", np.asarray(value), None])
        return Annotated(values, _dtype(value), _index_labels(value))
    return None


def _frame(frame: Any) -> Annotated:
    # Each column's hash covers the index. As one shared object, it is hashed only once.
    iterated = _iterated(frame.index)
    # Some extension dtypes give other scalars when they are iterated than `tolist` does.
    listed = iterated if isinstance(frame.index.dtype, np.dtype) else frame.index.tolist()
    columns = []
    for name, series in frame.items():
        values = Group(tuple, ["column", np.asarray(series), Unnamed(iterated)])
        columns.append(Entry(column(name), name, Annotated(values, _dtype(series))))
    table = Group(tuple, ["frame", Named(attribute("index"), listed), Group(list, columns)])
    labels = _labels(
        attrs=frame.attrs, index=_index_labels(frame.index), columns=_index_labels(frame.columns)
    )
    return Annotated(table, _labels(index=_dtype(frame.index)), labels)


def _iterated(index: Any) -> Any:
    if not isinstance(index.dtype, np.dtype):
        return list(index)
    is_long_and_whole = index.dtype.kind in "iu" and len(index) > _LONG_INDEX
    return Ints(index.tolist()) if is_long_and_whole else index.tolist()


def _dtype(values: Any) -> Any:
    """What is lost of an extension dtype when its values become a NumPy array, if anything."""
    dtype = values.dtype
    if is_a(values, "pandas", "MultiIndex"):
        return _labels(**{f"level{n}": _dtype(level) for n, level in enumerate(values.levels)})
    # Text and times with a zone keep their meaning, value by value.
    if isinstance(dtype, np.dtype) or is_a(dtype, "pandas", "StringDtype", "DatetimeTZDtype"):
        return None
    if is_a(dtype, "pandas", "CategoricalDtype"):
        return "category", dtype.categories.tolist(), dtype.ordered
    # Whole numbers with gaps become floats, which lose the last digits of a large id.
    exact = values.dropna().tolist() if dtype.kind in "iu" and values.hasnans else None
    return str(dtype), exact


def _index_labels(index: Any) -> Any:
    names = list(index.names) if any(name is not None for name in index.names) else None
    is_narrow = isinstance(index.dtype, np.dtype) and index.dtype.itemsize < 8
    dtype = str(index.dtype) if is_narrow else None
    return _labels(names=names, freq=getattr(index, "freqstr", None), dtype=dtype)


def _labels(**labels: Any) -> dict[str, Any] | None:
    """Those that are set, or None if none is."""
    unset = [name for name, label in labels.items() if label is None or _is_empty_dict(label)]
    return {name: label for name, label in labels.items() if name not in unset} or None


def _is_empty_dict(label: Any) -> bool:
    return isinstance(label, dict) and not label


_NOTES = {"_has_canonical_format", "_has_sorted_indices"}


def of_scipy(value: Any, rules: Rules) -> Any:
    """SciPy's sparse matrices, which note facts about themselves when they are first used."""
    return as_pickle_sees(value, rules, without=_NOTES)


def of_torch(value: Any, rules: Rules) -> Any:
    """PyTorch's tensors, whose pickled form holds a memory address."""
    if is_a(value, "torch", "SummaryWriter") and rules.uses_new_rule():
        return "inert"
    if not is_a(value, "torch", "Tensor"):
        return None
    torch = sys.modules["torch"]
    # A subclass, such as MONAI's MetaTensor, keeps its metadata in attributes.
    with torch._C.DisableTorchFunctionSubclass():
        shape, values = tuple(value.shape), _values(value.detach().cpu(), torch)
    return type(value), str(value.dtype), Unnamed(shape), Unnamed(values), Attributes(vars(value))


def _values(tensor: Any, torch: Any) -> Any:
    if tensor.is_quantized:
        return _values(tensor.dequantize(), torch)
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _values(sparse.indices(), torch), _values(sparse.values(), torch)
    # As bytes, since NumPy lacks some of PyTorch's dtypes.
    flat = tensor.resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
