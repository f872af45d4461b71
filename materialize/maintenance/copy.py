"""Copies a cache between folders and object stores."""

from materialize.cache.stored import mark_used, with_current_manifest
from materialize.errors import UsageError
from materialize.storage.manifest import Manifest, readable_manifest
from materialize.storage.places import PathLike, open_store, same_place
from materialize.storage.snapshots import Held, is_later, refuse_other_cache
from materialize.storage.stores import Store
from materialize.storage.transfer import transfer

_REMEDY = "Give another DST, or pass --overwrite to replace it."


def copy(source: PathLike, destination: PathLike, *, overwrite: bool = False) -> int:
    """Returns the bytes sent. Files that an earlier, interrupted copy left whole are kept."""
    origin, target = open_store(source, for_copy=True), open_store(destination, for_copy=True)
    if same_place(origin, target):
        raise UsageError(f"{origin.url} and {target.url} are the same place. Give another DST.")

    def send(manifest: Manifest) -> int:
        mark_used(origin)
        cache = Held.at(origin, manifest)
        if not overwrite:
            refuse_other_cache(cache, target, _REMEDY)
        return transfer(manifest, origin, target, trust_listed=_updates_bucket(cache, target))

    return with_current_manifest(origin, send)


def _updates_bucket(cache: Held, target: Store) -> bool:
    """Reading back the shards that an update has kept would cost as much as a whole download.

    A copy of the same cache does read them all, since that is how a damaged one is mended.
    """
    stored = None if target.is_local else readable_manifest(target)
    return stored is not None and is_later(cache, Held.at(target, stored))
