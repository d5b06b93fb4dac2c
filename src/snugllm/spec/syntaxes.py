"""How each family writes tool calls and reasoning. The parser, the grammars and the prompt all work from this table."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from snugllm.spec.errors import BadInputError

THINK, THINK_END = "<think>", "</think>"
TAG = re.compile(r"<[^<>\s]+>")

ReasoningSyntax: TypeAlias = Literal["tagged", "untagged"]
"""Both end at THINK_END. Untagged reasoning begins with the answer, whether or not THINK does."""


class Frame(NamedTuple):
    """The text before a name, between it and its value, and after the value."""

    head: str
    middle: str
    tail: str


@dataclass(frozen=True)
class ToolSyntax:
    """The texts are exact for writing. Reading ignores the white space around their `words`."""

    sign: str  # a regular expression that the family's chat templates match
    call: Frame
    argument: Frame | None = None  # None where the arguments are one JSON object
    between: str = ""
    section: tuple[str, str] = ("", "")  # around all the calls of a turn
    numbered: bool = False  # the name is followed by a colon and the call's number in the conversation
    other_openers: tuple[str, ...] = ()

    @property
    def is_json(self) -> bool:
        """Whether a call is one JSON object, which holds the name too."""
        return '"name"' in self.call.head

    @cached_property
    def openers(self) -> tuple[str, ...]:
        firsts = (word for text in (self.section[0], self.call.head) for word in words(text)[:1])
        return (*filter(TAG.fullmatch, firsts), *self.other_openers)

    @cached_property
    def after_arguments(self) -> tuple[str, ...]:
        """These words end a call, not counting JSON's own brace."""
        return words(self.call.tail.removeprefix("}"))

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """These markers end a call."""
        return tuple(TAG.findall(self.call.tail))

    @cached_property
    def may_lack_opener(self) -> bool:
        """Whether the other markers show where a call begins and ends, if the model leaves out all its openers."""
        return not self.section[0]

    @cached_property
    def call_starts(self) -> tuple[str, ...]:
        """A call may begin at any of these. A line break stands for the start of the next line."""
        if not self.may_lack_opener:
            return self.openers
        after_opener = words(self.call.head)[1:2]
        is_announced = any(word.startswith("<") for word in after_opener)
        return (*self.openers, *after_opener, *(() if is_announced else ("\n",)))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        texts = (*self.section, *self.call, *(self.argument or ()), *self.other_openers)
        return tuple(dict.fromkeys(tag for text in texts for tag in TAG.findall(text)))

    def call_id(self, name: str, number: int) -> str:
        """Of a `numbered` call."""
        return f"{words(self.call.head)[-1]}{name}:{number}"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], first_number: int = 0) -> str:
        """Names and arguments, as the model would have written them."""
        head, middle, tail = self.call
        written = (
            head + (f"{name}:{number}" if self.numbered else name) + middle + "".join(self._written(arguments)) + tail
            for number, (name, arguments) in enumerate(calls, first_number)
        )
        return self.between.join(written).join(self.section)

    def _written(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        if self.argument is None:
            yield json.dumps(arguments, ensure_ascii=False)
            return
        head, middle, tail = self.argument
        for key, value in arguments.items():
            yield head + key + middle + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            yield tail


@cache
def words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"<[^<>\s]*>?|[^<\s]+", text))


_DEEPSEEK_SECTION = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")

# A template gets the first syntax whose sign it matches.
TOOL_SYNTAXES = {
    "glm45": ToolSyntax(
        sign=r"</arg_key>(\n|\\n)",
        call=Frame("<tool_call>", "\n", "</tool_call>"),
        argument=Frame("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        between="\n",
    ),
    "glm47": ToolSyntax(
        sign="<arg_key>",
        call=Frame("<tool_call>", "", "</tool_call>"),
        argument=Frame("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    "deepseekv3": ToolSyntax(
        sign="(?s)<｜tool▁sep｜>.*```json",
        section=_DEEPSEEK_SECTION,
        call=Frame("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"),
        between="\n",
    ),
    "deepseekv31": ToolSyntax(
        sign="<｜tool▁sep｜>",
        section=_DEEPSEEK_SECTION,
        call=Frame("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    ),
    "kimi_k2": ToolSyntax(
        sign="tool_calls_section_begin|tool_declare",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        call=Frame("<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        numbered=True,
    ),
    "qwen3_coder": ToolSyntax(
        sign="<function=",
        call=Frame("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
        argument=Frame("<parameter=", ">\n", "\n</parameter>\n"),
        between="\n",
    ),
    "granite": ToolSyntax(
        sign=r"<\|tool_call\|>",
        section=("<tool_call>[", "]"),
        call=Frame('{"name": "', '", "arguments": ', "}"),
        between=", ",
        other_openers=("<|tool_call|>",),
    ),
    "hermes": ToolSyntax(
        sign="<tool_call>",
        call=Frame('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
        between="\n",
    ),
}

_TOOL_ALIASES = {"glm": "glm45", "qwen": "hermes", "qwen25": "hermes", "qwen3": "hermes", "qwen3_xml": "qwen3_coder"}
_TOOL_PARSERS = {**TOOL_SYNTAXES, **{alias: TOOL_SYNTAXES[name] for alias, name in _TOOL_ALIASES.items()}}
_REASONING_PARSERS: dict[str, ReasoningSyntax | None] = {
    **dict.fromkeys(("glm45", "glm47", "deepseekv3", "deepseekv31", "kimi_k2", "hermes", "qwen3"), "tagged"),
    **dict.fromkeys(("deepseek_r1", "qwen3_thinking"), "untagged"),
    "granite": None,  # 3.1 does not reason.
}


def tool_syntax(parser: str, template: str = "") -> ToolSyntax | None:
    if parser == "auto":
        return next((syntax for syntax in TOOL_SYNTAXES.values() if re.search(syntax.sign, template)), None)
    return _TOOL_PARSERS.get(_spelling(parser, _TOOL_PARSERS, "--tool-call-parser"))


def reasoning_syntax(parser: str, template: str = "") -> ReasoningSyntax | None:
    if parser == "auto":
        return "tagged" if THINK in template or THINK_END in template else None
    return _REASONING_PARSERS.get(_spelling(parser, _REASONING_PARSERS, "--reasoning-parser"))


def _spelling(parser: str, known: Mapping[str, object], flag: str) -> str:
    """Engines differ in their dashes and underscores."""
    for name in ("none", *known):
        if name.replace("_", "") == re.sub("[-_]", "", parser.lower()):
            return name
    raise BadInputError(f"{flag} cannot be {parser!r}. Choose auto, none, {', '.join(known)}.")
