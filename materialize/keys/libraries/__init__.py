"""What counts of particular libraries' objects. None of those libraries is imported first.

Most need nothing here, since any object that can be pickled counts by what pickle would see.
Each `of_LIBRARY(value, rules)` gives simpler values, or None if it has nothing to say.
"""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from materialize.keys.libraries import arrays, caches, configs, pipelines, randomness
from materialize.keys.libraries.configs import Setting
from materialize.keys.project import Reach, Rules
from materialize.sources.kinds import is_a, package_of

_GPU = re.compile(r"cuda(:\d*)?|/?GPU:\d*|CUDAExecutionProvider|cupy")
# By the package of the value's class, or of any of its bases.
_CONTENT: dict[str, Callable[[Any, Rules], Any]] = {
    "absl": configs.of_absl,
    "albumentations": pipelines.of_albumentations,
    "datasets": pipelines.of_datasets,
    "gin": configs.of_gin,
    "grain": pipelines.of_grain,
    "gymnasium": pipelines.of_gymnasium,
    "imgaug": pipelines.of_imgaug,
    "keras": pipelines.of_keras,
    "keras_preprocessing": pipelines.of_keras,
    "kornia": pipelines.of_kornia,
    "materialize": caches.of_materialize,
    "ml_collections": configs.of_ml_collections,
    "monai": pipelines.of_monai,
    "multiprocessing": randomness.of_python,
    "networkx": pipelines.of_networkx,
    "nibabel": pipelines.of_nibabel,
    "numpy": arrays.of_numpy,
    "omegaconf": configs.of_omegaconf,
    "pandas": arrays.of_pandas,
    "random": randomness.of_python,
    "rich": pipelines.of_progress_bars,
    "scipy": arrays.of_scipy,
    "sklearn": pipelines.of_sklearn,
    "tensorflow": pipelines.of_tensorflow,
    "tf_keras": pipelines.of_keras,
    "torch": arrays.of_torch,
    "torchio": pipelines.of_torchio,
    "tqdm": pipelines.of_progress_bars,
    "transformers": pipelines.of_transformers,
}


def content_of(value: Any, rules: Rules) -> Any:
    for package in dict.fromkeys(map(package_of, type(value).__mro__)):
        content = _CONTENT[package](value, rules) if package in _CONTENT else None
        if content is not None:
            return content
    return None


def settings(rules: Rules) -> Iterator[Setting]:
    """Values that a library holds on behalf of the code that has been reached."""
    yield from configs.absl_settings(rules)
    yield from configs.gin_settings(rules.reach)
    yield from caches.input_settings(rules)


def gpu_use(reach: Reach) -> Literal["", "names", "holds"]:
    """Whether the source holds values on a GPU, or shows some other sign of wanting one."""
    values = [value for value, _ in reach.seen.values()]
    if any(is_a(value, "torch", "Tensor") and value.is_cuda for value in values):
        return "holds"
    # TensorFlow and JAX use a GPU without being asked.
    has_model = any(is_a(value, "keras", "Model") for value in values)
    words = reach.names | reach.words | reach.texts
    return "names" if has_model or any(map(_GPU.fullmatch, words)) else ""


def is_unseeded(generator: Any, rules: Rules) -> bool:
    """Whether a generator's numbers come from the system. `rules` are those of a finished walk."""
    if id(generator) in rules.unseeded:
        return True
    if isinstance(generator, np.random.Generator) and not randomness.follows_its_seed(generator):
        return False
    return content_of(generator, rules) is randomness.UNSEEDED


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
