"""What is taken as a sample, and what is refused."""

import collections
import dataclasses
import decimal
import enum
import fractions
import pathlib

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tensorflow as tf

from materialize import CacheNotFoundError, SampleError, build, limits, load
from materialize.errors import MaterializeWarning
from materialize.schema import samples as encoding
from materialize.schema.samples import parse_signature
from materialize.schema.tree import Unstorable
from materialize.schema.values import decode
from tests.support.caches import store
from tests.support.helpers import plain

A, B = np.arange(3, dtype=np.int16), np.ones(3, np.int16)
Key = enum.Enum("Key", {"IMAGE": "image"}, type=str)
RGB = np.zeros((4, 4, 3), np.uint8)


@dataclasses.dataclass
class Step:
    state: object
    reward: float = 0.5


@dataclasses.dataclass(slots=True)
class Wrapper:
    values: object

    def __array__(self, dtype=None, copy=None):
        return self.values


def through(sample):
    (stored,) = encoding.encode(sample, None, False)
    stored.schema.validate()
    return stored.schema.tree.pack(map(decode, stored.schema.fields, stored.shapes, stored.values))


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (([A, B], 1), ((A, B), np.int64(1))),
        ([{"a": A}, 0.5], ({"a": A}, np.float64(0.5))),
        ([A], (A,)),
        ([1, 2], np.array([1, 2])),
        ([[1, 2], (3, 4.5)], np.array([[1, 2], [3, 4.5]])),
        ([tf.constant(1.0), np.float32(2)], np.float32([1, 2])),
        (["a.png", 3], (b"a.png", np.int64(3))),
        (["é", b"b\0"], np.array(["é".encode(), b"b\0"], object)),
        (np.array(["a", "bc"]), np.array([b"a", b"bc"], object)),
        (tf.constant(b"a\0"), b"a\0"),
        (tf.constant([b"a\0", b""]), np.array([b"a\0", b""], object)),
        (pathlib.PurePosixPath("a/b"), b"a/b"),
        ([pathlib.PurePosixPath("a"), "b"], np.array([b"a", b"b"], object)),
        (bytearray(b"\0"), b"\0"),
        (memoryview(b"ab"), np.uint8([97, 98])),
        ("", b""),
        ((True, 1j, 2**63), (np.bool_(True), np.complex128(1j), np.uint64(2**63))),
        (np.arange(6, dtype=">f4").reshape(2, 3).T, np.float32([[0, 3], [1, 4], [2, 5]])),
        (collections.OrderedDict(b=A, a=B), {"a": B, "b": A}),
        ({np.int64(2): A, 1: B}, {1: B, 2: A}),
        ({"": A, "%": A, "a.b": A, "a": {"b": B}}, {"": A, "%": A, "a.b": A, "a": {"b": B}}),
        ({Key.IMAGE: A}, {"image": A}),
        (np.array([1, 2.5], object), np.array([1, 2.5])),
        ([2**60, 0.5], np.array([2.0**60, 0.5])),
        (PIL.Image.new("1", (2, 1), 1), np.ones((1, 2), bool)),
        ((A, (), {}), (A, (), {})),
        (Step(Step(A, 1)), {"state": {"state": A, "reward": np.int64(1)}, "reward": 0.5}),
        ([Step(A)], ({"state": A, "reward": 0.5},)),
        (Wrapper(A), A),
    ],
)
def test_accepted(sample, expected):
    assert plain(through(sample)) == plain(expected)


def source(samples):
    yield from samples


def nested(depth):
    return (nested(depth - 1),) if depth else 1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"y": None}, "field 'y' was expected to hold numbers or text, got None"),
        (np.array([1, None]), "got None"),
        (np.array([1, "a"], object), "got a Python int"),
        ((A, object()), "field '1' .* got a Python object"),
        ({"r": tf.ragged.constant([[1], []])}, "field 'r' is a RaggedTensor.*to_tensor"),
        ({"s": tf.sparse.from_dense([0, 1])}, "field 's' is a SparseTensor.*to_dense"),
        (np.ma.masked_equal(A, 1), "MaskedArray, whose mask.*filled.*getmaskarray"),
        ([[1], [2, 3]], "rectangular"),
        ({"boxes": [[], []]}, "field 'boxes' is a list of empty lists"),
        (fractions.Fraction(30000, 1001), r"holds a Fraction.*float\(value\).*as_integer_ratio"),
        ([decimal.Decimal("0.1")], "holds a Decimal"),
        (np.datetime64("2020"), "is datetime64"),
        (2**64, "does not fit in 64 bits"),
        ([2**63 + 1, -1], "does not fit"),
        ([2**53 + 1, 0.5], "does not fit"),
        ("\ud800", "not valid Unicode"),
        ({"\ud800": 1}, "not valid Unicode"),
        ({2**64: 1}, "dict keys"),
        ({1: A, "a": B}, "all text or all ints"),
        ((), "no fields"),
        ((1,) * (limits.MAX_FIELDS + 1), "more than 256 fields"),
        (nested(limits.MAX_NESTING + 1), "nested more than 16"),
        (np.zeros((1,) * (limits.MAX_RANK + 1)), "16 dimensions"),
        (np.broadcast_to(np.uint8(0), limits.MAX_SAMPLE_BYTES + 1), "1 GiB a sample"),
        (np.zeros((0, 2**31 + 1)), "past the limit"),
    ],
)
def test_refused(sample, message):
    with pytest.raises(Unstorable, match=message):
        through(sample)


class Tags:
    """A mapping in all but name."""

    def __len__(self):
        return 1

    def __iter__(self):
        return iter(["zone"])

    def __getitem__(self, key):
        return {"zone": 33}[key]


class Repeating(collections.UserDict):
    def __iter__(self):
        return iter(["a", "a"])


class Length:
    units = "mm"

    def __array__(self, dtype=None, copy=None):
        return A


class Variable:
    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal(A, 1)


def noted(base, content, **attributes):
    kind = type("Noted", (base,), {})
    value = content.view(kind) if base is np.ndarray else kind(content)
    vars(value).update(attributes)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Tags(), "only the keys"),
        (Repeating(a=1), "keys repeat"),
        (Length(), "unit would be lost"),
        (Variable(), "dense arrays"),
        ([1.5, np.ma.masked], "dense arrays"),
        (collections.deque([2**53 + 1, 0.5]), "does not fit"),
        (pd.DataFrame({"id": [2**53 + 1], "score": [0.5]}), "does not fit"),
        (noted(np.ndarray, A, spacing=(0.5, 2)), "attribute 'spacing' would be lost"),
        (noted(str, "a", language="en"), "attribute 'language'"),
        (noted(list, [1], label=2), "attribute 'label'"),
        (noted(tuple, [A], label=2), "attribute 'label'"),
        (noted(dict, {"a": A}, mask=B), "attribute 'mask'"),
    ],
)
def test_a_value_is_never_stored_in_part(value, message):
    with pytest.raises(Unstorable, match=message):
        through({"x": value})


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (collections.UserDict(a=1), tf.string, "only the keys"),
        ([np.ma.masked_equal(A, 1)], tf.int16, "dense arrays"),
    ],
)
def test_nor_where_a_signature_takes_it_for_one_field(value, dtype, message):
    with pytest.raises(Unstorable, match=message):
        encoding.encode(value, parse_signature(tf.TensorSpec(None, dtype)), False)


def test_a_dataclass_is_stored_whole_or_not_at_all(path):
    signature = {"state": tf.TensorSpec([3], tf.int16), "reward": tf.TensorSpec([], tf.float32)}
    stored = build([Step(A)], None, path, signature=signature)[0]
    assert plain(stored) == plain({"state": A, "reward": np.float32(0.5)})
    step = Step(A)
    step.value = 2
    with pytest.raises(Unstorable, match="attribute 'value' would be lost"):
        through(step)
    del step.state
    with pytest.raises(Unstorable, match="a Step with no 'state'"):
        through(step)


def test_a_subclass_with_no_data_of_its_own_is_stored(tmp_path):
    np.save(tmp_path / "a.npy", A)
    mapped, row = np.load(tmp_path / "a.npy", mmap_mode="r"), pd.Series({"units": 1})
    sample = noted(dict, {"a": mapped, "b": row}, a=mapped, lazy=True, _memo=1)
    assert plain(through(sample)) == plain({"a": A, "b": np.array([1])})


def test_the_size_limit_is_for_all_fields_together(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_SAMPLE_BYTES", 100)
    assert len(through((bytes(50), bytes(50)))) == 2
    with pytest.raises(Unstorable, match=r"field '1' .* past the limit"):
        through((bytes(50), bytes(51)))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((A, A[:2]), "share a first, batch dimension"),
        ((A, 1), "batched=False"),
        (np.broadcast_to(np.uint8(0), 2**limits.BATCH_BITS), "keep batches below"),
        (np.ma.masked_equal(A, 1), "MaskedArray"),
    ],
)
def test_refused_batches(batch, message):
    with pytest.raises(Unstorable, match=message):
        encoding.encode(batch, None, True)


def test_deepest_nesting_and_highest_rank_are_served(path, format):
    tallest = np.arange(2, dtype=np.uint8).reshape((1,) * (limits.MAX_RANK - 1) + (2,))
    sample = (nested(limits.MAX_NESTING - 1), tallest)
    cache = store([sample] * 2, path, format=format, shard_size=1)
    assert plain(list(cache.dataset().as_numpy_iterator())) == plain(list(cache))
    assert plain(cache[1]) == plain(sample)


def test_most_fields_are_stored(path, format):
    sample = tuple(np.full(1 + i % 7, i, np.int16) for i in range(limits.MAX_FIELDS))
    cache = store([sample] * 2, path, format=format)
    assert plain(cache[1]) == plain(sample)
    got = list(cache.dataset(fields=(255, 6)).as_numpy_iterator())
    assert plain(got) == plain([(sample[255], sample[6])] * 2)


def test_user_is_told_of_a_dimension_that_varies(path, format):
    samples = [{"strip": np.ones((2, width), np.uint8)} for width in (16, 16, 32)]
    with pytest.warns(MaterializeWarning, match=r"strip.*\(2, None\)"):
        cache = store(samples, path, format=format)
    assert cache.element_spec == {"strip": tf.TensorSpec((2, None), tf.uint8)}


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": RGB[..., 0], "y": 1}, r"'x' was expected to be uint8 \(4, 4, 3\), got .*\(4, 4\)"),
        ({"x": RGB[..., :1], "y": 1}, r"'x' was expected to be .*, got uint8 \(4, 4, 1\)"),
        ({"x": RGB, "y": 0.5}, r"'y' was expected to be int64 \(\), got float64"),
        ({"x": RGB}, "'y' is missing"),
        ({"x": RGB, "y": None}, "'y' .* got None"),
    ],
)
def test_odd_sample_is_named_and_earlier_ones_are_kept(path, format, odd, message):
    good = [{"x": RGB, "y": i} for i in range(3)]
    samples = [*good, odd]
    with pytest.raises(SampleError, match=f"(?s)sample 3.*{message}"):
        build(source, 4, path, args=(samples,), format=format)
    with pytest.raises(CacheNotFoundError, match="3 of 4"):
        load(path)
    assert plain(list(build(source, 3, path, args=(samples,)))) == plain(good)
