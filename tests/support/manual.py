"""The examples in the pages under docs/."""

import re

from tests.support.helpers import ROOT


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text())


def block(page, language, containing):
    (found,) = [text for text in blocks(page, language) if containing in text]
    return found
