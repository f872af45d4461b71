"""Checks how a user picks samples: by indices, a mask or weights. Imports no TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError, warn

Indices = NDArray[np.int64]

Positions = NDArray[np.integer[Any]]

Weights = NDArray[np.float64]
# A weighted draw takes a random fraction of this many bits.
FRACTION_BITS = 53


class _NoSuchSample(UsageError, IndexError):
    """Also an `IndexError`, which is what `cache[i]` raises."""


def as_numpy(values: Any) -> NDArray[Any]:
    """What makes no array gives one of no dimensions, for the caller to refuse."""
    try:
        return np.asarray(values)
    except (TypeError, ValueError):
        return np.asarray(None)


def as_grid(indices: Any) -> NDArray[Any] | None:
    """None unless they are whole numbers in several dimensions."""
    array = as_numpy(None if isinstance(indices, range) else indices)
    return array if array.ndim > 1 and array.dtype.kind in "iu" else None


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
    array = as_numpy(indices)
    if array.ndim != 1:
        got = f"an array of shape {array.shape}" if array.ndim else f"a {type(indices).__name__}"
        raise UsageError(
            f"indices must be a flat list or array of whole numbers, or a mask, got {got}."
        )
    return array


class Runs(NamedTuple):
    """A view as runs of neighbouring samples: where each starts, and how many it holds."""

    starts: Positions
    lengths: Positions


def narrowed_view(positions: Positions, stored: int) -> Positions | None:
    """The positions among `stored` samples, or None if they are all of them, in order."""
    positions = positions.astype(np.int32 if stored < 2**31 else np.int64, copy=False)
    if len(positions) == stored and count_runs(positions) == 1:
        return None
    return positions


def count_runs(positions: Positions) -> int:
    return 1 + int(np.count_nonzero(np.diff(positions) != 1))


def as_runs(positions: Positions) -> Runs:
    breaks = np.flatnonzero(np.diff(positions) != 1) + 1
    edges = np.concatenate([[0], breaks, [len(positions)]])
    return Runs(starts=positions[edges[:-1]].astype(np.int64), lengths=np.diff(edges))


def checked_weights(weights: Any) -> Weights:
    """Returns one finite number of 0 or more for each sample, or says which is wrong."""
    values = as_numpy(weights)
    if values.ndim != 1 or not np.can_cast(values.dtype, np.float64, "same_kind"):
        got = f"{values.dtype} {values.shape}" if values.ndim else type(weights).__name__
        raise UsageError(
            f"weights must be a list or array of one number for each sample, got {got}. "
            "For weights by class, index them with the labels: by_class[cache.column('label')]."
        )
    values = values.astype(np.float64, copy=False)
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise UsageError(
            f"weights[{index}] is {values[index]}. A weight must be finite and not negative; "
            "0 leaves its sample out."
        )
    if not values.size:
        raise UsageError("weights is empty. Give one number for each sample.")
    if not values.any():
        raise UsageError("weights are all zero, so no sample can be drawn. Make one positive.")
    return values


def weights_of_each(count: int, given: Weights | None, balanced: Weights | None) -> Weights | None:
    """Those of `weights=` or of `balance=`, if there is one for each of `count` samples."""
    weights = given if balanced is None else checked_weights(balanced)
    if weights is not None and len(weights) != count:
        raise UsageError(
            f"weights has {len(weights):,} numbers, and there are {count:,} samples. "
            "Give one for each sample; for a view, one for each of the view's own."
        )
    return weights


def thresholds_of(weights: Weights) -> Weights:
    """Cuts 0 to 1 into a part for each sample, as wide as its weight. Returns where each ends."""
    # Scaled first, so that the sum of huge weights stays finite.
    ends: Weights = np.cumsum(weights / weights.max())
    ends /= ends[-1]
    return ends


def balancing_weights(column: NDArray[Any]) -> Weights:
    """Weights under which each distinct value (or row, such as a one-hot label) is as likely."""
    rows = column.reshape(len(column), -1)
    groups = np.zeros(len(rows), np.int64)
    for entries in rows.T:
        _, codes = np.unique(entries, return_inverse=True)
        _, groups = np.unique(groups * len(rows) + codes, return_inverse=True)
    weights: Weights = 1 / np.bincount(groups)[groups]
    return weights
