"""The stated limits, and the check that every whole-number argument goes through."""

import contextlib
import operator
import re
from typing import Any

import humanfriendly

from materialize.errors import UsageError

MAX_SAMPLES = 10**11
MAX_INPUTS = 10**6
MAX_SAMPLE_BYTES = 2**30
MAX_FIELDS = 256
MAX_NESTING = 16
MAX_RANK = 16
MAX_MANIFEST_BYTES = 256 << 20
# Twice the samples at which a shard closes, since one that an update has kept may be fuller.
MAX_SHARD_ROWS = 2**23
MAX_FILE_BYTES = 2**43
MAX_PACKS = 10**7
MAX_PACKS_OF_SHARD = 2**16
# A batch's samples are numbered within the low bits of a cursor (see storage.table).
BATCH_BITS = 24


def whole_number(name: str, value: Any, low: int, high: int = MAX_SAMPLES) -> int:
    """Returns `value` as an int, or refuses it by `name`."""
    number = None if isinstance(value, bool) else as_index(value)
    if number is None:
        raise UsageError(f"{name} must be a whole number, got {value!r}.")
    if not low <= number <= high:
        raise UsageError(f"{name} must be from {low} to {high:,}, got {number:,}.")
    return number


def size_in_bytes(name: str, size: int | str) -> int:
    if isinstance(size, str):
        with contextlib.suppress(humanfriendly.InvalidSize, ValueError):
            # humanfriendly would read any word that begins like a unit, such as "5 months".
            if re.fullmatch(r"\s*[\d.]+\s*([kmgt]i?)?b?\s*", size, re.IGNORECASE):
                return whole_number(name, humanfriendly.parse_size(size), 0, 2**62)
        raise UsageError(f"{name} must be a size such as 1000000 or '1.5GB', got {size!r}.")
    return whole_number(name, size, 0, 2**62)


def as_index(value: Any) -> int | None:
    """None unless it is one whole number. Arrays have an `__index__` too, which may raise."""
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        return operator.index(value)
    return None


def is_flag(value: Any) -> bool:
    # Arrays and tensors refuse to be one truth value, and each library has its own error.
    with contextlib.suppress(Exception):
        return value in (True, False)
    return False


def flag(name: str, value: Any) -> bool:
    """Refuses values such as "false" or 1024, which are true by accident."""
    if not is_flag(value):
        raise UsageError(f"{name} must be True or False, got {value!r}.")
    return bool(value)
