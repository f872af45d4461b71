"""Undoes, in the key, what a source did to its own state while this process ran it.

A source that fills a memo or counts its calls would otherwise be stale on the next call. A value
counts as its earlier self only while it is just as the run left it, in the very same holder.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from materialize.keys.walker import Walker


class _Change(NamedTuple):
    holder: Callable[[], Any]
    before: str | None
    after: str | None


_runs: list[dict[str, _Change]] = []


def _reference(holder: Any) -> Callable[[], Any]:
    return weakref.ref(holder) if hasattr(holder, "__weakref__") else lambda: holder


def remember(before: dict[str, str], now: Walker) -> None:
    changes = {
        name: _Change(
            _reference(now.holders.get(name)), before.get(name), now.ingredients.get(name)
        )
        for name in before.keys() | now.ingredients.keys()
        if before.get(name) != now.ingredients.get(name)
    }
    if changes:
        _runs.append(changes)


def undone(now: Walker) -> dict[str, str]:
    """The ingredients as they were before this process first ran the source."""
    ingredients: dict[str, str | None] = dict(now.ingredients)
    for changes in _runs:
        same = {
            name: change
            for name, change in changes.items()
            if change.after == now.ingredients.get(name)
            and change.holder() is now.holders.get(name)
        }
        # Ingredients that came or went follow from a value that changed, never on their own.
        if any(name in now.holders for name in same):
            ingredients.update({name: change.before for name, change in same.items()})
    return {name: digest for name, digest in ingredients.items() if digest is not None}
