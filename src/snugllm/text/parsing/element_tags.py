"""This module reads one tag of a syntax of elements."""

import re
from typing import NamedTuple

from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.parsing.scanner import Reading, Scanner

_WORD = re.compile(r"\w*")
_LONGEST_WORD = 64
_MOST_ATTRIBUTES = 8
_QUOTE = re.compile("[\"']*")
_VALUES = {'"': re.compile('[^"]*'), "'": re.compile("[^']*"), "": re.compile(r"[^\s<>/]*")}  # by their quote


class Tag(NamedTuple):
    name: str
    attributes: dict[str, str]
    end: int  # the position after it
    is_opening: bool
    is_closing: bool  # A tag such as `<name/>` is both.

    def opens(self, *names: str) -> bool:
        return self.is_opening and self.name in names

    def closes(self, *names: str) -> bool:
        return not self.is_opening and self.name in names


class TagReader:
    """This reads tags. Where the vocabulary has tokens for their markers, a spelling in plain tokens is no tag."""

    def __init__(self, scanner: Scanner, syntax: ElementSyntax) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self.start = scanner.spell(syntax.start)
        self.end = scanner.spell(syntax.end)
        self._finish = scanner.spell(syntax.finish)

    def peek(self) -> Reading[Tag | None]:
        """Return the tag that follows any white space, and leave both unread."""
        return self._scanner.ahead(self.read())

    def read(self) -> Reading[Tag | None]:
        """Take white space and a tag. The caller puts the text back if there is none."""
        scanner = self._scanner
        scanner.ran_out = False
        is_opening = yield from scanner.skip(self.start)
        if not is_opening and not (yield from scanner.skip(self.end)):
            return None
        name = yield from self._word()
        attributes: dict[str, str] = {}
        for _ in range(_MOST_ATTRIBUTES):
            is_empty = is_opening and (yield from scanner.skip("/"))
            if (yield from scanner.skip(self._finish)):
                is_closing = is_empty or not is_opening
                return Tag(name, attributes, scanner.position, is_opening=is_opening, is_closing=is_closing)
            key = yield from self._word()
            value = (yield from self._value()) if key else None
            if value is None:
                return None
            attributes[key] = value
        return None

    def _word(self) -> Reading[str]:
        yield from self._scanner.space()
        return (yield from self._scanner.run(_WORD, most=_LONGEST_WORD))

    def _value(self) -> Reading[str | None]:
        """Read an attribute's value, around which models also write single quotes, or none."""
        scanner = self._scanner
        if not (yield from scanner.accept("=")):
            return None
        quote = yield from scanner.run(_QUOTE, most=1)
        value = yield from scanner.run(_VALUES[quote])
        return self._syntax.unescape(value) if (yield from scanner.accept(quote)) else None
