"""FarmHash Fingerprint64, the checksum that `tf.fingerprint` can work out in a graph."""

from collections.abc import Sequence
from typing import Any

import farmhash
import numpy as np
from numpy.typing import NDArray


def _hash_by_pyfarmhash(data: Any) -> Any:
    return farmhash.fingerprint64(bytes(data))


# The packages cityhash and pyfarmhash both install a module `farmhash`, and the later one wins.
unsigned_fingerprint = getattr(farmhash, "Fingerprint64", _hash_by_pyfarmhash)


def fingerprint(data: bytes | memoryview | NDArray[np.int64]) -> int:
    """The hash as a signed number, which is how a row table holds it."""
    return int((unsigned_fingerprint(data) ^ 2**63) - 2**63)


def fingerprints(values: Sequence[bytes | memoryview]) -> NDArray[np.int64]:
    """`fingerprint` of each, at a fraction of the cost."""
    return np.fromiter(map(unsigned_fingerprint, values), np.uint64, len(values)).view(np.int64)
