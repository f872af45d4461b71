"""`select` and `concat`, and views of them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from materialize import Cache, CorruptCacheError, MaterializeWarning, UsageError, build, concat
from tests.cache.conftest import built
from tests.cache.samples import COUNT, expected, ids_of
from tests.support.helpers import contents, flip, plain


@pytest.mark.parametrize(
    ("indices", "ids"),
    [
        ([5, -1, 5], [5, 59, 5]),
        (np.array([7], np.uint8), [7]),
        (np.array([-2], np.int8), [58]),
        ((2, 1), [2, 1]),
        (range(57, 60), [57, 58, 59]),
        (slice(2, None, -1), [2, 1, 0]),
        (np.arange(COUNT) % 29 == 0, [0, 29, 58]),
        (pd.Series([False] * 59 + [True]), [59]),
    ],
)
def test_select(cache, indices, ids):
    view = cache.select(indices)
    assert isinstance(view, Cache) and len(view) == len(ids)
    assert plain(list(view)) == expected(ids)


def test_a_view_keeps_its_own_indices_and_writes_nothing(cache):
    before, indices = contents(cache.path), np.array([1, 2])
    view = cache.select(indices)
    indices[:] = 9
    assert ids_of(view) == [1, 2] and contents(cache.path) == before


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([], "empty"),
        (np.zeros(COUNT, bool), "empty"),
        (slice(3, 3), "empty"),
        ([0, 60], "no sample 60 in a cache of 60"),
        ([-61], "no sample -61"),
        (np.array([2**64 - 1], np.uint64), "no sample 18446744073709551615"),
        (range(10**11), "no sample 99999999999"),
        ([2**70], "whole numbers"),
        ([1.0], "whole numbers"),
        (["a"], "whole numbers"),
        ([True, False], "one entry for each sample: 60, got 2"),
        ([[1, 2]], "flat list"),
        ([[1], [1, 2]], "flat list"),
        (3, "flat list"),
        ({1, 2}, "flat list"),
    ],
    ids=range(15),
)
def test_a_bad_selection_is_refused(cache, indices, message):
    with pytest.raises(UsageError, match=message):
        cache.select(indices)


def test_an_index_is_checked_against_the_view(cache):
    view = cache.select([50, 51])
    for read in (lambda: view[2], lambda: view.gather([2]), lambda: view.select([-3])):
        with pytest.raises(IndexError, match="cache of 2"):
            read()


@settings(max_examples=40)
@given(data=st.data())
def test_views_of_views_behave_as_lists_do(cache, other, data):
    made = [(cache, [*range(COUNT)]), (other, [*range(100, 110)])]
    for _ in range(data.draw(st.integers(1, 4))):
        view, ids = data.draw(st.sampled_from(made))
        if data.draw(st.booleans()):
            picks = data.draw(st.lists(st.integers(-len(ids), len(ids) - 1), min_size=1))
            made.append((view.select(picks), [ids[i] for i in picks]))
        else:
            second, more = data.draw(st.sampled_from(made))
            made.append((concat([view, second]), ids + more))
    view, ids = made[-1]
    assert plain(list(view)) == plain(view[:]) == expected(ids)
    assert view.column("id").tolist() == view.gather(range(len(view)))["id"].tolist() == ids
    assert view[-1]["id"] == ids[-1]
    stored_ids = {cache.path: np.arange(COUNT), other.path: np.arange(100, 110)}
    assert view._view.per_sample(lambda part: stored_ids[part.store.path]).tolist() == ids


def test_concat_serves_only_what_each_cache_was_asked_for(path, other):
    built(path, 20)
    assert ids_of(concat(iter([built(path, 2), other]))[:3]) == [0, 1, 100]


def test_a_view_describes_itself(cache, other):
    view = concat([cache, other]).select([61])
    assert (view.path, view.format) == (cache.path, cache.format)
    assert repr(view).startswith("<Cache of 1 sample (")
    assert str(view).endswith(f"a view of {cache.path}, {other.path}>")
    assert "id: 101" in view._repr_html_()


def test_verify_covers_every_cache_of_a_view(tmp_path):
    view = concat([built(tmp_path / name, 3) for name in "ab"]).select([0])
    view.verify()
    files = list(tmp_path.glob("*/*.rows"))
    for file in files:
        flip(file)
    with pytest.raises(CorruptCacheError) as raised:
        view.verify()
    assert len(files) == 2 and all(str(file) in str(raised.value) for file in files)
    assert "verify`" not in str(raised.value)


@pytest.mark.parametrize(
    "second",
    [{"y": np.zeros(2)}, (np.zeros(2),), {"x": np.zeros(2, np.float32)}, {"x": np.zeros(3)}],
    ids=["name", "nesting", "dtype", "size"],
)
def test_concat_refuses_another_schema(tmp_path, second):
    a = build([{"x": np.zeros(2)}], None, tmp_path / "a", workers=1)
    b = build([second], None, tmp_path / "b", workers=1)
    with pytest.raises(UsageError, match=r"one schema.*/a has \(x: float64 \(2,\)\).*/b has"):
        concat([a, b])


def test_concat_refuses_other_codecs(other, path):
    with pytest.raises(UsageError, match="as png"):
        concat([other, built(path, 5, codecs={"image": "png"})])


def test_concat_takes_a_cache_whose_shapes_happen_not_to_vary(cache, tmp_path):
    ones = [built(tmp_path / str(i), 1, first=i) for i in (70, 71)]
    for caches, ids in [([ones[0], cache], [70, 0]), ([*ones, cache], [70, 71])]:
        view = concat(caches).select([0, 1])
        assert plain(list(view)) == expected(ids)
        assert view.column("boxes").shape == (2,)


def test_concat_refuses_what_is_not_a_list_of_caches(cache):
    for caches, message in [([], "no caches"), (cache, "a list"), ([cache, "path"], "load")]:
        with pytest.raises(UsageError, match=message):
            concat(caches)


def test_mistaken_indexing_is_pointed_to_the_right_call(path):
    cache = build([{"label": i % 2} for i in range(4)], 4, path)
    with pytest.warns(MaterializeWarning, match="taken as indices"):
        cache.select(cache.column("label"))
    for index in ("label", [1, 2]):
        with pytest.raises(TypeError, match=r"column\(field\).*gather\(indices\)"):
            cache[index]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.select(slice(0, 5, 0)), "a step other than 0"),
        (lambda cache: cache.gather(slice(0.5, 2)), "needs whole numbers"),
        (lambda cache: cache["a":], "needs whole numbers"),
        (lambda cache: cache[1.5], "one sample's number"),
        (lambda cache: cache[np.array([1, 2])], "cache.gather"),
        (lambda cache: cache.split([0.5, 0.5], seed=np.array([1, 2])), "seed must be a whole"),
        (lambda cache: cache.split([0.5, 0.5], by=["\ud800"] * len(cache)), "numbers or text"),
        (lambda cache: concat(np.array(1.5)), "a list of caches"),
    ],
)
def test_odd_arguments_get_our_error(cache, call, message):
    with pytest.raises(UsageError, match=message):
        call(cache)
