"""Decides what a build does: hit, refuse, or what to keep and what to make. It touches no disk.

Resuming, extending, repairing, changing format and updating inputs are all the same plan: keep
every stored sample that is intact and still wanted, and make the ones that are then missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from materialize.building.planning.survey import (
    Found,
    Stored,
    can_be_mixed,
    differences,
    key_changes,
    stale_error,
    stale_inputs_error,
)
from materialize.building.planning.updates import Move, Update, compare, moved_skips, without
from materialize.building.request import Request
from materialize.errors import CorruptCacheError, MaterializeError, UsageError
from materialize.keys.code import short_hash
from materialize.keys.key import MIXED, Key
from materialize.sources.kinds import name_of
from materialize.storage.manifest import Format, Manifest
from materialize.storage.records import conflicts

_REMEMBERED_ANCESTORS = 200


@dataclass(frozen=True)
class Hit:
    cache: Manifest
    # How the cache differs from the request, if on_stale="reuse" lets it pass.
    reused_despite: tuple[str, ...] = ()
    # What is on disk, if that does not say it in the terms of the request.
    as_written: Manifest | None = None


@dataclass(frozen=True)
class Refusal:
    error: MaterializeError


@dataclass(frozen=True)
class Kept:
    """A stored cache or draft, and which of its items the new cache takes over."""

    manifest: Manifest
    moves: tuple[Move, ...]
    is_finished: bool


@dataclass(frozen=True)
class Work:
    """Make what `draft` lacks once all that is `kept` is in place."""

    draft: Manifest
    # Newest first. An item that several hold is taken from the newest.
    kept: tuple[Kept, ...] = ()
    # The cache and the journal's draft, where they are among those kept.
    finished: Manifest | None = None
    unfinished: Manifest | None = None
    reused_despite: tuple[str, ...] = ()
    # How many items may be left out.
    skip_limit: int = 0


Plan = Hit | Refusal | Work


def decide(request: Request, found: Found) -> Plan:
    if request.part and isinstance(found.cache, Stored) and not found.cache.manifest.part:
        # Not even on_stale="rebuild" means this. Most likely the part's path was forgotten.
        remedy = "Give the part a folder of its own, with path= or --path."
        return Refusal(UsageError(f"{request.url} holds a whole cache. {remedy}"))
    finished = _keep_drop_or_refuse(request, found.cache, "cache")
    if isinstance(finished, Refusal):
        return finished
    if finished and (verdict := _hit_or_refusal(request, finished)):
        return verdict

    draft = found.draft
    if isinstance(draft, Stored) and not draft.has_samples and changes_of(request, draft):
        # Another source's build that made nothing is in nobody's way.
        draft = None
    unfinished = _keep_drop_or_refuse(request, draft, "unfinished build")
    if isinstance(unfinished, Refusal):
        return unfinished

    if finished and unfinished and not _descends_from(unfinished.manifest, finished.manifest):
        # With on_stale="reuse" both pass. The one that is not stale has the better claim.
        if changes_of(request, unfinished):
            unfinished = None
        else:
            finished = None
    format = _format(request, unfinished, found)
    if not finished and not unfinished:
        draft_from_nothing = first_draft(request, found, format)
        return Work(draft_from_nothing, skip_limit=request.options.skip_errors)
    earlier = found.earlier_drafts if unfinished else ()
    return _going_on(request, finished, unfinished, earlier, format)


def _hit_or_refusal(request: Request, finished: Stored) -> Hit | Refusal | None:
    """None if the cache is to be built on."""
    on_stale, cache = request.options.on_stale, finished.manifest
    update = compare(request, finished)
    if update.is_stale and on_stale == "error":
        return Refusal(stale_inputs_error(request, update.lines()))
    if finished.damaged or not has_enough(request, cache) or _retries(request, cache):
        return None
    changes = changes_of(request, finished)
    if not update.is_needed:
        return Hit(cache, changes, None if changes else finished.as_written)
    if on_stale == "reuse" and (changes or update.is_stale):
        return Hit(cache, (*changes, *update.lines()))
    return None


def has_enough(request: Request, cache: Manifest) -> bool:
    """Whether a cache, taken as fresh and intact, leaves nothing to build."""
    if request.refresh or request.options.format not in (None, cache.format):
        return False
    if needs_other_codecs(request, cache):
        return False
    if cache.part:
        return True
    if request.n is None:
        return cache.total is not None
    return cache.count >= request.n or cache.ended


def needs_other_codecs(request: Request, cache: Manifest) -> bool:
    """These are exact codecs, since a change of lossy ones is a change of key."""
    codecs = request.options.codecs
    if codecs is None or cache.schema is None or not cache.shards or key_changes(request, cache):
        return False
    return cache.schema.with_codecs(codecs) != cache.schema


def changes_of(request: Request, stored: Stored) -> tuple[str, ...]:
    """The differences that put all of its samples in doubt."""
    changes = [*differences(request, stored.manifest), *stored.changes]
    if request.refresh and (update := compare(request, stored)).is_needed:
        # A window holds several passes over its inputs, so it cannot follow them.
        changes += update.lines()
    return tuple(changes)


def _retries(request: Request, stored: Manifest) -> bool:
    # A window tries each input again on every pass.
    return bool(request.options.retry_skipped and stored.skipped and not request.refresh)


def _descends_from(draft: Manifest, cache: Manifest) -> bool:
    """If so, the new cache may hold samples of both."""
    is_ancestor = cache.lineage in (draft.lineage, *draft.ancestors)
    return is_ancestor and not conflicts(draft.reads, cache.reads)


def _keep_drop_or_refuse(
    request: Request, stored: Stored | CorruptCacheError | None, what: str
) -> Stored | Refusal | None:
    """`stored` if its samples can be kept, or None if there is nothing to keep."""
    on_stale = request.options.on_stale
    if stored is None:
        return None
    if isinstance(stored, CorruptCacheError):
        return None if on_stale == "rebuild" else Refusal(stored)
    changes = changes_of(request, stored)
    if not changes:
        return stored
    if on_stale == "reuse" and _can_be_reused(request, stored):
        return stored
    if on_stale == "rebuild":
        return None
    return Refusal(stale_error(request, stored.manifest, changes, what))


def _can_be_reused(request: Request, stored: Stored) -> bool:
    manifest = stored.manifest
    if request.refresh and compare(request, stored).is_needed:
        return False
    is_served_as_it_is = not manifest.part and not request.part and has_enough(request, manifest)
    return is_served_as_it_is or can_be_mixed(request, manifest)


def _format(request: Request, unfinished: Stored | None, found: Found) -> Format:
    if request.options.format:
        return request.options.format
    if unfinished:
        return unfinished.manifest.format
    return found.cache.manifest.format if isinstance(found.cache, Stored) else "tf"


def _going_on(
    request: Request,
    finished: Stored | None,
    unfinished: Stored | None,
    earlier: tuple[Stored, ...],
    format: Format,
) -> Work:
    current = [one for one in (finished, unfinished) if one]
    stale = [one for one in current if changes_of(request, one)]
    draft = next_draft(request, current, unfinished.manifest if unfinished else None, stale, format)
    newest, skip_limit = current[-1], request.options.skip_errors
    update, retries = compare(request, newest), _retries(request, newest.manifest)
    if retries:
        # What fails again is left out again.
        skip_limit = max(skip_limit, len(newest.manifest.skipped))
    # Within one lineage, samples are taken where they lie.
    own = (one for one in current if one.manifest.lineage == draft.lineage and one is not newest)
    if update.is_needed or retries or any(compare(request, one).is_needed for one in own):
        draft = updated_draft(request, draft, newest, update, finished, retries)
    age = {lineage: at for at, lineage in enumerate(draft.ancestors)}
    set_aside = sorted(earlier, key=lambda one: age.get(one.manifest.lineage, -1), reverse=True)
    newest_first = filter(None, (unfinished, *set_aside, finished))
    return Work(
        draft,
        tuple(_kept(request, one, draft, one is finished) for one in newest_first),
        finished.manifest if finished else None,
        unfinished.manifest if unfinished else None,
        changes_of(request, stale[0]) if stale else (),
        skip_limit,
    )


def _kept(request: Request, stored: Stored, draft: Manifest, is_finished: bool) -> Kept:
    """An item that was skipped there, and is not in the draft's list, is to be tried again."""
    still_skipped = {skip.id for skip in draft.skipped}
    retried = [skip.item for skip in stored.manifest.skipped if skip.id not in still_skipped]
    return Kept(stored.manifest, without(compare(request, stored).moves, retried), is_finished)


def first_draft(request: Request, found: Found, format: Format) -> Manifest:
    """For a build from nothing."""
    key = request.key
    replaced = [one.manifest for one in (found.cache, found.draft) if isinstance(one, Stored)]
    # A changed data file gives other samples under the same key. They must not pass for the old.
    taken = [old.lineage for old in replaced if old.key == key.digest]
    lineage = short_hash(" ".join([request.digest, *taken])) if taken else request.digest
    return Manifest(
        format=format,
        source=name_of(request.recipe.source),
        key=key.digest,
        ingredients=key.ingredients,
        lineage=lineage[:12],
        target=None if request.part else request.n,
        details=key.details,
        codecs=request.recipe.codecs,
        inputs=request.inputs,
        part=request.part,
        shard_size=_shard_size(request, replaced) if request.inputs else 0,
    )


def next_draft(
    request: Request,
    current: Sequence[Stored],
    unfinished: Manifest | None,
    stale: Sequence[Stored],
    format: Format,
) -> Manifest:
    """For going on from the cache, from the journal's draft, or from both, in that order."""
    first, last = current[0].manifest, current[-1].manifest
    # A window is published after every shard, so its manifest is never behind its draft.
    base = first if first.replaced else last
    key = Key(base.ingredients)
    if stale and key_changes(request, stale[0].manifest):
        # Samples of two sources must never pass for those of either.
        key = Key({**stale[0].manifest.ingredients, MIXED: request.key.digest})
    return msgspec.structs.replace(
        base,
        format=format,
        key=key.digest,
        ingredients=key.ingredients,
        target=_target(request, unfinished),
        listing="",
        codecs=_codecs_to_draw_with(request, base, any(one.has_samples for one in current)),
        # A refreshing `for_each` source starts its inputs again.
        ended=base.ended and not (request.refresh and request.inputs),
        shard_size=_shard_size(request, [first, last]) if base.inputs else 0,
    )


def _shard_size(request: Request, oldest_first: Sequence[Manifest]) -> int:
    """It is remembered, or an update without the option would join every shard into one."""
    if request.options.shard_size:
        return request.options.shard_size
    return next((old.shard_size for old in reversed(oldest_first) if old.shard_size), 0)


def _target(request: Request, unfinished: Manifest | None) -> int | None:
    """The larger n, so that a smaller request does not throw away what a larger one made."""
    if request.n is None or request.part:
        return None
    if unfinished is None or request.refresh:
        return request.n
    return max(request.n, unfinished.target) if unfinished.target else None


def _codecs_to_draw_with(request: Request, base: Manifest, has_samples: bool) -> dict[str, str]:
    """New samples are stored like the earlier ones. Other exact codecs are applied at the end."""
    if base.schema and base.shards:
        return base.schema.codecs
    return base.codecs if has_samples else request.recipe.codecs


def updated_draft(
    request: Request,
    draft: Manifest,
    newest: Stored,
    update: Update,
    finished: Stored | None,
    retries: bool,
) -> Manifest:
    """For other inputs, or a retry. Samples change their places, so it starts a new lineage."""
    lines = compare(request, finished).lines() if finished else []
    if retries:
        lines.append("what had been skipped was tried again")
    rewritten = set(newest.changed_input_files)
    return msgspec.structs.replace(
        draft,
        lineage=short_hash(f"{draft.lineage} {request.digest}")[:12],
        ancestors=(*draft.ancestors, draft.lineage)[-_REMEMBERED_ANCESTORS:],
        last_update=tuple(lines),
        inputs=update.inputs,
        input_reads={name: v for name, v in draft.input_reads.items() if name not in rewritten},
        skipped=() if retries else tuple(moved_skips(draft.skipped, update.moves)),
        part=request.part,
        schema=None,
        shards=(),
        runs=(),
        total=None,
        ended=False,
        reached=0,
    )
