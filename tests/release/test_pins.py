"""Orders, keys and samples that commit 83f064a gave. tests/release/pins.py recorded them."""

import json
import shutil

import pytest

from tests.release import pins
from tests.release.sources import KINDS
from tests.support.helpers import contents

PINNED = json.loads(pins.PINNED.read_text())


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return pins.numbers(tmp_path_factory.mktemp("numbers"))


@pytest.mark.parametrize("n", pins.SIZES)
@pytest.mark.slow
def test_seeded_orders(first, n):
    for reading in pins.READINGS:
        assert pins.orders(first(n), reading) == PINNED[f"order of {n}, {reading}"], reading


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:An ordered source resumes")
def test_a_released_cache_hits_and_extends_as_the_release_would(kind, path):
    released, samples = pins.HERE / "caches" / f"v1-{kind}", PINNED[f"samples of {kind}"]
    shutil.copytree(released, path)
    assert pins.as_json(list(pins.built(kind, pins.STORED, path))) == samples[: pins.STORED]
    assert contents(path) == contents(released)
    assert pins.as_json(list(pins.built(kind, pins.EXTENDED, path))) == samples


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_build_has_the_released_key_and_shards(kind, path):
    pins.built(kind, pins.STORED, path)
    assert pins.key_of(path) == PINNED[f"key of {kind}"]
    assert json.loads((path / "materialize.json").read_text())["format_version"] == 1
    released = pins.HERE / "caches" / f"v1-{kind}"
    assert contents(path).keys() == contents(released).keys()
