import pytest

from materialize import StaleCacheError, UsageError, build
from tests.keys.support import cell, changes, key_of, reading, since

ON_SELF = """
class Crops:
    def __init__(self, run_id, size):
        self.run_id, self.size = run_id, size
    def __iter__(self):
        yield self.size
source = Crops('run-1', 8)
"""
READS_SIZE = "\ndef source():\n    yield cfg.size\n"
CONFIGS = [
    "import argparse\ncfg = argparse.Namespace(lr=0.1, size=8)",
    "import collections\ncfg = collections.namedtuple('C', 'lr size')(0.1, 8)",
    "class cfg:\n    lr = 0.1\n    size = 8",
    "class C(dict):\n    size = property(lambda self: self['size'])\ncfg = C(lr=0.1, size=8)",
    *(
        f"import dataclasses, attrs, pydantic\n{header}\n"
        "    lr: float = 0.1\n    size: int = 8\ncfg = C()"
        for header in (
            "@dataclasses.dataclass\nclass C:",
            "@dataclasses.dataclass(slots=True, frozen=True)\nclass C:",
            "class C(pydantic.BaseModel):",
        )
    ),
    "import attrs\n@attrs.define\nclass C:\n    lr: float\n    size: int\ncfg = C(0.1, 8)",
]


def test_the_error_offers_ignore_and_that_is_a_hit_on_the_same_cache(path):
    build(cell(ON_SELF)["source"], 1, path)
    rerun = ON_SELF.replace("run-1", "run-2")
    with pytest.raises(StaleCacheError, match=r"not read self.run_id .*ignore=\['self.run_id'\]"):
        build(cell(rerun)["source"], 1, path)
    for name in ("self.run_id", "run_id"):
        assert list(build(cell(rerun)["source"], 1, path, ignore=[name])) == [8]
    with pytest.raises(StaleCacheError, match="size") as caught:
        build(cell(rerun.replace("8", "9"))["source"], 1, path, ignore="run_id")
    assert len(caught.value.changes) == 1


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", ["cfg.lr", "lr", "cfg['lr']"])
def test_a_setting_is_left_out_of_any_kind_of_config(config, name):
    text = config + READS_SIZE
    retuned = text.replace("0.1", "0.2")
    assert key_of(text, ignore=[name]) == key_of(retuned, ignore=[name])
    assert "size" in changes(text, "8", "9", ignore=[name])
    # So it is for a cache that was built without `ignore`.
    old = key_of(text)
    assert "cfg.lr" in key_of(retuned).advice(old.ingredients, old.details)
    assert since(old, key_of(retuned, ignore=[name])) == []
    assert since(old, key_of(retuned.replace("8", "9"), ignore=[name]))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("def source(cfg): yield 1\nargs = ({'opt': {'lr': 7}},)", "cfg.opt.lr"),
        ("def source(cfg): yield 1\nargs = ({'a b': [1, 7]},)", "cfg['a b'][1]"),
        ("def source(run=7): yield 1", "run"),
        ("from functools import partial\nsource = partial(lambda run: [1], run=7)", "run"),
        (ON_SELF.replace("'run-1', 8)", "7, 8).__iter__"), "self.run_id"),
        (reading("import pandas as pd\nV = pd.DataFrame({'a': [1], 'notes': [7]})"), "V.notes"),
        (reading("V = {str(n): n for n in range(999)} | {'lr': 7}"), "V.lr"),
        (reading("import sqlite3\nV = [7, sqlite3.connect(':memory:')]"), "V"),
        ("b = {'lr': 7}\na = [b]\ndef source(): yield a, b", "b.lr"),
    ],
)
def test_a_path_leads_anywhere(text, name):
    assert changes(text, "7", "6", ignore=[name]) == ""


def test_a_name_alone_does_not_reach_into_rows_of_data():
    text = "size, rows = 1, [{'size': 7}]\ndef source(): yield size, rows"
    assert "rows[0]['size']" in changes(text, "7", "6", ignore=["size"])


def test_a_cache_built_with_ignore_is_stale_without_it_and_a_hit_with_more():
    text = "cfg = {'lr': 1, 'run': 2, 'size': 3}\ndef source(): yield cfg['size']"
    old = key_of(text, ignore=["cfg.lr"])
    assert since(old, key_of(text)) == ["cfg (read by source) changed: cfg['lr'] is new"]
    assert since(old, key_of(text.replace("2", "4"), ignore=["cfg.lr", "cfg.run"])) == []


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(UsageError, match=r"'cfg.lrr'.*matches no.*Did you mean 'cfg.lr'"):
        key_of(CONFIGS[0] + READS_SIZE, ignore=["cfg.size", "cfg.lrr"])


@pytest.mark.parametrize("ignore", [[""], ["a..b"], ["a["], [3], 3, ["a" * 5000]])
def test_what_is_no_name_is_refused(ignore):
    with pytest.raises(UsageError, match=r"ignore (takes|must be) names"):
        key_of(ON_SELF, ignore=ignore)


def test_a_path_leaves_a_file_out_of_the_record(path, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("1")

    def source():
        yield len(notes.read_text()) > 0

    build(source, 1, path)
    notes.write_text("2")
    with pytest.raises(StaleCacheError, match=r"notes\.txt"):
        build(source, 1, path)
    assert len(build(source, 1, path, ignore=[str(notes)])) == 1


@pytest.mark.parametrize("name", ["reader", "cfg['reader']"])
def test_a_wrapper_of_its_method_does_not_bring_an_ignored_object_back(name):
    text = f"""
    import functools
    class Reader:
        def read(self): ...
    reader = Reader()
    reader.started, cfg = 1, dict(reader=reader)
    read = functools.lru_cache(reader.read)
    def source(): yield {name}, read()
    """
    assert changes(text, "= 1", "= 2")
    assert not changes(text, "= 1", "= 2", ignore=[name])
