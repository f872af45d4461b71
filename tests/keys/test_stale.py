"""Changes that must make a cache stale, each in the forms that it takes."""

import sys

import pytest

from materialize import StaleCacheError, build
from tests.keys.support import cell, changes, key_of, reading, since
from tests.support.helpers import write_script

BARS = """
from tqdm import tqdm
from tqdm.auto import tqdm as auto
from rich.progress import track
files = [1, 2]
def read(files):
    yield from files
"""


@pytest.mark.parametrize(
    "use",
    [
        "source = read(tqdm(files))",
        "source = tqdm(read(files))",
        "source, args = read, (auto(files),)",
        "source = enumerate(tqdm(files))",
        "source = read(track(files))",
        "source = track(read(files))",
    ],
)
def test_a_progress_bar_counts_by_what_it_wraps(use):
    assert "from 2 to 3" in changes(BARS + use, "[1, 2]", "[1, 3]")


def test_a_changed_list_in_a_progress_bar_is_refused_by_a_build(path):
    text = BARS + "source = read(tqdm(files))"
    for _ in range(2):
        assert list(build(cell(text)["source"], 2, path)) == [1, 2]
    with pytest.raises(StaleCacheError, match=r"files\[1\] went from 2 to 3"):
        build(cell(text.replace("2]", "3]"))["source"], 2, path)


@pytest.fixture
def with_module(tmp_path, monkeypatch):
    """Gives the key of a source that imports `mine`, a module with the given text."""
    folders = (tmp_path / str(number) for number in range(100))

    def key_with(module, source, name="mine", within=""):
        folder = next(folders) / within
        write_script(folder / f"{name}.py", module)
        monkeypatch.syspath_prepend(folder)
        try:
            return key_of(source)
        finally:
            sys.modules.pop(name, None)

    return key_with


@pytest.mark.parametrize(
    "source",
    [
        "import mine\ndef source(): yield mine.N, helper(mine)",
        "import mine\ndef source(): yield mine.N, (lambda **k: helper(k['c']))(c=mine)",
        "def source():\n import mine as m\n yield m.N, helper(m)",
        "import mine\ndef source(): yield mine.N, vars(mine)['SCALE']",
        "import mine\ndef source(): yield mine.N, mine.__dict__['SCALE']",
        "import mine\ndef pick(m, n): return getattr(m, n)\n"
        "def source(): yield mine.N, pick(mine, 'SCALE')",
    ],
)
def test_a_module_that_is_passed_on_counts_by_what_helpers_read(with_module, source):
    source = f"def helper(cfg): return cfg.SCALE\n{source}"
    old, new = (with_module(f"N = 1\nSCALE = {scale}", source) for scale in (2, 3))
    (change,) = since(old, new)
    assert "SCALE" in change and "from 2 to 3" in change


def test_a_member_that_no_code_can_read_does_not_count(with_module):
    source = "import mine\ndef helper(c): return c.N\ndef source(): yield mine.N, helper(mine)"
    assert with_module("N = 1\nLR = 2", source) == with_module("N = 1\nLR = 3", source)


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [
        ("def add(img): img += 1", "import mine as noise", "noise.add"),
        ("class N:\n def add(self, img): img += 1\nn = N()", "from mine import n", "n.add"),
        ("class N:\n @staticmethod\n def put(img): img += 1", "from mine import N", "N.put"),
        ("class N:\n def add(self, x): x += 1\nn = [N()]", "from mine import n", "n[0].add"),
    ],
)
def test_a_helper_that_works_in_place_is_followed(with_module, module, name, call):
    source = f"{name}\ndef source(img=0):\n {call}(img)\n yield img"
    old, new = (with_module(text, source) for text in (module, module.replace("+= 1", "+= 2")))
    assert since(old, new) == [f"code of {call.rpartition('.')[2]} changed"]


def test_a_recorder_of_the_users_own_stays_out_of_the_key():
    text = """
    class Calls:
        count = 0
        def add(self, n):
            self.count += n
    calls = Calls()
    calls.add(5)
    def source():
        calls.add(1)
        yield 1
    """
    assert changes(text, "add(5)", "add(6)") == ""


@pytest.mark.parametrize(
    ("setup", "old", "new"),
    [
        ("V = np.random.default_rng(2**120 + 1)", "+ 1", "+ 2"),
        ("V = np.random.default_rng(3**200)", "200", "201"),
        ("V = np.random.default_rng(0x8c3c010cb4754c905776bdac5ee7501)", "0x8", "0x9"),
        (
            "SEED = 3**80\nV = np.random.default_rng(SEED)\nimport sys; sys.argv += [str(SEED)]",
            "80",
            "79",
        ),
        (
            "V = np.random.RandomState()\nV.set_state(np.random.RandomState(1).get_state())",
            "1",
            "2",
        ),
        ("import random\nV = random.Random('a' * 99)", "99", "98"),
    ],
)
def test_a_chosen_seed_counts_for_an_ordered_source(setup, old, new, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    assert changes(reading(setup), old, new) == "V (read by source) changed"


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        ("pd.DataFrame({'a': pd.Categorical(['x'], ['x', 'y'])})", "'x', 'y'", "'y', 'x'"),
        ("pd.Series(pd.Categorical(['x'], ordered=True))", "True", "False"),
        ("pd.CategoricalIndex(['x'], ['x', 'y'])", "'y'", "'z'"),
        ("pd.DataFrame({'a': [1]}, pd.CategoricalIndex(['x'], ['x', 'y']))", "'y'", "'z'"),
        ("pd.Series([1, 2], dtype='Int64')", "Int64", "int64"),
        ("pd.Series([2**60 + 1, None], dtype='Int64')", "+ 1", "+ 2"),
        ("pd.Series(pd.to_datetime([0], utc=True)).dt.tz_convert('Etc/GMT+1')", "+1", "+2"),
        ("pd.Series([1], name='a')", "'a'", "'b'"),
        ("pd.DataFrame({'a': [1]}).rename_axis(None)", "None", "'id'"),
        ("pd.DataFrame({'a': [1]}); V.attrs['mpp'] = 0.5", "0.5", "0.25"),
        ("np.zeros(2, [('x', 'i4'), ('y', 'i4')])", "'x'", "'z'"),
        ("np.zeros(2, [('x', 'i4')])[0]", "i4", "f4"),
        ("np.zeros(2, [('x', 'i4')]).view(np.recarray)", "'x'", "'z'"),
        ("np.array([(1, 'x' * int('9'))], [('a', 'i4'), ('b', 'O')])", "'x'", "'z'"),
        ("np.zeros(2, np.dtype('u1', metadata={'tumour': 1}))", "tumour", "fat"),
        ("np.ma.array([1], mask=[1], fill_value=3)", "=3", "=4"),
        ("np.ones(2).view(type('Scan', (np.ndarray,), {})); V.spacing = 1", "= 1", "= 2"),
        ("{'deep': [pd.Series([1], dtype='int8')]}", "int8", "Int8"),
    ],
)
def test_metadata_counts(value, old, new):
    assert changes(reading(f"import pandas as pd\nV = {value}"), old, new)


def test_a_renamed_index_is_refused_by_a_build_though_the_digest_is_the_same(path):
    text = """
    import pandas as pd
    table = pd.DataFrame({'a': [1]}).rename_axis('slide')
    def source():
        yield table.index.name
    """
    renamed = text.replace("slide", "patient")
    assert key_of(text).digest == key_of(renamed).digest
    build(cell(text)["source"], 1, path)
    with pytest.raises(StaleCacheError, match="labels of table"):
        build(cell(renamed)["source"], 1, path)
    assert list(build(cell(renamed)["source"], 1, path, on_stale="rebuild")) == [b"patient"]


@pytest.mark.parametrize(
    "header",
    [
        "import typing\nclass V(typing.NamedTuple):",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass V:",
        "import msgspec\nclass V(msgspec.Struct):",
        "import pydantic\nclass V(pydantic.BaseModel):",
        "import attrs\n@attrs.frozen\nclass V:",
    ],
)
def test_a_fields_default_counts(header):
    assert "size" in changes(reading(f"{header}\n    size: int = 224"), "224", "256")


def test_worker_setup_counts():
    setups = [None, *(cell(f"def setup(): return {n}")["setup"] for n in (1, 2))]
    assert len({key_of(reading("V = 1"), worker_setup=setup).digest for setup in setups}) == 3


def test_the_settings_of_a_decorator_object_count():
    setup = """
    import functools
    class Scaled:
        def __init__(self, function, factor):
            functools.update_wrapper(self, function)
            self.factor = factor
        def __call__(self):
            return self.factor * self.__wrapped__()
    V = [Scaled(lambda: 1, 7)]
    """
    assert "V[0].factor went from 7 to 8" in changes(reading(setup), "7", "8")


def test_a_member_that_may_never_be_read_does_not_refuse_the_source(with_module):
    module = "import sqlite3\nN = 1\nDATABASE = sqlite3.connect(':memory:')"
    made = with_module(module, "import mine\ndef source(): yield mine.N, vars(mine)")
    assert made.ingredients["DATABASE in mine (read by source)"] == "some Connection"


SETTINGS = """
class {kind}:
    def __init__(self):
        self.size = 0
V = [{kind}()]
V[0].size = {size}
"""


@pytest.mark.parametrize(
    ("name", "kind", "within"),
    [
        ("threading_utils", "Settings", ""),
        ("logging_setup", "Settings", ""),
        ("_threads", "Settings", "site-packages"),
        ("turtle_tracks", "Loggerhead", "site-packages"),
    ],
)
def test_a_name_like_one_that_is_left_out_still_counts(with_module, name, kind, within):
    source = f"from {name} import V\ndef source(): yield V[0].size"
    old, new = (
        with_module(SETTINGS.format(kind=kind, size=size), source, name, within) for size in (1, 2)
    )
    assert "from 1 to 2" in since(old, new)[0]


def test_a_folder_named_like_site_packages_holds_the_users_code(with_module):
    source = "from mine import size\ndef source(): yield size()"
    old, new = (
        with_module(f"def size(): return {size}", source, within="site-packages-report")
        for size in (1, 2)
    )
    assert since(old, new) == ["code of size changed"]


@pytest.mark.parametrize(
    ("name", "kind"), [("torch_models", "Generator"), ("keras_utils", "Sequence")]
)
def test_a_class_named_like_a_librarys_is_not_taken_for_it(path, name, kind):
    text = f"""
        class {kind}:
            def __len__(self): return 2
            def __getitem__(self, i): return [i, i]
    """
    source = cell(text, {"__name__": name})[kind]()
    assert [list(sample) for sample in build(source, 2, path, workers=1)] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("make", ["part", "functools.update_wrapper(part, crop)"])
def test_a_partials_arguments_count(make):
    setup = "import functools\ndef crop(size): pass\npart = functools.partial(crop, size=1)"
    assert "from 1 to 2" in changes(reading(f"{setup}\nV = {make}"), "size=1", "size=2")


@pytest.mark.parametrize("edit", [("+ 10", "+ 20"), ("* 2", "* 3")])
@pytest.mark.parametrize(
    "source",
    [
        "import lib.ops\ndef helper(x): return lib.ops.shift(x)\n"
        "def source(): yield helper(lib.ops.scale(1))",
        "def helper(x):\n from lib import ops\n return ops.shift(x)\n"
        "def source():\n from lib import ops\n yield helper(ops.scale(1))",
    ],
)
def test_two_functions_use_other_members_of_one_submodule(with_module, source, edit):
    def key_with(ops):
        try:
            return with_module(ops, source, name="lib/ops")
        finally:
            sys.modules.pop("lib", None)
            sys.modules.pop("lib.ops", None)

    ops = "def scale(x): return x * 2\ndef shift(x): return x + 10\nLR = 5"
    assert len(since(key_with(ops), key_with(ops.replace(*edit)))) == 1
    assert key_with(ops) == key_with(ops.replace("LR = 5", "LR = 6"))


HIDDEN = {
    "a memo of a method": "class A:\n def go(self): return 10\nV = functools.lru_cache(A().go)",
    "a memo as a special method": "class V:\n @functools.cache\n def __getitem__(s, i): return 10",
    "a subclass": "class A: ...\nclass B(A): k = 10\ndef V(): return A.__subclasses__()",
    "a record in a list": "import pydantic\nclass A(pydantic.BaseModel): k: int = 10\n"
    "class B(pydantic.BaseModel): steps: list[A] | None\ndef V(): return B(steps=[{}])",
}


@pytest.mark.parametrize("setup", HIDDEN.values(), ids=HIDDEN)
def test_what_a_wrapper_or_a_class_holds_out_of_sight_counts(setup):
    assert changes(reading(f"import functools\n{setup}"), "10", "20")


def test_a_memo_of_a_method_that_is_reached_anyway_adds_nothing():
    setup = "class A:\n def go(self): ...\nV = A()\nV.memo = functools.lru_cache(V.go)"
    assert not any(
        "wraps" in name for name in key_of(reading(f"import functools\n{setup}")).ingredients
    )


@pytest.mark.parametrize(
    ("header", "one", "other"),
    [
        ("class C(enum.Enum)", "CAT = 'cat'", "DOG = 'dog'"),
        ("@dataclasses.dataclass\nclass C", "x: int", "y: int"),
    ],
)
def test_the_order_in_a_class_counts_where_the_code_names_it(header, one, other):
    setup = f"import dataclasses, enum\n{header}: {one}; {other}\ndef V(): return C"
    assert "the order of" in changes(reading(setup), f"{one}; {other}", f"{other}; {one}")
    now = key_of(reading(setup))
    released = {name: text for name, text in now.details.items() if "the order of" not in name}
    assert now.changes_since(now.ingredients, released | {"metadata": "covered"}) == []
