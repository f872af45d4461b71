"""Names samples by their content, from the checksums in the row tables. No value is read.

A value's hash mixes its checksum, from before any exact codec, with its shape. A field's digest is
its values' hashes, read as one long number, modulo a prime. So the digests of two runs give that of
both, and those that a manifest has for its shards give the cache's, wherever the shards were cut.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from materialize.schema.fields import Schema
from materialize.storage.block import Block, BlockReader, Span, rows_at
from materialize.storage.table import SHAPE

# Half of one less is a prime too, so no two places in a run have the same weight.
_PRIME = 0xF39CC0605CEDC8341082276BF3A2878F
_SNAPSHOT_DIGITS = 16

# By row and field.
Hashes = NDArray[np.uint64]


class Digest(NamedTuple):
    """Stands for a run of samples, with a number for each field."""

    rows: int
    fields: tuple[int, ...]

    @classmethod
    def of(cls, hashes: Hashes) -> "Digest":
        columns = hashes.T.astype(">u8", order="C")
        numbers = (int.from_bytes(column.tobytes(), "big") for column in columns)
        return cls(len(hashes), tuple(number % _PRIME for number in numbers))

    def followed_by(self, later: "Digest") -> "Digest":
        weight = pow(2, 64 * later.rows, _PRIME)
        pairs = zip(self.fields, later.fields, strict=True)
        return Digest(self.rows + later.rows, tuple((a * weight + b) % _PRIME for a, b in pairs))

    def as_text(self) -> tuple[str, ...]:
        return tuple(f"{number:032x}" for number in self.fields)

    def snapshot(self, schema: Schema) -> str:
        """Adds what else decides the samples. Sizes are left out: a schema's may be wider."""
        kinds = [
            (field.dtype, len(field.shape), "" if field.has_exact_codec else field.codec)
            for field in schema.fields
        ]
        text = msgspec.json.encode((schema.tree, kinds, self.rows, self.as_text()))
        return hashlib.sha256(text).hexdigest()[:_SNAPSHOT_DIGITS]


def snapshot_of(schema: Schema, spans: Sequence[Span]) -> str:
    return digest_of(schema, spans).snapshot(schema)


def digest_of(schema: Schema, spans: Sequence[Span]) -> Digest:
    """Reads the row table of each span that is not a whole block with its digests."""
    return _joined(schema, (_of_span(schema, span) for span in spans))


def rows_to_read(spans: Sequence[Span]) -> int:
    """What `digest_of` would cost."""
    return sum(span.rows for span in spans if not _is_listed(span))


def digest_at(schema: Schema, spans: Sequence[Span], positions: NDArray[np.int64]) -> Digest:
    """That of the samples at these positions in the spans, in this order."""
    picked = np.empty((len(positions), len(schema.fields)), np.uint64)
    for span, groups in rows_at(spans, positions):
        rows, places = map(np.concatenate, zip(*groups, strict=True))
        needed = span._replace(low=int(rows[0]), high=int(rows[-1]) + 1)
        for first_row, hashes in value_hashes(schema, needed):
            among = slice(*np.searchsorted(rows, [first_row, first_row + len(hashes)]))
            picked[places[among]] = hashes[rows[among] - first_row]
    return Digest.of(picked)


def with_digests(span: Span, schema: Schema) -> Block:
    """The block, which `span` covers, with its digests."""
    return msgspec.structs.replace(span.block, digests=_of_span(schema, span).as_text())


def value_hashes(schema: Schema, span: Span) -> Iterator[tuple[int, Hashes]]:
    """Yields the hashes of some rows at a time, with the number of the first."""
    with BlockReader(span, schema) as reader:
        for first_row, table in reader.tables():
            hashes = reader.content_checks(first_row, table).view(np.uint64)
            for index, field in enumerate(schema.fields):
                shapes = table[:, reader.columns.of[index]][:, SHAPE : SHAPE + len(field.shape)]
                for sizes in shapes.T.astype(np.uint64):
                    hashes[:, index] = _mixed(hashes[:, index]) + sizes
            yield first_row, _mixed(hashes)


def _is_listed(span: Span) -> bool:
    return bool(span.block.digests) and span.rows == span.block.rows


def _of_span(schema: Schema, span: Span) -> Digest:
    if _is_listed(span):
        return Digest(span.rows, tuple(int(text, 16) for text in span.block.digests))
    return _joined(schema, (Digest.of(hashes) for _, hashes in value_hashes(schema, span)))


def _joined(schema: Schema, digests: Iterable[Digest]) -> Digest:
    return functools.reduce(Digest.followed_by, digests, Digest(0, (0,) * len(schema.fields)))


def _mixed(numbers: Hashes) -> Hashes:
    """The last step of SplitMix64, which gives different numbers for different numbers."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
