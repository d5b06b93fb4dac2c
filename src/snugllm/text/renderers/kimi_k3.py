"""This module writes a chat in XTML, as the encoding_k3.py that comes with Kimi-K3 does. Its fixed texts are those."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from snugllm.checkpoint.config import Config
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sampling import StructuredOutputsParams
from snugllm.text import variables
from snugllm.text.conversation import Chat
from snugllm.text.dialects.elements import bare
from snugllm.text.dialects.renderer import RenderedChat
from snugllm.text.dialects.xtml import CLOSE, END_OF_MESSAGE, MESSAGE, OPEN, RESPONSE, SEP, THINK, XTML
from snugllm.text.grammar import schema_of
from snugllm.text.items import CallItem, ConversationItem, ModelTurn, Part, PromptItem, ResultItem
from snugllm.text.renderers.history import as_users, require_continuable, role_of
from snugllm.text.tokenising.escaping import require_unicode
from snugllm.text.tokenising.length import refuse_if_too_long
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import FunctionTool, ToolUse

_EFFORT = "thinking_effort"
_K3_EFFORTS = ("low", "high", "max")
_K31_EFFORTS = ("low", "medium", "high", "max")

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
)
_EFFORT_NOTE = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_MUST_CALL = "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message."
_MUST_NOT_CALL = "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message."
_FORMAT_NOTE = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA_NOTE = "\nThe JSON data must match the following schema:\n"


class _Segment(NamedTuple):
    """Each segment is tokenised alone, and only a marker becomes a control token."""

    text: str
    is_marker: bool = False


class KimiK3Renderer:
    """The model thinks unless it is told not to, and is shown all its earlier reasoning."""

    exists = True

    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any], config: Config) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._efforts = _K31_EFFORTS if _is_k31(config) else _K3_EFFORTS

    def require_usable(self) -> None:
        """Do nothing, since the format is Snug's own code."""

    def render(self, chat: Chat, *, most: int | None) -> RenderedChat:
        require_continuable(chat)
        given = variables.with_defaults(chat.variables, self._defaults, thinking=chat.thinking)
        thinking = given.get("thinking") is None or bool(given["thinking"])
        effort = self._effort(chat.variables, given) if thinking else None
        writer = _Writer(thinking=thinking)
        with as_bad_input("The messages or tools are not JSON", ValueError, TypeError, RecursionError):
            writer.write(chat, effort)
        text = "".join(segment.text for segment in writer.segments)
        require_unicode(text)
        refuse_if_too_long(text, most, self._tokenizer.encode)
        return RenderedChat(text, self._encode(writer.segments))

    def _effort(self, asked: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
        """Return the effort to state, if any. The request's wins over the operator's under either name."""
        source = asked if _EFFORT in asked or variables.EFFORT in asked else given
        if _EFFORT not in source:
            return variables.known_effort(source.get(variables.EFFORT) or "max", self._efforts)
        effort: str | None = source[_EFFORT]
        if effort is not None and effort not in self._efforts:
            raise BadInputError(f"{_EFFORT} cannot be {effort!r:.80}. Choose {', '.join(self._efforts)}.")
        return effort

    def _encode(self, segments: Sequence[_Segment]) -> list[int]:
        encode_plain = cache(self._tokenizer.encode_plain)  # Most segments are the same few words.
        tokens = []
        for text, is_marker in segments:
            tokens += [self._tokenizer.added_tokens[text]] if is_marker else encode_plain(text)
        return tokens


class _Writer:
    """A writer collects the segments of one prompt."""

    def __init__(self, *, thinking: bool) -> None:
        self.segments: list[_Segment] = []
        self._thinking = thinking
        self._calls: Sequence[CallItem] = ()  # of the model's last turn
        self._names: dict[str | None, str] = {}  # of those calls, by id
        self._results = 0  # since that turn

    def write(self, chat: Chat, effort: str | None) -> None:
        use = chat.tools
        if use.has_tools:
            self._declare(_TOOLS, use.offered or use.withheld)
        if effort:
            self._note("thinking-effort", _EFFORT_NOTE.format(effort))
        *earlier, last = chat.items
        for item in earlier if chat.continue_final_message else chat.items:
            self._item(item)
        if use.required or (use.forbids_calls and declares_tools(chat)):
            self._note("tool-choice", _MUST_CALL if use.required else _MUST_NOT_CALL)
        if chat.output:
            self._format(chat.output)
        if chat.continue_final_message:
            assert isinstance(last, ModelTurn)
            self._begin_turn(last)
        elif chat.add_generation_prompt:
            self._open(MESSAGE, {"role": "assistant"})
            self._open(THINK if self._thinking else RESPONSE)

    def _item(self, item: ConversationItem) -> None:
        if isinstance(item, PromptItem):
            self._prompt(item)
        elif isinstance(item, ResultItem):
            self._result(item)
        else:
            self._turn(item)

    def _prompt(self, item: PromptItem) -> None:
        tools = _tools_declared_by(item)
        if tools:
            self._declare(_MORE_TOOLS, tools)
        if item.text or not tools:
            self._message({"role": role_of(item), **_name_of(item)}, item.parts)

    def _result(self, result: ResultItem) -> None:
        """Write a result under the name of its call, which its id, its own fields or else its place gives."""
        name = self._names.get(result.call_id) or result.extras.get("tool") or result.extras.get("name")
        if not name and self._results < len(self._calls):
            name = self._calls[self._results].name
        if not name:
            self._prompt(as_users(result))
            return
        self._results += 1
        self._message({"role": "tool", "tool": str(name), "index": str(self._results)}, result.parts)

    def _turn(self, turn: ModelTurn) -> None:
        self._calls = turn.calls
        self._names = {call.id: call.name for call in self._calls}
        if len(self._names) < len(self._calls):  # Ids that repeat tell nothing.
            self._names = {}
        self._results = 0
        self._begin_turn(turn)
        self._close(RESPONSE)
        if self._calls:
            with self._element(XTML.section):
                for index, call in enumerate(self._calls, 1):
                    self._call(call, index)
        self._end_message()

    def _begin_turn(self, turn: ModelTurn) -> None:
        """Write a turn up to the end of its content."""
        self._open(MESSAGE, {"role": "assistant", **_name_of(turn)})
        if self._thinking:
            with self._element(THINK):
                self._text(turn.reasoning if turn.reasoning.strip() else "")
        self._open(RESPONSE)
        self._text(turn.text)

    def _call(self, call: CallItem, index: int) -> None:
        with self._element(XTML.call, XTML.call_attributes(call.name, index)):
            for key, value in call.arguments.items():
                with self._element(XTML.argument, XTML.argument_attributes(str(key), value)):
                    self._text(bare(value))

    def _declare(self, heading: str, tools: Sequence[FunctionTool]) -> None:
        self._note("tool-declare", heading + _json_block([tool.for_template() for tool in tools]))

    def _format(self, output: StructuredOutputsParams) -> None:
        """State a format of JSON. The model has no words for the others."""
        if output.json_object:
            self._note("response-format", _FORMAT_NOTE.format("json_object"))
        elif output.json is not None:
            with as_bad_input("The schema is not JSON", ValueError):
                schema = _json_block(schema_of(output))
            self._note("response-format", _FORMAT_NOTE.format("json_schema") + _SCHEMA_NOTE + schema)

    def _note(self, kind: str, text: str) -> None:
        self._message({"role": "system", "type": kind}, [text])

    def _message(self, attributes: Mapping[str, str], parts: Sequence[Part]) -> None:
        self._open(MESSAGE, attributes)
        self._text(*(part if isinstance(part, str) else part.note() for part in parts))
        self._end_message()

    def _end_message(self) -> None:
        self._close(MESSAGE)
        self._marker(END_OF_MESSAGE)

    @contextmanager
    def _element(self, name: str, attributes: Mapping[str, str] | None = None) -> Iterator[None]:
        self._open(name, attributes)
        yield
        self._close(name)

    def _open(self, name: str, attributes: Mapping[str, str] | None = None) -> None:
        self._marker(OPEN)
        self._text(name)
        for key, value in (attributes or {}).items():
            self._text(f" {key}", '="', XTML.escape(value), '"')
        self._marker(SEP)

    def _close(self, name: str) -> None:
        self._marker(CLOSE)
        self._text(name)
        self._marker(SEP)

    def _marker(self, marker: str) -> None:
        self.segments.append(_Segment(marker, is_marker=True))

    def _text(self, *texts: str) -> None:
        self.segments += map(_Segment, texts)


def declares_tools(chat: Chat) -> bool:
    """Say whether the request, or any of its messages, has tools."""
    return chat.tools.has_tools or any(_tools_declared_by(item) for item in chat.items)


def _tools_declared_by(item: ConversationItem) -> tuple[FunctionTool, ...]:
    """Return the tools that a system message adds in the course of a conversation."""
    if not isinstance(item, PromptItem) or item.role == "user":
        return ()
    tools = item.extras.get("tools", [])
    if not isinstance(tools, list):
        raise BadInputError("A message's tools must be a list.")
    return ToolUse.parse(tools).offered


def _is_k31(config: Config) -> bool:
    """K3.1 has a type of its own in some configs, and an indexer in all."""
    has_indexer = any(each.only("dsa_config") for each in (config, config.section("text_config")))
    return has_indexer or config.get("model_type", str, "") == "kimi_k31"


def _name_of(item: PromptItem | ModelTurn) -> dict[str, str]:
    name = item.extras.get("name")
    return {"name": str(name)} if name else {}


def _json_block(value: Any) -> str:
    compact = json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True, separators=(",", ":"))
    return f"```json\n{compact}\n```"
