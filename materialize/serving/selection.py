"""Which fields a dataset serves, in what structure, and padded to what shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from materialize.errors import UsageError
from materialize.limits import whole_number
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import Key, Tree, field_name
from materialize.serving.options import ReadOptions
from materialize.storage.table import Columns

Path = tuple[Key, ...]


@dataclass(frozen=True)
class Served:
    """One field that is served."""

    name: str
    index: int
    field: Field
    columns: slice
    pad_to: tuple[int, ...] | None


class Selection:
    def __init__(self, schema: Schema, options: ReadOptions) -> None:
        self.columns, self.pad_value = Columns(schema), options.pad_value
        self._schema, paths = schema, schema.tree.paths()
        self.tree, chosen = schema.tree, paths
        if options.fields is not None:
            self.tree, chosen = self._choose(options.fields)
        padding = self._padding(options.pad_to, chosen)
        self.fields = [
            Served(field_name(path), at, schema.fields[at], self.columns.of[at], padding.get(path))
            for path in chosen
            for at in [paths.index(path)]
        ]

    def _find(self, name: Any) -> tuple[Path, Tree]:
        """Finds a top-level key, or a part by its dotted name."""
        parts: list[tuple[Path, Tree]] = [((), self._schema.tree)]
        for path, tree in parts:
            if path == (name,) or (field_name(path) == name and (path or tree.kind == "field")):
                return path, tree
            parts += [
                ((*path, key), child) for key, child in zip(tree.keys, tree.children, strict=True)
            ]
        raise UsageError(f"There is no field {name!r}. The fields are {self._schema.tree.names()}.")

    def _choose(self, fields: Any) -> tuple[Tree, list[Path]]:
        many = isinstance(fields, tuple | list)
        as_dict = isinstance(fields, list) and self._schema.tree.kind == "dict"
        names = sorted(set(fields), key=str) if as_dict else fields if many else [fields]
        found = [self._find(name) for name in names]
        paths = [(*path, *rest) for path, tree in found for rest in tree.paths()]
        trees = tuple(tree for _, tree in found)
        if as_dict:
            return Tree("dict", tuple(names), trees), paths
        return Tree("tuple", tuple(range(len(trees))), trees) if many else trees[0], paths

    def _padding(self, pad_to: Any, chosen: list[Path]) -> dict[Path, tuple[int, ...]]:
        fields = dict(zip(self._schema.tree.paths(), self._schema.fields, strict=True))
        if pad_to is not None and not isinstance(pad_to, Mapping):
            if len(chosen) > 1:
                raise UsageError(f"Say which field to pad: pad_to={{name: {tuple(pad_to)}}}.")
            pad_to = {field_name(chosen[0]): pad_to}
        padding = {}
        for name, shape in (pad_to or {}).items():
            path, _ = self._find(name)
            stored = fields[path].shape if path in fields else None
            if stored is None or not isinstance(shape, tuple | list) or len(shape) != len(stored):
                raise UsageError(
                    f"pad_to gives {shape!r} for {name!r}, which is "
                    f"{fields.get(path, 'not one field')}. "
                    "Give one sample's full shape, without the batch dimension."
                )
            padding[path] = tuple(
                whole_number(f"pad_to[{name!r}][{axis}]", size, least or 0)
                for axis, (size, least) in enumerate(zip(shape, stored, strict=True))
            )
        return padding
