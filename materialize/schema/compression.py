"""The codecs zlib, zstd, png and jpeg. No decoder makes more bytes than it was told to expect.

TensorFlow's zlib op has no such bound, and a forged stream can grow a thousandfold. So a stream
is written in segments that inflate on their own, and is followed by each one's size as a uint16.
The graph checks one segment before it inflates the next. Any other zlib reader sees one ordinary
stream, and ignores what follows it.

An image is an ordinary file. It states its dimensions at a fixed place, so that a reader can
compare them with the row table's before a decoder allocates anything. reading/codecs.py makes the
same checks in the graph. A clip or a volume is a file for each frame, end to end, followed by the
size of each but the last as a uint32.
"""

import io
import itertools
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.schema.codecs import Codec, Frames, frames_of
from materialize.schema.tree import Unstorable

SEGMENT_BYTES = 32 << 10
ZLIB_HEADER = b"\x78\x5e"
# Higher levels take several times as long on floats and noise, for a few percent.
_ZLIB_LEVEL = 4

# The most that TensorFlow's decoders take.
_MAX_SIDE = {"png": 1_000_000, "jpeg": 65_500}
_MAX_BYTES = 2**29

PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
# A PNG's colour type, by its number of channels.
PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
# Where the compressed rows begin, and how many bytes follow them.
PNG_ROWS_AT, PNG_TAIL_BYTES = 41, 16
# The filter that stores each byte less the one a pixel to its left.
_SUB_FILTER = 1
# A PNG has no sign, so this is added to an int16.
INT16_OFFSET = 1 << 15

JPEG_START = b"\xff\xd8\xff\xe0\x00\x10"
# The segment that holds a baseline JPEG's dimensions.
JPEG_FRAME, JPEG_FRAME_AT = b"\xff\xc0", 20

_MOST_CLASSES = 32


def to_zlib(data: bytes) -> bytes:
    compressor = zlib.compressobj(_ZLIB_LEVEL, wbits=-zlib.MAX_WBITS)
    segments = []
    for start in range(0, len(data), SEGMENT_BYTES):
        head = compressor.compress(data[start : start + SEGMENT_BYTES])
        segments.append(head + compressor.flush(zlib.Z_FULL_FLUSH))
    ending = compressor.flush() + zlib.adler32(data).to_bytes(4, "big")
    sizes = np.array([len(segment) for segment in segments], "<u2")
    return b"".join([ZLIB_HEADER, *segments, ending, sizes.tobytes()])


def from_zlib(data: bytes | memoryview, size: int) -> bytes:
    """Raises `ValueError` unless `data` is a stream of `size` bytes."""
    decompressor = zlib.decompressobj()
    try:
        raw = decompressor.decompress(data, size + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    if len(raw) != size or not decompressor.eof:
        raise ValueError("the stream is not of the stated size")
    return raw


def to_zstd(data: bytes) -> bytes:
    import zstandard

    return zstandard.compress(data)


def from_zstd(data: bytes | memoryview, size: int) -> bytes:
    """Raises `ValueError` unless `data` is a frame of `size` bytes."""
    import zstandard

    try:
        # The decoder allocates what the frame's header says, and fills no more.
        if zstandard.frame_content_size(data) != size:
            raise ValueError("the frame is not of the stated size")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


def to_images(codec: Codec, array: NDArray[Any]) -> bytes:
    frames = frames_of(codec.kind, array.shape)
    if not frames.images:
        return b""
    _check_size(codec, array, frames)
    if array.dtype == np.int16:
        array = array.view(np.uint16) ^ np.uint16(INT16_OFFSET)
    pixels = array.reshape(-1, frames.rows, frames.columns).swapaxes(1, 2).reshape(frames[:4])
    files = [_to_jpeg(one, codec.quality) if codec.quality else _to_png(one) for one in pixels]
    return b"".join([*files, np.array([*map(len, files[:-1])], "<u4").tobytes()])


def from_images(
    codec: Codec, data: bytes | memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Raises `ValueError` unless `to_images` could have made `data` from such an array."""
    if codec.quality and len(shape) == 3 and codec.holds_one_image(shape):
        # The common case. What follows would take a tenth as long as the decoding.
        return _from_jpeg(data, shape)
    frames = frames_of(codec.kind, shape)
    if not frames.images:
        return np.zeros(shape, dtype)
    end = len(data) - 4 * (frames.images - 1)
    if end < 0:
        raise ValueError("it has fewer frames than stated")
    edges = [0, *np.frombuffer(data[end:], "<u4").cumsum().tolist(), end]
    files = (data[start:stop] for start, stop in itertools.pairwise(edges))
    size = frames.height, frames.width, frames.channels
    images = [
        _from_jpeg(one, size) if codec.quality else _from_png(one, size, dtype) for one in files
    ]
    pixels: NDArray[Any] = images[0] if len(images) == 1 else np.stack(images)
    if dtype == np.int16:
        pixels ^= np.int16(-INT16_OFFSET)
    upright = pixels.reshape(-1, frames.columns, frames.rows).swapaxes(1, 2)
    return np.ascontiguousarray(upright).reshape(shape)


def _check_size(codec: Codec, array: NDArray[Any], frames: Frames) -> None:
    most = _MAX_SIDE[codec.kind]
    is_too_long = max(frames.height, frames.width) > most
    if not array.size or is_too_long or array.nbytes >= frames.images * _MAX_BYTES:
        raise Unstorable(
            f"has shape {array.shape}, and {codec} holds images from 1 to {most:,} pixels a side "
            f"and under {_MAX_BYTES >> 20} MiB. Use zlib for it."
        )


def looks_like_a_mask(image: NDArray[np.uint8]) -> bool:
    """Whether it holds a few distinct values, as classes do. A blank crop has one, or pale ones."""
    # A glance at some pixels rules out nearly every photograph, at a sixteenth of the cost.
    for pixels in (image[::4, ::4], image):
        values = np.flatnonzero(np.bincount(pixels.ravel()))
        if len(values) > _MOST_CLASSES:
            return False
    repeats = image.size >= 4 * len(values)
    return len(values) > 1 and repeats and bool(values[0] <= 1)


def _to_png(image: NDArray[Any]) -> bytes:
    """Written here, because Pillow has no 16-bit colour."""
    big_endian = np.ascontiguousarray(image, image.dtype.newbyteorder(">"))
    pixels = big_endian.view(np.uint8)
    differences = pixels.copy()
    differences[:, 1:] -= pixels[:, :-1]
    rows = np.insert(differences.reshape(len(image), -1), 0, _SUB_FILTER, axis=1)
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    compressed = compressor.compress(rows.tobytes()) + compressor.flush()
    start = _png_start(image.shape, image.dtype)
    return start + _png_chunk(b"IDAT", compressed) + _png_chunk(b"IEND", b"")


def _from_png(data: bytes | memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Raises `ValueError` unless `_to_png` could have made `data` from such an image."""
    start = _png_start(shape, dtype)
    if data[: len(start)] != start:
        raise ValueError("the image is not of the stated shape")
    height, width, channels = shape
    row_bytes = 1 + width * channels * dtype.itemsize
    inflated = from_zlib(data[PNG_ROWS_AT:-PNG_TAIL_BYTES], height * row_bytes)
    rows = np.frombuffer(inflated, np.uint8).reshape(height, row_bytes)
    if (rows[:, 0] != _SUB_FILTER).any():
        raise ValueError("the image has another filter")
    pixels = rows[:, 1:].reshape(height, width, -1).cumsum(1, np.uint8)
    return pixels.view(dtype.newbyteorder(">")).astype(dtype, copy=False).reshape(shape)


def _png_start(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    height, width, channels = shape
    header = struct.pack(">IIBB3x", width, height, 8 * dtype.itemsize, PNG_COLOUR_TYPES[channels])
    return PNG_START[:8] + _png_chunk(b"IHDR", header)


def _png_chunk(name: bytes, content: bytes) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(name))
    return len(content).to_bytes(4, "big") + name + content + checksum.to_bytes(4, "big")


def _to_jpeg(image: NDArray[np.uint8], quality: int) -> bytes:
    from PIL import Image

    is_grey = image.shape[2] == 1
    file = io.BytesIO()
    pixels = image.reshape(image.shape[:2]) if is_grey else image
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return _frame_first(file.getvalue())


def _frame_first(jpeg: bytes) -> bytes:
    """Moves the segment with the dimensions ahead of the tables, whose length varies."""
    start = end = JPEG_FRAME_AT
    while jpeg[start : start + 2] != JPEG_FRAME or start == end:
        start = end
        (length,) = struct.unpack_from(">H", jpeg, start + 2)
        end = start + 2 + length
    return jpeg[:JPEG_FRAME_AT] + jpeg[start:end] + jpeg[JPEG_FRAME_AT:start] + jpeg[end:]


def _from_jpeg(data: bytes | memoryview, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Raises `ValueError` unless `_to_jpeg` could have made `data` from such an image."""
    import simplejpeg

    height, width, channels = shape
    frame = JPEG_FRAME + struct.pack(">HBHHB", 8 + 3 * channels, 8, height, width, channels)
    found = data[JPEG_FRAME_AT : JPEG_FRAME_AT + len(frame)]
    if data[: len(JPEG_START)] != JPEG_START or found != frame:
        raise ValueError("the image is not of the stated shape")
    # It gives the graph's pixels, in two thirds of Pillow's time.
    return np.reshape(simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB"), shape)
