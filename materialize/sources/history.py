"""What this process has drawn from each live iterator, which cannot be rewound."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    drawn: int = 0
    # A generator that has raised looks finished afterwards, and must not be taken for that.
    broken: bool = False
    # Extending a cache that ends inside a batch needs that batch again.
    last: Any = None
    # The key's ingredients before the first draw, and how far in each path's cache begins.
    ingredients: dict[str, str] | None = None
    starts: dict[str, int] = field(default_factory=dict)
    keep_alive: Any = None


_histories: dict[int, History] = {}


def history_of(iterator: Any) -> History:
    if id(iterator) not in _histories:
        if inspect.isgenerator(iterator) or hasattr(iterator, "__weakref__"):
            _histories[id(iterator)] = History()
            weakref.finalize(iterator, _histories.pop, id(iterator))
        else:
            # Keeping it alive stops another object from taking its id.
            _histories[id(iterator)] = History(keep_alive=iterator)
    return _histories[id(iterator)]
