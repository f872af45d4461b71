"""Turns one field of a sample, of whatever type the source gave it, into a NumPy array."""

import collections
import decimal
import fractions
import functools
import numbers
import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.limits import MAX_RANK
from materialize.schema.fields import DTYPES
from materialize.schema.tree import TEXT, Unstorable, lost_attribute

# Types that have nothing but what is stored of them.
_WHOLE = frozenset({bool, int, float, complex, str, bytes, np.ndarray, *np.sctypeDict.values()})

# Of MONAI's tensors, xarray's arrays and torchvision's boxes.
_METADATA = ("affine", "meta", "coords", "attrs", "canvas_size")


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def as_array(leaf: Any) -> NDArray[Any]:
    """Returns native numbers, or an object array of bytes."""
    if type(leaf) is np.ndarray:
        array = leaf
    else:
        _refuse_in_part(leaf)
        if isinstance(leaf, TEXT):
            return np.array(_as_bytes(leaf), object)
        array = _converted(leaf)
    if array.dtype.kind in "OSUT":
        return _from_objects(array)
    if array.dtype.kind == "b":
        # PIL's one-bit images hold 255 for true, which TensorFlow would cast to 255.
        return np.asarray(array.view(np.uint8) != 0)
    if dtype_name(array.dtype) not in DTYPES:
        raise Unstorable(f"is {array.dtype}. Convert it to one of {sorted(DTYPES)}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def dropped_metadata(leaf: Any) -> str:
    """A warning, if a library's array knows where its values lie and only the values are stored."""
    kind = type(leaf)
    if kind in _WHOLE or not hasattr(kind, "__array__"):
        return ""
    own = getattr(leaf, "__dict__", ())
    present = (name for name in _METADATA if hasattr(kind, name) or name in own)
    dropped = [name for name in present if _says_something(name, getattr(leaf, name, None))]
    if not dropped:
        return ""
    return (
        f"is a {kind.__name__}, of which only the values are stored, and not its "
        f"{' or '.join(dropped)}. Yield what you need of that as fields of their own, such as "
        f"value.{dropped[0]}, and np.asarray(value) in its place to silence this."
    )


def _says_something(name: str, metadata: Any) -> bool:
    if isinstance(metadata, Mapping):
        # MONAI gives every tensor these.
        return bool(metadata.keys() - {"affine", "space"})
    if name == "affine" and metadata is not None:
        matrix = np.asarray(metadata)
        return not matrix.ndim or bool((matrix != np.eye(matrix.shape[-1])).any())
    return isinstance(metadata, tuple)


def _converted(leaf: Any) -> NDArray[Any]:
    try:
        array = np.asanyarray(leaf)
        if array.dtype.kind in "SU":
            # NumPy's own string types drop trailing zero bytes.
            array = np.array(leaf, object)
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        remedy = (
            "Call .detach() on it" if "requires grad" in str(error) else "Yield a rectangular one"
        )
        raise Unstorable(f"is not an array ({error}). {remedy}.") from None
    # A variable of a netCDF file shows its mask only now.
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise _not_dense(leaf)
    array = np.asarray(array)
    if array.dtype.kind in "fc" and (_is_listed(leaf) or hasattr(type(leaf), "iloc")):
        _refuse_rounded_ints(leaf, array)
    return array


def _is_listed(value: Any) -> bool:
    """Whether NumPy takes it item by item."""
    return isinstance(value, list | tuple | collections.deque | collections.UserList)


def _refuse_in_part(value: Any, depth: int = 0) -> None:
    """Raises if NumPy would keep only a part of the value, or of an item in it."""
    kind = type(value)
    if kind in _WHOLE:
        return
    if loss := lost_attribute(value):
        raise Unstorable(loss)
    if _is_listed(value):
        if depth <= MAX_RANK and not _WHOLE.issuperset(map(type, value)):
            for item in value:
                _refuse_in_part(item, depth + 1)
    elif isinstance(value, TEXT):
        return
    elif isinstance(value, np.ma.MaskedArray) or re.search("Ragged|Sparse|Masked", kind.__name__):
        raise _not_dense(value)
    elif hasattr(kind, "__array__"):
        if _has_unit(value):
            raise Unstorable(
                f"holds a {kind.__name__}, whose unit would be lost. "
                "Convert it to one unit, and yield the bare numbers."
            )
    elif _iterates_over_keys(value):
        raise Unstorable(
            f"holds a {kind.__name__}, of which only the keys would be stored. "
            "Yield it as text, such as str(value), or yield the numbers that you need of it."
        )


def _not_dense(value: Any) -> Unstorable:
    if not re.search("Ragged|Sparse", type(value).__name__):
        return Unstorable(
            f"is a {type(value).__name__}, whose mask would be lost. Yield dense arrays: "
            "np.ma.filled(value, fill), and np.ma.getmaskarray(value) as a field of its own."
        )
    return Unstorable(
        f"is a {type(value).__name__}. Yield its parts as dense arrays instead (.to_tensor(), "
        "tf.sparse.to_dense, or values and indices); their sizes may vary between samples."
    )


def _has_unit(array: Any) -> bool:
    """The quantities of Pint, Astropy and unyt. A table's column of that name is no unit."""
    own = getattr(array, "__dict__", ())
    names = (name for name in ("unit", "units") if hasattr(type(array), name) or name in own)
    return any(getattr(array, name, None) is not None for name in names)


def _iterates_over_keys(value: Any) -> bool:
    """NumPy takes anything with a length and an index for a sequence, even a mapping or a graph."""
    kind = type(value)
    if hasattr(kind, "keys"):
        return True
    is_container = all(hasattr(kind, name) for name in ("__len__", "__getitem__", "__iter__"))
    if not is_container or isinstance(value, Sequence) or hasattr(kind, "__array_interface__"):
        return False
    try:
        return len(value) > 0 and type(value[0]) is not type(next(iter(value)))
    except (LookupError, TypeError):
        return True


def _refuse_rounded_ints(items: Any, array: NDArray[Any]) -> None:
    """NumPy turns ints to floats if they are mixed with floats, or if no int type holds all."""
    large = np.argwhere(abs(array) >= np.float64(2**53))
    if len(large) and not _is_listed(items):
        # pandas does the same to columns, and to whole numbers with gaps.
        items = items.astype(object).to_numpy()
    for at in large:
        item = functools.reduce(operator.getitem, at.tolist(), items)
        if isinstance(item, int | np.integer) and int(item) != array[tuple(at)].item():
            raise Unstorable(
                f"holds {item}, which does not fit in the {array.dtype} that its list needs. "
                "Yield an array of the dtype that you mean."
            )


def _from_objects(array: NDArray[Any]) -> NDArray[Any]:
    """Text, or numbers held as objects, as in a row of a data frame."""
    items = list(array.flat)
    for item in items:
        if isinstance(item, fractions.Fraction | decimal.Decimal):
            raise Unstorable(
                f"holds a {type(item).__name__}, which no dtype holds exactly. "
                "Yield float(value), or value.as_integer_ratio() for two whole numbers."
            )
    others = [item for item in items if not isinstance(item, numbers.Complex | np.bool_)]
    if others or not items:
        # Among numbers, anything else is an error. It should name a None, not the first number.
        is_mixed = len(others) < len(items)
        strings = [_as_bytes(item) for item in (others + items if is_mixed else items)]
        return np.array(strings, object).reshape(array.shape)
    if np.asarray(items).dtype.kind == "O":
        raise Unstorable(
            "holds a number that does not fit in 64 bits. Yield it as text or a float."
        )
    return as_array(items).reshape(array.shape)


def _as_bytes(item: Any) -> bytes:
    if not isinstance(item, TEXT):
        came = "None" if item is None else f"a Python {type(item).__name__}"
        raise Unstorable(
            f"was expected to hold numbers or text, got {came}. "
            "Yield a number, text or an array in its place, or leave it out."
        )
    text = os.fspath(item) if isinstance(item, os.PathLike) else item
    try:
        return text.encode("utf-8", "surrogateescape") if isinstance(text, str) else bytes(text)
    except UnicodeError as error:
        raise Unstorable(f"is not valid Unicode ({error}). Yield it as bytes.") from None
