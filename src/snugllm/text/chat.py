"""A chat becomes a prompt here, along with the form that its answer will have."""

from dataclasses import dataclass, replace

from snugllm.spec.errors import BadInputError
from snugllm.text.conversation import Chat, refuse_attached_question, tidied
from snugllm.text.dialects.dialect import Dialect
from snugllm.text.dialects.form import AnswerForm
from snugllm.text.items import ResultItem


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    form: AnswerForm


def encode_chat(chat: Chat, dialect: Dialect, *, most: int | None = None) -> ChatPrompt:
    """Render and tokenise a chat. One that has clearly more than `most` tokens is refused."""
    dialect.renderer.require_usable()
    if chat.tools.offered and not dialect.has_calls:
        raise BadInputError(
            "The request has tools, and Snug knows of no syntax in which this model calls them. "
            "Name one with --tool-call-parser, or leave tools out."
        )
    refuse_attached_question(chat.items)
    chat = tidied(chat, dialect.split)
    prompt = dialect.renderer.render(chat, most=most)
    form = dialect.form_after(chat, prompt.text)
    return ChatPrompt(prompt.tokens, replace(form, in_tool_loop=isinstance(chat.items[-1], ResultItem)))
