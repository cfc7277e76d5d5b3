"""The pages of the manual, and the examples in them."""

import re

from tests.examples import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(name, *languages):
    [page] = (page for page in PAGES if page.name == name)
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def shrunk(text, replacements):
    for large, small in replacements.items():
        assert large in text
        text = text.replace(large, small)
    return text
