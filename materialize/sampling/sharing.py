"""Shares groups out among the sides of a split, so that each side gets its fraction of each class.

The largest groups are placed first, each where it adds least to a cost. Groups are then moved and
swapped for as long as that lowers it. All of it is plain arithmetic in a fixed order, so every
machine comes to the same result.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.sampling.indices import Indices

_Floats = NDArray[np.float64]

# A side's size counts as one more class, which only breaks ties.
_SIZE_WEIGHT = 0.01
# An empty side is worse than one that lacks classes, and that is worse than any unevenness.
_EMPTY_COST, _LACKING_COST = 1e7, 1e3
_ATTEMPTS = 8
# Swapping costs the square of the groups, and gains nothing once each is a small share.
_MOST_SWAP_CELLS = 1 << 20
_LEAST_GAIN = 1e-9


class Sharing:
    def __init__(self, of_group: Indices, of_class: Indices, fractions: _Floats) -> None:
        """`of_group` and `of_class` have a number for each sample, from 0 up with no gap."""
        self._fractions = fractions[:, None]
        self._groups, classes = int(of_group.max()) + 1, int(of_class.max()) + 1
        width = classes + 1
        cells = np.concatenate([of_group * width + of_class, of_group * width + classes])
        # For each group in turn, the classes that it has, and how many samples of each.
        cells, self._counts = np.unique(cells, return_counts=True)
        self._group_of_cell, self._classes = np.divmod(cells, width)
        self._edges = np.searchsorted(self._group_of_cell, np.arange(self._groups + 1))
        self._totals = np.bincount(self._classes, self._counts)
        self._weights = np.array([1.0] * classes + [_SIZE_WEIGHT])
        self._absence_costs = np.array([_LACKING_COST] * classes + [_EMPTY_COST])

    def sides(self, noise: Callable[[int, int], _Floats]) -> Indices:
        """The side of each group. `noise(count, attempt)` gives numbers from 0 up to 1."""
        shares = self._counts / self._totals[self._classes]
        sizes = np.maximum.reduceat(shares, self._edges[:-1])
        plain = self._placed(sizes)
        can_swap = self._groups**2 * len(self._totals) <= _MOST_SWAP_CELLS
        improved = self._improved if can_swap else lambda sides: sides
        # Another seed should give other sides, so a disturbed order is taken if it does as well.
        for attempt in range(_ATTEMPTS if can_swap else 1):
            sides = improved(self._placed(sizes * (0.5 + noise(self._groups, attempt))))
            if self._unevenness(sides) <= self._unevenness(plain):
                return sides
        return improved(plain)

    def _cost(self, held: NDArray[Any], fractions: Any, classes: Any = slice(None)) -> _Floats:
        """`held` has the samples of those classes along its last axis."""
        excess = held / self._totals[classes] - fractions
        uneven = excess * excess / fractions * self._weights[classes]
        costs: _Floats = (uneven + (held == 0) * self._absence_costs[classes]).sum(-1)
        return costs

    def _held(self, sides: Indices) -> Indices:
        held = np.zeros((len(self._fractions), len(self._totals)), np.int64)
        np.add.at(held, (sides[self._group_of_cell], self._classes), self._counts)
        return held

    def _unevenness(self, sides: Indices) -> float:
        return float(self._cost(self._held(sides), self._fractions).sum())

    def _placed(self, sizes: _Floats) -> Indices:
        sides = np.empty(self._groups, np.int64)
        held = np.zeros((len(self._fractions), len(self._totals)), np.int64)
        for group in np.argsort(-sizes, kind="stable").tolist():
            cells = slice(self._edges[group], self._edges[group + 1])
            classes, counts = self._classes[cells], self._counts[cells]
            before = self._cost(held[:, classes], self._fractions, classes)
            after = self._cost(held[:, classes] + counts, self._fractions, classes)
            sides[group] = side = (after - before).argmin()
            held[side, classes] += counts
        return sides

    def _improved(self, sides: Indices) -> Indices:
        # The last row is of no group. To swap with it is to move.
        counts = np.zeros((self._groups + 1, len(self._totals)), np.int64)
        counts[self._group_of_cell, self._classes] = self._counts
        sides, has_gained = sides.copy(), True
        while has_gained:
            pairs = itertools.combinations(range(len(self._fractions)), 2)
            has_gained = sum(self._swap(sides, counts, one, other) for one, other in pairs) > 0
        return sides

    def _swap(self, sides: Indices, counts: Indices, one: int, other: int) -> bool:
        """Makes the best swap between two sides, if any gains."""
        ours, theirs = (np.append(np.flatnonzero(sides == side), -1) for side in (one, other))
        moved = counts[ours, None] - counts[None, theirs]
        costs = self._cost(counts[ours].sum(0) - moved, self._fractions[one])
        costs += self._cost(counts[theirs].sum(0) + moved, self._fractions[other])
        row, column = np.unravel_index(costs.argmin(), costs.shape)
        if costs[row, column] >= costs[-1, -1] - _LEAST_GAIN:
            return False
        for group, side in ((ours[row], other), (theirs[column], one)):
            if group >= 0:
                sides[group] = side
        return True
