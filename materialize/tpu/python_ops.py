"""Finds the stages that call back into Python."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from materialize.tpu import stages
from materialize.tpu.report import TpuProblem

# These ops hold only a token for a function in this process, so no other process can run them.
_PYTHON_OPS = {
    "PyFunc": "tf.numpy_function",
    "PyFuncStateless": "tf.numpy_function",
    "EagerPyFunc": "tf.py_function",
}
_IGNORE_STATE = 1  # ExternalStatePolicy.IGNORE: stateful ops are what we are looking for.

_CONSEQUENCE = (
    "A remote TPU host has no Python and fails with \"No OpKernel ... 'PyFunc'\". "
    "On a single TPU VM it runs, but holds the GIL and can starve the chip."
)
_GENERATOR_FIX = "Replace from_generator with materialize(generator, n, path)."
_FUNCTION_FIX = (
    "Rewrite the function with TensorFlow ops, or move its work into a source for "
    "materialize(source, n, path)."
)


def python_problems(dataset: tf.data.Dataset) -> list[TpuProblem]:
    """One problem for each Python function in each stage, sources first."""
    found = (problem for stage in stages.stages(dataset) for problem in _stage_problems(stage))
    return list(dict.fromkeys(found))  # `from_generator` alone makes three Python ops.


def _stage_problems(stage: tf.data.Dataset) -> Iterator[TpuProblem]:
    for op in stages.operations(stage):
        if op.type in _PYTHON_OPS:
            yield _problem(stage, op.type, op.get_attr("token"))
    for variant in stages.hidden_datasets(stage):
        try:
            graph = _serialize(variant)
        except tf.errors.OpError as error:
            yield TpuProblem(
                "unserializable",
                stages.label(stage),
                "It holds a dataset that cannot be serialized, so it can be neither checked for "
                f"Python ops nor sent to a TPU host: {error.message}",
                "Store its samples with materialize(source, n, path) and read those.",
            )
            continue
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            for node in nodes:
                if node.op in _PYTHON_OPS:
                    yield _problem(stage, node.op, node.attr["token"].s)


def _serialize(variant: tf.Tensor) -> tf.compat.v1.GraphDef:
    # A variant need not be a dataset. As an element of one, any kind can be serialized.
    holder = tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(variant))
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=holder, external_state_policy=_IGNORE_STATE)
    return tf.compat.v1.GraphDef.FromString(graph.numpy())


def _problem(stage: tf.data.Dataset, op_type: str, token: bytes) -> TpuProblem:
    function, is_generator = stages.python_callback(token)
    name = "a function" if function is None else f"`{stages.function_name(function)}`"
    caller = "from_generator" if is_generator else _PYTHON_OPS[op_type]
    return TpuProblem(
        "python_op",
        stages.label(stage),
        f"{caller} runs {name} in Python. {_CONSEQUENCE}",
        _GENERATOR_FIX if is_generator else _FUNCTION_FIX,
    )
