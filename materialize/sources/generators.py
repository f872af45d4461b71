"""What has to be known of each library in order to seed it, without importing it first.

To seed one more, subclass `Library` and add it to `LIBRARIES`.
"""

import abc
import copy
import functools
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from materialize.errors import warn
from materialize.sources.kinds import is_a
from materialize.sources.seeds import Seeds

# Puts some state back as it was when this function was made.
Restore = Callable[[], object]


class Patch:
    """Replaces a function by `wrap(function)`. The result must do for any caller what that did."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name = owner, name
        self._original = getattr(owner, name)
        self._wrapper = wrap(self._original)
        setattr(owner, name, self._wrapper)

    def undo(self) -> None:
        # Whoever has patched it since then keeps their patch.
        if getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._original)


class Library(abc.ABC):
    # The name under which users import it.
    package: str
    # Whether each thread has global generators of its own.
    per_thread = False
    _is_understood = True

    def is_loaded(self) -> bool:
        module = sys.modules.get(self.package)
        if module is None or not self._is_understood:
            return False
        # A module is listed from the start of its import, which another thread may be running.
        return not getattr(getattr(module, "__spec__", None), "_initializing", False)

    def attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Calls one of the methods below, some of which use what another release may not have."""
        try:
            return action(*args)
        except (AttributeError, KeyError, TypeError) as error:
            if self._is_understood:
                self._is_understood = False
                warn(
                    f"This release of {self.package} cannot be seeded ({error!r}), so seed= does "
                    "not reach what it draws. If the source uses it, seed it from `rng`."
                )
            return None

    def release(self) -> None:  # noqa: B027
        """Undoes any change to the library itself. No source is open any more."""

    @abc.abstractmethod
    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        """Seeds the global generators. `mentions` are the names in the source's code."""

    @abc.abstractmethod
    def set_aside(self) -> Restore:
        """Saves the state of the global generators, which someone else is about to use."""

    def is_generator(self, value: Any) -> bool:
        """Whether `value` is a generator of this library. If so, the next two must take it."""
        return False

    def seed_generator(self, generator: Any, seed: int) -> None:
        """Seeds it in place, from 128 bits."""
        raise NotImplementedError

    def save_generator(self, generator: Any) -> Restore:
        raise NotImplementedError


class HidesItsState(Library):
    """A library whose global generator can be seeded, but whose state cannot be read.

    It is put back with a seed that was drawn from it. The owner's later draws then differ from
    what they would have been, but still follow from the owner's own seed.
    """

    @abc.abstractmethod
    def draw_seed(self) -> int:
        """A seed for `set_seed`, drawn from the global generator."""

    @abc.abstractmethod
    def set_seed(self, seed: int) -> None: ...

    def set_aside(self) -> Restore:
        return functools.partial(self.set_seed, self.draw_seed())


class SeedsNewObjects(Library):
    """A library whose objects take a seed from the system as they are made.

    While a source is open, the method that does so is wrapped, and is followed by `seed_object`
    if a source called it with no seed. For any other caller it does just what it did.
    """

    per_thread = True
    method: str

    def __init__(self) -> None:
        self._thread = threading.local()
        self._patches: list[Patch] = []

    @abc.abstractmethod
    def classes(self) -> list[Any]:
        """The base classes that define `method`."""

    @abc.abstractmethod
    def seed_object(self, made: Any, seeds: Seeds) -> None: ...

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        self._thread.seeds = seeds
        if not self._patches:
            self._patches = [Patch(base, self.method, self._seeding) for base in self.classes()]

    def release(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def set_aside(self) -> Restore:
        seeds = getattr(self._thread, "seeds", None)
        return functools.partial(setattr, self._thread, "seeds", seeds)

    def _seeding(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(made: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(made, *args, **kwargs)
            seeds = getattr(self._thread, "seeds", None)
            unseeded = all(value is None for value in (*args, *kwargs.values()))
            if seeds is not None and unseeded:
                self.attempt(self.seed_object, made, seeds)
            return result

        return wrapper


class Python(Library):
    package = "random"

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        random.seed(seeds.python)

    def set_aside(self) -> Restore:
        return self.save_generator(random)

    def is_generator(self, value: Any) -> bool:
        return type(value) is random.Random

    def seed_generator(self, generator: Any, seed: int) -> None:
        generator.seed(seed)

    def save_generator(self, generator: Any) -> Restore:
        return functools.partial(generator.setstate, generator.getstate())


# The system gives NumPy 128 random bits, which are as good as never less than this.
_LEAST_SYSTEM_SEED = 2**96


def seed_of(generator: Any) -> Any:
    """The seed that either kind of generator was made with, or None if NumPy has not kept it."""
    return getattr(_bits_of(generator).seed_seq, "entropy", None)


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def is_fresh(generator: Any) -> bool:
    """Whether the state is still the one that its seed gave. `set_state` leaves the seed behind."""
    bits = _bits_of(generator)
    fresh = type(bits)(bits.seed_seq)
    return bool(fresh.random_raw() == copy.deepcopy(bits).random_raw())


def could_be_the_systems(seed: Any) -> bool:
    return isinstance(seed, int) and seed >= _LEAST_SYSTEM_SEED


class NumPy(Library):
    package = "numpy"

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        np.random.seed(seeds.numpy)

    def set_aside(self) -> Restore:
        return self.save_generator(np.random)

    def is_generator(self, value: Any) -> bool:
        return type(value) in (np.random.Generator, np.random.RandomState)

    def seed_generator(self, generator: Any, seed: int) -> None:
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            bits.state = type(bits)(seed).state
        else:
            state = type(generator._bit_generator)(seed).state
            generator.set_state({**state, "has_gauss": 0, "gauss": 0.0})

    def save_generator(self, generator: Any) -> Restore:
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            return functools.partial(setattr, bits, "state", bits.state)
        return functools.partial(generator.set_state, generator.get_state(legacy=False))


_CONTEXT = "tensorflow.python.eager.context"
_GENERATORS = "tensorflow.python.ops.stateful_random_ops"
# The global generator is made, and seeded, only for a source whose code has this name.
GLOBAL_GENERATOR = "get_global_generator"


def forget_cached_ops() -> None:
    """An op that ran before with the same seeds would otherwise go on where it stopped."""
    if _CONTEXT in sys.modules:
        TensorFlow().attempt(lambda: sys.modules[_CONTEXT].context()._set_global_seed(0))


class TensorFlow(Library):
    """TensorFlow's eager seed, its global generator, and `tf.random.Generator`."""

    package = "tensorflow"

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        # tf.random.set_seed would also reset the state of traced ops, and a tf.function would
        # then draw the same numbers for every sample.
        context = sys.modules[_CONTEXT].context()
        context._seed = seeds.tensorflow % (2**31 - 1)
        context._rng = random.Random(seeds.tensorflow)
        if GLOBAL_GENERATOR in mentions:
            self.seed_generator(sys.modules[_GENERATORS].get_global_generator(), seeds.tensorflow)

    def set_aside(self) -> Restore:
        context = sys.modules[_CONTEXT].context()
        generators: Any = sys.modules[_GENERATORS]
        seed, rng = context._seed, getattr(context, "_rng", None)
        generator = generators.global_generator
        # Whoever asks for it next gets a new one.
        generators.global_generator = None

        def restore() -> None:
            context._seed, context._rng = seed, rng
            generators.global_generator = generator

        return restore

    def is_generator(self, value: Any) -> bool:
        return is_a(value, "tensorflow", "Generator")

    def seed_generator(self, generator: Any, seed: int) -> None:
        generator.reset_from_seed(seed % 2**63)

    def save_generator(self, generator: Any) -> Restore:
        return functools.partial(generator.state.assign, generator.state.numpy())


_STATE = "keras.src.backend.common.global_state"
_SEEDS = ("global_seed_generator", "global_random_seed")


def _set_seeds(values: dict[str, Any]) -> None:
    # Keras 2 has no such module, and draws from TensorFlow and Python.
    if _STATE in sys.modules:
        for name, value in values.items():
            sys.modules[_STATE].set_global_attribute(name, value)


class Keras(Library):
    """Keras 3: its global seeds, and the `SeedGenerator` that each random layer keeps."""

    package = "keras"
    per_thread = True

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        # With none, Keras seeds itself from Python's generator.
        _set_seeds(dict.fromkeys(_SEEDS))

    def set_aside(self) -> Restore:
        state = sys.modules.get(_STATE)
        values = {name: state.get_global_attribute(name) for name in _SEEDS} if state else {}
        return functools.partial(_set_seeds, values)

    def is_generator(self, value: Any) -> bool:
        return is_a(value, "keras", "SeedGenerator")

    def seed_generator(self, generator: Any, seed: int) -> None:
        generator.state.assign(np.array([seed % 2**31, (seed >> 31) % 2**30]))

    def save_generator(self, generator: Any) -> Restore:
        return functools.partial(generator.state.assign, generator.state.numpy())


class PyTorch(Library):
    """PyTorch's generators for the CPU, from which torchvision, TorchIO and Kornia draw too."""

    package = "torch"

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        # torch.manual_seed would seed the trainer's GPUs too. The CPU's generator takes 32 bits.
        sys.modules["torch"].default_generator.manual_seed(seeds.narrow("torch"))

    def set_aside(self) -> Restore:
        return self.save_generator(sys.modules["torch"].default_generator)

    def is_generator(self, value: Any) -> bool:
        if not is_a(value, "torch", "Generator"):
            return False
        return value is not sys.modules["torch"].default_generator

    def seed_generator(self, generator: Any, seed: int) -> None:
        generator.manual_seed(seed % 2**64)

    def save_generator(self, generator: Any) -> Restore:
        return functools.partial(generator.set_state, generator.get_state())


class OpenCV(HidesItsState):
    """OpenCV's generator, behind `cv2.randn`, `cv2.randu` and `cv2.kmeans`."""

    package = "cv2"
    per_thread = True

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        # It takes a signed int of 32 bits.
        self.set_seed(seeds.narrow("cv2") - 2**31)

    def set_seed(self, seed: int) -> None:
        sys.modules["cv2"].setRNGSeed(seed)

    def draw_seed(self) -> int:
        drawn = np.zeros((1, 1), np.int32)
        sys.modules["cv2"].randu(drawn, 0, 2**31 - 1)
        return int(drawn[0, 0])


class Polars(HidesItsState):
    """Polars's generator, behind `sample` and `shuffle`."""

    package = "polars"

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        self.set_seed(seeds.named("polars") % 2**64)

    def set_seed(self, seed: int) -> None:
        sys.modules["polars"].set_random_seed(seed)

    def draw_seed(self) -> int:
        every_byte = sys.modules["polars"].Series(range(256))
        return int.from_bytes(every_byte.sample(8, with_replacement=True).to_list(), "big")


def unseeded_generators(value: Any) -> list[Any]:
    """Both generators of `value`, if it is a transform that nobody has seeded."""
    if not is_a(value, "albumentations", "BaseCompose", "BasicTransform"):
        return []
    generator = getattr(value, "random_generator", None)
    if generator is None or value.seed is not None:
        return []
    # set_random_state() puts in the user's own generators, and leaves `seed` as it was.
    return [generator, value.py_random] if could_be_the_systems(seed_of(generator)) else []


class Albumentations(SeedsNewObjects):
    """Each transform makes two generators, and ignores the global ones."""

    package = "albumentations"
    method = "set_random_seed"

    def classes(self) -> list[Any]:
        module = sys.modules["albumentations"]
        # Older releases have no such method, and draw from the global generators.
        bases = module.BaseCompose, module.BasicTransform
        return [base for base in bases if hasattr(base, self.method)]

    def seed_object(self, made: Any, seeds: Seeds) -> None:
        # Given a seed, a Compose would hand the same one to all its transforms, and they would
        # all be applied or skipped together.
        made.random_generator = np.random.default_rng(seeds.spare())
        made.py_random = random.Random(seeds.spare())


def _randomizable() -> Any:
    return sys.modules["monai.transforms"].Randomizable


class Monai(Library):
    """The generator that transforms share until a `Compose` gives each its own."""

    package = "monai"

    def seed(self, seeds: Seeds, mentions: frozenset[str]) -> None:
        words = np.frombuffer(seeds.named("monai").to_bytes(16, "little"), "<u4")
        _randomizable().R.seed(words)

    def set_aside(self) -> Restore:
        return NumPy().save_generator(_randomizable().R)


class NewMonaiTransforms(SeedsNewObjects):
    """A `Compose` that is made while the source runs. It seeds its transforms in turn."""

    package = "monai"
    method = "set_random_state"

    def classes(self) -> list[Any]:
        return [_randomizable()]

    def seed_object(self, made: Any, seeds: Seeds) -> None:
        made.R = np.random.RandomState(np.random.MT19937(seeds.spare()))


def seeds_itself(value: Any) -> bool:
    """Grain seeds those of `random_map` from each element's index. They must keep their keys."""
    return is_a(value, "grain", "RngPool")


LIBRARIES: tuple[Library, ...] = (
    Python(),
    NumPy(),
    TensorFlow(),
    Keras(),
    PyTorch(),
    OpenCV(),
    Polars(),
    Albumentations(),
    Monai(),
    NewMonaiTransforms(),
)
