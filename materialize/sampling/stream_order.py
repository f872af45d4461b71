"""The order for readers that go through whole objects, and keep the rows that they want.

An object is a series of packs. The view's samples are numbered as *entries*, in the order in which
they lie in the objects. A *stream* is a range of entries within one object. An epoch is some
*rounds* of streams, which a reader takes side by side. It mixes a round's rows as they pass, or
holds them all to put them in the view's order. A resume starts with a round.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from materialize.sampling.indices import Indices, Weights, thresholds_of
from materialize.sampling.options import Epochs
from materialize.sampling.order import Lookup, draw, shuffled_range

# A resume reads up to a round again.
_SHUFFLED_ROUND_BYTES = 8 << 30
# A round that is put in order is held in memory. It has room for a set of objects and more.
HELD_BYTES = 3 << 30
_LEAST_HELD_SHARE = 1 / 32
# A sample's draws in one pass come close together. More of them are spread over several passes.
_DRAWS_IN_A_PASS = 4


class Pieces(NamedTuple):
    """The view, as runs of neighbouring rows that each lie in one pack."""

    # Packs are numbered through the objects in turn.
    pack: Indices
    first_row: Indices
    rows: Indices


class Objects(NamedTuple):
    of_pack: Indices
    bytes: Indices
    # The objects of a set share out one stretch of samples.
    set: Indices


class Rows(NamedTuple):
    """Some samples, in the order in which they lie."""

    pack: tf.Tensor
    row: tf.Tensor
    # In the view.
    index: tf.Tensor


class Rounds(NamedTuple):
    """One epoch of this host. It may have more rows than the host serves."""

    # Each stream is the `entries` of the numbers from its low up to its high.
    lows: tf.Tensor
    highs: tf.Tensor
    entries: Lookup
    # The first stream of each round, and then the number of streams.
    edges: tf.Tensor


class StreamOrder:
    """Make it outside any dataset's function, so that the graph holds its tables only once."""

    def __init__(
        self,
        epochs: Epochs,
        pieces: Pieces,
        objects: Objects,
        weights: Weights | None,
        sample_bytes: int,
    ) -> None:
        self.epochs = epochs
        indices = pieces.rows.cumsum() - pieces.rows
        rounds = np.zeros(len(indices), np.int64)
        if not epochs.options.shuffle:
            pieces, indices = _own_stretch(pieces, indices, epochs)
            rounds = _rounds_to_hold(pieces, objects, max(HELD_BYTES // sample_bytes, 1))
        order = np.lexsort((pieces.pack, rounds))
        packs, first_rows, rows = (column[order] for column in pieces)
        indices, rounds = indices[order], rounds[order]
        firsts, holders = rows.cumsum() - rows, objects.of_pack[packs]
        starts_stream = starts_run(rounds, holders)
        self.entry_count = int(rows.sum())
        self._stream_edges = np.append(firsts[starts_stream], self.entry_count)
        self._held_edges = np.searchsorted(rounds[starts_stream], np.arange(rounds[-1] + 2))
        self._streams_in_round = max(_SHUFFLED_ROUND_BYTES // int(objects.bytes.mean()), 1)
        self._passes = 1 if weights is None else _passes_for(weights)
        # How many times over an epoch reads the objects that it needs.
        streamed = objects.bytes[holders[starts_stream]].sum()
        self.times_read = self._passes * streamed / objects.bytes[np.unique(holders)].sum()
        tables = [firsts, packs, first_rows - firsts, indices - firsts]
        if weights is not None:
            of_entries = np.arange(self.entry_count) + np.repeat(indices - firsts, rows)
            tables.append(thresholds_of(weights[of_entries]))
        self.graph_bytes = sum(table.nbytes for table in tables)
        with tf.device("CPU"):
            self._firsts, self._packs, self._to_row, self._to_index, *self._thresholds = map(
                tf.constant, tables
            )

    def rows_of(self, entries: tf.Tensor) -> Rows:
        piece = tf.searchsorted(self._firsts, entries, "right") - 1
        return Rows(
            pack=tf.gather(self._packs, piece),
            row=entries + tf.gather(self._to_row, piece),
            index=entries + tf.gather(self._to_index, piece),
        )

    def of_epoch(self, seed: tf.Tensor) -> Rounds:
        edges, entries = tf.constant(self._stream_edges), tf.identity
        if not self.epochs.options.shuffle:
            return Rounds(edges[:-1], edges[1:], entries, tf.constant(self._held_edges))
        if self._thresholds:
            edges, entries = self._drawn(seed)
        lows, highs = self._own_streams(edges, seed)
        count = tf.size(lows, tf.int64)
        order = shuffled_range(count, seed + tf.constant([1, 0], tf.int64))
        rounds = tf.maximum(count // self._streams_in_round, 1)
        round_edges = tf.range(rounds + 1) * count // rounds
        return Rounds(tf.gather(lows, order), tf.gather(highs, order), entries, round_edges)

    def _drawn(self, seed: tf.Tensor) -> tuple[tf.Tensor, Lookup]:
        """The epoch's draws, in the order in which passes meet them, and their streams' edges."""
        count = self.entry_count
        places = tf.range(count, dtype=tf.int64)
        met = tf.sort(places % self._passes * count + draw(self._thresholds[0], seed, places))
        passes = tf.range(self._passes, dtype=tf.int64)[:, None] * count
        lows = tf.reshape(passes + self._stream_edges[:-1], [-1])
        edges = tf.concat([tf.searchsorted(met, lows, out_type=tf.int64), [count]], 0)
        return edges, lambda numbers: tf.gather(met, numbers) % count

    def _own_streams(self, edges: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Streams are dealt out longest first, so that a host's share is mostly whole objects."""
        options = self.epochs.options
        count, lengths = edges.shape[0] - 1, edges[1:] - edges[:-1]
        order = shuffled_range(count, seed)
        order = tf.gather(order, tf.math.top_k(tf.gather(lengths, order), count).indices)
        hands = tf.math.top_k(-(tf.range(count) % options.hosts), count).indices
        order = tf.gather(order, hands)
        lows, lengths = tf.gather(edges, order), tf.gather(lengths, order)
        each, longer = divmod(self.entry_count, options.hosts)
        own = each + (options.host < longer)
        place = tf.cumsum(lengths, exclusive=True) - options.host * each - min(options.host, longer)
        # A stream that crosses either end of this host's share is trimmed to it.
        begin, end = tf.clip_by_value(place, 0, own), tf.clip_by_value(place + lengths, 0, own)
        return (lows + begin - place)[begin < end], (lows + end - place)[begin < end]


def starts_run(*columns: Indices) -> NDArray[np.bool_]:
    """Whether each row differs from the one before it."""
    return np.asarray(np.diff(columns, prepend=-1).any(0))


def _passes_for(weights: Weights) -> int:
    most_draws = len(weights) / (weights / weights.max()).sum()
    return int(np.ceil(most_draws / _DRAWS_IN_A_PASS))


def _own_stretch(pieces: Pieces, indices: Indices, epochs: Epochs) -> tuple[Pieces, Indices]:
    """A host that serves nothing but padding needs a sample too."""
    start = min(epochs.earlier_shares, epochs.count - 1)
    stop = start + max(epochs.rows - epochs.padding, 1)
    begin, end = indices.clip(start, stop), (indices + pieces.rows).clip(start, stop)
    trimmed = pieces.pack, pieces.first_row + begin - indices, end - begin
    return Pieces(*(column[begin < end] for column in trimmed)), begin[begin < end]


def _rounds_to_hold(pieces: Pieces, objects: Objects, most_rows: int) -> Indices:
    """The round of each piece. A round ends where least would have to be read again."""
    again = _bytes_needed_on_both_sides(objects.set[objects.of_pack[pieces.pack]], objects)
    before = np.concatenate([[0], pieces.rows.cumsum()])
    reach = np.array([int(most_rows * _LEAST_HELD_SHARE), most_rows])
    edges = [0]
    while edges[-1] < len(pieces.rows):
        nearest, furthest = np.searchsorted(before, before[edges[-1]] + reach, "right") - 1
        nearest = max(nearest, edges[-1] + 1)
        costs = again[nearest : max(nearest, furthest) + 1]
        cheapest = nearest + np.flatnonzero(costs == costs.min())
        edges.append(cheapest[-1] if costs.min() else cheapest[0])
    return np.repeat(np.arange(len(edges) - 1), np.diff(edges))


def _bytes_needed_on_both_sides(sets: Indices, objects: Objects) -> Indices:
    """For the place before each of these uses of a set, and for the end."""
    used, firsts = np.unique(sets, return_index=True)
    lasts = len(sets) - 1 - np.unique(sets[::-1], return_index=True)[1]
    sizes = np.bincount(objects.set, objects.bytes).astype(np.int64)[used]
    changes = np.zeros(len(sets) + 1, np.int64)
    changes[firsts + 1] += sizes
    changes[lasts + 1] -= sizes
    return changes.cumsum()
