"""Turns a loader's stacked fields into a batch: the user's `transform`, and then padding."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.errors import SampleError, SourceError, UsageError
from materialize.reading.arrays import unstacked
from materialize.reading.fields import ServedFields
from materialize.sampling.options import ReadOptions
from materialize.schema.arrays import dtype_name
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import Tree, Unstorable, different_fields, flatten

Transform = Callable[[Any, np.random.Generator], Any]


class Transformer:
    """`fields` are those that the transform is given. `pad_to` is about those that it returns."""

    def __init__(self, transform: Transform, schema: Schema, options: ReadOptions) -> None:
        _check_arguments(transform)
        self._transform, self._options = transform, options
        self.fields = ServedFields(schema, replace(options, pad_to=None, pad_value=0, masks=False))

    def batch(
        self, columns: Sequence[NDArray[Any]], indices: list[int], seeds: Iterable[list[int]]
    ) -> tuple[ServedFields, list[NDArray[Any]]]:
        """The fields that it gives for these samples, and each one's stacked values."""
        samples = unstacked(self.fields.tree, iter(columns), len(indices))
        results = list(map(self._result, samples, indices, seeds))
        tree, firsts = results[0]
        for index, (own_tree, leaves) in zip(indices, results, strict=True):
            if own_tree != tree:
                raise _unusable(index, different_fields(tree, own_tree))
            for at, (first, leaf) in enumerate(zip(firsts, leaves, strict=True)):
                if (leaf.ndim, leaf.dtype == object) != (first.ndim, first.dtype == object):
                    raise _unusable(
                        index,
                        f"field {tree.names()[at]!r} is {leaf.dtype} {leaf.shape}, and for sample "
                        f"{indices[0]} it is {first.dtype} {first.shape}. Return one kind.",
                    )
        stacked = [_stacked(values) for values in zip(*(one for _, one in results), strict=True)]
        return self._served(tree, stacked), stacked

    def _result(self, sample: Any, index: int, seed: list[int]) -> tuple[Tree, list[NDArray[Any]]]:
        try:
            result = self._transform(sample, np.random.default_rng(seed))
        except Exception as error:
            raise SourceError(
                f"transform failed on sample {index}: {type(error).__name__}: {error}"
            ) from error
        try:
            tree, leaves = flatten(result)
            return tree, list(map(_as_array, leaves))
        except (Unstorable, ValueError, TypeError) as problem:
            raise _unusable(index, problem) from None

    def _served(self, tree: Tree, stacked: list[NDArray[Any]]) -> ServedFields:
        kinds = [_field_of(values) for values in stacked]
        if tree != self.fields.tree:
            return _served_fields(Schema(tree, tuple(kinds)), self._with_all_fields)
        # The fields keep their names, even if `fields=` has made a tuple of them.
        whole = list(self.fields.schema.fields)
        for served, kind in zip(self.fields.served, kinds, strict=True):
            whole[served.index] = kind
        return _served_fields(Schema(self.fields.schema.tree, tuple(whole)), self._options)

    @functools.cached_property
    def _with_all_fields(self) -> ReadOptions:
        return replace(self._options, fields=None)


_served_fields = functools.lru_cache(16)(ServedFields)


def _check_arguments(transform: Transform) -> None:
    try:
        # Native functions may have no signature.
        with contextlib.suppress(ValueError):
            inspect.signature(transform).bind("sample", "rng")
    except TypeError:
        raise UsageError(
            f"transform must be a function of (sample, rng), got {transform!r}."
        ) from None


def _unusable(index: int, problem: object) -> SampleError:
    return SampleError(f"What transform returned for sample {index} cannot be batched: {problem}")


def _as_array(leaf: Any) -> NDArray[Any]:
    # NumPy's own text would lose any zeros at its end.
    array = np.asarray(leaf, object if isinstance(leaf, str | bytes) else None)
    if array.dtype.kind in "SU":
        return array.astype(object)
    if array.dtype == object and not all(isinstance(one, str | bytes) for one in array.flat):
        raise Unstorable(f"it holds {leaf!r:.80}. Return arrays, numbers and text.")
    return array


def _stacked(values: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """As `gather` does: where shapes differ, each is an array of its own."""
    if len({value.shape for value in values}) == 1:
        return np.stack(values)
    # An empty list has no dtype of its own.
    dtype = np.result_type(*{value.dtype for value in values if value.size} or [values[0].dtype])
    return np.fromiter((value.astype(dtype, copy=False) for value in values), object, len(values))


def _field_of(stacked: NDArray[Any]) -> Field:
    """Any of its dimensions may be another in the next batch."""
    first = stacked[0] if isinstance(stacked[0], np.ndarray) else stacked[0, ...]
    return Field(dtype_name(first.dtype), (None,) * first.ndim)
