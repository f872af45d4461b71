"""Seals runs of samples into one immutable shard."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import IO, Protocol

import msgspec
import numpy as np

from materialize.schema.fields import Field, Schema
from materialize.storage.block import Block, BlockReader, File, RowGroup, Span
from materialize.storage.files import (
    LINE,
    checksum,
    flushing_meanwhile,
    round_up,
    sync,
    temporary_name,
)
from materialize.storage.formats import Hdf5Writer, TfWriter
from materialize.storage.manifest import Format
from materialize.storage.snapshots import with_digests
from materialize.storage.stores import LocalStore
from materialize.storage.table import (
    AFTER,
    GUARD,
    SHAPE,
    SIZE,
    START,
    Columns,
    Table,
    guards,
    raw_check_rows,
)


class Writer(Protocol):
    """A format only writes, and says where the bytes lie."""

    field_suffixes: list[str]
    unpadded_suffixes: list[str]

    def start(self, rows: int, sizes: list[int]) -> None:
        """Creates the files, given each field's total bytes."""

    def write(self, group: RowGroup) -> Table:
        """Appends rows. Returns the offset of each value, by row and field."""

    def finish(self) -> None: ...

    def close(self) -> None: ...


def seal(
    folder: Path, format: Format, number: int, schema: Schema, spans: list[Span], first: int
) -> Block:
    """Writes the shard that starts at cursor `first`. Its files depend on its samples alone."""
    schema, sizes, digest = _survey(format, schema, spans)
    stem, salt = f"shard-{number:05}-{digest}", int(digest, 16)
    prefix, rows = folder / temporary_name(), sum(span.rows for span in spans)
    writer: Writer = (TfWriter if format == "tf" else Hdf5Writer)(prefix, schema)
    suffixes = sorted({".rows", *writer.field_suffixes, *writer.unpadded_suffixes})
    paths, files = [prefix.with_suffix(suffix) for suffix in suffixes], {}
    try:
        with contextlib.closing(writer), prefix.with_suffix(".rows").open("wb") as table_file:
            writer.start(rows, sizes)
            with flushing_meanwhile(paths):
                stop = _copy_rows(spans, schema, salt, writer, table_file)
                writer.finish()
                writer.close()
                table_file.flush()
                for path in paths:
                    if path.suffix in writer.field_suffixes:
                        os.truncate(path, round_up(path.stat().st_size or 1, LINE))
                    with path.open("rb") as file:
                        files[stem + path.suffix] = File(path.stat().st_size, checksum(file))
        for path in paths:
            os.replace(path, folder / (stem + path.suffix))
        sync(folder)
    finally:
        for path in paths:
            path.unlink(missing_ok=True)
    block = Block(
        format=format,
        rows=rows,
        bytes=sum(sizes),
        first=first,
        stop=stop,
        salt=salt,
        table=f"{stem}.rows",
        table_offset=0,
        fields=tuple(stem + suffix for suffix in writer.field_suffixes),
        files=files,
        has_raw_checks=bool(Columns(schema).exact),
    )
    return with_digests(Span(LocalStore(folder), block, 0, rows), schema)


def _copy_rows(
    spans: list[Span], schema: Schema, salt: int, writer: Writer, table_file: IO[bytes]
) -> int:
    """Returns the cursor after the last row."""
    rows, columns = 0, Columns(schema)
    table_bytes = sum(span.rows for span in spans) * columns.row_bytes
    for span in spans:
        with BlockReader(span, schema) as reader:
            for group in reader.checked_row_groups():
                table = group.table.copy()
                table[:, columns.every(START)] = writer.write(group)
                table[:, GUARD] = guards(table, salt, rows)
                table_file.write(table.tobytes())
                if columns.exact:
                    raw_checks = reader.raw_checks(group.first_row, group.table)
                    table_file.seek(table_bytes + rows * columns.raw_row_bytes)
                    table_file.write(raw_check_rows(raw_checks, salt, rows))
                    table_file.seek((rows + len(table)) * columns.row_bytes)
                rows += len(table)
    return int(table[-1, AFTER])


def narrowest_schema(span: Span, schema: Schema) -> Schema:
    """`schema`, with each dimension fixed that does not vary among these samples."""
    return _survey("tf", schema, [span])[0]


def _survey(format: Format, schema: Schema, spans: list[Span]) -> tuple[Schema, list[int], str]:
    """Returns these samples' own narrowest schema, each field's bytes, and a hash of it all."""
    columns = Columns(schema)
    sizes = np.zeros(len(schema.fields), np.int64)
    low, high = np.full(columns.width, 2**62), np.zeros(columns.width, np.int64)
    digest = hashlib.sha256(format.encode())
    for span in spans:
        with BlockReader(span, schema) as reader:
            for first_row, table in reader.tables():
                sizes += table[:, columns.every(SIZE)].sum(0)
                low, high = np.minimum(low, table.min(0)), np.maximum(high, table.max(0))
                content = np.delete(table, [GUARD, *columns.every(START)], 1)
                if columns.exact:
                    content = np.hstack([content, reader.raw_checks(first_row, table)])
                digest.update(content.tobytes())
    fields = []
    for field, at in zip(schema.fields, columns.of, strict=True):
        ranges = zip(low[at][SHAPE:].tolist(), high[at][SHAPE:].tolist(), strict=True)
        extent = tuple(least if least == most else None for least, most in ranges)
        fields.append(Field(field.dtype, extent[: len(field.shape)], field.codec))
    own = Schema(schema.tree, tuple(fields))
    digest.update(msgspec.json.encode(own))
    return own, sizes.tolist(), digest.hexdigest()[:12]
