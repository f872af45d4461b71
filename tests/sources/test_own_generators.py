import dataclasses
import random
from random import uniform

import numpy as np
import pytest

from materialize import MaterializeWarning, build, indexed
from tests.support.helpers import contents

SHARED = np.random.default_rng(0)


class Augmenter:
    def __init__(self):
        self.legacy, self.python = np.random.RandomState(1), random.Random(2)

    def __call__(self):
        return [self.legacy.rand(), self.python.random(), SHARED.random()]


def own_generators():
    rng, augment = np.random.default_rng(42), Augmenter()
    while True:
        yield [rng.random(), *augment()]


@pytest.mark.parametrize("independent", [True, False])
def test_private_generators_give_distinct_samples_on_any_workers(tmp_path, independent):
    augment, state = Augmenter(), SHARED.bit_generator.state
    source = own_generators if independent else indexed(lambda i: [i, *augment()])
    for n in (4, 12):
        build(source, n, tmp_path / "extended", independent=independent, workers=1)
    cache = build(source, 12, tmp_path / "parallel", independent=independent, workers=2)
    assert len(np.unique(list(cache))) == 48
    assert contents(tmp_path / "extended") == contents(tmp_path / "parallel")
    assert SHARED.bit_generator.state == state


class Static:
    @staticmethod
    def noise():
        return SHARED.random()


@dataclasses.dataclass(slots=True)
class Slotted:
    generator: np.random.Generator

    def noise(self):
        return self.generator.random()


def in_a_loop():
    for sample in own_generators():
        yield sample[0]


@pytest.mark.parametrize(
    "holder", [Static(), Slotted(SHARED), None], ids=["static", "slot", "loop"]
)
def test_a_generator_that_no_variable_holds_is_seeded(tmp_path, holder):
    source = in_a_loop if holder is None else indexed(lambda _: holder.noise())
    options = {"independent": holder is None, "workers": 1}
    for n in (4, 8):
        extended = build(source, n, tmp_path / "extended", **options)
    assert list(extended) == list(build(source, 8, tmp_path / "whole", **options))


def test_a_global_generator_behind_a_static_method_keeps_its_numbers(tmp_path):
    class Imported:
        noise = staticmethod(lambda: uniform(0, 1))

    through_a_method = build(indexed(lambda _: Imported.noise()), 3, tmp_path / "a", workers=1)
    plain = build(indexed(lambda _: random.random()), 3, tmp_path / "b", workers=1)
    assert list(through_a_method) == list(plain)


def test_keras_augmentation_layers_are_fresh_after_an_extension(path):
    import keras

    class Noisy(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.augment = keras.Sequential([keras.layers.GaussianNoise(1, seed=3)])

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.augment(np.zeros((2, 3)), training=True)

    build(Noisy, 4, path, workers=1)
    assert len(np.unique(list(build(Noisy, 10, path, workers=1)))) == 30


@pytest.mark.filterwarnings("ignore:An ordered source")
def test_a_replay_that_gives_other_samples_is_reported(path):
    files = list(range(10))

    def source():
        random.shuffle(files)
        yield from files

    build(source, 5, path)
    with pytest.warns(MaterializeWarning, match="differs from the stored one"):
        build(source, 10, path)


def drawing(generator):
    while True:
        yield generator.random()


def after_a_set_up(generator):
    offset = generator.random()
    return (offset + value for value in drawing(generator))


@pytest.mark.parametrize(
    ("source", "unseeded", "workers"),
    [
        (drawing, np.random.default_rng, 2),
        (drawing, np.random.RandomState, 1),
        (drawing, random.Random, 1),
        (after_a_set_up, np.random.default_rng, 1),
    ],
)
def test_an_independent_source_draws_nothing_from_the_system(tmp_path, source, unseeded, workers):
    def samples(name, **options):
        options = {"workers": 1, "independent": True, **options}
        return list(build(source, 6, tmp_path / name, args=[unseeded()], **options))

    assert samples("first") == samples("second", workers=workers)
    assert len({*samples("first"), *samples("other seed", seed=1)}) == 12


@pytest.mark.parametrize(
    "seeded",
    [
        lambda: np.random.default_rng(7),
        lambda: np.random.default_rng(0x9F3A61C7E5B2D84077AC13F9B6E0524D),
        lambda: np.random.Generator(np.random.PCG64(7).jumped()),
        lambda: np.random.RandomState(7),
        lambda: random.Random(7),
    ],
)
def test_an_independent_sources_first_sample_keeps_its_authors_seed(path, seeded):
    cache = build(drawing, 2, path, args=[seeded()], independent=True, workers=1)
    assert cache[0] == seeded().random()


@pytest.mark.parametrize("unseeded", [np.random.default_rng, random.Random])
def test_a_generator_that_the_set_up_leaves_unseeded_is_reported(path, unseeded):
    def source():
        yield from drawing(unseeded())

    with pytest.warns(MaterializeWarning, match="seed= does not reach"):
        build(source, 3, path, independent=True, workers=1)
