import functools
import pickle
import random
from random import random as uniform

import numpy as np
import pytest

from materialize import build, for_each, indexed
from materialize.sources.shipping import ship

VALUES = np.arange(200_000, dtype=np.float32).reshape(500, 400)


@pytest.fixture
def file(tmp_path):
    np.save(tmp_path / "slide.npy", VALUES)
    return tmp_path / "slide.npy"


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize(
    "view", [lambda a: a, np.asarray, lambda a: a[100:, ::-3].T, lambda a: a.view(np.uint8)]
)
def test_a_mapped_array_and_its_views_are_sent_by_name(file, mode, view):
    array = view(np.load(file, mmap_mode=mode))
    payload = ship(array, frozenset())
    sent = pickle.loads(payload)
    assert len(payload) < 2000
    assert np.array_equal(sent, view(VALUES))
    assert (type(sent), sent.flags.writeable) == (type(array), mode == "r+")
    assert len(ship(sent, frozenset())) < 2000 or mode == "r+"


@pytest.mark.parametrize("trouble", ["deleted", "replaced", "changed in memory", "another machine"])
def test_it_is_copied_where_the_file_would_give_other_values(file, trouble):
    array = np.load(file, mmap_mode="c" if trouble == "changed in memory" else "r")
    if trouble == "changed in memory":
        array[3, 3] = -1
    else:
        file.rename(file.with_name("old"))
    if trouble == "replaced":
        np.save(file, VALUES + 1)
    if trouble == "another machine":
        file.with_name("old").rename(file)
    payload = ship(array, frozenset(), same_machine=trouble != "another machine")
    assert len(payload) > VALUES.nbytes
    assert np.array_equal(pickle.loads(payload), array)


def test_workers_read_a_mapped_global_from_its_file(file, path):
    slide = np.load(file, mmap_mode="r")
    cache = build(indexed(lambda i: (slide[i], slide.flags.writeable)), 6, path, workers=2)
    assert np.array_equal([row for row, _ in cache], VALUES[:6])
    # A copy could be written to.
    assert not any(writeable for _, writeable in cache)


def test_a_single_dispatch_helper_is_sent_with_all_its_cases():
    @functools.singledispatch
    def doubled(value):
        return value * 2

    doubled.register(list, lambda values: [doubled(value) for value in values])
    assert pickle.loads(ship(doubled, frozenset()))([1, [2]]) == [2, [4]]


def test_numpys_global_generator_is_not_copied_but_another_is():
    own = np.random.RandomState(0)
    sent = pickle.loads(ship((np.random.mtrand._rand, own), frozenset()))
    assert sent[0] is np.random.mtrand._rand
    assert sent[1] is not own


def test_what_is_imported_from_random_draws_from_the_seeded_generator(tmp_path):
    source = indexed(lambda _: np.array([uniform(), random.random()]))
    one, two = (build(source, 8, tmp_path / str(count), workers=count) for count in (1, 2))
    assert np.array_equal(list(one), list(two))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_view_stays_one_of_an_array_that_is_sent_with_it(order):
    canvas = np.zeros((4, 5), order=order)
    inner, whole = pickle.loads(ship((canvas[1:3, ::-2], canvas), frozenset()))
    inner[:] = canvas[1:3, ::-2] = [[1, 2, 3], [4, 5, 6]]
    assert np.array_equal(whole, canvas)
    assert len(ship(VALUES.copy()[:1], frozenset())) < 2000


def test_an_empty_cell_is_np_nan_in_a_worker(path):
    def unless_empty(row):
        if row["label"] is not np.nan:
            yield row["id"]

    rows = [{"id": id, "label": label} for id, label in enumerate([np.nan, "cat"] * 2)]
    assert list(build(for_each(rows, unless_empty, id="id"), None, path, workers=2)) == [1, 3]
