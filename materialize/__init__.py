"""Freeze a slow Python generator on disk, and serve it as a pure-graph `tf.data.Dataset`.

The names below are the public surface. Every submodule is private.
"""

from materialize.api import build, materialize
from materialize.cache import Cache, concat, derive, load
from materialize.errors import (
    CacheNotFoundError,
    CorruptCacheError,
    MaterializeError,
    MaterializeWarning,
    SampleError,
    SourceError,
    StaleCacheError,
    UsageError,
)
from materialize.maintenance.adopt import adopt
from materialize.maintenance.merge import merge
from materialize.sources.for_each import for_each
from materialize.sources.indexed import indexed
from materialize.streaming.following import follow
from materialize.streaming.stream import Stream, StreamStats, stream
from materialize.tpu.check import check_tpu
from materialize.tpu.report import TpuProblem, TpuReport

__version__ = "0.3.0"
__all__ = [
    "Cache",
    "CacheNotFoundError",
    "CorruptCacheError",
    "MaterializeError",
    "MaterializeWarning",
    "SampleError",
    "SourceError",
    "StaleCacheError",
    "Stream",
    "StreamStats",
    "TpuProblem",
    "TpuReport",
    "UsageError",
    "adopt",
    "build",
    "check_tpu",
    "concat",
    "derive",
    "follow",
    "for_each",
    "indexed",
    "load",
    "materialize",
    "merge",
    "stream",
]
