"""The orders for readers that can fetch any row: which sample comes at each place.

    this host's place -> place in the epoch -> shuffled or drawn sample -> position in the files

Each step is a pure function of the place and the epoch's seed, which is two int64. So hosts agree
with no word between them, `start` reads nothing that it skips, and the order does not depend on
the batch size (except in blocks, which are mixed more widely for a larger batch).

A cache that is still changing has no epochs, but rounds of distinct samples, drawn evenly.
"""

import copy
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from materialize.sampling.indices import (
    FRACTION_BITS,
    Positions,
    Weights,
    as_runs,
    count_runs,
    thresholds_of,
)
from materialize.sampling.options import Epochs, ReadOptions

# Maps a vector of int64 positions to another.
Lookup = Callable[[tf.Tensor], tf.Tensor]

# Up to here a table is small, and faster than the cipher, which has a large fixed cost.
TABLE_SIZE = 1 << 17
_EVEN_BITS = 0x5555555555555555

# A view whose runs are this long on average is kept as runs, which take less room.
_LONG_RUN = 16

# The kernel reads ahead, which wastes a megabyte or two at the ends of each run.
RUN_BYTES = 32 << 20
_MOST_RUN_ROWS = 1 << 16
# Within a run, a sample moves at most this far.
_JITTER_BYTES = 512 << 10
_LEAST_JITTER = 4
# How many runs a window has.
LEAST_WIDTH, _UNBATCHED_WIDTH, _MOST_WIDTH = 128, 512, 8192

# Maps two vectors of int64 to a third.
_Pairing = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# For a round. Not `TABLE_SIZE`: changing either would change seeded orders.
_ROUND_TABLE_SIZE = 1 << 18


def permutation(count: int, seed: tf.Tensor) -> Lookup:
    return by_table(count, seed) if count <= TABLE_SIZE else by_cipher(count, seed)


def shuffled_range(count: int | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(count, dtype=tf.int64), seed, "philox")


def by_table(count: int | tf.Tensor, seed: tf.Tensor) -> Lookup:
    table = shuffled_range(count, seed)
    return lambda positions: tf.gather(table, positions)


def by_cipher(count: int | tf.Tensor, seed: tf.Tensor) -> Lookup:
    """Takes no memory, whatever the count."""
    key = tf.random.stateless_uniform((3,), seed, None, None, tf.int64)
    last = tf.convert_to_tensor(count, tf.int64) - 1
    # TensorFlow's cipher is one bit too narrow for a largest index that is a power of four.
    # There we permute one more number, and whatever lands on it takes that number's own result.
    largest = last + tf.cast(_is_power_of_four(last), tf.int64)

    def encipher(positions: tf.Tensor) -> tf.Tensor:
        shuffled = tf.raw_ops.RandomIndexShuffle(
            index=positions, seed=key, max_index=largest, rounds=8
        )
        return tf.reshape(shuffled, [-1])

    result_of_extra = encipher(largest)

    def lookup(positions: tf.Tensor) -> tf.Tensor:
        shuffled = encipher(positions)
        return tf.where(shuffled > last, result_of_extra, shuffled)

    return lookup


def _is_power_of_four(number: tf.Tensor) -> tf.Tensor:
    has_one_bit = tf.equal(tf.bitwise.bitwise_and(number, number - 1), 0)
    has_even_bit = tf.not_equal(tf.bitwise.bitwise_and(number, _EVEN_BITS), 0)
    return has_one_bit & has_even_bit


class Order:
    """Make it outside any dataset's function, so that the graph holds its tables only once."""

    def __init__(
        self, epochs: Epochs, view: Positions | None, weights: Weights | None, sample_bytes: int
    ) -> None:
        """`sample_bytes` is about how large a sample is on the disk."""
        self.epochs, self._sample_bytes = epochs, sample_bytes
        self._unsorted_view: Positions | None = None
        if view is not None and epochs.options.in_blocks:
            # A run must be of samples that are neighbours in the files.
            self._unsorted_view = view
            view = np.sort(view)
        # How much its tables add to the graph.
        self.graph_bytes = 0
        self.stored_position: Lookup = tf.identity if view is None else self._view_lookup(view)
        self._thresholds = None if weights is None else self._table(thresholds_of(weights))

    def in_view(self) -> "Order":
        """The same order, giving each sample's index in the view in place of its position."""
        order = copy.copy(self)
        order.stored_position = tf.identity
        if self._unsorted_view is not None:
            order.stored_position = order._view_lookup(
                np.argsort(self._unsorted_view, kind="stable")
            )
        return order

    def of_epoch(self, seed: tf.Tensor) -> Lookup:
        """Returns the map from this host's places, 0 up to `epochs.rows`, to stored samples."""
        options, count = self.epochs.options, self.epochs.count
        choose = self._chooser(seed)

        def lookup(own_places: tf.Tensor) -> tf.Tensor:
            if options.in_blocks:
                # A stretch of the epoch for each host, so that it reads only its own runs.
                places = own_places + self.epochs.earlier_shares
            else:
                places = own_places * options.hosts + options.host
            if self.epochs.padding:
                # Padding repeats real samples, so that no model meets values it cannot handle.
                places %= count
            return self.stored_position(choose(places))

        return lookup

    def _chooser(self, seed: tf.Tensor) -> Lookup:
        if self._thresholds is not None:
            return lambda places: draw(self._thresholds, seed, places)
        options, count = self.epochs.options, self.epochs.count
        if options.in_blocks:
            return BlockShuffle(count, self._sample_bytes, options.batch_size).permutation(seed)
        if options.shuffle:
            return permutation(count, seed)
        return lambda places: places

    def _view_lookup(self, view: Positions) -> Lookup:
        if count_runs(view) * _LONG_RUN > len(view):
            table = self._table(view)
            return lambda samples: tf.cast(tf.gather(table, samples), tf.int64)
        runs = as_runs(view)
        run_ends = np.cumsum(runs.lengths)
        ends, shifts = self._table(run_ends), self._table(runs.starts + runs.lengths - run_ends)
        return lambda samples: samples + tf.gather(shifts, tf.searchsorted(ends, samples, "right"))

    def _table(self, values: Positions | Weights) -> tf.Tensor:
        self.graph_bytes += values.nbytes
        with tf.device("CPU"):
            return tf.constant(values)


def draw(thresholds: tf.Tensor, seed: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """One weighted draw for each place. Its random number is a hash of the seed and the place."""
    seeds = tf.broadcast_to(seed, [tf.size(places), 2])
    hashes = tf.bitcast(tf.fingerprint(tf.concat([seeds, places[:, None]], 1)), tf.int64)
    bits = tf.bitwise.bitwise_and(hashes, 2**FRACTION_BITS - 1)
    fractions = tf.cast(bits, tf.float64) * 2.0**-FRACTION_BITS
    return tf.searchsorted(thresholds, fractions, "right", tf.int64)


class BlockShuffle:
    """The order of `shuffle="blocks"`, which reads a cache of any size from the disk only once.

    The samples are cut into runs of neighbours, and the runs are shuffled. They are then served
    one window of many runs at a time. A window goes in rounds, each of which takes one sample from
    every run, so a batch comes from as many places as it has samples. A run gives up its samples
    roughly from front to back, so the page cache needs to hold only a little of each.
    """

    def __init__(self, count: int, sample_bytes: int, batch_size: int | None) -> None:
        # With twice a batch's size, one that spans two rounds meets few runs twice.
        wanted_width = max(2 * batch_size, LEAST_WIDTH) if batch_size else _UNBATCHED_WIDTH
        self._width = min(wanted_width, _MOST_WIDTH, count)
        longest_run = min(max(RUN_BYTES // sample_bytes, 2), _MOST_RUN_ROWS)
        windows = -(-count // (self._width * longest_run))
        self._runs = windows * self._width
        # The runs that are served first have one more sample, which comes after the full rounds.
        self._rounds, self._longer_runs = divmod(count, self._runs)
        runs_before = np.arange(windows) * self._width
        self._window_starts = runs_before * self._rounds + runs_before.clip(0, self._longer_runs)
        self._jitter = max(_JITTER_BYTES // sample_bytes, _LEAST_JITTER)

    def permutation(self, seed: tf.Tensor) -> Lookup:
        """Maps an epoch's places to samples. Runs are numbered in the order they are served."""
        seeds = tf.unstack(tf.random.stateless_uniform((5, 2), seed, None, None, tf.int64))
        run_starts = self._run_starts(seeds[0])
        run_at = self._runs_of_rounds(seeds[1], seeds[2])
        row_at = self._rows_of_runs(seeds[3], seeds[4])

        def lookup(places: tf.Tensor) -> tf.Tensor:
            window = tf.searchsorted(self._window_starts, places, "right", tf.int64) - 1
            within_window = places - tf.gather(self._window_starts, window)
            round_number, turn = within_window // self._width, within_window % self._width
            is_full_round = round_number < self._rounds
            full_round = tf.minimum(round_number, self._rounds - 1)
            run = window * self._width + tf.where(is_full_round, run_at(full_round, turn), turn)
            row = tf.where(is_full_round, row_at(run, full_round), round_number)
            return tf.gather(run_starts, run) + row

        return lookup

    def _run_starts(self, seed: tf.Tensor) -> tf.Tensor:
        """The first sample of each run."""
        stored_order = shuffled_range(self._runs, seed)
        lengths = self._rounds + tf.cast(stored_order < self._longer_runs, tf.int64)
        starts = tf.cumsum(lengths, exclusive=True)
        return tf.gather(starts, tf.math.invert_permutation(stored_order))

    def _runs_of_rounds(self, table_seed: tf.Tensor, shift_seed: tf.Tensor) -> _Pairing:
        """Which of a window's runs has each turn of a round. Every round has its own order."""
        table = shuffled_range(self._width, table_seed)
        shifts = _below(self._width, (2, self._rounds), shift_seed)

        def run_at(round_number: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
            for shift in tf.unstack(tf.gather(shifts, round_number, axis=1), 2):
                turn = tf.gather(table, (turn + shift) % self._width)
            return turn

        return run_at

    def _rows_of_runs(self, jitter_seed: tf.Tensor, entry_seed: tf.Tensor) -> _Pairing:
        """Which of its samples a run gives to a round. Each is entered at a point of its own."""
        jitter = tf.random.stateless_uniform((self._rounds,), jitter_seed, maxval=self._jitter)
        steps = tf.cast(tf.argsort(tf.range(self._rounds, dtype=tf.float32) + jitter), tf.int64)
        entries = _below(self._rounds, (self._runs,), entry_seed)

        def row_at(run: tf.Tensor, round_number: tf.Tensor) -> tf.Tensor:
            return (tf.gather(entries, run) + tf.gather(steps, round_number)) % self._rounds

        return row_at


def _below(limit: int, shape: tuple[int, ...], seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, seed, 0, limit, tf.int64)


def own_samples(first: tf.Tensor, count: tf.Tensor, options: ReadOptions) -> tf.Tensor:
    """How many of the `count` samples from number `first` on fall to this host."""
    return (count - _first_own(first, options) + options.hosts - 1) // options.hosts


def draw_round(
    first: tf.Tensor, own: tf.Tensor, most: int, seed: tf.Tensor, options: ReadOptions
) -> tf.Tensor:
    """Positions, counted from sample `first`, of whole batches of this host's `own` samples."""
    size = options.element_size
    wanted = tf.clip_by_value(own // size * size, size, most)
    # Samples repeat only while there are too few for one batch.
    places = tf.range(wanted) % own
    drawn = tf.cond(
        own <= _ROUND_TABLE_SIZE,
        lambda: by_table(own, seed)(places),
        lambda: by_cipher(own, seed)(places),
    )
    return tf.reshape(drawn, [-1]) * options.hosts + _first_own(first, options)


def _first_own(first: tf.Tensor, options: ReadOptions) -> tf.Tensor:
    """A host has the samples whose number is its index, modulo the number of hosts."""
    return (options.host - first) % options.hosts
