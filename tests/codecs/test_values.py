"""Each codec on bare values: what comes back, in NumPy and in the graph, and what is refused."""

import io
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from materialize.schema.compression import SEGMENT_BYTES
from materialize.schema.fields import DTYPES, Field, numpy_dtype
from materialize.schema.samples import encode
from materialize.schema.tree import Unstorable
from materialize.schema.values import decode
from tests.codecs.samples import photo
from tests.codecs.support import ZSTD, in_graph
from tests.support.helpers import plain

FLOATS = ["float16", "bfloat16", "float32", "float64"]
RNG = np.random.default_rng(0)


def encoded(value, codec):
    return encode(value, None, False, {"value": codec} if codec else None)[0]


def round_trip(codec, *values):
    """Returns what NumPy decodes, having checked that the graph gives the very same bytes."""
    samples = [encoded(value, codec) for value in values]
    field = samples[0].schema.fields[0]
    for sample in samples:
        field = field.widened(sample.schema.fields[0], "value")
    extents, stored = [s.shapes[0] for s in samples], [s.values[0] for s in samples]
    decoded = [decode(field, *pair) for pair in zip(extents, stored, strict=True)]
    raw = [encoded(value, None) for value in decoded]
    assert in_graph(field, extents, stored) == [sample.values[0] for sample in raw]
    for value, sample in zip(values, raw, strict=True):
        assert sample.schema == encoded(value, None).schema
    return decoded


def assert_exact(codec, *values):
    assert plain(round_trip(codec, *values)) == plain(values)


@pytest.mark.parametrize("codec", ["zlib", ZSTD])
def test_compression_is_exact_for_any_field(codec):
    for name in DTYPES.keys() - {"string"}:
        numbers = (RNG.random((3, 4)) * 2).astype(numpy_dtype(name))
        assert_exact(codec, numbers, numbers[::-1])
        assert_exact(codec, numbers[0, 0])
    assert_exact(codec, np.ones((2, 4)), np.ones((0, 4)), np.ones((5, 4)))
    assert_exact(codec, np.ones((0, 4)))
    assert_exact(codec, b"", b"text\0" * 20_000)
    assert_exact(codec, np.array([[b"a\0", b""]], object), np.zeros((0, 2), object))


@pytest.mark.parametrize("codec", ["zlib", ZSTD])
def test_compression_is_exact_on_both_sides_of_each_size_at_which_it_changes(codec):
    edges = [256, SEGMENT_BYTES, 2 * SEGMENT_BYTES, 65_792, 2**21]
    sizes = [edge + step for edge in edges for step in (-1, 0, 1)]
    assert_exact(codec, *(RNG.integers(0, 256, size, np.uint8) for size in sizes))
    assert_exact(codec, *(np.zeros(size, np.uint8) for size in sizes))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
def test_png_is_exact(dtype, channels):
    image = RNG.integers(0, np.iinfo(dtype).max, (9, 13, *channels), dtype)
    assert_exact("png", image, image[::-1])
    assert_exact("png", image, image[:1, :1], np.asfortranarray(image))


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 100), st.sampled_from([1, 3]))
def test_jpeg_gives_the_same_pixels_in_both_decoders(height, width, quality, channels):
    noise = np.random.default_rng(quality).integers(0, 256, (height, width, channels), np.uint8)
    round_trip(f"jpeg:{quality}", noise)


def test_jpeg_is_close_and_a_higher_quality_is_closer():
    images = photo(0), photo(1, 17, 9)
    errors = [
        max(
            abs(back - image.astype(int)).mean()
            for back, image in zip(round_trip(codec, *images), images, strict=True)
        )
        for codec in ("jpeg:30", "jpeg:90")
    ]
    assert errors[1] < 3 < errors[0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 0.1), (-1024, 3071)])
def test_levels_are_within_half_a_step_and_stay_in_the_range(dtype, low, high):
    values = np.linspace(low, high, 2000).reshape(40, 50).astype(numpy_dtype(dtype))
    rounding = max(-low, high) * {"float16": 2**-10, "bfloat16": 2**-7}.get(dtype, 1e-6)
    for kind in ("uint8", "png"):
        back, _ = round_trip(f"{kind}@{low}..{high}", values, values[: 40 if low else 7])
        error = abs(back.astype(float) - values.astype(float)).max()
        assert error <= (high - low) / 510 + rounding
        assert values.min() == back.min() and back.max() <= values.max()


def test_pixels_that_were_rescaled_as_keras_does_come_back_exactly():
    rescaled = np.arange(256, dtype=np.float32)
    rescaled *= 1 / 255
    assert_exact("uint8@0..1", rescaled)
    assert_exact("uint8@0..1", np.float32(1))


def test_jpeg_of_a_range_is_jpeg_of_its_levels():
    (floats,) = round_trip("jpeg:80@0..255", photo(0).astype(np.float32))
    assert (floats == round_trip("jpeg:80", photo(0))[0]).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_float16_rounds_and_keeps_what_is_not_finite(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = halves[abs(halves) < 65_000].astype(numpy_dtype(dtype))
    back, _ = round_trip("float16", values, values[:3])
    assert plain(back) == plain(values.astype(np.float16).astype(values.dtype))
    special = np.array([np.inf, -np.inf, np.nan], numpy_dtype(dtype))
    sample = encoded(special, "float16")
    assert str(decode(sample.schema.fields[0], (3,), sample.values[0])) == str(special)


@pytest.mark.parametrize(
    ("codec", "value", "message"),
    [
        ("uint8@0..1", np.float32([0, 1.001]), r"from 0.0 to 1.001, outside the range"),
        ("png@0..1", np.full((2, 2), -1e-9), "outside the range"),
        ("jpeg:90@0..1", np.full((2, 2), np.nan), "nan, outside the range"),
        ("uint8@0..1", np.float16(np.inf), "outside the range"),
        ("uint8@0..1e6", np.float16(1), "too narrow or too wide"),
        ("uint8@1..1.00000001", np.float32(1), "too narrow or too wide"),
        ("uint8@0..1", np.uint8(1), "is for floats"),
        ("float16", np.float32([1, -70_000]), "holds -70000.0, and float16 ends"),
        ("float16", np.float64(1e300), "float16 ends"),
        ("float16", np.complex64(1), "is for floats"),
        ("jpeg:90", np.zeros((4, 4), np.uint16), "is for uint8 images"),
        ("jpeg:90", np.zeros((4, 4), np.float32), r"as in jpeg:90@0\.\.1"),
        ("jpeg:90", np.zeros((4, 4), np.int16), "is for uint8 images. Use png"),
        ("jpeg:90", np.zeros((1, 65_501), np.uint8), "65,500 pixels a side"),
        ("png", np.zeros((1, 1_000_001), np.uint8), "1,000,000 pixels a side"),
        ("png", np.zeros((3, 0, 8), np.uint8), "holds images from 1 to"),
        ("png", np.zeros((0, 8), np.uint8), "from 1 to"),
        ("png", np.zeros((4, 4), bool), "Use zlib"),
        ("png", b"already a file", "is string"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_what_a_codec_cannot_hold_is_refused(codec, value, message):
    with pytest.raises(Unstorable, match=f"field 'value' .*{message}"):
        encoded(value, codec)


def test_the_longest_sides_that_are_let_in_do_decode():
    assert_exact("png", np.ones((1, 1_000_000), np.uint8), np.ones((1_000_000, 1), np.uint8))
    round_trip("jpeg:90", np.ones((1, 65_500), np.uint8), np.ones((65_500, 1), np.uint8))


def test_only_what_looks_like_a_mask_warns_and_only_under_jpeg():
    speck = np.zeros((64, 64), np.uint8)
    speck[5, 5] = 255
    classes = photo(0)[..., 0] // 64
    for mask in (speck, classes, np.dstack([speck] * 3)):
        assert "looks like a mask" in encoded(mask, "jpeg:90").warnings[0]
    assert encoded(speck / 255, "jpeg:90@0..1").warnings
    assert not encoded(classes, "png").warnings
    glass = RNG.integers(238, 244, (64, 64, 3), np.uint8)
    for image in (photo(0), photo(0)[..., 0], glass, np.zeros((64, 64), np.uint8)):
        assert not encoded(image, "jpeg:90").warnings


def test_other_programs_read_the_stored_bytes():
    image = photo(0, 200, 200)
    stored = {codec: encoded(image, codec).values[0] for codec in ("zlib", "png", "jpeg:90")}
    assert zlib.decompress(stored["zlib"]) == image.tobytes()
    assert tf.io.decode_compressed(stored["zlib"], "ZLIB").numpy() == image.tobytes()
    assert (np.asarray(Image.open(io.BytesIO(stored["png"]))) == image).all()
    ours = decode(Field("uint8", image.shape, "jpeg:90"), image.shape, stored["jpeg:90"])
    assert (np.asarray(Image.open(io.BytesIO(stored["jpeg:90"]))) == ours).all()
