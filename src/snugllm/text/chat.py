"""A chat becomes a prompt here, along with the form that its answer will have."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.text.attachments import with_notes
from snugllm.text.conversation import Message, plain_messages
from snugllm.text.dialects.dialect import RenderedChat, choose_dialect
from snugllm.text.dialects.form import AnswerForm
from snugllm.text.templates.adapter import TemplateAdapter
from snugllm.text.templates.variables import TemplateVariables
from snugllm.text.tokenising.escaping import Escaper
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import ToolUse

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chat:
    """A chat is what every API's request translates to. Its messages are in OpenAI's form."""

    messages: Sequence[Message]
    tools: ToolUse | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    thinking: bool | None = None  # unless the variables say
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    form: AnswerForm


class ChatEncoder:
    """An encoder renders and tokenises the chats of one model."""

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        template = tokenizer.template
        if template.fault:
            logger.warning("%s Chats will be refused, unless --chat-template gives another.", template.fault)
        self.dialect = choose_dialect(options, template=template.source, own_template=template.own_source)
        self._tokenizer = tokenizer
        self._template = template
        self._adapter = TemplateAdapter(template, self.dialect.calls)
        self._escape = Escaper(tokenizer.control_tokens)
        self._variables = TemplateVariables(template, self.dialect.efforts, options.default_chat_template_kwargs or {})

    @property
    def writes_tools_itself(self) -> bool:
        return bool(self.dialect.calls and self._template.is_usable and not self._adapter.shows_tools)

    def encode(self, chat: Chat, *, most: int | None = None) -> ChatPrompt:
        """Render and tokenise a chat. One that has clearly more than `most` tokens is refused."""
        self._template.require_usable()
        use = chat.tools or ToolUse()
        if use.offered and not self.dialect.has_calls:
            raise BadInputError(
                "The request has tools, and Snug knows of no syntax in which this model calls them. "
                "Name one with --tool-call-parser, or leave tools out."
            )
        messages = plain_messages(
            with_notes(chat.messages), partial(self.dialect.split, template=self._template.source)
        )
        tools = self._escape([tool.for_template() for tool in use.offered])
        text = self._template.render(
            messages=self._adapter.adapt(messages=self._escape(messages), tools=tools),
            tools=self._adapter.adapt_tools(tools),
            variables=self._escape(self._variables(chat.variables, thinking=chat.thinking)),
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
        )
        tokens = self._tokenizer.encode_escaped(text, most=most)
        self._require_tools_shown(use, text)
        rendered = RenderedChat(
            text=text,
            tools=chat.tools,
            earlier_calls=sum(len(message.get("tool_calls", ())) for message in messages),
            is_continued=chat.continue_final_message,
        )
        form = self.dialect.form_after(rendered)
        return ChatPrompt(tokens, replace(form, in_tool_loop=messages[-1]["role"] == "tool"))

    def _require_tools_shown(self, use: ToolUse, prompt: str) -> None:
        """Refuse a prompt that lacks one of the tools.

        Templates list tools in order, so each search starts at the last find, and many tools take one pass.
        """
        place = 0
        for tool in use.offered:
            name = self._escape(tool.name)
            place = prompt.find(name, place)
            if place < 0:
                place = prompt.find(name)
            if place < 0:
                raise BadInputError(
                    f"The chat template dropped the tool {tool.name}. Give another with --chat-template."
                )
