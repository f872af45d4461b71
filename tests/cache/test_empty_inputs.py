"""An input that gives no sample is named once, and can be looked up later."""

import json
import warnings

import pytest
from click.testing import CliRunner

from materialize import MaterializeWarning, build, concat, for_each, load, merge
from materialize.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::materialize.MaterializeWarning")


def tiles_of(name):
    if name == "broken":
        raise OSError("cannot be read")
    if not name.startswith("blank"):
        yield from (f"{name} {number}" for number in range(3))


def said_by_build(names, path, n=None, **options):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", MaterializeWarning)
        build(for_each(names, tiles_of), n, path, **{"workers": 1, **options})
    texts = (str(warning.message) for warning in said)
    return [text.split(", and no error")[0] for text in texts if "gave no sample" in text]


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"shard_size": 1}])
def test_they_are_named_once_and_listed(path, options):
    names = ["blank 1", "a", "blank 2", "broken", "b", "blank 3"]
    assert said_by_build(names, path, skip_errors=1, **options) == [
        "The function gave no sample for inputs 'blank 1', 'blank 2', 'blank 3'"
    ]
    assert not said_by_build(names, path, skip_errors=1)
    cache = load(path)
    for view in (cache, cache.select([0]), concat([cache, cache])):
        assert view.empty_inputs == ["blank 1", "blank 2", "blank 3"]


def test_an_update_names_only_those_that_it_made(path):
    said_by_build(["blank 1", "a", "blank 2"], path)
    assert said_by_build(["b", "blank 3", "a", "blank 2"], path, on_stale="rebuild") == [
        "The function gave no sample for input 'blank 3'"
    ]
    assert load(path).empty_inputs == ["blank 3", "blank 2"]


@pytest.mark.parametrize(("n", "empty"), [(2, []), (3, []), (4, ["blank 1"])])
def test_an_input_that_was_not_reached_is_not_empty(path, n, empty):
    said_by_build(["a", "blank 1", "b", "blank 2"], path, n)
    assert load(path).empty_inputs == empty


def test_each_part_names_its_own_and_a_merge_has_all(tmp_path):
    names = ["blank 1", "blank 2", "a", "blank 3"]
    parts = [tmp_path / "0", tmp_path / "1"]
    said = [said_by_build(names, part, part=(index, 2)) for index, part in enumerate(parts)]
    assert [text.split(" for ")[1] for (text,) in said] == [
        "inputs 'blank 1', 'blank 2'",
        "input 'blank 3'",
    ]
    assert merge(parts, tmp_path / "all").empty_inputs == ["blank 1", "blank 2", "blank 3"]


def test_another_source_has_none(path):
    assert build([1, 2], None, path).empty_inputs == []


def test_info_lists_them(path):
    blanks = [f"blank {number}" for number in range(12)]
    said_by_build(["a", *blanks], path)
    text = CliRunner().invoke(main, ["info", str(path)]).stdout
    assert "empty    12 inputs gave no sample: 'blank 0', " in text
    assert "'blank 9' and 2 more" in text
    facts = json.loads(CliRunner().invoke(main, ["info", str(path), "--json"]).stdout)
    assert facts["empty_inputs"] == blanks
