"""The order for readers that fetch whole ranges of neighbouring rows, such as a bucket's.

An epoch is a permutation of the ranges. Each host takes an equal, consecutive part of it, and
reads a few ranges at a time. Each of those is shuffled, and they give one row each in turn.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from materialize.sampling.options import Epochs
from materialize.sampling.order import shuffled_range

# A small cache is cut finer, so that the order of its ranges is shuffled too.
_LEAST_RANGES = 32


class Ranges(NamedTuple):
    """One range, or a vector of them."""

    span: tf.Tensor
    # Counted from the span's own first row.
    first_row: tf.Tensor
    rows: tf.Tensor
    # Where the range starts among this host's rows of the epoch.
    place: tf.Tensor


class Cut(NamedTuple):
    """How to cut one span into ranges."""

    rows: int
    step: int
    # The rows of its first range's step that lie before the span.
    before: int = 0


def even_step(count: int, longest: int) -> int:
    """The rows in a range, for spans that can be cut anywhere."""
    return max(min(longest, count // _LEAST_RANGES), 1)


class RangeOrder:
    def __init__(self, epochs: Epochs, cuts: list[Cut], mixed: int) -> None:
        """`mixed` ranges make a group, if the order is shuffled."""
        self.epochs = epochs
        self._mixed = mixed if epochs.options.shuffle else 1
        self._cuts = np.concatenate([_ranges_of(span, cut) for span, cut in enumerate(cuts)])

    def groups(self, seed: tf.Tensor, skipped: tf.Tensor) -> tuple[Ranges, tf.Tensor]:
        """This host's ranges, and how many of them make a group to be mixed.

        Groups that lie wholly among the `skipped` rows are left out.
        """
        ranges = self._own_ranges(seed)
        count = tf.size(ranges.rows, tf.int64)
        # The ranges that would make a last, small group are shared among the others.
        groups = tf.maximum(count // self._mixed, 1)
        size = tf.maximum(-(-count // groups), 1)
        passed = tf.math.count_nonzero(ranges.place + ranges.rows <= skipped)
        first = tf.where(passed == count, count, passed // size * size)
        return Ranges(*(column[first:] for column in ranges)), size

    def within(self, part: Ranges, seed: tf.Tensor) -> tf.Tensor:
        """The order of one range's rows."""
        if self.epochs.options.shuffle:
            return shuffled_range(part.rows, seed + tf.stack([1 + part.place, 0]))
        return tf.range(part.rows)

    def _own_ranges(self, seed: tf.Tensor) -> Ranges:
        cuts = self._cuts
        if self.epochs.options.shuffle:
            cuts = tf.gather(cuts, shuffled_range(len(cuts), seed))
        span, first_row, rows = tf.unstack(cuts, axis=1)
        place = tf.cumsum(rows, exclusive=True) - self.epochs.earlier_shares
        # A range that crosses either end of this host's part is trimmed to it.
        own_rows = self.epochs.rows - self.epochs.padding
        begin = tf.clip_by_value(place, 0, own_rows)
        end = tf.clip_by_value(place + rows, 0, own_rows)
        trimmed = Ranges(span, first_row + begin - place, end - begin, begin)
        return Ranges(*(column[begin < end] for column in trimmed))


def _ranges_of(span: int, cut: Cut) -> NDArray[np.int64]:
    """A row for each range: its span, first row and length."""
    edges = np.arange(-cut.before, cut.rows + cut.step, cut.step).clip(0, cut.rows)
    return np.stack([np.full(len(edges) - 1, span), edges[:-1], np.diff(edges)], 1)
