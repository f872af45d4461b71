"""PyTorch and OpenCV follow `seed`, and the caller keeps its own state."""

import cv2
import gymnasium
import numpy as np
import pytest
import torch

from materialize import MaterializeWarning, build, for_each, indexed, load
from tests.support.helpers import contents, run_python


def noise(i):
    return torch.rand(2), cv2.randu(np.zeros((1, 2)), 0, 1)


def ordered_noise():
    while True:
        yield noise(0)


@pytest.mark.parametrize("source", [indexed(noise), ordered_noise])
def test_the_seed_decides_and_the_callers_does_not(tmp_path, source):
    def values(name, seed, callers_seed):
        torch.manual_seed(callers_seed)
        cv2.setRNGSeed(callers_seed)
        cache = build(source, 3, tmp_path / name, seed=seed, workers=1)
        return np.array([[*first, *second[0]] for first, second in cache])

    assert np.array_equal(values("a", 0, 1), values("b", 0, 2))
    assert len(np.unique([values("a", 0, 1), values("c", 1, 1)])) == 24


def test_the_callers_state_is_put_back_as_far_as_each_library_allows(tmp_path):
    def drawn_after_a_build(name, callers_seed):
        torch.manual_seed(callers_seed)
        cv2.setRNGSeed(callers_seed)
        state = torch.get_rng_state()
        build(indexed(noise), 3, tmp_path / name, workers=1)
        assert torch.equal(torch.get_rng_state(), state)
        return noise(0)[1].tolist()

    assert drawn_after_a_build("a", 1) == drawn_after_a_build("b", 1) != drawn_after_a_build("c", 2)


IMPORTED_LATE = """
import sys, numpy as np, materialize

def sample(i):
    import cv2, torch
    return torch.rand(2), cv2.randu(np.zeros((1, 2)), 0, 1)

for name in ("late", "early"):
    materialize.build(materialize.indexed(sample), 3, f"{sys.argv[1]}/{name}", workers=1)
"""


def test_a_library_that_the_source_imports_is_seeded_from_the_first_sample(tmp_path):
    run_python("-c", IMPORTED_LATE, tmp_path)
    assert contents(tmp_path / "late") == contents(tmp_path / "early")


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 4

    def __iter__(self):
        return iter([0, 1, 4, 9])


def test_an_iterable_dataset_with_a_length_is_iterated(path):
    build(Stream(), None, path)
    assert list(load(path)) == [0, 1, 4, 9]


def test_a_build_takes_its_patches_back(path):
    script = """
import sys, albumentations as A, monai, materialize

def methods():
    return A.BasicTransform.set_random_seed, monai.transforms.Randomizable.set_random_state

before = methods()
source = materialize.indexed(lambda i: A.Blur().py_random.random())
materialize.build(source, 2, sys.argv[1], workers=1)
print(methods() == before)
"""
    assert run_python("-c", script, path) == "True\n"


def episode(seed, seeds_actions):
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=seed)
    if seeds_actions:
        env.action_space.seed(seed)
    yield observation
    for _ in range(3):
        yield env.step(env.action_space.sample())[0]


@pytest.mark.parametrize("workers", [1, 2])
def test_gymnasiums_unseeded_actions_are_named_and_the_remedy_works(workers, tmp_path):
    def built(name, seeds_actions, workers):
        source = for_each(range(4), episode)
        build(source, None, tmp_path / name, args=[seeds_actions], workers=workers)
        return contents(tmp_path / name)

    with pytest.warns(MaterializeWarning, match=r"of episode.*action_space\.seed") as said:
        built("unseeded", False, workers)
    assert len(said) == 1
    assert built("a", True, workers) == built("b", True, 1)
