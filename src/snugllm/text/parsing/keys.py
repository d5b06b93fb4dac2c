"""Where values are bare, each argument begins with a key between markers. This module reads it."""

import re
from typing import NamedTuple

from snugllm.text.dialects.markup import ToolSyntax, words
from snugllm.text.parsing.scanner import Reading, Scanner
from snugllm.text.tools import FunctionTool

_LONGEST_KEY = 1024
_WORD = re.compile(r"[^\s<>]*")
_QUOTES = re.compile("[\"']*")


class Key(NamedTuple):
    name: str
    is_exact: bool  # No marker around it is missing or doubled.


class KeyReader:
    """This reads the keys of one call. A slip is forgiven only around a key that the call still lacks."""

    def __init__(self, scanner: Scanner, syntax: ToolSyntax, tool: FunctionTool | None) -> None:
        assert syntax.argument
        self.given: set[str] = set()
        self._scanner = scanner
        self._syntax = syntax
        self._listed = tool.properties if tool else {}
        self._opener = words(syntax.argument.head)[0]
        self._after_key = syntax.argument.middle[0]
        self._middle = words(syntax.argument.middle)
        self._is_spaced = "\n" in syntax.argument.middle
        self._is_padded = syntax.argument.middle.endswith("\n")
        self._characters = re.compile(r"[^<>\n]*" if self._middle[0] == ">" else r"[^<\n]*")

    def lacks(self, key: str) -> bool:
        """Say whether the tool lists this key, and the call has not given it yet."""
        return key in self._listed and key not in self.given

    def is_foreign(self, key: str) -> bool:
        """Say whether the tool lists its keys, and has no more use for this one."""
        return bool(self._listed) and not self.lacks(key)

    def read(self) -> Reading[Key | None]:
        """Read up to the start of the value. The caller puts the text back if there is no key."""
        scanner = self._scanner
        scanner.ran_out = False
        openers = yield from self._count(self._opener)
        if openers:
            name = yield from self._name(self._characters)
        elif self._listed:
            yield from scanner.space()
            name = yield from self._name(_WORD)
        else:
            return None
        counts = [openers]  # of each marker around the key
        for word in self._middle:
            counts.append((yield from self._count(word)))
        is_exact = all(count == 1 for count in counts)
        if not is_exact and (counts.count(0) > 1 or not self.lacks(name)):
            return None
        if not is_exact and scanner.is_unfinished:
            return None
        # The line break that the syntax puts before a value is not part of it. Any more white space is.
        if self._is_padded or (self._is_spaced and not counts[-1]):
            yield from scanner.accept("\n")
        return Key(name, is_exact)

    def _name(self, characters: re.Pattern[str]) -> Reading[str]:
        scanner = self._scanner
        yield from take_quote(scanner, self._syntax)
        written = yield from scanner.ahead(scanner.run(characters, most=_LONGEST_KEY))
        name = written
        if self._syntax.quotes_names and written.endswith(('"', "'")):
            name = written[:-1]
        if name in self._listed:
            scanner.take(len(written))
            return name
        for key in self._listed:  # A schema may list a key that holds brackets or white space.
            if key.startswith(name) and (yield from scanner.sees(key + self._after_key)):
                scanner.take(len(key))
                yield from take_quote(scanner, self._syntax)
                return key
        scanner.take(len(written))
        return name.strip()

    def _count(self, word: str) -> Reading[int]:
        """Take a word, and any repeats of it unless those could be the start of the value."""
        count = 0
        while (yield from self._scanner.skip(word)):
            count += 1
            if word == self._middle[-1] or count > 1:
                break
        return count


def take_quote(scanner: Scanner, syntax: ToolSyntax) -> Reading[str]:
    """Take the quote beside a name, where the syntax has one. Models also write a single quote, or none."""
    if not syntax.quotes_names:
        return ""
    return (yield from scanner.run(_QUOTES, most=1))
