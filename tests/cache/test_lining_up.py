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
