"""This parser is for answers that are a series of Harmony's messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from snugllm.text.dialects import harmony
from snugllm.text.dialects.form import ChannelForm
from snugllm.text.dialects.harmony import ANALYSIS, CHANNEL, CONSTRAIN, END, FINAL, MESSAGE, RECIPIENT, START
from snugllm.text.parsing.parser import Parser
from snugllm.text.parsing.repair import JsonReader
from snugllm.text.parsing.scanner import Reading, Sink, ignore
from snugllm.text.pieces import Kind

_WORD = re.compile(r"[^\s<{]*")
_LONGEST_WORD = 320  # a tool's name, with its namespace
_MOST_PARTS = 10  # of a header. Models repeat some.
_CHANNELS = (ANALYSIS, harmony.COMMENTARY, FINAL)
_MESSAGE_ENDS = (END, START, CHANNEL)  # The first may be missing.


@dataclass
class _MessageHeader:
    channel: str = ""
    recipient: str = ""
    end: int = 0  # the position at which the message's text begins


class ChannelParser(Parser):
    """Analysis is reasoning, a message to a tool is a call, and all else is content.

    A marker ends a message only if a header or the end of the answer follows, so a model may also mention one.
    """

    def __init__(
        self,
        form: ChannelForm,
        *,
        verbatim: bool = False,
        tokens: frozenset[str] = frozenset(),
        stops: Sequence[str] = (),
    ) -> None:
        super().__init__(form.tools, verbatim=verbatim, tokens=tokens, stops=stops)
        self._form = form
        self._thoughts: list[str] = []
        self._begun: set[Kind] = set()

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        header = None
        if not self._form.in_final:
            header = yield from scanner.ahead(self._header(is_expected=True))
        header = header or _MessageHeader(channel=FINAL, end=scanner.position)
        while header:
            self._note(scanner.take_to(header.end))
            header = yield from self._read_message(header)
        if not self._is_answering:
            self._answer_with(self._thoughts, self._writer("content"))

    def _read_message(self, header: _MessageHeader) -> Reading[_MessageHeader | None]:
        """Read a message's text, and return the header that follows it."""
        is_call = yield from self._is_call(header)
        is_reasoning = header.channel == ANALYSIS and self._form.reads_reasoning and not is_call
        is_empty = not (header.channel or is_call or (yield from self._scanner.peek()))  # as after the last END
        if not (is_reasoning or is_empty or self._is_answering):
            self._begin_answer()
        if is_call:
            yield from self._read_call(header.recipient)
            return (yield from self._read_text(ignore))
        sink = self._text_writer("reasoning" if is_reasoning else "content")
        if self._verbatim and header.channel == FINAL:
            yield from self._scanner.until((), sink)
            return None
        return (yield from self._read_text(sink))

    def _is_call(self, header: _MessageHeader) -> Reading[bool]:
        """Say whether this message is a call. Its text must be an object, or nothing if the tool was offered."""
        if not self._form.reads_calls or header.recipient in ("", harmony.ROLE):
            return False
        if self._name_of(header.recipient) in self._tools.by_name:
            return True
        return (yield from self._scanner.peek_past_space()) == "{"

    def _name_of(self, recipient: str) -> str:
        """Return the tool's name, to which models sometimes join the type of the content."""
        name = recipient.removeprefix(harmony.NAMESPACE)
        readings = (name, recipient, name.removesuffix("json"), name.removesuffix(harmony.COMMENTARY))
        return next((each for each in readings if each in self._tools.by_name), name)

    def _read_call(self, recipient: str) -> Reading[None]:
        scanner = self._scanner
        sink = self._begin_call(self._name_of(recipient))
        first = yield from scanner.peek_past_space()
        if first == "{":
            is_whole = yield from JsonReader(scanner, sink, _MESSAGE_ENDS).read()
            # A member after the closing brace shows that the model closed the arguments too soon.
            is_whole = is_whole and (yield from scanner.peek_past_space()) != ","
        else:
            is_whole = (yield from scanner.ahead(scanner.skip(END))) or not (first or scanner.cut_off)
            sink("{}" if is_whole else "{")
        self._end_calls(are_whole=is_whole)

    def _read_text(self, sink: Sink) -> Reading[_MessageHeader | None]:
        scanner = self._scanner
        while marker := (yield from scanner.until(_MESSAGE_ENDS, sink)):
            header = yield from scanner.ahead(self._header_after_text())
            if header:
                return header
            sink(scanner.take(len(marker)))
        return None

    def _header_after_text(self) -> Reading[_MessageHeader | None]:
        is_ended = yield from self._scanner.accept(END)
        return (yield from self._header(is_expected=is_ended))

    def _header(self, *, is_expected: bool) -> Reading[_MessageHeader | None]:
        """Read a header, whose parts may come in any order. One that `is_expected` may lack its last marker."""
        scanner = self._scanner
        scanner.ran_out = False
        header = _MessageHeader()
        for _ in range(_MOST_PARTS):
            if not (yield from scanner.attempt(self._part(header))):
                break
        is_whole = yield from scanner.skip(MESSAGE)
        if is_expected and not is_whole:
            is_over = scanner.drop_unfinished() or not (yield from scanner.peek_past_space())
            is_whole = is_over or header.channel in _CHANNELS
            yield from scanner.space()
        header.end = scanner.position
        return header if is_whole else None

    def _part(self, header: _MessageHeader) -> Reading[bool]:
        """Read one part of a header, and note what it says."""
        scanner = self._scanner
        if (yield from scanner.skip(CHANNEL)):
            header.channel = yield from self._word()
        elif (yield from scanner.skip(RECIPIENT)):
            header.recipient = yield from self._word()
        elif (yield from scanner.skip(START)) or (yield from scanner.skip(CONSTRAIN)):
            yield from self._word()
        elif header.channel or header.recipient:  # The type of the content needs no marker.
            yield from scanner.space()
            if not (yield from self._word()):
                return False
            return (yield from scanner.ahead(scanner.skip(CHANNEL, CONSTRAIN, MESSAGE)))
        else:
            return False
        return True

    def _word(self) -> Reading[str]:
        return self._scanner.run(_WORD, most=_LONGEST_WORD)

    def _text_writer(self, kind: Kind) -> Sink:
        """Return the sink for one message's text, which a blank line parts from earlier text of its kind."""
        show = self._writer(kind)
        gap = harmony.BETWEEN_MESSAGES if kind in self._begun else ""

        def write(text: str) -> None:
            nonlocal gap
            if not text:
                return
            self._note(text)
            self._begun.add(kind)
            if kind == "reasoning":
                self._thoughts.append(gap + text)
            show(gap + text)
            gap = ""

        return write

    def _note(self, text: str) -> None:
        if not self._is_answering:
            self._unparsed.append(text)
