"""Which samples of which stored caches a `Cache` stands for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.cache.stored import StoredCache
from materialize.errors import UsageError
from materialize.sampling.indices import Indices
from materialize.schema.fields import Field, Schema
from materialize.schema.tree import Unstorable
from materialize.storage.block import Span
from materialize.storage.digests import Digest, digest_at


@dataclass(frozen=True, eq=False)
class View:
    """Stored caches end to end, and a choice among their samples.

    An index counts the view's own samples, and a position counts those of its parts. A view of a
    view holds positions too, so it costs no more to read than the first.
    """

    parts: tuple[StoredCache, ...]
    # The position of each sample, or None for all of them in order.
    selected: Indices | None = None
    # How many splits led to this view. A split of a split must not repeat the first one's draws.
    splits: int = 0

    @property
    def stored_count(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def count(self) -> int:
        return self.stored_count if self.selected is None else len(self.selected)

    def spans(self) -> list[Span]:
        return [span for part in self.parts for span in part.spans()]

    def positions(self) -> Indices:
        return np.arange(self.stored_count) if self.selected is None else self.selected

    def positions_of(self, indices: Indices) -> Indices:
        return indices if self.selected is None else self.selected[indices]

    def select(self, indices: Indices) -> "View":
        return replace(self, selected=self.positions_of(indices))

    def split_off(self, indices: Indices) -> "View":
        return replace(self.select(indices), splits=self.splits + 1)

    def reopened(self) -> "View":
        return replace(self, parts=tuple(part.reopened() for part in self.parts))

    def snapshot(self) -> str:
        schema = self.schema()
        if self.selected is not None:
            return digest_at(schema, self.spans(), self.selected).snapshot(schema)
        digests = (part.digest() for part in self.parts)
        return functools.reduce(Digest.followed_by, digests).snapshot(schema)

    def per_sample(self, values_of: Callable[[StoredCache], NDArray[Any]]) -> NDArray[Any]:
        """Carries an array through the view. `values_of(part)` has an entry for each sample."""
        values = np.concatenate([values_of(part)[: part.count] for part in self.parts])
        return values if self.selected is None else values[self.selected]

    def schema(self) -> Schema:
        """The schema of every part. Raises `UsageError` if they have none in common."""
        # A dimension that varies in one cache may be fixed in another, as with few samples.
        # Starting from the one that varies most, the others then have nothing to add.
        widest = max(self.parts, key=lambda part: _varying_dimensions(part.schema))
        schema = widest.schema
        for part in self.parts:
            try:
                schema = _common_schema(schema, part.schema)
            except Unstorable:
                ours, theirs = _differences(widest.schema, part.schema)
                raise UsageError(
                    f"concat needs caches of one schema, but {widest.store.url} has "
                    f"({ours}) and {part.store.url} has ({theirs}). "
                    "Build them with the same fields, nesting, dtypes and shapes. "
                    "`materialize convert --codec` gives them the same codecs. "
                    "If a dimension may differ, declare it None in signature=."
                ) from None
        return schema


def _differences(one: Schema, other: Schema) -> tuple[str, str]:
    """The fields in which they differ, as each has them, or else the whole of each."""
    if one.tree != other.tree:
        return str(one), str(other)
    fields = zip(one.tree.names(), one.fields, other.fields, strict=True)
    differing = [(f"{name}: {a}", f"{name}: {b}") for name, a, b in fields if a != b]
    return ", ".join(a for a, _ in differing), ", ".join(b for _, b in differing)


def _varying_dimensions(schema: Schema) -> int:
    return sum(field.shape.count(None) for field in schema.fields)


def _common_schema(one: Schema, other: Schema) -> Schema:
    widened = one.widened(other)
    if not all(map(_sizes_agree, one.fields, other.fields)):
        raise Unstorable("a fixed dimension differs")
    return widened


def _sizes_agree(one: Field, other: Field) -> bool:
    sizes = zip(one.shape, other.shape, strict=True)
    return all(a == b or a is None or b is None for a, b in sizes)


def join(views: Sequence[View]) -> View:
    """The views' samples, end to end."""
    splits = max(view.splits for view in views)
    if all(view.selected is None for view in views):
        return View(tuple(part for view in views for part in view.parts), splits=splits)

    # Views of the same parts share them, so that a graph opens their files once.
    offsets: dict[tuple[StoredCache, ...], int] = {}
    stored_count = 0
    for view in views:
        if view.parts not in offsets:
            offsets[view.parts] = stored_count
            stored_count += view.stored_count
    selected = np.concatenate([view.positions() + offsets[view.parts] for view in views])
    return View(tuple(part for parts in offsets for part in parts), selected, splits)
