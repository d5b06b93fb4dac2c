"""A renderer is the half of a dialect that writes a conversation's items as a prompt."""

from typing import NamedTuple, Protocol

from snugllm.text.conversation import Chat


class RenderedChat(NamedTuple):
    text: str  # Its ending shows whether the prompt has opened the reasoning.
    tokens: list[int]


class Renderer(Protocol):
    """Most models publish a Jinja template, which `TemplateRenderer` runs. Any other needs a renderer of its own."""

    @property
    def exists(self) -> bool:
        """Say whether the model has a format for chats, even a faulty one."""

    def require_usable(self) -> None:
        """Raise `BadInputError` if no chat can be rendered."""

    def render(self, chat: Chat, *, most: int | None) -> RenderedChat:
        """Write and tokenise a tidied chat, unless it has clearly more than `most` tokens.

        The renderer tokenises, since only it can tell its own markers from the client's text, which must never
        become a control token.
        """
