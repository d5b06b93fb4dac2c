"""A dialect renders its chats with this, if the model or the operator gives a Jinja template."""

import logging
from collections.abc import Mapping
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.text.conversation import Chat
from snugllm.text.dialects.markup import CallSyntax
from snugllm.text.dialects.renderer import RenderedChat
from snugllm.text.templates.adapter import TemplateAdapter
from snugllm.text.templates.variables import TemplateVariables
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import ToolUse

logger = logging.getLogger(__name__)


class TemplateRenderer:
    """This renderer escapes the client's text, adapts it to the template, and tokenises what the template writes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        *,
        calls: CallSyntax | None = None,
        efforts: tuple[str, ...] | None = None,
    ) -> None:
        """`calls` writes a call into a message's text. Without `efforts`, the template shows which ones it knows."""
        template = tokenizer.template
        self._tokenizer = tokenizer
        self._template = template
        self._escape = tokenizer.escape
        self._adapter = TemplateAdapter(template, calls, self._escape)
        self._variables = TemplateVariables(template, efforts, defaults)
        if template.fault:
            logger.warning("%s Chats will be refused, unless --chat-template gives another.", template.fault)
        if calls and template.is_usable and not self._adapter.shows_tools:
            logger.warning("The chat template does not show tools, so Snug describes any in the system message.")

    @property
    def exists(self) -> bool:
        return self._template.exists

    def require_usable(self) -> None:
        self._template.require_usable()

    def render(self, chat: Chat, *, most: int | None) -> RenderedChat:
        use = chat.tools
        tools = self._escape([tool.for_template() for tool in use.offered])
        text = self._template.render(
            messages=self._adapter.adapt(chat.items, tools),
            tools=self._adapter.adapt_tools(tools),
            variables=self._escape(self._variables(chat.variables, thinking=chat.thinking)),
            add_generation_prompt=chat.opens_turn,
            continue_final_message=chat.continue_final_message,
        )
        tokens = self._tokenizer.encode_escaped(text, most=most)
        self._require_tools_shown(use, text)
        return RenderedChat(text, tokens)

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
