"""The one way in which a local file appears: whole, under its final name, or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import google_crc32c

TEMPORARY = "materialize-tmp-"
# Files of samples are padded to a multiple of this, so that they can be mapped as whole lines.
LINE = 64
COPY_BYTES = 1 << 20


def temporary_name() -> str:
    return TEMPORARY + uuid.uuid4().hex


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` when the block ends without an error."""
    temporary = path.with_name(temporary_name())
    try:
        with temporary.open("wb") as file:
            yield file
        if durable:
            sync(temporary)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync(path.parent)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def checksum(file: IO[bytes]) -> int:
    """The CRC-32C of the rest of a file."""
    value = 0
    while piece := file.read(COPY_BYTES):
        value = google_crc32c.extend(value, piece)
    return value
