"""Arrays of text that give the right mask when they are compared with `str`.

Their values stay plain `bytes`. A subclass of `bytes` would not do: NumPy fails to make an array of
one, and a source that is given one would get another key.
"""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.schema.fields import Field, Schema
from materialize.schema.tree import flatten_like

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_COMPARING_FUNCTIONS = {
    "isin",
    "in1d",
    "intersect1d",
    "setdiff1d",
    "setxor1d",
    "union1d",
    "array_equal",
    "array_equiv",
}


class TextArray(np.ndarray[Any, Any]):
    """An object array of `bytes`. A `str` that it is compared with counts as its UTF-8."""

    # So that `np.concatenate` gives one too.
    __array_priority__ = 1.0

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        convert = _encoded if ufunc in _COMPARISONS and self._holds_bytes() else _plain
        keywords = {name: _plain(value) for name, value in kwargs.items()}
        return getattr(ufunc, method)(*map(convert, inputs), **keywords)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ not in _COMPARING_FUNCTIONS or not self._holds_bytes():
            return super().__array_function__(func, types, args, kwargs)
        result = func(*map(_encoded, args), **{k: _encoded(v) for k, v in kwargs.items()})
        return result.view(TextArray) if getattr(result, "dtype", None) == "O" else result

    def _holds_bytes(self) -> bool:
        """NumPy keeps the class for arrays that are made from this one, as by `astype(str)`."""
        return self.size > 0 and isinstance(self.flat[0], bytes)


def comparable(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    """The stacked values of a field, as a `TextArray` if they are text."""
    if field.dtype != "string":
        return values
    if field.varies:
        return np.fromiter(map(comparable_value, values), object, len(values))
    return values.view(TextArray)


def comparable_value(value: Any) -> Any:
    """One sample's value of any field."""
    is_text_array = isinstance(value, np.ndarray) and value.dtype == object
    return value.view(TextArray) if is_text_array else value


def comparable_samples(schema: Schema, samples: Iterator[Any]) -> Iterator[Any]:
    if not any(field.dtype == "string" and field.shape for field in schema.fields):
        return samples
    tree = schema.tree
    return (tree.pack(map(comparable_value, flatten_like(tree, sample))) for sample in samples)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, TextArray) else value


def _encoded(value: Any) -> Any:
    """An operand, with any `str` in it as `bytes`."""
    if isinstance(value, TextArray) and value._holds_bytes():
        return _plain(value)
    if value is None or isinstance(value, int):
        return value
    # NumPy takes a set for one object, which equals nothing.
    is_set = isinstance(value, Set)
    items = np.array(list(value) if is_set else _plain(value), object)
    encoded = (
        item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item
        for item in items.flat
    )
    return np.fromiter(encoded, object, items.size).reshape(items.shape)
