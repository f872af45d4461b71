"""The loader's orders, in NumPy: which sample comes at each place.

    this host's place -> place in the epoch -> shuffled or drawn sample

As in order.py, each step is a pure function of the place, the seed and the epoch. Besides, each
full step serves the same samples however many hosts share its global batch, so a run can resume on
another number of them.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.sampling.indices import FRACTION_BITS, Indices, Weights, thresholds_of
from materialize.sampling.options import Epochs
from materialize.schema.checksums import GOLDEN, mixed

_Keys = NDArray[np.uint64]
Lookup = Callable[[Indices], Indices]

_ROUNDS = 8
# With fewer bits, the rounds would favour some permutations.
_LEAST_BITS = 4
# A small global batch takes turns among this many lanes.
_LEAST_LANES = 32


def _hashed(numbers: NDArray[Any]) -> _Keys:
    """The hash of SplitMix64."""
    return mixed(numbers.astype(np.uint64) + GOLDEN)


def _keyed(key: _Keys, numbers: NDArray[Any]) -> _Keys:
    return _hashed(key ^ _hashed(numbers))


def permuted(numbers: Indices, counts: Indices, keys: _Keys) -> Indices:
    """Where a permutation of `range(count)` puts each number. It needs no table.

    There is one count and one key, or one for each number. Numbers are scrambled within the next
    power of two, and again as long as they lie past the count.
    """
    bits = np.maximum(np.frexp(counts - 1)[1], _LEAST_BITS).astype(np.uint64)
    one = np.uint64(1)
    mask, half = (one << bits) - one, bits >> one
    round_keys = _keyed(keys, np.arange(2 * _ROUNDS)[:, None])
    settings = np.vstack([counts.astype(np.uint64), mask, half, round_keys])
    result, waiting = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(waiting):
        count, mask, half, *own_keys = settings[:, waiting] if len(keys) > 1 else settings
        values = result[waiting]
        for factor, term in zip(own_keys[::2], own_keys[1::2], strict=True):
            values *= factor | one
            values += term
            values &= mask
            values ^= values >> half
        result[waiting] = values
        waiting = waiting[values >= count]
    return result.astype(np.int64)


class Stretches(NamedTuple):
    """Neighbouring samples that are fetched together."""

    # The first position of each, and then the number of positions.
    edges: Indices
    # The piece that each lies in. Those of one piece are served in a row.
    pieces: Indices


class Order:
    """With `stretches`, a shuffle reads each of them only once.

    They are shuffled and laid end to end, each shuffled within. That line is cut into a lane for
    each row of the global batch, and a step takes the next sample of each lane. So a batch comes
    from as many places as it has samples, and a host fetches only its own lanes.
    """

    def __init__(
        self,
        epochs: Epochs,
        weights: Weights | None,
        view: Indices | None,
        stretches: Stretches | None,
    ) -> None:
        self._epochs, self._view = epochs, view
        self._thresholds = None if weights is None else thresholds_of(weights)
        self._is_random = epochs.options.shuffle or weights is not None
        self._stretches = stretches if self._is_random else None

    @property
    def name(self) -> str:
        """Equal for orders that are equal, given the samples, the seed and the global batch."""
        kind = "shuffled" if self._epochs.options.shuffle else "as stored"
        arrays: list[NDArray[Any]] = []
        if self._thresholds is not None:
            kind, arrays = "drawn by weight", [self._thresholds]
        if self._stretches:
            kind += ", in blocks"
            arrays += [*self._stretches, *([] if self._view is None else [self._view])]
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return f"{kind} {digest.hexdigest()[:12]}" if arrays else kind

    def places(self, own_places: Indices) -> Indices:
        """Maps this host's places, 0 up to `epochs.rows`, to the epoch's."""
        options = self._epochs.options
        if self._stretches:
            places = self._in_lanes(own_places)
        else:
            places = own_places * options.hosts + options.host
        # Padding repeats real samples, so that no model meets values it cannot handle.
        return places % self._epochs.count if self._epochs.padding else places

    def _in_lanes(self, own_places: Indices) -> Indices:
        options = self._epochs.options
        size, global_size = options.element_size, options.element_size * options.hosts
        full_steps = self._epochs.count // global_size
        step, row = np.divmod(own_places, size)
        row += options.host * size
        lanes_of_a_row = max(min(-(-_LEAST_LANES // global_size), full_steps), 1)
        taken, lane = np.divmod(step, lanes_of_a_row)
        each, longer = divmod(full_steps, lanes_of_a_row)
        first = row * full_steps + lane * each + np.minimum(lane, longer)
        last = first + each + (lane < longer) - 1
        # Every other lane runs backwards, so two that share a stretch need it at the same time.
        is_backwards = (row * lanes_of_a_row + lane) % 2
        in_a_lane = np.where(is_backwards, last - taken, first + taken)
        # The samples of a last, short step lie after the lanes, host by host.
        later_hosts = options.hosts - options.host - 1
        after_lanes = own_places + self._epochs.earlier_shares + later_hosts * full_steps * size
        return np.where(step < full_steps, in_a_lane, after_lanes)

    def of_epoch(self, seed: int, epoch: int) -> Lookup:
        """Returns the map from an epoch's places to the view's samples."""
        key, count = _keyed(_hashed(np.array([seed])), np.array([epoch])), self._epochs.count
        if self._stretches:
            drawn = None if self._thresholds is None else self._drawn(key, np.arange(count))
            return self._by_stretches(self._stretches, _hashed(key), drawn)
        if self._thresholds is not None:
            return lambda places: self._drawn(key, places)
        if self._is_random:
            return lambda places: permuted(places, np.array([count]), key)
        return lambda places: places

    def _drawn(self, key: _Keys, places: Indices) -> Indices:
        assert self._thresholds is not None
        fractions = (_keyed(key, places) >> np.uint64(64 - FRACTION_BITS)) * 2.0**-FRACTION_BITS
        return self._thresholds.searchsorted(fractions, "right")

    def _by_stretches(self, stretches: Stretches, key: _Keys, drawn: Indices | None) -> Lookup:
        # The epoch's samples in the files' order. None stands for all that are stored.
        samples, edges = drawn, stretches.edges
        if self._view is not None or drawn is not None:
            samples = np.arange(self._epochs.count) if drawn is None else drawn
            positions = samples if self._view is None else self._view[samples]
            rising = np.argsort(positions, kind="stable")
            samples, edges = samples[rising], positions[rising].searchsorted(edges)
        served = np.argsort(_keyed(key, stretches.pieces), kind="stable")
        firsts, lengths = edges[served], np.diff(edges)[served]
        ends = lengths.cumsum()

        def lookup(places: Indices) -> Indices:
            at = ends.searchsorted(places, "right")
            keys = _keyed(_hashed(key), at)
            found = firsts[at] + permuted(places - ends[at] + lengths[at], lengths[at], keys)
            return found if samples is None else samples[found]

        return lookup
