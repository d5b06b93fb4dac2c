"""A conversation is a list of typed items. Each API translates to them, and each dialect renders them.

An item's `extras` are the other fields of the client's message, such as `name`, which a dialect may show.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from snugllm.spec.errors import BadInputError
from snugllm.text.attachments import Attachment
from snugllm.text.tools import read_arguments

_LONGEST_NAME = 512  # of an earlier call. Templates may repeat it for each of thousands of results.

Part: TypeAlias = str | Attachment


def text_of(parts: Iterable[Part], *, gap: str = "\n") -> str:
    """Return the parts as one text, with a note for each attachment."""
    return gap.join(part if isinstance(part, str) else part.note() for part in parts)


class _HasParts:
    parts: Sequence[Part]

    @property
    def text(self) -> str:
        return text_of(self.parts)


@dataclass(frozen=True)
class PromptItem(_HasParts):
    """This is what the user or the operator says to the model."""

    role: str  # system, developer or user. The Python API also passes on a role that only some template knows.
    parts: Sequence[Part]
    extras: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ResultItem(_HasParts):
    """This is what a tool gave for a call."""

    call_id: str | None  # None if only its place says which call it answers
    parts: Sequence[Part]
    extras: Mapping[str, Any] = field(default_factory=dict)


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
    arguments: Mapping[str, Any]

    @classmethod
    def parse(cls, *, call_id: str, name: str, arguments: Any) -> Self:
        """Check a client's copy of a call, whose arguments are JSON text or the object that it spells."""
        if len(name) > _LONGEST_NAME:
            raise BadInputError(
                f"The name of the earlier call to {name!r:.80} has more than {_LONGEST_NAME} characters."
            )
        if isinstance(arguments, str):
            arguments = read_arguments(arguments)
        if not isinstance(arguments, Mapping):
            raise BadInputError(f"The arguments of the earlier call to {name!r:.80} must be JSON text or an object.")
        return cls(call_id, name, arguments)

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


ModelItem: TypeAlias = AnswerItem | ReasoningItem | CallItem


@dataclass(frozen=True)
class ModelTurn:
    """This holds the items that the model wrote in one go. Prompts mark where each turn begins and ends."""

    items: Sequence[ModelItem]
    extras: Mapping[str, Any] = field(default_factory=dict)

    @property
    def reasoning(self) -> str:
        return "".join(item.text for item in self.items if isinstance(item, ReasoningItem))

    @property
    def text(self) -> str:
        return "".join(item.text for item in self.items if isinstance(item, AnswerItem))

    @property
    def calls(self) -> list[CallItem]:
        return [item for item in self.items if isinstance(item, CallItem)]


ConversationItem: TypeAlias = PromptItem | ModelTurn | ResultItem
LooseItem: TypeAlias = PromptItem | ModelItem | ResultItem
"""Some APIs list the model's items one by one, and do not say where its turns end."""


def said_by(role: str, parts: Sequence[Part]) -> PromptItem | AnswerItem:
    """Return the item for what a message says."""
    return AnswerItem(text_of(parts)) if role == "assistant" else PromptItem(role, parts)


def in_turns(items: Iterable[LooseItem]) -> list[ConversationItem]:
    """Gather the model's items into turns."""
    gathered: list[ConversationItem] = []
    turn: list[ModelItem] = []
    for item in items:
        if turn and _ends_turn(turn, item):
            gathered.append(ModelTurn(turn))
            turn = []
        if isinstance(item, ModelItem):
            turn.append(item)
        else:
            gathered.append(item)
    if turn:
        gathered.append(ModelTurn(turn))
    return gathered


def _ends_turn(turn: Sequence[ModelItem], item: LooseItem) -> bool:
    """One turn may go back and forth between reasoning, text and calls, but it never has two texts in a row."""
    if isinstance(item, AnswerItem):
        return isinstance(turn[-1], AnswerItem)
    return not isinstance(item, ModelItem)
