"""`warm --cache-to`: puts a cache where `cache_from=` finds it, and sends only what is lacking."""

import functools
import os
import re
import time
from dataclasses import replace

from materialize.building.assembly.recovery import borrowed, listed_gaps, whole_items
from materialize.building.planning.survey import Stored
from materialize.building.planning.updates import UNMOVED, compare
from materialize.building.request import Request, default_name
from materialize.building.shared import caches_of_source, checked_at, lacks_files, time_of
from materialize.cache.stored import with_current_manifest
from materialize.errors import CorruptCacheError, UsageError
from materialize.schema.fields import Schema
from materialize.schema.tree import Unstorable
from materialize.storage.assembly import (
    MOST_UPDATE_SHARDS,
    Sealer,
    described,
    finished,
    is_wasteful,
    laid_out,
    segments_of,
)
from materialize.storage.manifest import Manifest, readable_manifest
from materialize.storage.places import (
    empty,
    open_store,
    remove_if_empty,
    same_place,
    staging_folder,
)
from materialize.storage.publish import tidy
from materialize.storage.records import conflicts
from materialize.storage.snapshots import Held
from materialize.storage.stores import LocalStore, Store
from materialize.storage.transfer import send_shards, transfer
from materialize.storage.turns import turn
from materialize.storage.verify import evident_damage


def share(request: Request, place: str) -> tuple[str, int]:
    """Returns where the request's cache now lies, and the bytes that were sent."""
    origin = open_store(request.url)
    target = open_store(f"{place.rstrip('/')}/{_name_of(request)}", for_copy=True)
    if same_place(origin, target):
        return target.url, 0
    scratch = staging_folder(target.subfolder("new shards"))
    with scratch.locked(lambda: None), turn(target):
        send = functools.partial(_send, request, origin, target, scratch)
        sent = with_current_manifest(origin, send)
        empty(scratch)
    remove_if_empty(scratch)
    return target.url, sent


def _name_of(request: Request) -> str:
    """Its own folder's name is part of it, since several cohorts may share one key."""
    name = default_name(request.recipe.source, request.key, request.options.part)
    own = re.sub(r"[^A-Za-z0-9_-]", "_", os.path.basename(request.url))[:60]
    return name if own == name else f"{name}-{own}"


def _send(
    request: Request, origin: Store, target: Store, scratch: LocalStore, cache: Manifest
) -> int:
    is_checked = not lacks_files(request, cache)
    checked = time.time() if is_checked else time_of(origin, cache)
    cache, old = checked_at(cache, checked), readable_manifest(target)
    is_whole = old is not None and not evident_damage(target, old)
    if old and is_whole and old.key == cache.key:
        if _holds_all_of(Held.at(target, old), Held.at(origin, cache)):
            if is_checked and _has_later_neighbour(request, target, old):
                return transfer(checked_at(old, checked), target, target, trust_listed=True)
            tidy(target)
            return 0
        if not is_checked and time_of(target, old) > checked:
            raise UsageError(
                f"{target.url} holds a later cache, and without the data files this machine cannot "
                "tell which is right. Build with --cache-from first, or leave out --cache-to."
            )
        if update := _as_update(request, cache, origin, old, target, scratch):
            return transfer(update, scratch, target, trust_listed=True)
    return transfer(cache, origin, target, trust_listed=is_whole)


def _has_later_neighbour(request: Request, target: Store, old: Manifest) -> bool:
    """After an edit was undone, a machine without the files would take that one's version."""
    record = old.record()
    if not (record.reads or record.input_reads or record.files):
        return False
    caches = caches_of_source(request, target.url.rpartition("/")[0], [])
    return any(time_of(*cache) > time_of(target, old) for cache in caches)


def _holds_all_of(old: Held, new: Held) -> bool:
    one, other = old.manifest, new.manifest
    made_from = [(each.inputs, each.reads, each.input_reads, each.part) for each in (one, other)]
    if made_from[0] != made_from[1] or one.reach < other.reach or one.ended < other.ended:
        return False
    was_mended = any(skip.item in other.items for skip in {*one.skipped} - {*other.skipped})
    return not was_mended and old.begins_with(new)


def _as_update(
    request: Request, cache: Manifest, origin: Store, old: Manifest, target: Store, new: LocalStore
) -> Manifest | None:
    """The cache, in the target's own shards and some `new` ones. None if its own cost no more.

    A machine that fetched last week's samples has laid them out afresh, in other shards.
    """
    lacking_bytes = sum(shard.bytes for shard in cache.shards if shard.table not in old.files)
    if not cache.inputs or not cache.schema or not old.schema or old.format != cache.format:
        return None
    is_untidy = is_wasteful(old) or len(old.shards) > len(cache.shards) + MOST_UPDATE_SHARDS
    if is_untidy or not _fits(old.schema, cache.schema):
        return None
    changed = tuple(conflicts(old.input_reads, cache.input_reads))
    moves = compare(
        replace(request, inputs=cache.inputs), Stored(old, changed_input_files=changed)
    ).moves
    ours = segments_of(cache, origin)
    try:
        theirs = whole_items([*segments_of(old, target), *listed_gaps(old, target)])
        kept = [one for one in borrowed(theirs, moves, True) if one.first < cache.reach]
        lacking = borrowed(ours, UNMOVED, True, newer=kept)
        if sum(one.bytes() for one in lacking) >= lacking_bytes:
            return None
        kept = [one.since(cache.first).until(cache.reach) for one in kept if one.stop > cache.first]
        sealer = Sealer(new, cache, stays=lambda shard: shard.table in old.files)
        sealer.seal_all(sorted([*kept, *lacking], key=lambda one: one.first), cache.schema)
        update = finished(laid_out(cache, [*map(described, sealer.sealed)]), new, cache.reach)
        for shard in update.shards:
            if shard.table not in old.files and shard.table not in new.sizes():
                send_shards(cache.with_only(shard), origin, new)
    except CorruptCacheError:
        return None
    # An unseeded source gives other samples for the same input.
    is_same = Held.at(new, update).snapshot() == Held.at(origin, cache).snapshot()
    return update if is_same else None


def _fits(old: Schema, new: Schema) -> bool:
    """Whether rows that were stored under one schema can be read under the other."""
    try:
        return old.codecs == new.codecs and new.widened(old) == new
    except Unstorable:
        return False
