import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from materialize import MaterializeWarning, SourceError, build, indexed
from materialize.sources.open_source import OpenSource
from materialize.sources.recipe import Recipe
from materialize.sources.seeds import Seeds
from tests.support.helpers import run_python

SHARED = np.random.default_rng(0)


def draws():
    while True:
        yield np.random.rand(), random.random()


def global_state():
    return random.getstate(), np.random.get_state()[1].tolist(), SHARED.bit_generator.state


def test_two_threads_store_what_each_stores_alone(tmp_path):
    together = threading.Barrier(2)

    def samples(seed, name):
        return list(build(draws, 3000, tmp_path / f"{name}{seed}", seed=seed))

    def in_thread(seed):
        together.wait()
        return samples(seed, "together")

    alone, before = [samples(seed, "alone") for seed in (1, 2)], global_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(in_thread, (1, 2))) == alone
    assert global_state() == before


def opened(source, seed):
    return OpenSource(
        Recipe(source, (), {}, seed, False, None, None, modules=frozenset([__name__]))
    )


@pytest.mark.parametrize("source", [draws, indexed(lambda i: (SHARED.random(), random.random()))])
def test_sources_that_alternate_draw_what_each_draws_alone(source):
    def values(copy, item):
        return [sample.values for sample in copy.each_sample(item)]

    before, alone = global_state(), []
    for seed in (1, 2):
        copy = opened(source, seed)
        alone.append([values(copy, item) for item in range(4)])
        copy.close()
    first = opened(source, 1)
    mixed = [[values(first, 0)], []]
    second = opened(source, 2)
    for item in range(3):
        mixed[1].append(values(second, item))
        mixed[0].append(values(first, item + 1))
    first.close()
    mixed[1].append(values(second, 3))
    second.close()
    assert mixed == alone
    assert global_state() == before


def test_a_build_inside_a_source_changes_neither(tmp_path):
    def outer(inner_path):
        for i, sample in enumerate(draws()):
            if i == 1 and inner_path:
                build(draws, 3, inner_path, seed=5)
            yield sample

    before = global_state()
    nested = list(build(outer, 4, tmp_path / "outer", args=[tmp_path / "inner"], version="1"))
    assert nested == list(build(draws, 4, tmp_path / "plain"))
    inner = list(build(draws, 3, tmp_path / "inner", seed=5))
    assert inner == list(build(draws, 3, tmp_path / "inner alone", seed=5))
    assert global_state() == before


def test_the_callers_state_is_put_back_when_a_source_fails_to_start(path):
    before = global_state()
    with pytest.raises(SourceError, match="while starting"):
        build(lambda: np.random.rand() / 0, 1, path)
    assert global_state() == before


def test_narrow_seeds_never_collide():
    # Random ones would: 300,000 of them hold about ten pairs.
    seeds = {Seeds(0, "item", item).narrow("torch") for item in range(300_000)}
    assert len(seeds) == 300_000
    assert max(seeds) < 2**32


def test_a_build_leaves_no_finder_and_no_patch(path):
    script = """
import os, random, sys, materialize
from numpy.random import bit_generator

def marks():
    ours = [finder for finder in sys.meta_path if "materialize" in type(finder).__module__]
    return id(sys.meta_path), ours, os.urandom, random.Random.seed, bit_generator.randbits

before = marks()
materialize.build(materialize.indexed(lambda i: i), 3, sys.argv[1], workers=1)
print(marks() == before)
"""
    assert run_python("-c", script, path) == "True\n"


def test_a_library_that_has_changed_gives_a_warning_and_no_error(path):
    script = """
import sys, types, warnings, materialize

for name in ("monai", "albumentations", "cv2", "torch"):
    sys.modules[name] = types.ModuleType(name)
with warnings.catch_warnings(record=True) as said:
    print(len(materialize.build(materialize.indexed(lambda i: i), 3, sys.argv[1], workers=1)))
print(*sorted({str(one.message).partition(" cannot be seeded")[0].split()[-1] for one in said}))
"""
    assert run_python("-c", script, path) == "3\nalbumentations cv2 monai torch\n"


def rare_event(i):
    return np.random.default_rng().random() < 1e-9


def unseeded_later():
    yield False
    while True:
        yield rare_event(0)


@pytest.mark.parametrize(
    ("source", "workers"), [(indexed(rare_event), 1), (indexed(rare_event), 2), (unseeded_later, 1)]
)
def test_an_unseeded_generator_is_named_though_two_draws_agree(source, workers, path):
    with pytest.warns(MaterializeWarning, match=r"no seed at line \d+ of rare_event") as said:
        build(source, 8, path, workers=workers)
    assert len(said) == 1


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return self.rng.random(), np.random.RandomState(i).rand(), copy.deepcopy(SHARED).random()


def test_a_seed_of_the_systems_that_goes_unused_gives_no_warning(tmp_path):
    first, second = (list(build(Noise, 3, tmp_path / name, workers=1)) for name in "ab")
    assert first == second
