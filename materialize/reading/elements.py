"""From the rows that any reader fetched to the dataset's elements: decode, cut, shape and pad.

A `size` is the number of samples in a batch, or None if the last batch may be short.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from materialize.reading.codecs import decode_rows
from materialize.reading.fields import ServedField, ServedFields
from materialize.reading.padding import with_weight
from materialize.reading.rows import Raw, RowGroups, from_bytes, require
from materialize.reading.stages import ENDLESS, fast_flat_map, fast_map
from materialize.sampling.options import Epochs, ReadOptions
from materialize.schema.fields import Shape

# Without a batch size, this many samples that are already in memory are decoded at a time.
_DECODED_AT_ONCE = 16

# Up to this size, copying a sample costs less than the extra stage that would avoid the copy.
_COPIED_BYTES = 8 << 10

# TensorFlow counts them in 32 bits as it pads, and more would crash the process.
_MAX_PADDED_ITEMS = 2**31 - 1


def elements_of(fields: ServedFields, groups: RowGroups, options: ReadOptions) -> tf.data.Dataset:
    """Batches. Without a batch size, groups of decoded rows for `single_samples` to cut."""
    has_codecs = any(served.field.codec for served in fields.served)
    if has_codecs and not groups.fetch:
        groups = _in_small_groups(groups, options)
    has_work = has_codecs or groups.fetch is not None

    def decoded(*element: Any) -> Raw:
        raw = groups.fetch(*element) if groups.fetch else element
        pairs = zip(fields.served, raw, strict=True)
        return tuple(decode_rows(served.field, served.name, rows) for served, rows in pairs)

    def decoded_batch(*element: Any) -> Any:
        return _batch(fields, decoded(*element), options)

    if groups.are_batches:
        return fast_map(groups.dataset, decoded_batch, tf.data.AUTOTUNE if has_work else None)
    rows = fast_map(groups.dataset, decoded, tf.data.AUTOTUNE) if has_work else groups.dataset
    return _in_batches(fields, rows, options) if options.batch_size else rows


def _in_small_groups(groups: RowGroups, options: ReadOptions) -> RowGroups:
    """A large group would take one thread long to decode, and could grow a thousandfold."""
    if groups.are_batches:
        return groups
    if options.batch_size:
        return RowGroups(groups.dataset.rebatch(options.batch_size), are_batches=True)
    return RowGroups(groups.dataset.rebatch(_DECODED_AT_ONCE))


def _in_batches(
    fields: ServedFields, rows: tf.data.Dataset, options: ReadOptions
) -> tf.data.Dataset:
    """Cuts each group of decoded rows into batches."""
    # A step for each batch can cost more than reading it, so plain fields do without.
    are_ready = all(served.is_plain and not served.padding for served in fields.served)

    def cut(*raw: Any) -> tf.data.Dataset:
        whole = tf.data.Dataset.from_tensors(fields.tree.pack(raw) if are_ready else raw)
        # It copies no batch whose size is a multiple of 64 bytes.
        return whole.rebatch(options.batch_size, options.has_full_batches)

    parts = fast_flat_map(rows, cut)
    return parts if are_ready else fast_map(parts, lambda *raw: _batch(fields, raw, options))


def _batch(fields: ServedFields, raw: Raw, options: ReadOptions) -> Any:
    size = options.batch_size if options.has_full_batches else None
    pairs = zip(fields.served, raw, strict=True)
    return _packed(fields, (_as_batch(served, values, size) for served, values in pairs))


def _packed(fields: ServedFields, parts: Iterable[list[Any]]) -> Any:
    """A part is a field, and then its mask if it has one."""
    return fields.padded_tree.pack(itertools.chain.from_iterable(parts))


def single_samples(fields: ServedFields, groups: tf.data.Dataset) -> tf.data.Dataset:
    """Cuts groups of decoded rows (see `rows.Raw`) into samples.

    Each stage that a sample passes, and above all each function that runs for it, can cost more
    than reading it. So common fields take a way that has few stages and no function.
    """
    if _are_small_arrays(fields):
        return fast_map(groups, lambda *raw: fields.tree.pack(raw)).unbatch()
    if all(map(_needs_no_shaping, fields.served)):
        return fast_flat_map(groups, lambda *raw: _cut(fields, raw))
    unshaped = fast_flat_map(groups, lambda *raw: tf.data.Dataset.from_tensor_slices(raw))
    return fast_map(unshaped, lambda *raw: _packed(fields, map(_as_sample, fields.served, raw)))


def _are_small_arrays(fields: ServedFields) -> bool:
    sizes = [served.field.decoded.row_bytes for served in fields.served]
    is_padded = any(served.padding for served in fields.served)
    return all(sizes) and sum(sizes) <= _COPIED_BYTES and not is_padded


def _needs_no_shaping(served: ServedField) -> bool:
    if served.padding:
        return False
    if served.is_plain:
        return True
    length, *inner = served.field.shape
    only_length_varies = length is None and all(inner)
    return only_length_varies and served.field.dtype != "string"


def _cut(fields: ServedFields, raw: tuple[Any, ...]) -> tf.data.Dataset:
    """It copies no value whose size is a multiple of 64 bytes."""
    if all(served.is_plain for served in fields.served):
        return tf.data.Dataset.from_tensor_slices(fields.tree.pack(raw))
    return tf.data.Dataset.zip(fields.tree.pack(map(_cut_field, fields.served, raw)))


def _cut_field(served: ServedField, values: Any) -> tf.data.Dataset:
    if served.is_plain:
        return tf.data.Dataset.from_tensor_slices(values)
    data, shapes = values
    # A forged length below zero would crash rebatch.
    lengths = tf.maximum(shapes[:, 0], 0)
    items = from_bytes(tf.strings.reduce_join(data), served.field.dtype)
    end_to_end = tf.reshape(items, [tf.reduce_sum(lengths), *served.field.shape[1:]])
    pieces = tf.data.Dataset.from_tensors(end_to_end).rebatch(lengths)
    # After the last length, rebatch would start again, and give more samples if those are empty.
    return pieces.take(tf.size(lengths, tf.int64))


def _as_sample(served: ServedField, value: Any) -> list[tf.Tensor]:
    if not served.is_plain:
        data, shape = value
        if served.field.dtype == "string":
            items = _texts(data[None], shape[None])
        else:
            items = from_bytes(data, served.field.dtype)
        value = tf.reshape(items, shape)
    value = tf.ensure_shape(value, served.field.shape)
    if not served.padding:
        return [value]
    return [one[0] for one in _padded(served, value[None], tf.shape(value, tf.int64)[None], 1)]


def _as_batch(served: ServedField, values: Any, size: int | None) -> list[Any]:
    shape = served.field.shape
    if served.is_plain:
        batch = tf.ensure_shape(values, (size, *shape))
        shapes = tf.tile(tf.constant([shape], tf.int64), [tf.shape(batch)[0], 1])
    else:
        data = tf.ensure_shape(values[0], [size])
        shapes = tf.ensure_shape(values[1], [size, None])
        if served.field.dtype == "string":
            items = _texts(data, shapes)
        else:
            items = from_bytes(tf.strings.reduce_join(data), served.field.dtype)
        batch = _ragged(items, shapes, shape, size)
    return _padded(served, batch, shapes, size) if served.padding else [batch]


def _texts(data: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
    """All the strings of these samples. Each sample is its strings, and then their lengths."""
    tail_bytes = 8 * tf.reduce_prod(shapes, 1)
    body_bytes = tf.cast(tf.strings.length(data), tf.int64) - tail_bytes
    bodies = tf.strings.substr(data, tf.zeros_like(body_bytes), body_bytes)
    tails = tf.strings.substr(data, body_bytes, tail_bytes)
    lengths = from_bytes(tf.strings.reduce_join(tails), "int64")
    starts = tf.cumsum(lengths, exclusive=True)
    return tf.strings.substr(tf.strings.reduce_join(bodies), starts, lengths)


def _ragged(items: tf.Tensor, shapes: tf.Tensor, shape: Shape, size: int | None) -> Any:
    """Ragged up to the last dimension that varies, as `Dataset.ragged_batch` would give."""
    depth = max((axis + 1 for axis, length in enumerate(shape) if length is None), default=0)
    # For each axis, how many rows of it each sample has.
    counts = [tf.reduce_prod(shapes[:, :axis], 1) for axis in range(depth + 1)]
    values = tf.reshape(items, [tf.reduce_sum(counts[-1]), *shape[depth:]])
    values = tf.ensure_shape(values, (None if depth else size, *shape[depth:]))
    for axis in reversed(range(depth)):
        if shape[axis] is None:
            lengths = tf.repeat(shapes[:, axis], counts[axis]) if axis else shapes[:, 0]
            values = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        else:
            rows = size if size and not axis else tf.reduce_sum(counts[axis])
            values = tf.RaggedTensor.from_uniform_row_length(values, shape[axis], rows, False)
    return values


def _padded(
    served: ServedField, values: Any, shapes: tf.Tensor, size: int | None
) -> list[tf.Tensor]:
    assert served.padding
    pad_to, rows = served.padding.shape, tf.shape(shapes, tf.int64)[0]
    largest = tf.reduce_max(shapes, 0)
    sizes = [largest[axis] if one is None else np.int64(one) for axis, one in enumerate(pad_to)]
    # In floats, which do not wrap around.
    items = tf.reduce_prod(tf.cast(tf.stack([rows, *sizes]), tf.float64))
    with (
        require(tf.reduce_all(largest <= sizes), served.padding.too_small(served.name), largest),
        require(
            items <= _MAX_PADDED_ITEMS,
            f"One padded batch of field {served.name} would pass {_MAX_PADDED_ITEMS:,} values. "
            "Lower batch_size or pad_to.",
        ),
    ):
        shape = tf.identity(tf.stack([rows, *sizes]))
    pairs = enumerate(zip(served.field.shape, pad_to, strict=True), 1)
    if growing := [axis for axis, (stored, wanted) in pairs if stored is None or stored != wanted]:
        # to_tensor pads only ragged dimensions, so all up to the last that grows must be ragged.
        ragged = _ragged_to(values, max(growing))
        values = ragged.to_tensor(tf.constant(served.padding.value), shape=shape)
    values = tf.ensure_shape(values, (size, *pad_to))
    if not served.padding.has_mask:
        return [values]
    return [values, tf.ensure_shape(tf.range(shape[1]) < shapes[:, :1], (size, pad_to[0]))]


def _ragged_to(values: Any, depth: int) -> tf.RaggedTensor:
    if not isinstance(values, tf.RaggedTensor):
        return tf.RaggedTensor.from_tensor(values, ragged_rank=depth)
    missing = depth - values.ragged_rank
    if not missing:
        return values
    inner = tf.RaggedTensor.from_tensor(values.flat_values, ragged_rank=missing)
    return values.with_flat_values(inner)


def weigh_padding(batches: tf.data.Dataset, epochs: Epochs) -> tf.data.Dataset:
    """Gives the batches of `pad_batches=True` a weight that is 0 for each row of padding.

    Every reader puts the padding at the end of an epoch, so a batch's number tells it.
    """
    size = epochs.options.element_size

    def weigh(number: tf.Tensor, batch: Any) -> Any:
        places = number % epochs.elements * size + tf.range(size, dtype=tf.int64)
        is_real = places < epochs.share
        weight = tf.cast(is_real, tf.float32)
        return with_weight(batch, weight, _is_text, lambda values: _zeroed(values, is_real))

    numbers = tf.data.Dataset.range(epochs.skipped_elements, ENDLESS)
    return fast_map(tf.data.Dataset.zip(numbers, batches), weigh)


def _is_text(values: Any) -> bool:
    return bool(values.dtype == tf.string)


def _zeroed(values: Any, is_real: tf.Tensor) -> Any:
    """Not a product, which would keep a NaN."""
    if isinstance(values, tf.RaggedTensor):
        is_real = tf.gather(is_real, values.value_rowids())
        return values.with_values(_zeroed(values.values, is_real))
    is_real = tf.reshape(is_real, [-1] + [1] * (values.shape.rank - 1))
    return tf.ensure_shape(tf.where(is_real, values, tf.zeros((), values.dtype)), values.shape)
