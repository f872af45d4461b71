"""Random generators. One that the user seeded counts by its state, and any other not at all.

Neither Python nor NumPy records who chose the seed, so that goes by how the number looks and where
else it stands.
"""

import linecache
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from materialize.keys.project import Project, Rules
from materialize.sources.generators import could_be_the_systems, is_fresh, seed_of
from materialize.sources.kinds import is_a

UNSEEDED = "a generator seeded by the system"


def of_numpy_generator(value: Any, rules: Rules) -> Any:
    if value is np.random.random.__self__:  # type: ignore[attr-defined]
        return "inert"
    if isinstance(value, np.random.Generator):
        return UNSEEDED if is_seeded_by_the_system(value, rules) else value.bit_generator.state
    if type(value) is np.random.RandomState and is_seeded_by_the_system(value, rules):
        if rules.reseeded or id(value) in rules.unseeded or is_fresh(value):
            return UNSEEDED
        # Its pickled form would hold the seed, which no longer says anything.
        return value.get_state(legacy=False) if rules.uses_new_rule() else None
    return None


def is_seeded_by_the_system(generator: Any, rules: Rules) -> bool:
    if id(generator) in rules.unseeded:
        return True
    seed = seed_of(generator)
    if not could_be_the_systems(seed):
        return False
    return rules.reseeded or _is_from_the_system(seed, rules.project)


def chosen_seed(generator: Any, rules: Rules) -> Any:
    return None if is_seeded_by_the_system(generator, rules) else seed_of(generator)


def follows_its_seed(generator: np.random.Generator) -> bool:
    """False if it was given another's state, as by `jumped()`. Its seed then says nothing."""
    bits: Any = generator.bit_generator
    now, fresh = bits.state["state"], type(bits)(bits.seed_seq).state["state"]
    # PCG64 and Philox keep these as they draw.
    return all(np.array_equal(now.get(name, 0), fresh.get(name, 0)) for name in ("inc", "key"))


_WORDS = 624
_MASK = 2**32 - 1


def of_python(value: Any, rules: Rules) -> Any:
    """The standard library's random generators and shared values."""
    if value is random.random.__self__:  # type: ignore[attr-defined]
        return "inert"
    if type(value) is random.Random and _is_seeded_by_the_system(value):
        return UNSEEDED
    if is_a(value, "multiprocessing", "Synchronized"):
        return value.value
    return None


def _is_seeded_by_the_system(generator: random.Random) -> bool:
    """Python keeps no seed, but it can be worked out from a generator that is still unused.

    A seed is repeated to fill the state's 624 words. The system's is that long by itself.
    """
    *state, position = generator.getstate()[1]
    is_unused = position == _WORDS and state[0] == 0x80000000
    return is_unused and len(set(_seed_words(state))) > _WORDS * 3 // 4


def _seed_words(state: list[int]) -> list[int]:
    """Undoes the two passes of the Mersenne Twister's `init_by_array`, but for the first words."""

    def mixed(word: int, factor: int) -> int:
        return ((word ^ (word >> 30)) * factor) & _MASK

    start = [19650218]
    for i in range(1, _WORDS):
        start.append((mixed(start[-1], 1812433253) + i) & _MASK)
    halfway = {
        i: ((state[i] + i) & _MASK) ^ mixed(state[i - 1], 1566083941) for i in range(3, _WORDS)
    }
    return [
        (halfway[i] - (start[i] ^ mixed(halfway[i - 1], 1664525))) & _MASK for i in range(4, _WORDS)
    ]


_SYSTEM_BITS = 128
# Random bits fall outside this range of set bits less than once in a billion times.
_LIKELY_ONES = range(29, 100)
_LIKELY_DISTINCT_DIGITS = 5
_LARGEST_CONFIG = 256


def _is_from_the_system(seed: int, project: Project) -> bool:
    if seed.bit_length() > _SYSTEM_BITS or seed.bit_count() not in _LIKELY_ONES:
        return False
    spellings = str(seed), f"{seed:x}"
    if any(len(set(text)) < _LIKELY_DISTINCT_DIGITS for text in spellings):
        return False
    texts = (text.lower().replace("_", "") for text in _users_text(project))
    return not any(spelled in text for text in texts for spelled in spellings)


def _users_text(project: Project) -> Iterator[str]:
    """The command line, notebook cells, the user's modules, and the numbers in their globals."""
    yield from sys.argv
    for name, entry in list(linecache.cache.items()):
        # Text that has no file, as a cell's, is cached with no modification time.
        if len(entry) > 1 and entry[1] is None:
            yield "".join(linecache.getlines(name))
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is type(sys) else {}
        if "__name__" in namespace and project.owns(namespace):
            yield "".join(linecache.getlines(namespace.get("__file__") or ""))
            yield from _wide_numbers(namespace, depth=2)


def _wide_numbers(namespace: Mapping[Any, Any], depth: int) -> Iterator[str]:
    for value in list(namespace.values()):
        if type(value) is int and value.bit_length() <= _SYSTEM_BITS:
            yield str(value)
        elif depth and type(value) is dict and len(value) <= _LARGEST_CONFIG:
            yield from _wide_numbers(value, depth - 1)
