"""Decides which side of a split each sample is on.

Each group, or each sample, gets a point from 0 up to 1, and the fractions cut that line into
sides. A point never depends on what else is in the cache, so nothing changes sides as it grows.
Only an even split, for `stratify=` and `folds`, looks at all the groups together.

Users' validation sets rest on these draws: they must stay the same in every release.
"""

import contextlib
import hashlib
import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError, warn
from materialize.limits import whole_number
from materialize.sampling.indices import Indices, as_numpy
from materialize.sampling.sharing import Sharing
from materialize.schema.checksums import GOLDEN, mixed
from materialize.text import counted

_Points = NDArray[np.float64]

# Fractions such as [0.33, 0.33, 0.33] are meant to add up to 1.
_SUM_TOLERANCE = 0.011
_LONGEST_EXACT_RUN = 100
_USUAL_RUN = 20
_GOLDEN_RATIO = 0.6180339887498949
_STEP_RUNS = 1 << 16
_NAMED = 5


class Split:
    """`depth` counts the splits before this one, each of which drew other points."""

    def __init__(self, fractions: Any, seed: int, depth: int) -> None:
        self._fractions = _checked_fractions(fractions)
        self._seed = whole_number("seed", seed, 0, 2**128)
        self._salt = f"{self._seed} {depth} ".encode()
        self._edges = np.cumsum(self._fractions)[:-1]

    def of_groups(self, groups: Any, count: int) -> list[Indices]:
        """The indices on each side, given the group of each sample."""
        names, group_numbers = _distinct(_checked_groups(groups, count, "by"), "by")
        points = np.array([self._hash(name) for name in names], np.uint64) / 2.0**64
        sides = self._sides_of(points)[group_numbers]
        return self._members(sides, len(names), "group")

    def of_samples(self, count: int) -> list[Indices]:
        """The indices on each side, where samples have no groups.

        Each short run of samples is shared out by the fractions, at random. So the sizes are
        right to within a few samples, and yet a sample's side depends only on its index.
        """
        length = self._run_length()
        run_count = -(-count // length)
        sides = []
        for first in range(0, run_count, _STEP_RUNS):
            runs = np.arange(first, min(first + _STEP_RUNS, run_count))
            sides.append(self._sides_of(self._points_in(runs, length)))
        return self._members(np.concatenate(sides)[:count], count, "sample")

    def evenly(self, groups: Any, classes: Any, count: int, noun: str) -> list[Indices]:
        """The indices on each side, with each class as near to the fractions as can be.

        Either of `groups` and `classes` may be None. A warning calls a side by `noun`.
        """
        names, of_class = [b""], np.zeros(count, np.int64)
        if classes is not None:
            names, of_class = self._in_random_order(classes, count, "stratify")
        if groups is None:
            units, unit, sides = count, "sample", self._dealt(of_class)
        else:
            group_names, of_group = self._in_random_order(groups, count, "by")
            units, unit = len(group_names), "group"
            sides = Sharing(of_group, of_class, self._fractions).sides(self._noise)[of_group]
        members = self._members(sides, units, unit)
        _warn_of_lacking_classes(members, of_class, names, noun, unit)
        return members

    def _in_random_order(self, values: Any, count: int, option: str) -> tuple[list[bytes], Indices]:
        """As `_distinct`, in an order that the seed decides, and not the cache's own."""
        names, numbers_of_samples = _distinct(_checked_groups(values, count, option), option)
        order = np.argsort(np.array([*map(self._hash, names)], np.uint64), kind="stable")
        return [names[at] for at in order], np.argsort(order)[numbers_of_samples]

    def _noise(self, count: int, attempt: int) -> _Points:
        start = np.uint64(self._hash(b"attempt %d" % attempt))
        return _scrambled(np.arange(count, dtype=np.uint64) + start) / 2.0**64

    def _dealt(self, of_class: Indices) -> NDArray[Any]:
        """Deals the samples out class after class, each side's at even intervals."""
        count = len(of_class)
        ends = np.rint(np.cumsum(self._fractions) * count).astype(np.int64)
        sizes = np.diff(ends, prepend=0)
        turns = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
        dealt = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(turns, kind="stable")]
        for hand in np.split(dealt, np.bincount(of_class).cumsum()[:-1]):
            _give_each_side_one(hand, len(sizes))
        sides = np.empty(count, np.int64)
        sides[np.lexsort((self._noise(count, 0), of_class))] = dealt
        return sides

    def _run_length(self) -> int:
        """The shortest run that the fractions divide exactly, such as 5 for [0.8, 0.2]."""
        for length in range(1, _LONGEST_EXACT_RUN + 1):
            shares = self._fractions * length
            if np.allclose(shares, shares.round(), rtol=0, atol=1e-9):
                return length
        return _USUAL_RUN

    def _points_in(self, runs: Indices, length: int) -> _Points:
        """Evenly spaced points for each run, given to its samples in a random order."""
        start = self._hash(b"")
        indices = (runs[:, None] * length + np.arange(length)).astype(np.uint64)
        order = _scrambled(indices + np.uint64(start)).argsort(axis=1)
        # Runs round a share up or down in turn, so that the errors do not add up.
        shifts = (start / 2**64 + runs * _GOLDEN_RATIO) % 1
        points: _Points = (order + shifts[:, None]) / length
        return points.ravel()

    def _hash(self, name: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(self._salt + name, digest_size=8).digest(), "big")

    def _sides_of(self, points: _Points) -> NDArray[Any]:
        sides = np.searchsorted(self._edges, points, "right")
        return sides.astype(np.min_scalar_type(len(self._edges)))

    def _members(self, sides: NDArray[Any], units: int, unit: str) -> list[Indices]:
        all_units = counted(units, unit)
        if units < len(self._fractions):
            raise UsageError(
                f"{all_units} cannot fill {len(self._fractions)} sides: one would be empty with "
                f"any seed. Give fewer fractions, or more {unit}s."
            )
        members = [np.flatnonzero(sides == side) for side in range(len(self._fractions))]
        for side, indices in enumerate(members):
            if not len(indices):
                raise UsageError(
                    f"Side {side} of the split (fraction {self._fractions[side]:.3g}) is empty: "
                    f"none of the {all_units} fell on it with seed={self._seed}. "
                    "Try another seed, or a larger fraction."
                )
        return members


def _give_each_side_one(hand: Indices, sides: int) -> None:
    """`hand` has the side of each sample of a class. A small side may have had no turn."""
    if len(hand) >= sides:
        for side in np.flatnonzero(np.bincount(hand, minlength=sides) == 0):
            hand[(hand == np.bincount(hand).argmax()).argmax()] = side


def _warn_of_lacking_classes(
    members: list[Indices], of_class: Indices, names: list[bytes], noun: str, unit: str
) -> None:
    lines = []
    for side, indices in enumerate(members):
        lacking = np.flatnonzero(np.bincount(of_class[indices], minlength=len(names)) == 0)
        if len(lacking):
            texts = sorted(
                names[at].replace(b"\0", b",").decode(errors="replace") for at in lacking
            )
            more = f" and {len(texts) - _NAMED:,} more" if len(texts) > _NAMED else ""
            lines.append(f"{noun} {side} has no sample of class {', '.join(texts[:_NAMED])}{more}.")
    if lines:
        warn(
            f"{' '.join(lines[:_NAMED])} Too few {unit}s have those classes to go round. "
            "Make fewer or larger sides, or merge rare classes."
        )


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64. NumPy's own generators do not promise the same numbers in every version."""
    return mixed(values * GOLDEN)


def _checked_fractions(fractions: Any) -> NDArray[np.float64]:
    values = as_numpy(fractions)
    are_numbers = values.ndim == 1 and values.dtype.kind in "iuf"
    if not are_numbers or not (values > 0).all() or abs(values.sum() - 1) > _SUM_TOLERANCE:
        raise UsageError(
            "fractions must be positive numbers that add up to 1, such as [0.8, 0.2], "
            f"got {fractions!r}."
        )
    shares: NDArray[np.float64] = values.astype(np.float64) / values.sum(dtype=np.float64)
    return shares


def _checked_groups(groups: Any, count: int, option: str) -> NDArray[Any]:
    array = as_numpy(groups)
    if array.ndim not in (1, 2) or len(array) != count:
        got = f"an array of shape {array.shape}" if array.ndim else f"a {type(groups).__name__}"
        raise UsageError(
            f"{option} must be a field's name, or an array with one entry for each of the "
            f"{count:,} samples, got {got}."
        )
    if isinstance(groups, Sequence):
        # Each on its own. NumPy finds one type for all, so a "new" would turn 7.0 into "7.0".
        return np.fromiter((_plain(np.asarray(group)) for group in groups), object, count)
    return array


def _plain(values: NDArray[Any]) -> Any:
    return (values.astype(str) if values.dtype.kind == "M" else values).tolist()


def _distinct(groups: NDArray[Any], option: str) -> tuple[list[bytes], Indices]:
    """The name of each group, and the number of each sample's group."""
    if groups.ndim == 1 and groups.dtype.kind in "biuf":
        values, numbers_of_samples = np.unique(groups, return_inverse=True)
        return [_name(value, option) for value in values.tolist()], numbers_of_samples
    # Sorting text is far slower than hashing it.
    numbers_by_name: dict[bytes, int] = {}
    names = (_name(value, option) for value in _plain(groups))
    found = (numbers_by_name.setdefault(name, len(numbers_by_name)) for name in names)
    numbers_of_samples = np.fromiter(found, np.int64, len(groups))
    return list(numbers_by_name), numbers_of_samples


def _name(value: Any, option: str) -> bytes:
    """A group is the same whatever type holds it: 7, 7.0, "7" and b"7" are one patient."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str | os.PathLike):
        # Text with half of a surrogate pair has no bytes, and is refused below.
        with contextlib.suppress(UnicodeEncodeError):
            return str(value).encode("utf-8", "surrogateescape")
    if isinstance(value, list | tuple):
        return b"\0".join(_name(part, option) for part in value)
    if isinstance(value, numbers.Integral | np.bool_):
        return b"%d" % int(value)
    if isinstance(value, numbers.Real):
        number = float(value)
        return b"%d" % int(number) if number.is_integer() else repr(number).encode()
    raise UsageError(
        f"{option} must hold numbers or text, got {value!r}. Give every sample a name there."
    )
