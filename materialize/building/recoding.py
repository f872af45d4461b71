"""Gives a cache and its unfinished build the exact codecs of a request, before any more is drawn.

New samples are then small from the start, and a sample that the old codec refused can be stored.
"""

import contextlib
from collections.abc import Mapping

import msgspec

from materialize.building.planning.plan import Work, needs_other_codecs
from materialize.building.planning.survey import key_changes
from materialize.building.request import Request
from materialize.errors import CorruptCacheError
from materialize.storage.assembly import assembled
from materialize.storage.block import BlockReader
from materialize.storage.folder import Folder
from materialize.storage.journal import Chunk, read_chunk, write_chunk
from materialize.storage.manifest import Manifest
from materialize.storage.publish import publish
from materialize.storage.recoding import Recoder
from materialize.storage.table import AFTER, item_at


def recode(request: Request, folder: Folder, work: Work) -> bool:
    """Returns whether the folder may have changed, so that the plan must be made again."""
    codecs = request.options.codecs
    if codecs is None or codecs == work.draft.codecs or key_changes(request, work.draft):
        return False
    # Damaged shards are first repaired under their own codecs, and rewritten at the end.
    with contextlib.suppress(CorruptCacheError):
        if work.finished and needs_other_codecs(request, work.finished):
            cache = work.finished
            publish(folder, assembled(cache, cache.shard_spans(folder), folder, codecs))
        if work.unfinished:
            _recode_journal(folder, work.unfinished, codecs)
    return True


def _recode_journal(folder: Folder, draft: Manifest, codecs: Mapping[str, str]) -> None:
    """New chunks go beside the old, and the draft says which count. A kill loses none."""
    new = assembled(draft, draft.shard_spans(folder), folder, codecs)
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
