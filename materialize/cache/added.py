"""The fields that `join` and `with_fields` add to a view's samples, from arrays or other caches."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.cache.stored import input_ids
from materialize.cache.view import View, ViewReader, join
from materialize.errors import UsageError
from materialize.reading.arrays import ArrayReader, comparable
from materialize.reading.fields import Added
from materialize.sampling.indices import Indices
from materialize.schema.arrays import as_array, dtype_name
from materialize.schema.checksums import fingerprints
from materialize.schema.fields import Field, Schema, grafted, numpy_dtype
from materialize.schema.tree import FIELD, Path, Unstorable, field_name
from materialize.schema.values import raw_check
from materialize.sources.for_each import as_id, each_row, is_blank
from materialize.storage.records import InputId
from materialize.storage.sizes import decoded_sample_bytes, shapes_at
from materialize.storage.snapshots import (
    CACHE_USE,
    Digest,
    Hashes,
    hashes_at,
    with_shapes,
)
from materialize.text import counted

# Up to here, a float is the whole number that it was made from.
_EXACT_FLOATS = 2**53
_SIMPLE_CELLS = {int, float}, {bool}, {str}


@dataclass(frozen=True, eq=False)
class InMemory:
    """One field. Sample `i` has `values[rows[i]]`."""

    field: Field
    # Stacked as by `gather`.
    values: NDArray[Any]
    rows: Indices

    @property
    def schema(self) -> Schema:
        return Schema(FIELD, (self.field,))

    def select(self, indices: Indices) -> "InMemory":
        return replace(self, rows=self.rows[indices])

    def stacked(self, indices: Indices, *_: object) -> list[NDArray[Any]]:
        values = self.values[self.rows[indices]]
        if self.field.varies:
            # The caller may write to what it gets.
            values = _objects([value.copy() for value in values])
        return [comparable(self.field, values)]

    def shapes(self, _: int) -> NDArray[np.int64]:
        return np.array([value.shape for value in self.values], np.int64)[self.rows]

    def hashes(self) -> Hashes:
        """As a cache that stored the field would have them."""
        kept, places = np.unique(self.rows, return_inverse=True)
        values = np.ascontiguousarray(self.values[kept])
        if self.field.row_bytes:
            rows = values.reshape(len(kept), -1).view(f"V{self.field.row_bytes}")
            checks = fingerprints(rows.ravel().tolist())
            shapes = np.tile(np.array(self.field.shape, np.int64), (len(kept), 1))
        else:
            arrays = [np.asarray(value, numpy_dtype(self.field.dtype)) for value in values]
            checks = np.array([*map(raw_check, arrays)], np.int64)
            shapes = np.array([array.shape for array in arrays], np.int64)
        return with_shapes(checks, shapes)[places, None]

    def digest(self) -> Digest:
        return Digest.of(self.hashes())

    def sample_bytes(self) -> int:
        if self.field.varies:
            return sum(value.nbytes for value in self.values) // len(self.values)
        return self.values[:1].nbytes

    def for_graph(self, path: Path) -> Added:
        return Added(path, self.schema, self.rows, self.sample_bytes(), values=self.values)


@dataclass(frozen=True, eq=False)
class OnDisk:
    """The stored fields of a view."""

    reader: ViewReader

    @property
    def schema(self) -> Schema:
        return self.reader.arrays.schema

    def select(self, indices: Indices) -> "OnDisk":
        return OnDisk(ViewReader(self.reader.view.select(indices)))

    def stacked(
        self, indices: Indices, fields: Sequence[int], is_a_look: bool = False
    ) -> list[NDArray[Any]]:
        positions = self.reader.view.positions_of(indices)
        samples = 0 if is_a_look else len(positions)
        return self.reader.read(ArrayReader.stacked, positions, fields, samples=samples)

    def shapes(self, field: int) -> NDArray[np.int64]:
        at = self.reader.view.positions()
        return self.reader.read(lambda arrays: shapes_at(arrays.schema, arrays.spans, at, field))

    def hashes(self) -> Hashes:
        positions = self.reader.view.positions()
        return self.reader.read(lambda arrays: hashes_at(arrays.schema, arrays.spans, positions))

    def digest(self) -> Digest:
        return self.reader.read(lambda _: self.reader.view.digest())

    def sample_bytes(self) -> int:
        return self.reader.read(lambda arrays: decoded_sample_bytes(arrays.schema, arrays.spans))

    def for_graph(self, path: Path) -> Added:
        spans, rows = self.reader.reopen().spans, self.reader.view.selected
        return Added(path, self.schema, rows, self.sample_bytes(), spans=spans)


Source = InMemory | OnDisk


class AllFields:
    """A view's own fields, at the path `()`, and those that were added at other paths.

    Every source has the same number of samples. A field is given by its number in `schema`.
    """

    def __init__(self, sources: Mapping[Path, Source]) -> None:
        self.sources = dict(sources)
        self.added = {path: source for path, source in sources.items() if path}

    @property
    def view(self) -> View:
        return self.readers[0].view

    @property
    def readers(self) -> list[ViewReader]:
        return [source.reader for source in self.sources.values() if isinstance(source, OnDisk)]

    @property
    def schema(self) -> Schema:
        return self._layout()[0] if self.added else self.sources[()].schema

    def select(self, indices: Indices) -> "AllFields":
        return AllFields({path: source.select(indices) for path, source in self.sources.items()})

    def _layout(self) -> tuple[Schema, tuple[tuple[Path, int], ...]]:
        # Not kept: a source's exact codecs may change.
        return _layout(tuple((path, source.schema) for path, source in self.sources.items()))

    def stacked(
        self, indices: Indices, fields: Sequence[int], is_a_look: bool = False
    ) -> list[NDArray[Any]]:
        """A look, such as at a column, does not hold the files as a loader's reads do."""
        if not self.added:
            return self.sources[()].stacked(indices, fields, is_a_look)
        arrays: dict[tuple[Path, int], NDArray[Any]] = {}
        for path, own in self.by_source(fields).items():
            read = self.sources[path].stacked(indices, own, is_a_look)
            arrays.update(zip(((path, number) for number in own), read, strict=True))
        origins = self._layout()[1]
        return [arrays[origins[field]] for field in fields]

    def by_source(self, fields: Sequence[int]) -> dict[Path, list[int]]:
        """The sources that have these fields, each with its own numbers for them."""
        origins = self._layout()[1]
        numbers: dict[Path, list[int]] = {}
        for path, number in (origins[field] for field in fields):
            numbers.setdefault(path, []).append(number)
        return numbers

    def shapes(self, field: int) -> NDArray[np.int64]:
        kind = self.schema.fields[field]
        if not kind.varies:
            return np.tile(np.array(kind.shape, np.int64), (self.view.count, 1))
        path, number = self._layout()[1][field]
        return self.sources[path].shapes(number)

    def input_ids(self) -> NDArray[Any]:
        self.readers[0].reopen()
        sys.audit(CACHE_USE, "inputs", self.view.parts)
        return self.view.per_sample(input_ids)

    def hashes(self, fields: Sequence[int]) -> Hashes:
        """Of each sample's value of those fields. It reads no sample."""
        wanted = [self._layout()[1][field] for field in fields]
        hashes = {path: self.sources[path].hashes() for path in dict(wanted)}
        return np.stack([hashes[path][:, number] for path, number in wanted], 1)

    @functools.cached_property
    def snapshot(self) -> str:
        digests = {path: source.digest() for path, source in self.sources.items()}
        schema, origins = self._layout()
        fields = tuple(digests[path].fields[number] for path, number in origins)
        return Digest(digests[()].rows, fields).snapshot(schema)

    def check_new(self, name: Any, what: str, remedy: str) -> None:
        """Raises unless the samples can take a field of that name."""
        tree = self.schema.tree
        if tree.kind != "dict" or not isinstance(tree.keys[0], str):
            raise UsageError(
                "join and with_fields need samples that are dicts with text for keys, and these "
                f"have the fields {tree.names()}. Make the source yield such dicts."
            )
        if not isinstance(name, str):
            raise UsageError(f"The name of {what} {name!r} is not text. {remedy}")
        if name in tree.keys:
            raise UsageError(
                f"The samples have a field {name!r} already, like that {what}. {remedy}"
            )


@functools.lru_cache(256)
def _layout(
    schemas: tuple[tuple[Path, Schema], ...],
) -> tuple[Schema, tuple[tuple[Path, int], ...]]:
    """The whole schema, and for each of its fields the source's path and its number there."""
    whole = grafted(dict(schemas))
    origins = {
        (*path, *rest): (path, number)
        for path, schema in schemas
        for number, rest in enumerate(schema.tree.paths())
    }
    return whole, tuple(origins[path] for path in whole.tree.paths())


def end_to_end(views: Sequence[AllFields], counts: Sequence[int]) -> dict[Path, Source]:
    """The added fields of a `concat`."""
    for other in views:
        if odd := sorted(views[0].added.keys() ^ other.added.keys()):
            raise UsageError(
                f"concat needs the same fields added to every view, and only some were given "
                f"{field_name(odd[0])!r} by join or with_fields. Add it to each, or to the result."
            )
    return {
        path: _end_to_end(path, [view.added[path] for view in views], counts)
        for path in views[0].added
    }


def _end_to_end(path: Path, sources: Sequence[Source], counts: Sequence[int]) -> Source:
    views: list[View] = [one.reader.view for one in sources if isinstance(one, OnDisk)]
    if len(views) == len(sources):
        return OnDisk(ViewReader(join(views)))
    held = [one for one in sources if isinstance(one, InMemory)]
    if len(held) == len(sources) and all(one.values is held[0].values for one in held):
        return replace(held[0], rows=np.concatenate([one.rows for one in held]))
    kinds = dict.fromkeys(one.schema.with_codecs({}) for one in sources)
    if len(kinds) > 1:
        raise UsageError(
            f"concat needs one schema, but the added field {field_name(path)!r} is "
            f"{' and '.join(f'({kind})' for kind in kinds)}. Add it to the result instead."
        )
    parts = (one.stacked(np.arange(n), [0])[0] for one, n in zip(sources, counts, strict=True))
    values = np.concatenate([np.asarray(part) for part in parts])
    return InMemory(held[0].field, values, np.arange(len(values)))


def from_array(name: str, given: Any, count: int) -> InMemory:
    """A field of `with_fields`."""
    holds_objects = str(getattr(given, "dtype", "")) == "object" and np.ndim(given) == 1
    try:
        if holds_objects or isinstance(given, list | tuple):
            cells = list(given)
            _check_length(name, len(cells), count)
            field, values = _of_cells(cells)
        else:
            values = as_array(given)
            _check_length(name, len(values) if values.ndim else None, count)
            field = Field(dtype_name(values.dtype), values.shape[1:])
            # A later change to the caller's array must not change the view.
            is_read_only_file = isinstance(given, np.memmap) and given.mode == "r"
            values = values if is_read_only_file else values.copy()
    except _BadCell as problem:
        raise UsageError(f"Row {problem.row} of field {name!r} {problem}") from None
    except Unstorable as problem:
        raise UsageError(f"Field {name!r} {problem}") from None
    return InMemory(field, values, np.arange(count))


def _check_length(name: str, length: int | None, count: int) -> None:
    if length != count:
        got = "is a single value" if length is None else f"has {counted(length, 'row')}"
        raise UsageError(
            f"Field {name!r} {got}, and needs a row for each of {counted(count, 'sample')}. "
            "For a row for each input, use join."
        )


def from_table(table: Any, on: Any, sample_ids: NDArray[Any]) -> dict[Any, InMemory]:
    """The fields of `join`, by their columns' names. `sample_ids` has each sample's input."""
    number_of_id: dict[InputId, int] = {}
    numbers = (number_of_id.setdefault(name, len(number_of_id)) for name in sample_ids.tolist())
    inputs = np.fromiter(numbers, np.int64, len(sample_ids))
    ids = list(number_of_id)
    rows = _row_of_each(_table_rows(table, on), on, ids)
    fields = {}
    for column in dict.fromkeys(name for row in rows for name in row if name != on):
        cells = [row.get(column) for row in rows]
        try:
            for at in (at for at, cell in enumerate(cells) if is_blank(cell)):
                raise _BadCell(
                    at, "is empty. Fill it in, drop the column, or select() other inputs."
                )
            field, values = _of_cells(cells)
        except _BadCell as problem:
            raise UsageError(
                f"The table's column {column!r}, for input {ids[problem.row]!r}, {problem}"
            ) from None
        values = _in_own_dtype(values, table, column)
        dtype = field.dtype if field.varies else dtype_name(values.dtype)
        fields[column] = InMemory(Field(dtype, field.shape), values, inputs)
    if not fields:
        raise UsageError(f"The table has no column besides {on!r}, so there is nothing to join.")
    return fields


def _table_rows(table: Any, on: Any) -> list[Mapping[Any, Any]]:
    if isinstance(table, Mapping) and all(hasattr(cells, "__len__") for cells in table.values()):
        if len(set(map(len, table.values()))) > 1:
            raise UsageError("The table's columns differ in length. Give each a cell for each row.")
        table = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    if not isinstance(on, str | int):
        raise UsageError(f"on must be the name of the table's column of input ids, got {on!r}.")
    rows = each_row(table, on)
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise UsageError(
            "join takes a pandas, Polars or Arrow table, a dict of columns or a list of dicts, "
            f"got a {type(table).__name__}. Collect or read it first."
        )
    if rows and on not in rows[0]:
        raise UsageError(f"The table has no column {on!r}. It has {list(rows[0])}.")
    return list(rows)


def _row_of_each(
    rows: list[Mapping[Any, Any]], on: Any, ids: list[InputId]
) -> list[Mapping[Any, Any]]:
    """An id is known by its value, whatever type it came back as: 7, 7.0 and "7" are one."""
    found: dict[str, list[Mapping[Any, Any]]] = {str(name): [] for name in ids}
    for row in rows:
        cell = row.get(on)
        is_rounded = isinstance(cell, float) and abs(cell) >= _EXACT_FLOATS
        if not is_blank(cell) and not is_rounded:
            text = str(as_id(cell))
            # pandas saves a column of integers that has an empty cell as "7.0".
            is_float = text not in found and text.removesuffix(".0").lstrip("-").isdecimal()
            found.get(text.removesuffix(".0") if is_float else text, []).append(row)
    if missing := [name for name in ids if not found[str(name)]]:
        more = f", nor for {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise UsageError(
            f"The table's column {on!r} has no row for input {missing[0]!r}{more}. It begins "
            f"{[row.get(on) for row in rows[:3]]}. If loading changed the ids, load that column "
            "as text. Otherwise add the rows, or select() the other inputs."
        )
    for name in ids:
        if len(found[str(name)]) > 1:
            raise UsageError(
                f"The table's column {on!r} has {len(found[str(name)])} rows for input {name!r}. "
                "Keep one."
            )
    return [found[str(name)][0] for name in ids]


def _in_own_dtype(values: NDArray[Any], table: Any, column: Any) -> NDArray[Any]:
    """A table gives its rows as Python's numbers, which are all of 64 bits."""
    if values.dtype.kind not in "iuf" or values.ndim > 1 or isinstance(table, list | tuple):
        return values
    own = np.asarray(table[column]).dtype
    are_alike = own.kind in "iuf" and (own.kind == "f") == (values.dtype.kind == "f")
    return values.astype(own) if are_alike else values


class _BadCell(Exception):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _of_cells(cells: list[Any]) -> tuple[Field, NDArray[Any]]:
    """One field that holds them all, and their values, stacked."""
    kinds = set(map(type, cells))
    if any(kinds <= simple for simple in _SIMPLE_CELLS):
        try:
            values = as_array(cells)
        except Unstorable:
            pass  # What follows finds the cell.
        else:
            return Field(dtype_name(values.dtype), ()), values
    arrays, field = [], None
    for row, cell in enumerate(cells):
        try:
            arrays.append(as_array(cell))
        except Unstorable as problem:
            raise _BadCell(row, str(problem)) from None
        own = Field(dtype_name(arrays[-1].dtype), arrays[-1].shape)
        try:
            field = field.filled_from(own).widened(own.filled_from(field), "") if field else own
        except Unstorable:
            raise _BadCell(
                row, f"is {own}, and those before it are {field}. Give them all one dtype and rank."
            ) from None
    assert field
    empty = np.zeros([0, *(size or 0 for size in field.shape[1:])], numpy_dtype(field.dtype))
    arrays = [empty if array.shape == (0,) else array.copy() for array in arrays]
    return field, _objects(arrays) if field.varies else np.stack(arrays)


def _objects(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return np.fromiter(arrays, object, len(arrays))
