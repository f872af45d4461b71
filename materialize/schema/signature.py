"""A user's `signature=`, as plain data that a worker can use without TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.limits import MAX_RANK
from materialize.schema.fields import DTYPES, MAX_DIMENSION, Field, Shape, numpy_dtype
from materialize.schema.tree import Tree, Unstorable, flatten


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
            array = array.reshape([size or 0 for size in shape])
        field = Field(self.dtype, shape)
        if len(shape) != array.ndim or any(
            size not in (None, got) for size, got in zip(shape, array.shape, strict=True)
        ):
            raise Unstorable(
                f"was declared as {field}, got shape {array.shape}. "
                "Use None in signature= for a dimension that varies."
            )
        dtype = numpy_dtype(self.dtype)
        if array.dtype == dtype or not array.size:
            return field, array.astype(dtype, copy=False)
        if "O" not in (dtype.kind, array.dtype.kind) and (
            array.dtype.kind != "c" or dtype.kind == "c"
        ):
            with np.errstate(all="ignore"):
                cast = array.astype(dtype)
            if dtype.kind in "biu":
                faithful = np.array_equal(cast, array)
            else:
                faithful = np.array_equal(np.isfinite(cast), np.isfinite(array))
            if faithful:
                return field, cast
        came = "text" if array.dtype.kind == "O" else array.dtype.name
        raise Unstorable(
            f"was declared as {field}, got {came} values that it cannot hold: "
            f"{np.array2string(array, threshold=6)}. Fix the source or signature=."
        )


class Signature(NamedTuple):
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
