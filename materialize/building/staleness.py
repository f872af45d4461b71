"""Decides whether what is at a path answers a request."""

from materialize.building.request import Request
from materialize.errors import StaleCacheError
from materialize.storage.manifest import Manifest

_LISTED_CHANGES = 20


def differences(request: Request, stored: Manifest) -> list[str]:
    changes = []
    if stored.key != request.key.digest:
        changes = request.key.changes_since(stored.ingredients) or ["the key changed"]
    if stored.replaced and not request.refresh:
        last = stored.replaced + stored.count - 1
        changes.append(
            f"it is a refreshed window of samples {stored.replaced:,} to {last:,}, not the first n"
        )
    return changes


def describe(changes: list[str]) -> str:
    more = len(changes) - _LISTED_CHANGES
    shown = changes[:_LISTED_CHANGES] + ([f"and {more} more"] if more > 0 else [])
    return "".join(f"\n  - {change}" for change in shown)


def stale_error(request: Request, changes: list[str], what: str = "cache") -> StaleCacheError:
    hint = ""
    if any("the source" in change for change in changes):
        hint = (
            "If the source object is shuffled or seeded at random when it is made, pass its "
            "class, or a function that makes it.\n"
        )
    return StaleCacheError(
        f"The {what} at {request.url} is stale:{describe(changes)}\n{hint}"
        "Pass on_stale='rebuild' to replace it, on_stale='reuse' to keep its samples anyway, "
        "or give another path.",
        changes,
    )


def has_enough(request: Request, stored: Manifest) -> bool:
    """Whether a manifest, taken as fresh, leaves nothing to build."""
    if request.refresh or request.format not in (None, stored.format):
        return False
    if request.n is None:
        return stored.total is not None
    return stored.count >= request.n or stored.ended
