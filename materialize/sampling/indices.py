"""Checks the indices or the mask by which a user picks samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError, warn

Indices = NDArray[np.int64]


class _NoSuchSample(UsageError, IndexError):
    """Also an `IndexError`, which is what `cache[i]` raises."""


def checked_indices(indices: Any, count: int) -> Indices:
    """Turns indices, a slice or a mask into a new array of indices from 0 up to `count`."""
    array = _as_array(indices, count)
    if array.dtype == np.bool_:
        if len(array) != count:
            raise _NoSuchSample(
                f"A mask needs one entry for each sample: {count:,}, got {len(array):,}. "
                "Make it from this same cache or view, as in cache.column('label') == 1."
            )
        return np.flatnonzero(array)
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise UsageError(
            f"indices must be whole numbers or a mask of True and False, got {array.dtype} "
            f"values such as {array[:1].tolist()[0]!r}."
        )
    lowest, highest = int(array.min()), int(array.max())
    if lowest < -count or highest >= count:
        wrong = highest if highest >= count else lowest
        raise _NoSuchSample(
            f"There is no sample {wrong} in a cache of {count}. "
            f"An index must be from {-count} to {count - 1}."
        )
    checked = array.astype(np.int64)
    if lowest < 0:
        checked %= count
    return checked


def checked_selection(indices: Any, count: int) -> Indices:
    """The same, for a view, which cannot be empty."""
    checked = checked_indices(indices, count)
    if not len(checked):
        raise UsageError(
            "The selection is empty, and a view needs at least one sample. If the mask compares "
            "single values of text, compare with bytes: sample['slide'] == b'S-017'."
        )
    is_list_of_flags = len(checked) == count > 2 and checked.max() == 1
    if is_list_of_flags:
        warn(
            "These 0s and 1s are taken as indices, so the view repeats the first two samples. "
            "For a mask, pass True and False, as in cache.column('label') == 1."
        )
    return checked


def _as_range(indices: slice, count: int) -> range:
    try:
        return range(count)[indices]
    except (TypeError, ValueError):
        raise UsageError(
            f"A slice needs whole numbers or None, and a step other than 0, got {indices!r}."
        ) from None


def _as_array(indices: Any, count: int) -> NDArray[Any]:
    if isinstance(indices, slice):
        indices = _as_range(indices, count)
    if isinstance(indices, range):
        if indices:
            # Its ends are checked first, since a wrong range may not fit in memory.
            checked_indices([indices[0], indices[-1]], count)
        # With one index or none, its numbers may be too large for NumPy.
        if len(indices) < 2:
            return np.array(list(indices), np.int64)
        return np.arange(indices.start, indices.stop, indices.step)
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1:
        got = f"an array of shape {array.shape}" if array.ndim else f"a {type(indices).__name__}"
        raise UsageError(
            f"indices must be a flat list or array of whole numbers, or a mask, got {got}."
        )
    return array
