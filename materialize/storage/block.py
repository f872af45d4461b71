"""A block is a run of samples on disk: a shard, or a chunk of the journal.

`BlockReader` is the one way in which Python reads its rows, and it checks all that it gives.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from materialize.errors import CorruptCacheError
from materialize.limits import MAX_SAMPLE_BYTES
from materialize.schema.checksums import LARGE_VALUE_BYTES, row_fingerprints, unsigned_fingerprint
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.schema.values import decode
from materialize.storage.access import Files, Fill, LocalFiles, MappedFiles, RemoteFiles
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
    row_hashes,
)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Shift = Annotated[int, msgspec.Meta(ge=-(2**61), le=2**61)]
_Digests = tuple[Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")], ...]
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
# From this many rows, NumPy's calls save more than they cost.
_MANY_ROWS = 16
# Rows are cheaper to read in one run than one by one, even if only one in this many is wanted.
_SPARSEST_RUN = 8
_LONGEST_RUN_BYTES = 8 << 20
# Up to this size, it is quicker to copy a value than to make a view of it.
_SMALL_VALUE_BYTES = 512

Value = bytes | memoryview
Numbers = list[int] | NDArray[np.int64]
Places = Numbers | range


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
    shift: _Shift = 0
    # Whether the second table follows the first (see storage.table).
    has_raw_checks: bool = False
    # For a shard, each field's digest (see storage.snapshots). Releases up to 0.2 wrote none.
    digests: _Digests = ()
    # Whether it holds just the new samples of one update. Such shards are joined now and then.
    from_update: bool = False

    @property
    def number(self) -> int:
        return int(self.table.split("-")[1])

    def validate(self, schema: Schema, used_rows: int | None = None) -> None:
        """Raises `ValueError` unless the files have room for what the block claims.

        If only some rows are used, the others need not fit the schema.
        """
        if not {self.table, *self.fields} <= self.files.keys() or self.first > self.stop:
            raise ValueError(f"the entry of {self.table} contradicts itself")
        if len(self.digests) not in (0, len(schema.fields)):
            raise ValueError(f"the digests of {self.table} are those of other fields")
        needs = [(self.table, self.table_offset + self.rows * Columns(schema).row_bytes)]
        pairs = zip(self.fields, schema.fields, strict=True)
        rows = self.rows if used_rows is None else used_rows
        needs += [(name, rows * field.row_bytes) for name, field in pairs]
        for name, size in needs:
            if size > self.files[name].size:
                raise ValueError(f"{name} is too small for {self.rows} samples")


class Run(msgspec.Struct, frozen=True, array_like=True):
    """A manifest's entry for rows `low` up to `high` of one of its shards."""

    shard: Count
    low: Count
    high: Count
    first: Count
    stop: Count
    shift: _Shift
    # A draft leaves these out.
    bytes: Count = 0
    digests: _Digests = ()

    @property
    def rows(self) -> int:
        return self.high - self.low


class Span(NamedTuple):
    """Rows `low` up to `high` of a block."""

    store: Store
    block: Block
    low: int
    high: int
    # The run that it is, or is a part of. The block then has that run's cursors.
    run: Run | None = None

    @property
    def rows(self) -> int:
        return self.high - self.low

    @property
    def listed(self) -> Block | Run:
        """The entry of the manifest that it is, or is a part of."""
        return self.run or self.block

    @property
    def listed_low(self) -> int:
        return self.run.low if self.run else 0

    def url(self, name: str) -> str:
        return f"{self.store.url}/{name}"


def cut(spans: list[Span], start: int, stop: int) -> list[Span]:
    """The part of `spans` that holds their samples `start` up to `stop`."""
    kept = []
    for span in spans:
        low, high = max(start, 0), min(stop, span.rows)
        if low < high:
            is_whole = high - low == span.rows
            kept.append(
                span if is_whole else span._replace(low=span.low + low, high=span.low + high)
            )
        start, stop = start - span.rows, stop - span.rows
    return kept


def rows_at(
    spans: Sequence[Span], positions: NDArray[np.int64]
) -> Iterator[tuple[Span, list[tuple[Numbers, Numbers]]]]:
    """Finds samples by their positions in `spans`. Yields each span that has some, with its groups.

    A group is the sorted numbers of up to a few thousand rows, and their places in `positions`.
    """
    places = np.argsort(positions, kind="stable")
    ordered = positions[places]
    ends = np.cumsum([span.rows for span in spans])
    edges = np.searchsorted(ordered, [0, *ends])
    for number in np.flatnonzero(np.diff(edges)).tolist():
        span, (low, high) = spans[number], edges[number : number + 2].tolist()
        rows, here = ordered[low:high] + (span.high - ends[number]), places[low:high]
        groups = (slice(start, start + _GROUP_ROWS) for start in range(0, len(rows), _GROUP_ROWS))
        yield span, [(rows[group], here[group]) for group in groups]


def sample_bytes(spans: list[Span]) -> int:
    """About how large a sample is, with its row of the table."""
    rows = sum(span.listed.rows for span in spans)
    return sum(span.listed.bytes for span in spans) // max(rows, 1) + 64


class Rows(NamedTuple):
    """Some checked rows of a block's table, in its order. Their values are not yet read."""

    numbers: Numbers
    table: Table
    # Whether they are many and close together.
    is_run: bool


class RowGroup(NamedTuple):
    """Some consecutive rows in memory: `values[field][row]`."""

    first_row: int
    table: Table
    values: list[list[Value]]


def table_row(span: Span, schema: Schema, number: int) -> Table:
    """One checked row of the span's table. It is numbered as in the block."""
    with BlockReader(span._replace(low=number, high=number + 1), schema) as reader:
        _, table = next(reader.tables())
    row: Table = table[0]
    return row


class BlockReader:
    """Reads a span. Its files stay open, and so readable, until the end of its `with`.

    Rows are numbered as in the block, and fields as in the schema. A few scattered rows are read in
    plain Python, since a shuffled batch of a large cache has only one or two in each block.
    """

    def __init__(
        self,
        span: Span,
        schema: Schema,
        columns: Columns | None = None,
        files: Files | None = None,
    ) -> None:
        """Whoever makes many readers can give them `columns` and `files` to share."""
        self.span, self.schema, self.columns = span, schema, columns or Columns(schema)
        self._files: Files = files or (LocalFiles() if span.store.is_local else RemoteFiles())
        self._is_mapped = isinstance(files, MappedFiles)

    def __enter__(self) -> "BlockReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def open(self, name: str) -> Fill:
        try:
            return self._files.open(self.span.store, name)
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None

    def _mapped_rows(self, name: str, start: int, size: int, last: int) -> NDArray[np.uint8]:
        """A mapped file from `start` on, as rows of `size` bytes, up to the row `last`."""
        assert isinstance(self._files, MappedFiles)
        try:
            memory = self._files.memory(self.span.store, name)
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None
        if start < 0:
            raise self._damaged(self.span.block.table, f"points outside {name}")
        if start + (last + 1) * size > len(memory):
            raise self._damaged(name, "is cut short")
        return np.ndarray((last + 1, size), np.uint8, memory, start)

    def undecodable(self, field: int) -> CorruptCacheError:
        return self._damaged(self.span.block.fields[field], "holds a value of an impossible shape")

    def tables(self) -> Iterator[tuple[int, Table]]:
        """Yields the span's table in parts, each with the number of its first row."""
        for low in range(self.span.low, self.span.high, _GROUP_ROWS):
            high = min(low + _GROUP_ROWS, self.span.high)
            table = self._checked(self._table(low, high), np.arange(low, high))
            table[:, AFTER] += self.span.block.shift
            yield low, table

    def rows(self, numbers: Numbers) -> Rows:
        """Those with these numbers, which may repeat. Their cursors are not shifted.

        The numbers must be sorted, unless the files are mapped.
        """
        if self._is_mapped and len(numbers) >= _MANY_ROWS:
            numbers, block, size = np.asarray(numbers), self.span.block, self.columns.row_bytes
            whole = self._mapped_rows(block.table, block.table_offset, size, int(numbers.max()))
            table = whole.take(numbers, 0).view(np.int64)
            is_dense = 0 <= numbers[-1] - numbers[0] < len(numbers) * _SPARSEST_RUN
            is_run = bool(is_dense and (numbers[:-1] <= numbers[1:]).all())
            return Rows(numbers, self._checked(table, numbers), is_run)
        count, low, high = len(numbers), int(numbers[0]), int(numbers[-1]) + 1
        if count >= _MANY_ROWS and high - low <= count * _SPARSEST_RUN:
            numbers = np.asarray(numbers)
            table = self._table(low, high)[numbers - low]
            return Rows(numbers, self._checked(table, numbers), is_run=True)
        numbers = numbers if isinstance(numbers, list) else numbers.tolist()
        return Rows(numbers, self._scattered_rows(numbers), is_run=False)

    def _table(self, low: int, high: int) -> Table:
        block, size = self.span.block, self.columns.row_bytes
        data = self._read(block.table, block.table_offset + low * size, (high - low) * size)
        return data.view(np.int64).reshape(high - low, -1)

    def _checked(self, table: Table, numbers: NDArray[np.int64]) -> Table:
        sizes = table[:, self.columns.every(SIZE)]
        are_guarded = (table[:, GUARD] == row_hashes(table) + numbers + self.span.block.salt).all()
        if not are_guarded or not 0 <= sizes.min() <= sizes.max() <= MAX_SAMPLE_BYTES:
            raise self._damaged_table()
        return table

    def _scattered_rows(self, numbers: list[int]) -> Table:
        block, size = self.span.block, self.columns.row_bytes
        content, row = bytearray(), memoryview(bytearray(size))
        fill, words, guarded = self.open(block.table), row.cast("Q"), row[8:]
        for number in numbers:
            if not fill(block.table_offset + number * size, row):
                raise self._damaged(block.table, "is cut short")
            # As in storage.table.guards, where the sum wraps around.
            if (unsigned_fingerprint(guarded) + block.salt + number - words[GUARD]) % 2**64:
                raise self._damaged_table()
            content += row
        return np.ndarray((len(numbers), self.columns.width), np.int64, content)

    def values(self, rows: Rows, field: int) -> Iterable[Value]:
        """The stored bytes of one field in each row."""
        if not rows.is_run:
            return self._one_by_one(rows, field)
        entries = rows.table[:, self.columns.of[field]]
        first, stop = int(entries[0, START]), int(entries[-1, START]) + int(entries[-1, SIZE])
        if stop - first > _LONGEST_RUN_BYTES:
            return self._one_by_one(rows, field)
        data: Value = self._read(self.span.block.fields[field], first, stop - first).data
        if len(data) <= len(entries) * _SMALL_VALUE_BYTES:
            data = bytes(data)
        starts = entries[:, START] - first
        ranges = zip(starts.tolist(), (starts + entries[:, SIZE]).tolist(), strict=True)
        return self._checked_values(rows, field, [data[start:end] for start, end in ranges])

    def read_into(self, rows: Rows, field: int, memory: memoryview, places: Places) -> None:
        """For a field of one size. `memory` has room for some values, and each row has a place."""
        size = self.columns.value_bytes[field]
        if self._is_mapped and (len(rows.numbers) >= _MANY_ROWS or size >= LARGE_VALUE_BYTES):
            self._take_into(rows, field, np.frombuffer(memory, np.uint8).reshape(-1, size), places)
            return
        if rows.is_run and size <= _SMALL_VALUE_BYTES:
            first = int(rows.table[0, self.columns.of[field].start + START])
            among = np.subtract(rows.numbers, rows.numbers[0])
            run = self._read(self.span.block.fields[field], first, int(among[-1] + 1) * size)
            values = run.view(f"V{size}")[among]
            self._checked_values(rows, field, values.tolist())
            np.frombuffer(memory, values.dtype)[places] = values
            return
        fill, entries = self.open(self.span.block.fields[field]), self._entries(rows, field)
        for number, entry, at in zip(rows.numbers, entries, map(int, places), strict=False):
            self._read_value(fill, field, number, entry, memory[at * size : (at + 1) * size])

    def _take_into(self, rows: Rows, field: int, room: NDArray[np.uint8], places: Places) -> None:
        """It takes few calls, during which other threads may run."""
        numbers, size = np.asarray(rows.numbers), room.shape[1]
        start = int(rows.table[0, self.columns.of[field].start + START]) - int(numbers[0]) * size
        whole = self._mapped_rows(self.span.block.fields[field], start, size, int(numbers.max()))
        if isinstance(places, range):
            # In its default mode, `take` would copy them twice.
            whole.take(numbers, 0, room[places.start : places.stop], "clip")
        elif size < LARGE_VALUE_BYTES:
            room[places] = whole.take(numbers, 0)
        else:
            for place, number in zip(places, rows.numbers, strict=True):
                room[place] = whole[number]
        at = np.arange(places.start, places.stop) if isinstance(places, range) else np.array(places)
        if size <= _SMALL_VALUE_BYTES:
            checks = fingerprints(room.view(f"V{size}").ravel()[at].tolist())
        else:
            checks = row_fingerprints(room, at.tolist())
        self._compare(rows, field, checks)

    def _one_by_one(self, rows: Rows, field: int) -> Iterator[memoryview]:
        fill = self.open(self.span.block.fields[field])
        for number, entry in zip(rows.numbers, self._entries(rows, field), strict=False):
            if not 0 <= entry[SIZE] <= MAX_SAMPLE_BYTES:
                raise self._damaged_table()
            buffer = memoryview(bytearray(entry[SIZE]))
            self._read_value(fill, field, number, entry, buffer)
            yield buffer

    def _entries(self, rows: Rows, field: int) -> list[list[int]]:
        entries: list[list[int]] = rows.table[:, self.columns.of[field]].tolist()
        return entries

    def _read_value(
        self, fill: Fill, field: int, row: int, entry: list[int], buffer: memoryview
    ) -> None:
        """It is checked as soon as it is read, while it is in the CPU's cache."""
        block = self.span.block
        name = block.fields[field]
        if not 0 <= entry[START] <= block.files[name].size:
            raise self._damaged(block.table, f"points outside {name}")
        if not fill(entry[START], buffer):
            raise self._damaged(name, "is cut short")
        if (unsigned_fingerprint(buffer) - entry[CHECK]) % 2**64:
            raise self._failed_check(field, row)

    def _checked_values(self, rows: Rows, field: int, values: list[Value]) -> list[Value]:
        self._compare(rows, field, fingerprints(values))
        return values

    def _compare(self, rows: Rows, field: int, checks: Table) -> None:
        wrong = checks != rows.table[:, self.columns.of[field].start + CHECK]
        if wrong.any():
            raise self._failed_check(field, rows.numbers[wrong.argmax()])

    def decoded(self, field: int, table: Table, values: Iterable[Value]) -> Iterator[Any]:
        """The NumPy values that these stored ones stand for. `table` has their rows."""
        kind = self.schema.fields[field]
        if kind.dtype == "string" and not kind.shape and not kind.codec:
            return map(bytes, values)
        extents = table[:, self.columns.of[field]][:, SHAPE:].tolist()
        return map(functools.partial(self._decoded, field), extents, values)

    def _decoded(self, field: int, extent: list[int], value: Value) -> Any:
        try:
            return decode(self.schema.fields[field], extent, value)
        except ValueError:
            raise self.undecodable(field) from None

    def content_checks(self, first_row: int, table: Table) -> Table:
        """The checks of consecutive rows' values before any exact codec, by row and field.

        Releases up to 0.2 did not keep these. Their stored bytes stand in, then and ever after.
        """
        block, columns = self.span.block, self.columns
        checks = table[:, columns.every(CHECK)]
        if block.has_raw_checks:
            size = columns.raw_row_bytes
            start = block.table_offset + block.rows * columns.row_bytes + first_row * size
            data = self._read(block.table, start, len(table) * size)
            raw = data.view(np.int64).reshape(len(table), -1)
            if (raw[:, GUARD] != guards(raw, block.salt, first_row)).any():
                raise self._damaged_table()
            checks[:, columns.exact] = raw[:, GUARD + 1 :]
        return checks

    def raw_checks(self, first_row: int, table: Table) -> Table:
        """Those of the fields that have exact codecs."""
        return self.content_checks(first_row, table)[:, self.columns.exact]

    def checked_row_groups(self) -> Iterator[RowGroup]:
        """Yields all of the span, a few megabytes at a time."""
        fields = range(len(self.schema.fields))
        for low, table in self.tables():
            if self.span.block.has_raw_checks:
                self.content_checks(low, table)
            ends = raw_sizes(self.schema, table).sum(1).cumsum()
            edges = np.flatnonzero(np.diff(ends // _GROUP_BYTES)) + 1
            for first, part in zip(
                [low, *(low + edges).tolist()], np.split(table, edges), strict=True
            ):
                rows = Rows(np.arange(first, first + len(part)), part, is_run=True)
                yield RowGroup(first, part, [list(self.values(rows, field)) for field in fields])

    def stored_samples(self, group: RowGroup) -> list[Encoded]:
        """Copies rows out as a worker gave them, for a chunk of the journal."""
        raw_checks = self.raw_checks(group.first_row, group.table).tolist()
        rows = zip(group.table.tolist(), raw_checks, *group.values, strict=True)
        return [
            Encoded(
                self.schema,
                [tuple(row[columns][SHAPE:]) for columns in self.columns.of],
                [bytes(value) for value in values],
                raw_checks=tuple(checks),
            )
            for row, checks, *values in rows
        ]

    def samples(self) -> Iterator[Any]:
        """Yields each sample of the span, as NumPy values that share no memory."""
        for group in self.checked_row_groups():
            fields = [self.decoded(at, group.table, one) for at, one in enumerate(group.values)]
            yield from map(self.schema.tree.pack, zip(*fields, strict=True))

    def _read(self, name: str, start: int, size: int) -> NDArray[np.uint8]:
        if start < 0 or size < 0 or start + size > self.span.block.files[name].size:
            raise self._damaged(self.span.block.table, f"points outside {name}")
        data = np.empty(size, np.uint8)
        if not self.open(name)(start, data.data):
            raise self._damaged(name, "is cut short")
        return data

    def _damaged(self, name: str, what: str) -> CorruptCacheError:
        return CorruptCacheError(f"{self.span.url(name)} {what}. {REMEDY}")

    def _damaged_table(self) -> CorruptCacheError:
        return self._damaged(self.span.block.table, "has a damaged row table")

    def _failed_check(self, field: int, row: int) -> CorruptCacheError:
        return self._damaged(self.span.block.fields[field], f"fails its checksum at row {row}")
