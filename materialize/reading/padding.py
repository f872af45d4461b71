"""The rules of `pad_to`, `masks` and `pad_batches`, and their work on NumPy batches.

Imports no TensorFlow. elements.py does the same work in the graph.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError, warn
from materialize.limits import whole_number
from materialize.sampling.options import ReadOptions
from materialize.schema.fields import Field, Schema, Shape
from materialize.schema.samples import Spec
from materialize.schema.tree import FIELD, Key, Path, Tree, Unstorable, field_name, flatten


class Padding(NamedTuple):
    # None stands for the longest in the batch.
    shape: Shape
    value: Any
    has_mask: bool

    def too_small(self, name: str) -> str:
        """The largest shape in the batch is to follow."""
        return f"Field {name} does not fit in pad_to={self.shape}. Raise it to at least"


def paddings(schema: Schema, served: list[Path], options: ReadOptions) -> dict[Path, Padding]:
    """How to pad each served field that needs it, or needs a mask."""
    fields = dict(zip(schema.tree.paths(), schema.fields, strict=True))
    if isinstance(options.pad_value, Mapping):
        values = {schema.tree.part(name).path: one for name, one in options.pad_value.items()}
    else:
        values = dict.fromkeys(fields, options.pad_value)
    found = {}
    for path, shape in _shapes_by_path(schema.tree, options.pad_to, served).items():
        name = path[0] if len(path) == 1 else field_name(path)
        sizes, field = _checked_shape(name, shape, fields.get(path)), fields[path]
        # Also where all samples happen to have one length, so that a model can count on the mask.
        has_mask = options.masks and bool(sizes)
        if path in served and (has_mask or field.varies or sizes != field.shape):
            found[path] = Padding(sizes, _filler(name, field.dtype, values.get(path, 0)), has_mask)
            if has_mask and _pads_only_later_dimensions(field, sizes):
                warn(
                    f"The mask of {name!r} covers its first dimension, but pad_to={sizes} pads a "
                    "later one, so the mask does not show that padding. Put the dimension that "
                    "varies first, in the source or in a loader's transform."
                )
    return found


def _pads_only_later_dimensions(field: Field, sizes: Shape) -> bool:
    """What a transform returns has no known shape, and only `sizes` tells."""
    if field.shape[0] is None:
        return sizes[0] is not None and None in sizes[1:]
    return sizes[0] == field.shape[0] and (field.varies or sizes != field.shape)


def _shapes_by_path(tree: Tree, pad_to: Any, served: list[Path]) -> dict[Path, Any]:
    if pad_to is None:
        return {}
    if isinstance(pad_to, Mapping):
        return {tree.part(name).path: shape for name, shape in pad_to.items()}
    if len(served) > 1:
        raise UsageError(f"Say which field to pad: pad_to={{name: {tuple(pad_to)}}}.")
    return {served[0]: pad_to}


def _checked_shape(name: Any, shape: Any, field: Field | None) -> Shape:
    if field is None or not isinstance(shape, tuple | list) or len(shape) != len(field.shape):
        raise UsageError(
            f"pad_to gives {shape!r} for {name!r}, which is {field or 'not one field'}. "
            "Give one sample's full shape as a tuple, without the batch dimension: (8000,), or "
            "(None, 40) for the longest in each batch."
        )
    return tuple(
        own if size is None else whole_number(f"pad_to[{name!r}][{axis}]", size, own or 0, 2**31)
        for axis, (size, own) in enumerate(zip(shape, field.shape, strict=True))
    )


def _filler(name: Any, dtype: str, value: float) -> Any:
    if dtype == "string":
        return b""
    try:
        return Spec(dtype, ()).conform(np.asarray(value))[1]
    except Unstorable:
        raise UsageError(
            f"pad_value={value} does not fit field {name!r}, which is {dtype}. "
            "Give each field its own, as in pad_value={'boxes': -1}; the others get 0."
        ) from None


def with_masks(tree: Tree, have_masks: Sequence[bool]) -> Tree:
    """The structure of a padded element, in which each mask comes right after its field."""
    for name, has_mask, holder in zip(tree.names(), have_masks, _holders(tree), strict=True):
        if has_mask and not (holder.kind == "dict" and isinstance(holder.keys[0], str)):
            raise UsageError(
                f"masks=True puts each mask beside its field, in a dict with text for keys, and "
                f"field {name!r} is served in none. Make the source yield such dicts, and give "
                "fields= as a list."
            )
    return _with_masks(tree, iter(have_masks))


def _holders(tree: Tree, parent: Tree = FIELD) -> Iterator[Tree]:
    if tree == FIELD:
        yield parent
    for child in tree.children:
        yield from _holders(child, tree)


def _with_masks(tree: Tree, have_masks: Iterator[bool]) -> Tree:
    children: dict[Key, Tree] = {}
    for key, child in zip(tree.keys, tree.children, strict=True):
        children[key] = _with_masks(child, have_masks)
        if child == FIELD and next(have_masks):
            if f"{key}_mask" in tree.keys:
                raise UsageError(
                    f"masks=True would add '{key}_mask', and the samples have such a field "
                    "already. Leave that one out with fields=, or leave out masks=True."
                )
            children[f"{key}_mask"] = FIELD
    return Tree(tree.kind, tuple(children), tuple(children.values()), tree.name)


def padded_arrays(name: str, padding: Padding, values: NDArray[Any]) -> list[NDArray[Any]]:
    """One field's batch, and then its mask if it has one. Text is `str`."""
    shapes = np.array([value.shape for value in values], np.int64)
    largest = shapes.max(0).tolist()
    pairs = zip(padding.shape, largest, strict=True)
    shape = [longest if size is None else size for size, longest in pairs]
    if np.greater(largest, shape).any():
        raise UsageError(f"{padding.too_small(name)} {tuple(largest)}.")
    dtype = values[0].dtype
    batch = np.empty((len(values), *shape), dtype)
    filler = "" if dtype.kind == "O" else padding.value
    for row, value in zip(batch, values, strict=True):
        # Mostly only the length falls short, and then no item is written twice.
        row[len(value) if value.shape[1:] == row.shape[1:] else 0 :] = filler
        row[tuple(map(slice, value.shape))] = value
    return [batch, np.arange(shape[0]) < shapes[:, :1]] if padding.has_mask else [batch]


def with_weight(
    batch: Any, weight: Any, is_text: Callable[[Any], bool], zeroed: Callable[[Any], Any]
) -> Any:
    """Where `pad_batches=True` puts its weight. One that the samples have is `zeroed` instead."""
    length = len(batch) if isinstance(batch, tuple) else None
    own = flatten(batch[2])[1] if length == 3 else []
    if own and not any(map(is_text, own)):
        tree, leaves = flatten(batch)
        return tree.pack([*leaves[: -len(own)], *map(zeroed, own)])
    return (*batch, weight) if length == 2 else (batch, weight)


def weighed_arrays(batch: Any, is_real: NDArray[np.bool_]) -> Any:
    """A NumPy batch of `pad_batches=True`, with a weight of 0 for each row that only fills it."""

    def zeroed(values: NDArray[Any]) -> NDArray[Any]:
        values = values.copy()
        for row in np.flatnonzero(~is_real):
            values[row] = np.zeros_like(values[row])
        return values

    return with_weight(batch, is_real.astype(np.float32), _holds_text, zeroed)


def _holds_text(values: NDArray[Any]) -> bool:
    """An object array holds either text, or an array for each sample."""
    if values.dtype.kind == "O" and values.size and isinstance(values.flat[0], np.ndarray):
        values = values.flat[0]
    return values.dtype.kind in "OSU"
