"""NumPy's arrays and random generators."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.keys.code import short_hash
from materialize.keys.files import derived_digest
from materialize.keys.mapped import mapped_file
from materialize.keys.parts import Annotated, Group, Unnamed
from materialize.keys.rules import Rules
from materialize.keys.wide_seeds import is_from_the_system
from materialize.sources.kinds import is_a
from materialize.sources.libraries.numpy import could_be_the_systems, seed_of

UNSEEDED = "a generator seeded by the system"
_HASHED_AT_ONCE = 1 << 24
_WORTH_REMEMBERING = 1 << 20


@dataclass
class ArrayBytes:
    """An array that counts by its dtype, its shape and its bytes."""

    array: NDArray[Any]

    @property
    def description(self) -> str:
        return f"{self.array.dtype.name} {self.array.shape}"

    def digest(self) -> str:
        array = self.array
        mapped = mapped_file(array) if array.nbytes >= _WORTH_REMEMBERING else None
        if mapped is None:
            return self._read()
        view = f"{mapped.offset} {array.dtype.str} {self.description} {array.strides}"
        return derived_digest(mapped.path, view, self._read)

    def _read(self) -> str:
        digest = hashlib.sha256(f"{self.array.dtype.str} {self.description}".encode())
        rows = np.atleast_1d(self.array)
        step = max(_HASHED_AT_ONCE // max(rows[:1].nbytes, 1), 1)
        for start in range(0, len(rows), step):
            digest.update(rows[start : start + step].tobytes())
        return short_hash(digest.hexdigest())


def content(value: Any, rules: Rules) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _array(value)
    if isinstance(value, np.dtype):
        return Annotated(Group(tuple, ["dtype", str(value)]), _metadata(value))
    if is_a(value, "numpy", "NpzFile"):
        return dict(value)
    if value is np.random.random.__self__:  # type: ignore[attr-defined]
        return "inert"
    if isinstance(value, np.random.Generator):
        return UNSEEDED if is_seeded_by_the_system(value, rules) else value.bit_generator.state
    if type(value) is np.random.RandomState and is_seeded_by_the_system(value, rules):
        if rules.reseeded or id(value) in rules.unseeded or _is_fresh(value):
            return UNSEEDED
        # Its pickled form would hold the seed, which no longer says anything.
        return value.get_state(legacy=False) if rules.uses_new_rule() else None
    return None


def _array(value: Any) -> Any:
    dtype = value.dtype
    is_plain = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    if is_plain and dtype.kind not in "OUT" and not dtype.hasobject:
        stored = ArrayBytes(np.asarray(value))
        has_more = dtype.names or dtype.metadata
        return Annotated(stored, (str(dtype), _metadata(dtype))) if has_more else stored
    if isinstance(value, np.generic) and not dtype.names:
        return None
    if isinstance(value, np.ma.MaskedArray):
        data = Group(tuple, ["masked", np.asarray(value.data), Unnamed(np.ma.getmaskarray(value))])
        usual = np.ma.array(np.empty(0, dtype)).fill_value
        return Annotated(data, None if value.fill_value == usual else value.fill_value)
    items = Group(tuple, ["objects", Unnamed(value.shape), value.tolist()])
    if is_plain:
        return Annotated(items, str(dtype) if dtype.names else _metadata(dtype))
    # A subclass may keep a unit, or a voxel's size, in attributes.
    return Annotated(items, (type(value), str(dtype), getattr(value, "__dict__", None)))


def _metadata(dtype: np.dtype[Any]) -> Any:
    return dict(dtype.metadata) if dtype.metadata else None


def is_seeded_by_the_system(generator: Any, rules: Rules) -> bool:
    if id(generator) in rules.unseeded:
        return True
    seed = seed_of(generator)
    if not could_be_the_systems(seed):
        return False
    return rules.reseeded or is_from_the_system(seed, rules.project)


def chosen_seed(generator: Any, rules: Rules) -> Any:
    return None if is_seeded_by_the_system(generator, rules) else seed_of(generator)


def follows_its_seed(generator: np.random.Generator) -> bool:
    """False if it was given another's state, as by `jumped()`. Its seed then says nothing."""
    bits: Any = generator.bit_generator
    now, fresh = bits.state["state"], type(bits)(bits.seed_seq).state["state"]
    # PCG64 and Philox keep these as they draw.
    return all(np.array_equal(now.get(name, 0), fresh.get(name, 0)) for name in ("inc", "key"))


def _is_fresh(generator: Any) -> bool:
    """Whether the state is still the one that its seed gave. `set_state` leaves the seed behind."""
    bits = generator._bit_generator
    fresh = type(bits)(bits.seed_seq)
    return bool(fresh.random_raw() == copy.deepcopy(bits).random_raw())
