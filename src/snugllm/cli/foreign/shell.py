"""Pasted text is split into commands and words as by a shell, but nothing is run or expanded."""

import re
from typing import NamedTuple

from snugllm.spec.errors import BadInputError

# What web pages and word processors make of quotes and hyphens.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2212\u2013\u2014", "''\"\"-----", "\u200b\ufeff")
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014](?=[A-Za-z])")


_EXPANSION = r"\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}|\$[\w@*]+|`[^`]*`"
# A placeholder such as <port> is no shell syntax, but it too stands for a value that we do not have.
_PIECE = re.compile(
    rf"""'(?P<single>[^']*)'
    | "(?P<double>(?:\\.|[^"\\])*)"
    | (?P<expansion>{_EXPANSION}|<[A-Za-z][\w .:/-]*(?<![ \d])>)
    | \\\n(?![\s-])
    | \\(?P<escaped>[^\n])
    | (?P<plain>[^\s'"`\\;&|<>])""",
    re.VERBOSE | re.DOTALL,
)
_BETWEEN_WORDS = re.compile(
    r"""[^\S\n] | \#[^\n]* | \\(?:[^\S\n]*\n|\s|\Z) | \$(?=\s)
    | (?P<redirection>[\d&]?>+&?|<+(?=[\s/]))
    | (?P<end>[\n;&|])""",
    re.VERBOSE,
)


class Word(NamedTuple):
    text: str
    known: bool = True  # False if only a shell could say what it stands for


def split_commands(text: str) -> list[list[Word]]:
    text = _LONG_DASH.sub("--", text).translate(_TYPOGRAPHY)
    text = re.sub(r"\\[^\S\n]+(?=\n)", r"\\", text.replace("\r\n", "\n"))
    commands: list[list[Word]] = [[]]
    at = 0
    redirected = False
    while at < len(text):
        between = _BETWEEN_WORDS.match(text, at)
        if between:
            at = between.end()
            if between["redirection"]:
                redirected = True
            if between["end"]:
                commands.append([])
            continue
        word, at = _word(text, at)
        if word.text.startswith("-") or not redirected:  # Before a flag, > is a terminal's second prompt.
            commands[-1].append(word)
        redirected = False
    return _rejoined(commands)


def _word(text: str, start: int) -> tuple[Word, int]:
    """Return the word at `start`, and where it ends."""
    at = start
    pieces = []
    known = True
    while piece := _PIECE.match(text, at):
        at = piece.end()
        body = piece[piece.lastgroup] if piece.lastgroup else ""
        if piece["expansion"] or (piece["double"] and re.search(rf"(?<!\\)(?:{_EXPANSION})", body)):
            known = False
        if piece["double"]:
            body = re.sub(r'\\(?:\n|([$`"\\]))', r"\1", body)
        pieces.append(body)
    if at == start:
        # The text may hold a key, so the message gives a place and does not quote it.
        row = text.count("\n", 0, at) + 1
        column = at - text.rfind("\n", 0, at)
        kind = "quote" if text[at] in "'\"`" else "bracket"
        raise BadInputError(f"--from-command has an unclosed {kind}: the {text[at]} at line {row}, column {column}.")
    return Word("".join(pieces), known), at


def _rejoined(commands: list[list[Word]]) -> list[list[Word]]:
    """Join a line that starts with a flag to the one before. It has lost a backslash, or follows a comment."""
    joined: list[list[Word]] = []
    for words in commands:
        if not words:
            continue
        if joined and words[0].text.startswith("-"):
            joined[-1] += words
        else:
            joined.append(words)
    return joined
