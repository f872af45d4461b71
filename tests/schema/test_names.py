"""Every option that takes a field's name finds it in the same way."""

import numpy as np
import pytest

from materialize import UsageError, build

WANTED, OTHER = np.float32([1.0001]), np.float32([2.0001])


def each_reading(cache, name):
    (alone,) = cache.dataset(fields=name).as_numpy_iterator()
    padded = cache.dataset(fields=name, pad_to={name: (2,)}, pad_value={name: 7})
    (padded,) = padded.as_numpy_iterator()
    assert padded[1] == 7
    return {alone[0], padded[0], cache.column(name)[0, 0]}


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        (WANTED, "value"),
        ((OTHER, WANTED), 1),
        ((OTHER, WANTED), "1"),
        ({0: WANTED, 1: OTHER}, "0"),
        ({"0": WANTED, "1": OTHER}, 0),
        ({"a": {"b": WANTED}, "b": OTHER}, "a.b"),
        ({"a.b": WANTED, "a": OTHER}, "a.b"),
        ({"a.b": WANTED, "a": {"b": OTHER}}, "a%2Eb"),
        (({"a": OTHER}, {"a": WANTED}), "1.a"),
    ],
)
def test_a_name_is_the_same_field_everywhere(tmp_path, sample, name):
    cache = build([sample], None, tmp_path, codecs={name: "float16"})
    assert each_reading(cache, name) == {1}


def test_a_name_that_is_both_a_key_and_a_path_keeps_its_released_meanings(tmp_path):
    sample = {"a.b": WANTED, "a": {"b": OTHER}}
    cache = build([sample], None, tmp_path, codecs={"a.b": "float16"})
    assert each_reading(cache, "a.b") == {WANTED[0]}
    assert cache[0]["a"]["b"] == 2
    (padded,) = cache.dataset(fields="a", pad_to=(2,)).as_numpy_iterator()
    assert padded["b"].tolist() == [2, 0]


@pytest.mark.parametrize("name", ["b", "a.", "value", 0])
def test_an_unknown_name_lists_the_fields(tmp_path, name):
    cache = build([{"a": {"b": WANTED}}], None, tmp_path / "a")
    for attempt in (
        lambda: cache.column(name),
        lambda: cache.dataset(fields=name),
        lambda: build([cache[0]], None, tmp_path / "b", codecs={name: "zlib"}),
    ):
        with pytest.raises(UsageError, match=r"There is no field .*\['a\.b'\]"):
            attempt()
