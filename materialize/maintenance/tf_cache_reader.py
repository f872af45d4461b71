"""Reads the tensor bundle that stock `Dataset.cache(prefix)` writes, a block at a time.

TensorFlow's checkpoint reader holds every key in memory, and its cache reader writes to the
prefix when it finds nothing there.
"""

import bisect
import glob
import io
import os
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from materialize.errors import CacheNotFoundError, CorruptCacheError, SampleError, UsageError
from materialize.schema.fields import DTYPES, numpy_dtype
from materialize.storage.formats import INDEX_MAGIC, masked

_FOOTER_BYTES = 48
_DTYPE_NAMES = {number: name for name, number in DTYPES.items()}
# Field numbers in tensor_bundle.proto's BundleEntryProto.
_DTYPE, _SHAPE, _FILE, _OFFSET, _SIZE, _CRC = range(1, 7)


class TfCacheReader:
    """`samples` elements of `fields` tensors each. Its files are only ever opened to read."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self.index = prefix, f"{prefix}.index"
        if not os.path.isfile(self.index):
            raise _not_found(prefix)
        self._block: tuple[int, dict[bytes, bytes]] = -1, {}
        size = os.path.getsize(self.index)
        footer = _read(self.index, max(size - _FOOTER_BYTES, 0), _FOOTER_BYTES)
        if not footer.endswith(INDEX_MAGIC):
            raise _damaged(self.index, "does not end as an index should")
        handles = io.BytesIO(footer)
        _varint(handles), _varint(handles)  # The meta-index, which a bundle leaves empty.
        blocks = self._entries(handles)
        self._last_keys, self._handles = list(blocks), list(blocks.values())
        last_key = next(reversed(self._block_at(len(blocks) - 1)))
        if not last_key:
            raise UsageError(f"The stock cache at {prefix} has no samples.")
        sample, _, field = last_key.partition(b"_")
        if len(sample) != 7 or not (sample.strip().isdigit() and field.strip().isdigit()):
            raise UsageError(
                f"{self.index} is a checkpoint's, not a cache's. Give the prefix that was passed "
                "to Dataset.cache()."
            )
        self.samples, self.fields = int(sample) + 1, int(field) + 1
        self._field_digits = len(field)
        self._files = dict(_fields(self._block_at(0)[b""]))[1]
        for name in map(self._data_file, range(self._files)):
            if not os.path.isfile(name):
                raise _damaged(name, "is missing")

    def tensor(self, sample: int, field: int) -> Any:
        """Returns a NumPy array that has passed its checksum."""
        key = b"%7d_%*d" % (sample, self._field_digits, field)
        encoded = self._block_at(bisect.bisect_left(self._last_keys, key)).get(key)
        if encoded is None:
            raise _damaged(self.index, f"lacks field {field} of sample {sample}")
        entry = dict(_fields(encoded))
        dtype = _DTYPE_NAMES.get(entry[_DTYPE])
        if dtype is None:
            raise SampleError(
                f"Field {field} of {self._prefix} is ragged, sparse or of another type that cannot "
                "be stored. Read the dataset with TensorFlow, map that field to dense tensors, "
                "and pass it to build()."
            )
        shape = [dict(_fields(size)).get(1, 0) for _, size in _fields(entry.get(_SHAPE, b""))]
        name = self._data_file(entry.get(_FILE, 0))
        data = _read(name, entry.get(_OFFSET, 0), entry.get(_SIZE, 0))
        if dtype == "string":
            flat, crc = _strings(data, int(np.prod(shape)))
        else:
            flat, crc = np.frombuffer(data, numpy_dtype(dtype)), google_crc32c.value(data)
        if masked(crc) != entry.get(_CRC, bytes(4)):
            raise _damaged(name, f"fails its checksum at sample {sample}")
        return flat.reshape(shape)

    def _data_file(self, number: int) -> str:
        return f"{self._prefix}.data-{number:05}-of-{self._files:05}"

    def _block_at(self, number: int) -> dict[bytes, bytes]:
        if self._block[0] != number:
            self._block = number, self._entries(io.BytesIO(self._handles[number]))
        return self._block[1]

    def _entries(self, handle: io.BytesIO) -> dict[bytes, bytes]:
        """Decodes one block of the index, which is in LevelDB's table format."""
        offset, size = _varint(handle), _varint(handle)
        block = _read(self.index, offset, size + 5)
        if masked(google_crc32c.value(block[:-4])) != block[-4:] or block[size]:
            raise _damaged(self.index, "fails its checksum")
        restarts = int.from_bytes(block[size - 4 : size], "little")
        body, entries, key = io.BytesIO(block), {}, b""
        while body.tell() < size - 4 * (restarts + 1):
            shared, unshared, value_size = _varint(body), _varint(body), _varint(body)
            key = key[:shared] + body.read(unshared)
            entries[key] = body.read(value_size)
        return entries


def _not_found(prefix: str) -> CacheNotFoundError:
    if glob.glob(f"{glob.escape(prefix)}_[0-9]*.*"):
        return CacheNotFoundError(
            f"The stock cache at {prefix} is not finished: {prefix}.index is missing. TensorFlow "
            "writes that only once the dataset has been read to its end."
        )
    return CacheNotFoundError(
        f"There is no stock cache at {prefix}: {prefix}.index is missing. Give the prefix that "
        "was passed to Dataset.cache(), without a suffix."
    )


def _damaged(name: str, what: str) -> CorruptCacheError:
    return CorruptCacheError(f"{name} {what}. Restore it from a copy, or build from the source.")


def _read(name: str, offset: int, size: int) -> bytes:
    if offset + size > os.path.getsize(name):
        raise _damaged(name, "is cut short")
    with open(name, "rb") as file:
        file.seek(offset)
        return file.read(size)


def _varint(stream: io.BytesIO) -> int:
    number = shift = 0
    while shift < 63 and (byte := stream.read(1)):
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
        shift += 7
    return number


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The fields of a protocol buffer: ints for varints, and bytes for the rest."""
    stream = io.BytesIO(message)
    while tag := _varint(stream):
        if tag & 7 == 0:
            yield tag >> 3, _varint(stream)
        else:
            yield tag >> 3, stream.read(4 if tag & 7 == 5 else _varint(stream))


def _strings(data: bytes, count: int) -> tuple[Any, int]:
    """A string tensor is its lengths, their checksum and its bytes. Returns it with its CRC."""
    stream = io.BytesIO(data)
    lengths = [_varint(stream) % 2**32 for _ in range(count)]
    crc = google_crc32c.value(struct.pack(f"<{count}I", *lengths))
    crc = google_crc32c.extend(crc, data[stream.tell() :])
    stream.read(4)
    return np.array([stream.read(length) for length in lengths], object), crc
