"""Notices a source asking the system for randomness, as an unseeded generator does."""

import contextlib
import os
import random
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from materialize.sources.seeding import between_turns

# NumPy, `secrets` and `random.SystemRandom` call the second of these, and `uuid` the first.
_WAYS_TO_ASK = ((os, "urandom"), (random, "_urandom"))


@dataclass
class EntropyUse:
    seen: bool = False


@contextlib.contextmanager
def watching_entropy() -> Iterator[EntropyUse]:
    """It is only a hint: a temporary file's name takes some too, and native code is not seen."""
    use, thread = EntropyUse(), threading.get_ident()
    # No other thread may then put the functions back in the wrong order.
    with between_turns(), contextlib.ExitStack() as undo:
        real = os.urandom

        def urandom(size: int, /) -> bytes:
            if threading.get_ident() == thread:
                use.seen = True
            return real(size)

        real_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            # With no seed, it asks the system from native code.
            if a is None and threading.get_ident() == thread:
                use.seen = True
            real_seed(generator, a, version)

        undo.callback(setattr, random.Random, "seed", real_seed)
        random.Random.seed = seed  # type: ignore[assignment, method-assign]
        for module, name in _WAYS_TO_ASK:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, urandom)
        yield use
