"""Finds other people's caches of a source, and what they tell of files that are absent here."""

import calendar
import contextlib
import itertools
import os
import re
import time
from dataclasses import replace
from typing import NamedTuple

import msgspec

from materialize.building.checks.remaking import spot_checked
from materialize.building.owners import narrowed
from materialize.building.planning.survey import Found, Stored, as_stored, key_changes
from materialize.building.planning.updates import compare, moved
from materialize.building.request import Request, default_name
from materialize.errors import MaterializeError
from materialize.keys.libraries.caches import names_a_cache
from materialize.storage.folder import is_ours
from materialize.storage.manifest import MANIFEST, Manifest, read_manifest
from materialize.storage.packs import PACKS, REST
from materialize.storage.places import open_store
from materialize.storage.records import ABSENT, OWN_OUTPUT, conflicts, share_of
from materialize.storage.snapshots import TIME_FORMAT
from materialize.storage.stores import Store, in_threads

# How many folders down a cache may lie, as parts/0 does.
_DEPTH = 2
_MOMENT = 2.0
# As `default_name` and `warm --cache-to` name folders: the source, its key, and maybe more.
_OUR_NAME = re.compile(r"(\w+?)(?:-part-\d+-of-\d+)?-([0-9a-f]{16})(?:-.*)?")


class Shared(NamedTuple):
    """Someone else's cache of the request's source."""

    store: Store
    stored: Stored


def shared_caches(request: Request, place: str, failures: list[Exception]) -> list[Shared]:
    """The caches at or in a place that are not stale as a whole, newest first."""
    found = caches_of_source(request, place, failures)
    # Where a file is absent here, only that tells which of its versions is wanted.
    found.sort(key=lambda one: time_of(*one), reverse=True)
    shared = (Shared(store, _checked(request, store, manifest)) for store, manifest in found)
    return [one for one in shared if not one.stored.changes]


def caches_of_source(
    request: Request, place: str, failures: list[Exception]
) -> list[tuple[Store, Manifest]]:
    top = open_store(place, for_copy=True)
    if "://" not in place and not os.path.isdir(place):
        raise FileNotFoundError("there is no such folder")
    return [
        (store, manifest)
        for store, manifest in _caches_in(request, top, _DEPTH, failures)
        if store.identity != open_store(request.url).identity and _is_of_source(request, manifest)
    ]


def time_of(store: Store, manifest: Manifest) -> float:
    """When it is last known to have agreed with its data files, in seconds since 1970, or 0."""
    if manifest.origin.checked:
        return manifest.origin.checked
    made = 0
    with contextlib.suppress(ValueError):
        made = calendar.timegm(time.strptime(manifest.origin.made, TIME_FORMAT))
    written = os.stat(f"{store.url}/{MANIFEST}").st_mtime if store.is_local else 0
    # The file's time is the more exact, unless the file was written again later.
    return written if not made or 0 < written - made < _MOMENT else made


def lacks_files(request: Request, cache: Manifest) -> bool:
    """Whether this machine cannot tell by itself if a cache is stale."""
    if request.inputs:
        share = share_of(len(request.inputs.ids), *(request.options.part or (0, 1)))
        if any(ABSENT in request.inputs.files[at] for at in share):
            return True
    reads = {**cache.reads, **cache.input_reads}
    names = (name for name, entry in reads.items() if entry != OWN_OUTPUT)
    return not all(_is_here(request.scope.path_of(name)) for name in names)


def _is_here(path: str) -> bool:
    if names_a_cache(path):
        return "://" in path or os.path.exists(path.rpartition("#")[0])
    return os.path.exists(path)


def checked_at(cache: Manifest, when: float) -> Manifest:
    origin = msgspec.structs.replace(cache.origin, checked=when)
    return msgspec.structs.replace(cache, origin=origin)


def with_time_checked(
    request: Request, store: Store, old: Manifest | None, new: Manifest
) -> Manifest:
    """Without the files, a cache is only as fresh as its last look at a store."""
    if not (old or request.options.cache_from) or not lacks_files(request, new):
        return new
    if old and not request.options.cache_from:
        return checked_at(new, time_of(store, old))
    return checked_at(new, time.time())


def with_later_versions(request: Request, store: Store, found: Found) -> Found:
    """Makes a cache stale where a file is absent here, and a later shared cache saw it change."""
    own, places = found.cache, request.options.cache_from
    if not places or request.refresh or not isinstance(own, Stored):
        return found
    if key_changes(request, own.manifest) or not lacks_files(request, own.manifest):
        return found
    since = time_of(store, own.manifest)
    for place in places:
        # Without the place it is a hit as ever. A build that needs the place says what is wrong.
        with contextlib.suppress(MaterializeError, OSError):
            caches = shared_caches(request, place, [])
            later = [one for one in caches if time_of(one.store, one.stored.manifest) > since]
            if caches:
                return replace(found, cache=_superseded(request, own, later))
    return found


def _superseded(request: Request, own: Stored, later: list[Shared]) -> Stored:
    """The newest of those caches that holds a file has the last word on it."""
    reads: dict[str, str] = {}
    input_reads: dict[str, str] = {}
    listed: dict[int, str] = {}
    for _, stored in reversed(later):
        outdated = set(stored.changed_input_files)
        reads |= stored.manifest.reads
        input_reads |= {n: v for n, v in stored.manifest.input_reads.items() if n not in outdated}
        listed |= _listed_hashes(request, stored)
    changes = (
        f"the file {name.removeprefix('./')}, which is absent here, has changed in cache_from"
        for name in conflicts(own.manifest.reads, reads)
    )
    files = conflicts(own.manifest.input_reads, input_reads)
    held = _listed_hashes(request, own)
    return replace(
        own,
        changes=own.changes or tuple(changes),
        changed_input_files=tuple(dict.fromkeys([*own.changed_input_files, *files])),
        superseded=frozenset(at for at in held.keys() & listed.keys() if held[at] != listed[at]),
    )


def _listed_hashes(request: Request, stored: Stored) -> dict[int, str]:
    """Those of the inputs that it has made and that may be unchanged, by their new places."""
    moves = compare(request, stored).moves
    pairs = ((moved(old, moves), hashes) for old, hashes in stored.manifest.record().files.items())
    return {at: hashes for at, hashes in pairs if at is not None and ABSENT not in hashes}


def _caches_in(
    request: Request, store: Store, depth: int, failures: list[Exception]
) -> list[tuple[Store, Manifest]]:
    names, caches = store.sizes(), []
    try:
        if MANIFEST in names and (manifest := read_manifest(store)):
            caches.append((store, manifest))
    except MaterializeError as error:
        failures.append(error)
    others = [name for name in names if name != PACKS and not is_ours(name.removesuffix(REST))]
    if store.is_local:
        others = [name for name in others if os.path.isdir(f"{store.url}/{name}")]

    def within(name: str) -> list[tuple[Store, Manifest]]:
        child = open_store(f"{store.url}/{name}", for_copy=True)
        return _caches_in(request, child, depth - 1, failures)

    promising = _promising(request, others) if depth else []
    return [*caches, *itertools.chain.from_iterable(in_threads(within, promising))]


def _promising(request: Request, names: list[str]) -> list[str]:
    """A team's store holds many caches, and the names that we gave tell most of them apart."""
    own = _OUR_NAME.fullmatch(default_name(request.recipe.source, request.key, None))
    assert own
    matches = {name: _OUR_NAME.fullmatch(name) for name in sorted(names)}
    of_source = {name: match[2] for name, match in matches.items() if match and match[1] == own[1]}
    of_key = [name for name, digest in of_source.items() if digest == own[2]]
    # Keys can differ in what does not matter, such as an ignored value.
    return [*(of_key or of_source), *(name for name, match in matches.items() if not match)]


def _is_of_source(request: Request, cache: Manifest) -> bool:
    return not cache.is_window and not key_changes(request, cache)


def _checked(request: Request, store: Store, cache: Manifest) -> Stored:
    """Looks at its data files as for a hit, but not at those of inputs that are not asked for."""
    asked = range(len(request.inputs.ids) if request.inputs else 0)
    record = narrowed(cache.record(), request.recipe.source, asked)
    stored = as_stored(cache.with_record(record), request)
    inputs, written = stored.manifest.inputs, cache.inputs
    if inputs and written and inputs.files != written.files:
        # Its maker passed no `files=`, and may have had other files than those that are here.
        inputs = msgspec.structs.replace(inputs, files=written.files)
        stored = replace(stored, manifest=msgspec.structs.replace(stored.manifest, inputs=inputs))
    checked = spot_checked(request, store, Found(stored)).cache
    assert isinstance(checked, Stored)
    return checked
