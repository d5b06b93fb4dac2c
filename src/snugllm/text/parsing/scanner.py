"""A scanner lets code read text that arrives in pieces as if it had all of it.

A reader is a generator that yields when it needs more text. What it reads never depends on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

# These stand for the last character of a marker that came as a token. No decoded text has a lone surrogate.
_TOKEN_BRACKET = "\udffe"
_TOKEN_BAR = "\udffd"
_SPACE = re.compile(r"\s*")
_MOST_PASSES = 6  # A Lookahead reads a text about this many times at most.


def as_token(marker: str) -> str:
    """Spell a marker that came as the vocabulary's own token, in a way that no plain tokens can."""
    if marker.endswith("｜"):
        return marker[:-1] + _TOKEN_BAR
    return marker.removesuffix(">") + _TOKEN_BRACKET


def as_text(text: str) -> str:
    """Undo `as_token`. The length stays the same."""
    return text.replace(_TOKEN_BRACKET, ">").replace(_TOKEN_BAR, "｜")


def ignore(text: str) -> None:
    """Be the sink of text that nobody needs."""


class Scanner:
    """A scanner holds the text that has come so far, and a position in it to which readers may return.

    A marker that is among `tokens` is recognised only where it was fed `as_token`. All that is taken is plain.
    """

    def __init__(self, tokens: frozenset[str] = frozenset()) -> None:
        self.ended = False
        self.cut_off = False  # The text ended before its writer had finished.
        self.ran_out = False  # A reader met the end where more text could have mattered. Clear it to find out.
        self._tokens = tokens
        self._text = ""
        self._at = 0
        self._offset = 0  # the position at which `_text` starts
        self._earlier: list[str] = []  # the text before that, as far back as a reader may return
        self._open_attempts = 0

    @property
    def position(self) -> int:
        return self._offset + self._at

    def spell(self, text: str) -> str:
        """Return a text that holds markers as it is fed. A word that is just one marker needs none of this."""
        for marker in self._tokens:
            text = text.replace(marker, as_token(marker))
        return text

    def feed(self, text: str) -> None:
        if self._open_attempts:
            self._earlier.append(self._text[: self._at])
        elif self._earlier:
            self._earlier.clear()
        self._offset += self._at
        self._text = self._text[self._at :] + text
        self._at = 0

    def withdraw(self) -> str:
        """Take back the unread text, as it was fed."""
        unread = self._text[self._at :]
        self._text = self._text[: self._at]
        return unread

    def end(self, *, cut_off: bool) -> None:
        """Mark the end of the text, after which no reader waits."""
        self.ended = True
        self.cut_off = cut_off

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        return as_text(taken)

    def take_to(self, position: int) -> str:
        """Take the text before a position that was reached while looking ahead."""
        return self.take(position - self.position)

    def look_to(self, position: int) -> str:
        """Return what `take_to` would, and leave it unread."""
        return as_text(self._text[self._at : position - self._offset])

    def until(self, markers: tuple[str, ...], sink: Sink, *, unsure: Sink | None = None) -> Reading[str | None]:
        """Pass on the text before the next marker, and say which that is. The marker is not taken.

        No marker may begin with another. If the text is cut off in what may be the start of a marker, that goes to
        `unsure`, where one is given.
        """
        pattern = _whole_or_begun(markers, self._tokens)
        while True:
            found = pattern.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            text = self.take(end - self._at)
            if text:
                sink(text)
            if found and found["whole"]:
                return as_text(found["whole"])
            if self.ended:
                self.ran_out = True
                rest = self.take(len(self._text))
                if unsure and self.cut_off:
                    unsure(rest)
                else:
                    sink(rest)
                return None
            yield

    def run(self, characters: re.Pattern[str], most: int = 2**62) -> Reading[str]:
        """Take a run of characters. The pattern is one class with a star."""
        parts = []
        while True:
            found = characters.match(self._text, self._at, self._at + most)
            length = len(found[0]) if found else 0
            parts.append(self.take(length))
            most -= length
            if self._at < len(self._text) or not most:
                return "".join(parts)
            if self.ended:
                self.ran_out = True
                return "".join(parts)
            yield

    @property
    def is_unfinished(self) -> bool:
        """This says whether a reader has run out in a text that was cut off."""
        return self.cut_off and self.ran_out

    def drop_unfinished(self) -> bool:
        """Drop the rest of the text if it `is_unfinished`, and say whether it is."""
        if self.is_unfinished:
            self._at = len(self._text)
        return self.is_unfinished

    def ends_turn(self) -> Reading[bool]:
        """Say whether the model ended its answer here, but for white space."""
        return not (yield from self.peek_past_space()) and not self.cut_off

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def peek(self) -> Reading[str]:
        """Return the next character, or nothing at the end."""
        while self._at == len(self._text):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return as_text(self._text[self._at])

    def peek_past_space(self) -> Reading[str]:
        """Return the next character that is not white space, or nothing at the end."""
        start = self._open_attempt()
        yield from self.space()
        character = yield from self.peek()
        self._close_attempt(return_to=start)
        return character

    def sees(self, word: str) -> Reading[bool]:
        """Say whether the word comes next, and leave it unread."""
        word = _spelt(word, self._tokens)
        while not self._text.startswith(word, self._at):
            if not word.startswith(self._text[self._at : self._at + len(word)]):
                return False
            if self.ended:
                self.ran_out = True
                return False
            yield
        return True

    def accept(self, word: str) -> Reading[bool]:
        """Take the word, if it comes next."""
        is_next = yield from self.sees(word)
        if is_next:
            self.take(len(word))
        return is_next

    def skip(self, *words: str) -> Reading[bool]:
        """Take each word that is there, with the white space before it. Say whether any was."""
        any_seen = False
        for word in words:
            start = self._open_attempt()
            yield from self.space()
            is_seen = yield from self.accept(word)
            self._close_attempt(return_to=self.position if is_seen else start)
            any_seen |= is_seen
        return any_seen

    def attempt(self, reading: Reading[T]) -> Reading[T]:
        """Run a reader, and put back what it took unless its result is true."""
        start = self._open_attempt()
        result = yield from reading
        self._close_attempt(return_to=self.position if result else start)
        return result

    def ahead(self, reading: Reading[T]) -> Reading[T]:
        """Run a reader, and put back what it took."""
        start = self._open_attempt()
        result = yield from reading
        self._close_attempt(return_to=start)
        return result

    def _open_attempt(self) -> int:
        self._open_attempts += 1
        return self.position

    def _close_attempt(self, *, return_to: int) -> None:
        self._open_attempts -= 1
        if return_to < self._offset:
            parts = [self._text]
            while return_to < self._offset:
                parts.append(self._earlier.pop())
                self._offset -= len(parts[-1])
            self._text = "".join(reversed(parts))
        self._at = return_to - self._offset


class Lookahead:
    """A lookahead runs readers that may go far, and declines once they have read the text too many times over.

    A model that repeats a marker without end therefore costs linear time.
    """

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._furthest = 0
        self._spent = 0

    def __call__(self, reading: Reading[T]) -> Reading[T | None]:
        """Run a reader, and put back what it took. The result is None if it was declined."""
        self._furthest = max(self._furthest, self._scanner.position)
        if self._spent > _MOST_PASSES * self._furthest:
            return None
        return (yield from self._scanner.ahead(self._metered(reading)))

    def _metered(self, reading: Reading[T]) -> Reading[T]:
        start = self._scanner.position
        result = yield from reading
        self._spent += self._scanner.position - start
        self._furthest = max(self._furthest, self._scanner.position)
        return result


def _spelt(word: str, tokens: frozenset[str]) -> str:
    """Return a word as it is fed. It may have a line break before its marker."""
    return as_token(word) if word.lstrip("\n") in tokens else word


@cache
def _whole_or_begun(markers: tuple[str, ...], tokens: frozenset[str]) -> re.Pattern[str]:
    """Return a pattern that matches a marker, or the start of one at the end of the text."""
    spelt = [_spelt(marker, tokens) for marker in markers]
    whole = _any_of(spelt)
    begun = _any_of({marker[:end] for marker in spelt for end in range(1, len(marker))})
    firsts = _any_of({marker[0] for marker in spelt})  # Most characters are spared the lists.
    return re.compile(rf"(?={firsts})(?:(?P<whole>{whole})|(?:{begun})\Z)")


def _any_of(texts: Iterable[str]) -> str:
    """Return a pattern for any of the texts. If there are none, it matches nothing."""
    return "|".join(re.escape(text) for text in texts) or "(?!)"
