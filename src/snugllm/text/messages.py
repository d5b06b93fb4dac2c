"""Messages in OpenAI's form, which its chat API and the Python API take, are translated to items here."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from snugllm.spec.errors import BadInputError
from snugllm.text.attachments import Attachment
from snugllm.text.custom_tools import as_arguments
from snugllm.text.items import (
    AnswerItem,
    CallItem,
    ConversationItem,
    ModelTurn,
    Part,
    PromptItem,
    ReasoningItem,
    ResultItem,
    text_of,
)

_TEXT_KINDS = ("text", "input_text", "output_text", "refusal")  # of the parts of a message's content

Message: TypeAlias = Mapping[str, Any]


def read_messages(messages: Sequence[Message]) -> list[ConversationItem]:
    """Return one item for each message."""
    if not messages or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages):
        raise BadInputError("messages must be a list of at least one message, each with a role and content.")
    return [_read_message(message) for message in messages]


def read_parts(content: Any) -> list[Part]:
    """Return the parts of a message's content, which is a string or a list. All the APIs spell a text part alike."""
    if content is None:
        return []
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise BadInputError("A message's content must be a string or a list of parts.")
    return [read_part(part) for part in content]


def read_part(part: Mapping[str, Any]) -> Part:
    kind = part.get("type")
    if isinstance(kind, str) and kind not in _TEXT_KINDS:
        return Attachment(kind)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(kind, str) or not isinstance(text, str):
        raise BadInputError(f"Snug reads only content parts that hold text, and not this {kind!r:.80}.")
    return text


def _read_message(message: Message) -> ConversationItem:
    extras = {key: value for key, value in message.items() if value is not None}
    role = extras.pop("role")
    parts = read_parts(extras.pop("content", None))
    calls = _read_calls(extras.pop("tool_calls", None) or [])
    if role == "assistant":
        return ModelTurn([ReasoningItem(_reasoning_in(extras)), AnswerItem(text_of(parts)), *calls], extras)
    if calls:  # A template may know the model by another role.
        extras["tool_calls"] = [call.for_template() for call in calls]
    if role == "tool":
        call_id = extras.pop("tool_call_id", None)
        return ResultItem(None if call_id is None else str(call_id), parts, extras)
    return PromptItem(role, parts, extras)


def _reasoning_in(message: Message) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not reasoning and isinstance(message.get("thinking"), str):  # This is its name in gpt-oss's own examples.
        reasoning = message["thinking"]
    if not isinstance(reasoning, str):
        raise BadInputError("A message's reasoning must be a string.")
    return reasoning


def _read_calls(calls: Any) -> list[CallItem]:
    if not isinstance(calls, list):
        raise BadInputError("A message's tool_calls must be a list.")
    return [_read_call(call) for call in calls]


def _read_call(call: Any) -> CallItem:
    match call:
        case {"type": "custom", "custom": {"name": str(name), "input": str(text)}}:
            return CallItem.parse(call_id=str(call.get("id")), name=name, arguments=as_arguments(text))
        case {"function": {"name": str(name)} as function}:
            return CallItem.parse(call_id=str(call.get("id")), name=name, arguments=function.get("arguments") or {})
    raise BadInputError("Each of a message's tool_calls needs a function with a name, or a custom name and input.")
