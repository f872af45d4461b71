"""`png` and `jpeg` on clips, volumes, channels first and int16."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from materialize import build, load
from materialize.maintenance.convert import convert
from materialize.maintenance.copy import copy
from materialize.schema.fields import Field
from materialize.schema.values import decode, encode_value
from tests.codecs.samples import photo
from tests.codecs.support import in_graph
from tests.support.packs import new_mirror, shrink_packs

SHAPES = [
    (4, 9, 20, 3),
    (1, 9, 20, 1),
    (3, 9, 20),
    (1, 9, 20),
    (13, 9, 20),
    (20, 9, 5),
    (9, 20, 4),
    (2, 3, 9, 20),
    (2, 5, 9, 20),
    (2, 2, 20, 9, 2),
]


def noise(shape, dtype="uint8"):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def both_ways(field, arrays):
    """Decodes in NumPy, and checks that the graph gives the same bytes."""
    stored = [encode_value(field, array) for array in arrays]
    decoded = [decode(field, value.extent, value.data) for value in stored]
    rows = in_graph(field, [value.extent for value in stored], [value.data for value in stored])
    assert rows == [array.tobytes() for array in decoded]
    assert [(one.shape, one.dtype) for one in decoded] == [(one.shape, one.dtype) for one in arrays]
    assert all(one.flags.c_contiguous and one.flags.writeable for one in decoded)
    return decoded


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("shape", [(9, 20), (9, 20, 3), *SHAPES], ids=str)
@pytest.mark.slow
def test_png_is_exact(shape, dtype):
    arrays = [noise(shape, dtype), noise(shape, dtype)[::-1]]
    for declared in (shape, (None, *shape[1:])):
        assert np.array_equal(both_ways(Field(dtype, declared, "png"), arrays), arrays)


@pytest.mark.parametrize("codec", ["png", "jpeg:90"])
@pytest.mark.parametrize("rank", [3, 4])
def test_values_that_are_cut_in_different_ways_share_a_field(codec, rank):
    shapes = [(0, 9, 20), (9, 20, 3), *SHAPES, (0, 9, 20, 3)]
    arrays = [noise(shape) for shape in shapes if len(shape) == rank]
    field = Field("uint8", (None,) * rank, codec)
    decoded = both_ways(field, arrays)
    assert codec != "png" or all(map(np.array_equal, decoded, arrays))
    both_ways(field, [array for array in arrays if not array.size])


def by_pillow(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=90)
    return np.array(Image.open(file))


@pytest.mark.parametrize(
    ("grey", "axes"),
    [(False, (0, 1, 2, 3)), (False, (0, 3, 1, 2)), (True, (0, 1, 2)), (True, (1, 2, 0))],
    ids=["clip", "channels first", "volume", "bands last"],
)
def test_jpeg_takes_each_frame_alone(grey, axes):
    frames = np.stack([photo(seed, 21, 30) for seed in range(5)])
    frames = frames[..., 0] if grey else frames
    array, expected = (np.transpose(one, axes) for one in (frames, [*map(by_pillow, frames)]))
    (decoded,) = both_ways(Field("uint8", array.shape, "jpeg:90"), [array])
    assert np.array_equal(decoded, expected)


def test_floats_with_channels_first():
    image = (noise((3, 9, 20)) * np.float32(1 / 255)).astype(np.float32)
    for shape in (image.shape, (3, None, None)):
        assert np.array_equal(both_ways(Field("float32", shape, "png@0..1"), [image])[0], image)


@pytest.mark.filterwarnings("ignore:.*var.*:materialize.MaterializeWarning")
def test_through_a_cache_to_a_batch(path, format):
    samples = [
        {"clip": noise((1 + i, 9, 20, 3)), "scan": noise((6, 9, 20), "int16") + np.int16(i)}
        for i in range(4)
    ]
    cache = build(samples, None, path, format=format, codecs={"clip": "png", "scan": "png"})
    (batch,) = cache.dataset(batch_size=4)
    for number, sample in enumerate(samples):
        for name, array in sample.items():
            assert np.array_equal(batch[name][number], array)
            assert np.array_equal(cache[number][name], array)


def declared_version(path):
    return json.loads((path / "materialize.json").read_text())["format_version"]


@pytest.mark.parametrize(
    ("value", "version"),
    [
        (noise((9, 20, 3)), 2),
        (noise((9, 20), "uint16"), 2),
        (noise((9, 20), "int16"), 3),
        (noise((3, 9, 20)), 3),
        (noise((2, 9, 20, 3)), 3),
    ],
)
def test_only_what_release_0_2_cannot_read_declares_format_3(tmp_path, monkeypatch, value, version):
    shrink_packs(monkeypatch.setattr, 100)
    build([value], None, tmp_path / "built", codecs={"value": "png"})
    build([value], None, tmp_path / "raw")
    convert(tmp_path / "raw", tmp_path / "converted", None, {"value": "png"})
    copy(tmp_path / "built", new_mirror(tmp_path / "packed"))
    for name in ("built", "converted", "packed"):
        assert declared_version(tmp_path / name) == (3 if name == "packed" else version)
        assert np.array_equal(load(tmp_path / name)[0], value)
