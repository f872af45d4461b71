"""The draft with which each kind of plan starts: the manifest of a cache that is not finished."""

from collections.abc import Sequence

import msgspec

from materialize.building.planning.staleness import key_changes
from materialize.building.planning.survey import Found, Stored
from materialize.building.planning.updates import Update, compare, moved_skips
from materialize.building.request import Request
from materialize.keys.code import short_hash
from materialize.keys.key import MIXED, Key
from materialize.sources.kinds import name_of
from materialize.storage.manifest import Format, Manifest

_REMEMBERED_ANCESTORS = 200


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
        total=None,
        ended=False,
        reached=0,
    )
