"""Fetches any rows of local shards through memory maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from materialize.reading.fields import ServedField, ServedFields
from materialize.reading.file_ops import map_file, map_shards
from materialize.reading.rows import (
    Fetcher,
    OpenBlock,
    OpenFile,
    Raw,
    RowGroups,
    checked_raw,
    checked_table,
    column,
    file_layouts,
    hashes_of,
    served_bytes,
    sizes_that_fit,
    strings,
    take_rows,
)
from materialize.reading.stages import chain_epochs, fast_flat_map, fast_map, for_each_row
from materialize.sampling.indices import Positions
from materialize.sampling.options import ReadOptions
from materialize.sampling.order import Order
from materialize.storage.block import Span, table_row
from materialize.storage.files import LINE
from materialize.storage.sizes import decoded_sample_bytes
from materialize.storage.table import SIZE, START

# Samples, or small batches, are read this many at a time, which spreads the cost of the ops.
_GROUP_BYTES = 4 << 20
_GROUP_ROWS = 1024
# A group from many shards is larger, so that it takes several small rows from each.
_LARGEST_GROUP_BYTES = 16 << 20
_ROWS_FROM_A_SHARD = 16
# Past either of these, rows are taken in bundles and not with a gather for each file.
FEW_FILES = 100
_SMALL_ROW_BYTES = 24 << 10

# From this size, a call for each row costs less than the copies that a bundle of several needs.
LARGE_SAMPLE_BYTES = 8 << 10
# In such a sample, a field is small if it has one size, of at most this.
SMALL_FIELD_BYTES = 256

_LEAST_BUNDLE_ROWS = 4


class MappedReader:
    def __init__(
        self, fields: ServedFields, spans: list[Span], view: Positions | None, order: Order
    ) -> None:
        self._fields, self._order = fields, order
        ends = np.cumsum([span.rows for span in spans])
        used = np.arange(len(spans)) if view is None else _spans_used(ends, view)
        used_spans = [spans[number] for number in used]
        # After an update, many spans may lie in one shard. One of them stands for it.
        shard_spans = {span.url(span.block.table): span for span in used_spans}
        numbers = {url: number for number, url in enumerate(shard_spans)}
        self.spans = list(shard_spans.values())
        self._shards = np.array([numbers[span.url(span.block.table)] for span in used_spans])
        self._ends = ends[used]
        # A position among all the spans, plus its span's shift, is its row in the block.
        self._shifts = np.array([span.high for span in used_spans]) - self._ends
        decoded_bytes = decoded_sample_bytes(fields.schema, spans) + fields.added_bytes
        self._group_rows = group_rows(order.epochs.options, decoded_bytes, len(self.spans))
        self._many = None
        shards, stored_bytes = len(self.spans), served_bytes(fields, self.spans)
        files = shards * len(file_layouts(fields))
        if files > FEW_FILES or (shards > 1 and stored_bytes > _SMALL_ROW_BYTES):
            self._many = ManyShards(fields, self.spans)

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        """Files are mapped once for the iteration, so it finishes even if they are replaced."""
        if self._many and self._many.has_large_fields:
            return self._large_row_groups(self._many, seed)
        return exact_row_groups(self._order, seed, self.fetcher(), self._group_rows)

    def samples(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        return samples_of_groups(self._order, self._group_rows)

    def fetcher(self) -> Fetcher:
        if self._many:
            return self._fetcher_of_many(self._many)
        blocks = [self._map(span) for span in self.spans]

        def fetch(positions: tf.Tensor, _: None) -> Raw:
            if len(self._ends) == 1:
                return take_rows(self._fields, blocks, None, positions + self._shifts[0])
            which, rows = self._located(positions)
            return take_rows(self._fields, blocks, which if len(blocks) > 1 else None, rows)

        return Fetcher(fetch)

    def _fetcher_of_many(self, many: ManyShards) -> Fetcher:
        rows_in_bundle = bundle_rows(self._group_rows, len(self.spans))

        def fetch(positions: tf.Tensor, mapped: tf.Tensor) -> Raw:
            small = many.take_small(mapped, *self._located(positions), rows_in_bundle)
            return many.take_large(mapped, small) if many.has_large_fields else small.raw

        return Fetcher(fetch, many.map_files())

    def _large_row_groups(self, many: ManyShards, seed: tf.Tensor) -> RowGroups:
        """Takes the small parts of many groups at once, and then the large fields of each."""
        options, shards = self._order.epochs.options, len(self.spans)
        wanted_rows = group_rows(options, many.small_bytes, shards)
        rows_at_once = max(wanted_rows // self._group_rows, 1) * self._group_rows
        rows_in_bundle = bundle_rows(rows_at_once, shards)

        def take_small(positions: tf.Tensor, mapped: tf.Tensor) -> SmallParts:
            return many.take_small(mapped, *self._located(positions), rows_in_bundle)

        def in_groups(small: SmallParts) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensors(small).rebatch(self._group_rows)

        def fetch(small: SmallParts, mapped: tf.Tensor) -> Raw:
            return many.take_large(mapped, small)

        files = many.map_files().repeat()
        positions = _positions(self._order, seed, rows_at_once)
        small_parts = fast_map(tf.data.Dataset.zip(positions, files), take_small)
        groups = tf.data.Dataset.zip(fast_flat_map(small_parts, in_groups), files)
        return RowGroups(groups, fetch, are_batches=self._group_rows == options.batch_size)

    def _located(self, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The shard of each position, and its row there."""
        span = tf.searchsorted(self._ends, positions, "right")
        shard = tf.gather(self._shards.astype(np.int32), span)
        return shard, positions + tf.gather(self._shifts, span)

    def _map(self, span: Span) -> OpenBlock:
        block, files = span.block, []
        for layout in file_layouts(self._fields):
            url = span.url(layout.name_in(span))
            files.append(OpenFile(map_file(url, layout.dtype, layout.shape_in(span)), url))
        return OpenBlock(files, block.salt, block.table_offset // self._fields.columns.row_bytes)


def group_rows(options: ReadOptions, sample_bytes: int, shards: int = 1) -> int:
    """How many rows to fetch at a time: one or more whole elements."""
    usual = min(_GROUP_BYTES // sample_bytes, _GROUP_ROWS)
    for_shards = shards * _ROWS_FROM_A_SHARD
    rows = max(usual, for_shards) if for_shards * sample_bytes <= _LARGEST_GROUP_BYTES else usual
    return max(rows // options.element_size, 1) * options.element_size


def exact_row_groups(
    order: Order, seed: tf.Tensor, fetcher: Fetcher, rows_in_group: int
) -> RowGroups:
    """All the epochs of one iteration, for a reader that can fetch any positions."""
    groups = _positions(order, seed, rows_in_group)
    if fetcher.files is not None:
        groups = tf.data.Dataset.zip(groups, fetcher.files.repeat())
    are_batches = rows_in_group == order.epochs.options.batch_size
    return RowGroups(groups, lambda at, files=None: fetcher.fetch(at, files), are_batches)


def samples_of_groups(order: Order, rows_in_group: int) -> Callable[[tf.Tensor], tf.data.Dataset]:
    """Gives, for an iteration's seed, the view's indices of the samples in each of those groups."""
    in_view = order.in_view()
    return lambda seed: _positions(in_view, seed, rows_in_group)


def _positions(order: Order, seed: tf.Tensor, rows_in_group: int) -> tf.data.Dataset:
    """A vector for each group. No group has rows of two epochs."""
    epochs = order.epochs

    def positions_of_epoch(epoch_seed: tf.Tensor, skipped: tf.Tensor) -> tf.data.Dataset:
        positions_at = order.of_epoch(epoch_seed)

        def positions_of_group(first: tf.Tensor) -> tf.Tensor:
            end = tf.minimum(first + rows_in_group, epochs.rows)
            return positions_at(tf.range(first, end))

        firsts = tf.data.Dataset.range(skipped, epochs.rows, rows_in_group)
        return fast_map(firsts, positions_of_group)

    return chain_epochs(epochs, seed, positions_of_epoch)


def _spans_used(ends: Positions, view: Positions) -> Positions:
    counts = np.bincount(np.searchsorted(ends, view, "right"))
    return np.flatnonzero(counts)


class SmallParts(NamedTuple):
    """What the first step knows of some rows."""

    which: tf.Tensor
    table: tf.Tensor
    # An entry for each small field.
    raw: Raw


class ManyShards:
    """Takes any rows out of many shards, at a cost that does not grow with their number.

    A gather for each shard would cost ops for every shard in every batch, and a second copy to put
    the rows in order. Here one small function runs for each bundle: a few rows of one shard.

    There are two steps. The first takes the row table and the small fields, for so many rows at
    once that each costs little. The second takes the large fields of a batch, if there are any. A
    large row is a bundle by itself, and goes from its file to its place in the batch in one copy.

    Files are numbered as by `file_layouts`: the table, and then each served field's.
    `mapped` is the element of `map_files`, and `which` has the number of each row's shard.
    """

    def __init__(self, fields: ServedFields, spans: list[Span]) -> None:
        self._fields, self._spans = fields, spans
        self._layouts = file_layouts(fields)
        self._served = dict(enumerate(fields.served, 1))
        row_bytes = {file: served.stored.row_bytes for file, served in self._served.items()}
        self._fixed = [file for file, size in row_bytes.items() if size]
        if served_bytes(fields, spans) < LARGE_SAMPLE_BYTES:
            self._small = list(self._served)
        else:
            self._small = [file for file in self._fixed if row_bytes[file] <= SMALL_FIELD_BYTES]
        self._large = [file for file in self._served if file not in self._small]
        self._small_fixed = [file for file in self._small if file in self._fixed]
        self.has_large_fields = bool(self._large)
        self.small_bytes = sum(self._layouts[file].row_bytes for file in (0, *self._small_fixed))
        # These have a row for each shard.
        urls = [[span.url(layout.name_in(span)) for layout in self._layouts] for span in spans]
        self._urls = np.array(urls, object)
        self._first_rows = np.array([self._first_rows_of(span) for span in spans])
        self._salts = np.array([span.block.salt for span in spans])

    def map_files(self) -> tf.data.Dataset:
        """One element: a vector with an entry for each shard, which holds all its files."""
        return map_shards(self._spans, self._layouts)

    def take_small(
        self, mapped: tf.Tensor, which: tf.Tensor, rows: tf.Tensor, rows_in_bundle: int
    ) -> SmallParts:
        """Reads and checks the table and small fields of `rows[i]` of shard `which[i]`."""
        if rows_in_bundle == 1:
            bundles: Bundles | LoneRows = LoneRows(which)
        else:
            bundles = Bundles(which, len(self._spans), rows_in_bundle)
        shards = tf.gather(mapped, bundles.shards)
        rows_in_files = rows[:, None] + tf.gather(self._first_rows, which)
        fixed = self._take_small_fixed(bundles, shards, rows_in_files)
        salted_rows = rows + tf.gather(self._salts, which)
        table = checked_table(fixed[0], salted_rows, self._urls_of(0, which))
        raw = []
        for file in self._small:
            if file in fixed:
                values = fixed[file]
            else:
                values = self._take_varying(bundles, shards, file, table)
            raw.append(checked_raw(self._served[file], values, table, self._urls_of(file, which)))
        return SmallParts(which, table, tuple(raw))

    def take_large(self, mapped: tf.Tensor, small: SmallParts) -> Raw:
        """Reads and checks the other fields of those rows, and returns them all."""
        rows, shards = LoneRows(small.which), tf.gather(mapped, small.which)
        raw = dict(zip(self._small, small.raw, strict=True))
        for file in self._large:
            if file in self._fixed:
                values, hashes = self._take_large_fixed(rows, shards, file, small.table)
            else:
                values, hashes = self._take_varying(rows, shards, file, small.table), None
            urls = self._urls_of(file, small.which)
            raw[file] = checked_raw(self._served[file], values, small.table, urls, hashes)
        return tuple(raw[file] for file in self._served)

    def _take_small_fixed(
        self, bundles: Bundles | LoneRows, shards: tf.Tensor, rows: tf.Tensor
    ) -> dict[int, tf.Tensor]:
        """`rows` has a column for the table, and for each small field of one size."""
        wanted = [0, *self._small_fixed]

        def take(shard: tf.Tensor, *requests: tf.Tensor) -> tuple[tf.Tensor, ...]:
            files = self._files_of(shard)
            pairs = zip(wanted, requests, strict=True)
            return tuple(bundles.read_rows(files[file], request) for file, request in pairs)

        ranks = [len(self._layouts[file].row_shape) for file in wanted]
        requests = map(bundles.request_rows, tf.unstack(rows, len(ranks), axis=1), ranks)
        taken = for_each_row(take, shards, *requests)
        return dict(zip(wanted, map(bundles.unbundled, taken), strict=True))

    def _take_large_fixed(
        self, rows: LoneRows, shards: tf.Tensor, file: int, table: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The values, and their hashes. A row that was just hashed is quick to copy."""

        def take(shard: tf.Tensor, request: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            row = rows.read_rows(self._files_of(shard)[file], request)
            row_hash = hashes_of(row)
            with tf.control_dependencies([row_hash]):
                return tf.identity(row), row_hash

        layout = self._layouts[file]
        numbers = column(table, self._served[file], START) // layout.row_bytes
        request = rows.request_rows(numbers, len(layout.row_shape))
        values, hashes = for_each_row(take, shards, request)
        return rows.unbundled(values), rows.unbundled(hashes)

    def _take_varying(
        self, bundles: Bundles | LoneRows, shards: tf.Tensor, file: int, table: tf.Tensor
    ) -> tf.Tensor:
        def take(shard: tf.Tensor, *request: tf.Tensor) -> tuple[tf.Tensor]:
            return (bundles.read_strings(self._files_of(shard)[file], *request),)

        served = self._served[file]
        starts, sizes = column(table, served, START), column(table, served, SIZE)
        request = bundles.request_strings(served, starts, sizes)
        return bundles.unbundled(for_each_row(take, shards, *request)[0])

    def _files_of(self, shard: tf.Tensor) -> Sequence[tf.Tensor]:
        files: Sequence[tf.Tensor] = tf.raw_ops.OptionalGetValue(
            optional=shard,
            output_types=[layout.dtype for layout in self._layouts],
            output_shapes=[(None, *layout.row_shape) for layout in self._layouts],
        )
        return files

    def _urls_of(self, file: int, which: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self._urls[:, file], tf.string), which)

    def _first_rows_of(self, span: Span) -> list[int]:
        """Where the block's row 0 lies in the table, and in each small field of one size.

        Such a field's rows follow each other, so they can be fetched together with the table's.
        """
        entry = table_row(span, self._fields.schema, span.low)
        first_rows = [span.block.table_offset // self._fields.columns.row_bytes]
        for file in self._small_fixed:
            served = self._served[file]
            start = int(entry[served.columns][START])
            first_rows.append(start // served.stored.row_bytes - span.low)
        return first_rows


def bundle_rows(group_rows: int, shards: int) -> int:
    """Half of what a group takes from each shard, so that few places in bundles stay empty."""
    rows = group_rows // (2 * shards)
    return rows if rows >= _LEAST_BUNDLE_ROWS else 1


class LoneRows:
    """Each row is a bundle, so bundles come in the order in which the rows were asked for."""

    def __init__(self, which: tf.Tensor) -> None:
        self.shards = which

    def request_rows(self, rows: tf.Tensor, rank: int) -> tf.Tensor:
        return tf.pad(rows[:, None], [(0, 0), (0, rank)])

    def read_rows(self, file: tf.Tensor, corner: tf.Tensor) -> tf.Tensor:
        # A slice copies nothing if rows are a multiple of 64 bytes.
        return tf.slice(file, corner, tf.constant([1, *file.shape[1:]], tf.int64))

    def request_strings(
        self, served: ServedField, starts: tf.Tensor, sizes: tf.Tensor
    ) -> list[Any]:
        # A forged size below zero would ask for all the rest of the file.
        sizes = sizes_that_fit(served, tf.maximum(sizes, 0), tf.reduce_max)
        first_lines = starts // LINE
        lines = (starts + sizes + LINE - 1) // LINE - first_lines
        extents = tf.stack([lines, tf.zeros_like(lines) + LINE], 1)
        from_the_end = starts % LINE - lines * LINE
        return [self.request_rows(first_lines, 1), extents, from_the_end[:, None], sizes[:, None]]

    def read_strings(self, lines: tf.Tensor, *request: tf.Tensor) -> tf.Tensor:
        corner, extent, from_the_end, size = request
        # No op turns bytes into a string, but they are the tail of their serialized tensor.
        text = tf.io.serialize_tensor(tf.slice(lines, corner, extent))
        return tf.ensure_shape(tf.strings.substr(text, from_the_end, size), [1])

    def unbundled(self, bundled: tf.Tensor) -> tf.Tensor:
        return tf.squeeze(bundled, 1)


class Bundles:
    """Sorts rows by their shard into bundles of one size. An empty place asks for row 0."""

    def __init__(self, which: tf.Tensor, shard_count: int, size: int) -> None:
        self._size = size
        rows_of_shard = tf.math.unsorted_segment_sum(tf.ones_like(which), which, shard_count)
        bundles_of_shard = (rows_of_shard + size - 1) // size
        bundle_ends = tf.cumsum(bundles_of_shard)
        self._count = bundle_ends[-1]
        self.shards = tf.searchsorted(bundle_ends, tf.range(self._count), "right")
        empty_places_before = tf.cumsum(bundles_of_shard * size - rows_of_shard, exclusive=True)
        by_shard = tf.math.top_k(-which, tf.size(which)).indices
        # Each row's place, counted through all the bundles.
        self._places = tf.math.invert_permutation(by_shard) + tf.gather(empty_places_before, which)

    def request_rows(self, rows: tf.Tensor, rank: int = 0) -> tf.Tensor:
        spread = tf.math.unsorted_segment_sum(rows, self._places, self._count * self._size)
        return tf.reshape(spread, (-1, self._size))

    def read_rows(self, file: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(file, rows)

    def request_strings(
        self, served: ServedField, starts: tf.Tensor, sizes: tf.Tensor
    ) -> list[Any]:
        sizes = self.request_rows(sizes)
        sizes = sizes_that_fit(served, sizes, lambda each: tf.reduce_max(tf.reduce_sum(each, 1)))
        return [self.request_rows(starts), sizes]

    def read_strings(self, lines: tf.Tensor, *request: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(strings(lines, *request), [self._size])

    def unbundled(self, bundled: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(bundled, (-1, *bundled.shape[2:])), self._places)
