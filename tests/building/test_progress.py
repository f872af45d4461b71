import collections
import shutil
import time

import pytest

from materialize import MaterializeWarning, build
from materialize.building import progress
from materialize.building.workers import pools
from tests.support.helpers import counting


def slow():
    for sample in counting():
        time.sleep(0.05)
        yield sample


def test_a_long_ordered_build_says_once_what_independent_would_give(path, monkeypatch):
    monkeypatch.setattr(progress, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(progress, "_LONG_BUILD_SECONDS", 0)
    monkeypatch.setattr(pools, "usable_workers", lambda: 8)
    with pytest.warns(MaterializeWarning, match="independent=True.* on 8 cores") as caught:
        build(slow, 40, path)
    assert len(caught) == 1


def test_a_disk_that_is_too_small_is_warned_of_early(path, monkeypatch):
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(1000))
    # Warnings are errors here, so this returns only if the warning comes early.
    with pytest.raises(MaterializeWarning, match="1 KB free"):
        build(slow, 10**6, path)
