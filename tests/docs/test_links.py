"""Every relative link in the project's Markdown leads to a file, and to a heading in it."""

import re
from collections import Counter

import pytest
from helpers import ROOT
from pages import CODE_BLOCK

FOLDERS = "benchmarks", "csrc", "docs", "examples", "pylatent", "tests"
PAGES = sorted(
    [*ROOT.glob("*.md"), *(page for name in FOLDERS for page in (ROOT / name).rglob("*.md"))]
)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Return the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.M)
    counts = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(page):
    """Yield each relative link as it is written, with its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# It's `here`\n```sh\n# comment\n```\n"
        "[ok](#its-here) [ok](a.md#its-here) [`code`](b.md) [two\nlines](a.md#comment)"
    )
    assert broken_links(page) == ["b.md", "a.md#comment"]


def test_the_readme_links_to_every_page_of_the_manual():
    linked = {file for _, file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in (ROOT / "docs").rglob("*.md")} <= linked
