"""Writes a shard's values in either format. Reading needs neither: it goes by the row table."""

import contextlib
import functools
import math
import struct
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np

from materialize.schema.fields import DTYPES, Schema, numpy_dtype
from materialize.schema.values import split_strings
from materialize.storage.block import RowGroup
from materialize.storage.files import Appender
from materialize.storage.table import SHAPE, SIZE, Columns, Table

INDEX_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_ENTRIES_PER_BLOCK = 512
_STORED_AS = {"string": "uint8", "bfloat16": "uint16"}


@functools.lru_cache(1024)
def _entry_head(dtype: str, shape: tuple[int, ...], file_number: int) -> bytes:
    """The start of a BundleEntryProto: its dtype, shape and shard_id."""
    dims = b"".join(b"\x12%c\x08%b" % (len(varint(size)) + 1, varint(size)) for size in shape)
    return b"\x08%c\x12%b%b\x18%b" % (DTYPES[dtype], varint(len(dims)), dims, varint(file_number))


class TfWriter(contextlib.ExitStack):
    """A stock TF cache: a tensor bundle with one data file for each field."""

    def __init__(self, prefix: Path, schema: Schema) -> None:
        super().__init__()
        count = len(schema.fields)
        self.field_suffixes = [f".data-{index:05}-of-{count:05}" for index in range(count)]
        self.unpadded_suffixes = [".index"]
        self._prefix, self._schema, self._columns = prefix, schema, Columns(schema)
        self._key_ends = [b"_%*d" % (len(str(count - 1)), index) for index in range(count)]
        self._rows = 0

    def start(self, rows: int, sizes: list[int]) -> None:
        index, *files = (
            self.enter_context(self._prefix.with_suffix(suffix).open("wb"))
            for suffix in self.unpadded_suffixes + self.field_suffixes
        )
        self._files = [Appender(file) for file in files]
        self._index = _IndexWriter(index)
        # A BundleHeaderProto: the number of data files, and version 1.
        self._index.add(b"", b"\x08%b\x1a\x02\x08\x01" % varint(len(self._files)))

    def write(self, group: RowGroup) -> Table:
        fields = [self._write_field(index, group) for index in range(len(self._files))]
        for entries in zip(*(entries for _, entries in fields), strict=True):
            key = b"%7d" % self._rows
            for key_end, entry in zip(self._key_ends, entries, strict=True):
                self._index.add(key + key_end, entry)
            self._rows += 1
        return np.array([starts for starts, _ in fields]).T

    def _write_field(self, index: int, group: RowGroup) -> tuple[list[int], list[bytes]]:
        file, field = self._files[index], self._schema.fields[index]
        shapes: list[list[int]]
        if field.is_compressed:
            dtype, shapes = "string", [[]] * len(group.table)
        else:
            dtype = field.stored.dtype
            shapes = group.table[:, self._columns.of[index]][:, SHAPE:].tolist()
        starts, entries = [], []
        # Most fields have one shape, and so one size.
        described: dict[tuple[int, ...], tuple[bytes, bytes]] = {}
        for value, shape in zip(group.values[index], shapes, strict=True):
            offset, size = file.end, len(value)
            if dtype == "string":
                lengths, size, crc = _string_tensor(split_strings(value, shape))
                file.append(lengths)
            else:
                crc = google_crc32c.value(np.frombuffer(value, np.uint8))
            starts.append(file.end)
            file.append(value)
            if (known := described.get(key := (size, *shape))) is None:
                known = described[key] = _entry_head(dtype, tuple(shape), index), varint(size)
            entries.append(
                b"%b\x20%b\x28%b\x35%b" % (known[0], varint(offset), known[1], masked(crc))
            )
        return starts, entries

    def finish(self) -> None:
        self._index.finish()
        for file in self._files:
            file.flush()


def _string_tensor(strings: list[bytes]) -> tuple[bytes, int, int]:
    """What a bundle puts before the bytes of a string tensor, and the tensor's size and CRC."""
    lengths = [len(string) for string in strings]
    crc = google_crc32c.value(struct.pack(f"<{len(lengths)}I", *lengths))
    head = b"".join(map(varint, lengths)) + masked(crc)
    return (
        head,
        len(head) + sum(lengths),
        functools.reduce(google_crc32c.extend, [masked(crc), *strings], crc),
    )


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def masked(crc: int) -> bytes:
    """A CRC-32C in the rotated form that TensorFlow stores."""
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _entry(key: bytes, value: bytes) -> bytes:
    # The leading zero says that no part of the key is shared with the one before.
    return b"\0%c%b%b%b" % (len(key), varint(len(value)), key, value)


class _IndexWriter:
    """The sorted table that is a tensor bundle's `.index` file, in LevelDB's format.

    TensorFlow's own writer takes every tensor as an op input, which costs a minute and a gigabyte
    for 100,000 small samples.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: list[bytes] = []
        self._index: list[bytes] = []
        self._last_key = b""

    def add(self, key: bytes, value: bytes) -> None:
        """Keys are shorter than 128 bytes and come in rising order."""
        if len(self._entries) == _ENTRIES_PER_BLOCK:
            self._end_block()
        self._entries.append(_entry(key, value))
        self._last_key = key

    def finish(self) -> None:
        self._end_block()
        handles = self._write_block([]) + self._write_block(self._index)
        self._file.write(handles.ljust(40, b"\0") + INDEX_MAGIC)

    def _end_block(self) -> None:
        self._index.append(_entry(self._last_key, self._write_block(self._entries)))
        self._entries = []

    def _write_block(self, entries: list[bytes]) -> bytes:
        """Writes entries with one restart point and no compression. Returns their handle."""
        body = b"".join(entries) + struct.pack("<II", 0, 1)
        handle = varint(self._file.tell()) + varint(len(body))
        self._file.write(body + b"\0" + masked(google_crc32c.value(body + b"\0")))
        return handle


class Hdf5Writer(contextlib.ExitStack):
    """One HDF5 file, with a contiguous dataset named after each field.

    A field whose samples differ in size is flat. Beside it, `NAME.%offsets` says where each sample
    starts and ends, and `NAME.%shapes` gives its shape; no field can have such a name.
    A compressed field is flat bytes, and its shapes are those of the decoded values.
    """

    def __init__(self, prefix: Path, schema: Schema) -> None:
        super().__init__()
        self.field_suffixes = [".h5"] * len(schema.fields)
        self.unpadded_suffixes: list[str] = []
        self._path, self._schema = prefix.with_suffix(".h5"), schema
        self._columns = Columns(schema)
        stored = [field.stored.dtype for field in schema.fields]
        self._dtypes = [numpy_dtype(_STORED_AS.get(dtype, dtype)) for dtype in stored]
        self._names = schema.tree.names()
        self._origins: dict[str, int] = {}

    def start(self, rows: int, sizes: list[int]) -> None:
        fields = zip(self._names, self._schema.fields, self._dtypes, sizes, strict=True)
        for name, field, dtype, size in fields:
            if field.dtype == "string" or field.varies or field.is_compressed:
                self._allocate(name, (size // dtype.itemsize,), dtype, field.dtype, field.codec)
                self._allocate(f"{name}.%offsets", (rows + 1,), np.dtype("i8"), "int64")
                self._allocate(f"{name}.%shapes", (rows, len(field.shape)), np.dtype("i8"), "int64")
            else:
                self._allocate(name, (rows, *field.shape), dtype, field.dtype, field.codec)
        file = self.enter_context(self._path.open("r+b"))
        self._datasets = {name: Appender(file, origin) for name, origin in self._origins.items()}
        for name in self._names:
            if offsets := self._datasets.get(f"{name}.%offsets"):
                offsets.append(bytes(8))

    def _allocate(
        self, name: str, shape: Any, dtype: np.dtype[Any], label: str, codec: str = ""
    ) -> None:
        """Reserves a dataset at a multiple of its row size, so that a map can index its rows."""
        import h5py

        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        # Alignment is fixed when a file is opened, and differs by field.
        with h5py.File(
            self._path,
            "a",
            locking=False,
            alignment_threshold=max(math.prod(shape) * dtype.itemsize, 1),
            alignment_interval=max(math.prod(shape[1:]) * dtype.itemsize, 1),
            meta_block_size=1,
        ) as file:
            dataset = file.create_dataset(name, shape, dtype, dcpl=layout, track_times=False)
            dataset.attrs["dtype"] = np.bytes_(label)
            if codec:
                dataset.attrs["codec"] = np.bytes_(codec)
            self._origins[name] = dataset.id.get_offset() or 0

    def write(self, group: RowGroup) -> Table:
        starts = []
        for index, name in enumerate(self._names):
            entries, dataset = group.table[:, self._columns.of[index]], self._datasets[name]
            ends = dataset.end + entries[:, SIZE].cumsum()
            starts.append(ends - entries[:, SIZE])
            for value in group.values[index]:
                dataset.append(value)
            if offsets := self._datasets.get(f"{name}.%offsets"):
                items = (ends - self._origins[name]) // self._dtypes[index].itemsize
                offsets.append(items.tobytes())
                rank = len(self._schema.fields[index].shape)
                self._datasets[f"{name}.%shapes"].append(entries[:, SHAPE : SHAPE + rank].tobytes())
        return np.array(starts).T

    def finish(self) -> None:
        for dataset in self._datasets.values():
            dataset.flush()
