import io

import numpy as np
import pytest
from PIL import Image

from materialize import build
from materialize.preview.drawing import contact_sheet, show
from materialize.schema.samples import encode

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (16, 1))
RGB = np.dstack([RAMP] * 3)


def schema_of(sample):
    return encode(sample, None, False)[0].schema


def shown(sample):
    return show(schema_of(sample), sample, 16)


def encoded(array, format):
    file = io.BytesIO()
    Image.fromarray(array).save(file, format, quality=100)
    return file.getvalue()


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        RAMP,
        RAMP[..., None],
        RGB / 255,
        RGB / 127.5 - 1,
        RGB.astype(np.float32),
        (RGB - 100.0) / 50,
        RAMP.astype(np.uint16) * 257,
        np.dstack([RAMP] * 4),
        np.dstack([RAMP] * 12),
        np.stack([RAMP] * 3),
        np.stack([RGB * 0, RGB, RGB * 0]),
        np.where(RGB, RGB / 255, np.nan),
        encoded(RGB, "PNG"),
        encoded(RAMP, "JPEG"),
    ],
    ids=range(15),
)
def test_every_form_of_an_image_looks_the_same(image):
    (picture,), captions = shown((image, 7))
    assert np.abs(np.asarray(picture, int) - RGB).max() <= 2
    assert captions == ["field 1: 7"]


def test_a_dim_float_image_stays_dim():
    assert np.asarray(shown(RGB / 510).pictures[0]).max() == 128


def test_a_class_has_one_colour_in_every_mask():
    mask = np.zeros((16, 16), np.uint8)
    mask[0], mask[1] = 1, 2
    first = np.asarray(shown({"image": RGB, "mask": mask}).pictures[1])
    second = np.asarray(shown((RGB, encoded(np.maximum(mask, 2), "PNG"))).pictures[1])
    assert len(np.unique(first.reshape(-1, 3), axis=0)) == 3
    assert (second == first[1, 0]).all()


def test_other_fields_become_captions():
    sample = {
        "boxes": np.full((9, 4), 0.25),
        "cut": encoded(RGB, "PNG")[:50],
        "flag": True,
        "none": np.zeros((0, 4)),
        "text": "café\nau lait".encode(),
    }
    pictures, (boxes, *rest) = shown(sample)
    assert not pictures and boxes.startswith("boxes: [[0.25, 0.25") and boxes.endswith("...")
    assert rest == ["cut: 50 bytes", "flag: True", "none: []", "text: café au lait"]


@pytest.mark.parametrize(
    "sample", [(RGB, 1), b"long " * 500, np.zeros((1, 900, 3), np.uint8)], ids=range(3)
)
def test_a_sheet_grows_with_its_samples(sample):
    one, many = (
        contact_sheet(schema_of(sample), [sample] * count, range(count)) for count in (1, 12)
    )
    assert many.width * many.height > 8 * one.width * one.height
    assert len(one.getcolors(10**6)) > 2


def test_a_sheet_shows_six_pictures_of_a_sample_at_144_pixels():
    sample = (np.full((200, 200, 3), [255, 0, 0], np.uint8),) * 7
    sheet = np.asarray(contact_sheet(schema_of(sample), [sample], [0]))
    assert (sheet == [255, 0, 0]).all(-1).sum() == 6 * 144**2


def test_the_notebook_summary_has_thumbnails_and_escapes_text(tmp_path):
    samples = [{"<b>": RGB, "text": "<script>x</script>"}] * 20
    html = build(samples, None, tmp_path / "<i>")._repr_html_()
    assert html.count("<img") == 8 and "&lt;script&gt;" in html
    assert not any(tag in html for tag in ("<script>", "<b>", "<i>"))


@pytest.mark.parametrize(("bands", "across"), [(13, 4), (2, 2), (9, 3)])
def test_a_chip_shows_each_of_its_bands(bands, across):
    chip = np.stack([np.full((32, 32), 10 * (band + 1), np.uint8) for band in range(bands)])
    (picture,), _ = show(schema_of(chip), chip, 32 * across)
    centres = np.asarray(picture)[16::32, 16::32, 0].ravel()
    assert centres[:bands].tolist() == chip[:, 0, 0].tolist()


def test_a_volume_shows_slices_from_its_first_to_its_last():
    volume = np.broadcast_to(np.arange(100, dtype=np.uint8)[:, None, None], (100, 32, 32))
    (picture,), _ = show(schema_of(volume), volume, 128)
    assert picture.size == (128, 128)
    assert np.asarray(picture)[[0, -1], [0, -1], 0].tolist() == [0, 99]
