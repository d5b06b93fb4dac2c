"""A stop string ends streamed text, and no part of it is shown unless the request asks for that."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache

from snugllm.text.parsing.scanner import as_text


class StopFilter:
    """A filter holds back what may grow into a stop string.

    Each character costs about two binary searches, however many stop strings nearly match.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self.shows_stop = False
        self.may_stop = True  # Otherwise a stop string that ends in the next text is passed on.
        self._index = _index_of(tuple(stops)) if stops else None
        self._held = ""  # the longest ending of the text that could grow into a stop string

    def push(self, text: str) -> str:
        """Return the text that is now known to come before any stop string."""
        if self._index is None:
            return text
        if self.found:
            return ""
        searched = len(self._held)
        text = self._held + text
        plain = as_text(text)
        match = self._index.first_match(plain, after=searched) if self.may_stop else None
        if match:
            start, self.found = match
            if self.shows_stop:
                start += len(self.found)
            self._held = ""
        else:
            start = self._index.start_of_partial_match(plain)
            self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class _Index:
    """An index holds stop strings sorted by their beginnings and by their endings."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, stops))
        self._first_character = _any_of({stop[0] for stop in stops})
        self._last_character = _any_of({stop[-1] for stop in stops})
        # A string that ends in another is left out, so that only its neighbour in this order can match a text.
        self._reversed: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not self._reversed or not backwards.startswith(self._reversed[-1]):
                self._reversed.append(backwards)

    def first_match(self, text: str, *, after: int) -> tuple[int, str] | None:
        """Return a stop string and its start. The first to end wins, however the text was cut, and then the longest."""
        for last in self._last_character.finditer(text, after):
            end = last.end()
            backwards = text[max(0, end - self._longest) : end][::-1]
            place = bisect_right(self._reversed, backwards)
            if place and backwards.startswith(self._reversed[place - 1]):
                matching = [stop for stop in self._stops if text.endswith(stop, 0, end)]
                longest = max(matching, key=len)
                return end - len(longest), longest
        return None

    def start_of_partial_match(self, text: str) -> int:
        """Return where the longest ending of the text that could grow into a stop string begins."""
        for first in self._first_character.finditer(text, max(0, len(text) - self._longest)):
            ending = text[first.start() :]
            place = bisect_left(self._stops, ending)
            if place < len(self._stops) and self._stops[place].startswith(ending):
                return first.start()
        return len(text)


_index_of = lru_cache(maxsize=16)(_Index)  # All the answers of a request share one.


def _any_of(characters: set[str]) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(''.join(sorted(characters)))}]")
