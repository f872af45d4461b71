"""Fetches rows from a cache while it is being built or refreshed.

The graph goes in rounds. Each reads the builder's latest listing, draws a set of distinct samples
evenly from all that it lists, and reads them at once. No file is held between rounds, so a reader
may pause for any time. A round that loses a race with a deletion is run again.

A local file can be read through its map even after it is deleted. On shared storage, a file that
another host deletes kills the process that touches its map, so there rows are read in ranges.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from materialize.reading.codecs import check_supported
from materialize.reading.dataset import advise_on_allocator, dataset_of
from materialize.reading.elements import elements_of
from materialize.reading.fields import ServedFields
from materialize.reading.file_ops import map_file_named_later
from materialize.reading.range_fetch import RowRange, fetch_ranges
from materialize.reading.rows import (
    FileLayout,
    OpenBlock,
    OpenFile,
    Raw,
    RowGroups,
    file_layouts,
    from_bytes,
    reordered,
    require,
    take_rows,
)
from materialize.reading.stages import ENDLESS, Traced, fast_map
from materialize.sampling.options import ReadOptions
from materialize.sampling.order import draw_round, own_samples
from materialize.schema.fields import Schema
from materialize.storage.block import CHUNK_FILE, SHARD_FILE
from materialize.storage.files import is_on_shared_storage
from materialize.storage.folder import STATUS, Folder
from materialize.storage.locks import FolderPin
from materialize.storage.manifest import MANIFEST
from materialize.storage.status import SPAN_WORDS, Builder, schema_tag

# Each shard that a round opens costs over half a millisecond, which a large round spreads.
_ROUND_BYTES = 64 << 20
_ROUND_ROWS = 1 << 14
# Without maps each sample costs reads of its own, and a large round would only come late.
_UNMAPPED_ROUND_ROWS = 256
_RETRIES = 6
# Reading a small file whole is cheaper than mapping it.
_SMALL_FILE = 1 << 18

_HEADER_WORDS = 5


class Listing(NamedTuple):
    """A build's latest listing, in the graph. storage/status.py describes its words."""

    # The number of the first listed sample.
    first: tf.Tensor
    # The rest have an entry for each span.
    lows: tf.Tensor
    highs: tf.Tensor
    salts: tf.Tensor
    table_offsets: tf.Tensor
    # A row of them for each span: the table's, and then each field's.
    file_names: tf.Tensor
    file_sizes: tf.Tensor


def serve_live(
    folder: Folder, schema: Schema, options: ReadOptions, sample_bytes: int, builder: Builder
) -> tf.data.Dataset:
    fields = ServedFields(schema, options)
    check_supported(served.field for served in fields.served)
    advise_on_allocator(options, fields)
    reader = LiveReader(fields, folder, options, sample_bytes, builder)

    def iteration(seed: tf.Tensor) -> tf.data.Dataset:
        return elements_of(fields, reader.row_groups(seed), options)

    # Without one, TensorFlow adds its own prefetch, which the bursts of rounds grow to gigabytes.
    return dataset_of(iteration, fields, options, None, FolderPin(folder.path), prefetch=2)


class LiveReader:
    def __init__(
        self,
        fields: ServedFields,
        folder: Folder,
        options: ReadOptions,
        sample_bytes: int,
        builder: Builder,
    ) -> None:
        self._fields, self._folder = fields, folder
        self._options, self._builder = options, builder
        self._can_map = builder.is_on_this_host or not is_on_shared_storage(folder.path)
        most_rows = _ROUND_ROWS if self._can_map else _UNMAPPED_ROUND_ROWS
        rows_that_fit = min(_ROUND_BYTES // sample_bytes, most_rows)
        self._round_rows = max(rows_that_fit // options.element_size, 1) * options.element_size

    def row_groups(self, seed: tf.Tensor) -> RowGroups:
        read_round = Traced(self._read_round, tf.TensorSpec([2], tf.int64))

        def read_with_retries(number: tf.Tensor) -> Any:
            round_seed = tf.data.Dataset.from_tensors(tf.stack([seed, number]))
            # Only the last attempt may fail, so real damage still raises.
            attempts = fast_map(round_seed.repeat(_RETRIES), read_round).ignore_errors()
            last_attempt = fast_map(round_seed, read_round)
            return attempts.concatenate(last_attempt).take(1).get_single_element()

        return RowGroups(fast_map(tf.data.Dataset.range(ENDLESS), read_with_retries, 2))

    def _read_round(self, seed: tf.Tensor) -> Raw:
        listing = _read_listing(self._folder, self._fields.schema, self._builder)
        count = tf.reduce_sum(listing.highs - listing.lows)
        own = own_samples(listing.first, count, self._options)
        with require(own > 0, f"{self._folder.url} has no samples for this host now."):
            own = tf.identity(own)
        drawn = draw_round(listing.first, own, self._round_rows, seed, self._options)
        # The rows are read in the order of their files, and returned as they were drawn.
        by_position = tf.argsort(drawn)
        positions = tf.gather(drawn, by_position)
        ends = tf.cumsum(listing.highs - listing.lows)
        which = tf.searchsorted(ends, positions, "right")
        rows = positions + tf.gather(listing.highs - ends, which)
        read = self._read_mapped if self._can_map else self._read_in_ranges
        raw = read(listing, which, rows).get_single_element()
        return reordered(raw, tf.math.invert_permutation(by_position))

    def _read_mapped(self, listing: Listing, which: tf.Tensor, rows: tf.Tensor) -> tf.data.Dataset:
        """One element: `rows[i]` of span `which[i]`. It opens one span at a time."""
        spans, _, counts = tf.unique_with_counts(which, tf.int64)
        starts = tf.cumsum(counts, exclusive=True)

        def read_span(span: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> Raw:
            block = self._open(listing, span)
            return take_rows(self._fields, [block], None, rows[start : start + count])

        parts = fast_map(tf.data.Dataset.from_tensor_slices((spans, starts, counts)), read_span)
        return parts.rebatch(tf.size(rows, tf.int64))

    def _read_in_ranges(
        self, listing: Listing, which: tf.Tensor, rows: tf.Tensor
    ) -> tf.data.Dataset:
        """The same, with one range for each run of neighbouring rows."""
        follows_the_last = (which[1:] == which[:-1]) & (rows[1:] == rows[:-1] + 1)
        starts = tf.where(tf.concat([[True], ~follows_the_last], 0))[:, 0]
        ends = tf.concat([starts[1:], [tf.size(rows, tf.int64)]], 0)
        spans = tf.gather(which, starts)
        ranges = RowRange(
            urls=self._urls(tf.gather(listing.file_names, spans)),
            salt=tf.gather(listing.salts, spans),
            table_offset=tf.gather(listing.table_offsets, spans),
            first_row=tf.gather(rows, starts),
            rows=ends - starts,
        )
        return fetch_ranges(self._fields, ranges, at_once=None)

    def _urls(self, names: tf.Tensor) -> tf.Tensor:
        in_journal = tf.strings.regex_full_match(names, CHUNK_FILE)
        parents = tf.where(in_journal, self._folder.journal.url, self._folder.url)
        return tf.strings.join([parents, names], "/")

    def _open(self, listing: Listing, span: tf.Tensor) -> OpenBlock:
        urls, sizes = self._urls(listing.file_names[span]), listing.file_sizes[span]
        files = [
            _open_file(urls[layout.slot], sizes[layout.slot], layout)
            for layout in file_layouts(self._fields)
        ]
        table_row = listing.table_offsets[span] // self._fields.columns.row_bytes
        return OpenBlock(files, listing.salts[span], table_row)


def _open_file(url: tf.Tensor, size: tf.Tensor, layout: FileLayout) -> OpenFile:
    row_count = size // layout.row_bytes

    def read_whole() -> tf.Tensor:
        data = tf.io.read_file(url)
        is_whole = tf.cast(tf.strings.length(data), tf.int64) == size
        with require(is_whole, url, "is cut short."):
            data = tf.strings.substr(data, np.int64(0), row_count * layout.row_bytes)
        return tf.reshape(from_bytes(data, layout.dtype.name), (-1, *layout.row_shape))

    def map_whole() -> tf.Tensor:
        return map_file_named_later(url, layout.dtype, row_count, layout.row_shape)

    return OpenFile(tf.cond(size <= _SMALL_FILE, read_whole, map_whole), url)


def _read_listing(folder: Folder, schema: Schema, builder: Builder) -> Listing:
    """Fails, in the graph, if the builder has failed or died, or the samples have changed shape."""
    words = tf.strings.split(_listing_text(folder), " ")
    state, heartbeat, message, tag, first = tf.unstack(words[:_HEADER_WORDS], _HEADER_WORDS)
    silence = tf.timestamp() - tf.strings.to_number(heartbeat, tf.float64)
    is_alive = (state != "running") | (silence < builder.patience)
    with (
        require(
            state != "failed", f"The build of {folder.url} failed:", tf.io.decode_base64(message)
        ),
        require(
            is_alive,
            f"The builder of {folder.url} has died: it has given no sign of life for "
            f"{builder.patience:g} s. {builder.remedy}",
        ),
        require(
            tag == schema_tag(schema),
            f"The samples in {folder.url} are no longer {schema}. If a dimension "
            "varies, declare it None in signature=, or make the dataset again.",
        ),
    ):
        files_of_span = 1 + len(schema.fields)
        spans = tf.reshape(words[_HEADER_WORDS:], (-1, SPAN_WORDS + 2 * files_of_span))
    names = spans[:, SPAN_WORDS::2]
    are_ours = tf.strings.regex_full_match(names, f"{SHARD_FILE}|{CHUNK_FILE}")
    with require(tf.reduce_all(are_ours), f"The listing in {folder.url} is damaged."):
        numbers = tf.strings.to_number(spans[:, :SPAN_WORDS], tf.int64)
        lows, highs, salts, table_offsets = tf.unstack(numbers, SPAN_WORDS, axis=1)
        return Listing(
            first=tf.strings.to_number(first, tf.int64),
            lows=lows,
            highs=highs,
            salts=salts,
            table_offsets=table_offsets,
            file_names=tf.identity(names),
            file_sizes=tf.strings.to_number(spans[:, SPAN_WORDS + 1 :: 2], tf.int64),
        )


def _listing_text(folder: Folder) -> tf.Tensor:
    status_pattern = re.sub(r"[*?[\\]", r"\\\g<0>", f"{folder.journal.url}/{STATUS}")
    # A finished build has no status file, and its manifest holds the listing.
    candidates = [tf.io.matching_files(status_pattern), [f"{folder.url}/{MANIFEST}"]]
    url = tf.concat(candidates, 0)[0]
    # Through one open file: read_file looks twice, and a rename may come between.
    lines = tf.data.TextLineDataset(url).batch(1 << 24).get_single_element()
    document = tf.strings.reduce_join(lines)
    return tf.strings.regex_replace(document, r'(?s)^.*"listing": ?"([^"]*)".*$', r"\1")
