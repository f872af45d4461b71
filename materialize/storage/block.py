"""A block is a run of samples on disk: a shard, or a chunk of the journal."""

import contextlib
from collections.abc import Iterator
from typing import IO, Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from materialize.errors import CorruptCacheError
from materialize.limits import MAX_SAMPLE_BYTES
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.schema.values import decode
from materialize.storage.stores import Store
from materialize.storage.table import (
    AFTER,
    CHECK,
    GUARD,
    SHAPE,
    SIZE,
    START,
    Columns,
    Table,
    fingerprints,
    guards,
    raw_sizes,
)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
SHARD_FILE = r"shard-\d{5,12}-[0-9a-f]{12}\.(rows|h5|index|data-\d{5}-of-\d{5})"
CHUNK_FILE = r"[0-9a-f]{12}-\d{1,19}-\d{1,19}-[0-9a-f]{8}\.chunk"
# No name can hold a separator, so none can lead out of the folder.
FileName = Annotated[str, msgspec.Meta(pattern=rf"^({SHARD_FILE}|{CHUNK_FILE})\Z")]
REMEDY = (
    "Once `materialize verify` has seen this, the next build remakes only what is damaged. "
    "In a bucket, `materialize copy` an undamaged cache over it instead."
)

# Reading goes one group of rows at a time, so that memory does not grow with a block.
_GROUP_ROWS = 4096
_GROUP_BYTES = 4 << 20


class File(msgspec.Struct, frozen=True):
    size: Count
    crc32c: Count = 0


class Block(msgspec.Struct, frozen=True, omit_defaults=True):
    format: Literal["tf", "hdf5", "chunk"]
    rows: Count
    bytes: Count
    first: Count
    stop: Count
    salt: Annotated[int, msgspec.Meta(ge=0, lt=2**48)]
    table: FileName
    table_offset: Count
    fields: tuple[FileName, ...]
    files: dict[FileName, File]
    # Added to the cursors in its table, since inputs before it came or went after it was sealed.
    shift: Annotated[int, msgspec.Meta(ge=-(2**61), le=2**61)] = 0
    # Whether the second table follows the first (see storage.table).
    has_raw_checks: bool = False
    # For a shard, each field's digest (see storage.digests). Releases up to 0.2 wrote none.
    digests: tuple[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")], ...] = ()

    @property
    def number(self) -> int:
        return int(self.table.split("-")[1])

    def validate(self, schema: Schema) -> None:
        """Raises `ValueError` unless the files have room for what the block claims."""
        if not {self.table, *self.fields} <= self.files.keys() or self.first > self.stop:
            raise ValueError(f"the entry of {self.table} contradicts itself")
        if len(self.digests) not in (0, len(schema.fields)):
            raise ValueError(f"the digests of {self.table} are those of other fields")
        needs = [(self.table, self.table_offset + self.rows * Columns(schema).row_bytes)]
        pairs = zip(self.fields, schema.fields, strict=True)
        needs += [(name, self.rows * field.row_bytes) for name, field in pairs]
        for name, size in needs:
            if size > self.files[name].size:
                raise ValueError(f"{name} is too small for {self.rows} samples")


class Span(NamedTuple):
    """Rows `low` up to `high` of a block."""

    store: Store
    block: Block
    low: int
    high: int

    @property
    def rows(self) -> int:
        return self.high - self.low

    def url(self, name: str) -> str:
        return f"{self.store.url}/{name}"


def cut(spans: list[Span], start: int, stop: int) -> list[Span]:
    """The part of `spans` that holds their samples `start` up to `stop`."""
    kept = []
    for span in spans:
        low, high = max(start, 0), min(stop, span.rows)
        if low < high:
            kept.append(span._replace(low=span.low + low, high=span.low + high))
        start, stop = start - span.rows, stop - span.rows
    return kept


def sample_bytes(spans: list[Span]) -> int:
    """About how large a sample is, with its row of the table."""
    rows = sum(span.block.rows for span in spans)
    return sum(span.block.bytes for span in spans) // max(rows, 1) + 64


class RowGroup(NamedTuple):
    """Some consecutive rows in memory: `values[field][row]`."""

    first_row: int
    table: Table
    values: list[list[memoryview]]


class BlockReader(contextlib.ExitStack):
    """Reads a span from Python. Its files stay open, and so readable, until it is closed."""

    def __init__(self, span: Span, schema: Schema) -> None:
        super().__init__()
        self.span, self.schema, self.columns = span, schema, Columns(schema)
        self._files: dict[str, IO[bytes]] = {}

    def damaged(self, name: str, what: str) -> CorruptCacheError:
        return CorruptCacheError(f"{self.span.url(name)} {what}. {REMEDY}")

    def undecodable(self, field: int) -> CorruptCacheError:
        return self.damaged(self.span.block.fields[field], "holds a value of an impossible shape")

    def file(self, name: str) -> IO[bytes]:
        if name not in self._files:
            try:
                self._files[name] = self.enter_context(self.span.store.open(name))
            except FileNotFoundError:
                raise self.damaged(name, "is missing") from None
        return self._files[name]

    def _read(self, name: str, start: int, size: int) -> bytes:
        if start < 0 or size < 0 or start + size > self.span.block.files[name].size:
            raise self.damaged(self.span.block.table, f"points outside {name}")
        file = self.file(name)
        file.seek(start)
        data = file.read(size)
        if len(data) != size:
            raise self.damaged(name, "is cut short")
        return data

    def tables(self) -> Iterator[tuple[int, Table]]:
        """Yields checked parts of the table, each with the number of its first row."""
        block, size = self.span.block, self.columns.row_bytes
        for low in range(self.span.low, self.span.high, _GROUP_ROWS):
            rows = min(_GROUP_ROWS, self.span.high - low)
            data = self._read(block.table, block.table_offset + low * size, rows * size)
            table = np.frombuffer(data, np.int64).reshape(rows, -1)
            sizes = table[:, self.columns.every(SIZE)]
            if (table[:, GUARD] != guards(table, block.salt, low)).any() or not (
                0 <= sizes.min() <= sizes.max() <= MAX_SAMPLE_BYTES
            ):
                raise self.damaged(block.table, "has a damaged row table")
            if block.shift:
                table = table.copy()
                table[:, AFTER] += block.shift
            yield low, table

    def content_checks(self, first_row: int, table: Table) -> Table:
        """The checks of some rows' values before any exact codec, by row and field.

        Releases up to 0.2 did not keep these. Their stored bytes stand in, then and ever after.
        """
        block, columns = self.span.block, self.columns
        checks = table[:, columns.every(CHECK)]
        if block.has_raw_checks:
            size = columns.raw_row_bytes
            start = block.table_offset + block.rows * columns.row_bytes + first_row * size
            data = self._read(block.table, start, len(table) * size)
            raw = np.frombuffer(data, np.int64).reshape(len(table), -1)
            if (raw[:, GUARD] != guards(raw, block.salt, first_row)).any():
                raise self.damaged(block.table, "has a damaged row table")
            checks[:, columns.exact] = raw[:, GUARD + 1 :]
        return checks

    def raw_checks(self, first_row: int, table: Table) -> Table:
        """Those of the fields that have exact codecs."""
        return self.content_checks(first_row, table)[:, self.columns.exact]

    def row_groups(self) -> Iterator[RowGroup]:
        """Yields the rows with their values, which are not yet checked."""
        for low, table in self.tables():
            ends = raw_sizes(self.schema, table).sum(1).cumsum()
            edges = np.flatnonzero(np.diff(ends // _GROUP_BYTES)) + 1
            for offset, part in zip([0, *edges], np.split(table, edges), strict=True):
                pairs = zip(self.span.block.fields, self.columns.of, strict=True)
                values = [self._values(name, part[:, field]) for name, field in pairs]
                yield RowGroup(low + int(offset), part, values)

    def _values(self, name: str, entries: Table) -> list[memoryview]:
        base = int(entries[0, START])
        starts = entries[:, START] - base
        ends = (starts + entries[:, SIZE]).tolist()
        data = memoryview(self._read(name, base, ends[-1]))
        return [data[start:end] for start, end in zip(starts.tolist(), ends, strict=True)]

    def checked_row_groups(self) -> Iterator[RowGroup]:
        for group in self.row_groups():
            fields = zip(self.span.block.fields, self.columns.of, group.values, strict=True)
            for name, field, values in fields:
                wrong = group.table[:, field.start + CHECK] != fingerprints(values)
                if wrong.any():
                    row = group.first_row + wrong.argmax()
                    raise self.damaged(name, f"fails its checksum at row {row}")
            if self.span.block.has_raw_checks:
                self.content_checks(group.first_row, group.table)
            yield group

    def stored_samples(self, group: RowGroup) -> list[Encoded]:
        """Copies rows out as a worker gave them, for a chunk of the journal."""
        raw_checks = self.raw_checks(group.first_row, group.table).tolist()
        return [
            Encoded(
                self.schema,
                [tuple(row[columns][SHAPE:]) for columns in self.columns.of],
                [bytes(value) for value in values],
                raw_checks=tuple(checks),
            )
            for row, checks, *values in zip(
                group.table.tolist(), raw_checks, *group.values, strict=True
            )
        ]

    def samples(self) -> Iterator[Any]:
        """Yields checked samples of NumPy values."""
        for group in self.checked_row_groups():
            for row, *values in zip(group.table.tolist(), *group.values, strict=True):
                leaves = [self._decoded(index, row, data) for index, data in enumerate(values)]
                yield self.schema.tree.pack(leaves)

    def _decoded(self, field: int, row: list[int], data: memoryview) -> Any:
        try:
            return decode(self.schema.fields[field], row[self.columns.of[field]][SHAPE:], data)
        except ValueError:
            raise self.undecodable(field) from None
