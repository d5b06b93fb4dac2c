"""Some syntaxes write arguments as pairs of a key and a bare value. This module makes a JSON object of them."""

import re

from snugllm.text.dialects.markup import ToolSyntax
from snugllm.text.parsing.bare_values import BareReader
from snugllm.text.parsing.keys import KeyReader
from snugllm.text.parsing.repair import JsonReader, is_spare, may_begin_json
from snugllm.text.parsing.scanner import Reading, Scanner, Sink
from snugllm.text.parsing.values import GLANCE, ValueWriter, container_begun_by
from snugllm.text.tools import FunctionTool, to_json

_ANYTHING = re.compile(r".*", re.DOTALL)


class PairReader:
    """This reads the arguments of one call."""

    def __init__(
        self, scanner: Scanner, syntax: ToolSyntax, tool: FunctionTool | None, *, keys: KeyReader, values: BareReader
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._tool = tool
        self._keys = keys
        self._values = values

    def read(self, sink: Sink) -> Reading[bool]:
        """Pass the object on, and say whether it is whole. The call's own closers are left unread."""
        scanner = self._scanner
        while key := (yield from scanner.attempt(self._keys.read())):
            sink(", " if self._keys.given else "{")
            sink(f"{to_json(key.name)}: ")
            self._keys.given.add(key.name)
            if not (yield from self._value(key.name, sink)):
                return False
        is_closed = yield from scanner.ahead(scanner.skip(*self._syntax.enders))
        if not is_closed and scanner.drop_unfinished():
            return False
        sink("}" if self._keys.given else "{}")
        return True

    def _value(self, key: str, sink: Sink) -> Reading[bool]:
        types = self._tool.types_of(key) if self._tool else set()
        may_be_text = not types or "string" in types
        if not may_be_text and (yield from self._is_json(types)):
            return (yield from self._json(sink))
        writer = ValueWriter(types, sink)
        is_whole = yield from self._values.read(writer.write, may_be_text=may_be_text)
        if is_whole:
            writer.close()
        return is_whole

    def _is_json(self, types: set[str]) -> Reading[bool]:
        """Say whether an array or object follows that can go on as it comes. What Python printed waits for its end."""
        scanner = self._scanner
        if container_begun_by((yield from scanner.peek_past_space())) not in types:
            return False
        start = yield from scanner.ahead(scanner.run(_ANYTHING, most=GLANCE))
        return "'" not in start.partition('"')[0] and may_begin_json(start)

    def _json(self, sink: Sink) -> Reading[bool]:
        """Read an array or object, after which only spare brackets may come before the closer."""
        if not (yield from JsonReader(self._scanner, sink, self._syntax.markers).read()):
            return False
        rest: list[str] = []
        is_whole = yield from self._values.read(rest.append, may_be_text=False)
        return is_whole and is_spare(rest)
