"""Decodes fields in the graph, to the same values that schema/values.py gives in NumPy.

A checksum shows only that bytes are what some writer meant. So before a decoder runs, what each
value says of its own size is compared with the row table, and the table with the schema.

The loops hold no assertion, which would make them stateful: no iterator that runs a stateful loop
can be checkpointed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from materialize.errors import MaterializeError
from materialize.limits import MAX_SAMPLE_BYTES
from materialize.reading.rows import from_bytes, require
from materialize.reading.stages import for_each_row
from materialize.schema.codecs import Codec, Frames, codec_named, frames_of, levels_of
from materialize.schema.compression import (
    INT16_OFFSET,
    JPEG_FRAME,
    JPEG_FRAME_AT,
    JPEG_START,
    PNG_COLOUR_TYPES,
    PNG_ROWS_AT,
    PNG_START,
    PNG_TAIL_BYTES,
    SEGMENT_BYTES,
    ZLIB_HEADER,
)
from materialize.schema.fields import Field, numpy_dtype

# Takes a condition for each row, and passes a tensor on only if all of them hold.
Checked = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_HEAD_BYTES = 48
_ZSTD_START = b"\x28\xb5\x2f\xfd"


def check_supported(fields: Iterable[Field]) -> None:
    """Raises now, and plainly, what the graph would raise once it runs."""
    if any(field.codec == "zstd" for field in fields) and not _has_zstd():
        raise MaterializeError(
            f"This cache uses the codec zstd, which TensorFlow {tf.__version__} cannot decode. "
            "Upgrade to TensorFlow 2.20 or later, or change to zlib with "
            "`materialize convert PATH PATH --codec FIELD=zlib`."
        )


def _has_zstd() -> bool:
    with tf.init_scope():
        try:
            tf.io.decode_compressed(tf.constant([], tf.string), "ZSTD")
        except tf.errors.InvalidArgumentError:
            return False
    return True


def decode_rows(field: Field, name: str, raw: Any) -> Any:
    """Takes rows as they are fetched for `field.stored`, and gives those of `field.decoded`.

    Either is one tensor if the field has a fixed size or is one string. Otherwise it is a pair:
    each row's bytes as a string, and each row's shape.
    """
    if not field.codec:
        return raw
    codec = codec_named(field.codec)
    if field.row_bytes:
        return _widened(field, codec, raw)

    def checked(tensor: tf.Tensor, sound: tf.Tensor) -> tf.Tensor:
        message = f"Field {name!r} holds a value that is not {field}. Build the cache again."
        with require(tf.reduce_all(sound), message):
            return tf.identity(tensor)

    if field.extent_columns:
        values, extents = raw
    else:
        values, extents = raw, tf.zeros((tf.size(raw), 0), tf.int64)
    shapes = extents[:, : len(field.shape)]
    sizes = _stated_sizes(field, extents, checked)

    if codec.kind in ("zlib", "zstd"):
        inflate = _from_zlib if codec.kind == "zlib" else _from_zstd
        strings = inflate(values, sizes, checked)
        if field.decoded.row_bytes:
            return tf.reshape(from_bytes(strings, field.dtype), (-1, *field.shape))
        return (strings, shapes) if field.shape else strings

    # No decoder may start before the shapes have passed.
    with tf.control_dependencies([sizes]):
        values = tf.identity(values)
    if field.decoded.row_bytes:
        return _fixed_images(field, codec, values, shapes, checked)
    if field.may_have_frames:
        strings = _varying_frames(field, codec, values, shapes, checked)
    else:
        if codec.is_image:
            values = checked(values, _is_image_of(field, codec, values, shapes))
        strings = _each(
            lambda one: _as_string(_widened(field, codec, _numbers(field, codec, one))),
            values,
        )
    return checked(strings, _lengths(strings) == sizes), shapes


def _fixed_images(
    field: Field, codec: Codec, values: tf.Tensor, shapes: tf.Tensor, checked: Checked
) -> tf.Tensor:
    if field.may_have_frames:
        files, _ = _frame_files(
            field, codec, values, _frames_of_rows(field, codec, shapes), checked
        )
    else:
        files = checked(values, _is_image_of(field, codec, values, shapes))
    frames = frames_of(codec.kind, field.shape)
    shape = frames.height, frames.width, frames.channels
    pixels = _each(lambda one: tf.ensure_shape(_numbers(field, codec, one), shape), files)
    if frames.rows > 1:
        pixels = _transposed_back(pixels, frames.rows, frames.columns)
    return _widened(field, codec, tf.reshape(pixels, (-1, *field.shape)))


def _varying_frames(
    field: Field, codec: Codec, values: tf.Tensor, shapes: tf.Tensor, checked: Checked
) -> tf.Tensor:
    """Each row's decoded bytes."""
    frames = _frames_of_rows(field, codec, shapes)
    files, row_of_file = _frame_files(field, codec, values, frames, checked)
    pixels = _each(lambda one: _as_string(_numbers(field, codec, one)), files)
    joined = tf.strings.unsorted_segment_join(pixels, row_of_file, tf.size(values))

    def restored(data: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        numbers = _transposed_back(tf.io.decode_raw(data, _pixel_dtype(field)), rows, columns)
        return _as_string(_widened(field, codec, numbers))

    return _each(restored, joined, tf.maximum(frames.rows, 1), tf.maximum(frames.columns, 1))


def _frames_of_rows(field: Field, codec: Codec, shapes: tf.Tensor) -> Frames:
    def where(condition: tf.Tensor, yes: Any, no: Any) -> tf.Tensor:
        return tf.where(condition, tf.cast(yes, tf.int64), tf.cast(no, tf.int64))

    return frames_of(codec.kind, tf.unstack(shapes, len(field.shape), axis=1), where)


def _frame_files(
    field: Field, codec: Codec, values: tf.Tensor, frames: Frames, checked: Checked
) -> tuple[tf.Tensor, tf.Tensor]:
    """The checked file of every row's every frame (see schema.compression), and the row of each."""
    lengths = _lengths(values)
    counts = checked(frames.images, (frames.images >= 0) & (frames.images <= lengths // 4))
    listed = tf.maximum(counts - 1, 0)
    ends = lengths - 4 * listed
    index = tf.strings.reduce_join(tf.strings.substr(values, ends, 4 * listed))
    sizes = tf.cast(from_bytes(index, "uint32"), tf.int64)
    sizes = tf.RaggedTensor.from_row_lengths(sizes, listed, validate=False)
    last_sizes = ends - tf.reduce_sum(sizes, 1)
    last_sizes = checked(last_sizes, (last_sizes >= 0) & ((counts > 0) | (lengths == 0)))
    has_last = tf.minimum(counts, 1)
    lasts = tf.RaggedTensor.from_row_lengths(
        tf.repeat(last_sizes, has_last), has_last, validate=False
    )
    sizes = tf.concat([sizes, lasts], 1)
    bodies = tf.strings.reduce_join(tf.strings.substr(values, tf.zeros_like(ends), ends))
    files = tf.strings.substr(bodies, tf.cumsum(sizes.values, exclusive=True), sizes.values)
    row_of_file = sizes.value_rowids()
    shapes = tf.gather(tf.stack([frames.height, frames.width, frames.channels], 1), row_of_file)
    return checked(files, _is_image_of(field, codec, files, shapes)), row_of_file


def _transposed_back(pixels: tf.Tensor, rows: Any, columns: Any) -> tf.Tensor:
    return tf.transpose(tf.reshape(pixels, (-1, columns, rows)), (0, 2, 1))


def _is_image_of(field: Field, codec: Codec, values: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    if codec.kind == "jpeg":
        return _is_jpeg_of(values, shapes)
    return _is_png_of(values, shapes, _pixel_dtype(field))


def _stated_sizes(field: Field, extents: tf.Tensor, checked: Checked) -> tf.Tensor:
    """The decoded bytes that each row claims, if a build could have written those rows."""
    shapes = extents[:, : len(field.shape)]
    declared = tf.constant([-1 if size is None else size for size in field.shape], tf.int64)
    fits = tf.reduce_all((shapes >= 0) & ((declared < 0) | (shapes == declared)), 1)
    # In floats, so that a forged shape cannot wrap around to a small size.
    if field.dtype == "string":
        sizes = tf.cast(extents[:, -1], tf.float64)
    else:
        sizes = tf.reduce_prod(tf.cast(shapes, tf.float64), 1) * numpy_dtype(field.dtype).itemsize
    sizes = checked(sizes, fits & (sizes >= 0) & (sizes <= MAX_SAMPLE_BYTES))
    return tf.cast(sizes, tf.int64)


def _lengths(strings: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(strings), tf.int64)


def _each(decode: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
    # Not map_fn, which keeps every image until the last is done, and so takes fresh pages for each.
    return for_each_row(lambda *row: (decode(*row),), *tensors)[0]


def _pixel_dtype(field: Field) -> tf.DType:
    return tf.uint16 if field.dtype in ("uint16", "int16") else tf.uint8


def _numbers(field: Field, codec: Codec, value: tf.Tensor) -> tf.Tensor:
    """The pixels, levels or float16 numbers in one stored value."""
    if codec.kind == "jpeg":
        # The default method is a little faster, and gives other pixels than Pillow's.
        return tf.io.decode_jpeg(value, dct_method="INTEGER_ACCURATE")
    if codec.kind == "png":
        return tf.io.decode_png(value, dtype=_pixel_dtype(field))
    return tf.io.decode_raw(value, field.stored.dtype)


def _widened(field: Field, codec: Codec, stored: tf.Tensor) -> tf.Tensor:
    """Step for step what `schema.values.widen` does, so that it rounds alike."""
    if field.dtype == "int16":
        return tf.cast(tf.cast(stored, tf.int32) - INT16_OFFSET, tf.int16)
    if not codec.bounds:
        return tf.cast(stored, field.dtype)
    levels = levels_of(codec, numpy_dtype(field.dtype))
    values = tf.cast(stored, levels.step.dtype) * levels.step
    if levels.low:
        values += levels.low
    return tf.cast(values, field.dtype)


def _as_string(numbers: tf.Tensor) -> tf.Tensor:
    # No op turns bytes into a string, but they are the tail of their serialized tensor.
    octets = tf.reshape(tf.bitcast(tf.reshape(numbers, [-1]), tf.uint8), [-1])
    serialized = tf.io.serialize_tensor(octets)
    size = tf.size(octets)
    return tf.strings.substr(serialized, tf.strings.length(serialized) - size, size)


def _from_zstd(values: tf.Tensor, sizes: tf.Tensor, checked: Checked) -> tf.Tensor:
    # The op allocates what a frame's header says, and fills no more.
    values = checked(values, _zstd_sizes(values) == sizes)
    strings = tf.io.decode_compressed(values, "ZSTD")
    return checked(strings, _lengths(strings) == sizes)


def _from_zlib(values: tf.Tensor, sizes: tf.Tensor, checked: Checked) -> tf.Tensor:
    """Inflates one segment at a time, and stops at the first that is too long or too short."""
    counts = (sizes + SEGMENT_BYTES - 1) // SEGMENT_BYTES
    segments = _zlib_segments(values, counts, checked)
    # The row of each segment, and how much of that row is still to come at its start.
    offsets = tf.ragged.range(tf.zeros_like(sizes), sizes, SEGMENT_BYTES)
    rows = offsets.value_rowids()
    expected = tf.minimum(tf.gather(sizes, rows) - offsets.values, SEGMENT_BYTES)
    total = tf.size(segments)

    def inflate(at: tf.Tensor, _: tf.Tensor, parts: tf.TensorArray) -> Any:
        part = tf.io.decode_compressed(tf.gather(segments, at), "ZLIB")
        return at + 1, _lengths(part) == tf.gather(expected, at), parts.write(at, part)

    start = 0, tf.constant(True), tf.TensorArray(tf.string, total, element_shape=())
    _, sound, parts = tf.while_loop(
        lambda at, sound, _: (at < total) & sound, inflate, start, parallel_iterations=1
    )
    return tf.strings.unsorted_segment_join(checked(parts.stack(), sound), rows, tf.size(values))


def _zlib_segments(values: tf.Tensor, counts: tf.Tensor, checked: Checked) -> tf.Tensor:
    """Every row's segments, each as the start of a stream of its own (see schema.compression)."""
    lengths = _lengths(values)
    index_starts = checked(lengths - 2 * counts, lengths >= 2 * counts + len(ZLIB_HEADER))
    indexes = tf.strings.substr(values, index_starts, 2 * counts)
    sizes = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(indexes), tf.uint16), tf.int64)
    body_sizes = tf.reduce_sum(tf.RaggedTensor.from_row_lengths(sizes, counts, validate=False), 1)
    body_starts = tf.fill(tf.shape(lengths), tf.constant(len(ZLIB_HEADER), tf.int64))
    body_sizes = checked(body_sizes, body_starts + body_sizes <= index_starts)
    bodies = tf.strings.reduce_join(tf.strings.substr(values, body_starts, body_sizes))
    return ZLIB_HEADER + tf.strings.substr(bodies, tf.cumsum(sizes, exclusive=True), sizes)


def _is_jpeg_of(values: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    """Whether each value is a baseline JPEG of its shape. A decoder refuses a second frame."""
    heads = _heads(values)
    height, width, channels = _dimensions(shapes)
    conditions = [
        _holds(heads, 0, JPEG_START),
        _holds(heads, JPEG_FRAME_AT, JPEG_FRAME),
        _big_endian(heads, JPEG_FRAME_AT + 5, 2) == height,
        _big_endian(heads, JPEG_FRAME_AT + 7, 2) == width,
        heads[:, JPEG_FRAME_AT + 9] == channels,
        (channels == 1) | (channels == 3),
    ]
    return tf.reduce_all(conditions, 0)


def _is_png_of(values: tf.Tensor, shapes: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Whether each is a PNG of its shape with nothing but pixels. Text chunks could inflate too."""
    heads = _heads(values)
    height, width, channels = _dimensions(shapes)
    colour_types = [
        (channels == count) & (heads[:, 25] == colour_type)
        for count, colour_type in PNG_COLOUR_TYPES.items()
    ]
    rows_size = tf.cast(tf.strings.length(values), tf.int64) - PNG_ROWS_AT - PNG_TAIL_BYTES
    conditions = [
        _holds(heads, 0, PNG_START),
        _big_endian(heads, 16, 4) == width,
        _big_endian(heads, 20, 4) == height,
        heads[:, 24] == 8 * dtype.size,
        tf.reduce_any(colour_types, 0),
        _big_endian(heads, PNG_ROWS_AT - 8, 4) == rows_size,
        _holds(heads, PNG_ROWS_AT - 4, b"IDAT"),
    ]
    return tf.reduce_all(conditions, 0)


def _zstd_sizes(values: tf.Tensor) -> tf.Tensor:
    """The content size in each frame's header, or -1 where there is none below 4 GiB."""
    heads = _heads(values)
    # The byte that describes the header: RFC 8878, section 3.1.1.1.1.
    size_flag, other_flags = heads[:, 4] // 64, heads[:, 4] % 64
    is_one_segment = other_flags == 32
    # Otherwise a byte for the window comes before the size.
    size = tf.where(is_one_segment[:, None], heads[:, 5:9], heads[:, 6:10])
    in_two_bytes = size[:, 0] + 256 * size[:, 1] + 256
    in_four_bytes = _big_endian(size[:, ::-1], 0, 4)
    stated = tf.where(size_flag == 1, in_two_bytes, tf.constant(-1, tf.int64))
    stated = tf.where(size_flag == 2, in_four_bytes, stated)
    stated = tf.where((size_flag == 0) & is_one_segment, size[:, 0], stated)
    is_plain = _holds(heads, 0, _ZSTD_START) & (is_one_segment | (other_flags == 0))
    return tf.where(is_plain, stated, tf.constant(-1, tf.int64))


def _heads(values: tf.Tensor) -> tf.Tensor:
    """The first bytes of each value as a row of numbers, padded with zeros."""
    return tf.cast(tf.io.decode_raw(values, tf.uint8, fixed_length=_HEAD_BYTES), tf.int64)


def _holds(heads: tf.Tensor, at: int, expected: bytes) -> tf.Tensor:
    return tf.reduce_all(heads[:, at : at + len(expected)] == list(expected), 1)


def _big_endian(heads: tf.Tensor, at: int, size: int) -> tf.Tensor:
    weights = [256**power for power in reversed(range(size))]
    return tf.reduce_sum(heads[:, at : at + size] * weights, 1)


def _dimensions(shapes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Height, width and channels. A shape of two dimensions has one channel."""
    return shapes[:, 0], shapes[:, 1], tf.reduce_prod(shapes[:, 2:], 1)
