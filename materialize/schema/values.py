"""One field's value to its stored bytes, and back to NumPy.

Numbers are little-endian, in C order. A string is its bytes. An array of strings is their bytes
joined, followed by their lengths as int64. A codec starts from those bytes, or from the array.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.limits import MAX_SAMPLE_BYTES
from materialize.schema import compression
from materialize.schema.checksums import fingerprint
from materialize.schema.codecs import Codec, codec_named, from_levels, to_float16, to_levels
from materialize.schema.fields import Field, numpy_dtype
from materialize.schema.tree import Unstorable

_MASK_WARNING = (
    "looks like a mask: it holds only a few distinct values. JPEG blurs their edges into values "
    "that mean other classes, or none. Give it png or zlib, which are exact and small on masks."
)


class StoredValue(NamedTuple):
    data: bytes
    # Its columns of the row table: see `Field.extent_columns`.
    extent: tuple[int, ...]
    # Its size without the codec.
    raw_size: int
    warning: str = ""


def encode_value(field: Field, array: NDArray[Any]) -> StoredValue:
    """Raises `Unstorable` if the field's codec cannot hold the array."""
    if not field.codec:
        raw = _raw_bytes(array)
        return StoredValue(raw, array.shape, len(raw))
    codec = codec_named(field.codec)
    codec.check_fit(field.dtype, array.shape)
    if codec.kind in ("zlib", "zstd"):
        raw = _raw_bytes(array)
        data = compression.to_zlib(raw) if codec.kind == "zlib" else compression.to_zstd(raw)
        extent = (*array.shape, len(raw)) if field.dtype == "string" else array.shape
        return StoredValue(data, extent, len(raw))
    if codec.kind == "float16":
        return StoredValue(to_float16(array).tobytes(), array.shape, array.nbytes)

    integers = to_levels(codec, array) if codec.bounds else array
    if codec.kind == "uint8":
        return StoredValue(integers.tobytes(), array.shape, array.nbytes)
    is_mask = codec.kind == "jpeg" and compression.looks_like_a_mask(integers)
    data = compression.to_images(codec, integers)
    return StoredValue(data, array.shape, array.nbytes, _MASK_WARNING if is_mask else "")


def decode(field: Field, extent: Sequence[int], data: bytes | memoryview) -> Any:
    """Returns what `Dataset.as_numpy_iterator` would: an array, a NumPy scalar or bytes.

    Raises `ValueError` if the bytes, the extent and the field disagree.
    """
    try:
        return decode_array(field, extent, data)[()]
    except (OverflowError, struct.error, Unstorable) as error:
        raise ValueError(error) from None


def decode_array(field: Field, extent: Sequence[int], data: bytes | memoryview) -> NDArray[Any]:
    shape = tuple(int(size) for size in extent[: len(field.shape)])
    if not field.codec:
        return _from_raw_bytes(field.dtype, shape, data)
    codec = codec_named(field.codec)
    size = _stated_size(field, codec, shape, extent)
    if codec.kind == "zlib":
        return _from_raw_bytes(field.dtype, shape, compression.from_zlib(data, size))
    if codec.kind == "zstd":
        return _from_raw_bytes(field.dtype, shape, compression.from_zstd(data, size))
    if codec.is_image:
        dtype = numpy_dtype("uint8" if codec.bounds else field.dtype)
        return widen(field, compression.from_images(codec, data, shape, dtype))
    return widen(field, np.frombuffer(data, field.stored.dtype).reshape(shape))


def widen(field: Field, stored: NDArray[Any]) -> NDArray[Any]:
    """Gives levels or float16 numbers, of one value or of many, the field's own dtype again."""
    codec, dtype = codec_named(field.codec), numpy_dtype(field.dtype)
    if codec.bounds:
        return from_levels(codec, stored, dtype)
    return stored.astype(dtype) if codec.kind == "float16" else stored


def _stated_size(field: Field, codec: Codec, shape: tuple[int, ...], extent: Sequence[int]) -> int:
    """The decoded bytes that a row of the table claims, if a build could have written that row."""
    pairs = zip(field.shape, shape, strict=True)
    if any(size < 0 or declared not in (None, size) for declared, size in pairs):
        raise ValueError(f"no value of {field} has the shape {shape}")
    codec.check_fit(field.dtype, shape)
    if field.dtype == "string":
        size = int(extent[-1])
    else:
        size = math.prod(shape) * numpy_dtype(field.dtype).itemsize
    if not 0 <= size <= MAX_SAMPLE_BYTES:
        raise ValueError(f"no value has {size} bytes")
    return size


def raw_check(array: NDArray[Any]) -> int:
    """The checksum that the value has without a codec."""
    return fingerprint(_raw_bytes(array))


def _raw_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    strings = list(array.flat)
    if array.ndim:
        strings.append(np.array([len(item) for item in strings], "<i8").tobytes())
    return b"".join(strings)


def _from_raw_bytes(dtype: str, shape: tuple[int, ...], data: bytes | memoryview) -> NDArray[Any]:
    if dtype == "string":
        return np.array(split_strings(data, shape), object).reshape(shape)
    return np.frombuffer(data, numpy_dtype(dtype)).copy().reshape(shape)


def split_strings(data: bytes | memoryview, shape: Sequence[int]) -> list[bytes]:
    if not shape:
        return [bytes(data)]
    count = math.prod(shape)
    ends = np.frombuffer(data, "<i8", count, len(data) - 8 * count).cumsum().tolist()
    return [bytes(data[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
