"""Text is `bytes`, and an array of it can be compared with `str` too."""

import collections
import pickle

import numpy as np
import pytest
import tensorflow as tf

from materialize import build, load
from tests.support.caches import store

SLIDES = ["S00", "S01", "Sé", "S00"]
IS_FIRST = [True, False, False, True]
Sample = collections.namedtuple("Sample", "slide pair words")


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    samples = [
        Sample(slide, np.array([slide, "x"]), np.array([slide] * (i + 1)))
        for i, slide in enumerate(SLIDES)
    ]
    with pytest.warns(match="The shape of field"):
        return store(samples, tmp_path_factory.mktemp("slides"))


@pytest.mark.parametrize("first", ["S00", b"S00", np.str_("S00"), ["S00"], np.array(["S00"] * 4)])
def test_a_column_or_a_batch_gives_the_right_mask(slides, first):
    column, batch = slides.column("slide"), slides.gather(range(4))
    derived = pickle.loads(pickle.dumps(column)), np.concatenate([column[:1], column[1:]])
    for text in (column, batch.slide, batch.pair[:, 0], *derived):
        assert (text == first).tolist() == (first == text).tolist() == IS_FIRST
        assert (~(text != first)).tolist() == np.isin(text, first).tolist() == IS_FIRST
        assert type(text == first) is np.ndarray
    assert len(slides.select(column != first)) == 2


def test_sets_of_text(slides):
    column = slides.column("slide")
    assert "Sé" in column and "S" not in column and "S01" in np.unique(column)
    assert np.isin(column, {"S01", "Sé"}, invert=True).tolist() == IS_FIRST
    assert np.isin(["S01", "S02"], column).tolist() == [True, False]
    assert np.setdiff1d(column, ["S00", "Sé"]).tolist() == [b"S01"]
    assert (column < "S01").tolist() == IS_FIRST
    assert np.array_equal(column, SLIDES)


def test_a_samples_array_of_text_gives_the_right_mask(slides):
    view = slides.select([0, 2])
    for sample in (slides[0], slides[:1][0], next(iter(slides)), next(iter(view))):
        assert (sample.pair == "S00").tolist() == [True, False]
        assert (sample.words == "S00").all()
    assert [(words == "S00").all() for words in slides.column("words")] == IS_FIRST


def test_programs_that_expect_bytes_still_work(slides, path):
    column, encoded = slides.column("slide"), [slide.encode() for slide in SLIDES]
    assert {type(text) for text in column} == {type(next(iter(slides)).slide)} == {bytes}
    assert column.tolist() == tf.constant(column).numpy().tolist() == encoded
    decoded = column.copy()
    decoded[:] = SLIDES
    assert (decoded == "S00").tolist() == IS_FIRST
    assert (column[:2].astype(str) == "S00").tolist() == [True, False]
    build(iter([column]), 4, path, batched=True, version="1")
    assert list(load(path)) == encoded
