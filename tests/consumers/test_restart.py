"""What a new process sees: a restored iterator, and the series of orders."""

import json

import pytest
import tensorflow as tf

from tests.consumers.processes import RESUMED, counted_labels, resumable, series
from tests.support.helpers import ROOT, run_python


@pytest.fixture(scope="module")
def runs(cache, tmp_path_factory):
    """The rest of each run as it went on here, and all that the new process saw."""
    folder, rest = tmp_path_factory.mktemp("checkpoints"), {}
    for name in RESUMED:
        dataset = resumable(cache, name)
        # Not the first iteration, which is what the new process would give by itself.
        next(iter(dataset))
        iterator = iter(dataset)
        for _ in range(len(dataset) * 4 // 9):
            next(iterator)
        tf.train.Checkpoint(iterator=iterator).write(f"{folder}/{name}")
        rest[name] = counted_labels(iterator)
    output = run_python(
        "-m", "tests.consumers.processes", "restarted", cache.path, folder, cwd=ROOT
    )
    return rest, json.loads(output)


@pytest.mark.slow
def test_restored_iterators_go_on_as_if_unbroken(runs):
    rest, other = runs
    assert all(25 < len(seen) < 50 for seen in rest.values())
    assert other["rest"] == rest


def test_only_a_seed_gives_another_process_the_same_orders(cache, runs):
    _, other = runs
    assert other["seeded"] == series(cache, 5)
    assert other["seeded"][0] != other["seeded"][1]
    assert other["unseeded"][0] not in series(cache, None)
