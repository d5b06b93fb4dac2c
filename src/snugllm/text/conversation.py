"""Every request for an answer to a conversation translates to a chat, whose items are tidied before any is rendered."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, TypeAlias

from snugllm.spec.sampling import StructuredOutputsParams
from snugllm.text.attachments import Attachment
from snugllm.text.items import AnswerItem, ConversationItem, ModelTurn, PromptItem, ReasoningItem, ResultItem
from snugllm.text.tools import ToolUse

Split: TypeAlias = Callable[[str], tuple[str, str]]
"""Such a function parts an unparsed answer into its reasoning and its content."""


@dataclass(frozen=True)
class Chat:
    """A chat is a conversation, with all else that its prompt depends on."""

    items: Sequence[ConversationItem]
    tools: ToolUse = field(default_factory=ToolUse)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the renderer
    thinking: bool | None = None  # unless the variables say
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    output: StructuredOutputsParams | None = None  # the answer's format, which only some prompts state

    @property
    def opens_turn(self) -> bool:
        """This says whether the prompt ends with the start of a new answer."""
        return self.add_generation_prompt and not self.continue_final_message

    @property
    def earlier_calls(self) -> int:
        return sum(len(item.calls) for item in self.items if isinstance(item, ModelTurn))


def tidied(chat: Chat, split: Split) -> Chat:
    """Put results in the order of their calls, and take out reasoning that stands in an earlier answer's text."""
    items: list[ConversationItem] = []
    for are_results, group in groupby(chat.items, key=lambda item: isinstance(item, ResultItem)):
        if are_results and items and isinstance(items[-1], ModelTurn):
            items += _in_order_of_calls(group, items[-1])
        else:
            items += [_with_reasoning_apart(item, split) if isinstance(item, ModelTurn) else item for item in group]
    return replace(chat, items=items)


def refuse_attached_question(items: Sequence[ConversationItem]) -> None:
    """Refuse an attachment in the user's newest message, since it is asked about. Any other becomes a note."""
    question = _question(items)
    for part in question.parts if question else ():
        if isinstance(part, Attachment):
            raise part.refusal()


def _in_order_of_calls(results: Iterable[Any], turn: ModelTurn) -> list[ResultItem]:
    """Sort results. Most prompts show no ids, so only its place says which call a result answers."""
    places = {call.id: place for place, call in enumerate(turn.calls)}
    return sorted(results, key=lambda result: places.get(str(result.call_id), len(places)))


def _with_reasoning_apart(turn: ModelTurn, split: Split) -> ModelTurn:
    if turn.reasoning:
        return turn
    reasoning, text = split(turn.text)
    if text == turn.text:
        return turn
    return replace(turn, items=[ReasoningItem(reasoning), AnswerItem(text), *turn.calls])


def _question(items: Sequence[ConversationItem]) -> PromptItem | None:
    """Return the message that the user has just written, if the conversation ends in one.

    Agents put reminders after it as system messages. They also pass a tool's picture as a user's message that follows
    the results, which is no question.
    """
    match [item for item in items if not _is_instruction(item)]:
        case [*_, ResultItem(), _]:
            return None
        case [*_, PromptItem(role="user") as question]:
            return question
    return None


def _is_instruction(item: ConversationItem) -> bool:
    return isinstance(item, PromptItem) and item.role in ("system", "developer")
