"""Text is mended of what pasting does to it, and tree-sitter parses it."""

import re
from collections.abc import Iterable

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from snugllm.compat.launches.words import unresolved
from snugllm.spec.errors import BadInputError

# What web pages and word processors make of quotes and hyphens.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2212\u2013\u2014", "''\"\"-----")
_INVISIBLE = str.maketrans("", "", "\u200b\ufeff\x1a")
_COMMENT = r"(?<![^\s;(]) \#[^\n]*"
_HERE_DOCUMENT = r"""(?<!<)<<-?[ ]*['"\\]?(?P<end>[A-Za-z_]\w*)['"]?(?s:.*?)(?:^[^\S\n]*(?P=end)$|\Z)"""
_LITERAL = rf"""\$'(?:\\.|[^'\\])*' | '[^']*' | "(?:\\(?s:.)|[^"\\])*" | {_COMMENT} | {_HERE_DOCUMENT}"""
_TYPESET = re.compile(
    rf"""(?P<literal>{_LITERAL} | \\[!-~])
    | (?P<long_dash>(?<!\S)[\u2013\u2014](?=[A-Za-z]))
    | (?P<space>[^\S\n])
    | [^\x00-\x7f]""",
    re.VERBOSE | re.MULTILINE,
)
_MENDED = re.compile(
    rf"""(?P<literal>{_LITERAL})
    | (?P<blank>^[ ]*(?:\$(?=[ ])|>(?=[ ]+-))  # a terminal's prompts
        | \\(?=[ ]+[#-]|\s*\Z)  # a backslash that has lost its line's end
        | `[ ]*\#[^`\n]*`)  # a comment among continued lines
    | (?P<joint>(?<=\S)\\\n(?![\s-]))
    | (?P<placeholder><[A-Za-z][\w .:/-]{{0,80}}(?<![ \d])>)
    | (?<=\w)\\[ ] | \\/  # tree-sitter reads these escapes better as they are
    | \\(?P<escaped>.)
    | \$(?P<variable>[A-Za-z_][A-Za-z0-9_]*|[0-9])
    | (?P<unclosed>['"])""",
    re.VERBOSE | re.MULTILINE,
)
_BASH = Language(tree_sitter_bash.language())


def parse(text: str) -> Node:
    lines = re.split(r"\r\n?|\n", text.translate(_INVISIBLE))
    text = _TYPESET.sub(_as_typed, "\n".join(map(_without_harmful_end, lines)))
    root = parse_exactly(_MENDED.sub(_mended, text) + "\n")
    if root.has_error:
        _require_closed_quotes(text)
    return root


def parse_exactly(text: str) -> Node:
    return Parser(_BASH).parse(text.encode(errors="surrogateescape")).root_node


def source(node: Node, start: int | None = None, end: int | None = None) -> str:
    """Return a node's text, or that between two of its bytes."""
    return (node.text or b"")[start:end].decode(errors="replace")


def line_of(node: Node) -> int:
    row, _ = node.start_point
    return row + 1


def adjacent(nodes: Iterable[Node]) -> list[list[Node]]:
    """Group the nodes that make one word."""
    words: list[list[Node]] = []
    for node in nodes:
        if node.type == "comment":
            continue
        if words and words[-1][-1].end_byte == node.start_byte:
            words[-1].append(node)
        else:
            words.append([node])
    return words


def require_parsed(node: Node) -> None:
    """Refuse a statement that is broken. The text may hold a key, so the message gives a place and quotes nothing."""
    for each in (node, *node.children):
        if each.is_error or each.is_missing:
            raise BadInputError(
                f"--from-command cannot read line {line_of(each)} as shell. "
                "Look for an unclosed bracket or block there, or give only the launch line."
            )


def _without_harmful_end(line: str) -> str:
    """A space after a backslash, or after the word that ends a here-document, would undo it."""
    stripped = line.rstrip()
    return stripped if stripped.endswith("\\") or stripped.lstrip().isidentifier() else line


def _as_typed(found: re.Match[str]) -> str:
    if found["literal"]:
        return found[0]
    if found["long_dash"]:
        return "--"
    return " " if found["space"] else found[0].translate(_TYPOGRAPHY)


def _mended(found: re.Match[str]) -> str:
    """Variables get braces, and escapes become quotes, since tree-sitter ends some words early without them."""
    if found["blank"]:
        return " "
    if found["joint"]:
        return ""
    if found["placeholder"]:
        return unresolved("a placeholder in angle brackets")
    if found["escaped"]:
        return '"\'"' if found["escaped"] == "'" else f"'{found['escaped']}'"
    return f"${{{found['variable']}}}" if found["variable"] else found[0]


def _require_closed_quotes(text: str) -> None:
    for found in _MENDED.finditer(text):
        if found["unclosed"]:
            row = text.count("\n", 0, found.start()) + 1
            column = found.start() - text.rfind("\n", 0, found.start())
            raise BadInputError(f"--from-command has an unclosed quote: the {found[0]} at line {row}, column {column}.")
