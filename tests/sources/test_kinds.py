import functools
import itertools
import os

import numpy as np
import pandas as pd
import pytest

from materialize import (
    MaterializeWarning,
    SampleError,
    SourceError,
    UsageError,
    build,
    for_each,
    indexed,
)
from tests.support.helpers import noise


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return i * i


class Reiterable:
    def __iter__(self):
        return iter([0, 1, 4, 9])


class Maker:
    def __call__(self):
        yield from (0, 1, 4, 9)


def powers(power, count=4):
    return (i**power for i in range(count))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [0, 1, 4, 9],
        lambda: np.arange(4) ** 2,
        lambda: iter([0, 1, 4, 9]),
        lambda: map(pow, range(4), itertools.repeat(2)),
        lambda: powers(2),
        lambda: functools.partial(powers, 2),
        lambda: Squares,
        lambda: Maker().__call__,
        Squares,
        Reiterable,
        Maker,
        lambda: indexed(lambda i: i * i, 4),
        lambda: lambda: indexed(lambda i: i * i, 4),
    ],
)
def test_every_kind_of_source(path, make):
    assert list(build(make(), None, path, workers=1)) == [0, 1, 4, 9]
    assert list(build(make(), None, path, workers=1)) == [0, 1, 4, 9]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("slides/", "order"),
        ({"x": [1]}, "order"),
        (pd.DataFrame({"x": [1]}), "order"),
        (3, "A source is"),
        (lambda i: i, r"indexed\(fn\)"),
        (lambda: (np.zeros(3), 1), "returned a tuple"),
        (lambda: None, "returned a NoneType"),
    ],
)
def test_what_is_no_source_is_refused(path, source, message):
    with pytest.raises(UsageError, match=message):
        build(source, 2, path)


def test_arguments_reach_the_source_as_they_are(path):
    def source(name, *, sizes):
        yield type(name) is str, type(sizes) is dict

    assert build(source, 1, path, args=("a",), kwargs={"sizes": {}})[0] == (True, True)


def test_an_rng_parameter_is_seeded_for_each_sample(tmp_path):
    source = indexed(lambda i, rng: (rng.random(), rng.spawn(1)[0].random()))
    a, b = (list(build(source, 5, tmp_path / name, workers=1)) for name in "ab")
    assert a == b
    assert len(np.unique(a)) == 10


def sample_of(i, rng, ms):
    return [ms + rng.integers(1)]


def samples_of(rng, ms):
    yield sample_of(0, rng, ms)


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "source",
    [
        indexed(sample_of),
        indexed(decorated(sample_of)),
        for_each([0], sample_of),
        samples_of,
        decorated(samples_of),
        lambda rng, ms: [ms],
    ],
)
def test_an_argument_that_lands_in_rng_gets_a_remedy_that_works(path, source):
    with pytest.raises(UsageError, match=r"went to `rng`. Pass kwargs=\{'ms'"):
        build(source, 1, path, args=(50,), workers=1)
    assert build(source, 1, path, kwargs={"ms": 50}, workers=1)[0] == 50


def test_an_argument_may_be_meant_for_rng(path):
    cache = build(indexed(lambda i, rng, ms=1: rng + ms), 1, path, args=(50,), workers=1)
    assert cache[0] == 51


def test_a_live_generator_is_drawn_once_and_goes_on(path, tmp_path):
    live = (i for i in range(100))
    assert list(build(live, 3, path)) == list(build(live, 3, path)) == [0, 1, 2]
    assert list(build(live, 5, path)) == [0, 1, 2, 3, 4]
    assert list(build(live, 2, tmp_path / "validation")) == [5, 6]
    assert list(build(live, 5, path)) == [0, 1, 2, 3, 4]
    assert next(live) == 7
    with pytest.raises(SourceError, match="rewound"):
        build(live, 6, path)


def test_a_live_random_generator_does_not_repeat_itself(path, tmp_path):
    live = noise()
    assert len(np.unique([*build(live, 3, path), *build(live, 3, tmp_path / "more")])) == 24


def test_a_live_generator_that_raised_is_not_taken_for_finished(path):
    live = (1 / (3 - i) for i in range(9))
    for message in ("ZeroDivisionError", "rewound"):
        with pytest.raises(SourceError, match=message):
            build(live, 9, path)


def test_a_replay_that_falls_short_is_an_error(path, monkeypatch):
    def letters():
        yield from os.environ["LETTERS"]

    monkeypatch.setenv("LETTERS", "abc")
    build(letters, 3, path)
    monkeypatch.setenv("LETTERS", "a")
    with pytest.warns(MaterializeWarning), pytest.raises(SourceError, match="On replay"):
        build(letters, 4, path)


def test_a_live_generator_cannot_be_independent(path):
    with pytest.raises(UsageError, match="without calling it"):
        build(noise(), 3, path, independent=True)


def test_a_finite_independent_generator_is_started_again(path):
    def source():
        for _ in range(3):
            yield np.random.rand()

    assert len(set(build(source, 10, path, independent=True, workers=1))) == 10


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.filterwarnings("ignore:An ordered source")
def test_batches_are_split_and_extended_from_inside_one(path, live):
    drawn = []

    def batches():
        for start, stop in itertools.pairwise([0, 4, 4, 7, 12, 20]):
            drawn.append(start)
            yield {"x": np.arange(start, stop), "name": [str(i) for i in range(start, stop)]}

    source = batches() if live else batches
    for n in (2, 5, 7, 9):
        assert [(s["x"], int(s["name"])) for s in build(source, n, path, batched=True)] == [
            (i, i) for i in range(n)
        ]
    assert 12 not in drawn


def test_a_batch_with_uneven_fields_is_refused(path):
    with pytest.raises(SampleError, match=r"batch 0.*batch dimension"):
        build([(np.zeros(3), np.zeros(2))], 3, path, batched=True)


def test_a_dataset_with_python_in_it(path):
    import tensorflow as tf

    def make(factor):
        slow = lambda i: tf.py_function(lambda v: v * factor, [i], tf.int64)  # noqa: E731
        return tf.data.Dataset.from_generator(lambda: range(9), tf.int64).map(slow)

    dataset = make(2)
    assert list(build(dataset, 3, path)) == list(build(dataset, 3, path)) == [0, 2, 4]
    assert list(build(make(2), 3, path)) == [0, 2, 4]
    with pytest.raises(Exception, match="factor"):
        build(make(3), 3, path)


def test_a_traced_function_does_not_repeat_its_random_numbers(path):
    import tensorflow as tf

    draw = tf.function(lambda: tf.random.uniform(()))
    assert len(set(build(indexed(lambda i: draw()), 6, path, workers=1))) == 6


@pytest.mark.parametrize(
    "crop", [{"image": np.zeros((1, 4, 4)), "label": np.ones((1, 4, 4))}, (np.zeros((1, 4)),) * 2]
)
def test_a_list_of_samples_is_not_taken_for_a_batch(path, crop):
    with pytest.raises(SampleError, match=r"list of 4 samples.*for_each"):
        build(indexed(lambda i: [crop] * 4), 8, path, batched=True, workers=1)


@pytest.mark.parametrize(
    ("batch", "count"),
    [([{"x": np.zeros(5)}, {"y": np.ones(5)}], 5), ([(1, 2), (3, 4), (5, 6)], 3)],
)
def test_other_lists_are_still_batches(path, batch, count):
    assert len(build(indexed(lambda i: batch, 1), None, path, batched=True, workers=1)) == count
