"""Reads a build's latest listing inside the graph. storage/status.py describes its words."""

import re
from typing import NamedTuple

import tensorflow as tf

from materialize.reading.rows import require
from materialize.schema.fields import Schema
from materialize.storage.block import CHUNK_FILE, SHARD_FILE
from materialize.storage.folder import STATUS, Folder
from materialize.storage.manifest import MANIFEST
from materialize.storage.status import SPAN_WORDS, Builder, schema_tag

_HEADER_WORDS = 5


class Listing(NamedTuple):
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


def read_listing(folder: Folder, schema: Schema, builder: Builder) -> Listing:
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
