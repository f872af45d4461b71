"""`signature=`: what it casts, and what it refuses."""

import numpy as np
import pytest
import tensorflow as tf

from materialize import SampleError, build
from materialize.errors import UsageError
from materialize.schema.fields import numpy_dtype
from materialize.schema.samples import encode, parse_signature
from materialize.schema.tree import Unstorable
from materialize.schema.values import decode
from tests.support.caches import store, unbatched
from tests.support.helpers import plain

Spec = tf.TensorSpec
BFLOAT16 = numpy_dtype("bfloat16")


def conformed(value, spec):
    ((schema, (shape,), (data,), *_),) = encode(value, parse_signature(spec), False)
    schema.validate()
    return decode(schema.fields[0], shape, data)


@pytest.mark.parametrize(
    ("value", "spec", "expected"),
    [
        (0.1, Spec((), tf.float32), np.float32(0.1)),
        (3.0, Spec((), tf.uint8), np.uint8(3)),
        (1, Spec((), tf.bool), np.bool_(True)),
        ([0.1, np.inf], Spec(2, tf.bfloat16), np.array([0.1, np.inf], BFLOAT16)),
        (np.array(2, BFLOAT16), Spec((), tf.int32), np.int32(2)),
        (2, Spec((), tf.complex64), np.complex64(2)),
        ([], Spec((None, 4)), np.zeros((0, 4), np.float32)),
        ([], Spec((None,), tf.string), np.zeros(0, object)),
        ([np.ones(2), np.ones(2)], Spec((2, 2)), np.ones((2, 2), np.float32)),
        ((1, 2), Spec(None, tf.int8), np.int8([1, 2])),
        (np.array([1, 2], object), Spec(2, tf.int32), np.int32([1, 2])),
    ],
)
def test_casts(value, spec, expected):
    assert plain(conformed(value, spec)) == plain(expected)


@pytest.mark.parametrize(
    ("value", "spec", "message"),
    [
        (0.5, Spec((), tf.int32), "cannot hold"),
        (256, Spec((), tf.uint8), "cannot hold"),
        (-1, Spec((), tf.uint64), "cannot hold"),
        (2**63, Spec((), tf.int64), "cannot hold"),
        (2.0**63, Spec((), tf.int64), "cannot hold"),
        (np.nan, Spec((), tf.int32), "cannot hold"),
        (2, Spec((), tf.bool), "cannot hold"),
        (1e6, Spec((), tf.float16), "cannot hold"),
        (1j, Spec((), tf.float32), "cannot hold"),
        ("1", Spec((), tf.int32), "got text"),
        (1, Spec((), tf.string), "cannot hold"),
        ([1, 2], Spec(3), r"got shape \(2,\)"),
        ([], Spec((2, 4)), r"got shape \(0,\)"),
        ((1, 2, 3), (Spec(()), Spec(())), "'2' is new"),
        ({"a": 1}, {"b": Spec(())}, "'b' is missing"),
    ],
)
def test_refused_values(value, spec, message):
    with pytest.raises(Unstorable, match=message):
        conformed(value, spec)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        (tf.float32, "takes tf.TensorSpecs"),
        ({"r": tf.RaggedTensorSpec((None, None))}, "for field 'r'"),
        (Spec((), tf.qint8), "is qint8"),
        ({1: Spec(()), "a": Spec(())}, "cannot be used"),
        ((), "no fields"),
        (Spec((None,) * 17), "16 dimensions"),
    ],
)
def test_refused_signatures(signature, message):
    with pytest.raises(UsageError, match=message):
        parse_signature(signature)


def test_declared_none_stays_none(path, format):
    signature = [Spec((None, 2)), {"y": Spec((), tf.int32)}]
    cache = store([[[[1, 2]], {"y": 3}]] * 2, path, format=format, signature=signature)
    assert cache.element_spec == tuple(signature)
    expected = [(np.float32([[1, 2]]), {"y": np.int32(3)})] * 2
    assert plain(unbatched(cache.dataset(batch_size=2))) == plain(expected)


@pytest.mark.parametrize("batch", [(), (None,), (2,)])
def test_signature_of_a_batched_source_may_describe_either(path, batch):
    source = iter([(np.ones((2, 3)), [0, 1]), (np.ones((1, 3)), [2])])
    signature = Spec((*batch, 3)), Spec(batch, tf.int32)
    cache = build(source, 3, path, batched=True, signature=signature, version="1")
    assert cache.element_spec == (Spec(3), Spec((), tf.int32))
    assert [label for _, label in cache] == [0, 1, 2]


def test_a_misfit_names_its_sample_and_field(path):
    with pytest.raises(SampleError, match=r"(?s)sample 1.*field 'y' was declared as int32"):
        store([{"y": 1.0}, {"y": 0.5}], path, signature={"y": Spec((), tf.int32)})
