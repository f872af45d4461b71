"""`folds`, and `split` with `stratify=`."""

import numpy as np
import pytest

from materialize import MaterializeWarning, UsageError, build

# Sixteen patients with different numbers of tiles, of whom six are positive.
PATIENTS = np.repeat(np.arange(16), np.random.default_rng(0).integers(5, 60, 16))
LABELS = (PATIENTS < 6).astype(int)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    batch = {"index": np.arange(len(PATIENTS)), "patient": PATIENTS, "label": LABELS}
    return build([batch], None, tmp_path_factory.mktemp("cohort"), batched=True, workers=1)


def patients_of(folds):
    return [sorted(set(validation.column("patient").tolist())) for _, validation in folds]


@pytest.mark.parametrize("by", [None, "patient"])
@pytest.mark.parametrize(
    "stratify", [None, "label", np.eye(2)[LABELS], np.array(["a", "b"])[LABELS]]
)
def test_each_sample_is_validated_once_and_trained_on_otherwise(cache, by, stratify):
    folds = cache.folds(5, by=by, stratify=stratify)
    validated = [validation.column("index").tolist() for _, validation in folds]
    assert sorted(index for fold in validated for index in fold) == list(range(len(cache)))
    for (train, validation), indices in zip(folds, validated, strict=True):
        assert train.column("index").tolist() == sorted(set(range(len(cache))) - set(indices))
        assert abs(len(validation) / len(cache) - 0.2) < 0.06
        assert not by or not set(train.column(by)) & set(validation.column(by))


def test_no_seed_gives_a_fold_of_one_class_and_seeds_differ(cache):
    seen = set()
    for seed in range(30):
        folds = cache.folds(5, by="patient", stratify="label", seed=seed)
        assert all(set(validation.column("label")) == {0, 1} for _, validation in folds)
        seen.add(str(sorted(patients_of(folds))))
    assert len(seen) > 5


def test_the_caches_order_does_not_matter(cache):
    backwards = cache.select(slice(None, None, -1))
    one, other = (view.folds(4, by="patient", stratify="label") for view in (cache, backwards))
    assert patients_of(one) == patients_of(other)


def test_the_folds_of_a_seed_never_change(cache):
    pinned = [[1, 11, 12], [3, 4, 6, 7, 8, 14], [2, 5, 9, 13], [0, 10, 15]]
    assert patients_of(cache.folds(4, by="patient", stratify="label")) == pinned


@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.7, 0.2, 0.1], [0.2] * 5])
def test_samples_of_each_class_are_shared_by_the_fractions(cache, fractions):
    for side, fraction in zip(cache.split(fractions, stratify="label"), fractions, strict=True):
        counts = np.bincount(side.column("label"))
        assert np.abs(counts - fraction * np.bincount(LABELS)).max() < 1.5


def test_a_small_side_still_gets_every_class(cache):
    for seed in range(10):
        _, small = cache.split([0.95, 0.05], by="patient", stratify="label", seed=seed)
        assert set(small.column("label")) == {0, 1}


def test_so_it_does_of_a_class_with_one_sample_for_each_side(cache):
    rare = np.arange(len(cache)) < 2
    for side in cache.split([0.9, 0.1], stratify=rare):
        assert rare[side.column("index")].sum() == 1


def test_many_groups_and_classes(tmp_path):
    rng = np.random.default_rng(0)
    batch = {"group": rng.integers(0, 2000, 20_000), "label": rng.integers(0, 20, 20_000)}
    cache = build([batch], None, tmp_path, batched=True, workers=1)
    sides = cache.split([0.8, 0.2], by="group", stratify="label")
    shares = np.bincount(sides[1].column("label")) / np.bincount(batch["label"])
    assert np.abs(shares - 0.2).max() < 0.01


def test_a_side_that_lacks_a_class_is_named(cache):
    with pytest.warns(
        MaterializeWarning, match=r"^Fold \d has no sample of class 1\. Too few groups"
    ):
        cache.folds(7, by="patient", stratify="label")


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (1, {}, "k must be from 2"),
        (2.5, {}, "k must be a whole number"),
        (17, {"by": "patient"}, "16 groups cannot fill 17 sides"),
        (2, {"stratify": [0, 1]}, "stratify must be a field's name, or an array"),
        (2, {"stratify": [None] * len(LABELS)}, "stratify must hold numbers or text"),
        (2, {"stratify": "grade"}, "There is no field 'grade'"),
    ],
)
def test_bad_arguments(cache, k, options, message):
    with pytest.raises(UsageError, match=message):
        cache.folds(k, **options)
