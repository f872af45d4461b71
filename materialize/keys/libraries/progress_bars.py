"""tqdm and rich. A progress bar counts only by what it wraps."""

from typing import Any

from materialize.keys.rules import Rules
from materialize.sources.kinds import is_a, package_of


def content(value: Any, rules: Rules) -> Any:
    if is_a(value, "rich", "Console", "Progress", "Live", "Status") and rules.uses_new_rule():
        return "inert"
    if is_a(value, "tqdm", "tqdm"):
        wrapped = getattr(value, "iterable", None)
        return "inert" if wrapped is None else ("progress bar", wrapped)
    return "inert" if package_of(type(value)) == "tqdm" else None
