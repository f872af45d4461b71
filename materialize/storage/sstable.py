"""Writes the sorted table that is a tensor bundle's `.index` file (LevelDB's table format).

TensorFlow's own writer takes every tensor as an op input, which costs a minute and a gigabyte
for 100,000 small samples.
"""

import struct
from typing import IO

import google_crc32c

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_ENTRIES_PER_BLOCK = 512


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


class TableWriter:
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
        self._file.write(handles.ljust(40, b"\0") + _MAGIC)

    def _end_block(self) -> None:
        self._index.append(_entry(self._last_key, self._write_block(self._entries)))
        self._entries = []

    def _write_block(self, entries: list[bytes]) -> bytes:
        """Writes entries with one restart point and no compression. Returns their handle."""
        body = b"".join(entries) + struct.pack("<II", 0, 1)
        handle = varint(self._file.tell()) + varint(len(body))
        self._file.write(body + b"\0" + masked(google_crc32c.value(body + b"\0")))
        return handle
