"""This parser is for Kimi-K3's answers, whose reasoning, content and calls are elements of XTML."""

from collections.abc import Sequence

from snugllm.text.dialects.form import XtmlForm
from snugllm.text.dialects.xtml import MESSAGE, RESPONSE, THINK, XTML
from snugllm.text.parsing.element_calls import ElementCallReader
from snugllm.text.parsing.element_tags import Tag, TagReader
from snugllm.text.parsing.parser import Parser
from snugllm.text.parsing.scanner import Reading, Sink, ignore


class XtmlParser(Parser):
    """The reasoning and the content keep all their white space, so that the next prompt has the same tokens."""

    def __init__(
        self, form: XtmlForm, *, verbatim: bool = False, tokens: frozenset[str] = frozenset(), stops: Sequence[str] = ()
    ) -> None:
        super().__init__(form.tools, verbatim=verbatim, tokens=tokens, stops=stops)
        self._form = form
        self._tags = TagReader(self._scanner, XTML)
        self._calls = ElementCallReader(self._scanner, XTML, form.tools.by_name, forced=self._has_grammar)

    def _read(self) -> Reading[None]:
        opened = self._form.opened
        is_thinking = opened == THINK
        if opened != RESPONSE:
            is_thinking |= yield from self._skip(THINK, is_opening=True)
            if is_thinking and self._form.reads_reasoning:
                yield from self._read_thoughts()
                yield from self._skip(THINK, is_opening=False)
            yield from self._skip(RESPONSE, is_opening=True)
        self._begin_answer()
        yield from self._read_answer()

    def _skip(self, name: str, *, is_opening: bool) -> Reading[bool]:
        """Take this tag before the answer, if it comes next."""
        tag = yield from self._tags.peek()
        if not tag or (tag.name, tag.is_opening) != (name, is_opening):
            return False
        self._unparsed.append(self._scanner.take_to(tag.end))
        return True

    def _read_thoughts(self) -> Reading[None]:
        """Read up to the reasoning's closer, or to what may follow that."""
        scanner = self._scanner
        thoughts: list[str] = []
        show = self._writer("reasoning")

        def write(text: str) -> None:
            thoughts.append(text)
            self._unparsed.append(text)
            show(text)

        while tag := (yield from self._next_tag(write)):
            if tag.closes(THINK) or tag.opens(RESPONSE) or (yield from self._begins_calls()):
                return
            if tag.closes(RESPONSE, MESSAGE) and (yield from self._is_markup()):
                break
            write(scanner.take_to(tag.end))
        self._answer_with(thoughts, self._writer("content"))

    def _read_answer(self) -> Reading[None]:
        scanner = self._scanner
        write = self._writer("content")
        while tag := (yield from self._next_tag(write)):
            if (yield from self._begins_calls()):
                calls = yield from self._calls.read(self._begin_call)
                self._end_calls(are_whole=calls.are_whole)
            elif tag.closes(THINK, RESPONSE, MESSAGE) and (yield from self._is_markup()):
                scanner.take_to(tag.end)
                yield from scanner.space()
                following = yield from self._tags.peek()
                if following and following.opens(RESPONSE):
                    scanner.take_to(following.end)
            else:
                write(scanner.take_to(tag.end))

    def _next_tag(self, sink: Sink) -> Reading[Tag | None]:
        """Pass on the text before the next tag, and leave that unread. One that is cut off is dropped."""
        scanner = self._scanner
        while marker := (yield from scanner.until((self._tags.start, self._tags.end), sink)):
            tag = yield from self._tags.peek()
            if tag:
                return tag
            if not scanner.is_unfinished:
                sink(scanner.take(len(marker)))
            else:  # The text of the answer has been noted as it came.
                yield from scanner.until((), ignore if self._is_answering else self._unparsed.append)
        return None

    def _begins_calls(self) -> Reading[bool]:
        """Say whether calls begin here. A head that is cut off counts, so that it is dropped."""
        if not self._form.reads_calls:
            return False
        return (yield from self._calls.begins()) or self._scanner.is_unfinished

    def _is_markup(self) -> Reading[bool]:
        """Say whether another tag or the end of the answer follows the tag here. Otherwise it is only mentioned."""
        return self._scanner.ahead(self._is_before_tag_or_end())

    def _is_before_tag_or_end(self) -> Reading[bool]:
        scanner = self._scanner
        yield from self._tags.read()
        if (yield from self._tags.peek()) or scanner.is_unfinished:
            return True
        return not (yield from scanner.peek_past_space())
