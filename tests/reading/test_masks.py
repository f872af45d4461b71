"""`None` in `pad_to`, and `masks=True`."""

import numpy as np
import pytest
import tensorflow as tf

from materialize import concat
from materialize.errors import UsageError
from materialize.reading.fields import ServedFields, as_str
from materialize.sampling.options import read_options
from tests.support.caches import READERS, served, store
from tests.support.helpers import plain

PADS = {
    "bag": (None, 4),
    "image": (None, None, 3),
    "grid": (3, None),
    "words": (None,),
    "same": (None, 2),
    "label": (),
}
COUNT = 7


def sample(i):
    return {
        "bag": np.full((i // 2, 4), i + 1, np.float32),
        "image": np.full((1 + i % 2, 3 - i % 3, 3), i + 1, np.uint8),
        "grid": np.full((2, i % 3), i + 1, np.int64),
        "words": np.array(["é".encode()] * (i % 3), object),
        "same": np.full((5, 2), i, np.int32),
        "label": np.int64(i),
    }


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.warns(match="varies"):
        return store([sample(i) for i in range(COUNT)], tmp_path_factory.mktemp("cache"))


def expected(numbers, pads=PADS, text=lambda data: data):
    batch = {}
    for name, wanted in pads.items():
        values = [sample(i)[name] for i in numbers]
        longest = np.max([value.shape for value in values], 0)
        shape = [own if size is None else size for size, own in zip(wanted, longest, strict=True)]
        batch[name] = np.full((len(values), *shape), b"" if name == "words" else 9, values[0].dtype)
        for at, value in enumerate(values):
            batch[name][(at, *map(slice, value.shape))] = value
        if shape:
            mask = [[step < len(value) for step in range(shape[0])] for value in values]
            batch[f"{name}_mask"] = np.array(mask, bool)
    if "words" in batch:
        batch["words"] = np.frompyfunc(text, 1, 1)(batch["words"])
    return batch


OPTIONS = {"pad_to": PADS, "pad_value": 9, "masks": True}
PAIRS = [[0, 1], [2, 3], [4, 5], [6]]


@pytest.mark.parametrize("reader", READERS)
def test_each_batch_is_as_long_as_its_longest_sample(cache, reader):
    got = list(served(cache, reader, batch_size=2, **OPTIONS).as_numpy_iterator())
    assert plain(got) == plain([expected(numbers) for numbers in PAIRS])


def test_numpy_batches_are_the_same(cache):
    fields = ServedFields(cache._schema, read_options(**OPTIONS))
    for numbers in PAIRS:
        batch = cache.gather(numbers)
        got = fields.numpy_batch([as_str(one.field, batch[one.name]) for one in fields.served])
        assert plain(got) == plain(expected(numbers, text=bytes.decode))


def test_a_single_sample_is_a_batch_of_one(cache):
    for i, got in enumerate(cache.dataset(**OPTIONS).as_numpy_iterator()):
        assert plain(got) == plain({name: one[0] for name, one in expected([i]).items()})
    assert i == COUNT - 1


def test_what_is_known_of_a_shape_is_static(cache):
    spec = cache.dataset(batch_size=2, drop_remainder=True, **OPTIONS).element_spec
    assert spec["bag"] == tf.TensorSpec((2, None, 4), tf.float32)
    assert spec["bag_mask"] == tf.TensorSpec((2, None), tf.bool)
    assert (spec["grid"].shape, spec["grid_mask"].shape) == ((2, 3, None), (2, 3))
    assert (spec["same"].shape, spec["same_mask"].shape) == ((2, 5, 2), (2, 5))


def test_views_and_their_added_fields_are_masked(cache):
    bags = [sample(i)["bag"] for i in range(COUNT)]
    wider = cache.with_fields(held=bags, stored=cache)
    view = concat([wider.select([6, 0]), wider.select([3])])
    names = ["bag", "held", "stored.bag"]
    pad_to = dict.fromkeys(names, (None, 4))
    (got,) = view.dataset(batch_size=3, fields=names, pad_to=pad_to, pad_value=9, masks=True)
    wanted = expected([6, 0, 3], {"bag": (None, 4)})
    for name in names:
        assert plain([got[name], got[f"{name}_mask"]]) == plain([*wanted.values()])


def test_a_nested_field_has_its_mask_beside_it(path):
    with pytest.warns(match="varies"):
        cache = store([({"tokens": np.arange(i)}, i) for i in range(3)], path)
    options = {"pad_to": {"0.tokens": (None,)}, "masks": True, "pad_batches": True}
    ((inputs, labels, weights),) = cache.dataset(batch_size=4, **options).as_numpy_iterator()
    assert inputs["tokens_mask"].sum(1).tolist() == labels.tolist()
    assert weights.tolist() == [1, 1, 1, 0]


def test_a_fixed_size_beside_none_never_crops(cache):
    options = {"fields": "image", "pad_to": (None, 2, 3)}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"image does not fit.*\[2 3 3\]"):
        list(cache.dataset(batch_size=2, **options))
    fields = ServedFields(cache._schema, read_options(**options))
    with pytest.raises(UsageError, match=r"image does not fit.*\(2, 3, 3\)"):
        fields.numpy_batch([cache.gather([0, 1])["image"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs that too"),
        ({"fields": "bag", "pad_to": (None, 4)}, "served in none"),
        ({"fields": ("bag", "label"), "pad_to": {"bag": (None, 4)}}, "served in none"),
        ({"pad_to": {"same": (None, None)}}, "would add 'same_mask'"),
    ],
)
def test_a_mask_with_no_place_is_refused(cache, options, message):
    with pytest.raises(UsageError, match=message):
        cache.with_fields(same_mask=np.ones(COUNT)).dataset(masks=True, **options)
