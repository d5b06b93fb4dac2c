"""The parser splits an answer into reasoning, content and tool calls as it comes. Whole replies take the same path."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence

from snugllm.text.parsing.scanner import Reading, Scanner, Sink, as_text, ignore
from snugllm.text.parsing.stops import StopFilter
from snugllm.text.pieces import Kind, Piece, merged
from snugllm.text.tools import ToolUse


class Parser(ABC):
    """A parser reads one answer. It also looks for stop strings, since only it knows where the reasoning is over."""

    def __init__(self, tools: ToolUse, *, verbatim: bool, tokens: frozenset[str], stops: Sequence[str]) -> None:
        """Content is `verbatim` if it obeys a grammar. A marker among `tokens` counts only when pushed `as_token`."""
        self.stops = StopFilter(stops)
        self.is_full = False  # The model began a call more than it may, so the answer should end here.
        self._tools = tools
        self._verbatim = verbatim
        self._has_grammar = verbatim or tools.needs_grammar
        self._scanner = Scanner(tokens)
        self._pieces: list[Piece] = []
        self._unparsed: list[str] = []
        self._call_count = 0
        self._are_calls_whole = True
        self._is_answering = False
        self._reading = self._read()

    @property
    def has_whole_calls(self) -> bool:
        return self._call_count > 0 and self._are_calls_whole

    def push(self, text: str) -> list[Piece]:
        """Read more of the answer, and return the pieces that have become certain."""
        if self._is_answering:
            self._feed_answer(text)
        else:
            self._scanner.feed(text)
        next(self._reading, None)
        pieces = self._pieces
        self._pieces = []
        return merged(pieces) if len(pieces) > 1 else pieces

    def finish(self, *, cut_off: bool) -> list[Piece]:
        """Return the last pieces. An answer is `cut_off` unless the model ended it."""
        if self._scanner.ended:
            return []
        self._scanner.end(cut_off=cut_off)
        return self.push("")

    def expect_closer(self) -> None:  # noqa: B027  (Only tags can be quoted.)
        """Take the next closer for the end of the reasoning, even in a quote, since the engine may have written it."""

    def take_text(self) -> str:
        """Return the text, markers and all, that has newly been found to come before any stop string."""
        text = "".join(self._unparsed)
        self._unparsed.clear()
        return text

    @abstractmethod
    def _read(self) -> Reading[None]:
        """Read the whole answer. What is taken before `_begin_answer` must be added to `_unparsed`."""

    def _begin_answer(self) -> None:
        """Look for stop strings from here on."""
        self._is_answering = True
        self._feed_answer(self._scanner.withdraw())

    def _feed_answer(self, text: str) -> None:
        text = self.stops.push(text)
        if self._scanner.ended:
            text += self.stops.flush()
        self._unparsed.append(as_text(text))
        self._scanner.feed(text)
        if self.stops.found:
            self._scanner.end(cut_off=True)

    def _answer_with(self, thoughts: Sequence[str], sink: Sink) -> None:
        """If the model has finished without closing its reasoning, then that was its answer."""
        if not self._scanner.cut_off:
            sink(self.stops.push("".join(thoughts)) + self.stops.flush())

    def _end_calls(self, *, are_whole: bool) -> None:
        """Note whether some calls were whole. One more than the model may make does not count."""
        self._are_calls_whole &= are_whole or self.is_full

    def _begin_call(self, name: str) -> Sink:
        index = self._call_count
        if index == self._tools.most_calls:
            self.is_full = True
            return ignore
        self._pieces.append(Piece("call", text=name, call=index, call_id=self._call_id(name, index)))
        self._call_count += 1
        return self._writer("arguments", index)

    def _call_id(self, name: str, index: int) -> str:
        return f"call_{secrets.token_hex(12)}"

    def _writer(self, kind: Kind, call: int = 0) -> Sink:
        def write(text: str) -> None:
            if text and not self.is_full:
                self._pieces.append(Piece(kind, text, call))

        return write
