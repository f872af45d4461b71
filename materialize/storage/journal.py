"""The journal's chunks: half a second of one worker's samples each, in a format-neutral file.

A chunk holds each field's values, the row table, a JSON header, and the header's length and hash.
Chunks are not flushed to the disk, which would slow cheap sources: they outlive a killed process
as they are, and after a power cut those that fail their checksums are made again.

The header has the record of what the samples were made from. Release 0.2 kept that in logs of
notes, which a build that takes over its journal moves into the draft.
"""

import contextlib
import os
import struct
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from materialize.errors import CorruptCacheError
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.storage.block import Block, File, Span
from materialize.storage.files import LINE, replacing, round_up
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Record
from materialize.storage.stores import LocalStore
from materialize.storage.table import (
    AFTER,
    CHECK,
    GUARD,
    SHAPE,
    SIZE,
    START,
    Columns,
    fingerprint,
    guards,
    raw_check_rows,
)

_FOOTER = struct.Struct("<Qq")


class Chunk(msgspec.Struct, frozen=True):
    block: Block
    # None if the chunk stands for nothing but empty batches.
    schema: Schema | None
    # Whether its first sample is the first from a newly started copy of the source.
    opens_stream: bool
    # None if the manifest or draft of its lineage holds the record.
    record: Record | None = None

    def span(self, journal: Path) -> Span:
        return Span(LocalStore(journal), self.block, 0, self.block.rows)


def write_chunk(
    journal: Path,
    lineage: str,
    schema: Schema | None,
    samples: Sequence[Encoded],
    cursors: Sequence[int],
    opens_stream: bool = False,
    stop: int | None = None,
    record: Record | None = None,
) -> Path:
    """Commits samples. `cursors` has the one before each sample, and the one after the last.

    `stop` is a later cursor, if the source gives nothing between the last sample and there.
    """
    name = f"{lineage}-{cursors[0]}-{len(samples)}-{uuid.uuid4().hex[:8]}.chunk"
    salt, table_offset, total = fingerprint(name.encode()) % 2**48, 0, 0
    has_raw_checks = False
    with replacing(journal / name, durable=False) as file:
        if schema:
            columns = Columns(schema)
            table = np.empty((len(samples), columns.width), np.int64)
            table[:, AFTER] = cursors[1:]
            # A column starts at a multiple of its row size. Largest first, that wastes least.
            for index, field in sorted(enumerate(schema.fields), key=lambda f: -f[1].row_bytes):
                values = [sample.values[index] for sample in samples]
                entries = table[:, columns.of[index]]
                entries[:, CHECK] = [*map(fingerprint, values)]
                entries[:, SIZE] = sizes = np.array([*map(len, values)])
                entries[:, SHAPE:] = [sample.shapes[index] for sample in samples]
                start = file.seek(round_up(file.tell(), field.row_bytes or 1))
                entries[:, START] = start + sizes.cumsum() - sizes
                file.writelines(values)
                total += int(sizes.sum())
            table[:, GUARD] = guards(table, salt, 0)
            table_offset = file.seek(round_up(file.tell(), columns.row_bytes))
            file.write(table.tobytes())
            if has_raw_checks := bool(columns.exact):
                raw_checks = np.array([sample.raw_checks for sample in samples], np.int64)
                file.write(raw_check_rows(raw_checks, salt, 0))
        block = Block(
            format="chunk",
            rows=len(samples),
            bytes=total,
            first=cursors[0],
            stop=cursors[-1] if stop is None else stop,
            salt=salt,
            table=name,
            table_offset=table_offset,
            fields=(name,) * len(schema.fields) if schema else (),
            files={name: File(file.tell())},
            has_raw_checks=has_raw_checks,
        )
        header = msgspec.json.encode(Chunk(block, schema, opens_stream, record))
        file.write(bytes(-(file.tell() + len(header) + _FOOTER.size) % LINE))
        file.write(header + _FOOTER.pack(len(header), fingerprint(header)))
    return journal / name


def read_chunk(path: Path) -> Chunk:
    """Reads and checks a chunk's header."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _FOOTER.size, 0))
            length, check = _FOOTER.unpack(file.read())
            if length > size - _FOOTER.size:
                raise ValueError("it is cut short")
            file.seek(size - _FOOTER.size - length)
            header = file.read(length)
        if fingerprint(header) != check:
            raise ValueError("its header fails its checksum")
        chunk = msgspec.json.decode(header, type=Chunk)
        if chunk.block.files.keys() != {path.name} or chunk.block.format != "chunk":
            raise ValueError("it describes another file")
        if bool(chunk.schema) != bool(chunk.block.rows):
            raise ValueError("its header contradicts itself")
        block = msgspec.structs.replace(chunk.block, files={path.name: File(size)})
        if chunk.schema:
            chunk.schema.validate()
            block.validate(chunk.schema)
    except (ValueError, struct.error, msgspec.MsgspecError, RecursionError) as error:
        raise CorruptCacheError(f"{path} is damaged: {error}.") from None
    return msgspec.structs.replace(chunk, block=block)


def with_chunk_records(folder: Folder, draft: Manifest) -> Manifest:
    """The draft, with the records of its chunks added to its own."""
    record = draft.record()
    for chunk in readable_chunks(folder, draft.lineage):
        record.add(chunk.record)
    for note in _notes(folder, draft.lineage):
        record.add(note)
    return draft.with_record(record)


def drop_chunks_of_damaged_notes(folder: Folder, lineage: str) -> None:
    """Nothing says any longer what their samples were made from."""
    if None in _notes(folder, lineage):
        for chunk in readable_chunks(folder, lineage):
            if chunk.record is None:
                folder.journal.remove(chunk.block.table)


def readable_chunks(folder: Folder, lineage: str) -> Iterator[Chunk]:
    for name in folder.chunk_names(lineage):
        # A running builder may just have sealed it. A damaged one is made again.
        with contextlib.suppress(FileNotFoundError, CorruptCacheError):
            yield read_chunk(folder.journal.path / name)


def _notes(folder: Folder, lineage: str) -> list[Record | None]:
    """None stands for a damaged line."""
    lines = []
    for name in folder.note_logs(lineage):
        with contextlib.suppress(FileNotFoundError):
            lines += (folder.journal.path / name).read_bytes().splitlines()
    return [_note(line) for line in lines]


def _note(line: bytes) -> Record | None:
    check, _, text = line.partition(b" ")
    if check == b"%d" % fingerprint(text):
        with contextlib.suppress(ValueError, msgspec.MsgspecError, RecursionError):
            return msgspec.json.decode(text, type=Record)
    return None
