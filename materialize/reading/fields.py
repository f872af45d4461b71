"""Which fields a dataset serves, in what structure, and padded to what shape."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError
from materialize.limits import whole_number
from materialize.sampling.indices import Indices
from materialize.sampling.options import PadValue, ReadOptions
from materialize.schema.fields import Field, Schema
from materialize.schema.samples import Spec
from materialize.schema.tree import Key, Part, Path, Tree, Unstorable, field_name
from materialize.storage.block import Span
from materialize.storage.table import Columns


class Padding(NamedTuple):
    shape: tuple[int, ...]
    value: Any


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
    # None unless padding would change its shape.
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
        paddings = _paddings(schema, paths, options.pad_to, options.pad_value)
        self.served: list[ServedField] = []
        for path in paths:
            index = all_paths.index(path)
            columns, field = self.columns.of[index], schema.fields[index]
            name, padding = field_name(path), paddings.get(path)
            self.served.append(ServedField(name, index, columns, field, padding))
        # Where each of them stands in an element's raw rows.
        self.places = list(range(len(paths)))
        # About how much other readers fetch for each sample.
        self.added_bytes = 0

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


def _paddings(
    schema: Schema, served: list[Path], pad_to: Any, pad_value: PadValue
) -> dict[Path, Padding]:
    """How to pad each served field that needs it."""
    fields = dict(zip(schema.tree.paths(), schema.fields, strict=True))
    if isinstance(pad_value, Mapping):
        values = {schema.tree.part(name).path: value for name, value in pad_value.items()}
    else:
        values = dict.fromkeys(fields, pad_value)
    paddings = {}
    for path, shape in _shapes_by_path(schema.tree, pad_to, served).items():
        name = path[0] if len(path) == 1 else field_name(path)
        sizes = _checked_shape(name, shape, fields.get(path))
        if path in served and sizes != fields[path].shape:
            paddings[path] = Padding(sizes, _filler(name, fields[path].dtype, values.get(path, 0)))
    return paddings


def _shapes_by_path(tree: Tree, pad_to: Any, served: list[Path]) -> dict[Path, Any]:
    if pad_to is None:
        return {}
    if isinstance(pad_to, Mapping):
        return {tree.part(name).path: shape for name, shape in pad_to.items()}
    if len(served) > 1:
        raise UsageError(f"Say which field to pad: pad_to={{name: {tuple(pad_to)}}}.")
    return {served[0]: pad_to}


def _checked_shape(name: Any, shape: Any, field: Field | None) -> tuple[int, ...]:
    if field is None or not isinstance(shape, tuple | list) or len(shape) != len(field.shape):
        raise UsageError(
            f"pad_to gives {shape!r} for {name!r}, which is {field or 'not one field'}. "
            "Give one sample's full shape, without the batch dimension."
        )
    return tuple(
        whole_number(f"pad_to[{name!r}][{axis}]", size, least or 0, 2**31)
        for axis, (size, least) in enumerate(zip(shape, field.shape, strict=True))
    )


def _filler(name: Any, dtype: str, value: float) -> Any:
    if dtype == "string":
        return b""
    try:
        return Spec(dtype, ()).conform(np.asarray(value))[1]
    except Unstorable:
        raise UsageError(
            f"pad_value={value} does not fit field {name!r}, which is {dtype}. "
            "Give each field its own, as in pad_value={'boxes': -1}; the others get 0."
        ) from None
