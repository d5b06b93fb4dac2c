"""Reasoning and content are read up to the next marker that counts. One in a code fence or span is only an example."""

import re
from typing import Literal, NamedTuple, TypeAlias

from snugllm.text.parsing.calls import ReadsCalls
from snugllm.text.parsing.quotes import Quotes
from snugllm.text.parsing.scanner import Lookahead, Reading, Scanner, Sink, ignore

Ending: TypeAlias = Literal["call", "end of reasoning", "end of text"]

_BACKTICKS = re.compile("`*")
_LINE_START = ""  # It is treated as a marker, since a call that lacks its opener may begin there.


class _Quoted(NamedTuple):
    """Text that has turned out to be quoted goes up to `end`, and leaves Markdown in the state `quotes`."""

    end: int
    quotes: Quotes


class ProseReader:
    """This reader passes text on as it comes. At a quoted marker, it waits to see whether the quote is closed."""

    def __init__(self, scanner: Scanner, calls: ReadsCalls | None, *, think_end: str, quotes_think_end: bool) -> None:
        """`quotes_think_end` is false under a grammar, since the first `think_end` starts the part that it holds."""
        self._scanner = scanner
        self._calls = calls
        self._think_end = think_end
        self.quotes_think_end = quotes_think_end
        self._quotes = Quotes()
        self._lookahead = Lookahead(scanner)

    def read(self, markers: tuple[str, ...], sink: Sink) -> Reading[Ending]:
        """Pass on text, and leave the marker that ends it unread.

        `markers` are those at which a call may begin, a line break if one may begin any line, and `think_end`.
        """
        scanner = self._scanner

        def write(text: str) -> None:
            self._quotes.write(text)
            sink(text)

        self._quotes.start_line()
        marker: str | None = _LINE_START
        while marker is not None:
            if marker == self._think_end:
                quoted = yield from self._quoted_think_end(markers)
            elif (yield from self._begins_call(marker, markers)):
                quoted = yield from self._quoted_call(marker, markers)
                if quoted is None and self._calls and (yield from self._calls.only_shows_syntax()):
                    marker = yield from self._next_marker(marker, markers, write)
                    continue
            else:
                marker = yield from self._next_marker(marker, markers, write)
                continue
            if quoted is None:
                # An answer that was cut off might still have closed the fence that the reasoning left open.
                if not scanner.cut_off:
                    self._quotes = Quotes()
                return "end of reasoning" if marker == self._think_end else "call"
            sink(scanner.take_to(quoted.end))
            self._quotes = quoted.quotes
            marker = _LINE_START
        return "end of text"

    def _next_marker(self, marker: str, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Pass on a marker as text, and all up to the next one."""
        sink(self._scanner.take(len(marker)))
        if marker == "\n":
            return _LINE_START
        return (yield from self._scanner.until(markers, sink))

    def _begins_call(self, marker: str, markers: tuple[str, ...]) -> Reading[bool]:
        if self._calls is None or marker == "\n":
            return False
        if marker == _LINE_START:
            may_begin = "\n" in markers and self._calls.may_begin_line((yield from self._scanner.peek()))
            if not may_begin:
                return False
        return (yield from self._calls.begins())

    def _quoted_call(self, marker: str, markers: tuple[str, ...]) -> Reading[_Quoted | None]:
        if not self._quotes.opened_by():
            return None
        quoted = yield from self._lookahead(self._rest_of_quote(marker, markers))
        if quoted is None:  # The lookahead was declined, and it is safer to run nothing.
            return _Quoted(self._scanner.position + 1, self._quotes)
        if quoted == "never closed":
            self._quotes.forget()
            return None
        return quoted

    def _rest_of_quote(self, first: str, markers: tuple[str, ...]) -> Reading[_Quoted | Literal["never closed"]]:
        """Read from a call to the end of the quote that it stands in, or to the end of the reasoning."""
        scanner = self._scanner
        quotes = self._quotes.branch()
        # A fence in an argument closes nothing. But if more text follows, that call may have been a mere sketch.
        held_fence = False
        may_be_sketch = False
        doubtful_end = None

        def write(text: str) -> None:
            nonlocal may_be_sketch
            quotes.write(text)
            may_be_sketch |= held_fence and bool(text.strip())

        marker: str | None = first
        while marker is not None and quotes.is_still_open():
            if marker == self._think_end:
                return _Quoted(scanner.position, quotes)
            if (yield from self._begins_call(marker, markers)):
                end, holds_fence = yield from self._extent_of_calls(quotes)
                if end > scanner.position:
                    scanner.take_to(end)
                    quotes.start_line()
                    held_fence |= holds_fence
                    marker = _LINE_START
            marker = yield from self._next_marker(marker, (*markers, "\n"), write)
            if doubtful_end is None and quotes.may_have_closed():
                doubtful_end = _Quoted(scanner.position, Quotes())
        if (quotes.is_still_open() and scanner.cut_off) or quotes.has_closed() or may_be_sketch:
            return _Quoted(scanner.position, quotes)
        return doubtful_end or "never closed"

    def _extent_of_calls(self, quotes: Quotes) -> Reading[tuple[int, bool]]:
        """Return how far the calls here are no Markdown, and whether they hold what would have closed the quote."""
        assert self._calls
        calls = yield from self._calls.rehearse()
        if calls is None or not calls.are_whole:
            return 0, False
        as_markdown = quotes.branch()
        as_markdown.write(self._scanner.look_to(calls.end))
        holds_fence = as_markdown.has_closed()
        if holds_fence and not (calls.are_closed and calls.are_exact):
            return 0, False
        return calls.end, holds_fence

    def _quoted_think_end(self, markers: tuple[str, ...]) -> Reading[_Quoted | None]:
        if not self.quotes_think_end or not self._quotes.opened_by():
            return None
        return (yield from self._lookahead(self._past_think_end(markers)))

    def _past_think_end(self, markers: tuple[str, ...]) -> Reading[_Quoted | None]:
        """Read from the reasoning's closer to the end of its quote.

        The answer's own code could seem to close a quote that the reasoning left open, so another closer must come.
        """
        scanner = self._scanner
        quotes = self._quotes.branch()
        ends_span = yield from scanner.ahead(self._ends_span())
        marker: str | None = self._think_end
        while marker is not None and quotes.is_still_open():
            marker = yield from self._next_marker(marker, (*markers, "\n"), quotes.write)
        if not quotes.has_closed():
            return None
        quoted = _Quoted(scanner.position, quotes)
        if ends_span or (yield from scanner.until((self._think_end,), ignore)) or scanner.cut_off:
            return quoted
        return None

    def _ends_span(self) -> Reading[bool]:
        """Say whether the backtick that closes a span comes straight after the closer, as when it is mentioned."""
        self._scanner.take(len(self._think_end))
        opening = self._quotes.opened_by()
        closing = yield from self._scanner.run(_BACKTICKS)
        return opening == "`" and closing == "`"
