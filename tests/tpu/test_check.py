"""`check_tpu` on stock pipelines."""

import collections
import dataclasses
import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from materialize.tpu.check import check_tpu

Dataset = tf.data.Dataset
SCALAR = tf.TensorSpec((), tf.int64)


def images():
    return Dataset.from_tensor_slices((np.zeros((10, 8, 8, 3), np.uint8), np.arange(10)))


def boxes():
    return Dataset.range(10).map(lambda i: (i, {"boxes": tf.zeros((i, 4))}))


def counter():
    pytest.fail("check_tpu ran the generator")
    yield 0


def generated():
    return Dataset.from_generator(counter, output_signature=SCALAR)


def double(x):
    pytest.fail("check_tpu ran the function")


def in_python(x):
    return tf.ensure_shape(tf.py_function(double, [x], tf.int64), ())


def found(dataset):
    return [(problem.kind, problem.where) for problem in check_tpu(dataset).problems]


def only(dataset, kind):
    (problem,) = (p for p in check_tpu(dataset).problems if p.kind == kind)
    return problem


@pytest.mark.parametrize(
    "make",
    [
        images,
        lambda: images().shuffle(4).batch(4, drop_remainder=True).prefetch(2),
        lambda: images().batch(4).unbatch().repeat(),
        lambda: images().filter(lambda x, y: y > 2).repeat(),
        lambda: images().map(lambda x, y: (tf.image.random_flip_left_right(x), y, None)),
        lambda: boxes().padded_batch(2, ((), {"boxes": (9, 4)}), drop_remainder=True),
        lambda: tf.compat.v1.data.Dataset.range(3).take(2),
    ],
)
def test_static_pipelines_are_ok(make):
    report = check_tpu(make())
    assert report.problems == ()
    assert report.ok
    assert report
    assert str(report).startswith("No TPU problems")


@pytest.mark.parametrize("signature", [{"output_signature": SCALAR}, {"output_types": tf.int64}])
def test_generator_is_named_once(signature):
    dataset = Dataset.from_generator(counter, **signature).take(3).cache().prefetch(1)
    problem = only(dataset, "python_op")
    assert problem.where == "from_generator(counter)"
    assert "materialize(" in problem.fix


@pytest.mark.parametrize(
    ("call", "caller"),
    [
        (lambda x: tf.py_function(double, [x], tf.int64), "tf.py_function"),
        (lambda x: tf.py_function(double, [x], tf.RaggedTensorSpec([2, None])), "tf.py_function"),
        (lambda x: tf.py_function(functools.partial(double), [x], tf.int64), "tf.py_function"),
        (lambda x: tf.numpy_function(double, [x], tf.int64), "tf.numpy_function"),
        (lambda x: tf.numpy_function(double, [x], tf.int64, stateful=False), "tf.numpy_function"),
    ],
)
def test_python_function_is_named_with_its_stage(call, caller):
    def augment(x):
        return call(x)

    dataset = Dataset.range(3).map(tf.square).map(augment, num_parallel_calls=2).take(2)
    problem = only(dataset, "python_op")
    assert problem.where == "map(augment)"
    assert f"{caller} runs `double`" in problem.message


@pytest.mark.parametrize(
    ("stage", "function"),
    [
        ("map", lambda x: tf.cond(x > 1, lambda: in_python(x), lambda: x)),
        ("map", lambda x: tf.while_loop(lambda i: i < 3, lambda i: [in_python(i)], [x])),
        ("map", lambda x: tf.function(lambda y: tf.function(in_python)(y))(x)),
        ("filter", lambda x: in_python(x) > 0),
        ("flat_map", lambda x: Dataset.range(x).map(in_python)),
        ("interleave", lambda x: Dataset.range(x).flat_map(lambda _: generated())),
    ],
)
def test_nested_python_is_found(stage, function):
    problem = only(getattr(Dataset.range(3), stage)(function), "python_op")
    assert problem.where.startswith(f"{stage}(lambda at test_check.py:")
    assert ("`counter`" if stage == "interleave" else "`double`") in problem.message


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: Dataset.zip((Dataset.range(3), inner, inner)),
        lambda inner: Dataset.range(3).concatenate(inner),
        lambda inner: Dataset.sample_from_datasets([Dataset.range(3), inner]),
        lambda inner: Dataset.range(3).flat_map(lambda _: inner),
        lambda inner: Dataset.from_tensor_slices([inner, inner]).flat_map(lambda d: d),
        lambda inner: tf.data.TextLineDataset(inner.map(tf.strings.as_string)),
        lambda inner: tf.data.TFRecordDataset(inner.map(tf.strings.as_string)),
        lambda inner: tf.data.experimental.from_variant(
            tf.data.experimental.to_variant(inner), inner.element_spec
        ),
    ],
)
def test_generator_is_found_behind_other_datasets(wrap):
    assert "`counter`" in only(wrap(generated()), "python_op").message
    assert not {"python_op", "unserializable"} & dict(found(wrap(Dataset.range(3)))).keys()


def test_callable_object_is_named_by_its_class():
    class Augmenter:
        def __call__(self, x):
            return x

    dataset = Dataset.range(3).map(lambda x: tf.numpy_function(Augmenter(), [x], tf.int64))
    assert "`Augmenter`" in only(dataset, "python_op").message


def test_python_stages_are_listed_from_the_source_on():
    assert found(generated().map(in_python).repeat()) == [
        ("python_op", "from_generator(counter)"),
        ("python_op", "map(in_python)"),
    ]


def test_captured_variant_that_is_no_dataset_is_ok():
    optional = tf.experimental.Optional.from_value(1)
    assert found(Dataset.range(3).map(lambda _: optional.get_value())) == []


def test_hidden_dataset_that_cannot_be_serialized_is_reported(monkeypatch):
    def refuse(**_):
        raise tf.errors.UnimplementedError(None, None, "no serialization")

    inner = Dataset.range(3)
    monkeypatch.setattr(tf.raw_ops, "DatasetToGraphV2", refuse)
    problem = only(Dataset.range(3).flat_map(lambda _: inner), "unserializable")
    assert "no serialization" in problem.message


def test_embedded_arrays_are_not_serialized(monkeypatch):
    table = np.arange(10)
    dataset = images().map(lambda x, y: (x, tf.function(lambda i: tf.gather(table, i))(y)))
    monkeypatch.setattr(tf.raw_ops, "DatasetToGraphV2", lambda **_: pytest.fail("serialized"))
    assert check_tpu(dataset).ok


@pytest.mark.parametrize(
    "make",
    [
        lambda: images().batch(4),
        lambda: images().batch(4, num_parallel_calls=2).map(lambda x, y: (x, y + 1)).prefetch(1),
        lambda: images().batch(4, drop_remainder=True).rebatch(3).repeat(),
        lambda: Dataset.range(2).flat_map(lambda _: images().batch(4)).repeat(),
        lambda: images().bucket_by_sequence_length(lambda x, y: 1, [2], [4, 4]).repeat(),
    ],
)
def test_short_last_batch_is_one_problem(make):
    assert found(make()) == [("dynamic_batch", "dataset")]
    assert "drop_remainder=True" in only(make(), "dynamic_batch").fix


@pytest.mark.parametrize(
    "make",
    [
        boxes,
        lambda: boxes().padded_batch(2, drop_remainder=True),
        lambda: boxes().ragged_batch(2, drop_remainder=True),
        lambda: boxes().padded_batch(2).unbatch().repeat(),
    ],
)
def test_varying_field_needs_padding_not_drop_remainder(make):
    assert found(make()) == [("dynamic_shape", "1.boxes")]
    fix = only(make(), "dynamic_shape").fix
    assert 'pad_to={"1.boxes": (100, 4)}' in fix
    assert "drop_remainder" not in fix


def test_batch_and_inner_dimensions_are_told_apart():
    assert found(boxes().padded_batch(4)) == [
        ("dynamic_batch", "dataset"),
        ("dynamic_shape", "1.boxes"),
    ]


def test_leading_dimension_of_unknown_origin_gets_both_fixes():
    problem = only(Dataset.range(4).map(tf.range), "dynamic_shape")
    assert problem.where == "value"
    assert "pad_to" in problem.fix
    assert "drop_remainder=True" in problem.fix


def test_sparse_field_is_a_problem_even_with_a_static_shape():
    dataset = Dataset.from_tensors({"tags": tf.sparse.from_dense([0, 1])})
    assert "tf.sparse.to_dense" in only(dataset, "dynamic_shape").fix


def test_unknown_rank_needs_a_declared_shape():
    dataset = Dataset.range(3).map(lambda x: tf.py_function(double, [x], tf.int64)).batch(2)
    assert "tf.ensure_shape" in only(dataset, "dynamic_shape").fix


def test_risky_dtypes_are_named_with_their_fixes():
    sample = {"image": np.zeros((2, 2), np.uint8), "label": np.float64(1), "name": "a.png"}
    label, name = check_tpu(Dataset.from_tensors(sample)).problems
    assert (label.kind, label.where, name.kind, name.where) == ("dtype", "label", "dtype", "name")
    assert "tf.cast(x, tf.float32)" in label.fix
    assert 'fields=["image", "label"]' in name.fix


@pytest.mark.parametrize(
    ("dtype", "ok"),
    [(name, True) for name in ("bool", "int16", "uint32", "float16", "bfloat16", "complex64")]
    + [("complex128", False), ("string", False)],
)
def test_dtypes(dtype, ok):
    assert found(Dataset.from_tensors((tf.zeros(2, dtype), 1))) == ([] if ok else [("dtype", "0")])


def test_named_tuples_and_nested_datasets():
    pair = collections.namedtuple("Pair", "left right")
    assert found(Dataset.from_tensors(pair(1, "a"))) == [("dtype", "right")]
    assert found(Dataset.range(4).window(2)) == [("dtype", "value")]


def test_unknown_length_and_its_fix():
    dataset = Dataset.range(4).filter(lambda x: x > 1)
    assert found(dataset) == [("unknown_length", "dataset")]
    assert check_tpu(dataset.apply(tf.data.experimental.assert_cardinality(2))).ok


def test_report_reads_well_and_is_frozen():
    report = check_tpu(generated().batch(2))
    assert not report.ok
    assert not report
    assert str(report).startswith("3 TPU problems found:")
    for problem in report.problems:
        assert f"{problem.where}: {problem.message}\n  Fix: {problem.fix}" in str(report)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.problems = ()


@pytest.mark.parametrize("value", [None, [1, 2], counter])
def test_other_values_are_refused(value):
    with pytest.raises(TypeError, match=f"Dataset, but got {type(value).__name__}"):
        check_tpu(value)


def test_symbolic_dataset_is_refused():
    with tf.Graph().as_default(), pytest.raises(ValueError, match="eager mode"):
        check_tpu(Dataset.range(3))


def test_import_leaves_tensorflow_out():
    script = "import sys, materialize.tpu.check; print('tensorflow' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert output.strip() == b"False"
