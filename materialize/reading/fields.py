"""Which fields a dataset or a loader serves, and in what structure. Imports no TensorFlow."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.reading.padding import Padding, padded_arrays, paddings, with_masks
from materialize.sampling.indices import Indices
from materialize.sampling.options import ReadOptions
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import Key, Part, Path, Tree, field_name
from materialize.storage.block import Span
from materialize.storage.table import Columns


class Added(NamedTuple):
    """Fields that `join` or `with_fields` put at `path` in each sample: stored, or in memory."""

    path: Path
    schema: Schema
    # For each of the view's samples, its row in the spans or the values. None stands for its own.
    rows: Indices | None
    sample_bytes: int
    spans: list[Span] = []  # noqa: RUF012
    values: NDArray[Any] | None = None


@dataclass(frozen=True)
class ServedField:
    name: str
    # Its place among the schema's fields, and its columns in the row table.
    index: int
    columns: slice
    field: Field
    # None unless padding could change its shape, or it needs a mask.
    padding: Padding | None

    @property
    def stored(self) -> Field:
        """The field as a reader fetches it, before any codec is undone."""
        return self.field.stored

    @property
    def is_stored_plain(self) -> bool:
        """Whether its fetched rows are one tensor, and not a pair of bytes and shapes."""
        return _is_plain(self.field.stored)

    @property
    def is_plain(self) -> bool:
        """The same for its decoded rows."""
        return _is_plain(self.field.decoded)


class ServedFields:
    """`served` has the fields in the order in which `tree` packs them into an element."""

    def __init__(self, schema: Schema, options: ReadOptions) -> None:
        self.schema, self.columns = schema, Columns(schema)
        all_paths = schema.tree.paths()
        if options.fields is None:
            self.tree, paths = schema.tree, all_paths
        else:
            self.tree, paths = choose(schema.tree, options.fields)
        padding_of = paddings(schema, paths, options)
        self.served: list[ServedField] = []
        for path in paths:
            index = all_paths.index(path)
            columns, field = self.columns.of[index], schema.fields[index]
            name, padding = field_name(path), padding_of.get(path)
            self.served.append(ServedField(name, index, columns, field, padding))
        have_masks = [bool(one.padding and one.padding.has_mask) for one in self.served]
        self.padded_tree = with_masks(self.tree, have_masks)
        # Where each of them stands in an element's raw rows.
        self.places = list(range(len(paths)))
        # About how much other readers fetch for each sample.
        self.added_bytes = 0

    def numpy_batch(self, columns: Sequence[NDArray[Any]]) -> Any:
        """Pads, masks and nests the served fields, each stacked as by `asstr().gather`."""
        arrays = []
        for one, values in zip(self.served, columns, strict=True):
            arrays += padded_arrays(one.name, one.padding, values) if one.padding else [values]
        return self.padded_tree.pack(arrays)

    def within(self, prefix: Path, schema: Schema) -> "ServedFields":
        """Those that one reader fetches: the fields of `schema`, at `prefix` in a sample."""
        own = copy.copy(self)
        own.schema, own.columns, own.served, own.places = schema, Columns(schema), [], []
        indices = {(*prefix, *path): at for at, path in enumerate(schema.tree.paths())}
        paths = self.schema.tree.paths()
        for place, served in enumerate(self.served):
            if (index := indices.get(paths[served.index])) is not None:
                own.served.append(replace(served, index=index, columns=own.columns.of[index]))
                own.places.append(place)
        return own


def as_str(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    """A field's stacked values, with any text as `str`. It undoes just what storing did.

    So bytes that are not UTF-8 come as `os.fsdecode` would give them, and none is lost.
    """
    return _decoded_texts(values) if field.dtype == "string" else values


def _decoded_texts(values: NDArray[Any]) -> NDArray[Any]:
    return np.fromiter(map(_decoded, values.flat), object, values.size).reshape(values.shape)


def _decoded(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return _decoded_texts(item)
    return item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else item


def _is_plain(field: Field) -> bool:
    # A scalar string's shape is an empty tensor, which crashes TensorFlow 2.16's unbatch.
    return bool(field.row_bytes) or not field.shape


def choose(sample: Tree, fields: Any) -> tuple[Tree, list[Path]]:
    """The structure that `fields=` asks for, and the path of each of its fields in a sample."""
    if not isinstance(fields, tuple | list):
        parts = [sample.part(fields)]
        tree = parts[0].tree
    elif isinstance(fields, list) and sample.kind == "dict":
        parts = list(dict.fromkeys(sample.part(name) for name in fields))
        tree = Tree("dict", _dict_keys(parts), tuple(part.tree for part in parts))
    else:
        parts = [sample.part(name) for name in fields]
        tree = Tree("tuple", tuple(range(len(parts))), tuple(part.tree for part in parts))
    paths = [(*part.path, *rest) for part in parts for rest in part.tree.paths()]
    if not paths:
        raise UsageError(f"fields={fields!r} is empty. The fields are {sample.names()}.")
    return tree, paths


def _dict_keys(parts: list[Part]) -> tuple[Key, ...]:
    keys = [path[0] if len(path) == 1 else field_name(path) for path, _ in parts]
    # TensorFlow sorts a dict's keys, so they must be of one type.
    are_mixed = len(set(map(type, keys))) > 1
    return tuple(map(str, keys)) if are_mixed else tuple(keys)
