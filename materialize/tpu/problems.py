"""Finds what keeps a pipeline from a TPU: Python ops, shapes, dtypes and an unknown length.

TensorFlow's only public view of a pipeline is its serialized graph, which copies every embedded
array and forgets the user's names. So this module takes it apart into stages and their traced
functions by the private attributes of the Python objects.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any, Literal

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.ops import script_ops
from tensorflow.python.util import nest

from materialize.reading.hosts import note_of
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

# kTpuAllTypes in tensorflow/core/tpu/tpu_defs.h, less float64. By name, because the narrow types
# are not in every release.
_TPU_DTYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "complex64", "qint8", "quint8", "qint32"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)}
    | {f"float8_{form}" for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")}
)
_NARROWER = {"float64": "float32", "complex128": "complex64"}
_BARE_TENSOR = "value"
_EXAMPLE_SIZE = 100

# XLA compiles a program for one set of input shapes.
_RECOMPILES = "Each new shape makes the TPU compile again, or fails to compile."
_DROP_REMAINDER = "pass drop_remainder=True where the batches are made"

# Whether the leading dimension is a batch, and if so whether all batches have one size.
_Batching = Literal["none", "fixed", "varying"]

_METHOD_NAMES = {"tensor": "from_tensors", "tensor_slice": "from_tensor_slices"}


def python_problems(dataset: tf.data.Dataset) -> list[TpuProblem]:
    """One problem for each Python function in each stage, sources first."""
    found = (problem for stage in _stages(dataset) for problem in _stage_problems(stage))
    return list(dict.fromkeys(found))  # `from_generator` alone makes three Python ops.


def _stage_problems(stage: tf.data.Dataset) -> Iterator[TpuProblem]:
    for op in _operations(stage):
        if op.type in _PYTHON_OPS:
            yield _problem(stage, op.type, op.get_attr("token"))
    for variant in _hidden_datasets(stage):
        try:
            graph = _serialize(variant)
        except tf.errors.OpError as error:
            yield TpuProblem(
                "unserializable",
                _label(stage),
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
    function, is_generator = _python_callback(token)
    name = "a function" if function is None else f"`{_function_name(function)}`"
    caller = "from_generator" if is_generator else _PYTHON_OPS[op_type]
    return TpuProblem(
        "python_op",
        _label(stage),
        f"{caller} runs {name} in Python. {_CONSEQUENCE}",
        _GENERATOR_FIX if is_generator else _FUNCTION_FIX,
    )


def field_problems(dataset: tf.data.Dataset) -> Iterator[TpuProblem]:
    """At most one problem for the batch dimension, then those of each field in turn."""
    fields = list(_fields(dataset.element_spec))
    batching = _batching(dataset)
    if batching == "varying" and any(_leads_with_none(spec) for _, spec in fields):
        yield TpuProblem(
            "dynamic_batch",
            "dataset",
            f"The batch dimension is dynamic, since the last batch may be short. {_RECOMPILES}",
            f"To fix its size, {_DROP_REMAINDER}. To keep every sample of a cache, as an "
            "evaluation must, pass pad_batches=True instead.",
        )
    # A source can yield ready-made batches, and then only the user knows that it does.
    maybe_batched = batching == "none" and all(_leads_with_none(spec) for _, spec in fields)
    usable = [n for n, s in fields if s.dtype.name in _TPU_DTYPES or s.dtype.name in _NARROWER]
    for name, spec in fields:
        yield from _shape_problems(name, spec, batching, maybe_batched)
        yield from _dtype_problems(name, spec.dtype, usable)


def _fields(element_spec: Any) -> Iterator[tuple[str, Any]]:
    for path, spec in nest.flatten_with_tuple_paths(element_spec):
        name = ".".join(map(str, path)) or _BARE_TENSOR
        if isinstance(spec, (tf.RaggedTensorSpec, tf.SparseTensorSpec)):
            yield name, spec
        else:
            # Other composites travel as their component tensors, of which `None` has none.
            for part in tf.nest.flatten(spec, expand_composites=True):
                yield name, part


def _leads_with_none(spec: Any) -> bool:
    return bool(spec.shape.rank) and spec.shape[0] is None


def _batching(dataset: tf.data.Dataset) -> _Batching:
    """What the last stage to batch or unbatch did, for shapes alone do not tell."""
    results: dict[int, _Batching] = {}
    for stage in _stages(dataset):
        # Stages such as `interleave` and `bucket_by_sequence_length` batch within a function.
        nested = [op.type.lower() for op in _operations(stage) if "Dataset" in op.type]
        steps = [name for name in (_method_name(stage), *nested) if "batch" in name]
        if (batched := _served_in_batches(stage)) is not None:
            steps = ["batch" if batched else "unbatch"]
        if steps and "unbatch" not in steps[-1]:
            varies = any(_leads_with_none(spec) for _, spec in _fields(stage.element_spec))
            results[id(stage)] = "varying" if varies else "fixed"
        elif steps or any("slicedataset" in name for name in nested):
            results[id(stage)] = "none"
        else:
            results[id(stage)] = _joined({results[id(source)] for source in _inputs(stage)})
    return results[id(dataset)]


def _joined(upstream: set[_Batching]) -> _Batching:
    """For a stage that neither batches nor unbatches, and may have several inputs."""
    if "varying" in upstream:
        return "varying"
    return "fixed" if "fixed" in upstream else "none"


def _shape_problems(
    name: str, spec: Any, batching: _Batching, maybe_batched: bool
) -> Iterator[TpuProblem]:
    if spec.shape.rank is None:
        yield TpuProblem(
            "dynamic_shape",
            name,
            f"Its shape is unknown, even in rank. {_RECOMPILES}",
            "Declare it with tf.ensure_shape in a map, or in the generator's output_signature.",
        )
        return
    shape = spec.shape.as_list()
    sample = shape if batching == "none" else shape[1:]
    example = tuple(_EXAMPLE_SIZE if size is None else size for size in sample)
    pad = (
        f'the dataset option pad_to={{"{name}": {example}}}, with the largest size of one sample '
        "in each dimension"
    )
    if not isinstance(spec, tf.TensorSpec):
        # TPUStrategy refuses to prefetch either kind to the device (`_check_spec`).
        is_ragged = isinstance(spec, tf.RaggedTensorSpec)
        convert = ".to_tensor(shape=...)" if is_ragged else "tf.sparse.to_dense"
        yield TpuProblem(
            "dynamic_shape",
            name,
            f"It is {'ragged' if is_ragged else 'sparse'}, and a TPU takes dense tensors.",
            f"Make it dense with {convert} in a map, or use {pad}.",
        )
    elif None in (shape[1:] if batching == "varying" else shape):
        fix = (
            f"Use {pad}, or padded_batch with full padded_shapes. If its size never varies, "
            "declare that with tf.ensure_shape in a map."
        )
        if maybe_batched:
            fix += f" If the first dimension is a batch, {_DROP_REMAINDER}."
        yield TpuProblem("dynamic_shape", name, f"Its shape is {spec.shape}. {_RECOMPILES}", fix)


def _dtype_problems(name: str, dtype: tf.DType, usable: list[str]) -> Iterator[TpuProblem]:
    if dtype.name in _TPU_DTYPES:
        return
    message = f"Its dtype is {dtype.name}, which a TPU does not support."
    if dtype == tf.float64:
        # TensorFlow accepts it, but XLA must rewrite it to 32 bits and cannot for every op.
        message = "Its dtype is float64, which a TPU has no hardware for: slow, and some ops fail."
    if dtype.name in _NARROWER:
        fix = f"Convert it with tf.cast(x, tf.{_NARROWER[dtype.name]}) in a map."
    else:
        fix = "Turn it into a numeric tensor in a map"
        if usable:
            kept = ", ".join(f'"{other}"' for other in dict.fromkeys(usable))
            fix += f", or leave it out with the dataset option fields=[{kept}]"
        fix += "."
    yield TpuProblem("dtype", name, message, fix)


def _stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Every stage once, each after its inputs."""
    # No recursion: a loop of `concatenate` calls makes a chain thousands deep.
    seen: set[int] = set()
    stack = [(dataset, False)]
    while stack:
        stage, inputs_done = stack.pop()
        if inputs_done:
            yield stage
        elif id(stage) not in seen:
            seen.add(id(stage))
            stack.append((stage, True))
            stack.extend((source, False) for source in reversed(_inputs(stage)))


def _inputs(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The stages that feed `stage`."""
    # Adapters and file readers hold a dataset that `_inputs` leaves out.
    held = [value for value in vars(stage).values() if isinstance(value, tf.data.Dataset)]
    return [*stage._inputs(), *held]


def _method_name(stage: tf.data.Dataset) -> str:
    """The method that made a stage: `"flat_map"` for a `_FlatMapDataset`."""
    if any(_is_generator_glue(traced._func) for traced in _traced(stage)):
        return "from_generator"
    bare = re.sub(r"^_?(Parallel)?|Dataset(V\d)?$", "", type(stage).__name__)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", bare).lower()
    return _METHOD_NAMES.get(name, name or "dataset")


def _served_in_batches(stage: tf.data.Dataset) -> bool | None:
    """Whether a dataset of this package yields batches. `None` for any other stage."""
    note = note_of(stage)
    return note.is_batched if note else None


def _label(stage: tf.data.Dataset) -> str:
    """A stage as the user wrote it, such as `"map(augment)"`."""
    name = _method_name(stage)
    functions = [_unwrap(traced._func) for traced in _traced(stage)]
    if name == "from_generator":
        functions = [_generator_behind(function) for function in functions]
    return f"{name}({', '.join(map(_function_name, functions))})"


def _operations(stage: tf.data.Dataset) -> Iterator[tf.Operation]:
    """The ops in a stage's functions, and in the branches, loops and functions within those."""
    seen: set[str] = set()
    graphs = [traced.function.graph for traced in _traced(stage)]
    while graphs:
        graph = graphs.pop()
        yield from graph.get_operations()
        for name, function in graph._functions.items():
            if name not in seen:
                seen.add(name)
                graphs.append(function.graph)


def _hidden_datasets(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Variant tensors that may hold pipelines whose Python objects cannot be reached."""
    # As in `flat_map(lambda _: other)`, where only the tensor of `other` is captured.
    hidden = [
        tensor
        for traced in _traced(stage)
        for tensor in traced.function.captured_inputs
        if tensor.dtype == tf.variant
    ]
    if not _inputs(stage) and (
        _method_name(stage) == "variant"
        or not _is_tensorflows(stage)
        or any(isinstance(s, tf.data.DatasetSpec) for s in tf.nest.flatten(stage.element_spec))
    ):
        hidden.append(tf.data.experimental.to_variant(stage))
    return hidden


def _python_callback(token: bytes) -> tuple[object | None, bool]:
    """The user's function behind a Python op's token, and whether `from_generator` calls it."""
    registered = script_ops._py_funcs.get(token.decode())
    if isinstance(registered, script_ops.EagerFunc):
        registered = registered._func
    function = _unwrap(registered)
    generator = _generator_behind(function)
    return (function, False) if generator is None else (generator, True)


def _function_name(function: object) -> str:
    """A function's name. A lambda has none, so it gets its place as well."""
    function = _unwrap(function)
    name: str = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>" and inspect.isfunction(function):
        code = function.__code__
        return f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return name


def _traced(stage: tf.data.Dataset) -> list[Any]:
    # Not `_functions()`: some stages do not list theirs, and adapters repeat another stage's.
    return [v for v in vars(stage).values() if isinstance(v, StructuredFunctionWrapper)]


def _is_generator_glue(function: object) -> bool:
    return getattr(function, "__qualname__", "").startswith("_from_generator.")


def _generator_behind(function: object) -> object | None:
    """The user's generator, if `function` is one of those that `from_generator` wraps it in."""
    state = getattr(function, "__self__", None)
    if isinstance(state, tf.data.Dataset._GeneratorState):
        generator: object = state._generator
        return generator
    if not _is_generator_glue(function):
        return None
    state = _captured(function, "generator_state")
    return _generator_behind(state.get_next_id if state else _captured(function, "finalize_fn"))


def _captured(function: Any, name: str) -> Any:
    """The value of a variable in a function's closure, or `None`."""
    if not inspect.isfunction(function) or name not in function.__code__.co_freevars:
        return None
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents


def _unwrap(function: Any) -> Any:
    while True:
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif _is_tensorflows(function) and _captured(function, "func") is not None:
            # Its wrappers for callable objects, and for ragged arguments, set no `__wrapped__`.
            function = _captured(function, "func")
        else:
            return function


def _is_tensorflows(value: object) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("tensorflow.")


def length_problems(dataset: tf.data.Dataset) -> Iterator[TpuProblem]:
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
