"""A cache that another source reads counts by its samples, wherever and however it is opened.

One that the source holds is in its key. Any other is in the record of what it read, under the name
of its manifest or tag, and a suffix. `materialize.cache` tells the watcher by an audit event.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from materialize.errors import MaterializeError, warn
from materialize.keys import parts
from materialize.keys.libraries.configs import Setting
from materialize.keys.project import Reach, Rules, is_cache
from materialize.storage.folder import KEPT
from materialize.storage.kept import inputs_hash, read_hold, read_version
from materialize.storage.manifest import MANIFEST, Manifest
from materialize.storage.packed import PackedStore
from materialize.storage.places import open_store
from materialize.storage.snapshots import Held
from materialize.storage.stores import LocalStore, Store

SAMPLES, INPUTS = "#samples", "#inputs"
# What a `Cache` tells of its inputs, which is no part of its snapshot.
_OF_INPUTS = {"input_ids", "skipped", "empty_inputs", "join"}


def of_materialize(value: Any, rules: Rules) -> Any:
    if not is_cache(value):
        return None
    if not rules.uses_new_rule(after=2):
        return parts.Unnamed(_released(value))
    # Release 0.2 advised ignoring `_reader`. That is still accepted, and now hides nothing.
    return "cache", parts.Unnamed(_samples_of(value)), parts.Named(parts.attribute("_reader"), None)


def _samples_of(cache: Any) -> str:
    return f"{cache.snapshot} as str" if cache._gives_str else str(cache.snapshot)


def held_places(reach: Reach) -> frozenset[str]:
    """Where the caches lie that are in the key."""
    readers = (reader for cache in _held(reach) for reader in cache._fields.readers)
    return frozenset(part.store.url for reader in readers for part in reader.view.parts)


def held_snapshots(reach: Reach) -> tuple[str, ...]:
    return tuple(dict.fromkeys(cache.snapshot for cache in _held(reach)))


def input_settings(rules: Rules) -> Iterator[Setting]:
    held = _held(rules.reach) if _OF_INPUTS & rules.reach.attributes else []
    if held and rules.uses_new_rule(after=2):
        inputs = [inputs_hash(part.manifest) for cache in held for part in cache._view.parts]
        yield Setting("the inputs of the caches that the source reads", (), inputs)


def _held(reach: Reach) -> list[Any]:
    return [value for value, _ in reach.seen.values() if is_cache(value)]


def names_a_cache(name: str) -> bool:
    """Whether a name in a record of reads stands for another cache, and not for a file."""
    return name.endswith((SAMPLES, INPUTS))


def entry_for(suffix: str, store: Store, manifest: Manifest) -> str:
    """What a record of reads holds for a cache."""
    if suffix == INPUTS:
        return inputs_hash(manifest)
    return Held.at(store, manifest).snapshot() or "damaged"


def entry_now(path: str) -> str | None:
    """For a name in such a record, as a path or URL. None if there is no cache."""
    place, name = path.rsplit("/", 1)
    file, _, kind = name.partition("#")
    try:
        store = open_store(place, for_copy=True)
        if file != MANIFEST:
            hold = read_hold(store, file)
            file = KEPT + hold.within if hold else ""
        version = read_version(store, file) if file else None
        return entry_for(f"#{kind}", version.store, version.manifest) if version else None
    except (MaterializeError, OSError) as error:
        warn(f"Cannot tell whether {place}, which the source reads, has changed: {error}")
        return None


# Release 0.2 hashed a `Cache` as pickle saw it, which missed nothing. The rest of this module
# rebuilds those objects, so that its caches stay hits.

_RELEASED_FIELDS = {
    "storage.manifest.Manifest": (
        "format source key ingredients lineage schema shards replaced skip total ended opening "
        "target listing details reads codecs inputs input_reads skipped part reached ancestors "
        "last_update shard_size"
    ),
    "storage.block.Block": (
        "format rows bytes first stop salt table table_offset fields files shift"
    ),
    "storage.block.File": "size crc32c",
    "storage.records.Inputs": "ids values files columns",
    "storage.records.Skip": "item id error",
    "storage.records.Part": "index count n first stop length",
    "schema.fields.Schema": "tree fields",
    "schema.fields.Field": "dtype shape codec",
    "schema.tree.Tree": "kind keys children name",
}
_RELEASED_NAMES = {name.rpartition(".")[2]: name for name in _RELEASED_FIELDS}
# Where a `Cache` was itself the source, its own code was in the key too.
_RELEASED_CODE = re.compile(
    r"code of .*|.* of class Cache|.*\((read by|default of) \w+\)|attribute autograph_info__ .*"
    r"|the source"
)
_RELEASED_READER = "attribute _reader of the source"


def released_roots(cache: Any) -> list[tuple[str, Any]]:
    """The ingredients that stood for the samples of a `Cache` that was itself the source."""
    count = len(cache) if cache._is_as_stored else _samples_of(cache)
    return [("attribute _count of the source", count), (_RELEASED_READER, _released(cache)._reader)]


def without_released_code(ingredients: Mapping[str, str]) -> Mapping[str, str]:
    if _RELEASED_READER not in ingredients:
        return ingredients
    return {name: one for name, one in ingredients.items() if not _RELEASED_CODE.fullmatch(name)}


def _released(cache: Any) -> Any:
    stored = tuple(
        _with_state(
            "cache.stored.StoredCache",
            store=_released_store(part.store),
            manifest=_released_value(part.manifest),
            count=part.count,
            schema=_released_value(part.schema),
        )
        for part in cache._view.parts
    )
    view = _with_state(
        "cache.view.View", parts=stored, selected=cache._view.selected, splits=cache._view.splits
    )
    reader = _with_arguments("cache.reader.ViewReader", view)
    added = {}
    if not cache._is_as_stored:
        # That release had no such view, so it must equal nothing that it hashed.
        reader = added["_added"] = _samples_of(cache)
    return _with_state("cache.cache.Cache", _reader=reader, _count=len(cache), **added)


def _released_store(store: Any) -> Any:
    if isinstance(store, PackedStore):
        return _with_arguments("storage.packed_store.PackedStore", _released_store(store.objects))
    if isinstance(store, LocalStore):
        return _with_state("storage.local_store.LocalStore", path=store.path, url=store.url)
    return _with_state("storage.tf_store.TensorFlowStore", url=store.url, identity=store.url)


def _released_value(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_released_value, value))
    if type(value) is dict:
        return {key: _released_value(item) for key, item in value.items()}
    if not isinstance(value, msgspec.Struct):
        return value
    name = _RELEASED_NAMES[type(value).__name__]
    fields = (getattr(value, field) for field in _RELEASED_FIELDS[name].split())
    return _with_arguments(name, *map(_released_value, fields))


def _with_state(name: str, /, **state: Any) -> Any:
    instance = _class_named(name, has_arguments=False)()
    vars(instance).update(state)
    return instance


def _with_arguments(name: str, *arguments: Any) -> Any:
    instance = _class_named(name, has_arguments=True)()
    instance.arguments = arguments
    return instance


@functools.cache
def _class_named(name: str, has_arguments: bool) -> Any:
    members: dict[str, Any] = {"__module__": "materialize", "__qualname__": name}
    if has_arguments:
        members["__reduce__"] = lambda self: (type(self), self.arguments)
    return type(name.rpartition(".")[2], (), members)
