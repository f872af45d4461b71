"""`load`, which opens a finished cache without its source."""

from materialize.cache.cache import Cache
from materialize.cache.local_copy import local_copy
from materialize.cache.stored import inspected_manifest, mark_used, refuse_part
from materialize.cache.untraced import untraced
from materialize.storage.places import PathLike, open_store
from materialize.storage.verify import damage_error, evident_damage


@untraced
def load(path: PathLike, *, local: PathLike | None = None) -> Cache:
    """Opens a finished cache, without its source. An unfinished one is never served.

    With `local`, it keeps a checked copy in that folder, fetches only what the copy lacks, and
    serves from it. Processes that share the folder fetch each file once.

        ds = load("cache/crops").dataset(batch_size=64)
        cache = load("gs://bucket/crops", local="/scratch/crops")
    """
    store = open_store(path) if local is None else local_copy(path, local)
    manifest, damage = inspected_manifest(store, evident_damage)
    if damage:
        raise damage_error(store, damage)
    refuse_part(store, manifest)
    mark_used(store)
    return Cache(store, manifest)
