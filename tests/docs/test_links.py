"""Checks the documentation's links, and the documentation paths that other files contain."""

import re

import pytest

from tests.support.manual import ROOT, read_doc_page

PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)
CODE_DIRECTORIES = (
    "schemas",
    "projector",
    "streams",
    "compose",
    "cli",
    "examples",
    "benchmarks",
    "tests",
)
CODE_SUFFIXES = {".py", ".java", ".js", ".html", ".sql", ".toml", ".yaml", ".avsc"}


def remove_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)


def find_anchors(path):
    """Returns the anchor that GitHub generates for each heading of the page at `path`."""
    headings = re.findall(r"^#+ (.*)", remove_code_blocks(read_doc_page(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(source, link):
    """Returns whether `link`, relative to the file `source`, names an existing file and heading."""
    target, _, anchor = link.partition("#")
    path = source.parent / target if target else source
    return path.exists() and (not anchor or anchor in find_anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)]*)\)", remove_code_blocks(read_doc_page(page)))

    assert [link for link in links if not is_valid_link(ROOT / page, link)] == []


def test_every_documentation_path_in_the_code_resolves():
    references = [
        (str(path.relative_to(ROOT)), link)
        for directory in CODE_DIRECTORIES
        for path in (ROOT / directory).rglob("*")
        if path.suffix in CODE_SUFFIXES
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", read_doc_page(path))
    ]

    assert references
    assert [
        (source, link) for source, link in references if not is_valid_link(ROOT / "README.md", link)
    ] == []


def test_readme_lists_every_page():
    listed_pages = re.findall(r"^\| \[.*?\]\((.*?)\)", read_doc_page("README.md"), re.MULTILINE)

    assert {page for page in PAGES if page.startswith("docs/")} <= set(listed_pages)
