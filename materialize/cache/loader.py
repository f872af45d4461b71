"""`Cache.loader`: batches for PyTorch, JAX and NumPy, and the state that resumes them."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import joblib
import msgspec
import numpy as np
from numpy.typing import NDArray

from materialize.cache.added import AllFields
from materialize.cache.feeding import Feed, Task, is_far
from materialize.errors import StaleCacheError, UsageError
from materialize.limits import whole_number
from materialize.reading.fields import ServedFields, as_str
from materialize.reading.frameworks import (
    FRAMEWORKS,
    NumPyArrays,
    finish_lightnings_resume,
    mapped,
    own_shard,
)
from materialize.reading.keras_input import KerasInput
from materialize.reading.padding import weighed_arrays
from materialize.reading.pieces import Grid
from materialize.reading.transforms import Transform, Transformer
from materialize.sampling.indices import Weights, weights_of_each
from materialize.sampling.numpy_order import Order
from materialize.sampling.options import AGREED_SEED, Epochs, ReadOptions, read_options
from materialize.storage.block import Count
from materialize.storage.files import round_up

_MOST_DEFAULT_THREADS = 8
# The order is worked out for about this many samples at a time.
_ORDERED_ROWS = 1 << 15
# Before they train, programs peek at a batch for its shapes. Keras then takes up to three.
_PEEKED_BATCHES, _MOST_PEEKS = 3, 3


def loader_options(batch_size: int | None, options: dict[str, Any]) -> ReadOptions:
    known = [name for name in inspect.signature(read_options).parameters if name != "in_memory"]
    for name in options.keys() - known:
        raise UsageError(f"A loader has no option {name!r}. It takes threads=, and {known[1:]}.")
    return read_options(batch_size=batch_size, **options)


class _State(msgspec.Struct, frozen=True):
    snapshot: str
    order: str
    global_batch: Count
    seed: Count
    # The next batch, and its epoch.
    epoch: Count
    batch: Count


class _Position:
    """Where a loader stands. A place is an epoch, and a batch in it."""

    def __init__(self, epoch: int, batch: int, resumed: _State | None = None) -> None:
        # The next batch of the iteration under way.
        self.next = epoch, batch
        # Where the next iteration starts. None stands for the epoch after that of the last one.
        self.first: tuple[int, int] | None = self.next
        # The state that `first` came from.
        self.resumed = resumed
        self._peeks_left = _MOST_PEEKS

    def begin_iteration(self, place: tuple[int, int]) -> None:
        self.next = place
        self._peeks_left -= 1
        if self._peeks_left < 0:
            self.move_on()

    def move_on(self) -> None:
        """The iteration under way is no peek, so the next one does not repeat it."""
        self.first = self.resumed = None


@dataclass(frozen=True)
class _Plan:
    """What this host serves."""

    epochs: Epochs
    order: Order
    seed: int

    @property
    def global_batch(self) -> int:
        return self.epochs.options.element_size * self.epochs.options.hosts

    def tasks(self, start: int, stop: int | None, batches: int) -> Iterator[Task]:
        """For the steps from `start` up to `stop`, which count on through the epochs."""
        size, elements = self.epochs.options.element_size, self.epochs.elements
        task_rows = batches * size
        ordered_rows = round_up(_ORDERED_ROWS, task_rows)
        for epoch in itertools.count(start // elements):
            if stop is not None and epoch * elements >= stop:
                return
            samples_at = self.order.of_epoch(self.seed, epoch)
            skipped = max(start - epoch * elements, 0) * size
            for low in range(skipped, self.epochs.rows, ordered_rows):
                places = self.order.places(
                    np.arange(low, min(low + ordered_rows, self.epochs.rows))
                )
                indices = samples_at(places)
                for at in range(0, len(places), task_rows):
                    rows = slice(at, at + task_rows)
                    yield Task(epoch, (low + at) // size, places[rows], indices[rows])


class Loader(KerasInput):
    """An iterable of batches. Each iteration goes on to new epochs, with new orders.

    This process's place among the others is looked up at each use, since a trainer may start them
    only after it is given the loader.
    """

    def __init__(
        self,
        fields: AllFields,
        options: ReadOptions,
        balanced: Weights | None,
        to: str,
        device: Any,
        transform: Transform | None,
        threads: int | None,
    ) -> None:
        if not isinstance(to, str) or to not in FRAMEWORKS:
            raise UsageError(f"to must be one of {list(FRAMEWORKS)}, got {to!r}.")
        if threads is None:
            threads = min(joblib.cpu_count(), _MOST_DEFAULT_THREADS)
        self._threads = whole_number("threads", threads, 0, 1024)
        self._fields, self._to, self._device = fields, to, device
        self._weights = weights_of_each(fields.view.count, options.weights, balanced)
        shuffle = options.shuffle or self._weights is not None
        self._options = replace(options, shuffle=shuffle, start=0)
        self._transformer = (
            Transformer(transform, fields.schema, options) if transform is not None else None
        )
        self._served = (
            self._transformer.fields if self._transformer else ServedFields(fields.schema, options)
        )
        Epochs(options, fields.view.count)
        # Taken once, so that the order stays when the samples move into other shards.
        is_in_blocks = self._options.in_blocks or is_far(fields.view)
        self._stretches = Grid(fields.view.spans()).stretches if is_in_blocks else None
        framework = FRAMEWORKS[to](device)
        # One that was given or resumed, and one for a process that turns out to be alone.
        self._seed = options.shuffle_seed
        is_random = self._options.shuffle or transform
        self._own_seed = framework.drawn_seed() if is_random and self._seed is None else 0
        self._position = _Position(0, options.start)

    def _epochs(self) -> Epochs:
        options = replace(self._options, shard=self._options.shard or own_shard(self._to))
        return Epochs(options, self._fields.view.count)

    def _plan(self) -> _Plan:
        epochs, view = self._epochs(), self._fields.view
        # Hosts that drew their own orders would overlap, and their global seeds may differ too.
        default = AGREED_SEED if epochs.options.hosts > 1 else self._own_seed
        order = Order(epochs, self._weights, view.selected, self._stretches)
        return _Plan(epochs, order, default if self._seed is None else self._seed)

    def __len__(self) -> int:
        length = self._epochs().length
        if length is None:
            raise UsageError("A loader with epochs=None is endless, so it has no len().")
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Loader of {self._fields.view.count:,} samples, as {self._to} batches>"

    def __iter__(self) -> Generator[Any, None, None]:
        plan = self._plan()
        start, elements = self._start(plan), plan.epochs.elements
        length = plan.epochs.length
        stop = round_up(start + 1, length) if length else None
        self._position.begin_iteration(divmod(start, elements))
        framework = FRAMEWORKS[self._to](self._device)
        finish = functools.partial(self._finished, plan, framework)
        with contextlib.closing(self._batches(plan, start, stop, finish)) as batches:
            for taken, batch in enumerate(batches, 1):
                self._position.next = divmod(start + taken, elements)
                if taken > _PEEKED_BATCHES or taken == length:
                    self._position.move_on()
                yield framework.received(batch)
        self._position.move_on()

    def _start(self, plan: _Plan) -> int:
        """The step at which the next iteration starts. Steps count on through the epochs."""
        position, elements = self._position, plan.epochs.elements
        epoch, batch = position.first or position.next
        if position.resumed:
            self._check_fits(position.resumed, plan)
            # With more hosts, a last batch of very few samples is left out.
            batch = min(batch, elements)
        step = epoch * elements + batch
        return step if position.first else round_up(step, plan.epochs.length or elements)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iteration the one of that number. A resume within it still holds.

        Only a loader that is made anew for each epoch needs this. An endless one ignores it.
        """
        epoch = whole_number("epoch", epoch, 0, 2**32)
        finish_lightnings_resume()
        plan = self._plan()
        if plan.epochs.length and self._start(plan) // plan.epochs.length != epoch:
            self._position = _Position(epoch * plan.epochs.length // plan.epochs.elements, 0)

    @property
    def sampler(self) -> "Loader":
        """Where PyTorch's trainers look for `set_epoch`."""
        return self

    # They take whatever has a sampler to have this too.
    batch_sampler = None

    def __getitem__(self, _: object) -> NoReturn:
        raise UsageError(
            "A loader gives batches by itself, so loop over it. For a DataLoader, pass the cache."
        )

    def _batches(
        self, plan: _Plan, start: int, stop: int | None, finish: Any
    ) -> Generator[Any, None, None]:
        numbers = [served.index for served in self._served.served]
        feed = Feed(self._fields, numbers, self._options, self._threads)
        # A transform may take any time, so threads share its work in the smallest parts.
        tasks = plan.tasks(start, stop, 1 if self._transformer else feed.task_batches)
        return feed.batches(tasks, finish)

    def _transformed(
        self, plan: _Plan, task: Task, stacked: list[NDArray[Any]]
    ) -> tuple[ServedFields, list[NDArray[Any]]]:
        columns = list(map(as_str, (served.field for served in self._served.served), stacked))
        if not self._transformer:
            return self._served, columns
        indices = task.indices.tolist()
        # A sample that is drawn twice should not be augmented alike.
        draws = [0] * len(indices) if self._weights is None else task.places.tolist()
        seeds = ([plan.seed, task.epoch, *pair] for pair in zip(indices, draws, strict=True))
        return self._transformer.batch(columns, indices, seeds)

    def _finished(
        self, plan: _Plan, framework: NumPyArrays, task: Task, stacked: list[NDArray[Any]]
    ) -> Any:
        served, columns = self._transformed(plan, task, stacked)
        batch, size = served.numpy_batch(columns), self._options.batch_size
        if size is None:
            batch = mapped(lambda values: values[0], batch)
        elif self._options.pad_batches:
            own_places = task.first_batch * size + np.arange(size)
            batch = weighed_arrays(batch, is_real=own_places < plan.epochs.share)
        return framework.sent(batch)

    def _examples(self) -> list[Any]:
        """The first batches, and each again as it would be if its lengths were others."""
        plan = self._plan()

        def examples(task: Task, stacked: list[NDArray[Any]]) -> list[Any]:
            served, columns = self._transformed(plan, task, stacked)
            longer = [
                _longer(one.padding.shape, values) if one.padding else values[:1]
                for one, values in zip(served.served, columns, strict=True)
            ]
            pair = served.numpy_batch(columns), served.numpy_batch(longer)
            if self._options.pad_batches:
                reals = np.ones(len(task.indices), bool), np.ones(1, bool)
                return list(map(weighed_arrays, pair, reals))
            return list(pair)

        with contextlib.closing(self._batches(plan, 0, None, examples)) as pairs:
            return [*next(pairs), *next(pairs)]

    def state_dict(self) -> dict[str, Any]:
        """A small JSON value that tells the next batch. It is the same on every host."""
        plan = self._plan()
        epoch, batch = self._position.next
        place = divmod(epoch * plan.epochs.elements + batch, plan.epochs.elements)
        state = _State(self._fields.snapshot, plan.order.name, plan.global_batch, plan.seed, *place)
        return msgspec.structs.asdict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration goes on from there, on any hosts that have the same global batch."""
        try:
            resumed = msgspec.convert(state, _State)
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not what a loader's state_dict() gave: {error}.") from None
        if resumed.snapshot != self._fields.snapshot:
            raise StaleCacheError(
                f"The state is of snapshot {resumed.snapshot}, and these samples are "
                f"{self._fields.snapshot}. Open those samples, with load(path, at=) if they were "
                "tagged, and make the same view of them, with the same joined labels. Or start "
                "without the state."
            )
        self._check_fits(resumed, self._plan())
        self._seed = resumed.seed
        self._position = _Position(resumed.epoch, resumed.batch, resumed)

    def _check_fits(self, state: _State, plan: _Plan) -> None:
        """Between two epochs, anything may change."""
        remedy = "Or resume from a state that was saved at the end of an epoch."
        if state.batch and state.global_batch != plan.global_batch:
            raise UsageError(
                f"The state is of a global batch of {state.global_batch}, and batch_size times the "
                f"number of hosts is now {plan.global_batch}. Make them equal, and load the state "
                f"once all the processes have joined. {remedy}"
            )
        if state.batch and state.order != plan.order.name:
            raise UsageError(
                f"The state is of the order {state.order!r}, and this is {plan.order.name!r}, so "
                "samples would be lost. Pass the same shuffle=, weights= and balance=, and load "
                "the cache as before: a bucket is read in blocks, and a whole local copy is not. "
                f"{remedy}"
            )


def _longer(shape: tuple[int | None, ...], values: NDArray[Any]) -> NDArray[Any]:
    """One value that is longer than any of these, wherever padding allows."""
    longest = np.max([value.shape for value in values], 0)
    sizes = [
        size + 1 if fixed is None else fixed for size, fixed in zip(longest, shape, strict=True)
    ]
    return np.full((1, *sizes), "" if values[0].dtype == object else 0, values[0].dtype)
