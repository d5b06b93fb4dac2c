"""A conversation is a list of typed items. Chat templates take messages, so the items are gathered into those."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from snugllm.text.attachments import text_with_notes

Content: TypeAlias = str | Sequence[Mapping[str, Any]]  # a text, or a list of parts


@dataclass(frozen=True)
class PromptItem:
    """This is what the user or the operator says to the model."""

    role: Literal["system", "developer", "user"]
    content: Content


@dataclass(frozen=True)
class AnswerItem:
    """This is what the model said to the user."""

    text: str


@dataclass(frozen=True)
class ReasoningItem:
    text: str


@dataclass(frozen=True)
class CallItem:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # JSON text, or the object that it spells


@dataclass(frozen=True)
class ResultItem:
    call_id: str
    content: Content


ModelItem: TypeAlias = AnswerItem | ReasoningItem | CallItem
ConversationItem: TypeAlias = PromptItem | ResultItem | ModelItem


def said_by(role: Literal["system", "developer", "user", "assistant"], content: Content) -> PromptItem | AnswerItem:
    """Return the item for what a message says."""
    if role != "assistant":
        return PromptItem(role, content)
    return AnswerItem(text_with_notes(content))


def as_messages(items: Iterable[ConversationItem]) -> list[dict[str, Any]]:
    """Return messages in OpenAI's form. The items of one turn of the model's become one message."""
    turns: list[list[ConversationItem]] = []
    for item in items:
        if turns and _is_same_turn(turns[-1][-1], item):
            turns[-1].append(item)
        else:
            turns.append([item])
    return [_message(turn) for turn in turns]


def _is_same_turn(earlier: ConversationItem, later: ConversationItem) -> bool:
    """One turn may go back and forth between reasoning, text and calls, but it never has two texts in a row."""
    if isinstance(earlier, AnswerItem) and isinstance(later, AnswerItem):
        return False
    return isinstance(earlier, ModelItem) and isinstance(later, ModelItem)


def _message(turn: Sequence[ConversationItem]) -> dict[str, Any]:
    first = turn[0]
    if isinstance(first, PromptItem):
        return {"role": first.role, "content": first.content}
    if isinstance(first, ResultItem):
        return {"role": "tool", "tool_call_id": first.call_id, "content": first.content}
    calls = [item for item in turn if isinstance(item, CallItem)]
    return {
        "role": "assistant",
        "content": "".join(item.text for item in turn if isinstance(item, AnswerItem)),
        "reasoning": "".join(item.text for item in turn if isinstance(item, ReasoningItem)) or None,
        "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in calls],
    }
