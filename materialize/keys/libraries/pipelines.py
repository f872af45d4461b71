"""Transforms, datasets and progress bars. They count by their settings, not by their last use."""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from materialize.keys.libraries.randomness import chosen_seed, is_seeded_by_the_system
from materialize.keys.objects import ABSENT, as_pickle_sees, before_calls, scratch_attributes
from materialize.keys.parts import Attributes, Named, Unnamed, attribute
from materialize.keys.project import Hidden, Rules
from materialize.sources.generators import unseeded_generators
from materialize.sources.kinds import is_a, is_image_flow, is_keras_source, package_of
from materialize.sources.recipe import find_own_generators

_GENERATORS = {"random_generator", "py_random", "_random_generator", "_py_random"}
# Made from other attributes, in an order that differs in each process.
_LOOKUP_TABLES = {"_key2func", "_available_keys"}
# What a processor of boxes or keypoints noted of the last sample.
_LAST_LABELS = {"label_manager", "label_encoders", "is_sequence_input", "is_numerical_label"}

_TOKENIZER_NOTES = ("deprecation_warnings", "cache")
_LOADED = ("data", "affine")


def of_albumentations(value: Any, rules: Rules) -> Any:
    """Its transforms hold two generators, their last parameters and lookup tables."""
    if not is_a(value, "albumentations", "BasicTransform", "BaseCompose", "DataProcessor"):
        return None
    if not rules.uses_new_rule():
        return None
    skipped = _GENERATORS | _LOOKUP_TABLES | _LAST_LABELS | scratch_attributes(value)
    state = {name: item for name, item in sorted(vars(value).items()) if name not in skipped}
    # `set_random_state` hands over a generator and leaves `seed` as it was.
    generator = vars(value).get("random_generator")
    if generator is not None and state.get("seed") is None and not rules.reseeded:
        state["seed"] = chosen_seed(generator, rules)
        if state["seed"] is None:
            rules.unseeded.update(map(id, unseeded_generators(value)))
    return type(value), Attributes(state)


def of_monai(value: Any, rules: Rules) -> Any:
    """MONAI, whose random transforms keep a generator and whatever they drew from it last."""
    if is_a(value, "monai", "ImageReader"):
        return as_pickle_sees(value, rules, unused=before_calls(value, rules, "read", "get_data"))
    if not is_a(value, "monai", "Transform", "Randomizable"):
        return None
    skipped = {"_do_transform", "device", *scratch_attributes(value)} - {"R"}
    if is_a(value, "monai", "RandAxisFlip"):
        # It sets this transform's axis anew for each sample.
        skipped.add("flipper")
    generator = vars(value).get("R")
    if rules.reseeded:
        skipped.add("R")
    elif generator is not None and is_seeded_by_the_system(generator, rules):
        # It has drawn seeds for the transforms inside it, and those look like chosen ones.
        inside = find_own_generators([value], frozenset())
        rules.unseeded.update(id(own.generator) for own in inside)
    return as_pickle_sees(value, rules, without=skipped)


_LAST_CALL = {"_params", "_transform_matrix", "_transform_matrices"}


def of_kornia(value: Any, rules: Rules) -> Any:
    """Kornia, whose augmentations keep the parameters and the matrix of their last call."""
    if not callable(value):
        return None
    return as_pickle_sees(value, rules, without=_LAST_CALL | scratch_attributes(value))


def of_imgaug(value: Any, rules: Rules) -> Any:
    """imgaug, whose augmenters share one generator unless they are given a seed."""
    if not is_a(value, "imgaug", "RNG"):
        return None
    shared = sys.modules["imgaug.random"].GLOBAL_RNG
    if shared is not None and value.generator is shared.generator and rules.uses_new_rule():
        return "imgaug's global generator"
    return None


_DATASET_PLUMBING = {
    "_variant_tensor_attr", "_graph_attr", "_options_attr", "_name", "_structure",
    "_element_spec", "_self_setattr_tracking", "_metadata",
}  # fmt: skip


def of_tensorflow(value: Any, rules: Rules) -> Any:
    """tf.data pipelines, which count by their stages and the functions in them."""
    if is_a(value, "tensorflow", "DatasetV2"):
        items = sorted(vars(value).items())
        state = {name: item for name, item in items if name not in _DATASET_PLUMBING}
        return type(value), Attributes(state)
    if is_a(value, "tensorflow", "StructuredFunctionWrapper"):
        return value._func
    if is_a(value, "tensorflow", "_GeneratorState"):
        return value._generator
    return None


_LOADER_SETTINGS = {"_workers", "_use_multiprocessing", "_max_queue_size"}
_FLOW_POSITION = {"batch_index", "total_batches_seen", "index_array", "index_generator", "lock"}


def of_keras(value: Any, rules: Rules) -> Any:
    """Keras's sources, less their position, and its layers, less the numbers in their names."""
    if is_keras_source(value):
        return type(value), Attributes(attributes_of(value))
    if is_a(value, "keras", "Layer"):
        for layer in value._flatten_layers():
            rules.reach.hidden.extend(_beyond_the_config(layer, rules))
        config = Attributes(_without_names(value.get_config()))
        return type(value), config, Named(attribute("weights"), Unnamed(value.get_weights()))
    return None


def _beyond_the_config(layer: Any, rules: Rules) -> Iterator[Hidden]:
    """A config only names the user's code, and lacks a vocabulary that was learned or loaded."""
    name = f"a {type(layer).__name__} layer"
    codes: list[Any] = [type(layer), *filter(inspect.isfunction, vars(layer).values())]
    for code in filter(rules.project.defines, codes):
        yield Hidden(f"{code.__name__} in {name}", code, layer)
    if not is_a(layer, "keras", "IndexLookup") or not isinstance(
        layer.input_vocabulary, str | None
    ):
        return
    if words := layer.get_vocabulary(include_special_tokens=False):
        weights = np.asarray(getattr(layer, "idf_weights", ()))
        yield Hidden(f"the vocabulary of {name}", Unnamed((list(words), weights)), layer)


def attributes_of(value: Any) -> dict[str, Any]:
    """Any instance's attributes, less a Keras source's position and loader settings."""
    skipped: set[str] = set()
    if is_keras_source(value):
        skipped |= _LOADER_SETTINGS
    if is_image_flow(value):
        skipped |= _FLOW_POSITION
    return {name: item for name, item in sorted(vars(value).items()) if name not in skipped}


def _without_names(config: Any) -> Any:
    """Numbers a model's layers in order, since Keras names them by how many came before."""
    numbers: dict[str, int] = {}

    def renamed(node: Any, key: Any = None) -> Any:
        if key == "dtype":
            return node.get("config") if isinstance(node, dict) else node
        if isinstance(node, dict):
            return {k: renamed(v, k) for k, v in node.items() if k != "shared_object_id"}
        if isinstance(node, list | tuple):
            return [renamed(item) for item in node]
        if isinstance(node, str) and (key == "name" or node in numbers):
            return numbers.setdefault(node, len(numbers))
        return node

    return renamed(config)


# A position to resume from is `_starting_state_dict`, which counts.
_PROGRESS = {"_state_dict", "_owned_loops_and_tasks"}
_CONNECTIONS = {"_IterableDataset__hffs_cache", "_token_per_repo_id"}


def of_datasets(value: Any, rules: Rules) -> Any:
    """Hugging Face datasets. A streaming one notes how far it got, and starts anew all the same."""
    if is_a(value, "datasets", "IterableDataset", "_BaseExamplesIterable"):
        return as_pickle_sees(value, rules, without=_PROGRESS | _CONNECTIONS)
    return None


def of_grain(value: Any, rules: Rules) -> Any:
    """Grain, which keeps the random generators that it has used, to seed and use them again."""
    if is_a(value, "grain", "RngPool") and getattr(value, "_generator_cache", None):
        unused = copy.copy(value)
        unused._generator_cache = []
        return as_pickle_sees(unused, rules) if rules.uses_new_rule() else None
    return None


def of_progress_bars(value: Any, rules: Rules) -> Any:
    """tqdm and rich. A progress bar counts only by what it wraps."""
    if is_a(value, "rich", "Console", "Progress", "Live", "Status") and rules.uses_new_rule():
        return "inert"
    if is_a(value, "tqdm", "tqdm"):
        wrapped = getattr(value, "iterable", None)
        return "inert" if wrapped is None else ("progress bar", wrapped)
    return "inert" if package_of(type(value)) == "tqdm" else None


def of_gymnasium(value: Any, rules: Rules) -> Any:
    """An environment is in some episode, which code that calls `reset` leaves behind."""
    calls = rules.reach.calls
    if is_a(value, "gymnasium", "Space"):
        unused, is_seeded_again = {}, "action_space.seed" in calls
    elif is_a(value, "gymnasium", "Env", "VectorEnv") and "reset" in rules.reach.attributes:
        unused = before_calls(value, rules, "reset", "step", "render") | {"_cached_spec": None}
        is_seeded_again = "reset(seed=" in calls
    else:
        return None
    generator = vars(value).get("_np_random")
    made_on_use = {"_np_random": ABSENT, "_np_random_seed": ABSENT}
    if generator is None or is_seeded_again or is_seeded_by_the_system(generator, rules):
        unused |= made_on_use if not is_a(value, "gymnasium", "Space") else {"_np_random": None}
    else:
        unused = {name: fresh for name, fresh in unused.items() if name not in made_on_use}
    return as_pickle_sees(value, rules, unused=unused)


def of_transformers(value: Any, rules: Rules) -> Any:
    """Each call of a tokenizer leaves its padding and truncation in the native one behind it."""
    if not is_a(value, "transformers", "PreTrainedTokenizerBase"):
        return None
    state = vars(value)
    unused: dict[str, Any] = {name: {} for name in _TOKENIZER_NOTES if state.get(name)}
    native = state.get("_tokenizer")
    is_used_directly = not rules.reach.attributes.isdisjoint(("backend_tokenizer", "_tokenizer"))
    if native is not None and (native.padding or native.truncation) and not is_used_directly:
        unused["_tokenizer"] = plain = copy.deepcopy(native)
        plain.no_padding()
        plain.no_truncation()
    return as_pickle_sees(value, rules, unused=unused)


def of_sklearn(value: Any, rules: Rules) -> Any:
    """A vectorizer notes the address of its stop words, and checks a given vocabulary on use."""
    unused = {"_stop_words_id": ABSENT}
    given, checked = getattr(value, "vocabulary", None), getattr(value, "vocabulary_", None)
    if isinstance(given, list | tuple):
        given = {word: number for number, word in enumerate(given)}
    if type(given) is dict and given == checked:
        unused |= {"vocabulary_": ABSENT, "fixed_vocabulary_": ABSENT}
    return as_pickle_sees(value, rules, unused=unused)


def of_networkx(value: Any, rules: Rules) -> Any:
    """A graph keeps the views of itself that were asked for."""
    members = {name: inspect.getattr_static(type(value), name, None) for name in dir(value)}
    views = [name for name, member in members.items() if type(member) is functools.cached_property]
    return as_pickle_sees(value, rules, unused=dict.fromkeys(views, ABSENT))


def of_nibabel(value: Any, rules: Rules) -> Any:
    """An image keeps the voxels that it has read. They count only if they were changed since."""
    held = getattr(value, "_fdata_cache", None)
    if held is None or not np.array_equal(held, np.asarray(value.dataobj, held.dtype), True):
        return None
    return as_pickle_sees(value, rules, unused={"_fdata_cache": None})


def of_torchio(value: Any, rules: Rules) -> Any:
    """As `of_nibabel`."""
    if not is_a(value, "torchio", "Image") or not value._loaded or value.path is None:
        return None
    unused = dict.__new__(type(value))
    vars(unused).update(vars(value), _loaded=False)
    dict.update(unused, {name: item for name, item in value.items() if name not in _LOADED})
    try:
        again = copy.copy(unused)
        is_as_read = all(np.array_equal(again[name], value[name]) for name in _LOADED)
    except (OSError, RuntimeError):
        return None
    return as_pickle_sees(unused, rules) if is_as_read and rules.uses_new_rule(after=2) else None
