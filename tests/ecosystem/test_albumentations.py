"""Transforms that nobody seeded, in the kinds of source that the four checks leave out."""

import albumentations as A
import numpy as np
import pytest

from materialize import build, for_each
from tests.keys.support import cell
from tests.support.helpers import plain

IMAGE = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8)


def pipeline(seed=None):
    return A.Compose([A.HorizontalFlip(), A.GaussNoise(p=1)], seed=seed)


def augmented(augment):
    while True:
        yield augment(image=IMAGE)["image"]


def made_inside():
    yield from augmented(pipeline())


def distinct(cache):
    return len({image.tobytes() for image in cache})


def test_a_compose_made_for_each_slide_follows_the_slide(tmp_path):
    def crops_of(slide):
        augment = pipeline()
        for _ in range(3):
            yield augment(image=IMAGE)["image"]

    both = build(for_each(["a", "b"], crops_of), None, tmp_path / "both", workers=2)
    alone = build(for_each(["b"], crops_of), None, tmp_path / "alone", workers=1)
    assert distinct(both) == 6
    assert plain(list(both)[3:]) == plain(list(alone))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (made_inside, {}),
        lambda: (made_inside, {"independent": True}),
        lambda: (augmented, {"args": [pipeline()]}),
        lambda: (augmented(pipeline()), {}),
    ],
)
def test_a_generator_gives_the_same_samples_in_each_build(tmp_path, make):
    def samples(name, seed):
        source, options = make()
        return list(build(source, 4, tmp_path / name, seed=seed, workers=1, **options))

    first = samples("first", 0)
    assert plain(first) == plain(samples("second", 0))
    assert distinct(first + samples("other seed", 1)) == 8


def test_an_ordered_source_keeps_the_seed_that_its_author_chose(path):
    expected = augmented(pipeline(137))
    cache = build(augmented, 3, path, args=[pipeline(137)])
    assert plain(list(cache)) == plain([next(expected) for _ in range(3)])


def test_the_callers_own_transforms_stay_random_afterwards(tmp_path):
    images = []
    for name in "ab":
        build(made_inside, 2, tmp_path / name)
        images.append(pipeline()(image=IMAGE)["image"])
    assert distinct(images) == 2


def test_a_global_compose_in_an_independent_generator_is_alike_on_any_workers(tmp_path):
    def samples(workers):
        namespace = cell(
            """
            def source():
                while True:
                    yield AUGMENT(image=IMAGE)["image"]
            """,
            {"__name__": "__main__", "AUGMENT": pipeline(), "IMAGE": IMAGE},
        )
        place = tmp_path / str(workers)
        return list(build(namespace["source"], 8, place, independent=True, workers=workers))

    one = samples(1)
    assert plain(one) == plain(samples(2))
    assert distinct(one) == 8


def test_an_independent_sources_first_sample_keeps_the_seed_that_its_author_chose(path):
    cache = build(augmented, 2, path, args=[pipeline(137)], independent=True, workers=1)
    assert plain(cache[0]) == plain(next(augmented(pipeline(137))))
