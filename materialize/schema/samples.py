"""Turns what a source yields into samples as they are stored, by `signature=` if there is one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.limits import BATCH_BITS, MAX_RANK, MAX_SAMPLE_BYTES
from materialize.schema.arrays import as_array, dropped_metadata, dtype_name
from materialize.schema.fields import (
    DTYPES,
    MAX_DIMENSION,
    Field,
    Schema,
    Shape,
    codec_of_each_field,
    numpy_dtype,
)
from materialize.schema.tree import Tree, Unstorable, flatten, flatten_like
from materialize.schema.values import encode_value, raw_check


class Spec(NamedTuple):
    dtype: str
    shape: Shape | None

    def of_sample(self, batch: NDArray[Any]) -> "Spec":
        """Drops the batch dimension, if this spec describes whole batches."""
        if self.shape is not None and len(self.shape) == batch.ndim:
            return Spec(self.dtype, self.shape[1:])
        return self

    def conform(self, array: NDArray[Any]) -> tuple[Field, NDArray[Any]]:
        """Casts to the declared dtype, unless that would change more than float precision."""
        shape = array.shape if self.shape is None else self.shape
        if array.shape == (0,) and not all(shape):
            # An empty list stands for an empty array of any rank.
            array = array.reshape([size or 0 for size in shape])
        field = Field(self.dtype, shape)
        if not _fits(array.shape, shape):
            raise Unstorable(
                f"was declared as {field}, got shape {array.shape}. "
                "Use None in signature= for a dimension that varies."
            )
        dtype = numpy_dtype(self.dtype)
        if array.dtype == dtype or not array.size:
            return field, array.astype(dtype, copy=False)
        cast = _cast_faithfully(array, dtype)
        if cast is not None:
            return field, cast
        came = "text" if array.dtype.kind == "O" else array.dtype.name
        raise Unstorable(
            f"was declared as {field}, got {came} values that it cannot hold: "
            f"{np.array2string(array, threshold=6)}. Fix the source or signature=."
        )


def _fits(shape: tuple[int, ...], declared: Shape) -> bool:
    if len(shape) != len(declared):
        return False
    return all(wanted in (None, size) for wanted, size in zip(declared, shape, strict=True))


def _cast_faithfully(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """None if an integer would change, a float overflow, or text or an imaginary part be lost."""
    involves_text = "O" in (array.dtype.kind, dtype.kind)
    drops_imaginary_part = array.dtype.kind == "c" and dtype.kind != "c"
    if involves_text or drops_imaginary_part:
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if dtype.kind in "biu":
        is_faithful = np.array_equal(cast, array)
    else:
        is_faithful = np.array_equal(np.isfinite(cast), np.isfinite(array))
    return cast if is_faithful else None


class Signature(NamedTuple):
    """A user's `signature=`, as plain data that a worker can use without TensorFlow."""

    tree: Tree
    specs: tuple[Spec, ...]


def parse_signature(signature: Any) -> Signature:
    try:
        tree, leaves = flatten(signature)
    except Unstorable as problem:
        raise UsageError(f"signature= cannot be used: {problem}") from None
    if not leaves:
        raise UsageError("signature= has no fields. Give a tf.TensorSpec for each.")
    specs = []
    for name, leaf in zip(tree.names(), leaves, strict=True):
        if not any(kind.__name__ == "TensorSpec" for kind in type(leaf).__mro__):
            raise UsageError(
                f"signature= takes tf.TensorSpecs, got {leaf!r} for field {name!r}. "
                "For sizes that vary, use tf.TensorSpec((None, ...), dtype)."
            )
        if leaf.dtype.name not in DTYPES:
            raise UsageError(f"Field {name!r} is {leaf.dtype.name}; use one of {sorted(DTYPES)}.")
        shape = None if leaf.shape.rank is None else tuple(leaf.shape.as_list())
        if shape and (len(shape) > MAX_RANK or max(size or 0 for size in shape) > MAX_DIMENSION):
            raise UsageError(
                f"Field {name!r} of shape {shape} is past the limit of {MAX_RANK} dimensions, "
                f"each of up to {MAX_DIMENSION:,}. Yield smaller pieces."
            )
        specs.append(Spec(leaf.dtype.name, shape))
    return Signature(tree, tuple(specs))


class Encoded(NamedTuple):
    schema: Schema
    # For each field, its shape columns of the row table (see `Field.extent_columns`).
    shapes: list[tuple[int, ...]]
    values: list[bytes]
    # Many samples may give the same one. It is for the caller to tell the user, once.
    warnings: tuple[str, ...] = ()
    # For each field that has an exact codec, the checksum of its value without it.
    raw_checks: tuple[int, ...] = ()


def encode(
    drawn: Any,
    signature: Signature | None,
    batched: bool,
    codecs: Mapping[str, str] | None = None,
) -> list[Encoded]:
    """Copies out the samples in one thing that a source yielded, each field through its codec."""
    specs: Sequence[Spec | None]
    if signature is None:
        tree, leaves = flatten(drawn)
        specs = [None] * len(leaves)
    else:
        tree, specs = signature
        leaves = flatten_like(tree, drawn)
    if not leaves:
        raise Unstorable("it has no fields. Yield at least one array or number.")
    field_codecs = codec_of_each_field(tree, codecs) if codecs else [""] * len(leaves)
    losses = [
        f"Field {tree.names()[index]!r} {loss}"
        for index, loss in enumerate(map(dropped_metadata, leaves))
        if loss
    ]
    if not batched:
        return [_encode_sample(tree, leaves, specs, field_codecs, losses)]

    batches = _as_batches(tree, leaves)
    specs = [spec and spec.of_sample(batch) for spec, batch in zip(specs, batches, strict=True)]
    rows = zip(*batches, strict=True)
    return [_encode_sample(tree, row, specs, field_codecs, losses) for row in rows]


def filled(sample: Encoded, like: Schema | None) -> Encoded:
    """The sample, with its empty lists in the dtype and rank that their fields have in `like`."""
    schema = sample.schema.filled_from(like)
    if schema == sample.schema:
        return sample
    shapes, values = list(sample.shapes), list(sample.values)
    for index, (old, new) in enumerate(zip(sample.schema.fields, schema.fields, strict=True)):
        if new != old:
            empty = np.zeros([size or 0 for size in new.shape], numpy_dtype(new.dtype))
            try:
                value = encode_value(new, empty)
            except Unstorable as problem:
                raise _in_field(schema.tree, index, problem) from None
            shapes[index], values[index] = value.extent, value.data
    return sample._replace(schema=schema, shapes=shapes, values=values)


def _as_batches(tree: Tree, leaves: Sequence[Any]) -> list[NDArray[Any]]:
    """Each field as an array, once it is sure that all have the same number of rows."""
    batches = []
    for index, leaf in enumerate(leaves):
        try:
            # An object array is a batch of values of different shapes: each is converted later.
            batches.append(leaf if type(leaf) is np.ndarray else as_array(leaf))
        except Unstorable as problem:
            raise _in_field(tree, index, problem) from None
    lengths = [len(batch) if batch.ndim else None for batch in batches]
    if lengths[0] is None or len(set(lengths)) > 1:
        raise Unstorable(
            "its fields must share a first, batch dimension, got "
            f"{dict(zip(tree.names(), lengths, strict=True))}. "
            "If the source yields single samples, pass batched=False."
        )
    if lengths[0] >> BATCH_BITS:
        raise Unstorable(f"it has {lengths[0]:,} samples; keep batches below {2**BATCH_BITS:,}.")
    return batches


def _in_field(tree: Tree, index: int, problem: Unstorable) -> Unstorable:
    return Unstorable(f"field {tree.names()[index]!r} {problem}")


def _encode_sample(
    tree: Tree,
    leaves: Sequence[Any],
    specs: Sequence[Spec | None],
    codecs: Sequence[str],
    losses: Sequence[str],
) -> Encoded:
    fields, shapes, values, warnings, raw_checks = [], [], [], [*losses], []
    room = MAX_SAMPLE_BYTES
    for index, (leaf, spec, codec) in enumerate(zip(leaves, specs, codecs, strict=True)):
        try:
            field, array = _typed(leaf, spec, room)
            if codec:
                field = Field(field.dtype, field.shape, codec)
            value = encode_value(field, array)
            room -= max(value.raw_size, len(value.data))
            if room < 0:
                raise _too_large(array)
        except Unstorable as problem:
            raise _in_field(tree, index, problem) from None
        fields.append(field)
        shapes.append(value.extent)
        values.append(value.data)
        if codec and field.has_exact_codec:
            raw_checks.append(raw_check(array))
        if value.warning:
            warnings.append(f"Field {tree.names()[index]!r} {value.warning}")
    schema = Schema(tree, tuple(fields))
    return Encoded(schema, shapes, values, tuple(warnings), tuple(raw_checks))


def _typed(leaf: Any, spec: Spec | None, room: int) -> tuple[Field, NDArray[Any]]:
    array = as_array(leaf)
    if array.nbytes > room or array.ndim > MAX_RANK or _is_empty_but_vast(array):
        raise _too_large(array)
    if spec:
        return spec.conform(array)
    if isinstance(leaf, list) and leaf and not array.size:
        raise Unstorable(
            "is a list of empty lists, which has no dtype. "
            "Yield an array such as np.zeros((2, 0), np.float32), or pass signature=."
        )
    return Field(dtype_name(array.dtype), array.shape), array


def _is_empty_but_vast(array: NDArray[Any]) -> bool:
    return not array.size and max(array.shape) > MAX_DIMENSION


def _too_large(array: NDArray[Any]) -> Unstorable:
    return Unstorable(
        f"of shape {array.shape} is past the limit of {MAX_SAMPLE_BYTES >> 30} GiB a sample and "
        f"{MAX_RANK} dimensions. Yield smaller pieces."
    )
