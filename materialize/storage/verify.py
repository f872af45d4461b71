"""Finds damage, and saves the samples that it did not reach."""

from collections.abc import Iterator
from pathlib import Path

from materialize.errors import CorruptCacheError
from materialize.schema.fields import Schema
from materialize.storage.block import REMEDY, Block, BlockReader, RowGroup, Span, table_row
from materialize.storage.files import checksum
from materialize.storage.journal import write_chunk
from materialize.storage.locks import Pin
from materialize.storage.manifest import Manifest
from materialize.storage.objects import ObjectStore
from materialize.storage.packed import DamagedObjectError, PackedStore
from materialize.storage.stores import Store
from materialize.storage.table import AFTER

# Up to this size, reading everything costs less than a millisecond or two.
_SMALL_CACHE_BYTES = 2 << 20


def wrong_sizes(store: Store, shards: tuple[Block, ...]) -> dict[str, str]:
    """What is wrong with each file that is missing or has the wrong size."""
    sizes, damage = store.sizes(), {}
    for shard in shards:
        for name, file in shard.files.items():
            size = sizes.get(name)
            if size is None:
                damage[_stored_name(store, name)] = "is missing"
            elif size != file.size:
                damage[name] = f"has {size:,} bytes instead of {file.size:,}"
    return damage


def wrong_bytes(store: Store, shards: tuple[Block, ...]) -> dict[str, str]:
    """The same, after reading every byte."""
    if isinstance(store, PackedStore):
        store.forget_packs()
        # Reading an object tells its size, which would take another request to look up.
        damage = {}
    else:
        damage = wrong_sizes(store, shards)
    for shard in shards:
        for name in sorted(shard.files.keys() - damage.keys()):
            try:
                with store.open(name) as file:
                    if checksum(file) != shard.files[name].crc32c:
                        damage[_stored_name(store, name)] = "fails its checksum"
            except FileNotFoundError:
                damage[name] = "is missing"
            except DamagedObjectError as error:
                damage[error.name] = error.what
    return damage


def any_damage(store: Store, manifest: Manifest) -> dict[str, str]:
    """The check that `verify` makes. It can finish though a builder updates the cache."""
    _pin = Pin(manifest.spans(store) if store.is_local else [])
    return wrong_bytes(store, manifest.shards)


def _stored_name(store: Store, file: str) -> str:
    return store.listed.stored_name(file) if isinstance(store, PackedStore) else file


def evident_damage(store: Store, manifest: Manifest) -> dict[str, str]:
    """The check that opening a cache makes."""
    if isinstance(store, PackedStore):
        # In a bucket, a size costs a request, and an object is never there in part.
        present = store.objects.sizes()
        names = map(store.listed.stored_name, manifest.files)
        return {name: "is missing" for name in names if name not in present}
    small = manifest.stored_bytes <= _SMALL_CACHE_BYTES
    is_cheap = small and not isinstance(store, ObjectStore)
    return (wrong_bytes if is_cheap else wrong_sizes)(store, manifest.shards)


def damage_error(store: Store, damage: dict[str, str]) -> CorruptCacheError:
    lines = "".join(f"{store.url}/{name} {what}.\n" for name, what in damage.items())
    return CorruptCacheError(lines + REMEDY)


def salvage(span: Span, schema: Schema, journal: Path, lineage: str) -> None:
    """Copies the intact samples of a damaged shard into the journal."""
    for group in _intact(span, schema):
        table, first = group.table, span.block.first
        if group.first_row > span.listed_low:
            try:
                first = int(table_row(span, schema, group.first_row - 1)[AFTER])
            except CorruptCacheError:
                # Only the row before says where a row starts, so give this one up as well.
                first, table = int(table[0, AFTER]), table[1:]
        with BlockReader(span, schema) as reader:
            samples = reader.stored_samples(group)[-len(table) :]
        if len(table):
            write_chunk(journal, lineage, schema, samples, [first, *table[:, AFTER].tolist()])


def _intact(span: Span, schema: Schema) -> Iterator[RowGroup]:
    """Yields every group of rows that passes its checks, narrowing in on those that do not."""
    sizes = span.store.sizes()
    if not all(sizes.get(name) for name in (span.block.table, *span.block.fields)):
        return
    low, step = span.low, span.rows
    while low < span.high:
        try:
            part = span._replace(low=low, high=min(low + step, span.high))
            with BlockReader(part, schema) as reader:
                for group in reader.checked_row_groups():
                    low += len(group.table)
                    yield group
            step *= 2
        except CorruptCacheError:
            low, step = (low + 1, 1) if step == 1 else (low, step // 2)
