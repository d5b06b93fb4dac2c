"""Splitting an answer into reasoning, content and tool calls as it comes. Whole replies take the same path."""

from dataclasses import dataclass
from typing import Literal

from snugllm.spec.syntaxes import THINK, THINK_END, ToolSyntax
from snugllm.text.calls import CallReader
from snugllm.text.pieces import Kind, Piece, merged
from snugllm.text.scanner import Reading, Scanner, Sink
from snugllm.text.tools import ToolUse

Reasoning = Literal["open", "possible", "closed"]


@dataclass(frozen=True)
class AnswerForm:
    """What may follow a prompt. As it stands, that is plain text."""

    reasoning: Reasoning | None = None  # as the prompt leaves it, for a model that reasons
    syntax: ToolSyntax | None = None
    tools: ToolUse = ToolUse()  # noqa: RUF009  (It is frozen.)
    earlier_calls: int = 0

    @property
    def markers(self) -> tuple[str, ...]:
        return (*((THINK, THINK_END) if self.reasoning else ()), *(self.syntax.markers if self.syntax else ()))


class Parser:
    def __init__(self, form: AnswerForm, *, verbatim: bool = False) -> None:
        """`verbatim` content obeys a grammar, so nothing in it is a stray marker."""
        self._form, self._verbatim = form, verbatim
        self._scanner = scanner = Scanner()
        self._pieces: list[Piece] = []
        self._calls = form.syntax and CallReader(scanner, form.syntax, form.tools, form.earlier_calls, self._emit)
        self._openers = form.syntax.openers if form.syntax else ()
        self._content = _Trimmer(self._writer("content"))
        self._reading = self._read()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    @property
    def is_full(self) -> bool:
        """Whether the answer should end here, with all the calls that it may have."""
        return bool(self._calls and self._calls.overflowed)

    def push(self, text: str) -> list[Piece]:
        self._scanner.feed(text)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return merged(pieces) if len(pieces) > 1 else pieces

    def finish(self, *, cut_off: bool) -> list[Piece]:
        """An answer is `cut_off` unless the model ended it."""
        self._scanner.end(cut_off=cut_off)
        return self.push("")

    def _read(self) -> Reading[None]:
        scanner, reasoning = self._scanner, self._form.reasoning
        if reasoning is None or (reasoning == "closed" and self._verbatim):
            self._content.begun = True
        else:
            space = yield from scanner.space()
            if (yield from scanner.skip(THINK)) or reasoning == "open":
                yield from self._reason()
            elif reasoning == "possible":
                self._content.begun = True
                self._write_content(space)
        markers = self._openers if self._verbatim else self._form.markers
        while marker := (yield from scanner.until(markers, self._write_content)):
            yield from self._take(marker, self._write_content)
        if not self.has_calls:
            self._content.flush()

    def _reason(self) -> Reading[None]:
        thoughts: list[str] = []
        show = self._writer("reasoning")

        def keep(text: str) -> None:
            thoughts.append(text)
            show(text)

        write = _Trimmer(keep).write
        while marker := (yield from self._scanner.until(self._form.markers, write)):
            if (yield from self._take(marker, write)) or marker == THINK_END:
                return
        if not self._scanner.cut_off:  # The model has finished without closing the block, so that was its answer.
            self._write_content("".join(thoughts))

    def _take(self, marker: str, otherwise: Sink) -> Reading[bool]:
        """Whether the marker began calls. Any other is dropped."""
        if self._calls and marker in self._openers:
            return (yield from self._calls.read(marker, otherwise))
        self._scanner.take(len(marker))
        return False

    def _write_content(self, text: str) -> None:
        self._content.write(text)
        if not self._calls:
            self._content.flush()

    def _writer(self, kind: Kind) -> Sink:
        return lambda text: self._emit(Piece(kind, text))

    def _emit(self, piece: Piece) -> None:
        if piece.text and not self.is_full:
            self._pieces.append(piece)


class _Trimmer:
    """Drops white space until the text has `begun`, and holds back any at the end, since a marker may follow."""

    def __init__(self, sink: Sink) -> None:
        self.begun = False
        self._sink = sink
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if not self.begun:
            text = text.lstrip()
        if body := text.rstrip():
            self.begun = True
            self.flush()
            self._sink(body)
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held.clear()
