"""Reads any samples as checked NumPy values, without TensorFlow."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.reading.buffers import Buffers
from materialize.schema.fields import Field, Schema, numpy_dtype
from materialize.schema.tree import FIELD, Tree, flatten_like
from materialize.storage.access import MappedFiles, are_worth_mapping
from materialize.storage.block import (
    BlockReader,
    Numbers,
    Places,
    Rows,
    Span,
    rows_at,
)
from materialize.storage.table import Columns

_LARGEST_BATCH = 4096
# With fewer rows than this in each span, plain Python finds them sooner than NumPy.
_ROWS_OF_A_SPAN = 16
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_COMPARING_FUNCTIONS = {
    "isin",
    "in1d",
    "intersect1d",
    "setdiff1d",
    "setxor1d",
    "union1d",
    "array_equal",
    "array_equiv",
}

# A span, and groups of the numbers of its rows, each with the places where those are wanted.
_Found = tuple[Span, Sequence[tuple[Numbers, Places]]]


class ArrayReader:
    """A position counts the samples of `spans`, end to end. A field is given by its number."""

    def __init__(self, schema: Schema, spans: list[Span], for_many_reads: bool = False) -> None:
        self.schema, self.spans, self._columns = schema, spans, Columns(schema)
        self.ends = list(itertools.accumulate(span.rows for span in spans))
        self._end_array = np.array(self.ends)
        self._mapped = MappedFiles() if for_many_reads and can_be_mapped(spans) else None
        self._new_array: Callable[..., NDArray[Any]] = (
            Buffers().empty if for_many_reads else np.empty
        )
        # Whether a field's stored bytes are simply a row of its array.
        self._is_plain = [bool(field.row_bytes) and not field.codec for field in schema.fields]
        self._dtypes = [numpy_dtype(field.dtype) for field in schema.fields]

    def sample(self, position: int) -> Any:
        span_number = bisect.bisect_right(self.ends, position)
        span, leaves = self.spans[span_number], []
        with BlockReader(span, self.schema, self._columns, self._mapped) as reader:
            rows = reader.rows([position - self.ends[span_number] + span.high])
            for field, is_plain in enumerate(self._is_plain):
                if is_plain:
                    buffer = bytearray(self._columns.value_bytes[field])
                    reader.read_into(rows, field, memoryview(buffer), [0])
                    shape: Any = self.schema.fields[field].shape
                    leaves.append(np.ndarray(shape, self._dtypes[field], buffer)[()])
                else:
                    values = reader.decoded(field, rows.table, reader.values(rows, field))
                    leaves.extend(map(_comparable_value, values))
        return self.schema.tree.pack(leaves)

    def samples(self, positions: Numbers) -> list[Any]:
        """Each sample on its own. The values of a field are rows of one array."""
        arrays = self.stacked(positions, range(len(self.schema.fields)))
        return list(unstacked(self.schema.tree, iter(arrays), len(positions)))

    def stacked(self, positions: Numbers, fields: Sequence[int]) -> list[NDArray[Any]]:
        """One array for each of `fields`. No other field is read."""
        arrays = [self._empty(field, len(positions)) for field in fields]
        self.read_into(arrays, fields, positions)
        kinds = (self.schema.fields[field] for field in fields)
        return list(map(comparable, kinds, arrays))

    def read_into(
        self,
        arrays: list[NDArray[Any]],
        fields: Sequence[int],
        positions: Numbers,
        places: NDArray[np.int64] | None = None,
    ) -> None:
        """Puts each sample's fields at its place in `arrays`. Left out, those are 0, 1, 2..."""
        for span, groups in self._rows_at(positions):
            with BlockReader(span, self.schema, self._columns, self._mapped) as reader:
                for numbers, own in groups:
                    self._fill(
                        reader, numbers, arrays, fields, own if places is None else places[own]
                    )

    def _empty(self, field: int, count: int) -> NDArray[Any]:
        """Room for `count` values. Where their shape varies, each is an array of its own."""
        kind = self.schema.fields[field]
        if kind.varies:
            return np.empty(count, object)
        shape: Any = (count, *kind.shape)
        return self._new_array(shape, self._dtypes[field])

    def _fill(
        self,
        reader: BlockReader,
        numbers: Numbers,
        arrays: list[NDArray[Any]],
        fields: Sequence[int],
        places: Places,
    ) -> None:
        rows = reader.rows(numbers)
        for field, array in zip(fields, arrays, strict=True):
            self._fill_field(reader, rows, field, array, places)

    def _fill_field(
        self, reader: BlockReader, rows: Rows, field: int, array: NDArray[Any], places: Places
    ) -> None:
        if self._is_plain[field]:
            reader.read_into(rows, field, array.ravel().view(np.uint8).data, places)
            return
        values = reader.decoded(field, rows.table, reader.values(rows, field))
        if rows.is_run and array.dtype == object and array.ndim == 1:
            array[places] = np.fromiter(values, object, len(places))
            return
        for place, value in zip(places, values, strict=True):
            array[place] = value

    def _rows_at(self, positions: Numbers) -> Iterator[_Found]:
        """`rows_at`, but for a batch at a cost that does not grow with the number of spans."""
        if len(positions) > _LARGEST_BATCH:
            yield from rows_at(self.spans, np.asarray(positions))
            return
        if self._mapped and len(positions) >= _ROWS_OF_A_SPAN * len(self.spans):
            yield from self._unsorted_rows_at(np.asarray(positions))
            return
        positions = positions if isinstance(positions, list) else positions.tolist()
        places = sorted(range(len(positions)), key=positions.__getitem__)
        ordered = [positions[place] for place in places]
        low = 0
        while low < len(ordered):
            span_number = bisect.bisect_right(self.ends, ordered[low])
            span, end = self.spans[span_number], self.ends[span_number]
            high = bisect.bisect_left(ordered, end, low)
            numbers = [position + span.high - end for position in ordered[low:high]]
            yield span, [(numbers, places[low:high])]
            low = high

    def _unsorted_rows_at(self, positions: NDArray[np.int64]) -> Iterator[_Found]:
        """Mapped rows can be read in any order, and those of one span straight to their places."""
        span_numbers = self._end_array.searchsorted(positions, "right")
        present = set(span_numbers.tolist())
        for number in present:
            span, shift = self.spans[number], self.spans[number].high - self.ends[number]
            if len(present) == 1:
                yield span, [(positions + shift, range(len(positions)))]
            else:
                places = np.flatnonzero(span_numbers == number)
                yield span, [(positions[places] + shift, places)]


def can_be_mapped(spans: list[Span]) -> bool:
    sizes = {span.url(name): file.size for span in spans for name, file in span.block.files.items()}
    return all(span.store.is_local for span in spans) and are_worth_mapping(sizes.values())


def unstacked(tree: Tree, fields: Iterator[NDArray[Any]], count: int) -> Iterator[Any]:
    """Nests each sample's values. It walks the tree once, where `Tree.pack` would for each."""
    if tree.kind == "field":
        return iter(next(fields))
    children = [unstacked(child, fields, count) for child in tree.children]
    items = zip(*children, strict=False) if children else itertools.repeat((), count)
    if tree.kind == "tuple":
        return items
    if tree.kind == "dict":
        return (dict(zip(tree.keys, values, strict=False)) for values in items)
    one_level = Tree(tree.kind, tree.keys, (FIELD,) * len(children), tree.name)
    return map(one_level.pack, items)


def fields_named(schema: Schema, name: Any) -> tuple[Tree, list[int]]:
    """A field or a nest of them, and their numbers. Where a name fits both, it is the field."""
    if numbers := schema.tree.positions(name):
        return FIELD, numbers[:1]
    path, tree = schema.tree.part(name)
    return tree, [at for at, whole in enumerate(schema.tree.paths()) if whole[: len(path)] == path]


def field_number(schema: Schema, name: Any) -> int:
    tree, numbers = fields_named(schema, name)
    if tree != FIELD:
        names = [schema.tree.names()[number] for number in numbers]
        raise UsageError(f"{name!r} is not one field, but holds {names}. Name one of those.")
    return numbers[0]


def refuse_as_label(schema: Schema, name: Any, option: str) -> None:
    """Refuses to group samples by a field such as the image, before all of it is read."""
    field = schema.fields[field_number(schema, name)]
    if field.varies or len(field.shape) > 1:
        raise UsageError(
            f"{option}={name!r} needs a field with one value for each sample, or a row of a fixed "
            f"length such as a one-hot label, but that field is {field}."
        )


class TextArray(np.ndarray[Any, Any]):
    """An object array of `bytes`. A `str` that it is compared with counts as its UTF-8.

    Its values stay plain `bytes`. A subclass of `bytes` would not do: NumPy fails to make an array
    of one, and a source that is given one would get another key.
    """

    # So that `np.concatenate` gives one too.
    __array_priority__ = 1.0

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        convert = _encoded if ufunc in _COMPARISONS and self._holds_bytes() else _plain
        keywords = {name: _plain(value) for name, value in kwargs.items()}
        return getattr(ufunc, method)(*map(convert, inputs), **keywords)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__ not in _COMPARING_FUNCTIONS or not self._holds_bytes():
            return super().__array_function__(func, types, args, kwargs)
        result = func(*map(_encoded, args), **{k: _encoded(v) for k, v in kwargs.items()})
        return result.view(TextArray) if getattr(result, "dtype", None) == "O" else result

    def _holds_bytes(self) -> bool:
        """NumPy keeps the class for arrays that are made from this one, as by `astype(str)`."""
        return self.size > 0 and isinstance(self.flat[0], bytes)


def comparable(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    """The stacked values of a field, as a `TextArray` if they are text."""
    if field.dtype != "string":
        return values
    if field.varies:
        return np.fromiter(map(_comparable_value, values), object, len(values))
    return values.view(TextArray)


def _comparable_value(value: Any) -> Any:
    """One sample's value of any field."""
    is_text_array = isinstance(value, np.ndarray) and value.dtype == object
    return value.view(TextArray) if is_text_array else value


def comparable_samples(schema: Schema, samples: Iterator[Any]) -> Iterator[Any]:
    if not any(field.dtype == "string" and field.shape for field in schema.fields):
        return samples
    tree = schema.tree
    return (tree.pack(map(_comparable_value, flatten_like(tree, sample))) for sample in samples)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, TextArray) else value


def _encoded(value: Any) -> Any:
    """An operand, with any `str` in it as `bytes`."""
    if isinstance(value, TextArray) and value._holds_bytes():
        return _plain(value)
    if value is None or isinstance(value, int):
        return value
    # NumPy takes a set for one object, which equals nothing.
    is_set = isinstance(value, Set)
    items = np.array(list(value) if is_set else _plain(value), object)
    encoded = (
        item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item
        for item in items.flat
    )
    return np.fromiter(encoded, object, items.size).reshape(items.shape)
