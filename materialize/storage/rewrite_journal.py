"""Gives an unfinished build other exact codecs, so that it goes on with those and loses nothing.

The new chunks are written beside the old ones, and the draft says which of them count. So a kill
at any point leaves one whole set.
"""

import contextlib
from collections.abc import Mapping

import msgspec

from materialize.errors import CorruptCacheError
from materialize.storage.block import BlockReader
from materialize.storage.chunk import Chunk, read_chunk, write_chunk
from materialize.storage.folder import Folder
from materialize.storage.manifest import Manifest
from materialize.storage.rewrite import Recoder, rewritten
from materialize.storage.table import AFTER, item_at


def rewrite_journal(folder: Folder, draft: Manifest, codecs: Mapping[str, str]) -> None:
    """The caller holds the lock."""
    new = rewritten(draft, folder, folder, draft.format, codecs)
    old_chunks = folder.chunk_names(draft.lineage)
    for name in old_chunks:
        # What is damaged is made again, as after any other stop.
        with contextlib.suppress(CorruptCacheError):
            _rewrite_chunk(folder, draft, read_chunk(folder.journal.path / name), codecs)
    folder.write_draft(
        msgspec.structs.replace(new, codecs=dict(codecs), reached=draft.reached, listing="")
    )
    for name in old_chunks:
        folder.journal.remove(name)


def _rewrite_chunk(
    folder: Folder, draft: Manifest, chunk: Chunk, codecs: Mapping[str, str]
) -> None:
    journal, block = folder.journal.path, chunk.block
    if chunk.schema is None:
        write_chunk(
            journal, draft.lineage, None, [], [block.first, block.stop], record=chunk.record
        )
        return
    recoder, cursor = Recoder(chunk.schema, codecs), block.first
    with (
        recoder.recoded(chunk.span(journal), folder.path, item_at(block.first)) as span,
        BlockReader(span, recoder.new) as reader,
    ):
        for group in reader.checked_row_groups():
            cursors = [cursor, *group.table[:, AFTER].tolist()]
            is_last = group.first_row + len(group.table) == block.rows
            write_chunk(
                journal,
                draft.lineage,
                recoder.new,
                reader.stored_samples(group),
                cursors,
                opens_stream=chunk.opens_stream and not group.first_row,
                stop=block.stop if is_last else None,
                record=chunk.record,
            )
            cursor = cursors[-1]
