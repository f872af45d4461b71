"""The one way in which stored samples become the shards of a cache, in a locked folder.

A whole shard in the right format is kept, or fetched if it lies elsewhere. Anything else is sealed
anew. A build, a merge and a conversion differ only in where their samples lie. Nothing here
publishes or deletes.
"""

from collections.abc import Mapping, Sequence

import msgspec

from materialize.schema.fields import Schema
from materialize.storage.block import Block, BlockReader, Span
from materialize.storage.manifest import Manifest
from materialize.storage.recoding import Recoder
from materialize.storage.shard import seal
from materialize.storage.status import Readable, listing
from materialize.storage.stores import LocalStore
from materialize.storage.table import CHECK, fingerprint
from materialize.storage.transfer import send_shards


def is_whole_shard(spans: Sequence[Span], wanted: Manifest) -> bool:
    """Whether these samples are one stored shard, which `wanted` can list as it is."""
    if len(spans) != 1:
        return False
    return spans[0].block.format == wanted.format and spans[0].rows == spans[0].block.rows


def put_shard(
    folder: LocalStore, wanted: Manifest, spans: Sequence[Span], number: int, first: int
) -> Block:
    """Makes a shard of `wanted`, which begins at the cursor `first`."""
    assert wanted.schema
    if not is_whole_shard(spans, wanted):
        return seal(folder.path, wanted.format, number, wanted.schema, list(spans), first)
    store, block = spans[0].store, spans[0].block
    if store.identity != folder.identity:
        send_shards(msgspec.structs.replace(wanted, shards=(block,)), store, folder)
    return msgspec.structs.replace(block, first=first)


def assembled(
    wanted: Manifest,
    spans: Sequence[Span],
    folder: LocalStore,
    codecs: Mapping[str, str] | None = None,
) -> Manifest:
    """`wanted`, once each of its shards is made of the span that has its samples.

    The spans have its schema. `codecs` are all that the result has, if they are to change.
    """
    if wanted.schema is None or (wanted.part and not spans):
        return wanted
    recoder = Recoder(wanted.schema, wanted.schema.codecs if codecs is None else codecs)
    result = msgspec.structs.replace(wanted, schema=recoder.new)
    shards, sample = [], wanted.replaced - wanted.skip
    for planned, stored in zip(wanted.shards, spans, strict=True):
        with recoder.recoded(stored, folder.path, sample) as span:
            shard = put_shard(folder, result, [span], planned.number, planned.first)
        shards.append(msgspec.structs.replace(shard, stop=planned.stop))
        sample += shard.rows
    result = msgspec.structs.replace(result, shards=tuple(shards))
    opening = wanted.opening
    if recoder.new != recoder.old:
        # It is a hash of stored bytes, so it holds on only if its sample can be found.
        is_first = spans and opening == _hash_of_first_sample(spans[0], recoder.old)
        first_shard = result.shard_spans(folder)[:1]
        opening = _hash_of_first_sample(first_shard[0], recoder.new) if is_first else None
    return msgspec.structs.replace(
        result,
        opening=opening,
        # As in a build, format 1 does not record it.
        reached=wanted.reach if result.version > 1 else 0,
        listing=listing(Readable(result.schema, result.replaced, result.spans(folder))),
    )


def _hash_of_first_sample(span: Span, schema: Schema) -> int:
    with BlockReader(span._replace(high=span.low + 1), schema) as reader:
        _, table = next(reader.tables())
        return fingerprint(table[0, reader.columns.every(CHECK)].copy())
