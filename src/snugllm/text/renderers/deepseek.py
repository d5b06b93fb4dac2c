"""The formats of DeepSeek-V3.2 and V4 have the same markers, and write the model's turns alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, ClassVar

from snugllm.spec.errors import as_bad_input
from snugllm.text import variables
from snugllm.text.conversation import Chat
from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.dialects.markup import THINK_TAGS
from snugllm.text.dialects.renderer import RenderedChat
from snugllm.text.items import ConversationItem, ModelTurn, PromptItem
from snugllm.text.renderers.history import require_continuable, role_of
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import to_json

USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
_BEGIN = "<｜begin▁of▁sentence｜>"
_END = "<｜end▁of▁sentence｜>"


class DeepSeekRenderer(ABC):
    """A subclass writes the text, in which it escapes all that comes from the client."""

    exists = True
    syntax: ClassVar[ElementSyntax]
    tools_section: ClassVar[str]  # It has a place for the tools' schemas.

    def __init__(self, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._escape = tokenizer.escape

    def require_usable(self) -> None:  # noqa: B027
        """Do nothing, since the format is Snug's own code."""

    def render(self, chat: Chat, *, most: int | None) -> RenderedChat:
        require_continuable(chat)
        given = variables.with_defaults(chat.variables, self._defaults, thinking=chat.thinking)
        with as_bad_input("The messages or tools are not JSON", ValueError, TypeError, RecursionError):
            text = "".join([_BEGIN, *self._write(chat, given)])
        if chat.continue_final_message:
            text = text.removesuffix(_END)
        return RenderedChat(text, self._tokenizer.encode_escaped(text, most=most))

    @abstractmethod
    def _write(self, chat: Chat, given: Mapping[str, Any]) -> Iterator[str]:
        """Write what follows the first token. `given` has the request's variables and the operator's."""

    def _tools(self, chat: Chat) -> str:
        """Return what describes the tools, which follows the system message even if that is empty."""
        tools = [to_json(self._escape(tool.for_template()["function"])) for tool in chat.tools.offered]
        return "\n\n" + self.tools_section.format("\n".join(tools)) if tools else ""

    def _turn(self, turn: ModelTurn, *, thinks: bool) -> str:
        """Return a turn from behind its `first_tag`."""
        text: str = self._escape(turn.text)
        if thinks:
            text = self._escape(turn.reasoning) + THINK_TAGS.closer + text
        calls = [(self._escape(call.name), self._escape(call.arguments)) for call in turn.calls]
        if calls:
            text += "\n\n" + self.syntax.write(calls)
        return text + _END


def first_tag(*, thinks: bool) -> str:
    """Return the tag that begins a turn. One without reasoning has only the closer."""
    return THINK_TAGS.opener if thinks else THINK_TAGS.closer


def is_system(item: ConversationItem) -> bool:
    return isinstance(item, PromptItem) and role_of(item) == "system"


def leading(items: Sequence[ConversationItem]) -> list[PromptItem]:
    """Return the system messages at the start, which have no marker."""
    return [item for item in takewhile(is_system, items) if isinstance(item, PromptItem)]
