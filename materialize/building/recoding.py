"""Gives a cache and its unfinished build the exact codecs of a request, before any more is drawn.

New samples are then small from the start, and a sample that the old codec refused can be stored.
"""

import contextlib
from collections.abc import Iterator, Mapping

import msgspec

from materialize.building.planning.plan import Work, needs_other_codecs
from materialize.building.planning.survey import key_changes
from materialize.building.request import Request
from materialize.errors import CorruptCacheError
from materialize.schema.fields import Schema
from materialize.schema.samples import Encoded
from materialize.storage.assembly import assembled
from materialize.storage.block import BlockReader
from materialize.storage.folder import Folder
from materialize.storage.journal import write_chunk
from materialize.storage.manifest import Manifest
from materialize.storage.publish import publish
from materialize.storage.recoding import Recoder
from materialize.storage.segment import Segment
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
    new = msgspec.structs.replace(new, codecs=dict(codecs), reached=draft.reached, listing="")
    old_chunks = folder.chunk_names(draft.lineage)
    for name in old_chunks:
        # What is damaged is made again, as after any other stop.
        with contextlib.suppress(CorruptCacheError):
            list(as_chunks(Segment.of_chunk(folder.journal, name), folder, new))
    folder.write_draft(new)
    for name in old_chunks:
        folder.journal.remove(name)


def as_chunks(segment: Segment, folder: Folder, draft: Manifest) -> Iterator[Segment]:
    """Copies checked samples into the journal under a draft's codecs, and yields each new chunk."""
    for schema, samples, cursors, stop in _groups(segment, folder, draft.codecs):
        opens = segment.opens_stream and cursors[0] == segment.first
        journal, lineage = folder.journal.path, draft.lineage
        path = write_chunk(journal, lineage, schema, samples, cursors, opens, stop, segment.record)
        yield Segment.of_chunk(folder.journal, path.name)


def _groups(
    segment: Segment, folder: Folder, codecs: Mapping[str, str]
) -> Iterator[tuple[Schema | None, list[Encoded], list[int], int]]:
    """A few megabytes of samples at a time, with their cursors and the cursor that they reach."""
    cursors, left = [segment.first], segment.rows
    if not left or segment.schema is None:
        yield None, [], cursors, segment.stop
        return
    recoder = Recoder(segment.schema, codecs)
    with (
        recoder.recoded(segment.span, folder.path, item_at(segment.first)) as span,
        BlockReader(span, recoder.new) as reader,
    ):
        for group in reader.checked_row_groups():
            cursors, left = [cursors[-1], *group.table[:, AFTER].tolist()], left - len(group.table)
            stop = cursors[-1] if left else segment.stop
            yield recoder.new, reader.stored_samples(group), cursors, stop
