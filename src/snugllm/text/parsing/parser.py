"""The parser splits an answer into reasoning, content and tool calls as it comes. Whole replies take the same path."""

import secrets
from collections.abc import Sequence

from snugllm.text.dialects.form import AnswerForm
from snugllm.text.dialects.markup import THINK, THINK_END
from snugllm.text.parsing.calls import CallReader
from snugllm.text.parsing.prose import Ending, ProseReader
from snugllm.text.parsing.scanner import Reading, Scanner, Sink, as_text, ignore
from snugllm.text.parsing.stops import StopFilter
from snugllm.text.pieces import Kind, Piece, merged


class Parser:
    """A parser reads one answer. It also looks for stop strings, since only it knows where the reasoning is over."""

    def __init__(
        self,
        form: AnswerForm,
        *,
        verbatim: bool = False,
        tokens: frozenset[str] = frozenset(),
        stops: Sequence[str] = (),
    ) -> None:
        """Content is `verbatim` if it obeys a grammar. A marker among `tokens` counts only when pushed `as_token`."""
        self.stops = StopFilter(stops)
        self.is_full = False  # The model began a call more than it may, so the answer should end here.
        self._form = form
        self._verbatim = verbatim
        self._has_grammar = verbatim or form.forces_calls
        self._scanner = Scanner(tokens)
        self._calls = None
        if form.syntax:
            self._calls = CallReader(self._scanner, form.syntax, form.tools_by_name, forced=self._has_grammar)
        self._prose = ProseReader(self._scanner, self._calls, quotes_think_end=not self._has_grammar)
        self._content = _Trimmer(self._writer("content"))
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

    def take_text(self) -> str:
        """Return the text, markers and all, that has newly been found to come before any stop string."""
        text = "".join(self._unparsed)
        self._unparsed.clear()
        return text

    def _read(self) -> Reading[None]:
        ending = yield from self._read_reasoning()
        self._is_answering = True
        self._feed_answer(self._scanner.withdraw())
        if ending == "call":
            yield from self._read_calls()
            yield from self._scanner.skip(THINK_END)
        yield from self._read_answer()
        if not self._call_count:
            self._content.flush()

    def _feed_answer(self, text: str) -> None:
        text = self.stops.push(text)
        if self._scanner.ended:
            text += self.stops.flush()
        self._unparsed.append(as_text(text))
        self._scanner.feed(text)
        if self.stops.found:
            self._scanner.end(cut_off=True)

    def _read_reasoning(self) -> Reading[Ending | None]:
        """Read all that comes before the answer, and say what ended the reasoning if there was any."""
        scanner = self._scanner
        state = self._form.reasoning
        if state is None or (state == "closed" and self._verbatim):
            self._content.begun = True
            return None
        is_opened = yield from scanner.ahead(self._opens_reasoning())
        if state == "possible" and not is_opened:
            self._content.begun = True
            return None

        ending = None
        self._unparsed.append((yield from scanner.space()))
        if is_opened:
            self._unparsed.append(scanner.take(len(THINK)))
        if is_opened or state == "open":
            ending = yield from self._read_thoughts()
        if ending == "end of reasoning":
            # The white space that follows is no part of the answer, so a line break that is a stop string spares it.
            self._unparsed.append(scanner.take(len(THINK_END)))
            self._unparsed.append((yield from scanner.space()))
        return ending

    def _opens_reasoning(self) -> Reading[bool]:
        """Say whether THINK opens the reasoning here. After a prompt that closed it, THINK must begin a whole block."""
        scanner = self._scanner
        if not (yield from scanner.skip(THINK)):
            return False
        if self._form.reasoning != "closed":
            return True
        if self._has_grammar or (yield from scanner.peek()) == " ":
            return False
        return bool((yield from scanner.until((THINK_END,), ignore)))

    def _read_thoughts(self) -> Reading[Ending]:
        thoughts: list[str] = []
        show = self._writer("reasoning")

        def keep(text: str) -> None:
            thoughts.append(text)
            show(text)

        trimmer = _Trimmer(keep)

        def write(text: str) -> None:
            self._unparsed.append(text)
            trimmer.write(text)

        ending = yield from self._prose.read((*self._call_starts(), THINK_END), write)
        if ending == "end of text" and not self._scanner.cut_off:
            # The model has finished without closing the block, so that was its answer.
            self._write_content(self.stops.push("".join(thoughts)) + self.stops.flush())
        return ending

    def _read_answer(self) -> Reading[None]:
        if self._calls and self._verbatim:  # The answer is either calls or content in the format.
            if (yield from self._calls.begins()):
                yield from self._read_calls()
        elif self._calls:
            while (yield from self._prose.read(self._call_starts(), self._write_content)) == "call":
                yield from self._read_calls()
        yield from self._scanner.until((), self._write_content)

    def _call_starts(self) -> tuple[str, ...]:
        """Return where a call may begin. A grammar binds only from an opener on, so under one a call needs that."""
        syntax = self._form.syntax
        if syntax is None:
            return ()
        if self._has_grammar or not self._form.tools.offered:
            return syntax.openers
        return syntax.call_starts

    def _read_calls(self) -> Reading[None]:
        assert self._calls
        calls = yield from self._calls.read(self._begin_call)
        if not calls.are_whole and not self.is_full:
            self._are_calls_whole = False

    def _begin_call(self, name: str) -> Sink:
        form = self._form
        index = self._call_count
        if index == form.tools.most_calls:
            self.is_full = True
            return ignore
        call_id = f"call_{secrets.token_hex(12)}"
        if form.syntax and form.syntax.numbered:
            call_id = form.syntax.call_id(name, form.earlier_calls + index)
        self._pieces.append(Piece("call", text=name, call=index, call_id=call_id))
        self._call_count += 1
        return self._writer("arguments", index)

    def _write_content(self, text: str) -> None:
        self._content.write(text)
        if not self._calls:
            self._content.flush()

    def _writer(self, kind: Kind, call: int = 0) -> Sink:
        def write(text: str) -> None:
            if text and not self.is_full:
                self._pieces.append(Piece(kind, text, call))

        return write


class _Trimmer:
    """A trimmer drops white space until the text has `begun`. It holds back any at the end, as a marker may follow."""

    def __init__(self, sink: Sink) -> None:
        self.begun = False
        self._sink = sink
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if not self.begun:
            text = text.lstrip()
        body = text.rstrip()
        if body:
            self.begun = True
            self.flush()
            self._sink(body)
        self._held.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held.clear()
