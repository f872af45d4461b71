"""`Cache`, which users hold: a finished cache, or a view of one or several."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import humanfriendly
import numpy as np
from numpy.typing import ArrayLike, NDArray

from materialize.cache.added import (
    AllFields,
    OnDisk,
    Source,
    end_to_end,
    from_array,
    from_table,
)
from materialize.cache.lining_up import check_lines_up
from materialize.cache.stored import (
    Skipped,
    StoredCache,
    note_damage,
)
from materialize.cache.view import View, ViewReader, join, rows_in_a_step
from materialize.errors import CorruptCacheError, MaterializeError, UsageError
from materialize.limits import as_index, whole_number
from materialize.reading.arrays import (
    ArrayReader,
    comparable_samples,
    field_number,
    fields_named,
    refuse_as_label,
    unstacked,
)
from materialize.reading.fields import as_str
from materialize.sampling.indices import (
    Indices,
    Weights,
    as_grid,
    balancing_weights,
    checked_indices,
    checked_selection,
)
from materialize.sampling.options import Fields, PadTo, PadValue, ReadOptions, Shuffle, read_options
from materialize.sampling.splits import Split
from materialize.schema.fields import Schema
from materialize.schema.tree import Path as FieldPath
from materialize.storage.manifest import Manifest
from materialize.storage.segment import empty_inputs
from materialize.storage.snapshots import CACHE_USE, Hashes
from materialize.storage.stores import LocalStore, Store
from materialize.storage.verify import any_damage
from materialize.text import counted

if TYPE_CHECKING:
    import tensorflow as tf

    from materialize.cache.loader import Loader


_Function = TypeVar("_Function", bound=Callable[..., Any])
# A field's name, or an array with an entry for each sample.
Labels = str | int | ArrayLike
_THUMBNAILS = 8


def untraced(function: _Function) -> _Function:
    """Marks `function` as `tf.autograph.experimental.do_not_convert` does, without TensorFlow.

    AutoGraph would rewrite it and all that it calls, which takes seconds and changes `locals()`.
    """
    vars(function)["autograph_info__"] = None
    return function


class Cache:
    """The samples of a finished cache. Get one from `build`, `load` or `adopt`.

    `len(cache)`, `cache[i]` and iteration give checked NumPy values and need no TensorFlow, so a
    `Cache` is also a source for PyTorch's `DataLoader` and for Grain. `select`, `split` and
    `concat` give views, which are `Cache`s too and copy nothing.
    """

    # Whether this is a view from `asstr`, or was made from one.
    _gives_str = False

    def __init__(self, store: Store, manifest: Manifest, count: int | None = None) -> None:
        count = manifest.count if count is None else min(count, manifest.count)
        self._show(View((StoredCache.opened(store, manifest, count),)), {})
        sys.audit(CACHE_USE, "load", self._view.parts)

    @classmethod
    def _of(cls, view: View, added: Mapping[FieldPath, Source], gives_str: bool = False) -> "Cache":
        cache = cls.__new__(cls)
        cache._show(view, added)
        cache._gives_str = gives_str
        return cache

    def _show(self, view: View, added: Mapping[FieldPath, Source]) -> None:
        self._reader = ViewReader(view)
        self._fields = AllFields({(): OnDisk(self._reader), **added})
        self._count = view.count

    @property
    def _view(self) -> View:
        return self._reader.view

    @property
    def _schema(self) -> Schema:
        return self._fields.schema

    @property
    def _is_as_stored(self) -> bool:
        """Whether a sample comes just as its cache holds it."""
        return not (self._fields.added or self._gives_str)

    @property
    def _manifest(self) -> Manifest:
        return self._view.parts[0].manifest

    @property
    def path(self) -> Path | str:
        """The cache's folder, or its URL if it is not local. After `concat`, the first one's."""
        store = self._view.parts[0].store
        return store.path if isinstance(store, LocalStore) else store.url

    @property
    def format(self) -> str:
        """`"tf"` or `"hdf5"`. After `concat`, the first cache's."""
        return self._manifest.format

    @property
    def snapshot(self) -> str:
        """Text that names these samples and their order. Working it out reads no sample.

        It is equal for equal samples, whatever the folder, format, shards, exact codecs or history.
        """
        return self._fields.snapshot

    @property
    def element_spec(self) -> Any:
        """The `tf.TensorSpec`s of one sample."""
        from materialize.reading.dataset import element_spec

        return element_spec(self._schema)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._samples(index)
        number = as_index(index)
        if number is None:
            raise UsageError(
                f"cache[...] takes one sample's number or a slice, got {index!r:.80}. "
                "Use cache.column(field) for a field, and cache.gather(indices) for a batch."
            )
        if not -self._count <= number < self._count:
            raise IndexError(f"There is no sample {number} in a cache of {self._count}.")
        if not self._is_as_stored:
            return self._samples([number])[0]
        selected = self._reader.view.selected
        position = number % self._count if selected is None else int(selected[number])
        return self._reader.read(ArrayReader.sample, position, samples=1)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The samples of one batch. PyTorch's `DataLoader` calls this."""
        for reader in self._fields.readers:
            reader.hold()
        return self._samples(indices)

    def _samples(self, indices: ArrayLike | slice) -> list[Any]:
        checked, schema = checked_indices(indices, self._count), self._schema
        arrays = self._stacked(checked, range(len(schema.fields)))
        return list(unstacked(schema.tree, iter(arrays), len(checked)))

    def _stacked(
        self, indices: Indices, fields: Sequence[int], is_a_look: bool = False
    ) -> list[NDArray[Any]]:
        arrays = self._fields.stacked(indices, fields, is_a_look)
        if not self._gives_str:
            return arrays
        return list(map(as_str, (self._schema.fields[at] for at in fields), arrays))

    def _hashes(self, fields: Sequence[int]) -> Hashes:
        return self._fields.hashes(fields)

    def __iter__(self) -> Iterator[Any]:
        if self._is_as_stored:
            return comparable_samples(self._schema, iter(self._reader))
        # A view of its own, so that it lets go of the files when the iteration ends.
        view = self._picked(np.arange(self._count), self._view)
        for reader in view._fields.readers:
            reader.reopen()
        step = rows_in_a_step(sum(one.sample_bytes() for one in view._fields.sources.values()))
        steps = (range(self._count)[start : start + step] for start in range(0, self._count, step))
        return itertools.chain.from_iterable(map(view.__getitems__, steps))

    def _picked(self, indices: Indices, view: View) -> "Cache":
        """`view` has the samples at `indices`, and gets their added fields."""
        added = {path: source.select(indices) for path, source in self._fields.added.items()}
        return self._of(view, added, self._gives_str)

    @untraced
    def gather(self, indices: ArrayLike | slice) -> Any:
        """Those samples, stacked field by field, in the structure of one sample.

        Text comes as an object array of `bytes` that can be compared with `str` too, and a field
        whose shape varies as an object array with one array for each sample. Indices with
        several dimensions give each field those dimensions first.

            images, labels = cache.gather([5, 0, 7])
            windows = cache.gather(starts[:, None] + np.arange(16))
        """
        grid = as_grid(indices)
        checked = checked_indices(indices if grid is None else grid.ravel(), self._count)
        arrays = self._stacked(checked, range(len(self._schema.fields)))
        if grid is not None:
            arrays = [array.reshape(*grid.shape, *array.shape[1:]) for array in arrays]
        return self._schema.tree.pack(arrays)

    @untraced
    def column(self, field: str | int) -> Any:
        """One field of every sample, stacked as by `gather`. The other fields are not read.

        Name it as `fields=` does. A nest of fields comes as that nest, with an array for each.

            labels = cache.column("label")
        """
        tree, numbers = fields_named(self._schema, field)
        return tree.pack(self._stacked(np.arange(self._count), numbers, is_a_look=True))

    @untraced
    def shapes(self, field: str | int) -> NDArray[np.int64]:
        """Each sample's shape in one field, as a row of one array. No value is read.

        short = cache.select(cache.shapes("tokens")[:, 0] <= 128)
        """
        return self._fields.shapes(field_number(self._schema, field))

    def asstr(self) -> "Cache":
        """A view whose text comes as `str` and not as `bytes`, except in a `dataset`."""
        return self._of(self._view, self._fields.added, gives_str=True)

    def input_ids(self) -> NDArray[Any]:
        """For a `for_each` cache, the id of each sample's input: int64, or else `str` objects.

        train, validation = cache.split([0.8, 0.2], by=cache.input_ids())
        """
        return self._fields.input_ids()

    @property
    def skipped(self) -> list[Skipped]:
        """What `skip_errors` left out of the cache, or of the caches that a view was made from."""
        sys.audit(CACHE_USE, "inputs", self._view.parts)
        skips = (skip for part in self._distinct_parts() for skip in part.manifest.skipped)
        return [Skipped(skip.id, skip.error) for skip in skips]

    @property
    def empty_inputs(self) -> list[int | str]:
        """The ids of the `for_each` inputs that gave no sample and did not fail."""
        self._reader.reopen()
        sys.audit(CACHE_USE, "inputs", self._view.parts)
        parts = self._distinct_parts()
        return [name for part in parts for name in empty_inputs(part.manifest, part.store)]

    def _labels(self, option: str, given: Labels | None) -> Any:
        """The field of that name, or else what was given."""
        if not isinstance(given, str | int):
            return given
        refuse_as_label(self._schema, given, option)
        return self.column(given)

    @untraced
    def select(self, indices: ArrayLike | slice) -> "Cache":
        """A view of the samples at `indices`, in that order, or of those where a mask is true.

        An index may repeat, and a negative one counts from the end.

            clean = cache.select(cache.column("slide") != "S-017")
        """
        checked = checked_selection(indices, self._count)
        return self._picked(checked, self._view.select(checked))

    @untraced
    def join(self, table: Any, on: str | int) -> "Cache":
        """A view whose samples also have the other columns of their input's row in `table`.

        `on` is its column of input ids. An input with no row, or with two, is an error.

            labelled = tiles.join(slides[["slide_id", "patient", "label"]], on="slide_id")
        """
        columns = from_table(table, on, self.input_ids())
        for name in columns:
            self._fields.check_new(name, "column", "Rename the column, or leave it out.")
        added = {(name,): source for name, source in columns.items()}
        return self._of(self._view, {**self._fields.added, **added}, self._gives_str)

    @untraced
    def with_fields(self, /, **fields: "ArrayLike | Cache") -> "Cache":
        """A view with more fields: arrays with a row for each sample, or caches with a sample.

        scored = tiles.with_fields(score=scores, weight=np.ones(len(tiles)))
        """
        added = dict(self._fields.added)
        for name, given in fields.items():
            self._fields.check_new(name, "new field", "Give it another name.")
            if isinstance(given, Cache):
                check_lines_up(name, self._fields, given._fields)
                sources = given._fields.sources.items()
                added.update({(name, *path): source for path, source in sources})
            else:
                added[name,] = from_array(name, given, self._count)
        return self._of(self._view, added, self._gives_str)

    @untraced
    def split(
        self,
        fractions: Sequence[float],
        *,
        by: Labels | None = None,
        stratify: Labels | None = None,
        seed: int = 0,
    ) -> list["Cache"]:
        """Disjoint views that cover the cache, one for each fraction, each in the cache's order.

        Samples that share the field `by`, or an entry of that array, stay together. A group's
        side does not depend on the other groups, so it holds when the cache grows. That is given
        up with `stratify`, whose classes are shared out as evenly as the groups allow.

            train, validation = cache.split([0.8, 0.2], by="patient")
        """
        split = Split(fractions, seed, self._view.splits)
        groups, classes = self._labels("by", by), self._labels("stratify", stratify)
        if classes is not None:
            sides = split.evenly(groups, classes, self._count, "Side")
        elif groups is not None:
            sides = split.of_groups(groups, self._count)
        else:
            sides = split.of_samples(self._count)
        return [self._side(indices) for indices in sides]

    @untraced
    def folds(
        self, k: int, *, by: Labels | None = None, stratify: Labels | None = None, seed: int = 0
    ) -> list[tuple["Cache", "Cache"]]:
        """`k` pairs of views for cross-validation, in which each sample is validated once.

        The groups of `by` stay together, and the classes of `stratify` are spread evenly.

            for train, validation in cache.folds(5, by="patient", stratify="label"):
                ...
        """
        k = whole_number("k", k, 2, max(self._count, 2))
        split = Split([1 / k] * k, seed, self._view.splits)
        groups, classes = self._labels("by", by), self._labels("stratify", stratify)
        sides = split.evenly(groups, classes, self._count, "Fold")
        everything = np.arange(self._count)
        return [(self._side(np.delete(everything, side)), self._side(side)) for side in sides]

    def _side(self, indices: Indices) -> "Cache":
        return self._picked(indices, self._view.split_off(indices))

    @untraced
    def dataset(
        self,
        *,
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
        """Serves the samples as a graph with no Python op, checking each one as it is read.

        docs/api.md describes the options.

            load("cache/crops").dataset(batch_size=64, shuffle=True)
        """
        options = read_options(**{k: v for k, v in locals().items() if k != "self"})
        from materialize.reading.dataset import serve

        self._reader.reopen()
        balanced = self._balanced(options)
        added = [source.for_graph(path) for path, source in self._fields.added.items()]
        schema, view = self._reader.arrays.schema, self._view
        return serve(
            schema, view.spans(), options, selected=view.selected, weights=balanced, added=added
        )

    def _balanced(self, options: ReadOptions) -> Weights | None:
        if options.balance is None:
            return None
        return balancing_weights(self._labels("balance", options.balance))

    @untraced
    def loader(
        self,
        batch_size: int | None,
        *,
        to: Literal["numpy", "torch", "jax"] = "numpy",
        device: Any = None,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> "Loader":
        """Serves checked batches without TensorFlow, from a folder or a bucket.

        `transform(sample, rng)` runs on each NumPy sample, in `threads` threads. `options` are
        those of `dataset`, and `shard` defaults to this process's place in PyTorch or JAX.

            for images, labels in cache.loader(64, shuffle=True, to="torch", device="cuda"):
                ...
        """
        from materialize.cache.loader import Loader, loader_options

        checked = loader_options(batch_size, options)
        for reader in self._fields.readers:
            reader.reopen()
        return Loader(
            self._fields, checked, self._balanced(checked), to, device, transform, threads
        )

    def tag(self, name: str) -> None:
        """Keeps this snapshot under `name`, through updates, rebuilds and `prune`.

        `load(path, at=name)` opens it. A tag does not move.

            cache.tag("week-52")
        """
        self._reader.reopen()
        part, *others = self._view.parts
        if others or self.snapshot != part.digest().snapshot(part.schema):
            raise UsageError(
                "A view is not stored, so it cannot be tagged. Tag the cache that it was made "
                "from, and make the view again from load(path, at=name)."
            )
        part.tag(name)

    def verify(self) -> None:
        """Reads every byte, and raises `CorruptCacheError` naming each damaged file.

        A view checks the whole of each cache that it was made from.
        """
        problems = []
        parts = (part for reader in self._fields.readers for part in reader.view.parts)
        for part in {(one.store.url, id(one.manifest)): one for one in parts}.values():
            cache, damage = part.inspected(any_damage)
            if damage:
                problems.append(str(note_damage(cache.store, damage)))
        if problems:
            raise CorruptCacheError("\n".join(dict.fromkeys(problems)))

    def _distinct_parts(self) -> list[StoredCache]:
        return list({part.store.url: part for part in self._view.parts}.values())

    def __repr__(self) -> str:
        """Tells which samples these are, and not where: Grain's checkpoints compare it."""
        try:
            snapshot = f"snapshot {self.snapshot}"
        except (MaterializeError, OSError):
            snapshot = "no longer readable"
        fields = self._schema.with_codecs(self._schema.lossy_codecs)
        return f"<Cache of {counted(self._count, 'sample')} ({fields}), {snapshot}>"

    def __str__(self) -> str:
        view, manifest = self._view, self._manifest
        samples = f"{counted(self._count, 'sample')} ({self._schema})"
        if view.selected is not None or len(view.parts) > 1 or self._fields.added:
            places = ", ".join(part.store.url for part in self._distinct_parts())
            return f"<Cache of {samples}: a view of {places}>"
        size = humanfriendly.format_size(manifest.stored_bytes)
        window = (
            f", a refreshed window from sample {manifest.replaced:,}" if manifest.replaced else ""
        )
        return f"<Cache of {samples} at {self.path}: {manifest.format}, {size}{window}>"

    def _repr_html_(self) -> str:
        from materialize.preview.drawing import summary_html

        schema, shown = self._schema, np.arange(min(self._count, _THUMBNAILS))
        arrays = self._fields.stacked(shown, range(len(schema.fields)), is_a_look=True)
        return summary_html(str(self), schema, unstacked(schema.tree, iter(arrays), len(shown)))


@untraced
def concat(caches: Iterable[Cache]) -> Cache:
    """A view of several caches or views of one schema, end to end. It copies nothing.

    They may differ in format, and lie in different places:

        both = concat([load("cache/site-a"), load("cache/site-b")])
    """
    if isinstance(caches, Cache | str) or not np.iterable(caches):
        raise UsageError(
            f"concat takes a list of caches, got a {type(caches).__name__}. Write concat([a, b])."
        )
    views = []
    for cache in caches:
        if not isinstance(cache, Cache):
            raise UsageError(
                f"concat takes caches, got a {type(cache).__name__}. Open a path with load() first."
            )
        views.append(cache)
    if not views:
        raise UsageError("concat was given no caches. Give it at least one.")
    if len({one._gives_str for one in views}) > 1:
        raise UsageError("Only some views for concat are from asstr(). Call it on the result.")
    added = end_to_end([one._fields for one in views], [len(one) for one in views])
    return Cache._of(join([one._view for one in views]), added, views[0]._gives_str)
