"""Seeds every random generator that a source may draw from, and puts the caller's back."""

import contextlib
import hashlib
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from materialize.sources import private

_TF_CONTEXT = "tensorflow.python.eager.context"
_TF_GENERATORS = "tensorflow.python.ops.stateful_random_ops"
_KERAS_STATE = "keras.src.backend.common.global_state"
_KERAS_SEEDS = ("global_seed_generator", "global_random_seed")
# Names in a source's code that say which generators will come to exist as it runs.
LAZY_LIBRARIES = ("tensorflow", "keras")
TF_GLOBAL_GENERATOR = "get_global_generator"


class Seeder:
    """`rng` is the generator that a source's `rng` parameter gets. It is reseeded in place."""

    def __init__(self, seed: int, mentions: frozenset[str], modules: frozenset[str]) -> None:
        self._seed, self._modules = seed, modules
        self.private: list[Any] = []
        self._undo = contextlib.ExitStack()
        self.rng = np.random.default_rng(seed)
        self._uses_tf_generator = TF_GLOBAL_GENERATOR in mentions
        for library in mentions.intersection(LAZY_LIBRARIES):
            with contextlib.suppress(ImportError):
                importlib.import_module(library)
        if "tensorflow" in mentions and _TF_CONTEXT in sys.modules:
            # Clears cached ops: one that ran with the same seeds would go on where it stopped.
            sys.modules[_TF_CONTEXT].context()._set_global_seed(0)

    def remember(self, *roots: Any) -> list[Any]:
        """Notes the state of the generators that these objects keep, for `hand_back`."""
        found = private.private_generators(roots, self._modules)
        found = [generator for generator in found if generator is not self.rng]
        for generator in found:
            self._undo.callback(private.restorer(generator))
        return found

    def take_over(self, *roots: Any) -> None:
        """From now on, seeds those generators too."""
        self.private = self.remember(*roots)

    def hand_back(self) -> None:
        self._undo.close()
        self.private = []

    def reseed(self, purpose: str, index: int = 0) -> None:
        # Wide seeds: with 32 bits, two of 100,000 samples would probably be copies.
        digest = hashlib.blake2b(f"{self._seed} {purpose} {index}".encode()).digest()
        python, state, tensorflow = (int.from_bytes(digest[i : i + 16], "big") for i in (0, 16, 32))
        random.seed(python)
        np.random.seed(np.frombuffer(digest[48:], "<u4"))
        self.rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": state, "inc": python | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        for number, generator in enumerate(self.private):
            own = hashlib.blake2b(b"%d %b" % (number, digest), digest_size=16).digest()
            private.reseed(generator, int.from_bytes(own, "big"))
        if context := sys.modules.get(_TF_CONTEXT):
            # tf.random.set_seed would also reset the state of traced ops, and a tf.function
            # would then draw the same numbers for every sample.
            eager = context.context()
            eager._seed, eager._rng = tensorflow % (2**31 - 1), random.Random(tensorflow)
            if self._uses_tf_generator:
                shared = sys.modules[_TF_GENERATORS].get_global_generator()
                shared.reset_from_seed(tensorflow % 2**63)
        if keras := sys.modules.get(_KERAS_STATE):
            # Keras then seeds itself from Python's generator.
            for name in _KERAS_SEEDS:
                keras.set_global_attribute(name, None)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    seed, rng, generator = None, None, None
    if context := sys.modules.get(_TF_CONTEXT):
        seed, rng = context.context()._seed, getattr(context.context(), "_rng", None)
        generators: Any = sys.modules[_TF_GENERATORS]
        generator, generators.global_generator = generators.global_generator, None
    keras = sys.modules.get(_KERAS_STATE)
    keras_seeds = [keras and keras.get_global_attribute(name) for name in _KERAS_SEEDS]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if context := sys.modules.get(_TF_CONTEXT):
            context.context()._seed, context.context()._rng = seed, rng
            generators = sys.modules[_TF_GENERATORS]
            generators.global_generator = generator
        if keras := sys.modules.get(_KERAS_STATE):
            for name, value in zip(_KERAS_SEEDS, keras_seeds, strict=True):
                keras.set_global_attribute(name, value)
