"""Draws samples: pictures of the fields that look like images, and captions for the rest.

They are laid out as a contact sheet, or as the value of a notebook cell.
"""

import base64
import colorsys
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from materialize.schema.fields import Schema
from materialize.schema.tree import flatten_like

_ENCODINGS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
_CHANNELS = (1, 3, 4)
# A narrower table is more likely boxes or key points than a grey image.
_SMALLEST_SIDE = 8
_MOST_CLASSES = 32
_MOST_BANDS = 16
_CAPTION_LENGTH = 120

_SIDE, _GAP, _MARGIN, _LINE = 144, 4, 14, 16
_TEXT_WIDTH = 240
_MOST_PICTURES, _MOST_LINES = 6, 12

_CARD_SIDE = 96
_MOST_CARD_PICTURES, _MOST_CAPTIONS = 4, 8


class Shown(NamedTuple):
    pictures: list[Image.Image]
    captions: list[str]


def show(schema: Schema, sample: Any, side: int) -> Shown:
    """Each picture is RGB and fits a square of `side` pixels."""
    shown = Shown([], [])
    values = flatten_like(schema.tree, sample)
    arrays = [_pixels(value) for value in values]
    several = sum(array is not None for array in arrays) > 1
    for name, value, array in zip(schema.tree.names(), values, arrays, strict=True):
        if array is None:
            label = f"field {name}" if name[0].isdigit() else name
            shown.captions.append(_shortened(f"{label}: {_text(value)}"))
        elif several and _is_mask(array, comes_first=not shown.pictures):
            shown.pictures.append(_fitted(_coloured(array[..., 0]), side, smooth=False))
        else:
            shown.pictures.append(_fitted(_levels(array), side, smooth=True))
    return shown


def _pixels(value: Any) -> NDArray[Any] | None:
    """The value as (height, width, 1, 3 or 4), or None if it is no image."""
    array = _decoded(value) if isinstance(value, bytes) else np.asarray(value)
    if array is None or array.dtype == object or array.ndim < 2 or not array.size:
        return None
    if array.ndim == 2:
        is_image = isinstance(value, bytes) or min(array.shape) >= _SMALLEST_SIDE
        return array[..., None] if is_image else None
    while array.ndim > 3:  # The middle of a clip or a volume.
        array = array[len(array) // 2]
    if array.shape[-1] in _CHANNELS:
        return array
    if min(array.shape[1:]) >= _SMALLEST_SIDE and array.shape[0] in _CHANNELS:
        return np.moveaxis(array, 0, -1)
    has_bands_first = array.shape[0] < array.shape[2] or array.shape[2] > _MOST_BANDS
    if has_bands_first and min(array.shape[1:]) >= _SMALLEST_SIDE:
        return _side_by_side(array)[..., None]
    return array[..., :1] if min(array.shape[:2]) >= _SMALLEST_SIDE else None


def _side_by_side(bands: NDArray[Any]) -> NDArray[Any]:
    """The bands of a chip, or slices from all through a volume, in a grid."""
    count, (height, width) = min(len(bands), _MOST_BANDS), bands.shape[1:]
    shown = bands[np.linspace(0, len(bands) - 1, count).round().astype(int)]
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    # The places that are left over take a value that does not widen the range.
    grid = np.pad(shown, [(0, down * across - count), (0, 0), (0, 0)], constant_values=shown.min())
    return grid.reshape(down, across, height, width).swapaxes(1, 2).reshape(down * height, -1)


def _decoded(data: bytes) -> NDArray[Any] | None:
    try:
        with Image.open(io.BytesIO(data), formats=_ENCODINGS) as image:
            grey = image.mode in ("L", "I", "I;16")
            return np.asarray(image if grey else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _is_mask(array: NDArray[Any], comes_first: bool) -> bool:
    if array.shape[-1] != 1 or array.dtype.kind not in "biu":
        return False
    classes = np.unique(array)
    could_be_flat_grey = comes_first and array.dtype == np.uint8 and classes[-1] >= _MOST_CLASSES
    return len(classes) <= _MOST_CLASSES and not could_be_flat_grey


def _coloured(mask: NDArray[Any]) -> NDArray[np.uint8]:
    """A class has the same colour in every sample. Class 0 is black."""
    classes, places = np.unique(mask, return_inverse=True)
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    colours = [colorsys.hsv_to_rgb(int(c) * 0.618034 % 1, 0.7, bool(c)) for c in classes]
    return np.array(np.take(colours, places.reshape(mask.shape), 0) * 255, np.uint8)


def _levels(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Reads 0 to 1, -1 to 1 and 0 to 255 as those ranges, and stretches any other."""
    array = array[..., :3]
    if array.dtype != np.uint8:
        values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        # Interpolation overshoots a little, which should not change the range.
        usual = [(0, 1), (-1, 1)] + ([(0, 255)] if high > 16 else [])
        fitting = ((a, b) for a, b in usual if a - 0.05 <= low and high <= b * 1.05)
        low, high = next(fitting, (low, high))
        values = np.nan_to_num(values, nan=low, posinf=high, neginf=low)
        array = ((values - low) / (high - low or 1) * 255).clip(0, 255).round().astype(np.uint8)
    return np.broadcast_to(array, (*array.shape[:2], 3))


def _fitted(rgb: NDArray[np.uint8], side: int, smooth: bool) -> Image.Image:
    image = Image.fromarray(np.ascontiguousarray(rgb))
    scale = side / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    shrinks = smooth and scale < 1
    return image.resize(size, Image.Resampling.LANCZOS if shrinks else Image.Resampling.NEAREST)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        text = value[: 4 * _CAPTION_LENGTH].decode(errors="replace")
        is_text = "\0" not in text and "\ufffd" not in text[:_CAPTION_LENGTH]
        return text if is_text else f"{len(value):,} bytes"
    array = np.asarray(value)
    if array.ndim:
        items = [_text(item) for item in array[:6]] + ["..."] * (len(array) > 6)
        return f"[{', '.join(items)}]"
    return str(array) if array.dtype.kind in "biu" else f"{array.item():.4g}"


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CAPTION_LENGTH else text[: _CAPTION_LENGTH - 3] + "..."


def contact_sheet(schema: Schema, samples: Iterable[Any], numbers: Sequence[int]) -> Image.Image:
    """Draws each sample's images and masks side by side, over its number and other fields."""
    cells = [show(schema, sample, _SIDE) for sample in samples]
    across = min(max(len(cell.pictures) for cell in cells), _MOST_PICTURES)
    width = across * (_SIDE + _GAP) - _GAP if across else _TEXT_WIDTH
    top = max((picture.height + _GAP for cell in cells for picture in cell.pictures), default=0)
    font = ImageFont.load_default(12)
    numbered = zip(numbers, cells, strict=True)
    texts = [_wrapped([f"#{i}", *cell.captions], font, width) for i, cell in numbered]
    step_x, step_y = width + _MARGIN, top + _LINE * max(map(len, texts)) + _MARGIN
    columns = min(math.ceil(math.sqrt(1.5 * len(cells) * step_y / step_x)), len(cells))
    rows = math.ceil(len(cells) / columns)
    columns = math.ceil(len(cells) / rows)

    sheet = Image.new("RGB", (columns * step_x + _MARGIN, rows * step_y + _MARGIN), "#f4f4f4")
    draw = ImageDraw.Draw(sheet)
    for number, (cell, lines) in enumerate(zip(cells, texts, strict=True)):
        x, y = _MARGIN + number % columns * step_x, _MARGIN + number // columns * step_y
        for place, picture in enumerate(cell.pictures[:across]):
            sheet.paste(picture, (x + place * (_SIDE + _GAP), y))
        for place, line in enumerate(lines):
            draw.text((x, y + top + place * _LINE), line, "#111" if place else "#777", font)
    return sheet


def _wrapped(captions: list[str], font: Any, width: int) -> list[str]:
    lines = []
    for caption in captions:
        # Pillow's own font would draw any other character as an empty box.
        rest = caption.encode("ascii", "backslashreplace").decode()
        while rest:
            end = len(rest)
            while end > 1 and font.getlength(rest[:end]) > width:
                end -= 1
            if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > end // 2:
                end = space
            lines.append(rest[:end])
            rest = rest[end:].lstrip()
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "..."]


def summary_html(title: str, schema: Schema, samples: Iterable[Any]) -> str:
    """A table of the fields, and a thumbnail of each sample."""
    rows = "".join(
        _row("td", name, field.dtype, str(field.shape))
        for name, field in zip(schema.tree.names(), schema.fields, strict=True)
    )
    cards = "".join(_card(number, schema, sample) for number, sample in enumerate(samples))
    return (
        f"<div><p><code>{escape(title)}</code></p>"
        f"<table>{_row('th', 'field', 'dtype', 'shape')}{rows}</table>"
        f'<div style="margin-top:8px">{cards}</div></div>'
    )


def _row(tag: str, *cells: str) -> str:
    style = "text-align:left;padding:2px 12px 2px 0"
    return f"<tr>{''.join(f'<{tag} style={style!r}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _card(number: int, schema: Schema, sample: Any) -> str:
    pictures, captions = show(schema, sample, _CARD_SIDE)
    pictures = pictures[:_MOST_CARD_PICTURES]
    lines = [f"#{number}", *captions[:_MOST_CAPTIONS], *["..."] * (len(captions) > _MOST_CAPTIONS)]
    width = (len(pictures) or 2) * (_CARD_SIDE + 4)
    return (
        f'<div style="display:inline-block;vertical-align:top;width:{width}px;margin:0 8px 8px 0;'
        'font-size:11px;overflow-wrap:anywhere">'
        f"{''.join(map(_image, pictures))}<div>{'<br>'.join(map(escape, lines))}</div></div>"
    )


def _image(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return (
        f'<img alt="" style="display:inline;margin:0 2px 0 0" src="data:image/png;base64,{data}">'
    )
