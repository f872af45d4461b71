"""Memory for batches, which is used again once nothing refers to it.

The allocator often gives a large array fresh pages, and to touch those takes as long as to read it.
"""

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_BYTES, _MOST_BYTES = 1 << 20, 256 << 20
_MOST_SPARE = 4


class Buffers:
    """Threads may share it."""

    def __init__(self) -> None:
        self._spare: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=_MOST_SPARE)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not _LEAST_BYTES <= size <= _MOST_BYTES:
            return np.empty(shape, dtype)
        memory = self._taken(size)
        # Its base is no array, so every view of it, and every tensor, keeps this very one alive.
        array = np.frombuffer(memory.data, dtype)
        weakref.finalize(array, self._spare.append, memory).atexit = False
        return array.reshape(shape)

    def _taken(self, size: int) -> NDArray[np.uint8]:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._spare)):
                memory = self._spare.pop()
                if len(memory) == size:
                    return memory
                self._spare.appendleft(memory)
        return np.empty(size, np.uint8)
