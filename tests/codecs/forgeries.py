"""Caches whose checksums are right and whose values lie. Run as a script, it reads them all."""

import contextlib
import json
import re
import resource
import struct
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
import zstandard

from materialize import CorruptCacheError, build
from materialize.schema import compression
from materialize.schema.compression import SEGMENT_BYTES, ZLIB_HEADER, to_zlib
from materialize.schema.fields import Field
from materialize.schema.values import StoredValue, decode, encode_value
from tests.codecs.samples import photo
from tests.codecs.support import HAS_ZSTD, in_graph

IMAGE = photo(0, 512, 512)
ALLOWED_BYTES = 600 << 20


def deflated_zeros(megabytes):
    """Deflate blocks that can be repeated."""
    compressor = zlib.compressobj(9, wbits=-15)
    return (compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH)) * megabytes


def zstd_of_zeros(megabytes, size):
    frame = zstandard.ZstdCompressor(1).compressobj(size)
    return b"".join(frame.compress(bytes(1 << 20)) for _ in range(megabytes)) + frame.flush()


def forgeries():
    """Yields a name, a codec, the true value, and what is stored in its place."""

    def forged(name, codec, data, extent=IMAGE.shape, value=IMAGE):
        return name, codec, value, StoredValue(data, extent, 0)

    def honest(codec):
        return encode_value(Field("uint8", IMAGE.shape, codec), IMAGE).data

    bomb = ZLIB_HEADER + deflated_zeros(2000)
    yield forged("zlib, one long stream", "zlib", bomb)
    yield forged("zlib, as text", "zlib", bomb, (5,), b"short")
    segment, count = deflated_zeros(60), IMAGE.size // SEGMENT_BYTES
    index = struct.pack("<H", len(segment)) * count
    yield forged("zlib, every segment", "zlib", ZLIB_HEADER + segment * count + index)
    yield forged("zlib, too short", "zlib", to_zlib(IMAGE.tobytes()[:-1]))
    yield forged("table, a vast shape", "zlib", bomb, (2**15, 2**15, 3))
    yield forged("table, a shape that wraps", "zlib", to_zlib(b""), (2**32, 2**32, 3))

    if HAS_ZSTD:
        large = zstd_of_zeros(1000, 1000 << 20)
        yield forged("zstd, a large frame", "zstd", large)
        lie = large[:6] + struct.pack("<I", IMAGE.size) + large[10:]
        yield forged("zstd, a header that lies", "zstd", lie)
        yield forged("zstd, no size", "zstd", zstd_of_zeros(1000, -1))
        yield forged("zstd, a second frame", "zstd", honest("zstd") + large)

    png, chunk = honest("png"), compression._png_chunk
    start = compression._png_start((20_000, 16_000, 3), IMAGE.dtype)
    yield forged("png, large", "png", start + chunk(b"IDAT", bomb) + chunk(b"IEND", b""))
    text = chunk(b"zTXt", b"key\0\0" + zlib.compress(b"a" * 7_000_000))
    yield forged("png, text that inflates", "png", png[:33] + text * 200 + png[33:])
    yield forged("png, cut short", "png", png[:1000])

    jpeg = honest("jpeg:90")
    large = jpeg[:25] + struct.pack(">HH", 13_000, 13_000) + jpeg[29:]
    yield forged("jpeg, large", "jpeg:90", large)
    yield forged("jpeg, large and progressive", "jpeg:90", large[:21] + b"\xc2" + large[22:])
    yield forged("jpeg, a second frame", "jpeg:90", jpeg[:39] + large[20:])
    yield forged("jpeg, really a png", "jpeg:90", start + chunk(b"IDAT", bomb))
    yield forged("jpeg, cut short", "jpeg:90", jpeg[:1000])

    def clip(name, data, frames=2):
        return forged(
            f"a clip, {name}", "jpeg:90", data, (frames, *IMAGE.shape), np.stack([IMAGE] * 2)
        )

    size = struct.pack("<I", len(jpeg))
    yield clip("one large frame", jpeg + large + size)
    yield clip("a frame too few", jpeg + size)
    yield clip("a size past the end", jpeg * 2 + struct.pack("<I", 2**32 - 1))
    yield clip("more frames than its shape", jpeg * 3 + size * 2, frames=3)
    yield clip("nothing", b"")


def outcome(read):
    try:
        read()
    except (CorruptCacheError, tf.errors.InvalidArgumentError, tf.errors.DataLossError):
        return "refused"
    return "read"


def garble_values():
    """Whatever a few changed bytes do, it is a value or an error."""
    rng = np.random.default_rng(0)
    image = photo(0, 16, 16)
    for codec in ["zlib", "png", "jpeg:90"] + ["zstd"] * HAS_ZSTD:
        field = Field("uint8", image.shape, codec)
        honest = encode_value(field, image).data
        for _ in range(30):
            data = np.frombuffer(honest, np.uint8).copy()
            data[rng.integers(0, rng.choice([48, len(data)]), 2)] = rng.integers(0, 256, 2)
            data = data[: rng.choice([len(data), len(data), rng.integers(len(data))])].tobytes()
            with contextlib.suppress(ValueError):
                assert decode(field, image.shape, data).shape == image.shape
            outcome(lambda data=data, field=field: in_graph(field, [image.shape], [data]))


def memory(name):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", status)[1])


def main(folder):
    caches = {}
    for name, codec, value, stored in forgeries():
        with mock.patch("materialize.schema.samples.encode_value", return_value=stored):
            path = f"{folder}/{len(caches)}"
            caches[name] = build([value], 1, path, codecs={"value": codec}, workers=1)
    honest = build([IMAGE], 1, f"{folder}/honest", codecs={"value": "jpeg"}, workers=1)
    list(honest.dataset())

    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + ALLOWED_BYTES,) * 2)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = memory("VmRSS")
    outcomes = {
        name: [outcome(lambda c=cache: c[0]), outcome(lambda c=cache: list(c.dataset()))]
        for name, cache in {**caches, "honest": honest}.items()
    }
    garble_values()
    print(json.dumps({"outcomes": outcomes, "growth": memory("VmHWM") - before}))


if __name__ == "__main__":
    main(sys.argv[1])
