"""The manual against the code: its links lead somewhere, and it lists every variable."""

import re

import pytest
from install import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE = ("api", "cluster", "engine", "loaders", "memory", "nodes", "pipeline")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(target)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\| \[[^]]+\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_table_of_settings_has_every_variable():
    files = [*ROOT.glob("*.py"), *(path for folder in SOURCE for path in (ROOT / folder).rglob("*.py"))]
    used = {name for path in files for name in re.findall(r"H3_KILN_[A-Z_]+", path.read_text())}
    assert used and used <= set(re.findall(r"H3_KILN_[A-Z_]+", (ROOT / "docs/settings.md").read_text()))
