"""Gives every kind of source one interface: draw item number i (a sample, or a batch)."""

import abc
import contextlib
import copy
import inspect
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from materialize.errors import SourceError, UsageError
from materialize.sources.for_each import Derived, ForEach
from materialize.sources.kinds import is_a, name_of
from materialize.sources.seeding import Seeder


@dataclass
class History:
    """What this process has drawn from a live iterator, which cannot be rewound."""

    drawn: int = 0
    # A generator that has raised looks finished afterwards, and must not be taken for that.
    broken: bool = False
    # Extending a cache that ends inside a batch needs that batch again.
    last: Any = None
    # The key's ingredients before the first draw, and how far in each path's cache begins.
    ingredients: dict[str, str] | None = None
    starts: dict[str, int] = field(default_factory=dict)
    keep_alive: Any = None


_histories: dict[int, History] = {}


def history_of(iterator: Any) -> History:
    if id(iterator) not in _histories:
        if inspect.isgenerator(iterator) or hasattr(iterator, "__weakref__"):
            _histories[id(iterator)] = History()
            weakref.finalize(iterator, _histories.pop, id(iterator))
        else:
            # Keeping it alive stops another object from taking its id.
            _histories[id(iterator)] = History(keep_alive=iterator)
    return _histories[id(iterator)]


_ENDLESS = 2**63
_START_ATTEMPTS = 10
_SEARCH_DEPTH = 3


class Exhausted(Exception):
    """An ordered source has no more items."""


class Adapter(abc.ABC):
    # Whether item i can be made without making those before it.
    splits = True
    yields_batches = False
    # Whether drawing an item gives an iterator, which must be finished before the next item.
    lazy = False
    # Whether an item is only looked up, which no other process would do any faster.
    in_memory = False
    # The items in one pass, if known, and whether the source goes on into another.
    length: int | None = None
    cycles = False
    # The item at which a newly started copy is first asked for a sample of its own.
    first_own_item = 0
    # True from a (re)start until that sample is drawn. The caller clears it.
    fresh = True
    # Whether None stands for "no sample".
    may_give_none = False

    def id_of(self, item: int) -> int | str:
        """What users call the item."""
        return item

    @abc.abstractmethod
    def draw(self, item: int) -> Any: ...


class Ordered(Adapter):
    """Goes forward only, replaying what it has to skip."""

    splits = False
    fresh = False

    def __init__(self, iterator: Iterator[Any], history: History, start: int) -> None:
        self._iterator, self._history, self._start = iterator, history, start

    @property
    def position(self) -> int:
        return self._history.drawn - self._start

    def draw(self, item: int) -> Any:
        history = self._history
        if history.broken or self.position > item + 1:
            raise SourceError(
                "This generator object has raised or moved on, and cannot be rewound. Pass a new "
                "one, or the generator function itself; stored samples are kept."
            )
        while self.position <= item:
            try:
                history.last = next(self._iterator)
            except StopIteration:
                raise Exhausted from None
            except BaseException:
                history.broken = True
                raise
            history.drawn += 1
        return history.last


class Independent(Adapter):
    """Keeps one generator alive, and reseeds it from the item's number before each draw.

    A generator's set-up cannot be told from its first sample, so both run under a fixed seed.
    That sample is item 0, and every other copy of the generator throws it away.
    """

    first_own_item = 1

    def __init__(
        self,
        iterator: Iterator[Any],
        restart: Callable[[], Iterator[Any]],
        seeder: Seeder,
        may_fail: bool,
    ) -> None:
        self._attempts = _START_ATTEMPTS if may_fail else 1
        self._iterator, self._restart, self._seeder = iterator, restart, seeder
        self._started = False

    def draw(self, item: int) -> Any:
        if item and self._started:
            # One that ends is started again: otherwise its length would grow with the workers.
            with contextlib.suppress(StopIteration):
                return self._next(item)
        try:
            if not item:
                return self._start()
            self._warm_up()
            return self._next(item)
        except StopIteration:
            raise SourceError(
                "With independent=True a generator must yield more than once. "
                "Put its body in `while True:`, or use indexed(fn)."
            ) from None

    def _warm_up(self) -> None:
        """If item 0 fails and may be skipped, every copy tries the same other seeds."""
        for attempt in range(self._attempts - 1):
            with contextlib.suppress(Exception):
                self._start(attempt)
                return
        self._start(self._attempts - 1)

    def _start(self, attempt: int = 0) -> Any:
        """Runs the generator's set-up, and returns its first sample."""
        if self._started:
            self._seeder.hand_back()
            self._seeder.reseed("set-up")
            self._iterator = self._restart()
        self._started = self.fresh = True
        self._seeder.remember(self._iterator)
        first = self._next(-attempt)
        # Its set-up may have made generators of its own.
        self._seeder.take_over(self._iterator)
        return first

    def _next(self, item: int) -> Any:
        self._seeder.reseed("item", item)
        return next(self._iterator)


class ByIndex(Adapter):
    def __init__(self, get: Callable[[int], Any], length: int | None, seeder: Seeder) -> None:
        self._get, self.length, self._seeder = get, length, seeder

    def draw(self, item: int) -> Any:
        self._seeder.reseed("item", item)
        return self._get(item)


class Epochs(Adapter):
    """A Keras `PyDataset` or `Sequence`, taken through its epochs as `fit` would take it."""

    yields_batches = True
    cycles = True

    def __init__(self, dataset: Any, seeder: Seeder) -> None:
        self._original, self._seeder = dataset, seeder
        self.length = _batches_in(dataset)
        self._rewind()

    def draw(self, item: int) -> Any:
        if item < self._begins:
            self._rewind()
        while item >= self._ends:
            self._begin_next_epoch()
        self._seeder.reseed("item", item)
        return self._dataset[item - self._begins]

    def _rewind(self) -> None:
        self._dataset, self._epoch = self._original, -1
        # The items of the current epoch. `on_epoch_end` may change the length.
        self._begins, self._ends = 0, 0

    def _begin_next_epoch(self) -> None:
        self._epoch += 1
        self._seeder.reseed("epoch", self._epoch)
        if self._epoch:
            self._call("on_epoch_end")
        self._call("on_epoch_begin")
        length = _batches_in(self._dataset)
        if length == 0:
            raise SourceError(f"The source has no batches in epoch {self._epoch}.")
        self._begins = self._ends
        self._ends += _ENDLESS if length is None else length

    def _call(self, hook: str) -> None:
        method = getattr(self._dataset, hook, None)
        if method is None or method.__module__.startswith(("keras.", "tf_keras.")):
            return
        if self._dataset is self._original:
            # The hook works on a copy, so that a later build starts from epoch 0 again.
            # An object that cannot be copied is left as training would leave it.
            with contextlib.suppress(TypeError, ValueError):
                # The copy shares the generators that are seeded for each item, and mapped files.
                seeded = [self._seeder.rng, *(own.generator for own in self._seeder.seeded)]
                arrays = _unchanging_arrays(self._original, _SEARCH_DEPTH)
                shared = [*seeded, *(array for array in arrays if not array.flags.writeable)]
                self._dataset = copy.deepcopy(self._original, {id(one): one for one in shared})
        getattr(self._dataset, hook)()


def _batches_in(dataset: Any) -> int | None:
    if hasattr(dataset, "__len__"):
        return len(dataset)
    return getattr(dataset, "num_batches", None)


class ImageFlow(Adapter):
    """An `ImageDataGenerator` flow. With a seed of its own, it gives what `next` would."""

    yields_batches = True
    cycles = True
    length: int

    def __init__(self, flow: Any, seeder: Seeder) -> None:
        self._flow, self._seeder = copy.copy(flow), seeder
        self.length, self._epoch, self._order = len(flow), -1, None

    def draw(self, item: int) -> Any:
        flow = self._flow
        epoch, index = divmod(item, self.length)
        if epoch != self._epoch:
            self._seeder.reseed("epoch", epoch)
            if flow.seed is not None:
                np.random.seed(flow.seed + item - index)
            flow.on_epoch_end()
            self._epoch, self._order = epoch, flow.index_array
        flow.total_batches_seen = item
        # A seeded flow draws its order and its first batch from one stream, so it must redo both.
        flow.index_array = None if flow.seed is not None and not index else self._order
        self._seeder.reseed("item", item)
        return flow[index]


@dataclass
class Rows:
    """What `derive`'s function returned for a batch of `count` samples."""

    returned: Any
    count: int


class EachInput(Adapter):
    """An item is an input. Drawing it gives an iterator, which does the work as it is read."""

    lazy = True
    # Each input starts from its own seed, so no copy of the source has a stream of its own.
    fresh = False
    length: int

    def __init__(self, source: ForEach, call: Callable[[Any], Any], seeder: Seeder) -> None:
        self._source, self._call, self._seeder = source, call, seeder
        self.length, self.cycles = len(source.inputs), source.cycles
        self._feed = source.feed if isinstance(source, Derived) else None
        self._batches = self._feed.batch_reader() if self._feed and self._feed.batch_size else None
        # A stage has the ids of the one before it, and must not draw the same numbers.
        self._purpose = f"input of {name_of(source)}" if self._feed else "input"

    def id_of(self, item: int) -> int | str:
        name = self._source.ids[item % self.length]
        assert name is not None
        return name

    def draw(self, item: int) -> Iterator[Any]:
        passes, position = divmod(item, self.length)
        self._seeder.reseed(self._purpose, f"{self._source.seeds[position]} {passes}")
        if self._batches:
            return (Rows(self._call(batch), count) for batch, count in self._batches(position))
        given = (
            self._feed.samples(position) if self._feed else _fresh(self._source.inputs[position])
        )
        returned = self._call(given)
        if not _holds_samples(returned):
            raise UsageError(
                f"{name_of(self._source)}() returned a {type(returned).__name__} for input "
                f"{self.id_of(item)!r}. for_each needs a function that yields its samples: "
                "write `yield` in place of `return`."
                + (
                    " Or pass batch_size= to derive, and return a row for each."
                    if self._feed
                    else ""
                )
            )
        if not isinstance(returned, Iterable):
            # A map-style dataset need not raise IndexError at its end.
            return (returned[index] for index in range(len(returned)))
        samples: Iterator[Any] = iter(returned)
        return samples


_TABLES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"))
_UNCHANGING = frozenset({str, bytes, int, float, bool, type(None)})


def _fresh(value: Any) -> Any:
    """A copy of an input for the function to change, so that no other call sees the change."""
    if type(value) in _UNCHANGING:
        return value
    if type(value) is dict and _UNCHANGING.issuperset(map(type, value.values())):
        return dict(value)
    shared = {id(array): array for array in _unchanging_arrays(value, _SEARCH_DEPTH)}
    try:
        return copy.deepcopy(value, shared)
    except Exception:
        # It holds an open file or the like. What lies beside that is still copied.
        if type(value) is dict:
            return {name: _fresh(cell) for name, cell in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(_fresh, value))
        return value


def paths_in(source: ForEach, position: int) -> list[str]:
    """All of an input that could be a path."""
    fields = (*parts_of_input(source.inputs[position]), *source.files[position])
    nested = (one for field in fields for one in (field if type(field) is list else [field]))
    return [os.fspath(field) for field in nested if isinstance(field, str | os.PathLike)]


def parts_of_input(value: Any) -> Collection[Any]:
    """The cells of a row, or else an object and its attributes."""
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    return (value, *getattr(value, "__dict__", {}).values())


def _unchanging_arrays(value: Any, depth: int) -> Iterator[Any]:
    """Those that are read-only or mapped. A copy could take all the memory."""
    if isinstance(value, np.ndarray):
        if isinstance(value, np.memmap) or not value.flags.writeable:
            yield value
    elif depth and not isinstance(value, str | int | float):
        for part in parts_of_input(value):
            yield from _unchanging_arrays(part, depth - 1)


def _holds_samples(returned: Any) -> bool:
    """Whether it is a series of samples, and not one sample that happens to be iterable."""
    if inspect.isgenerator(returned):
        return True
    is_one_sample = isinstance(returned, tuple | Mapping | str | bytes | np.ndarray)
    is_tensor = hasattr(returned, "shape") and hasattr(returned, "dtype")
    # Going through a table gives its columns, or their names.
    is_table = any(is_a(returned, package, name) for package, name in _TABLES)
    is_indexed = hasattr(returned, "__len__") and hasattr(returned, "__getitem__")
    is_a_series = isinstance(returned, Iterable) or is_indexed
    return is_a_series and not (is_one_sample or is_tensor or is_table)
