"""Looks at what a path holds, and says how that differs from the request. It writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from materialize.building.request import Request, ingredients_of
from materialize.errors import CorruptCacheError, StaleCacheError
from materialize.keys.reads import changed_files
from materialize.schema.codecs import lossy_ingredients
from materialize.storage.folder import DAMAGE_NOTE, as_folder
from materialize.storage.journal import with_chunk_records
from materialize.storage.manifest import Manifest, read_manifest
from materialize.storage.records import Part
from materialize.storage.stores import Store
from materialize.storage.verify import evident_damage

_LISTED_CHANGES = 20


@dataclass(frozen=True)
class Stored:
    """A finished cache, or an unfinished build."""

    manifest: Manifest
    # What has changed that its key cannot show, such as a file that the source reads.
    changes: tuple[str, ...] = ()
    # Whether some of its files are known to be missing or wrong.
    damaged: bool = False
    has_samples: bool = True
    # The changed files among those that were read for one input alone.
    changed_input_files: tuple[str, ...] = ()
    # The inputs, by their new positions, with an absent file of which others have a later version.
    superseded: frozenset[int] = frozenset()
    # What is on disk, if `manifest` has its inputs in the terms of a later `ignore=` or `files=`.
    as_written: Manifest | None = None


@dataclass(frozen=True)
class Found:
    """All that a plan needs to know of the disk. An unreadable manifest stands as its error."""

    cache: Stored | CorruptCacheError | None = None
    draft: Stored | CorruptCacheError | None = None
    # Unfinished builds of other inputs, whose work the draft has taken over.
    earlier_drafts: tuple[Stored, ...] = ()


def survey(store: Store, request: Request) -> Found:
    cache, folder = _cache(store, request), as_folder(store)
    if folder is None:
        return Found(cache)
    try:
        draft = folder.read_draft()
    except CorruptCacheError as error:
        return Found(cache, error)
    if draft is None:
        return Found(cache)
    earlier = tuple(as_stored(one, request) for one in folder.earlier_drafts())
    has_samples = folder.committed(draft) > 0 or bool(earlier)
    unfinished = replace(
        as_stored(with_chunk_records(folder, draft), request), has_samples=has_samples
    )
    return Found(cache, unfinished, earlier)


def _cache(store: Store, request: Request) -> Stored | CorruptCacheError | None:
    try:
        manifest = read_manifest(store)
    except CorruptCacheError as error:
        return error
    if manifest is None:
        return None
    damaged = DAMAGE_NOTE in store.sizes() or bool(evident_damage(store, manifest))
    return replace(as_stored(manifest, request), damaged=damaged)


def as_stored(manifest: Manifest, request: Request) -> Stored:
    scope, held = request.scope, manifest.inputs
    inputs = request.restate(held) if request.restate and held else held
    return Stored(
        manifest if inputs is held else msgspec.structs.replace(manifest, inputs=inputs),
        as_written=None if inputs is held else manifest,
        changes=tuple(changed_files(scope, manifest.reads).values()),
        changed_input_files=tuple(changed_files(scope, manifest.input_reads)),
    )


def key_changes(request: Request, stored: Manifest) -> list[str]:
    """There are none if the keys differ only in what `ignore` names, or in their release."""
    return request.key.changes_since(ingredients_of(stored, request.key), stored.details)


def differences(request: Request, stored: Manifest) -> list[str]:
    changes = key_changes(request, stored)
    wanted, held = request.part, stored.part
    if _share(wanted) != _share(held):
        changes.append(f"it is {_as_text(held)}, and {_as_text(wanted)} was asked for")
    if stored.is_window and not request.refresh:
        last = stored.replaced + stored.count - 1
        changes.append(
            f"it is a refreshed window of samples {stored.replaced:,} to {last:,}, not the first n"
        )
    return changes


def _share(part: Part | None) -> tuple[int, int, int | None] | None:
    return (part.index, part.count, part.n) if part else None


def _as_text(part: Part | None) -> str:
    return f"{part} of a build of n={part.n}" if part else "a whole cache"


def can_be_mixed(request: Request, stored: Manifest) -> bool:
    """Whether on_stale="reuse" could add to it. An item's number must mean the same in both."""
    same_kind = bool(request.inputs) == bool(stored.inputs)
    return same_kind and _share(request.part) == _share(stored.part)


def describe(changes: Sequence[str]) -> str:
    lines = list(changes[:_LISTED_CHANGES])
    if len(changes) > _LISTED_CHANGES:
        lines.append(f"and {len(changes) - _LISTED_CHANGES:,} more")
    return "".join(f"\n  - {line}" for line in lines)


def stale_inputs_error(request: Request, changes: Sequence[str]) -> StaleCacheError:
    return StaleCacheError(
        f"The cache at {request.url} is stale:{describe(changes)}\n"
        "Pass on_stale='rebuild' to update it, which makes only the new and changed inputs, and "
        "drops removed ones. "
        "Or pass on_stale='reuse' to serve it as it is.",
        changes,
    )


def _on_codecs(request: Request, stored: Manifest) -> str:
    held = stored.schema.codecs if stored.schema else stored.codecs
    if lossy_ingredients(held) == lossy_ingredients(request.recipe.codecs):
        return ""
    if lossy_ingredients(held):
        return f"It is stored with codecs={held!r}.\n"
    return "`materialize convert --codec` adds a lossy codec without running the source.\n"


def stale_error(
    request: Request, stored: Manifest, changes: Sequence[str], what: str
) -> StaleCacheError:
    message = (
        f"The {what} at {request.url} is stale:{describe(changes)}\n{_on_codecs(request, stored)}"
        "Pass on_stale='rebuild' to replace it, on_stale='reuse' to keep its samples anyway, "
        "or give another path."
    )
    # The key's advice cannot make up for another difference, such as a changed data file.
    is_only_the_key = list(changes) == key_changes(request, stored)
    if is_only_the_key and (advice := request.key.advice(stored.ingredients, stored.details)):
        message += f"\n{advice}"
    return StaleCacheError(message, changes)
