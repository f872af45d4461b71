"""`with_fields` refuses a stage that was derived from other samples, however both are viewed."""

import numpy as np
import pytest

from materialize import UsageError, build, concat, derive, for_each, indexed

QUIET = {"workers": 1, "progress": False, "on_stale": "rebuild"}


def pair_of(row):
    yield from ({"x": row["value"] + step} for step in range(2))


def cohort(path, **values):
    rows = [{"id": name, "value": value} for name, value in values.items()]
    return build(for_each(rows, pair_of, id="id"), None, path, **QUIET)


def numbers(path, first):
    return build(indexed(lambda i: {"x": first + i}, 600), None, path, **QUIET)


def negated(cache, path, n=None):
    return build(derive(cache, np.negative, fields="x", batch_size=2), n, path, **QUIET)


def assert_lines_up(cache, stage):
    both = cache.with_fields(y=stage)
    assert (both.column("y") == -both.column("x")).all()


def assert_refused(cache, stage):
    with pytest.raises(UsageError, match="does not line up"):
        cache.with_fields(y=stage)


@pytest.mark.parametrize("chosen", [slice(None), slice(5, 500, 7)])
def test_a_cache_that_has_no_inputs(chosen, tmp_path):
    cache = numbers(tmp_path / "numbers", 0)
    stage = negated(cache, tmp_path / "stage")
    assert_lines_up(cache.select(chosen), stage.select(chosen))
    assert_refused(cache.select(slice(256)), stage.select(slice(256, 512)))
    assert_refused(cache.select(slice(None, None, -1)), stage)
    assert_refused(numbers(tmp_path / "numbers", 1).select(chosen), stage.select(chosen))


@pytest.mark.parametrize("changed", ["a", "b"])
def test_a_stage_that_was_built_with_n(changed, tmp_path):
    cache = cohort(tmp_path / "cohort", a=0, b=10)
    stage, start = negated(cache, tmp_path / "stage", 4), negated(cache, tmp_path / "start", 3)
    assert_lines_up(cache, stage)
    assert_lines_up(cache.select(slice(3)), start)
    assert_refused(cohort(tmp_path / "cohort", **{"a": 0, "b": 10, changed: 50}), stage)


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("chosen", [None, [7, 6, 0, 1, 2, 4]])
def test_either_cache_of_a_concat(changed, chosen, tmp_path):
    def joined(caches):
        return concat(caches) if chosen is None else concat(caches).select(chosen)

    values = [{"a": 0, "b": 10}, {"c": 20, "d": 30}]
    caches = [cohort(tmp_path / f"site {at}", **values[at]) for at in range(2)]
    stages = [negated(caches[at], tmp_path / f"stage {at}") for at in range(2)]
    assert_lines_up(joined(caches), joined(stages))
    edited = {**values[changed], "bd"[changed]: 50}
    caches[changed] = cohort(tmp_path / f"site {changed}", **edited)
    assert_refused(joined(caches), joined(stages))


def test_some_whole_inputs_of_a_stage_with_n(tmp_path):
    cache = cohort(tmp_path / "cohort", a=0, b=10, c=20)
    stage = negated(cache, tmp_path / "stage", 6).select(slice(4))
    assert_lines_up(cache.select(slice(4)), stage)
    assert_refused(cohort(tmp_path / "cohort", a=0, b=50, c=20).select(slice(4)), stage)


def test_a_selection_from_a_concat_of_caches_that_have_no_inputs(tmp_path):
    caches = [numbers(tmp_path / name, 0) for name in "ab"]
    stages = concat([negated(one, f"{one.path} negated") for one in caches])
    chosen = slice(1, None, 3)
    assert_lines_up(concat(caches).select(chosen), stages.select(chosen))
    caches[1] = numbers(tmp_path / "b", 1)
    assert_refused(concat(caches).select(chosen), stages.select(chosen))


def test_a_stage_that_is_given_its_own_upstream(tmp_path):
    cache = cohort(tmp_path / "cohort", a=0, b=10)
    source = derive(cache, lambda batch: {"y": -batch["x"]}, batch_size=2)
    stage = build(source, None, tmp_path / "stage", **QUIET)
    assert stage.with_fields(of=cache)[3] == {"y": -11, "of": {"x": 11}}
    with pytest.raises(UsageError, match="this one was derived from other samples of input 'b'"):
        stage.with_fields(of=cohort(tmp_path / "cohort", a=0, b=50))


def test_whole_inputs_of_a_stage_of_a_joined_and_selected_view(tmp_path):
    def view(second):
        table = {"id": [*"abc"], "label": [1, second, 3]}
        return cohort(tmp_path / "cohort", a=0, b=10, c=20).join(table, on="id").select([0, 2, 4])

    source = derive(view(2), lambda batch: -batch["x"], batch_size=2)
    stage = build(source, None, tmp_path / "stage", **QUIET).select([2, 1])
    assert_lines_up(view(2).select([2, 1]), stage)
    assert_refused(view(7).select([2, 1]), stage)


def test_stages_of_a_shuffled_cache_and_of_other_batch_sizes_are_taken(tmp_path):
    shuffled = numbers(tmp_path / "numbers", 0).select(np.random.default_rng(0).permutation(600))
    stage = negated(shuffled, tmp_path / "stage")
    assert_lines_up(shuffled.select(slice(5, 500, 7)), stage.select(slice(5, 500, 7)))
    source = derive(shuffled, lambda x: {"z": x}, fields="x", batch_size=100)
    both = build(source, None, tmp_path / "sibling", **QUIET).with_fields(y=stage)
    assert (both.column("y") == -both.column("z")).all()


def test_derive_refuses_two_snapshots_of_one_input(tmp_path):
    old = cohort(tmp_path / "cohort", a=0)
    with pytest.raises(UsageError, match="have an input 'a'"):
        derive(concat([old, cohort(tmp_path / "cohort", a=5)]), len)
