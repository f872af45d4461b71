"""The hashes here were made by released code, and must never be regenerated."""
# ruff: noqa: E501

import pytest

from materialize import build
from materialize.keys.key import Key
from materialize.storage.manifest import MANIFEST, read_manifest
from materialize.storage.stores import LocalStore
from tests.keys.support import cell, key_of, reading

KEPT = {
    "V = [list(range(-99, 99)), [2**70] * 99, {n: n / 2 for n in range(999)}, {(1, 2): b'x'}]": "9886581a59d2b00c3faadf1b581e946f",
    "V = [np.zeros(()), np.zeros((0, 2)), np.ones(5)[::2], np.array(['a']), np.ma.array([1])]": "a88196eeb92f06dd0687b5415d994d11",
    "V = pd.DataFrame(np.arange(300.0).reshape(100, 3)).assign(name='x')": "a5528d42d7c23adc06fc7cc20fe330c2",
    "V = pd.DataFrame({'id': ['a', 'b'], 'n': [1, 2]}).set_index('id')": "3a61457d00b7539dfa969e3ae5887c4f",
    "V = pd.DataFrame({'a': [1], 'b': ['x'], 'c': [0.5]}).set_index(['a', 'b'])": "4d504664130ec47cb42d31ce5fe3f0bc",
    "V = pd.Series(range(99), name='label')[::2]": "aea00d4910c068f4ecdc24a115c913dc",
    "V = [np.random.default_rng(1), np.random.default_rng(), random.Random(1)]": "2f3bb80434502e1b97ec688773dc240a",
    "V = types.SimpleNamespace(a=1); V.me = [V, vars(V)]": "bd1b7f84d722df3ee696e12fe9160c0e",
    "V = functools.partial(sorted, [1], key=abs)": "e2b58498c8fbfd58caea05335f487ea4",
}
# The release did not cover these dtypes, so the keys have moved. Its caches are hits all the same.
MOVED = {
    "V = pd.DataFrame({'a': pd.Categorical(['x'])})": "81e552aad549d983b47686756f500a3a",
    "V = np.zeros(2, [('x', 'i4')])": "0fc92216a2738fe080ffdfe033afbee6",
}


def text_of(setup):
    return reading(f"import functools, random, types, pandas as pd\n{setup}")


def released_ingredients(digest):
    return {
        "code of source": "f955a5f29fc40f4e14b8e6998ae705cf",
        "V (read by source)": digest,
        "the source": "function source",
        "seed": "0",
    }


@pytest.mark.parametrize("setup", KEPT)
def test_a_released_key_is_kept(setup):
    released = released_ingredients(KEPT[setup])
    assert key_of(text_of(setup)).ingredients == released
    assert key_of(text_of(setup)).changes_since(released) == []


@pytest.mark.parametrize("setup", MOVED)
def test_a_released_key_that_lacks_dtypes_is_recognised(setup):
    released, now = released_ingredients(MOVED[setup]), key_of(text_of(setup))
    assert list(now.released_digests()) == [Key(released).digest] != [now.digest]
    assert now.changes_since(released) == []
    assert key_of(text_of(setup), seed=1).changes_since(released) == ["seed changed from 0 to 1"]


def test_a_released_cache_is_a_hit_with_a_value_ignored():
    released = released_ingredients("1")
    assert key_of(text_of("V = 2"), ignore=["V"]).changes_since(released) == []


def test_a_source_of_numbers_and_text_stores_no_details(path):
    build(cell(text_of("V = 'x'"))["source"], 1, path)
    assert read_manifest(LocalStore(path), MANIFEST).details == {}


# Made by release 0.2 on Python 3.11.
ON_EVERY_PYTHON = {
    "@dataclasses.dataclass\nclass C:\n    size: int = 8\nV = C()": "ee86d078cfe01ea867de31c88f4b673a",
    "class V:\n    size: int = 8\n    def crop(self, x: np.ndarray) -> int: ...": "ccbc9fd65209ff45ee5a205d2d749a98",
    "class C(typing.NamedTuple):\n    size: int = 8\nV = C()": "0b09902ef4baf6da14d69578757649be",
    "def V():\n    class C:\n        image: np.ndarray": "33946d74ad69ff7c8495415b8e9ac10d",
    "def crop(x, size): ...\nV = functools.partial(crop, size=8)": "b0e5281d71969202a5f386683a349b2f",
}


@pytest.mark.parametrize("setup", ON_EVERY_PYTHON)
def test_annotations_and_partials_give_one_key_on_every_python(setup):
    text = reading(f"import dataclasses, functools, typing\n{setup}")
    assert key_of(text).digest == ON_EVERY_PYTHON[setup]
