import numpy as np
import pandas as pd
import pytest

from materialize import UsageError
from materialize.sampling.splits import Split
from tests.cache.conftest import built
from tests.cache.samples import COUNT, ids_of
from tests.support.cohort import make, table


def sides(views):
    return [view.column("id").tolist() for view in views]


def patients(view):
    return set(view.column("patient"))


@pytest.mark.parametrize("by", [None, "patient", "notes.words", np.arange(COUNT) % 17])
def test_the_sides_are_disjoint_and_cover_the_cache(cache, by):
    parts = sides(cache.split([0.5, 0.5], by=by, seed=1))
    assert sorted(parts[0] + parts[1]) == [*range(COUNT)]
    assert all(part == sorted(part) for part in parts)
    assert parts == sides(cache.split([0.5, 0.5], by=by, seed=1))
    assert parts != sides(cache.split([0.5, 0.5], by=by, seed=3))


def test_a_group_stays_together_and_keeps_its_side_as_the_cache_grows(path):
    small = built(path, 31).split([0.6, 0.4], by="patient")
    train, validation = built(path, 90).split([0.6, 0.4], by="patient")
    assert not patients(train) & patients(validation)
    assert patients(small[0]) < patients(train) and patients(small[1]) < patients(validation)


def test_a_group_keeps_its_side_when_others_are_removed_or_reordered(cache):
    _, whole = cache.split([0.5, 0.5], by="patient")
    rest = cache.select(range(59, 20, -1))
    assert patients(rest.split([0.5, 0.5], by="patient")[1]) == patients(whole) & patients(rest)


def test_slides_keep_their_sides_as_a_cohort_changes(path):
    def validation_slides(names):
        cache = make(table(names), path, on_stale="rebuild")
        by_id = cache.split([0.5, 0.5], by=cache.input_ids())[1]
        by_field = cache.split([0.5, 0.5], by="slide")[1]
        assert by_id.input_ids().tolist() == by_field.input_ids().tolist()
        return set(by_id.input_ids())

    before, after = validation_slides("cdefghij"), validation_slides("abdefghijk")
    assert before - set("c") == after - set("abk") != set()


def test_a_side_can_be_split_again_with_the_same_seed(cache):
    train, _ = cache.split([0.5, 0.5], by="patient")
    fit, tune = train.select(slice(None)).split([0.5, 0.5], by="patient")
    assert sorted(ids_of(fit) + ids_of(tune)) == ids_of(train)


def test_the_type_that_holds_a_group_does_not_matter(cache):
    numbers = np.arange(COUNT) // 2
    text = [str(number) for number in numbers]
    forms = [numbers.astype("u1"), numbers / 1, text, pd.Series(text), np.array(text, "S")]
    wanted = sides(cache.split([0.7, 0.3], by=numbers))
    assert all(sides(cache.split([0.7, 0.3], by=form)) == wanted for form in forms)


def test_groups_are_shared_out_by_the_fractions():
    parts = Split([0.7, 0.2, 0.1], 0, 0).of_groups(np.arange(20_000), 20_000)
    assert [len(part) / 20_000 for part in parts] == pytest.approx([0.7, 0.2, 0.1], abs=0.01)


@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.7, 0.15, 0.15], [0.5, 0.5], [0.99, 0.01]])
def test_without_groups_round_sizes_are_exact(fractions):
    parts = Split(fractions, 3, 0).of_samples(1000)
    assert [len(part) for part in parts] == [round(1000 * f) for f in fractions]


@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.877, 0.123], [0.33, 0.33, 0.33]])
def test_without_groups_sides_are_close_in_size_and_hold_as_the_cache_grows(fractions):
    large = Split(fractions, 0, 0).of_samples(400_003)
    shares = np.array(fractions) / sum(fractions)
    assert [len(part) for part in large] == pytest.approx(400_003 * shares, abs=6)
    for small, part in zip(Split(fractions, 0, 0).of_samples(77), large, strict=True):
        assert small.tolist() == part[part < 77].tolist()


def test_without_groups_a_pattern_in_the_cache_does_not_show_in_the_sides():
    _, validation = Split([0.8, 0.2], 0, 0).of_samples(50_000)
    assert np.bincount(validation % 10) == pytest.approx([1000] * 10, rel=0.1)


def test_the_draws_are_pinned():
    """A change here would move users' validation samples into training."""
    split = Split([0.75, 0.25], 0, 0)
    assert split.of_samples(16)[1].tolist() == [3, 4, 10, 15]
    assert split.of_groups([f"p{i}" for i in range(16)], 16)[1].tolist() == [1, 6, 9]


def test_an_empty_side_suggests_another_seed(cache):
    with pytest.raises(UsageError, match=r"Side 1 .* empty.* 20 groups.*another seed"):
        cache.split([0.9999, 0.0001], by="patient")
    with pytest.raises(UsageError, match="1 group cannot fill 2 sides"):
        cache.split([0.5, 0.5], by=np.zeros(COUNT))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"fractions": wrong}, "add up to 1")
            for wrong in (0.8, [], [0.8], [80, 20], [1.2, -0.2], [1, 0], [np.nan, 1], ["a"])
        ),
        ({"by": "nobody"}, "no field 'nobody'"),
        ({"by": "image"}, "one value for each sample"),
        ({"by": "boxes"}, "one value for each sample"),
        ({"by": [1, 2]}, "each of the 60 samples"),
        ({"by": ["a", None] * 30}, "got None"),
        ({"seed": -1}, "seed"),
    ],
)
def test_a_bad_split_is_refused(cache, options, message):
    with pytest.raises(UsageError, match=message):
        cache.split(**{"fractions": [0.5, 0.5], **options})


@pytest.mark.parametrize(
    ("groups", "new"),
    [
        ([float(i) for i in range(39)], "new"),
        ([np.float32(i / 10) for i in range(39)], b"new"),
        ([2**60 + i for i in range(39)], 0.5),
        ([(float(i), 1.0) for i in range(39)], ("new", 1.0)),
        ([np.datetime64(i, "D") for i in range(39)], np.datetime64(5, "s")),
    ],
)
def test_a_group_of_another_type_moves_no_other(cache, groups, new):
    before = sides(cache.select(range(39)).split([0.5, 0.5], by=groups))
    after = sides(cache.select(range(40)).split([0.5, 0.5], by=[*groups, new]))
    assert [[i for i in side if i < 39] for side in after] == before
    assert sides(cache.select(range(39)).split([0.5, 0.5], by=np.array(groups))) == before
