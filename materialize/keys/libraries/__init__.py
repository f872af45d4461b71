"""What has to be known of particular libraries: one module for each, which never imports it first.

Most libraries need none, since any object that can be pickled counts by what pickle would see.
A module's `content(value, rules)` gives simpler values, or None if it has nothing to say.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from materialize.keys.libraries import (
    absl,
    albumentations,
    datasets,
    gin,
    grain,
    imgaug,
    keras,
    kornia,
    ml_collections,
    monai,
    numpy,
    omegaconf,
    pandas,
    progress_bars,
    python,
    scipy,
    tensorflow,
    torch,
)
from materialize.keys.rules import Reach, Rules
from materialize.keys.settings import Setting
from materialize.sources.kinds import is_a, package_of

# By the package of the value's class, or of any of its bases.
_CONTENT: dict[str, Callable[[Any, Rules], Any]] = {
    "absl": absl.content,
    "albumentations": albumentations.content,
    "datasets": datasets.content,
    "gin": gin.content,
    "grain": grain.content,
    "imgaug": imgaug.content,
    "keras": keras.content,
    "keras_preprocessing": keras.content,
    "kornia": kornia.content,
    "ml_collections": ml_collections.content,
    "monai": monai.content,
    "multiprocessing": python.content,
    "numpy": numpy.content,
    "omegaconf": omegaconf.content,
    "pandas": pandas.content,
    "random": python.content,
    "rich": progress_bars.content,
    "scipy": scipy.content,
    "tensorflow": tensorflow.content,
    "tf_keras": keras.content,
    "torch": torch.content,
    "tqdm": progress_bars.content,
}


def content_of(value: Any, rules: Rules) -> Any:
    for package in dict.fromkeys(map(package_of, type(value).__mro__)):
        content = _CONTENT[package](value, rules) if package in _CONTENT else None
        if content is not None:
            return content
    return None


def settings(rules: Rules, reach: Reach) -> Iterator[Setting]:
    """Values that a library holds on behalf of the code that has been reached."""
    yield from absl.settings(rules, reach)
    yield from gin.settings(reach)


def is_unseeded(generator: Any, rules: Rules) -> bool:
    """Whether a generator's numbers come from the system. `rules` are those of a finished walk."""
    if id(generator) in rules.unseeded:
        return True
    if isinstance(generator, np.random.Generator) and not numpy.follows_its_seed(generator):
        return False
    return content_of(generator, rules) is numpy.UNSEEDED


def generator_kind(value: Any) -> str | None:
    """The algorithm, if the value is a random generator."""
    kind = type(value)
    if kind is np.random.Generator:
        return f"Generator of {type(value.bit_generator).__name__}"
    if kind is np.random.RandomState:
        return f"RandomState of {type(value._bit_generator).__name__}"
    if kind is random.Random or (
        kind.__name__ == "Generator" and is_a(value, "torch", "Generator")
    ):
        return f"{kind.__module__}.{kind.__name__}"
    return None
