"""`derive`: a `for_each` source whose inputs are those of another cache."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.cache.added import AllFields
from materialize.cache.cache import Cache
from materialize.cache.stored import StoredCache
from materialize.cache.view import View
from materialize.errors import UsageError
from materialize.limits import whole_number
from materialize.reading.fields import choose
from materialize.sampling.indices import Indices
from materialize.sampling.options import Fields, read_options
from materialize.schema.fields import Schema
from materialize.schema.tree import Tree
from materialize.sources.for_each import Derived
from materialize.storage.records import InputId
from materialize.storage.snapshots import Digest, Hashes, Upstream, input_digests

# A cache without inputs is cut into runs of at least this many samples.
_RUN = 256
_BATCHES_AHEAD = 2


def derive(
    cache: Cache,
    fn: Callable[..., Any],
    *,
    fields: Fields | None = None,
    batch_size: int | None = None,
) -> Derived:
    """Makes a `for_each` source over the inputs of a cache or view, with the same ids.

    An input is made again only if its samples changed in `fields`. With `batch_size`, `fn(batch)`
    gets up to that many stacked samples of one input, and returns a row for each. Without it,
    `fn(samples)` gets a view of all of one input's samples, and yields none or many.

        features = build(derive(tiles, encode, fields="image", batch_size=256), None, "features")
    """
    if not isinstance(cache, Cache):
        raise UsageError(
            f"derive(cache, fn) takes a cache first, got a {type(cache).__name__}. "
            "Pass what build() returns, or open a path with load()."
        )
    if not callable(fn):
        raise UsageError(f"derive(cache, fn) takes a function second, got {type(fn).__name__}.")
    if not len(cache):
        raise UsageError("derive was given a view with no samples. Check what it selects.")
    size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    feed = _Feed(cache, read_options(fields=fields).fields, size)
    count = len(feed.ids)
    return Derived(
        [None] * count, fn, feed.ids, [()] * count, file_hashes=feed.digests(), feed=feed
    )


class _Feed:
    """The samples of each input, as the function is to get them."""

    def __init__(self, cache: Cache, fields: Fields | None, batch_size: int | None) -> None:
        self._cache, self._choice, self.batch_size = cache, fields, batch_size
        whole = cache._schema.tree
        self._tree, paths = (whole, whole.paths()) if fields is None else choose(whole, fields)
        self._numbers = [whole.paths().index(path) for path in paths]
        self.details = Upstream(
            cache._manifest.source,
            tuple(paths),
            is_batched=batch_size is not None,
            is_selection=cache._view.selected is not None,
            has_made_up_ids=not cache._view.has_given_ids,
        ).as_details()
        self.snapshot = cache.snapshot
        parts = (part for reader in cache._fields.readers for part in reader.view.parts)
        self.places = tuple(dict.fromkeys(part.store.url for part in parts))
        schema = Schema(self._tree, tuple(cache._schema.fields[at] for at in self._numbers))
        # All that `snapshot` takes from a schema: the structure, dtypes, ranks and lossy codecs.
        self.layout = Digest(0, ()).snapshot(schema) + (" as str" if cache._gives_str else "")
        self.ids, order, self._stops = _inputs_of(cache, batch_size)
        self._order = None if (np.diff(order) == 1).all() else order

    def digests(self) -> list[str]:
        hashes = self._cache._hashes(self._numbers)
        return input_digests(hashes if self._order is None else hashes[self._order], self._stops)

    def _indices(self, position: int) -> Indices:
        start, stop = self._stops[position - 1] if position else 0, self._stops[position]
        return np.arange(start, stop) if self._order is None else self._order[start:stop]

    def samples(self, position: int) -> Cache:
        view = self._cache.select(self._indices(position))
        if self._choice is None:
            return view
        return _Shaped.around(view, self._choice, self._tree, self._numbers)

    def batch_reader(self) -> Callable[[int], Iterator[tuple[Any, int]]]:
        return _ReadAhead(self).batches

    def batches_from(self, position: int) -> Iterator[tuple[int, Indices]]:
        """Each batch's input and samples, from that input's first to the cache's last."""
        assert self.batch_size
        for at in range(position, len(self.ids)):
            indices = self._indices(at)
            for start in range(0, len(indices), self.batch_size):
                yield at, indices[start : start + self.batch_size]

    def read(self, indices: Indices) -> tuple[Any, int]:
        return self._tree.pack(map(_dense, self._cache._stacked(indices, self._numbers))), len(
            indices
        )


def _dense(array: NDArray[Any]) -> NDArray[Any]:
    """A batch must not depend on whether the shape varies among other inputs."""
    is_ragged = array.dtype == object and array.ndim == 1 and isinstance(array[0], np.ndarray)
    return np.stack(list(array)) if is_ragged and len({one.shape for one in array}) == 1 else array


def _inputs_of(cache: Cache, batch_size: int | None) -> tuple[list[InputId], Indices, Indices]:
    """The ids as they first come, the samples grouped by them, and where each group stops."""
    count = len(cache)
    if not cache._view.has_inputs:
        run = -(-_RUN // batch_size) * batch_size if batch_size else _RUN
        stops = np.append(np.arange(run, count, run), count)
        return list(range(len(stops))), np.arange(count), stops
    ids = cache.input_ids()
    starts = np.append(0, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
    number_of: dict[InputId, int] = {}
    numbers = [number_of.setdefault(name, len(number_of)) for name in ids[starts].tolist()]
    inputs = np.repeat(numbers, np.diff(starts, append=count))
    _refuse_shared_ids(cache._view, inputs, list(number_of))
    return list(number_of), np.argsort(inputs, kind="stable"), np.cumsum(np.bincount(inputs))


def _place_and_snapshot(part: StoredCache) -> str:
    return f"{part.store.url} (snapshot {part.digest().snapshot(part.schema)})"


def _refuse_shared_ids(view: View, inputs: Indices, ids: list[InputId]) -> None:
    if len(view.parts) == 1:
        return
    name_of = {part: _place_and_snapshot(part) for part in view.parts}
    places = list(dict.fromkeys(name_of.values()))
    homes = view.per_sample(lambda part: np.full(part.count, places.index(name_of[part])))
    last_home = np.empty(len(ids), np.int64)
    last_home[inputs] = homes
    for at in np.flatnonzero(last_home[inputs] != homes)[:1]:
        raise UsageError(
            f"Both {places[homes[at]]} and {places[last_home[inputs[at]]]} have an input "
            f"{ids[inputs[at]]!r}, so derive would take the two for one. Derive from each cache "
            "and concat the results, or give them other ids."
        )


class _ReadAhead:
    """Reads and decodes the next batches while the function works, also into the next input."""

    def __init__(self, feed: _Feed) -> None:
        self._feed = feed
        self._threads = ThreadPoolExecutor(_BATCHES_AHEAD, "materialize-derive")
        self._to_read: Iterator[tuple[int, Indices]] = iter(())
        self._begun: collections.deque[tuple[int, Future[tuple[Any, int]]]] = collections.deque()
        # The input whose first batch is next, if the last one was read to its end.
        self._next_input: int | None = None

    def batches(self, position: int) -> Iterator[tuple[Any, int]]:
        if position != self._next_input:
            while self._begun:
                self._begun.pop()[1].cancel()
            self._to_read = self._feed.batches_from(position)
        self._next_input = None
        self._fill()
        while self._begun and self._begun[0][0] == position:
            batch = self._begun.popleft()[1].result()
            self._fill()
            yield batch
        self._next_input = position + 1

    def _fill(self) -> None:
        with contextlib.suppress(StopIteration):
            while len(self._begun) < _BATCHES_AHEAD:
                position, indices = next(self._to_read)
                self._begun.append((position, self._threads.submit(self._feed.read, indices)))


class _Chosen(AllFields):
    """Some of a view's fields, in the structure that `fields=` gives them."""

    def __init__(self, whole: AllFields, tree: Tree, numbers: list[int]) -> None:
        super().__init__(whole.sources)
        self.whole, self.tree, self.numbers = whole, tree, numbers

    @property
    def schema(self) -> Schema:
        return Schema(self.tree, tuple(self.whole.schema.fields[at] for at in self.numbers))

    def stacked(
        self, indices: Indices, fields: Sequence[int], is_a_look: bool = False
    ) -> list[NDArray[Any]]:
        return self.whole.stacked(indices, [self.numbers[at] for at in fields], is_a_look)

    def shapes(self, field: int) -> NDArray[np.int64]:
        return self.whole.shapes(self.numbers[field])

    def hashes(self, fields: Sequence[int]) -> Hashes:
        return self.whole.hashes([self.numbers[at] for at in fields])

    @property
    def snapshot(self) -> str:
        return Digest.of(self.whole.hashes(self.numbers)).snapshot(self.schema)

    def check_new(self, name: Any, what: str, remedy: str) -> None:
        raise UsageError("Add fields to the cache before derive, and name them in its fields=.")


class _Shaped(Cache):
    """A view with no other fields than those that count, so that `fn` cannot depend on more."""

    _whole: Cache
    _choice: Fields
    _fields: _Chosen

    @classmethod
    def around(cls, whole: Cache, choice: Fields, tree: Tree, numbers: list[int]) -> "_Shaped":
        shaped = cls.__new__(cls)
        vars(shaped).update(vars(whole), _whole=whole, _choice=choice)
        shaped._fields = _Chosen(whole._fields, tree, numbers)
        return shaped

    def _picked(self, indices: Indices, view: View) -> Cache:
        return self._like_this(self._whole._picked(indices, view))

    def asstr(self) -> Cache:
        return self._like_this(self._whole.asstr())

    def _like_this(self, whole: Cache) -> Cache:
        return self.around(whole, self._choice, self._fields.tree, self._fields.numbers)

    @property
    def _is_as_stored(self) -> bool:
        return False

    def column(self, field: str | int) -> Any:
        return self.gather(slice(None)) if field == self._choice else super().column(field)

    def shapes(self, field: str | int) -> NDArray[np.int64]:
        return self._whole.shapes(field) if field == self._choice else super().shapes(field)

    def dataset(self, **options: Any) -> Any:
        return self._whole.dataset(**self._for_the_whole(options))

    def loader(self, batch_size: int | None, **options: Any) -> Any:
        return self._whole.loader(batch_size, **self._for_the_whole(options))

    def _for_the_whole(self, options: dict[str, Any]) -> dict[str, Any]:
        if options.pop("fields", None) is not None:
            raise UsageError("derive has chosen these samples' fields. Leave this fields= out.")
        if isinstance(balance := options.get("balance"), str | int):
            self.column(balance)
        return {**options, "fields": self._choice}
