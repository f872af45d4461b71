"""Tables and plots for docs/performance.md."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, and half the range as a share of it."""
    middle = statistics.median(values)
    return f"{middle:,.{digits}f} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def against(value: float, target: float) -> str:
    return f"{value:.2f}x" + missed_if(value < target)


def missed_if(is_missed: bool) -> str:
    return " **missed**" if is_missed else ""


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def print_verdicts(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Ratios beside their targets. The page has the figures that they come from, and not them."""
    print(table(header, rows), flush=True)


def new_figure(columns: int, height: float) -> Any:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    width = 7 if columns == 1 else 3 * columns + 3
    return pyplot.subplots(1, columns, figsize=(width, height), sharey=True, layout="constrained")


def _between_marks(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)")


def section(page: Path, name: str) -> str:
    (text,) = _between_marks(name).findall(page.read_text())
    return text


def rewrite(page: Path, name: str, text: str) -> None:
    page.write_text(_between_marks(name).sub(lambda _: text, page.read_text()))


def publish(name: str, tables: list[str]) -> None:
    """Prints the tables with their marks for missed targets. The page gets only the figures."""
    text = "\n".join(tables)
    print(text, flush=True)
    rewrite(PAGE, name, text.replace(missed_if(True), ""))
