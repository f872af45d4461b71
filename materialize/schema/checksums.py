"""Hashes that never change: FarmHash Fingerprint64, as in `tf.fingerprint`, and SplitMix64."""

import ctypes
from collections.abc import Sequence
from typing import Any

import farmhash
import numpy as np
from numpy.typing import NDArray


def _hash_by_pyfarmhash(data: Any) -> Any:
    return farmhash.fingerprint64(bytes(data))


# The packages cityhash and pyfarmhash both install a module `farmhash`, and the later one wins.
unsigned_fingerprint = getattr(farmhash, "Fingerprint64", _hash_by_pyfarmhash)

# 2**64 over the golden ratio. In the order of their products with it, neighbours are far apart.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# From this size, other threads gain more from running meanwhile than it costs to let them.
LARGE_VALUE_BYTES = 32 << 10
# The C++ function itself, `util::Fingerprint64`. Unlike the module's, a call releases the GIL.
_native = getattr(ctypes.CDLL(farmhash.__file__), "_ZN4util13Fingerprint64EPKcm", None)
if _native:
    _native.argtypes, _native.restype = [ctypes.c_void_p, ctypes.c_size_t], ctypes.c_uint64


def fingerprint(data: bytes | memoryview | NDArray[np.int64]) -> int:
    """The hash as a signed number, which is how a row table holds it."""
    return int((unsigned_fingerprint(data) ^ 2**63) - 2**63)


def fingerprints(values: Sequence[bytes | memoryview | NDArray[np.uint8]]) -> NDArray[np.int64]:
    """`fingerprint` of each, at a fraction of the cost."""
    return np.fromiter(map(unsigned_fingerprint, values), np.uint64, len(values)).view(np.int64)


def row_fingerprints(matrix: NDArray[np.uint8], rows: Sequence[int]) -> NDArray[np.int64]:
    """Of those rows of a C-ordered matrix. Threads work out those of large rows side by side."""
    size = matrix.shape[1]
    if size < LARGE_VALUE_BYTES or not _native:
        return fingerprints([matrix[row] for row in rows])
    assert matrix.flags.c_contiguous and 0 <= min(rows) <= max(rows) < len(matrix)
    first = matrix.ctypes.data
    hashes = [_native(first + row * size, size) for row in rows]
    return np.array(hashes, np.uint64).view(np.int64)


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The last step of SplitMix64, which gives different numbers for different numbers."""
    bits: NDArray[np.uint64] = numbers ^ (numbers >> np.uint64(30))
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
