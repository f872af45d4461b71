"""The calls that take a source and return when its samples are on disk."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from materialize.building.builder import ensure
from materialize.building.options import OnStale, build_options_among
from materialize.building.reports import warn_if_short
from materialize.building.request import make_request
from materialize.cache import Cache, mark_used
from materialize.sampling.options import Fields, PadTo, PadValue, Shuffle, read_options
from materialize.storage.manifest import Format
from materialize.storage.places import PathLike, open_store

if TYPE_CHECKING:
    import tensorflow as tf

_READ_OPTIONS = tuple(inspect.signature(read_options).parameters)


def build(
    source: Any,
    n: int | None,
    path: PathLike | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    format: Format | None = None,
    seed: int = 0,
    independent: bool = False,
    workers: int | None = None,
    batched: bool | None = None,
    signature: Any = None,
    version: str | int | None = None,
    depends_on: PathLike | Iterable[PathLike] | None = None,
    on_stale: OnStale = "error",
    progress: bool | None = None,
    shard_size: int | str | None = None,
    ignore: str | Sequence[str] | None = None,
    spot_check: int = 0,
    worker_setup: Callable[[], object] | None = None,
    codecs: Mapping[str, str] | None = None,
    skip_errors: int = 0,
    sample_timeout: float | None = None,
    retry_skipped: bool = False,
    part: tuple[int, int] | None = None,
    cache_from: PathLike | Sequence[PathLike] | None = None,
    devices: str | Sequence[int] | None = None,
) -> Cache:
    """Makes sure that the first `n` samples of `source` are on disk, and opens them.

    On a hit the source does not run. A build that was cut short goes on where it stopped, and a
    cache from another source raises `StaleCacheError`. docs/api.md describes the options.

        cache = build(random_crops, 10_000, "cache/crops", independent=True)
    """
    request = make_request(source, n, path, **build_options_among(locals()))
    store, manifest = open_store(request.url), ensure(request)
    mark_used(store)
    warn_if_short(request, manifest)
    one_pass = None if manifest.replaced else manifest.total
    return Cache(store, manifest, request.n or one_pass)


def materialize(
    source: Any,
    n: int | None,
    path: PathLike | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    format: Format | None = None,
    seed: int = 0,
    independent: bool = False,
    workers: int | None = None,
    batched: bool | None = None,
    signature: Any = None,
    version: str | int | None = None,
    depends_on: PathLike | Iterable[PathLike] | None = None,
    on_stale: OnStale = "error",
    progress: bool | None = None,
    shard_size: int | str | None = None,
    ignore: str | Sequence[str] | None = None,
    spot_check: int = 0,
    worker_setup: Callable[[], object] | None = None,
    codecs: Mapping[str, str] | None = None,
    skip_errors: int = 0,
    sample_timeout: float | None = None,
    retry_skipped: bool = False,
    part: tuple[int, int] | None = None,
    cache_from: PathLike | Sequence[PathLike] | None = None,
    devices: str | Sequence[int] | None = None,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle: Shuffle = False,
    shuffle_seed: int | None = None,
    epochs: int | None = 1,
    shard: "tuple[int, int] | tf.distribute.InputContext | None" = None,
    start: int = 0,
    in_memory: bool = False,
    fields: Fields | None = None,
    pad_to: PadTo | None = None,
    pad_value: PadValue = 0,
    masks: bool = False,
    weights: ArrayLike | None = None,
    balance: str | int | None = None,
    pad_batches: bool = False,
) -> "tf.data.Dataset":
    """Freezes the first `n` samples of `source` on disk, and serves them as a pure graph.

    It is `build(...).dataset(...)`, and takes the options of both.

        ds = materialize(random_crops, 10_000, "cache/crops", batch_size=64, shuffle=True)
    """
    arguments = locals()
    building = build_options_among(arguments)
    reading = {name: arguments[name] for name in _READ_OPTIONS}
    # A typing mistake should not wait behind hours of building.
    read_options(**reading)
    return build(source, n, path, **building).dataset(**reading)
