"""Waits for a build to have samples, and serves them as they land."""

import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from materialize.errors import CacheNotFoundError, SourceError, UsageError, warn
from materialize.limits import whole_number
from materialize.sampling.options import Fields, PadTo, PadValue, ReadOptions, read_options
from materialize.storage.folder import Folder
from materialize.storage.places import PathLike, open_store
from materialize.storage.status import Builder, Status, read_status
from materialize.storage.stores import LocalStore
from materialize.text import counted

if TYPE_CHECKING:
    import tensorflow as tf

PATIENCE_SECONDS = 60.0
# A builder beats once a second, so a shorter silence means nothing.
_LEAST_PATIENCE = 3.0
OWN_BUILDER = Builder(
    PATIENCE_SECONDS, "Start the stream again: it goes on where it stopped.", is_on_this_host=True
)


def local_folder(path: PathLike) -> Folder:
    store = open_store(path)
    if not isinstance(store, LocalStore):
        raise UsageError(f"A live cache needs a local or mounted folder, not {store.url}.")
    return Folder(store.path)


def live_options(**options: Any) -> ReadOptions:
    """A live dataset is endless, so its batches are always full, and it is always mixed."""
    return dataclasses.replace(
        read_options(**options), shuffle=True, drop_remainder=True, epochs=None
    )


def check_min_samples(min_samples: int | None) -> int | None:
    return None if min_samples is None else whole_number("min_samples", min_samples, 1)


def _wanted(min_samples: int | None, options: ReadOptions) -> int:
    return max(min_samples or options.element_size * options.hosts, options.hosts)


def live_dataset(
    folder: Folder,
    options: ReadOptions,
    min_samples: int | None,
    builder: Builder,
    while_waiting: Callable[[Status | None], bool],
) -> "tf.data.Dataset":
    """`while_waiting` raises to give up, or returns False once no more samples will come."""
    # Importing TensorFlow takes seconds, better spent while the first samples are made.
    from materialize.reading.live import serve_live

    status = _wait_for_samples(folder, _wanted(min_samples, options), while_waiting)
    if not (status and status.schema and status.available):
        raise CacheNotFoundError(f"The build of {folder.url} stopped before its first sample.")
    return serve_live(folder, status.schema, options, max(status.sample_bytes, 1), builder)


def _wait_for_samples(
    folder: Folder, wanted: int, while_waiting: Callable[[Status | None], bool]
) -> Status | None:
    while True:
        status = read_status(folder)
        if not while_waiting(status):
            # The builder's last samples may have landed just before it ended.
            return read_status(folder)
        if status and status.available >= min(wanted, status.target or wanted):
            return status
        time.sleep(0.05)


def follow(
    path: PathLike,
    *,
    batch_size: int | None = None,
    min_samples: int | None = None,
    timeout: float | None = None,
    drop_remainder: bool = True,
    shuffle: bool = True,
    shuffle_seed: int | None = None,
    shard: "tuple[int, int] | tf.distribute.InputContext | None" = None,
    fields: Fields | None = None,
    pad_to: PadTo | None = None,
    pad_value: PadValue = 0,
    masks: bool = False,
) -> "tf.data.Dataset":
    """An endless, well-mixed, pure-graph dataset over a build that another process runs.

    Returns once `min_samples` are committed (by default, one batch for each host), or raises after
    `timeout` seconds. A full window or a finished cache is enough, even if it holds fewer. A
    builder that is silent for `timeout`, or for 60 s if it is None, is taken for dead, and the
    dataset raises.

        ds = follow("/shared/crops", batch_size=64, min_samples=500)
    """
    options = live_options(
        batch_size=batch_size,
        drop_remainder=drop_remainder,
        shuffle=shuffle,
        shuffle_seed=shuffle_seed,
        shard=shard,
        fields=fields,
        pad_to=pad_to,
        pad_value=pad_value,
        masks=masks,
    )
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"timeout must be a number of seconds, got {timeout!r}.")
    folder, min_samples = local_folder(path), check_min_samples(min_samples)
    patience = PATIENCE_SECONDS if timeout is None else max(timeout, _LEAST_PATIENCE)
    builder = Builder(patience, "Start it again, or raise timeout=.", is_on_this_host=False)
    wait = _Wait(folder, _wanted(min_samples, options), timeout, patience)
    return live_dataset(folder, options, min_samples, builder, wait.goes_on)


@dataclasses.dataclass
class _Wait:
    """A follower's wait for its first samples."""

    folder: Folder
    wanted: int
    timeout: float | None
    patience: float
    # Set at the first look, so that the time to import TensorFlow does not count.
    started: float | None = None

    def goes_on(self, status: Status | None) -> bool:
        """Whether more samples may come. Raises if the builder is lost, or the time is up."""
        url = self.folder.url
        if status is None:
            self._check_time(self.patience if self.timeout is None else self.timeout, "no samples")
            return True
        if status.state == "failed":
            raise SourceError(f"The build of {url} failed: {status.message}")
        if status.state == "stopped":
            if status.unfinished:
                warn(f"The builder of {url} has stopped: no new samples are coming.")
            return False
        if time.time() - status.time > self.patience:
            raise SourceError(f"The builder of {url} has died. Start it again.")
        if self.timeout is not None and status.available < self.wanted:
            self._check_time(self.timeout, counted(status.available, "sample"))
        return True

    def _check_time(self, limit: float, available: str) -> None:
        self.started = self.started or time.monotonic()
        waited = time.monotonic() - self.started
        if waited <= limit:
            return
        if not self.folder.path.exists():
            raise CacheNotFoundError(
                f"After {waited:.0f} s, the folder {self.folder.url} does not exist. "
                "Check the path and that its builder is running, or raise timeout=."
            )
        raise CacheNotFoundError(
            f"After {waited:.0f} s, {self.folder.url} has {available}. "
            "Check that its builder is running, or raise timeout=."
        )
