"""Whatever the manual points to is there, and so is whatever page the code points to."""

import re
from urllib.parse import urlsplit

import pytest

from tests.support.manual import DOCS, PAGES, README, ROOT, anchors, find, links, parse

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def is_broken(link, page):
    """Links to other sites are not followed."""
    url = urlsplit(link)
    if url.scheme:
        return False
    target = page.parent / url.path if url.path else page
    return not target.exists() or (bool(url.fragment) and url.fragment not in anchors(target))


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in links(parse(page)) if is_broken(link, page)] == []


@pytest.mark.parametrize("link", ["missing.md", "usage.md#missing", "#missing"])
def test_a_broken_link_is_found(link):
    assert is_broken(link, DOCS / "usage.md")


@each_page
def test_the_scripts_and_the_targets_of_make_that_a_page_names_exist(page):
    code = "\n".join(node.content for node in find(parse(page), "code_inline", "fence"))
    files = re.findall(r"(?<![\w/])(?:benchmarks|deploy|examples|tests|tools)/[\w/*.-]+", code)
    modules = re.findall(r"-m ((?:benchmarks|tests|tools)\.[\w.]+)", code)
    files += [module.replace(".", "/") + ".py" for module in modules]
    assert [file for file in files if not any(ROOT.glob(file))] == []

    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make (\w[\w-]*)", code, re.MULTILINE)) <= set(targets)


def test_the_readme_links_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(parse(README))}
    assert set(PAGES) - linked == {README}


def test_the_pages_that_the_code_names_exist():
    folders = ("benchmarks", "csrc", "deploy", "examples", "src", "tests", "tools")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    sources = [file for file in files if "__pycache__" not in file.parts]
    named = {page.decode() for file in sources for page in re.findall(rb"docs/[\w-]+\.md", file.read_bytes())}
    assert "docs/agents.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []
