"""This parser is for answers whose reasoning and calls stand between tags."""

from collections.abc import Sequence

from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.markup import ToolSyntax
from snugllm.text.parsing.calls import CallReader, ReadsCalls
from snugllm.text.parsing.element_calls import ElementCallReader
from snugllm.text.parsing.parser import Parser
from snugllm.text.parsing.prose import Ending, ProseReader
from snugllm.text.parsing.scanner import Reading, Sink, ignore


class TagParser(Parser):
    """Such an answer is any reasoning, and then content with calls in it."""

    def __init__(
        self, form: TagForm, *, verbatim: bool = False, tokens: frozenset[str] = frozenset(), stops: Sequence[str] = ()
    ) -> None:
        super().__init__(form.tools, verbatim=verbatim, tokens=tokens, stops=stops)
        self._form = form
        self._thoughts = form.thoughts
        self._calls: ReadsCalls | None = None
        if isinstance(form.syntax, ElementSyntax):
            self._calls = ElementCallReader(self._scanner, form.syntax, form.tools.by_name, forced=self._has_grammar)
        elif form.syntax:
            self._calls = CallReader(self._scanner, form.syntax, form.tools.by_name, forced=self._has_grammar)
        self._prose = ProseReader(
            self._scanner, self._calls, think_end=form.thoughts.closer, quotes_think_end=not self._has_grammar
        )
        self._content = _Trimmer(self._writer("content"))

    def expect_closer(self) -> None:
        self._prose.quotes_think_end = False

    def _read(self) -> Reading[None]:
        ending = yield from self._read_reasoning()
        self._begin_answer()
        if ending == "call":
            yield from self._read_calls()
            yield from self._scanner.skip(self._thoughts.closer)
        yield from self._read_answer()
        if not self._call_count:
            self._content.flush()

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
            self._unparsed.append(scanner.take(len(self._thoughts.opener)))
            if self._thoughts.label and (yield from scanner.attempt(self._label())):
                self._unparsed.append(self._thoughts.label)
        if is_opened or state == "open":
            ending = yield from self._read_thoughts()
        if ending == "end of reasoning":
            # The white space that follows is no part of the answer, so a line break that is a stop string spares it.
            self._unparsed.append(scanner.take(len(self._thoughts.closer)))
            self._unparsed.append((yield from scanner.space()))
        return ending

    def _opens_reasoning(self) -> Reading[bool]:
        """Say whether the reasoning opens here. After a prompt that closed it, only a whole block does."""
        scanner = self._scanner
        if not (yield from scanner.skip(self._thoughts.opener)):
            return False
        if self._form.reasoning != "closed":
            return True
        if self._has_grammar or (yield from scanner.peek()) == " ":
            return False
        return bool((yield from scanner.until((self._thoughts.closer,), ignore)))

    def _label(self) -> Reading[bool]:
        """Take the word after the opener, and say whether it stands alone."""
        if not (yield from self._scanner.accept(self._thoughts.label)):
            return False
        return not (yield from self._scanner.peek()).isalnum()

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

        ending = yield from self._prose.read((*self._call_starts(), self._thoughts.closer), write)
        if ending == "end of text":
            self._answer_with(thoughts, self._write_content)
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
        if isinstance(syntax, ElementSyntax):
            return (self._scanner.spell(syntax.start),)
        if self._has_grammar or not self._form.tools.offered:
            return syntax.openers
        return syntax.call_starts

    def _read_calls(self) -> Reading[None]:
        assert self._calls
        calls = yield from self._calls.read(self._begin_call)
        self._end_calls(are_whole=calls.are_whole)

    def _call_id(self, name: str, index: int) -> str:
        syntax = self._form.syntax
        if isinstance(syntax, ToolSyntax) and syntax.numbered:
            return syntax.call_id(name, self._form.earlier_calls + index)
        return super()._call_id(name, index)

    def _write_content(self, text: str) -> None:
        self._content.write(text)
        if not self._calls:
            self._content.flush()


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
