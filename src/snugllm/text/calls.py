"""Reading tool calls in any of the syntaxes."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from snugllm.spec.syntaxes import THINK_END, Frame, ToolSyntax, words
from snugllm.text.pieces import Piece
from snugllm.text.scanner import Reading, Scanner, Sink
from snugllm.text.tools import TOOL_NAME, Tool, ToolUse, read_arguments, to_json
from snugllm.text.values import ValueWriter


class CallReader:
    """A call that is cut off keeps its arguments unclosed, so that no client takes them for complete."""

    def __init__(
        self, scanner: Scanner, syntax: ToolSyntax, use: ToolUse, earlier: int, emit: Callable[[Piece], None]
    ) -> None:
        self.count = 0
        self.overflowed = False  # The model began a call more than it may.
        self._scanner, self._syntax, self._emit = scanner, syntax, emit
        self._tools = {tool.name: tool for tool in use.offered}
        self._most, self._earlier = use.most_calls, earlier

    def read(self, opener: str, otherwise: Sink) -> Reading[bool]:
        """From an opener on. What turns out to be no call goes to `otherwise`, without its markers."""
        scanner, syntax, before = self._scanner, self._syntax, self.count
        scanner.take(len(opener))
        if not syntax.is_json and opener == syntax.section[0]:
            return True
        scanner.tape = []
        yield from self._objects() if syntax.is_json else self._named()
        tape, scanner.tape = scanner.tape, None
        if tape and not scanner.cut_off:
            otherwise(re.sub("|".join(map(re.escape, syntax.markers)), "", "".join(tape)))
        return self.count > before

    def _begin(self, name: str) -> None:
        self._scanner.tape = None
        if self.count == self._most:
            self.overflowed = True
            return
        number = self._earlier + self.count
        call_id = self._syntax.call_id(name, number) if self._syntax.numbered else f"call_{secrets.token_hex(12)}"
        self._emit(Piece("call", name, self.count, call_id))
        self.count += 1

    def _write(self, arguments: str) -> None:
        self._emit(Piece("arguments", arguments, self.count - 1))

    def _named(self) -> Reading[None]:
        """A name, and then the arguments."""
        scanner, syntax = self._scanner, self._syntax
        head, middle, tail = map(words, syntax.call)
        if not (yield from scanner.skip(*head[1:])) and syntax.argument and head[1:]:
            return
        yield from scanner.space()
        followers = (*middle, *tail, words(syntax.argument.head)[0] if syntax.argument else "{")
        name = yield from scanner.collect((*followers, THINK_END, " ", "\n"))
        if not TOOL_NAME.fullmatch(name) or not (yield from self._is_followed_by(followers)):
            return
        yield from scanner.skip(*middle)
        if syntax.numbered and name.isdecimal() and name not in self._tools:
            yield from self._nameless()
        else:
            self._begin(re.sub(r":\d+$", "", name) if syntax.numbered else name)
            yield from self._pairs(syntax.argument, self._tools.get(name)) if syntax.argument else self._json()
        yield from scanner.skip(*tail)

    def _is_followed_by(self, followers: tuple[str, ...]) -> Reading[bool]:
        """Prose may mention an opener too."""
        if not (yield from self._scanner.peek()):
            return not self._scanner.cut_off
        for follower in followers:
            if (yield from self._scanner.sees(follower)):
                return True
        return False

    def _nameless(self) -> Reading[None]:
        """Kimi sometimes writes only the call's number. The tool is then the one that the arguments suit best."""
        arguments = yield from self._scanner.collect_json()
        keys = read_arguments(arguments).keys()

        def misfit(tool: Tool) -> tuple[int, int]:
            return len(keys - tool.properties.keys()), len(tool.properties.keys() - keys)

        if self._tools and not self._scanner.cut_off:
            self._begin(min(self._tools.values(), key=misfit).name)
            self._write(_unquoted(arguments))

    def _objects(self) -> Reading[None]:
        """One JSON object for each call, in an array or not."""
        scanner = self._scanner
        in_array = yield from scanner.skip("[")
        while (yield from scanner.skip("{")):
            yield from self._object()
            if not in_array or not (yield from scanner.skip(",")):
                break
        if in_array:
            yield from scanner.skip("]")

    def _object(self) -> Reading[None]:
        scanner = self._scanner
        is_named, early, written = False, "", False
        while (yield from scanner.peek()) == '"':
            key = _decoded((yield from scanner.collect_json()))
            yield from scanner.skip(":")
            holds_arguments = key in ("arguments", "parameters") and not written
            if holds_arguments and is_named:
                yield from self._json()
                written = True
            elif holds_arguments:
                early = yield from scanner.collect_json()
            else:
                value = _decoded((yield from scanner.collect_json()))
                if key == "name" and not is_named and isinstance(value, str) and value:
                    self._begin(value)
                    is_named = True
            yield from scanner.skip(",")
        yield from scanner.skip("}")
        if is_named and not written and (early or not scanner.cut_off):
            self._write(_unquoted(early))

    def _json(self) -> Reading[None]:
        if (yield from self._scanner.peek()) == "{":
            yield from self._scanner.json(self._write)
            return
        other = yield from self._scanner.collect_json()
        if not self._scanner.cut_off:
            self._write(_unquoted(other))

    def _pairs(self, frame: Frame, tool: Tool | None) -> Reading[None]:
        scanner = self._scanner
        head, middle, tail = map(words, frame)
        # White space that the frame puts around a value is not part of it. Any more is.
        padding = frame.middle[len(frame.middle.rstrip()) :]
        ends = (frame.tail.rstrip(), *tail, *self._syntax.other_value_ends)
        separator = "{"
        while (yield from scanner.skip(*head)):
            key = (yield from scanner.collect((*middle, *self._syntax.markers))).strip()
            if not (yield from scanner.skip(*middle)):
                break
            if padding and (yield from scanner.sees(padding)):
                scanner.take(len(padding))
            self._write(f"{separator}{to_json(key)}: ")
            separator = ", "
            value = ValueWriter(tool.types_of(key) if tool else set(), self._write)
            if (yield from scanner.until(ends, value.write)) or not scanner.cut_off:
                value.close()
            yield from scanner.skip(*tail)
        if not scanner.cut_off:
            self._write("{}" if separator == "{" else "}")


def _decoded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    return None


def _unquoted(arguments: str) -> str:
    """Models also write their arguments as a string that holds JSON, as null, or not at all."""
    if isinstance(inner := _decoded(arguments), str):
        arguments = inner
    return "{}" if arguments.strip() in ("", "null") else arguments.strip()
