"""A source that uses much of the language. Its key is pinned in test_key.py."""

import collections
import dataclasses
import enum
import functools
import pathlib
import re
import typing

import numpy as np

DATA = pathlib.Path(__file__).parent / "slides"
TAGS = {"tumour", "stroma", "fat"}
PATTERN = re.compile("a+")
TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)
COUNTS = collections.defaultdict(int, a=1)


class Stain(enum.Enum):
    DAB = 1
    EOSIN = 2


class Box(typing.NamedTuple):
    x: int
    y: int = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int = 8
    stains: list = dataclasses.field(default_factory=lambda: [Stain.DAB])

    @property
    def area(self):
        return self.size**2


def twice(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@twice
@functools.lru_cache
def shift(value):
    try:
        return value + len(f"{value!r:>{4}} é{value:03d}" "tail")  # fmt: skip
    except TypeError:
        return -1


low, high = (lambda v: v - 1), (lambda v: v + 1)


def crops(rng, settings=Settings(), *, box=Box(1)):  # noqa: B008
    names = [tag.upper() for tag in sorted(TAGS) if not PATTERN.match(tag)]
    while True:
        match box:
            case Box(x=1):
                extra = sum(low(n) for n in range(3)) + high(COUNTS["a"])
            case _:
                extra = 0
        yield TABLE * rng.random(), shift(settings.area) + extra, names, DATA.name
