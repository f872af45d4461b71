"""albumentations, whose transforms hold two generators, their last parameters and lookup tables."""

from typing import Any

from materialize.keys.libraries.numpy import chosen_seed
from materialize.keys.parts import Attributes
from materialize.keys.rules import Rules
from materialize.keys.scratch import scratch_attributes
from materialize.sources.kinds import is_a
from materialize.sources.libraries.albumentations import unseeded_generators

_GENERATORS = {"random_generator", "py_random", "_random_generator", "_py_random"}
# Made from other attributes, in an order that differs in each process.
_LOOKUP_TABLES = {"_key2func", "_available_keys"}
# What a processor of boxes or keypoints noted of the last sample.
_LAST_LABELS = {"label_manager", "label_encoders", "is_sequence_input", "is_numerical_label"}


def content(value: Any, rules: Rules) -> Any:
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
