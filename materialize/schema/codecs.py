"""The codecs' names, such as `jpeg:90@0..1`, and which fields each can hold.

Some keep floats in fewer bits: as float16, or as 256 levels of a declared range.
"""

import functools
import math
import numbers
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.schema.tree import Unstorable

FLOATS = ("float16", "bfloat16", "float32", "float64")
CHOICES = (
    "zlib, zstd, png, jpeg, jpeg:QUALITY, float16, uint8@LOW..HIGH, png@LOW..HIGH and "
    "jpeg:QUALITY@LOW..HIGH"
)
# The shape of `[]`, which says nothing of the dtype and rank that its field will have.
BLANK = (0,)
_DEFAULT_QUALITY = 90
_IMAGE_DTYPES = {"png": ("uint8", "uint16", "int16"), "jpeg": ("uint8",)}
IMAGE_CHANNELS = {"png": (1, 2, 3, 4), "jpeg": (1, 3)}
# An array with up to this many in its last dimension may be one image with a band for each.
_MOST_LAST_BANDS = 16

_NUMBER = r"[-+]?\d{1,40}(?:\.\d{1,40})?(?:e[-+]?\d{1,3})?"
_SPELLING = re.compile(
    r"(?P<kind>zlib|zstd|png|jpeg|float16|uint8)(?::(?P<quality>\d{1,9}))?"
    rf"(?:@(?P<low>{_NUMBER})\.\.(?P<high>{_NUMBER}))?"
)

_TOP_LEVEL = 255
# TensorFlow turns the very smallest floats to zero, and NumPy does not.
_SMALLEST_STEP = 1e-20


class Codec(NamedTuple):
    kind: str
    quality: int | None = None
    # The range of floats that is kept as 256 levels.
    bounds: tuple[float, float] | None = None

    def __str__(self) -> str:
        """The one spelling that manifests and keys hold."""
        text = self.kind
        if self.quality:
            text += f":{self.quality}"
        if self.bounds:
            text += "@" + "..".join(repr(bound).removesuffix(".0") for bound in self.bounds)
        return text

    @property
    def is_exact(self) -> bool:
        return self.kind in ("zlib", "zstd", "png") and not self.bounds

    @property
    def is_image(self) -> bool:
        return self.kind in ("png", "jpeg")

    @property
    def compresses(self) -> bool:
        """Whether it stores opaque bytes. The others store an array of a narrower dtype."""
        return self.kind not in ("float16", "uint8")

    def check_fit(self, dtype: str, shape: tuple[int | None, ...]) -> None:
        """Raises `Unstorable` unless this codec can hold such a field."""
        is_image = self.is_image and shape != BLANK
        if self.bounds or self.kind == "float16":
            if dtype not in FLOATS:
                raise Unstorable(f"is {dtype}, and {self} is for floats. Use zlib for it.")
        elif is_image and dtype not in _IMAGE_DTYPES[self.kind]:
            remedy = "Use png." if dtype in _IMAGE_DTYPES["png"] else "Use zlib."
            if dtype in FLOATS:
                remedy = f"Give its range, as in {self}@0..1."
            dtypes = " or ".join(_IMAGE_DTYPES[self.kind])
            raise Unstorable(f"is {dtype}, and {self} is for {dtypes} images. {remedy}")
        if is_image and len(shape) < 2:
            raise Unstorable(
                f"has shape {shape}, and {self} is for images, clips and volumes. Use zlib for it."
            )

    def holds_one_image(self, shape: tuple[int | None, ...]) -> bool:
        """Whether each value of this shape is sure to be one image, with its channels last."""
        return len(shape) == 2 or (len(shape) == 3 and shape[2] in IMAGE_CHANNELS[self.kind])


class Frames(NamedTuple):
    """How an array is cut into images. In a graph, each of these has an entry for each array."""

    images: Any
    height: Any
    width: Any
    channels: Any
    # Seen as matrices of this size, the array is transposed first.
    rows: Any = 1
    columns: Any = 1


def frames_of(
    kind: str,
    shape: Sequence[Any],
    where: Callable[[Any, Any, Any], Any] = lambda condition, yes, no: yes if condition else no,
) -> Frames:
    """The rule is part of the format. With a graph's `where`, the sizes may be tensors."""
    if len(shape) == 2:
        return Frames(1, shape[0], shape[1], 1)
    # Only a blank has one dimension, and it has no frames.
    *leading, a, b, c = shape if len(shape) > 1 else [*shape] * 3
    outer = math.prod(leading)
    has_channels_last = functools.reduce(operator.or_, (c == n for n in IMAGE_CHANNELS[kind]))
    has_bands_last = (c <= _MOST_LAST_BANDS) & (c < a) & (c < b)
    frames = Frames(outer * a, b, c, 1)
    # A later one goes before an earlier one.
    for applies, other in (
        (has_bands_last, Frames(outer * c, a, b, 1, rows=a * b, columns=c)),
        (a == 3, Frames(outer, b, c, 3, rows=3, columns=b * c)),
        (has_channels_last, Frames(outer, a, b, c)),
    ):
        frames = Frames(*(where(applies, yes, no) for yes, no in zip(other, frames, strict=True)))
    return frames


@functools.lru_cache(1024)
def codec_named(text: str) -> Codec:
    """Raises `UsageError` if there is no such codec."""
    parts = _SPELLING.fullmatch(text.strip().lower())
    if parts is None:
        raise UsageError(f"There is no codec {text!r}. The codecs are {CHOICES}.")
    kind = parts["kind"]

    quality = None
    if kind == "jpeg":
        quality = int(parts["quality"] or _DEFAULT_QUALITY)
        if not 1 <= quality <= 100:
            raise UsageError(f"The quality in {text!r} must be from 1 to 100.")
    elif parts["quality"]:
        raise UsageError(f"Only jpeg takes a quality, got {text!r}. Write {kind!r}.")

    if parts["low"] is None:
        if kind == "uint8":
            raise UsageError("The codec uint8 needs the range of the floats, as in 'uint8@0..1'.")
        return Codec(kind, quality)
    if kind not in ("uint8", "png", "jpeg"):
        raise UsageError(f"Only uint8, png and jpeg take a range, got {text!r}.")
    # Adding zero turns -0.0 into 0.0, so that one range has one spelling.
    low, high = float(parts["low"]) + 0.0, float(parts["high"]) + 0.0
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"The range in {text!r} must go from a finite number to a higher one.")
    return Codec(kind, quality, (low, high))


def parse_codecs(codecs: Any) -> dict[str, str]:
    """Checks a user's `codecs=`. Returns each field's name with its codec's one spelling."""
    if codecs is None:
        return {}
    if not isinstance(codecs, Mapping):
        raise UsageError(
            f"codecs must be a dict such as {{'image': 'jpeg:90'}}, got {codecs!r}. "
            "A tuple's fields are 0, 1 and so on, and a bare sample is 'value'."
        )
    parsed = {}
    for name, text in codecs.items():
        if isinstance(name, bool) or not isinstance(name, str | numbers.Integral):
            raise UsageError(f"codecs names a field by text or by number, got {name!r}.")
        if not isinstance(text, str):
            raise UsageError(f"The codec of {name!r} must be text, got {text!r}. Use {CHOICES}.")
        if str(name) in parsed:
            raise UsageError(f"codecs names field {name!r} twice. Give it one codec.")
        parsed[str(name)] = str(codec_named(text))
    return dict(sorted(parsed.items()))


def lossy_ingredients(codecs: Mapping[str, str]) -> dict[str, str]:
    """What these codecs add to a key. Exact ones change no sample, and so add nothing."""
    return {
        f"the codec of field {name!a}": text
        for name, text in codecs.items()
        if not codec_named(text).is_exact
    }


class Levels(NamedTuple):
    """Level `i` stands for `i * step + low`, worked out in the dtype of these numbers."""

    low: np.floating[Any]
    high: np.floating[Any]
    step: np.floating[Any]


@functools.lru_cache(1024)
def levels_of(codec: Codec, dtype: np.dtype[Any]) -> Levels:
    """Raises `Unstorable` if `dtype` cannot span the codec's range."""
    working = np.float64 if dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        # Rounded as the values are, or float32(0.1) would lie outside 0..0.1.
        low, high = np.array(codec.bounds).astype(dtype).astype(working)
        step = (high - low) / working(_TOP_LEVEL)
        if not _SMALLEST_STEP < step < np.inf:
            raise Unstorable(
                f"is {dtype.name}, for which the range of {codec} is too narrow or too wide. "
                "Scale the values to an ordinary range."
            )
        # No rounding may carry the top level out of the range.
        while working(_TOP_LEVEL) * step + low > high:
            step = np.nextafter(step, working(0))
    return Levels(low, high, step)


def to_levels(codec: Codec, array: NDArray[Any]) -> NDArray[np.uint8]:
    levels = levels_of(codec, array.dtype)
    # Flat, because arithmetic on an array of no dimensions gives a scalar.
    values = array.astype(levels.step.dtype).reshape(-1)
    if values.size and not levels.low <= values.min() <= values.max() <= levels.high:
        raise Unstorable(
            f"has values from {values.min()!s} to {values.max()!s}, outside the range of {codec}. "
            "Declare a wider range, or clip the values in the source."
        )
    values -= levels.low
    values /= levels.step
    return np.rint(values, out=values).astype(np.uint8).reshape(array.shape)


def from_levels(codec: Codec, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    levels = levels_of(codec, dtype)
    values = array.astype(levels.step.dtype)
    values *= levels.step
    if levels.low:
        values += levels.low
    return values.astype(dtype, copy=False)


def to_float16(array: NDArray[Any]) -> NDArray[np.float16]:
    with np.errstate(all="ignore"):
        narrow = array.astype(np.float16)
        overflowed = np.isinf(narrow) & np.isfinite(array)
    if overflowed.any():
        raise Unstorable(
            f"holds {array[overflowed][0]!s}, and float16 ends at 65504. "
            "Scale the values down, or use zlib."
        )
    return narrow
