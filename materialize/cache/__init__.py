"""Finished caches and views of them: how they are opened, and what users can ask of them."""

from materialize.cache.cache import Cache, concat
from materialize.cache.loading import load
from materialize.cache.stages import derive
from materialize.cache.stored import finished_manifest, mark_used, note_damage

__all__ = ["Cache", "concat", "derive", "finished_manifest", "load", "mark_used", "note_damage"]
