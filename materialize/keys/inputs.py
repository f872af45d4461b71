"""Hashes many values one by one, such as the inputs of `for_each`."""

import dataclasses
import datetime
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from materialize.errors import SourceError
from materialize.keys.code import short_hash
from materialize.keys.project import Project, Rules
from materialize.keys.walker import Walker

_SCALARS = frozenset({type(None), bool, int, float, bytes})
_DEEPEST = 4


def value_digests(values: Iterable[Any], project: Project, lenient: bool) -> list[str]:
    """One hash for each value, the same in another process or checkout.

    If `lenient`, a value whose content cannot be read counts by its type.
    """
    speller = _Speller(project, lenient)
    digests = []
    for number, value in enumerate(values):
        try:
            digests.append(short_hash(speller.spell(value, _DEEPEST)))
        except _Unreadable as kind:
            raise SourceError(
                f"Input {number} holds a {kind}, which cannot be hashed, so a change to it would "
                "go unnoticed. Pass its path or id as the input, and open it inside the function."
            ) from None
    return digests


class _Unreadable(Exception):
    """Its argument is the name of the value's type."""


class _Speller:
    """Writes out what rows usually hold, which is far quicker than a walk of each."""

    def __init__(self, project: Project, lenient: bool) -> None:
        self._project, self._lenient = project, lenient
        self._classes: dict[type, str] = {}

    def spell(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind is str:
            return ascii(self._project.portable(value))
        if kind in _SCALARS:
            return repr(value)
        if depth and kind in (dict, list, tuple):
            items = [*value, *value.values()] if kind is dict else value
            texts = [self.spell(item, depth - 1) for item in items]
            return f"{kind.__name__}({','.join(texts)})"
        if isinstance(value, os.PathLike):
            return f"path({self.spell(os.fspath(value), 0)})"
        # Long doubles and time spans lose something as Python's numbers.
        if isinstance(value, np.number | np.bool_) and value.dtype.char not in "gGm":
            return f"{value.dtype.name}({self.spell(value.item(), 0)})"
        if isinstance(value, datetime.date):
            return f"date({value.isoformat()} {getattr(value, 'tzinfo', None)})"
        if kind.__name__ == "NAType":
            return "NA"
        if depth and (fields := _fields_of_record(value)) is not None:
            if kind not in self._classes:
                self._classes[kind] = self._walked(kind)
            return f"{self._classes[kind]}({self.spell(fields, depth - 1)})"
        return self._walked(value)

    def _walked(self, value: Any) -> str:
        walker = Walker(Rules(self._project))
        walker.add("the input", value)
        walker.finish()
        if walker.hasher.opaque and not self._lenient:
            raise _Unreadable(next(iter(walker.hasher.opaque.values())))
        return short_hash(ascii(sorted(walker.ingredients.items())))


def _fields_of_record(value: Any) -> dict[str, Any] | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(type(value)):
        fields = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        return fields | getattr(value, "__dict__", {})
    return None
