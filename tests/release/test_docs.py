"""Runs each page's Python examples, in order, as the cells of one notebook."""

import inspect
import linecache
import re

import pytest

import materialize
from benchmarks import comparisons, report
from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:The builder of .* has stopped")
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, text in enumerate(examples(page)):
        name = f"<{page.name} example {number}>"
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)
        exec(compile(text, name, "exec"), namespace)
    assert list(tmp_path.rglob("materialize.json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_names_every_public_name_and_option():
    text = (ROOT / "docs" / "api.md").read_text()
    calls = (materialize.materialize, materialize.stream, materialize.follow, materialize.load)
    options = {name for call in calls for name in inspect.signature(call).parameters}
    names = options | set(materialize.__all__) - {"__version__"}
    assert [name for name in sorted(names) if not re.search(rf"\b{name}\b", text)] == []


def test_the_headline_figures_are_those_of_the_tables():
    tables = comparisons.summaries()
    advice = "Run python -m benchmarks.comparisons"
    assert report.section(report.PAGE, "summary") == tables["summary"], advice
    assert report.section(ROOT / "README.md", "headlines") == tables["headlines"], advice
