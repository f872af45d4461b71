"""A build in the background, with a dataset that takes in its samples as they land."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from materialize.building.builder import plan_for
from materialize.building.options import OnStale, build_options_among
from materialize.building.planning.plan import Hit, Work
from materialize.building.reports import warn_if_reused, warn_of_skips
from materialize.building.request import Request, make_request
from materialize.cache import Cache, load, mark_used
from materialize.errors import MaterializeError, UsageError
from materialize.keys.key import Key
from materialize.sampling.options import Fields, PadTo, PadValue
from materialize.storage.block import cut
from materialize.storage.folder import refuse_foreign
from materialize.storage.manifest import Format, Manifest
from materialize.storage.places import PathLike
from materialize.storage.status import Status, overrule_status, read_status
from materialize.streaming import background
from materialize.streaming.following import (
    OWN_BUILDER,
    check_min_samples,
    live_dataset,
    live_options,
    local_folder,
)

if TYPE_CHECKING:
    import tensorflow as tf

_JOIN_SECONDS = 10
_ALL_SAMPLES = 2**62


@dataclass(frozen=True)
class StreamStats:
    """`made` counts this stream's new samples, and `rate` is that per second.

    `available` is how many a dataset draws from now, and `age` the seconds since the oldest of
    them was stored.
    """

    made: int
    rate: float
    available: int
    age: float
    running: bool


class Stream:
    """Get one from `stream`. Close it, or use it in a `with` block, to stop the build."""

    def __init__(self, request: Request, min_samples: int | None) -> None:
        self._request, self._min_samples = request, min_samples
        self._folder = local_folder(request.url)
        self._failure: Exception | None = None
        self._failure_seen = False
        self._started = self._ended = time.time()
        self._builder: background.Background | None = None
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._hit: Manifest | None = None

        plan = plan_for(request, self._folder)
        if isinstance(plan, Hit):
            warn_if_reused(request, plan)
            warn_of_skips(request.url, plan.cache)
            mark_used(self._folder)
            self._hit = plan.cache
        else:
            self._start(plan)

    def _start(self, work: Work) -> None:
        refuse_foreign(self._folder)
        if not work.reused_despite:
            # The stored key may differ in what cannot matter, such as an ignored value. Only this
            # process can tell, so the builder is given the stored key as its own.
            key = Key(work.draft.ingredients, work.draft.details)
            self._request = replace(self._request, key=key)
        self._builder = background.start(self._request)
        self._thread.start()
        atexit.register(self._stop)

    @property
    def path(self) -> Path:
        return self._folder.path

    def dataset(
        self,
        *,
        batch_size: int | None = None,
        drop_remainder: bool = True,
        shuffle: bool = True,
        shuffle_seed: int | None = None,
        shard: "tuple[int, int] | tf.distribute.InputContext | None" = None,
        fields: Fields | None = None,
        pad_to: PadTo | None = None,
        pad_value: PadValue = 0,
        masks: bool = False,
    ) -> "tf.data.Dataset":
        """An endless, well-mixed, pure-graph dataset. Returns once `min_samples` are committed."""
        options = live_options(**{k: v for k, v in locals().items() if k != "self"})
        if self._hit and self._hit.schema:
            from materialize.reading.dataset import serve

            spans = cut(self._hit.spans(self._folder), 0, self._wanted())
            if sum(span.rows for span in spans) >= (batch_size or 1) * options.hosts:
                return serve(self._hit.schema, spans, options)

        self._is_building(None)
        return live_dataset(
            self._folder, options, self._min_samples, OWN_BUILDER, self._is_building
        )

    def stats(self) -> StreamStats:
        """How the build is going. Raises its error, if it has failed."""
        running = self._thread.is_alive()
        self._raise_failure()
        status = read_status(self._folder)
        if status is None or (running and not self._is_current(status)):
            return StreamStats(0, 0.0, 0, 0.0, running)
        made = self._builder.samples_made() if self._builder else 0
        seconds = (time.time() if running else self._ended) - self._started
        return StreamStats(
            made=made,
            rate=made / max(seconds, 1e-9),
            available=min(status.available, self._wanted()),
            age=time.time() - status.oldest,
            running=running,
        )

    def wait(self) -> Cache:
        """Waits for the build to end, and returns the cache that `build` would have."""
        if self._request.refresh and self._thread.is_alive():
            raise UsageError("A refreshing stream has no end. Call close(), then load().")
        if self._builder:
            self._thread.join()
        self._raise_failure()
        return Cache(self._folder, load(self.path)._manifest, self._wanted())

    def close(self) -> None:
        """Stops the build and keeps what it made. Raises its error, if nobody has seen it yet."""
        self._stop()
        if not self._failure_seen:
            self._raise_failure()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            # The build's error must not hide the one that is on its way.
            self._stop()
        else:
            self.close()

    def _wanted(self) -> int:
        """How many of the first samples are served."""
        if self._request.n:
            return self._request.n
        if self._hit and self._hit.total:
            return self._hit.total
        return _ALL_SAMPLES

    def _is_building(self, status: Status | None) -> bool:
        """First waits for this build's own status, since what an earlier one left may be stale."""
        while self._thread.is_alive() and not self._is_current(status):
            time.sleep(0.05)
            status = read_status(self._folder)
        running = self._thread.is_alive()
        self._raise_failure()
        return running

    def _is_current(self, status: Status | None) -> bool:
        if status is None or status.time < self._started:
            return False
        return status.key == self._request.key.digest or self._request.options.on_stale == "reuse"

    def _watch(self) -> None:
        assert self._builder
        try:
            self._builder.run()
        except Exception as error:
            self._failure = error
        self._ended = time.time()
        # A builder that was killed left "running" behind, and the graph knows nothing else.
        with contextlib.suppress(OSError, MaterializeError):
            overrule_status(
                self._folder, "failed" if self._failure else "stopped", str(self._failure or "")
            )

    def _stop(self) -> None:
        atexit.unregister(self._stop)
        if self._builder and self._thread.is_alive():
            self._builder.stop()
            self._thread.join(_JOIN_SECONDS)

    def _raise_failure(self) -> None:
        if self._failure:
            self._failure_seen = True
            raise self._failure


def stream(
    source: Any,
    n: int | None,
    path: PathLike | None = None,
    *,
    refresh: bool = False,
    min_samples: int | None = None,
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
) -> Stream:
    """Starts `build` in the background, so that training can begin on the first samples.

    With `refresh=True` it goes on past `n`, and new samples replace the oldest.

        with stream(random_crops, 10_000, "cache/crops", independent=True, refresh=True) as live:
            model.fit(live.dataset(batch_size=64), steps_per_epoch=150, epochs=20)
    """
    # The trainer has a progress bar of its own.
    options = build_options_among(locals()) | {"progress": progress or False}
    min_samples = check_min_samples(min_samples)
    request = make_request(source, n, path, refresh=refresh, is_live=True, **options)
    if part is not None:
        raise UsageError("A part is only for merge(), so it cannot be streamed. Use build().")
    if min_samples and request.n and min_samples > request.n:
        raise UsageError(f"min_samples={min_samples} would never be reached with n={request.n}.")
    return Stream(request, min_samples)
