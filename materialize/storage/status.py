"""The status file, which a builder keeps fresh for those who follow it.

It says what can be read right now, as one line of text that a running graph can parse:

    STATE TIME MESSAGE SCHEMA FIRST SPAN SPAN...

STATE is `running`, `stopped` or `failed`; TIME is the builder's clock; SCHEMA is a hash; FIRST is
the number of the first listed sample; MESSAGE is URL-safe base64. A span is its low row, high
row, salt and table offset, and then the name and size of its table and of each field's file.
"""

import base64
import contextlib
import os
import threading
import time
from typing import Literal, NamedTuple

import msgspec

from materialize.errors import CorruptCacheError
from materialize.schema.fields import Schema
from materialize.storage.block import Span, sample_bytes
from materialize.storage.files import replacing
from materialize.storage.folder import STATUS, Folder
from materialize.storage.manifest import read_manifest
from materialize.storage.table import fingerprint
from materialize.text import valid_unicode

State = Literal["running", "stopped", "failed"]
SPAN_WORDS = 4


class Readable(NamedTuple):
    schema: Schema | None
    first: int
    spans: list[Span]


def schema_tag(schema: Schema | None) -> str:
    return str(fingerprint(msgspec.json.encode(schema)))


def listing(readable: Readable) -> str:
    lines = [f"stopped 0 IA== {schema_tag(readable.schema)} {readable.first}"]
    for _, block, low, high, _ in readable.spans:
        files = (f"{name} {block.files[name].size}" for name in (block.table, *block.fields))
        lines.append(f"{low} {high} {block.salt} {block.table_offset} {' '.join(files)}")
    return " ".join(lines)


def restated(text: str, state: State, time: float, message: str) -> str:
    encoded = base64.urlsafe_b64encode(message.encode() or b" ").decode()
    return f"{state} {time:.3f} {encoded} {text.split(' ', 3)[-1]}"


class Status(msgspec.Struct, frozen=True):
    key: str
    target: int | None
    schema: Schema | None
    # The number of the first sample that can be read, how many can, and when it was stored.
    first: int
    available: int
    oldest: float
    sample_bytes: int
    listing: str
    state: State = "stopped"
    time: float = 0
    message: str = ""

    @property
    def unfinished(self) -> bool:
        return self.time > 0


class Builder(NamedTuple):
    """What a live reader knows of the builder whose status it reads."""

    # After this many seconds of silence it is taken for dead, and the reader advises `remedy`.
    patience: float
    remedy: str
    # False if that is not known.
    is_on_this_host: bool


def status_of(key: str, target: int | None, readable: Readable) -> Status:
    spans = readable.spans
    oldest = os.path.getmtime(spans[0].url(spans[0].block.table)) if spans else time.time()
    available = sum(span.rows for span in spans)
    size = sample_bytes(spans)
    return Status(
        key, target, readable.schema, readable.first, available, oldest, size, listing(readable)
    )


def write_status(folder: Folder, status: Status, state: State, message: str = "") -> None:
    now, message = time.time(), valid_unicode(message)
    text = restated(status.listing, state, now, message)
    status = msgspec.structs.replace(status, state=state, time=now, message=message, listing=text)
    with replacing(folder.journal.path / STATUS, durable=False) as file:
        file.write(msgspec.json.encode(status))


def read_status(folder: Folder) -> Status | None:
    """The builder's status, or that of the finished cache if there is no builder's."""
    try:
        with folder.journal.open(STATUS) as file:
            status = msgspec.json.decode(file.read(), type=Status)
        if status.schema:
            status.schema.validate()
        return status
    except FileNotFoundError:
        manifest = read_manifest(folder)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise CorruptCacheError(
            f"{folder.journal.url}/{STATUS} is damaged: {error}. Start the builder again."
        ) from None
    if manifest is None:
        return None
    try:
        return status_of(
            manifest.key, None, Readable(manifest.schema, manifest.replaced, manifest.spans(folder))
        )
    except FileNotFoundError as error:
        if read_manifest(folder) != manifest:
            return read_status(folder)
        raise CorruptCacheError(f"{error.filename} is missing. Build again to remake it.") from None


def overrule_status(folder: Folder, state: State, message: str) -> None:
    """Speaks for a builder that was killed. Raises `BlockingIOError` if another is at work."""
    with folder.locked():
        status = read_status(folder)
        if status and status.state == "running":
            write_status(folder, status, state, message)


_BEAT_SECONDS = 1


class Heartbeat:
    """Has a thread of its own, since sealing a large shard can hold up the collector's."""

    def __init__(self, folder: Folder, key: str, target: int | None) -> None:
        self._folder, self._key, self._target = folder, key, target
        self._status = status_of(key, target, Readable(None, 0, []))
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def show(self, readable: Readable) -> None:
        self._status = status_of(self._key, self._target, readable)
        self._write("running")
        if self._thread.ident is None:
            self._thread.start()

    def end(self, state: State, message: str = "") -> None:
        self._ended.set()
        if self._thread.ident is not None:
            self._thread.join()
        # The disk may be the very thing that failed. Followers then see the beat stop.
        with contextlib.suppress(OSError):
            self._write(state, message)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._write("running")

    def _write(self, state: State, message: str = "") -> None:
        with self._lock:
            write_status(self._folder, self._status, state, message)
