"""Pictures to encode, and the two decoders applied to bare values."""

import numpy as np
import tensorflow as tf

from materialize.reading.codecs import _has_zstd, decode_rows
from materialize.reading.rows import from_bytes

# TensorFlow has had it since 2.20.
HAS_ZSTD = _has_zstd()
ZSTD = "zstd" if HAS_ZSTD else "zlib"


def in_graph(field, extents, values):
    """Decodes stored values as one group of rows. Returns each as it would be stored raw."""
    stored, strings = field.stored, tf.constant(values)
    if stored.row_bytes:
        raw = tf.reshape(from_bytes(strings, stored.dtype), (-1, *stored.shape))
    else:
        raw = (strings, tf.constant(extents, tf.int64)) if stored.shape else strings
    rows = tf.function(lambda raw: decode_rows(field, "x", raw), autograph=False)(raw)
    rows = rows[0] if isinstance(rows, tuple) else rows
    return [row if isinstance(row, bytes) else np.asarray(row).tobytes() for row in rows.numpy()]
