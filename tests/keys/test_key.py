import functools
import json
import os
import shutil
import sqlite3
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from materialize import SourceError, StaleCacheError, build, indexed
from tests.keys import project_sample
from tests.keys.support import cell, key
from tests.support.helpers import ROOT, run_python, write_script

PINNED = "c0cf4b181570d7cc0f7785198341db29"


def test_the_key_is_pinned():
    """A change here makes every stored cache stale. The same value holds on Python 3.10 to 3.14."""
    assert key(project_sample.crops).digest == PINNED


def test_the_key_is_the_same_from_a_script_elsewhere_with_another_hash_seed(tmp_path):
    text = Path(project_sample.__file__).read_text()
    text += "from materialize.building.request import make_request\n"
    text += "print(make_request(crops, 1).key.digest)"
    (tmp_path / "pyproject.toml").touch()
    script = write_script(tmp_path / "tests" / "keys" / "train.py", f"# moved\n\n{text}")
    assert run_python(script, env={**os.environ, "PYTHONHASHSEED": "7"}).strip() == PINNED


CELL = """
import functools
SIZE = 3

def helper(x):
    return x + 1

def decorate(f):
    def wrapper(*a):
        return f(*a) * 1
    return wrapper

class Base:
    scale = 2
    def read(self):
        return self.scale * self.offset

class Reader(Base):
    def __init__(self):
        self.offset = 5

@decorate
def inner(x, step=1):
    return x + step

def make(shift):
    bound, half = Reader().read, functools.partial(divmod, 10)
    def source():
        yield helper(SIZE) + shift + bound() + inner(1) + half(2)[0]
    return source

source = make(4)
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("SIZE = 3", "SIZE = 4", "SIZE (read by source) changed from 3 to 4"),
        ("SIZE = 3", "SIZE = 3.0", "SIZE"),
        ("x + 1", "x + 2", "code of helper"),
        ("f(*a) * 1", "f(*a) * 2", "code of wrapper"),
        ("x + step", "x - step", "code of inner"),
        ("step=1", "step=2", "step (default of inner)"),
        ("scale = 2", "scale = 3", "scale of class Base"),
        ("self.scale *", "self.scale +", "code of read"),
        ("make(4)", "make(5)", "shift (closure of source)"),
        ("divmod, 10", "divmod, 12", "half"),
        ("yield helper", "yield 1 + helper", "code of source"),
        (
            "source = make(4)",
            "source = make(4); source.__closure__[0].cell_contents.__self__.offset = 6",
            "bound",
        ),
    ],
)
def test_a_change_is_named(path, old, new, named):
    build(cell(CELL)["source"], 1, path)
    with pytest.raises(StaleCacheError) as caught:
        build(cell(CELL.replace(old, new))["source"], 1, path)
    assert [change for change in caught.value.changes if named in change]
    assert named in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    return x + 1", '    """Adds one."""\n\n    return (x  # why\n +1)'),
        ("def helper(x):", "def helper(x: int) -> int:"),
        ("SIZE = 3", "UNUSED = 9\nSIZE = 0x3"),
        ("class Base:", "class Base:\n    'A base.'"),
    ],
)
def test_what_cannot_matter_does_not(old, new):
    assert key(cell(CELL.replace(old, new))["source"]) == key(cell(CELL)["source"])


def test_code_with_no_source_text_is_still_told_apart():
    def defined(text):
        namespace = {}
        exec(text, namespace)
        return key(namespace["f"])

    inside = "def f():\n for i in (1, 2):\n  i += 1\n  yield i"
    assert defined(inside) == defined("# note\n" + inside)
    assert defined(inside) != defined(inside.replace("  yield", " yield"))


def test_a_file_edited_after_its_import_does_not_lend_its_key(tmp_path):
    def imported(text):
        file = write_script(tmp_path / "module.py", text)
        module = types.ModuleType("module")
        exec(compile(text, file, "exec"), vars(module))
        return module.f

    old, new = imported("def f(): yield 1"), imported("def f(): yield 22")
    assert key(old) != key(new)


@pytest.mark.parametrize(
    "use",
    [
        "import lib.tiles\ndef source(): yield lib.tiles.read()",
        "from lib import tiles\ndef source(): yield tiles.read()",
        "from lib.tiles import read\ndef source(): yield read()",
        "def source():\n from lib import tiles\n yield tiles.read()",
        "def source():\n import lib.tiles as t\n yield t.read()",
        "from lib import tiles\ndef source(): yield getattr(tiles, 'read')()",
    ],
)
def test_other_modules_are_followed(tmp_path, monkeypatch, use):
    def key_with(folder, body):
        write_script(tmp_path / folder / "lib" / "__init__.py", "")
        write_script(tmp_path / folder / "lib" / "tiles.py", body)
        monkeypatch.syspath_prepend(tmp_path / folder)
        try:
            return key(cell(use)["source"])
        finally:
            sys.modules.pop("lib", None), sys.modules.pop("lib.tiles", None)

    text = "K = 1\ndef read(): return K"
    assert key_with("a", text) == key_with("b", f"# note\n{text}")
    assert key_with("a", text) != key_with("c", text.replace("1", "2"))


def takes(value):
    yield 1


def values():
    import keras

    frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    large = np.zeros(100_000)
    return [
        *(1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, None, Path("1"), range(1), np.int64(1)),
        *(
            large,
            large.reshape(10, -1),
            large.astype("f4"),
            np.where(np.arange(100_000) == 777, 1.0, 0),
        ),
        *(np.array(["a"]), np.array(["b"]), np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1])),
        *(
            frame,
            frame.assign(b=["x", "z"]),
            frame.rename(columns={"a": "c"}),
            frame[::-1],
            frame.a,
        ),
        *(np.random.default_rng(1), np.random.default_rng(2), np.sin, np.cos, np.random.rand, len),
        *(functools.partial(max, 1), functools.partial(max, 2), types.SimpleNamespace(a=1)),
        *(
            keras.applications.resnet.preprocess_input,
            keras.applications.mobilenet.preprocess_input,
        ),
        *(keras.Sequential([keras.layers.RandomZoom(zoom)]) for zoom in (0.1, 0.2)),
        *(keras.layers.Rescaling(1, dtype=dtype) for dtype in ("int32", "int64")),
    ]


def test_arguments_count_by_content():
    first, second = ([key(takes, args=(value,)).digest for value in values()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_options_that_change_samples_count_and_others_do_not():
    import tensorflow as tf

    counting = [{}, {"seed": 1}, {"version": "2"}, {"independent": True}, {"batched": True}]
    counting.append({"signature": tf.TensorSpec((), tf.int32)})
    assert len({key(takes, args=(1,), **options).digest for options in counting}) == 6
    neutral = {"format": "hdf5", "workers": 1, "batched": False, "progress": False, "shard_size": 9}
    assert key(takes, args=(1,), **neutral) == key(takes, args=(1,))


def test_depends_on_counts_by_content(tmp_path, path):
    write_script(tmp_path / "a" / "deep" / "slide.txt", "one")
    build([1], 1, path, depends_on=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    build([1], 1, path, depends_on=[tmp_path / "b"])
    write_script(tmp_path / "b" / "deep" / "slide.txt", "two")
    with pytest.raises(StaleCacheError, match=r"deep/slide\.txt changed"):
        build([1], 1, path, depends_on=tmp_path / "b")


def test_a_value_that_cannot_be_hashed_is_named_and_version_settles_it(path):
    database, lock = sqlite3.connect(":memory:"), threading.Lock()

    def source():
        with lock:
            yield from database.execute("select 1")

    with pytest.raises(
        SourceError, match=r"(?s)database \(closure of source\).*version="
    ) as caught:
        build(source, 1, path)
    assert "lock" not in str(caught.value)
    assert list(build(source, 1, path, version="1")) == [(1,)]


def test_an_open_npz_counts_by_content_and_an_awkward_object_is_named(tmp_path):
    keys = set()
    for name, value in [("a", 1), ("b", 1), ("c", 2)]:
        np.savez(tmp_path / name, x=value)
        with np.load(tmp_path / f"{name}.npz") as arrays:
            keys.add(key(takes, args=(arrays,)).digest)
            with pytest.raises(SourceError, match="argument 0"):
                key(takes, args=([arrays.f],))
    assert len(keys) == 2


def test_text_is_not_written_to_the_manifest(path):
    build(takes, 1, path, args=("s3cret-token",))
    assert "s3cret" not in json.dumps(json.loads((path / "materialize.json").read_text()))


STATEFUL = """
import sqlite3
def read(i):
    global calls, handle
    calls += 1
    handle = handle or sqlite3.connect(":memory:")
    order.reverse()
    return memo.setdefault(i, calls)
"""


def test_a_source_that_changes_its_own_state_stays_a_hit(path, tmp_path):
    namespace = cell("calls, memo, order, handle = 0, {}, [1, 2], None")
    for place in (path, path, tmp_path / "other", path):
        build(indexed(cell(STATEFUL, namespace)["read"]), 3, place, workers=1)
    assert namespace["calls"] == 6
    fresh = cell("calls, memo, order, handle = 0, {}, [1, 2], None" + STATEFUL)
    build(indexed(fresh["read"]), 3, tmp_path / "other", workers=1)
    assert fresh["calls"] == 0
    namespace["order"].append(3)
    with pytest.raises(StaleCacheError, match="order"):
        build(indexed(namespace["read"]), 3, path, workers=1)


def test_a_new_source_that_starts_where_an_old_one_ended_is_another_source(path):
    def counter(at):
        def source():
            nonlocal at
            while True:
                at += 1
                yield at

        return source

    build(counter(0), 5, path)
    with pytest.raises(StaleCacheError, match="from 0 to 5"):
        build(counter(5), 5, path)


def test_a_call_counter_is_no_part_of_the_key(path):
    calls = []

    def source():
        calls.append(1)
        yield 1

    build(source, 1, path)
    list(source())
    build(source, 1, path)
    assert calls == [1, 1]


KEYS_IN_THREADS = """
import os, sys, threading, warnings
from tests.keys.support import cell, key

class Garbage:
    # The collector runs this in the middle of a parse, and another thread gets its turn.
    def __init__(self):
        self.circle = self

    def __del__(self):
        Garbage()
        for _ in range(50):
            pass

def keys_at_depth(depth, sources):
    return keys_at_depth(depth - 1, sources) if depth else found.extend(map(key, sources))

text = "def source(): yield 1\\n" + "x = [1, (2, 3)]\\n" * 500
sources = [cell(f"{text}# {number}")["source"] for number in range(24)]
threads = [threading.Thread(target=keys_at_depth, args=(n * 3, sources[n::3])) for n in range(3)]
found, filters = [], list(warnings.filters)
Garbage()
sys.setswitchinterval(1e-6)
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(len(found), len({one.digest for one in found}), warnings.filters == filters, flush=True)
os._exit(0)
"""


def test_keys_made_in_several_threads_are_equal_and_leave_warnings_on():
    assert run_python("-c", KEYS_IN_THREADS, cwd=ROOT) == "24 1 True\n"
