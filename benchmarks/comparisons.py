"""Draws the main comparisons, and sums them up, from the tables of docs/performance.md.

`python -m benchmarks` ends with this. `python -m benchmarks.comparisons` measures nothing.
"""

import re
from typing import NamedTuple

from benchmarks.report import DOCS, PAGE, new_figure, rewrite, section, table


class Comparison(NamedTuple):
    """Columns of one table. `header`, `ours`, `peers` and `limit` are patterns of its lines."""

    benchmark: str
    header: str
    # The numbers of each job's columns. Of several, the best counts.
    jobs: dict[str, tuple[int, ...]]
    ours: str
    peers: str
    limit: str = "Limit"
    name_column: int = 0
    is_time: bool = False


COMPARISONS = (
    Comparison(
        "reading",
        "Samples a second",
        {"tf.data, 224x224x3": (1,), "tf.data, 32x32x3": (3,), "tf.data, JPEG and boxes": (4,)},
        ours=r"\*\*tf\*\*, exact",
        peers=r"shuffle\(1024\)",
        limit="Limit: NumPy",
    ),
    Comparison(
        "loaders",
        r"^\| Samples a second",
        {"PyTorch, 224x224x3": (1,), "PyTorch, 32x32x3": (2,), "PyTorch, JPEG": (3,)},
        ours=r"\*\*`cache.loader",
        peers="ArrayRecord|litdata|Mosaic|WebDataset|FFCV",
    ),
    Comparison(
        "bucket",
        "Reader",
        {"tf.data from a bucket": (2,)},
        ours=r"TPU's \| Ours, `for_each`",
        peers=r"TPU's \| .*TFRecord",
        name_column=1,
    ),
    Comparison(
        "streamed",
        "Reader",
        {"PyTorch from S3": (1,)},
        ours="cache.loader",
        peers="litdata|Mosaic|WebDataset",
    ),
    Comparison(
        "cohort",
        "32 inputs",
        {"Build 32 slow inputs": (1,), "Add a slow input": (3,)},
        ours="for_each",
        peers="Hugging Face|litdata",
        is_time=True,
    ),
    Comparison(
        "updates",
        "Inputs of",
        {"Fix an input in 1 GB": (2,), "Fetch a tenth of 1 GB": (3,)},
        ours=r"materialize\*\*, \d{3} MB",
        peers=r"(Lance|litdata), \d{3} MB",
        is_time=True,
    ),
)
HEADLINES = (
    "tf.data, 224x224x3",
    "PyTorch, 224x224x3",
    "tf.data from a bucket",
    "PyTorch from S3",
    "Build 32 slow inputs",
    "Fix an input in 1 GB",
)
Figures = dict[str, float]


def figures(comparison: Comparison, pattern: str, columns: tuple[int, ...]) -> Figures:
    """The first number in each such line's cell, by the line's name."""
    tables = (text.splitlines() for text in section(PAGE, comparison.benchmark).split("\n\n"))
    (lines,) = (one[2:] for one in tables if re.search(comparison.header, one[0]))
    found = {}
    for line in filter(re.compile(pattern).search, lines):
        cells = [cell.strip() for cell in line.split("|")[1:]]
        numbers = [re.match(r"[\d,.]+", cells[column]) for column in columns]
        if values := [float(number[0].replace(",", "")) for number in numbers if number]:
            name = cells[comparison.name_column].replace("**", "")
            found[name] = min(values) if comparison.is_time else max(values)
    return found


def shown(comparison: Comparison, value: float) -> str:
    return f"{value:g} s" if comparison.is_time else f"{value:,.0f}/s"


def summary(comparison: Comparison, job: str) -> list[str]:
    best = min if comparison.is_time else max
    ours = best(figures(comparison, comparison.ours, comparison.jobs[job]).values())
    peers = figures(comparison, comparison.peers, comparison.jobs[job])
    name = best(peers, key=peers.__getitem__)
    speed = peers[name] / ours if comparison.is_time else ours / peers[name]
    verdict = f"{speed:.1f}x as fast" if speed >= 1 else f"**The peer is {1 / speed:.1f}x as fast**"
    if 1 / 1.1 < speed < 1.1:
        verdict = f"About level: {speed:.2f}x"
    peer = f"{shown(comparison, peers[name])}, {name.partition(',')[0].partition(':')[0]}"
    return [job, shown(comparison, ours), peer, verdict]


def plot(comparison: Comparison) -> None:
    kinds = {comparison.ours: "tab:blue", comparison.peers: "tab:gray", comparison.limit: "silver"}
    figure, _ = new_figure(len(comparison.jobs), 2.8)
    for axis, (job, columns) in zip(figure.axes, comparison.jobs.items(), strict=True):
        for pattern, colour in kinds.items():
            found = figures(comparison, pattern, columns)
            bars = axis.barh(
                [name.replace("`", "") for name in found], found.values(), color=colour
            )
            axis.bar_label(bars, [f" {shown(comparison, value)}" for value in found.values()])
        axis.set(title=job, xticks=[], xlim=(0, 1.5 * axis.get_xlim()[1]))
        axis.set_xlabel("seconds: less is better" if comparison.is_time else "samples a second")
    figure.axes[0].invert_yaxis()
    figure.savefig(DOCS / "images" / f"{comparison.benchmark}.png", dpi=90)


def summaries() -> dict[str, str]:
    """The tables at the top of the page and in the README."""
    rows = [summary(comparison, job) for comparison in COMPARISONS for job in comparison.jobs]
    header = ["Job", "materialize", "The fastest peer", "Result"]
    headlines = [row for row in rows if row[0] in HEADLINES]
    return {"summary": table(header, rows), "headlines": table(header, headlines)}


def refresh() -> None:
    tables = summaries()
    rewrite(PAGE, "summary", tables["summary"])
    rewrite(DOCS.parent / "README.md", "headlines", tables["headlines"])
    for comparison in COMPARISONS:
        plot(comparison)


if __name__ == "__main__":
    refresh()
