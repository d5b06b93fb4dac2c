"""The manual's pages are parsed as Markdown, for their links, headings, tables and blocks of code."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def parse(page):
    """Return the page's paragraphs, headings, tables and other outermost parts."""
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return SyntaxTreeNode(tokens).children


def find(parts, *types):
    return [node for part in parts for node in part.walk() if node.type in types]


def text_of(part):
    return "".join(node.content for node in find([part], "text", "code_inline"))


def code_in(parts):
    return [node.content for node in find(parts, "code_inline")]


def links(parts):
    return [node.attrs.get("href") or node.attrs["src"] for node in find(parts, "link", "image")]


def anchors(page):
    """Return the headings' anchors, as GitHub makes them."""
    counts = Counter()
    found = []
    for heading in find(parse(page), "heading"):
        slug = re.sub(r"[^\w -]", "", text_of(heading).lower()).replace(" ", "-")
        found.append(f"{slug}-{counts[slug]}" if counts[slug] else slug)
        counts[slug] += 1
    return found


def section(page, title):
    """Return the parts between the heading with this title and the next heading of any level."""
    parts = parse(page)
    starts = [at for at, part in enumerate(parts) if part.type == "heading"]
    (found,) = [parts[start + 1 : end] for start, end in pairwise([*starts, None]) if text_of(parts[start]) == title]
    return found


def rows(parts):
    """Return the cells of each row of the tables, without their headers."""
    return [row.children for row in find(find(parts, "tbody"), "tr")]
