"""Gemma 4 writes arguments as JSON whose strings stand between markers and whose keys are bare. This reads that."""

import re

from snugllm.text.dialects.markup import ToolSyntax, words
from snugllm.text.parsing.repair import JsonReader
from snugllm.text.parsing.scanner import Lookahead, Reading, Scanner, Sink, ignore
from snugllm.text.tools import to_json

_KEY = re.compile(r"[^\x00-\x1f<>:,{}]*")
_LONGEST_KEY = 256
_KEY_PART = re.compile(r"[A-Za-z_][\w.-]*")
_NAME = re.compile(r"[^\s<{]*")
_WORD = re.compile(r"[\w.-]*")


class MarkedReader(JsonReader):
    """This gives JSON. It takes JSON's own strings too, to which a model may fall back."""

    def __init__(
        self, scanner: Scanner, syntax: ToolSyntax, sink: Sink, enders: tuple[str, ...], inner: Lookahead | None
    ) -> None:
        """With the lookahead `inner`, a string may hold whole calls, whose markers do not end it."""
        super().__init__(scanner, sink, enders)
        self._syntax = syntax
        self._quote = syntax.quote
        self._inner = inner

    def key(self) -> Reading[bool]:
        key = yield from self._scanner.attempt(self._key())
        if key is None:
            return (yield from super().key())
        self._sink(key)
        yield from self._scanner.space()
        return True

    def may_begin_value(self) -> Reading[bool]:
        return (yield from self._scanner.sees(self._quote)) or (yield from super().may_begin_value())

    def _key(self) -> Reading[str | None]:
        """Read a key that is bare or between markers, and its colon. Return both as JSON."""
        scanner = self._scanner
        parts: list[str] = []
        if (yield from scanner.accept(self._quote)):
            yield from scanner.until((self._quote,), parts.append)
            has_colon = (yield from scanner.accept(self._quote)) and (yield from scanner.skip(":"))
            return f"{to_json(''.join(parts))}:" if has_colon else None
        key = (yield from scanner.run(_KEY, most=_LONGEST_KEY)).strip()
        if not key or key[0] in "\"'[]" or not (yield from scanner.accept(":")):
            return None
        while len(key) < _LONGEST_KEY and (part := (yield from scanner.attempt(self._key_part()))):
            key += f":{part}"
        return f"{to_json(key)}:"

    def _key_part(self) -> Reading[str | None]:
        """Read more of a key that holds a colon, such as `xml:lang`. So may a URL that lacks its markers."""
        scanner = self._scanner
        part = yield from scanner.run(_WORD, most=_LONGEST_KEY)
        if not _KEY_PART.fullmatch(part) or not (yield from scanner.accept(":")):
            return None
        following = yield from scanner.peek()
        return part if following.isalnum() or following in ("<", "[", "{", "-") else None

    def _scalar(self) -> Reading[bool]:
        """Read a value. A string has no escapes, so a marker ends it only where the arguments can go on."""
        scanner = self._scanner
        if not (yield from scanner.accept(self._quote)):
            return (yield from super()._scalar())
        self._sink('"')
        markers = (self._quote, *self._syntax.openers)
        while marker := (yield from scanner.until(markers, self._write_escaped, unsure=ignore)):
            if marker != self._quote:
                end = (yield from self._inner(self._end_of_inner_call())) if self._inner else None
                self._write_escaped(scanner.take_to(end) if end else scanner.take(len(marker)))
                continue
            scanner.take(len(marker))
            if (yield from scanner.ahead(self._goes_on())):
                self._sink('"')
                return True
            self._write_escaped(marker)
        return False

    def _end_of_inner_call(self) -> Reading[int | None]:
        """Return the position after the call that begins here, if it is whole and has its closer."""
        scanner = self._scanner
        syntax = self._syntax
        yield from scanner.skip(*words(syntax.call.head))
        if not (yield from scanner.run(_NAME, most=_LONGEST_KEY)) or (yield from scanner.peek()) != "{":
            return None
        is_whole = yield from MarkedReader(scanner, syntax, ignore, syntax.closers, inner=None).read()
        is_closed = is_whole and (yield from scanner.skip(*syntax.closers))
        return scanner.position if is_closed else None

    def _goes_on(self) -> Reading[bool]:
        """Say whether the next member or the end of the arguments follows, after any brackets that close."""
        scanner = self._scanner
        scanner.ran_out = False
        closers = list(self._closers)
        while closers:
            has_comma = yield from scanner.skip(",")
            if (yield from scanner.skip(closers[-1])):
                closers.pop()
            elif has_comma:
                yield from scanner.space()
                is_member = yield from self._begins_member(in_object=closers[-1] == "}")
                return is_member or scanner.is_unfinished
            else:
                break
        if not closers and (yield from scanner.peek()) in ("\n", ","):  # The call may lack its closer.
            return True
        if closers and (yield from scanner.ahead(scanner.skip(*self._syntax.openers))):
            return False
        return (yield from self._only_closers_remain()) or scanner.is_unfinished

    def _begins_member(self, *, in_object: bool) -> Reading[bool]:
        scanner = self._scanner
        if in_object:
            return (yield from MarkedReader(scanner, self._syntax, ignore, enders=(), inner=None).key())
        if (yield from scanner.sees(self._quote)):
            return True
        first = yield from scanner.peek()
        if first.isdigit() or first in ("[", "{", '"', "-"):
            return True
        return (yield from scanner.run(_WORD, most=_LONGEST_KEY)).lower() in ("true", "false", "null", "none")


def value_reader(
    scanner: Scanner, syntax: ToolSyntax, sink: Sink, enders: tuple[str, ...] = (), *, inner: Lookahead | None = None
) -> JsonReader:
    """Return a reader for one value in the JSON of a syntax's arguments."""
    if syntax.quote:
        return MarkedReader(scanner, syntax, sink, enders, inner)
    return JsonReader(scanner, sink, enders)
