"""What can be read right now, as one line of text that a running graph can parse.

    STATE TIME MESSAGE SCHEMA FIRST SPAN SPAN...

STATE is `running`, `stopped` or `failed`; TIME is the builder's clock; SCHEMA is a hash; FIRST is
the number of the first listed sample; MESSAGE is URL-safe base64. A span is its low row, high
row, salt and table offset, and then the name and size of its table and of each field's file.
"""

import base64
from typing import Literal, NamedTuple

import msgspec

from materialize.schema.fields import Schema
from materialize.storage.block import Span
from materialize.storage.table import fingerprint

State = Literal["running", "stopped", "failed"]
SPAN_WORDS = 4


class Snapshot(NamedTuple):
    schema: Schema | None
    first: int
    spans: list[Span]


def schema_tag(schema: Schema | None) -> str:
    return str(fingerprint(msgspec.json.encode(schema)))


def listing(snapshot: Snapshot) -> str:
    lines = [f"stopped 0 IA== {schema_tag(snapshot.schema)} {snapshot.first}"]
    for _, block, low, high in snapshot.spans:
        files = (f"{name} {block.files[name].size}" for name in (block.table, *block.fields))
        lines.append(f"{low} {high} {block.salt} {block.table_offset} {' '.join(files)}")
    return " ".join(lines)


def restated(text: str, state: State, time: float, message: str) -> str:
    encoded = base64.urlsafe_b64encode(message.encode() or b" ").decode()
    return f"{state} {time:.3f} {encoded} {text.split(' ', 3)[-1]}"
