"""`check_tpu`: inspects a pipeline without running it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from materialize.errors import UsageError
from materialize.tpu.report import TpuReport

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

    from materialize.tpu.problems import field_problems, length_problems, python_problems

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
            (*python_problems(dataset), *field_problems(dataset), *length_problems(dataset))
        )
