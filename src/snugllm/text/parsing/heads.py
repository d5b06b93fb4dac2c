"""The head of a call is all that comes before its arguments, and shows that it is a call at all."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from snugllm.text.dialects.markup import ToolSyntax, words
from snugllm.text.parsing.keys import KeyReader, take_quote
from snugllm.text.parsing.marked import value_reader
from snugllm.text.parsing.naming import name_before_key, name_in_id, only_tool_for
from snugllm.text.parsing.repair import collect_json, repaired
from snugllm.text.parsing.scanner import Reading, Scanner, ignore
from snugllm.text.tools import NAME_CHARACTER, FunctionTool, to_json

_NAME = re.compile(f"{NAME_CHARACTER}*")
_LONGEST_NAME = 320  # with the prefix and the number of an id
_PLAUSIBLE_NAME = re.compile(r"\w[\w.:/-]{0,255}")  # for a tool that was not offered
_USUAL_ARGUMENTS_KEYS = ("arguments", "parameters")
_ARGUMENTS_KEYS = (*_USUAL_ARGUMENTS_KEYS, "args", "input")
_IDLE_KEYS = ("id", "type", "index")


class Head(NamedTuple):
    name: str
    arguments: str | None = None  # as JSON, if they had to be read to understand the head
    has_opener: bool = True


class HeadReader:
    """This reads heads. It returns None for text that is no call, and leaves it to the caller to put that text back."""

    def __init__(self, scanner: Scanner, syntax: ToolSyntax, tools: Mapping[str, FunctionTool]) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._tools = tools

    def read(self, *, after_call: bool = False) -> Reading[Head | None]:
        """Read a head. One that lacks its opener must name a tool that was offered."""
        syntax = self._syntax
        has_opener = yield from self._scanner.skip(*syntax.openers, *syntax.openers)  # It may be doubled.
        if after_call and syntax.shares_opener:
            has_opener = True
        if not has_opener and not (syntax.may_lack_opener and self._tools):
            return None
        if syntax.is_json:
            yield from self._scanner.skip("[")
            head = yield from self.in_object(is_doubtful=not has_opener)
        elif syntax.argument:
            head = yield from self._before_pairs(is_doubtful=not has_opener)
        else:
            head = yield from self._before_json()
        if head is None:
            return None
        return head._replace(has_opener=has_opener)

    def in_object(self, *, is_doubtful: bool = False) -> Reading[Head | None]:
        """Read an object that holds the name, up to its arguments if they follow the name and else to its end."""
        scanner = self._scanner
        if not (yield from scanner.skip("{", "{")):  # Some templates show doubled braces.
            return None
        members: dict[str, Any] = {}
        while (key := (yield from scanner.attempt(self.member_key()))) is not None:
            if is_doubtful and not members and key not in ("name", "arguments"):
                return None
            is_arguments = key in _USUAL_ARGUMENTS_KEYS and "name" in members
            if is_arguments and (yield from scanner.ahead(self._begins_object())):
                return Head(members["name"])
            value = yield from collect_json(scanner, self._syntax.closers)
            if value is None:
                return None
            members.setdefault(key, _decoded(value))
            if key == "name" and not self._is_name(members["name"], is_doubtful=is_doubtful):
                return None
            yield from scanner.skip(",")
        is_closed = yield from scanner.ahead(scanner.skip("}", *self._syntax.closers))
        if not is_closed and not (yield from self._scanner.ends_turn()):
            return None
        return self._from_members(members)

    def member_key(self) -> Reading[str | None]:
        """Read the key of an object's next member, and its colon."""
        parts: list[str] = []
        yield from self._scanner.space()
        if not (yield from value_reader(self._scanner, self._syntax, parts.append).key()):
            return None
        return str(json.loads("".join(parts).rpartition(":")[0])) or None

    def may_begin_name(self, character: str) -> bool:
        return character in self._initials

    @cached_property
    def _initials(self) -> set[str]:
        return {name[0] for name in self._tools}

    def _from_members(self, members: dict[str, Any]) -> Head | None:
        if "name" not in members and isinstance(members.get("function"), dict):  # This is OpenAI's form.
            members = members["function"]
        name = members.pop("name", None)
        if not self._is_name(name):
            return None
        listed = self._tools[name].properties if name in self._tools else {}
        others = {key: value for key, value in members.items() if key in listed or key not in _IDLE_KEYS}
        if others.keys() <= listed.keys() - {"arguments"}:  # The arguments stand beside the name, or there are none.
            return _head_with(name, _as_arguments(others))
        for key in _ARGUMENTS_KEYS:
            if key in others:
                return _head_with(name, _as_arguments(others[key]))
        return None

    def _before_json(self) -> Reading[Head | None]:
        """Read a head whose name stands before the arguments' JSON, as DeepSeek's, Kimi's and Gemma's do."""
        scanner = self._scanner
        syntax = self._syntax
        middle = words(syntax.call.middle)
        is_announced = False
        if not syntax.numbered and syntax.before_name:
            is_announced = yield from scanner.attempt(self._words_then_marker(syntax.before_name))
        yield from scanner.space()
        word = yield from scanner.run(_NAME, most=_LONGEST_NAME)
        name = name_in_id(word, self._tools) if syntax.numbered else word
        is_parted = (yield from scanner.skip(*middle)) if middle else is_announced
        if not is_parted and "```json" in middle:
            is_parted = yield from scanner.skip("```")
        yield from scanner.space()
        has_object = yield from scanner.ahead(self._begins_object())
        if name is None:
            if not (is_parted and has_object):
                return None
            return (yield from self._nameless())
        if not self._is_name(name, is_doubtful=not (is_parted and has_object)):
            return None
        if has_object:
            return Head(name)
        arguments = yield from self._whole_arguments()
        return _head_with(name, arguments)

    def _nameless(self) -> Reading[Head | None]:
        """Read the arguments of a call that has no name, and find the tool by them."""
        arguments = yield from self._whole_arguments()
        if not arguments:
            return None
        tool = only_tool_for(json.loads(arguments), self._tools.values())
        return Head(name=tool.name, arguments=arguments) if tool else None

    def _words_then_marker(self, expected: tuple[str, ...]) -> Reading[bool]:
        """Skip words only along with the marker that ends them, since a name may begin as they do."""
        yield from self._scanner.skip(*expected[:-1])
        return (yield from self._scanner.skip(expected[-1]))

    def _whole_arguments(self) -> Reading[str | None]:
        scanner = self._scanner
        closers = self._syntax.after_arguments
        if (yield from scanner.ahead(scanner.skip(*closers))):
            return "{}"
        value = yield from collect_json(scanner, closers)
        return None if value is None else _as_arguments(_decoded(value))

    def _before_pairs(self, *, is_doubtful: bool) -> Reading[Head | None]:
        """Read a head whose arguments are pairs of a key and a bare value."""
        scanner = self._scanner
        syntax = self._syntax
        if syntax.before_name and not (yield from scanner.skip(*syntax.before_name)):
            return None
        space = yield from scanner.space()
        quote = yield from take_quote(scanner, syntax)
        word = yield from scanner.ahead(scanner.run(_NAME, most=_LONGEST_NAME))
        word = word.removesuffix(quote)
        joined = name_before_key(word, self._tools)
        for name in (word, joined):
            # Prose may name an opener and then a closer, with a word between.
            if name and self._is_name(name, is_doubtful=is_doubtful or bool(space)):
                is_call = yield from scanner.attempt(self._name_then_pairs(name, is_joined=name == joined))
                if is_call:
                    return Head(name)
        return None

    def _name_then_pairs(self, name: str, *, is_joined: bool) -> Reading[bool]:
        """Take a name, and say whether an argument or the end of the call follows."""
        scanner = self._scanner
        scanner.take(len(name))
        yield from take_quote(scanner, self._syntax)
        yield from scanner.skip(*words(self._syntax.call.middle))
        tool = self._tools.get(name)
        if (yield from scanner.ahead(KeyReader(scanner, self._syntax, tool).read())):
            return True
        return not is_joined and (yield from scanner.ahead(self._ends_call(is_offered=tool is not None)))

    def _ends_call(self, *, is_offered: bool) -> Reading[bool]:
        """Say whether a call without arguments ends here. In prose, one of an unknown tool only shows the syntax."""
        scanner = self._scanner
        syntax = self._syntax
        is_closed = yield from scanner.skip(*syntax.enders)
        if is_offered:
            return is_closed or (yield from self._scanner.ends_turn())
        if not is_closed:
            return False
        if (yield from self._scanner.ends_turn()):
            return True
        return (yield from scanner.skip(*syntax.openers, *syntax.before_name))

    def _begins_object(self) -> Reading[bool]:
        """Say whether an object follows, rather than a placeholder such as `{...}` or `{"city": <name>}`."""
        scanner = self._scanner
        if not (yield from scanner.skip("{")):
            return False
        if (yield from scanner.skip("}")):
            return True
        yield from scanner.space()
        reader = value_reader(scanner, self._syntax, ignore)
        if (yield from reader.key()) and (yield from reader.may_begin_value()):
            return True
        return not (yield from scanner.peek()) and scanner.cut_off

    def _is_name(self, name: object, *, is_doubtful: bool = False) -> bool:
        """Say whether this may be a tool's name. Where the call `is_doubtful`, it must be one that was offered."""
        if not isinstance(name, str):
            return False
        return name in self._tools or (not is_doubtful and bool(_PLAUSIBLE_NAME.fullmatch(name)))


def _head_with(name: str, arguments: str | None) -> Head | None:
    """Return a head that holds its arguments, unless they were beyond repair."""
    return None if arguments is None else Head(name=name, arguments=arguments)


def _decoded(text: str) -> Any:
    """Decode valid JSON. A value that is too deep or too long a number for Python stays text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _as_arguments(value: Any) -> str | None:
    """Return arguments as a JSON object. Models also write them as a string that holds JSON, or as something empty."""
    if isinstance(value, str) and value.strip():
        value = _decoded(repaired(value) or '"beyond repair"')
    if value is None or value == [] or value == "":
        return "{}"
    if not isinstance(value, dict):
        return None
    with suppress(ValueError, RecursionError):  # A number may be too large, or a string no valid Unicode.
        return to_json(value).encode().decode()
    return None
