"""Rewrites a cache in the other format or with other codecs, without its source."""

from collections.abc import Mapping

import msgspec

from materialize.building.options import one_of
from materialize.cache import Cache, finished_manifest
from materialize.errors import SampleError, UsageError
from materialize.keys.code import short_hash
from materialize.keys.key import Key
from materialize.schema.codecs import lossy_ingredients, parse_codecs
from materialize.schema.fields import Schema, codec_of_each_field
from materialize.storage.assembly import assembled
from materialize.storage.folder import TAG, as_folder, names_with
from materialize.storage.manifest import Format, Manifest, read_manifest
from materialize.storage.places import PathLike, open_store, same_place
from materialize.storage.publish import publish
from materialize.storage.recoding import check_changes
from materialize.storage.snapshots import Held, refuse_other_cache
from materialize.storage.staging import deliver, workspace
from materialize.storage.stores import Store

_REMEDY = "Convert into a new or empty folder."
_NO_CODEC = "none"


def convert(
    source: PathLike,
    destination: PathLike,
    format: Format | None = None,
    codecs: Mapping[str, str] | None = None,
) -> Cache:
    """The result is a hit for the same source with its codecs, and can be extended.

    The two paths may be one. What is not given stays as it is, and the codec "none" removes one.
    """
    if format is not None:
        one_of("format", format, Format)
    changes = _parse_changes(codecs or {})
    origin, target = open_store(source), open_store(destination)
    _planned(origin, target, changes)
    with workspace(target) as folder:
        # Either end may have changed while a builder held the lock.
        manifest, new_codecs = _planned(origin, target, changes)
        wanted = msgspec.structs.replace(manifest, format=format or manifest.format)
        try:
            converted = assembled(wanted, manifest.shard_spans(origin), folder, new_codecs)
        except SampleError:
            folder.collect(read_manifest(folder), folder.read_draft())
            raise
        # Until a plain cache has a history, converting it gives the manifest of a single build.
        has_history = manifest.inputs or manifest.earlier or names_with(TAG, target)
        publish(folder, converted, is_copy=not has_history and manifest.has_digests)
        deliver(converted, folder, target)
    return Cache(target, converted)


def _parse_changes(codecs: Mapping[str, str]) -> dict[str, str]:
    removed = {str(name): _NO_CODEC for name, codec in codecs.items() if codec == _NO_CODEC}
    return removed | parse_codecs({n: c for n, c in codecs.items() if c != _NO_CODEC})


def _planned(
    origin: Store, target: Store, changes: dict[str, str]
) -> tuple[Manifest, dict[str, str]]:
    """Returns the origin's manifest under the result's key, and all the result's codecs."""
    manifest = finished_manifest(origin)
    # A part of a split build may have no samples, and then its schema means nothing.
    schema = manifest.schema if manifest.shards else None
    stored = schema.codecs if schema else {}
    wanted = _all_codecs(schema, changes) if schema else {}
    rekeyed = _with_ingredients(manifest, _new_ingredients(schema, changes))
    # In place, the cache that is there is the one that the user asked to have replaced.
    replacing = manifest if same_place(origin, target) else rekeyed
    refuse_other_cache(Held.at(origin, replacing), target, _REMEDY)
    if wanted != stored and _is_unfinished(target):
        raise UsageError(f"{target.url} holds an unfinished build, with the old codecs. {_REMEDY}")
    return rekeyed, wanted


def _all_codecs(schema: Schema, changes: dict[str, str]) -> dict[str, str]:
    codecs = schema.codecs
    named = codec_of_each_field(schema.tree, changes)
    for name, codec in zip(schema.tree.names(), named, strict=True):
        if codec == _NO_CODEC:
            codecs.pop(name, None)
        elif codec:
            codecs[name] = codec
    check_changes(schema, codecs)
    return codecs


def _new_ingredients(schema: Schema | None, changes: dict[str, str]) -> dict[str, str]:
    """Those of the lossy codecs that are added, under the names that a build's key would have."""
    added = {}
    for name, codec in changes.items():
        if codec == _NO_CODEC:
            continue
        if schema and schema.with_codecs({name: codec}).codecs.items() <= schema.codecs.items():
            continue
        added[name] = codec
    return lossy_ingredients(added)


def _with_ingredients(manifest: Manifest, ingredients: dict[str, str]) -> Manifest:
    """Gives the key that a build with these codecs would have."""
    if not ingredients:
        return manifest
    key = Key(manifest.ingredients | ingredients)

    def renamed(lineage: str) -> str:
        # Lineages that differed still do, and next week's conversion descends from this one.
        is_first = manifest.key.startswith(lineage)
        return (key.digest if is_first else short_hash(key.digest + lineage))[:12]

    return msgspec.structs.replace(
        manifest,
        key=key.digest,
        ingredients=key.ingredients,
        lineage=renamed(manifest.lineage),
        ancestors=tuple(map(renamed, manifest.ancestors)),
    )


def _is_unfinished(store: Store) -> bool:
    folder = as_folder(store)
    return bool(folder and folder.read_draft())
