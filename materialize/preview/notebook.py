"""What a `Cache` looks like as the value of a notebook cell."""

import base64
import io
from collections.abc import Iterable
from html import escape
from typing import Any

from PIL import Image

from materialize.preview.pictures import show
from materialize.schema.fields import Schema

_SIDE = 96
_MOST_PICTURES, _MOST_CAPTIONS = 4, 8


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
    pictures, captions = show(schema, sample, _SIDE)
    pictures = pictures[:_MOST_PICTURES]
    lines = [f"#{number}", *captions[:_MOST_CAPTIONS], *["..."] * (len(captions) > _MOST_CAPTIONS)]
    width = (len(pictures) or 2) * (_SIDE + 4)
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
