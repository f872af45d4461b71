"""Reads a bucket's bundles front to back, several side by side, and keeps the rows that are wanted.

It can read the other layouts too, so it also serves what `ranges.py` cannot: weights, and views
whose samples are scattered. Until it is in its batch, a row is one vector and a string for each
field, since strings pass from stage to stage without being copied.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from materialize.reading.fields import ServedFields
from materialize.reading.range_fetch import (
    RowRange,
    as_raw,
    packings_to_read,
    pick_from_files,
    pick_from_pack,
    whole_object,
)
from materialize.reading.ranges import RANGE_BYTES, group_rows, side_by_side
from materialize.reading.rows import Raw, RowGroups
from materialize.reading.stages import chain_epochs, fast_flat_map, fast_map
from materialize.sampling.indices import Indices, Positions, Weights
from materialize.sampling.options import Epochs
from materialize.sampling.stream_order import Objects, Pieces, Rounds, Rows, StreamOrder, starts_run
from materialize.storage.block import Span, sample_bytes
from materialize.storage.packs import PACKS, SET_BUNDLES, Packing

# Rows are mixed in a buffer as large as this many packs, or this many for each row of a batch.
_LEAST_MIXED_PACKS, _MIXED_PACKS_FOR_A_ROW = 96, 1.5
_LEAST_MIXED_BYTES, _MOST_MIXED_BYTES = 32 << 20, 512 << 20

# A row's vector: its index in the view, its pack, and then its row of the table.
_INDEX, _PACK, _TABLE = 0, 1, 2
# How a block lies.
_IN_FILES, _IN_PACKS, _IN_BUNDLES = 0, 1, 2

# For each pack from the first of these rows to the last: the vectors, and the values, of its own.
_Fetch = Callable[[Rows], tf.data.Dataset]


class StreamReader:
    def __init__(
        self,
        fields: ServedFields,
        spans: list[Span],
        view: Positions | None,
        weights: Weights | None,
        epochs: Epochs,
    ) -> None:
        self._epochs, size = epochs, sample_bytes(spans)
        self._source = _Source(fields, spans, bool(epochs.options.shuffle), size)
        pieces, objects = self._source.pieces_of(view), self._source.objects
        self.order = StreamOrder(epochs, pieces, objects, weights, size)
        self._rows_at_once = group_rows(fields, size, epochs)
        packs = max(_LEAST_MIXED_PACKS, _MIXED_PACKS_FOR_A_ROW * epochs.options.element_size)
        pack_bytes = objects.bytes.sum() / len(objects.of_pack)
        mixed = int(np.clip(packs * pack_bytes, _LEAST_MIXED_BYTES, _MOST_MIXED_BYTES) // size)
        self._mixed_rows = min(max(mixed, 2), epochs.count)

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        groups = self._groups(self._source.fetch, seed)
        return RowGroups(groups, self._source.checked, self._epochs.options.batch_size is not None)

    def samples(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        """Gives, for an iteration's seed, the view's indices of the samples in each group."""

        def fetch(rows: Rows) -> tf.data.Dataset:
            return fast_map(_by_pack(rows), lambda _, own: (own.index[:, None],))

        return lambda seed: fast_map(self._groups(fetch, seed), lambda vectors: vectors[:, _INDEX])

    def _groups(self, fetch: _Fetch, seed: tf.Tensor) -> tf.data.Dataset:
        return chain_epochs(self._epochs, seed, functools.partial(self._read_epoch, fetch))

    def _read_epoch(self, fetch: _Fetch, seed: tf.Tensor, skipped: tf.Tensor) -> tf.data.Dataset:
        epochs, rounds = self._epochs, self.order.of_epoch(seed)
        before = tf.gather(tf.pad(tf.cumsum(rounds.highs - rounds.lows), [[1, 0]]), rounds.edges)
        first = tf.math.count_nonzero(before[1:] <= skipped)
        numbers = tf.data.Dataset.range(first, tf.size(before, tf.int64) - 1)
        rows = fast_flat_map(numbers, functools.partial(self._read_round, fetch, rounds, seed))
        rows = rows.take(epochs.rows - epochs.padding - before[first])
        if epochs.padding:
            # The last entry is near the end of its object, so the client fetches little past it.
            last = tf.constant([self.order.entry_count - 1], tf.int64)
            filler = fetch(self.order.rows_of(last)).unbatch()
            repeated = fast_flat_map(filler, lambda *row: _repeated(row, epochs.padding))
            rows = rows.concatenate(repeated)
        return rows.skip(skipped - before[first]).batch(self._rows_at_once)

    def _read_round(
        self, fetch: _Fetch, rounds: Rounds, seed: tf.Tensor, number: tf.Tensor
    ) -> tf.data.Dataset:
        def stream(low: tf.Tensor, high: tf.Tensor) -> tf.data.Dataset:
            return fetch(self.order.rows_of(rounds.entries(tf.range(low, high))))

        own = slice(rounds.edges[number], rounds.edges[number + 1])
        streams = tf.data.Dataset.from_tensor_slices((rounds.lows[own], rounds.highs[own]))
        rows = side_by_side(streams, stream, SET_BUNDLES, ahead=0).unbatch()
        if self._epochs.options.shuffle:
            salt = tf.stack([2 + number, self._epochs.options.host])
            return _mixed(rows, self._mixed_rows, seed + salt * [1, 2**32])
        held = rows.batch(self.order.entry_count)
        return fast_flat_map(held, self._in_order).unbatch()

    def _in_order(self, *held: tf.Tensor) -> tf.data.Dataset:
        order = tf.data.Dataset.from_tensor_slices(tf.argsort(held[0][:, _INDEX]))
        groups = order.batch(self._rows_at_once)
        return fast_map(groups, lambda some: tuple(tf.gather(one, some) for one in held))


def _repeated(row: tuple[tf.Tensor, ...], times: int) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(row).repeat(times)


def _mixed(rows: tf.data.Dataset, count: int, seed: tf.Tensor) -> tf.data.Dataset:
    """`Dataset.shuffle` would mix in the global seed, which may differ in a run that resumes."""
    seeds = tf.random.stateless_uniform((2,), seed, 1, 2**62, tf.int64)
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(rows),
        buffer_size=tf.constant(count, tf.int64),
        seed=seeds[0],
        seed2=seeds[1],
        reshuffle_each_iteration=False,
        output_types=structure.get_flat_tensor_types(rows.element_spec),
        output_shapes=structure.get_flat_tensor_shapes(rows.element_spec),
    )
    return tf.data.experimental.from_variant(variant, rows.element_spec)


def _by_pack(rows: Rows) -> tf.data.Dataset:
    """Each pack from the first of the rows to the last, with those that it has, if any."""
    packs = tf.range(rows.pack[0], rows.pack[-1] + 1)
    edges = packs, tf.searchsorted(rows.pack, packs), tf.searchsorted(rows.pack, packs, "right")

    def own(pack: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, Rows]:
        return pack, Rows(*(column[low:high] for column in rows))

    return fast_map(tf.data.Dataset.from_tensor_slices(edges), own)


class _Packs(NamedTuple):
    """Packs, in the order in which they lie. In whole files, a range of rows counts as one."""

    block: Any
    first_row: Any
    # Its object's number in the block, where it starts there, and its own size.
    holder: Any
    start: Any
    size: Any


def _packs_of(number: int, span: Span, packing: Packing | None, sample_size: int) -> _Packs:
    if packing is None:
        step = max(RANGE_BYTES // sample_size, 1)
        first_rows = np.arange(0, span.block.rows, step)
        sizes = np.minimum(span.block.rows - first_rows, step) * sample_size
        holders, starts = np.arange(len(sizes)), np.zeros_like(sizes)
    else:
        order = np.concatenate(packing.objects)
        first_rows, sizes = packing.row_edges()[order], packing.pack_sizes()[order]
        holders, starts, _ = packing.places[order].T
    return _Packs(np.full(len(sizes), number), first_rows, holders, starts, sizes)


def _kind_of(packing: Packing | None) -> int:
    if packing is None:
        return _IN_FILES
    return _IN_BUNDLES if packing.bundles else _IN_PACKS


class _Source:
    """Knows where the packs of some spans lie, and fetches rows from them."""

    def __init__(self, fields: ServedFields, spans: list[Span], shuffles: bool, size: int) -> None:
        self._fields, self._spans = fields, spans
        # Each block counts once, however many spans share it.
        blocks = [*{span.url(span.block.table): span for span in spans}.values()]
        packings = packings_to_read(fields, blocks, shuffles)
        pairs = [*zip(blocks, packings, strict=True)]
        of_blocks = [_packs_of(number, *pair, size) for number, pair in enumerate(pairs)]
        self._packs = packs = _Packs(*map(np.concatenate, zip(*of_blocks, strict=True)))
        self._block_numbers = {span.url(span.block.table): at for at, span in enumerate(blocks)}
        self._kinds = np.array([*map(_kind_of, packings)])
        self.objects = self._objects()
        urls = [[*map(span.url, (span.block.table, *span.block.fields))] for span in blocks]
        with tf.device("CPU"):
            self._tables = _Packs(*map(tf.constant, packs))
            self._salts = tf.constant([span.block.salt for span in blocks], tf.int64)
            self._offsets = tf.constant([span.block.table_offset for span in blocks], tf.int64)
            self._file_urls = tf.constant(urls)
            self._prefixes = tf.constant(
                [span.url(f"{PACKS}/{one.prefix}") if one else "" for span, one in pairs]
            )
            self._suffixes = tf.constant([one.suffix if one else "" for one in packings])

    def _objects(self) -> Objects:
        packs = self._packs
        is_first = starts_run(packs.block, packs.holder)
        of_pack = is_first.cumsum() - 1
        are_bundles = self._kinds[packs.block[is_first]] == _IN_BUNDLES
        starts_set = ~are_bundles | (packs.holder[is_first] % SET_BUNDLES == 0)
        sizes = np.bincount(of_pack, packs.size).astype(np.int64)
        return Objects(of_pack, sizes, starts_set.cumsum() - 1)

    def pieces_of(self, view: Positions | None) -> Pieces:
        by_row = np.lexsort((self._packs.first_row, self._packs.block))
        edges = np.searchsorted(self._packs.block, np.arange(len(self._kinds) + 1))
        of_blocks = np.split(by_row, edges[1:-1])
        first_rows = [self._packs.first_row[packs] for packs in of_blocks]
        numbers = [self._block_numbers[span.url(span.block.table)] for span in self._spans]
        of_spans = [
            _pieces_of_span(span, of_blocks[number], first_rows[number])
            for span, number in zip(self._spans, numbers, strict=True)
        ]
        pieces = Pieces(*map(np.concatenate, zip(*of_spans, strict=True)))
        return pieces if view is None else _selected(pieces, view)

    def fetch(self, rows: Rows) -> tf.data.Dataset:
        """The rows must lie in one object."""
        readers = {
            _IN_FILES: self._from_files,
            _IN_PACKS: self._from_pack,
            _IN_BUNDLES: self._from_bundle,
        }
        kinds = np.unique(self._kinds).tolist()
        if len(kinds) == 1:
            return readers[kinds[0]](rows)
        own = tf.gather(self._kinds, self._tables.block[rows.pack[0]])
        one = tf.data.Dataset.from_tensors(rows)
        ways = [fast_flat_map(one.take(tf.cast(own == k, tf.int64)), readers[k]) for k in kinds]
        return functools.reduce(tf.data.Dataset.concatenate, ways)

    def _from_bundle(self, rows: Rows) -> tf.data.Dataset:
        url, start = self._pack_url(rows.pack[0]), self._tables.start[rows.pack[0]]
        # The client has a buffer, so another would only copy.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=url[None], compression_type="", buffer_size=0, byte_offsets=start[None]
        )
        packs = tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string))
        return self._picked(rows, packs, url)

    def _from_pack(self, rows: Rows) -> tf.data.Dataset:
        url = self._pack_url(rows.pack[0])
        return self._picked(rows, whole_object(url, self._tables.size[rows.pack[0]]), url)

    def _picked(self, rows: Rows, packs: tf.data.Dataset, url: tf.Tensor) -> tf.data.Dataset:
        salt = self._salts[self._tables.block[rows.pack[0]]]

        def pick(visit: tuple[tf.Tensor, Rows], pack: tf.Tensor) -> tuple[tf.Tensor, ...]:
            number, own = visit
            size, first = (tf.gather(one, number) for one in (sizes, first_rows))
            picked = pick_from_pack(self._fields, pack, url, size, own.row - first, salt + own.row)
            return _with_vectors(own, *picked)

        sizes, first_rows = self._tables.size, self._tables.first_row
        # An object that ends too soon must not end the stream in silence.
        packs = packs.concatenate(tf.data.Dataset.from_tensors(""))
        return fast_map(tf.data.Dataset.zip(_by_pack(rows), packs), pick)

    def _from_files(self, rows: Rows) -> tf.data.Dataset:
        block = tf.gather(self._tables.block, rows.pack[:1])
        first, last = tf.reduce_min(rows.row), tf.reduce_max(rows.row)
        in_files = RowRange(
            urls=tf.gather(self._file_urls, block),
            salt=tf.gather(self._salts, block),
            table_offset=tf.gather(self._offsets, block),
            first_row=first[None],
            rows=(last + 1 - first)[None],
        )
        picked = pick_from_files(self._fields, in_files, rows.row - first)
        return fast_map(picked, functools.partial(_with_vectors, rows))

    def _pack_url(self, pack: tf.Tensor) -> tf.Tensor:
        block, holder = tf.gather(self._tables.block, pack), tf.gather(self._tables.holder, pack)
        prefix, suffix = tf.gather(self._prefixes, block), tf.gather(self._suffixes, block)
        return tf.strings.join([prefix, tf.strings.as_string(holder), suffix])

    def checked(self, vectors: tf.Tensor, *values: tf.Tensor) -> Raw:
        packs = vectors[:, _PACK]
        blocks = tf.gather(self._tables.block, packs)
        urls = [self._pack_url(packs)] * len(values)
        if _IN_FILES in self._kinds:
            is_whole = tf.gather(self._kinds == _IN_FILES, blocks)
            files = [self._file_urls[:, served.index + 1] for served in self._fields.served]
            urls = [tf.where(is_whole, tf.gather(file, blocks), urls[0]) for file in files]
        return as_raw(self._fields, vectors[:, _TABLE:], values, urls)


def _with_vectors(rows: Rows, table: tf.Tensor, *values: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return tf.concat([rows.index[:, None], rows.pack[:, None], table], 1), *values


def _pieces_of_span(span: Span, packs: Indices, first_rows: Indices) -> Pieces:
    """`packs` are those of its block, in the order of their rows."""
    first = int(np.searchsorted(first_rows, span.low, "right")) - 1
    stop = int(np.searchsorted(first_rows, span.high))
    starts = np.maximum(first_rows[first:stop], span.low)
    return Pieces(packs[first:stop], starts, np.diff(starts, append=span.high))


def _selected(pieces: Pieces, view: Positions) -> Pieces:
    positions = pieces.rows.cumsum() - pieces.rows
    within = np.searchsorted(positions, view, "right") - 1
    breaks = (np.diff(view) != 1) | (np.diff(within) != 0)
    firsts = np.flatnonzero(np.concatenate([[True], breaks]))
    within = within[firsts]
    first_rows = pieces.first_row[within] + view[firsts] - positions[within]
    return Pieces(pieces.pack[within], first_rows, np.diff(firsts, append=len(view)))
