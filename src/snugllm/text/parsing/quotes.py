"""This module follows Markdown's code fences and code spans, in which a marker is only an example."""

import re
from dataclasses import dataclass, field, replace
from typing import Self

_OPENING = re.compile(r"(?:[\s>]|[-*+]\s|\d{1,9}[.)]\s)*+(?P<run>```+|~~~+)")  # also in a list or a block quote
_CLOSING = re.compile(r"[\s>]*+(?P<run>```++|~~~++)(?P<rest>[^`]*)")
# Models may go on with a sentence after a closing fence. But a word that touches the fence names a language.
_SENTENCE = re.compile(r"\s*$|\s|[.,;:!?)\]*\"'…—。]|\w+[.,;:!?…。](?:\s|$)")
_ONE_WORD = re.compile(r"\s+\w[\w+#-]*\s*")  # It may be either.
_BACKTICKS = re.compile("`+")
_LANGUAGE = re.compile(r"[\w+#-]*\s*")
_MOST_INDENT = 3  # A closing fence may stand this much further in than the opening one.


@dataclass
class Quotes:
    """This tracks whether the text so far ends in a fence or a span. A span lasts to the end of its line at most.

    Ask about the state only where no run of backticks is cut in two.
    """

    _has_closed: bool = False  # A quote has been closed since `branch` made this one.
    _may_have_closed: bool = False  # Since then, a line has come that either closes the fence or opens an inner one.
    _run: str = ""  # the backticks or tildes that opened the present one
    _column: int = 0  # where they stood
    _is_fence: bool = False
    _may_be_fence: bool = False  # The span becomes a fence if it is still open when its line ends.
    _is_line_start: bool = True
    _unread: list[str] = field(default_factory=list)  # of the present line

    def write(self, text: str) -> None:
        if "\n" in text:
            *lines, text = text.split("\n")
            for line in lines:
                self._unread.append(line)
                self._end_line()
        self._unread.append(text)

    def opened_by(self) -> str:
        """Return the run that opened the quote in which the text now stands, or nothing."""
        self._read(ends_line=False)
        return self._run

    def has_closed(self) -> bool:
        """Say whether the quote that was open at `branch` has been closed."""
        self._read(ends_line=False)
        return self._has_closed

    def may_have_closed(self) -> bool:
        """Say whether a fence and one word have come since `branch`. They close the quote if nothing else does."""
        self._read(ends_line=False)
        return self._may_have_closed

    def is_still_open(self) -> bool:
        """Say whether the quote that was open at `branch` has neither been closed nor ended with its line."""
        return not self.has_closed() and bool(self._run)

    def start_line(self) -> None:
        """Go on as at the start of a line. A fence may open or close straight after a call or the reasoning."""
        self._read(ends_line=False)
        self._is_line_start = True

    def forget(self) -> None:
        """Drop the open quote, which has turned out to quote nothing."""
        self._run = ""
        self._is_fence = False

    def branch(self) -> Self:
        """Return a copy with which to look ahead."""
        self._read(ends_line=False)
        return replace(self, _has_closed=False, _may_have_closed=False, _unread=[])

    def _end_line(self) -> None:
        self._read(ends_line=True)
        self._is_line_start = True
        if self._run and not self._is_fence:
            self._is_fence = self._may_be_fence
            if not self._is_fence:
                self._run = ""

    def _read(self, *, ends_line: bool) -> None:
        text = "".join(self._unread)
        self._unread.clear()
        if not text:
            return
        if self._is_fence:
            self._read_in_fence(text)
        elif "`" in text or "~" in text:
            self._read_in_prose(text, ends_line=ends_line)
        self._is_line_start = False

    def _read_in_fence(self, text: str) -> None:
        closing = _CLOSING.fullmatch(text) if self._is_line_start else None
        if not closing or not closing["run"].startswith(self._run):
            return
        if closing.start("run") > self._column + _MOST_INDENT:
            return
        if _ONE_WORD.fullmatch(closing["rest"]):
            self._may_have_closed = True
        elif _SENTENCE.match(closing["rest"]):
            self._close()

    def _read_in_prose(self, text: str, *, ends_line: bool) -> None:
        opening = _OPENING.match(text) if self._is_line_start and not self._run else None
        if opening and opening["run"].startswith("~"):
            self._run = opening["run"]
            self._column = opening.start("run")
            self._is_fence = True
            return
        for run in _BACKTICKS.finditer(text):
            if run[0] == self._run:
                self._close()
            elif not self._run:
                # Models also open a fence at the end of a sentence.
                is_last = ends_line and len(run[0]) >= 3 and _LANGUAGE.fullmatch(text, run.end())
                is_first = opening and opening.start("run") == run.start()
                self._run = run[0]
                self._column = run.start()
                self._may_be_fence = bool(is_first or is_last)

    def _close(self) -> None:
        self._has_closed = True
        self.forget()
