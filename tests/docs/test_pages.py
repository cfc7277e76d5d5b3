"""The manual's links, its length, and the pages that are generated."""

import re
import subprocess

import pytest

from tests.docs.manual import FENCE, PAGES
from tests.docs.reference import RENDERERS
from tests.examples import ROOT

MAX_WORDS = 25_000


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    for target in re.findall(r"\]\((?!https://)(\S+?)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in set(links(page)):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path.name


def test_the_readme_leads_to_each_page():
    readme, *others = PAGES
    assert set(others) <= {path for path, _ in links(readme)}


def test_the_code_names_only_pages_that_exist():
    command = ["git", "grep", "-hoE", r"docs/[a-z]+\.md"]
    named = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_written_manual_stays_short():
    words = {page.name: len(page.read_text().split()) for page in PAGES if page not in RENDERERS}
    assert sum(words.values()) <= MAX_WORDS, words


@pytest.mark.parametrize("page", RENDERERS, ids=lambda page: page.name)
def test_a_generated_page_is_current(page):
    assert page.read_text() == RENDERERS[page](), "run ./dev lint --fix"
