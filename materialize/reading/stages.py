"""The stages that our datasets are made of: `map` and `flat_map`, less two needless costs.

TensorFlow runs its whole graph optimizer on each function for each new iterator, which takes
longer than an epoch of a small cache. It skips that for a function bound to one device. And it
hands each op to a thread pool, which takes longer than most of our ops do.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.data.ops.dataset_ops import UnaryDataset
from tensorflow.python.data.util import structure

from materialize.sampling.options import Epochs

# The end of a range that no run reaches.
ENDLESS = 2**62
# These wait for other work in the thread pool. Run in line, they could block all of its threads.
_WAITING_OPS = {
    "If",
    "StatelessIf",
    "While",
    "StatelessWhile",
    "DatasetToSingleElement",
    "MapDefun",
}

_ALIGNMENT = 64


class Traced:
    """A function of one element, traced once for use in any number of stages.

    Those stages also hold the tensors in `kept`, which the function does not see.
    """

    def __init__(
        self, fn: Callable[..., Any], element_spec: Any, kept: Sequence[tf.Tensor] = ()
    ) -> None:
        element_specs = structure.get_flat_tensor_specs(element_spec)

        def flat(*tensors: tf.Tensor) -> Any:
            own = tensors[: len(element_specs)]
            element = structure.from_compatible_tensor_list(element_spec, own)
            result = fn(*element) if type(element) is tuple else fn(element)
            self.output_spec = structure.type_spec_from_value(result)
            return structure.to_tensor_list(self.output_spec, result)

        self.function = tf.function(
            # AutoGraph has nothing to convert, and would take most of a second to find that out.
            tf.autograph.experimental.do_not_convert(flat),
            input_signature=[*element_specs, *map(tf.TensorSpec.from_tensor, kept)],
            autograph=False,
            # This is the attribute that binds it to one device.
            experimental_attributes={"experimental_ints_on_device": True},
        ).get_concrete_function()
        self.other_arguments = [*kept, *self.function.captured_inputs]


def fast_map(dataset: tf.data.Dataset, fn: Any, parallel: int | None = None) -> tf.data.Dataset:
    traced = fn if isinstance(fn, Traced) else Traced(fn, dataset.element_spec)
    waits = any(op.type in _WAITING_OPS for op in traced.function.graph.get_operations())
    attrs: dict[str, Any] = {"use_inter_op_parallelism": waits, "preserve_cardinality": True}
    if parallel is None:
        return _MaterializeDataset(dataset, traced, tf.raw_ops.MapDataset, **attrs)
    attrs.update(num_parallel_calls=tf.constant(parallel, tf.int64), deterministic="true")
    return _MaterializeDataset(dataset, traced, tf.raw_ops.ParallelMapDatasetV2, **attrs)


def fast_flat_map(dataset: tf.data.Dataset, fn: Any, keep: object = None) -> tf.data.Dataset:
    """`keep` lives as long as the result, or any iterator of it, does."""
    holder = _tensor_holding(keep)
    traced = Traced(fn, dataset.element_spec, [] if holder is None else [holder])
    return _MaterializeDataset(dataset, traced, tf.raw_ops.FlatMapDataset)


def for_each_row(fn: Callable[..., tuple[tf.Tensor, ...]], *tensors: tf.Tensor) -> list[tf.Tensor]:
    """Stacks what `fn` makes of each row of the tensors. It is one op, however many rows."""
    traced = Traced(fn, tuple(tf.TensorSpec(each.shape[1:], each.dtype) for each in tensors))
    results: list[tf.Tensor] = tf.raw_ops.MapDefun(
        arguments=tensors,
        captured_inputs=traced.other_arguments,
        f=traced.function,
        output_types=structure.get_flat_tensor_types(traced.output_spec),
        output_shapes=structure.get_flat_tensor_shapes(traced.output_spec),
    )
    function = AttrValue(func=results[0].op.get_attr("f"))
    # The usual executor takes longer to start than the function takes to run.
    function.func.attr["_executor"].s = b"SINGLE_THREADED_EXECUTOR"
    results[0].op._set_attr("f", function)
    return results


class _MaterializeDataset(UnaryDataset):  # type: ignore[misc]
    def __init__(self, dataset: tf.data.Dataset, traced: Traced, op: Any, **attrs: Any) -> None:
        self._input_dataset = dataset
        self._traced = traced
        self._spec = self._traced.output_spec
        if op is tf.raw_ops.FlatMapDataset:
            self._spec = self._spec.element_spec
        variant = op(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=self._traced.other_arguments,
            f=self._traced.function,
            output_types=structure.get_flat_tensor_types(self._spec),
            output_shapes=structure.get_flat_tensor_shapes(self._spec),
            **attrs,
        )
        super().__init__(dataset, variant)

    @property
    def element_spec(self) -> Any:
        return self._spec

    def _functions(self) -> list[Traced]:
        return [self._traced]


def chain_epochs(
    epochs: Epochs, seed: tf.Tensor, read: Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]
) -> tf.data.Dataset:
    """Chains `read(the epoch's seed, how many of this host's rows to skip)` from `start` on."""
    first, end = epochs.first_epoch, epochs.options.epochs or ENDLESS
    skipped_rows = epochs.skipped_elements * epochs.options.element_size
    if end == first + 1:
        return read(tf.stack([seed, first]), tf.constant(skipped_rows, tf.int64))

    def read_epoch(number: tf.Tensor) -> tf.data.Dataset:
        skipped = tf.cast(number == first, tf.int64) * skipped_rows
        return read(tf.stack([seed, number]), skipped)

    return fast_flat_map(tf.data.Dataset.range(first, end), read_epoch)


def _tensor_holding(held: object) -> tf.Tensor | None:
    """Returns a tensor for the dataset to keep, if one is needed to keep `held` alive.

    A dataset can outlive its Python object, as the parts do in `from_tensor_slices([part, ...])`.
    What it does keep are the tensors that its functions take.
    """
    if held is None:
        return None
    if not tf.executing_eagerly():
        # The dataset is made anew whenever this graph runs.
        _hold_while_alive(tf.compat.v1.get_default_graph(), held)
        return None
    memory = np.zeros(2 * _ALIGNMENT, np.uint8)
    _hold_while_alive(memory, held)
    start = -memory.ctypes.data % _ALIGNMENT
    # Unlike tf.constant, this does not copy: TensorFlow holds the array until it is done with it.
    return tf.experimental.dlpack.from_dlpack(memory[start : start + 1].__dlpack__())


def _hold_while_alive(owner: object, held: object) -> None:
    weakref.finalize(owner, lambda _: None, held)
