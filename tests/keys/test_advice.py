"""What a stale error says of `ignore=`: a name that works, and no more hope than is due."""

import ast
import re

import pytest

from materialize import StaleCacheError, build
from tests.keys.support import cell, key_of, reading, since
from tests.support.helpers import write_script

CROPS = """
from functools import partial
from materialize import for_each, indexed
class Crops:
    def __init__(self, run, size):
        self.run, self.size = run, size
    def crops(self, *_):
        yield self.size
"""
UNREAD, LIKELY_REAL = "Your code does not read", "most likely alters the samples"


def advice(text):
    """On a change of 7 to 6."""
    old = key_of(text)
    return key_of(text.replace("7", "6")).advice(old.ingredients, old.details)


@pytest.mark.parametrize(
    ("text", "name", "verdict"),
    [
        (CROPS + "source = Crops(7, 1).crops", "self.run", UNREAD),
        (CROPS + "source = Crops(1, 7).crops", "self.size", LIKELY_REAL),
        (CROPS + "source = indexed(Crops(7, 1).crops)", "self.run", UNREAD),
        (CROPS + "source = for_each([1], Crops(7, 1).crops)", "self.run", UNREAD),
        (CROPS + "source = partial(Crops(7, 1).crops)", "self.run", UNREAD),
        (CROPS + "f = Crops(7, 1).crops\ndef source(): yield from f()", "f.self.run", UNREAD),
        (CROPS + "source = partial(lambda size: [size], size=7)", "self.size", LIKELY_REAL),
        (reading("V = 7"), "V", LIKELY_REAL),
        (reading("V = {'a b': [7]}"), "V['a b'][0]", LIKELY_REAL),
        (reading("V = {-1: 7}"), "V['-1']", LIKELY_REAL),
    ],
)
def test_the_name_that_is_offered_gives_a_hit(text, name, verdict):
    said = advice(text)
    assert verdict in said
    assert ast.literal_eval(re.search(r"ignore=(\[.*\])", said)[1]) == [name]
    assert since(key_of(text), key_of(text.replace("7", "6"), ignore=[name])) == []


def test_the_change_is_spelled_as_the_methods_own_code_has_it():
    text = CROPS + "source = Crops(7, 1).crops"
    (change,) = since(key_of(text), key_of(text.replace("7", "6")))
    assert change == "the source changed: self.run went from 7 to 6"


def test_a_name_that_ignore_cannot_read_is_not_offered():
    assert advice(reading(r"V = {'two\nlines': 7}")) == ""


def test_a_member_that_is_imported_by_name_is_read(tmp_path, monkeypatch):
    write_script(tmp_path / "crop_sizes.py", "SIZE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    text = "def source():\n    from crop_sizes import SIZE\n    yield SIZE"
    old = key_of(text)
    monkeypatch.setattr("crop_sizes.SIZE", 6)
    assert LIKELY_REAL in key_of(text).advice(old.ingredients, old.details)


def test_rebuild_comes_first_and_ignore_only_if_it_is_enough(path, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("a")
    text = f"""
        from pathlib import Path
        V = 7
        def source():
            yield V, Path({str(labels)!r}).read_text()
    """
    edited = text.replace("V = 7", "V = 6")
    build(cell(text)["source"], 1, path)
    with pytest.raises(StaleCacheError, match=r"(?s)on_stale='rebuild'.*ignore=\['V'\]"):
        build(cell(edited)["source"], 1, path)
    labels.write_text("b")
    with pytest.raises(StaleCacheError, match=r"labels\.txt") as caught:
        build(cell(edited)["source"], 1, path)
    assert "ignore=" not in str(caught.value)


@pytest.mark.parametrize(
    "setup",
    [
        "V = np.arange(3) * 7",
        "V = list(range(700))",
        "V = ROOT / 'labels-7.csv'",
        "V = {'table': str(ROOT / 'labels-7.csv')}",
        "V = ROOT / 'slides-7'",
        "V = np.poly1d([1.0]); V.scale = 7",
    ],
)
def test_data_is_never_offered(setup, tmp_path):
    for number in "67":
        (tmp_path / f"labels-{number}.csv").touch()
        (tmp_path / f"slides-{number}").mkdir()

    def key_with(number):
        root = f"import pathlib\nROOT = pathlib.Path({str(tmp_path)!r})\n"
        return key_of(reading(root + setup.replace("7", number)))

    old, new = key_with("7"), key_with("6")
    assert since(old, new)
    assert "ignore=" not in new.advice(old.ingredients, old.details)
