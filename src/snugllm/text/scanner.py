"""Reading text that arrives in pieces, with code that looks as if it had all of it.

A reader is a generator that yields when it needs more text. What it reads never depends on how the text was cut,
and each character is looked at a bounded number of times.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_JSON_MARKS = tuple('"{}[],<`')


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.cut_off = False  # the text ended before its writer had finished
        self.tape: list[str] | None = None  # While this is a list, it gets all that is taken.
        self._text, self._at = "", 0

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, *, cut_off: bool) -> None:
        """From now on, no reader waits."""
        self.ended, self.cut_off = True, cut_off
        if cut_off:  # All that waits here is the start of a marker or of an escape.
            self._at = len(self._text)

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        if self.tape is not None:
            self.tape.append(taken)
        return taken

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Pass on the text before the next marker, and say which that is. The marker is not taken."""
        pattern = _whole_or_begun(markers)
        while True:
            found = pattern.search(self._text, self._at)
            if text := self.take((found.start() if found else len(self._text)) - self._at):
                sink(text)
            if found and found["whole"]:
                return found["whole"]
            if self.ended:
                sink(self.take(len(self._text)))
                return None
            yield

    def collect(self, markers: tuple[str, ...]) -> Reading[str]:
        parts: list[str] = []
        yield from self.until(markers, parts.append)
        return "".join(parts)

    def space(self) -> Reading[str]:
        parts = []
        while True:
            found = _SPACE.match(self._text, self._at)
            parts.append(self.take(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def peek(self) -> Reading[str]:
        """The next character after any white space, or nothing at the end."""
        yield from self.space()
        return self._text[self._at : self._at + 1]

    def sees(self, word: str) -> Reading[bool]:
        while not self._text.startswith(word, self._at):
            if self.ended or not word.startswith(self._text[self._at : self._at + len(word)]):
                return False
            yield
        return True

    def skip(self, *words: str) -> Reading[bool]:
        """Take each word that is there, and the white space before it. True if any was."""
        any_seen = False
        for word in words:
            yield from self.space()
            if (yield from self.sees(word)):
                self.take(len(word))
                any_seen = True
        return any_seen

    def json(self, sink: Sink) -> Reading[None]:
        """Pass on one JSON value. A marker or a fence outside its strings ends it, whatever is still open."""
        depth = 0
        yield from self.space()
        while mark := (yield from self.until(_JSON_MARKS, sink)):
            if mark in "<`" or (depth == 0 and mark in ",]}"):
                return
            sink(self.take(1))
            if mark == '"':
                yield from self._rest_of_string(sink)
            depth += (mark in "[{") - (mark in "]}")
            if depth == 0:
                return

    def collect_json(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.json(parts.append)
        return "".join(parts)

    def _rest_of_string(self, sink: Sink) -> Reading[None]:
        while (yield from self.until(('"', "\\"), sink)) == "\\":
            while self._at + 2 > len(self._text) and not self.ended:
                yield
            sink(self.take(2))
        sink(self.take(1))


@cache
def _whole_or_begun(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, or the start of one at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    begun = "|".join({re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}) or "(?!)"
    firsts = "|".join({re.escape(marker[0]) for marker in markers})  # This spares most characters the long lists.
    return re.compile(rf"(?={firsts})(?:(?P<whole>{whole})|(?:{begun})\Z)")
