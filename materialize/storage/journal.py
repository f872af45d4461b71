"""Gathers what the samples of an unfinished build were made from.

The draft has the record of what is sealed, and each chunk has its own. Release 0.2 kept the
chunks' records in logs of notes, which a build that takes over its journal moves into the draft.
"""

import contextlib
from collections.abc import Iterator

import msgspec

from materialize.errors import CorruptCacheError
from materialize.storage.chunk import Chunk, read_chunk
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.records import Record
from materialize.storage.table import fingerprint


def with_chunk_records(folder: Folder, draft: Manifest) -> Manifest:
    """The draft, with the records of its chunks added to its own."""
    record = draft.record()
    for chunk in _readable_chunks(folder, draft.lineage):
        record.add(chunk.record)
    for note in _notes(folder, draft.lineage):
        record.add(note)
    return draft.with_record(record)


def drop_chunks_of_damaged_notes(folder: Folder, lineage: str) -> None:
    """Nothing says any longer what their samples were made from."""
    if None in _notes(folder, lineage):
        for chunk in _readable_chunks(folder, lineage):
            if chunk.record is None:
                folder.journal.remove(chunk.block.table)


def _readable_chunks(folder: Folder, lineage: str) -> Iterator[Chunk]:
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
