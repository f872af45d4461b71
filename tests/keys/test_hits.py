"""What must not make a cache stale, or refuse a source."""

import importlib
import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from absl import flags

from materialize import build, indexed
from materialize.keys import files
from materialize.keys.hasher import Hasher
from materialize.keys.libraries.arrays import ArrayBytes
from tests.keys.support import cell, changes, key, key_of, reading, since
from tests.support.helpers import ROOT, run_python, write_script


@pytest.mark.parametrize(
    "setup",
    [
        "V = np.random.default_rng()",
        "V = np.random.RandomState()",
        "import random\nV = random.Random()",
        "from rich.console import Console\nV = Console()",
        "from rich.progress import Progress\nV = Progress()",
        "from tqdm import tqdm\nV = tqdm(total=3, disable=True)",
        "from concurrent.futures import ThreadPoolExecutor\nV = ThreadPoolExecutor()",
    ],
)
def test_what_holds_nothing_of_a_sample_is_a_hit(setup):
    assert key_of(reading(setup)) == key_of(reading(setup))


SPLIT = """
import random, numpy as np
from materialize import indexed
RNG = np.random.default_rng(1)
class Crops:
    def __init__(self):
        self.parts = {"python": random.Random(2), "same": RNG}
    def __call__(self, i):
        return RNG.random(), self.parts["python"].random()
source = indexed(Crops())
"""


def test_a_generator_that_is_reseeded_may_have_been_used(path, tmp_path):
    stored = list(build(cell(SPLIT)["source"], 2, path, workers=1))
    used = cell(SPLIT)["source"]
    used.fn(0)
    assert list(build(used, 3, path, workers=1))[:2] == stored
    assert list(build(used, 2, tmp_path / "anew", workers=1)) == stored


def test_a_generator_in_the_place_of_another_value_is_a_change():
    assert changes(SPLIT.replace("random.Random(2)", "None"), "None", "random.Random(2)")
    assert changes(SPLIT, "default_rng(1)", "Generator(np.random.Philox(1))")
    assert changes(SPLIT.replace("RNG.random()", "RNG.spawn(1)"), "rng(1)", "rng(3)")


@pytest.fixture
def flag_values():
    holder = flags.DEFINE_integer("crop_size", 1, "")
    flags.DEFINE_float("learning_rate", 0.1, "")
    yield {"__name__": "__main__", "flags": flags, "FLAGS": flags.FLAGS, "SIZE": holder}
    del flags.FLAGS.crop_size, flags.FLAGS.learning_rate


@pytest.mark.parametrize(
    "read",
    [
        "FLAGS.crop_size",
        "SIZE.value",
        "flags.FLAGS.crop_size",
        "FLAGS['crop_size'].value",
        "f(FLAGS)",
    ],
)
def test_only_the_flags_that_are_read_count(flag_values, read):
    text = f"def f(all): return all.crop_size\ndef source(): yield {read}"
    source = cell(text, flag_values)["source"]
    old = key(source)
    flags.FLAGS.learning_rate = 0.2
    assert key(source) == old
    flags.FLAGS.crop_size = 2
    (change,) = since(old, key(source))
    assert "crop_size" in change or "SIZE" in change


LIBRARY = """
import sqlite3
REGISTRY = sqlite3.connect(":memory:")
class Dataset:
    def __init__(self, data):
        self.data = data
    def __len__(self):
        return len(self.data)
    def __getitem__(self, i):
        return self.data[i] + 1
    def describe(self):
        return REGISTRY
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Installs a package as pip would, from an index or from the user's own folder."""
    sites = (tmp_path / str(number) / "site-packages" for number in range(9))

    def install(text, from_a_folder):
        site = next(sites)
        write_script(site / "slides" / "__init__.py", text)
        write_script(site / "py_slides-1.dist-info" / "RECORD", "slides/__init__.py,,\n")
        if from_a_folder:
            write_script(site / "py_slides-1.dist-info" / "direct_url.json", "{}")
        monkeypatch.syspath_prepend(site)
        sys.modules.pop("slides", None)
        return importlib.import_module("slides")

    yield install
    sys.modules.pop("slides", None)


def test_a_librarys_object_counts_by_its_attributes_and_not_its_code(installed):
    old = key(installed(LIBRARY, False).Dataset([1]))
    newer = installed(LIBRARY.replace("+ 1", "+ 1 + 0"), False)
    assert key(newer.Dataset([1])) == old
    assert since(old, key(newer.Dataset([2]))) == [
        "the source changed: self.data[0] went from 1 to 2"
    ]


@pytest.mark.parametrize("sign", ["from a folder", "checked out", "holds the source"])
def test_the_users_own_installed_package_is_still_followed(installed, sign, tmp_path, monkeypatch):
    text = LIBRARY.replace("return REGISTRY", "pass")
    if sign == "checked out":
        (tmp_path / "src" / "slides").mkdir(parents=True)
        monkeypatch.chdir(tmp_path)
    if sign == "holds the source":
        text += "train = Dataset([1])"
    old, new = (
        key(installed(version, sign == "from a folder").Dataset([1]))
        for version in (text, text.replace("+ 1", "+ 2"))
    )
    assert since(old, new) == ["code of __getitem__ changed"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_mapped_array_is_read_once_and_counts_by_content(tmp_path, monkeypatch):
    def key_with(array):
        return key(indexed(lambda i: array[i]))

    file, values = tmp_path / "slides.npy", np.arange(1 << 20)
    np.save(file, values)
    mapped = np.load(file, mmap_mode="r")
    assert key_with(mapped) == key_with(values)
    assert key_with(mapped[1:]) != key_with(mapped[:-1])
    with monkeypatch.context() as patch:
        patch.setattr(ArrayBytes, "_read", lambda self: pytest.fail("read again"))
        key_with(np.load(file, mmap_mode="r"))
    np.save(tmp_path / "new.npy", values + 1)
    shutil.move(tmp_path / "new.npy", file)
    assert key_with(mapped) == key_with(values)
    assert key_with(np.load(file, mmap_mode="r")) == key_with(values + 1)
    assert files.location().exists()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_frame_of_numbers_is_hashed_by_the_column_and_not_by_the_row(monkeypatch, is_shuffled):
    hashed, digest = [], Hasher.digest
    monkeypatch.setattr(Hasher, "digest", lambda *args: hashed.append(1) or digest(*args))

    def values_hashed(rows):
        frame = pd.DataFrame(np.zeros((rows, 10)))
        hashed.clear()
        key(lambda table: [table], args=(frame.sample(frac=1) if is_shuffled else frame,))
        return len(hashed)

    assert 0 < values_hashed(100_000) == values_hashed(100)


def test_a_library_installed_into_any_folder_counts_by_name(tmp_path):
    (tmp_path / "decoder").mkdir()
    (tmp_path / "decoder-1.0.dist-info").mkdir()
    (tmp_path / "decoder-1.0.dist-info" / "RECORD").write_text("decoder/__init__.py,,\n")
    library = "import sqlite3\nDB = sqlite3.connect(':memory:')\ndef read(): return DB and 1"
    (tmp_path / "decoder" / "__init__.py").write_text(library)
    (tmp_path / "beside.py").write_text("def scale(): return 2")
    (tmp_path / "main.py").write_text(
        "import beside\nfrom tests.keys.support import key\n"
        "def source():\n    import decoder\n    yield decoder.read() * beside.scale()\n"
        "before = key(source)\nnext(source())\nassert key(source) == before\n"
        "print(*sorted(name for name in before.ingredients if name.startswith('code')), sep=',')"
    )
    said = run_python(tmp_path / "main.py", env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert said == "code of scale,code of source\n"


def test_a_set_of_enum_members_has_one_digest_in_every_process():
    setup = "import enum\nclass C(enum.Enum): A = 1; B = 2; D = 3\nV = {C.A, C.B, C.D}"
    code = f"from tests.keys.support import *; print(key_of(reading({setup!r})).digest)"
    environments = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "0123")
    assert len({run_python("-c", code, env=one, cwd=ROOT) for one in environments}) == 1
