"""Every relative link in the Markdown files leads to a file that exists, and to a heading in it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose_of(page):
    """Return a page's text without its code blocks, where a comment would pass for a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    """Say whether a link such as `other.md#heading` leads anywhere from this page."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    links = re.findall(r"]\(([^)\s]+)\)", prose_of(page))
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []


def test_a_missing_file_or_heading_is_noticed():
    readme = ROOT / "README.md"
    assert resolves(readme, "docs/gpus.md#masksweep-doctor")
    assert not resolves(readme, "docs/gpus.md#no-such-heading")
    assert not resolves(readme, "docs/no-such-page.md")
