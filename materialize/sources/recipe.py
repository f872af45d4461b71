"""A source with everything that decides its samples: what a worker needs to make them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from materialize.schema.signature import Signature
from materialize.sources.own_generators import OwnGenerator, find_own_generators


@dataclass(frozen=True)
class Recipe:
    source: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int
    independent: bool
    batched: bool | None
    signature: Signature | None
    worker_setup: Callable[[], object] | None = None
    codecs: dict[str, str] = field(default_factory=dict)
    # Whether items that fail may be left out.
    may_skip: bool = False
    # Filled in from the key: names that the code mentions, the user's modules that it reaches,
    # and how many items of a live iterator came before this cache's first.
    mentions: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()
    start: int = 0
    # Also from the key: which of an independent source's own generators the system seeded, by
    # their places in `own_generators()`.
    unseeded: tuple[int, ...] = ()

    def own_generators(self) -> list[OwnGenerator]:
        """Those that exist before the source is called."""
        return find_own_generators([self.source, self.args, self.kwargs], self.modules)
