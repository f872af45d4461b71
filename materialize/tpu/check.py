"""`check_tpu`: inspects a pipeline without running it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from materialize.errors import UsageError
from materialize.tpu.report import TpuProblem, TpuReport

if TYPE_CHECKING:
    import tensorflow as tf


def check_tpu(dataset: tf.data.Dataset) -> TpuReport:
    """Explains what would keep any `tf.data.Dataset` from feeding a TPU, and how to fix it.

    Looks for Python ops, dynamic shapes, risky dtypes and an unknown length. It reads no element
    and needs no TPU. It cannot tell whether the TPU's hosts can see the pipeline's files.

    Example:
        report = check_tpu(dataset)
        if not report.ok:
            print(report)

    Raises:
        UsageError: `dataset` is not a `tf.data.Dataset`, or was made inside a `tf.function` or
            graph, where its length has no value.
    """
    import tensorflow as tf

    from materialize.tpu.fields import field_problems
    from materialize.tpu.python_ops import python_problems

    if not isinstance(dataset, tf.data.Dataset):
        raise UsageError(
            f"check_tpu needs a tf.data.Dataset, but got {type(dataset).__name__}. For a Cache or "
            "a Stream, pass its .dataset(); for a distributed dataset, pass the original."
        )
    if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
        raise UsageError(
            "check_tpu cannot inspect a dataset inside a tf.function or tf.Graph. "
            "Make the dataset and check it in eager mode."
        )
    with tf.init_scope():
        return TpuReport(
            (*python_problems(dataset), *field_problems(dataset), *_length_problems(dataset))
        )


def _length_problems(dataset: tf.data.Dataset) -> Iterator[TpuProblem]:
    import tensorflow as tf

    # Keras takes an epoch's steps from the cardinality. An infinite dataset cannot run dry.
    if int(dataset.cardinality()) == tf.data.UNKNOWN_CARDINALITY:
        yield TpuProblem(
            "unknown_length",
            "dataset",
            "Its length is unknown, so Keras cannot count an epoch's steps and the input can run "
            "out in the middle of a group of steps.",
            "Declare the length with .apply(tf.data.experimental.assert_cardinality(n)), or add "
            ".repeat() and pass steps_per_epoch to fit. A materialized dataset knows its length.",
        )
