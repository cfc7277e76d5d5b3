"""The manual's links, and the page that is generated."""

import re

import pytest

from tests.docs import api_reference
from tests.docs.manual import FENCE, PAGES, examples


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    for target in re.findall(r"\]\((?!https://)(\S+?)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in set(links(page)):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path.name


def test_the_readme_leads_to_each_page():
    readme, *others = PAGES
    assert set(others) <= {path for path, _ in links(readme)}


def test_the_readme_has_the_training_script_that_is_tested():
    assert examples("README.md", "python") == examples("training.md", "python")[:1]


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run ./dev lint --fix"
