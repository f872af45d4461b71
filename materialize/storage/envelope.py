"""What lies around a manifest's fields, and stays the same in every format version."""

import contextlib
from collections.abc import Iterator, Mapping

import msgspec

from materialize.errors import CorruptCacheError, MaterializeError, UsageError
from materialize.limits import MAX_MANIFEST_BYTES
from materialize.storage.table import fingerprint

FORMAT_VERSION = 3


class _Envelope(msgspec.Struct):
    format_version: int
    checksum: str = ""
    cache: msgspec.Raw = msgspec.Raw(b"null")


def checksum_of(version: int, body: bytes) -> str:
    # White space is left out, so that a tool that rewrites line ends does no harm.
    compact = msgspec.json.format(body, indent=-1)
    return f"{fingerprint(b'%d%b' % (version, compact)) % 2**64:016x}"


def wrap(version: int, fields: Mapping[str, object], *, indent: bool = True) -> bytes:
    """The text of a manifest's file."""
    body = msgspec.json.encode(fields)
    text = msgspec.json.encode(_Envelope(version, checksum_of(version, body), msgspec.Raw(body)))
    if indent:
        text = msgspec.json.format(text)
    if len(text) >= MAX_MANIFEST_BYTES:
        raise UsageError(
            f"The cache's manifest would pass its limit of {MAX_MANIFEST_BYTES >> 20} MiB. Use "
            "fewer inputs or shorter ids, or a larger shard_size."
        )
    return text + b"\n"


@contextlib.contextmanager
def unwrapped(text: bytes, url: str) -> Iterator[bytes]:
    """Gives the JSON of the fields. A `ValueError` in the block says how they are damaged."""
    try:
        yield _checked_body(text, url)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise CorruptCacheError(
            f"{url} is damaged: {error}. Restore it from a copy, or build with on_stale='rebuild'."
        ) from None


def _checked_body(text: bytes, url: str) -> bytes:
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    envelope = msgspec.json.decode(text, type=_Envelope)
    version, body = envelope.format_version, bytes(envelope.cache)
    is_intact = envelope.checksum == checksum_of(version, body)
    if version > FORMAT_VERSION:
        # A later release may work out its checksum in another way.
        raise (MaterializeError if is_intact else CorruptCacheError)(
            f"{url} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Please upgrade tf-materialize."
        )
    if not is_intact:
        raise ValueError("it fails its checksum")
    return body
