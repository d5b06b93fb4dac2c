"""From a conversation to a prompt, and to the form that its answer will have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.spec.syntaxes import THINK, THINK_END, reasoning_syntax, tool_syntax
from snugllm.system.console import warn
from snugllm.text.conversation import Message, plain_messages
from snugllm.text.dialects.form import AnswerForm, ReasoningState
from snugllm.text.templates.adapter import ToolTemplate
from snugllm.text.tokenising.escaping import Escaper
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import ToolUse

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Families differ in the name.


@dataclass(frozen=True)
class Chat:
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
    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self._tokenizer = tokenizer
        self._escape = Escaper(tokenizer.control_tokens)
        if tokenizer.template.fault:
            warn(f"{tokenizer.template.fault} Chats will be refused, unless --chat-template gives another.")
        # A template of the operator's may say less about the model than its own does.
        given, own = tokenizer.template_source, tokenizer.own_template_source
        self.syntax = tool_syntax(options.tool_call_parser, given) or tool_syntax(options.tool_call_parser, own)
        self.reasoning = reasoning_syntax(options.reasoning_parser, given + own)
        self._template = ToolTemplate(tokenizer.render, self.syntax)
        self._has_developer = bool(re.search("""["']developer["']""", given))

    @property
    def writes_tools_itself(self) -> bool:
        return bool(self.syntax and self._tokenizer.template.is_usable and not self._template.shows_tools)

    def encode(self, chat: Chat, *, most: int | None = None) -> ChatPrompt:
        """Render and tokenise a chat. One that has clearly more than `most` tokens is refused."""
        self._tokenizer.template.require_usable()
        use = chat.tools or ToolUse()
        if use.offered and self.syntax is None:
            raise BadInputError(
                "The request has tools, and Snug knows of no syntax in which this model calls them. "
                "Name one with --tool-call-parser, or leave tools out."
            )
        plain = plain_messages(chat.messages, split_reasoning=THINK_END in self._tokenizer.template_source)
        for message in plain:
            if message["role"] == "developer" and not self._has_developer:
                message["role"] = "system"
        tools = self._escape([tool.for_template() for tool in use.offered])
        text = self._tokenizer.render(
            self._template.adapt(self._escape(plain), tools),
            tools if tools and self._template.shows_tools else None,
            self._escape(_variables(chat)),
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
        )
        tokens = self._tokenizer.encode_escaped(text, most=most)
        self._require_tools_shown(use, text)
        form = AnswerForm(
            reasoning=None if chat.continue_final_message else self._reasoning_after(text),
            syntax=self.syntax if chat.tools else None,
            tools=use,
            earlier_calls=sum(len(message.get("tool_calls", ())) for message in plain),
        )
        return ChatPrompt(tokens, form)

    def _require_tools_shown(self, use: ToolUse, prompt: str) -> None:
        """Templates list tools in order, so each search starts at the last find, and many tools take one pass."""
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

    def _reasoning_after(self, prompt: str) -> ReasoningState | None:
        if self.reasoning is None:
            return None
        ending = prompt.rstrip()
        if ending.endswith(THINK_END):
            return "closed"
        return "open" if ending.endswith(THINK) or self.reasoning == "untagged" else "possible"


def _variables(chat: Chat) -> dict[str, Any]:
    thinking = next((chat.variables[name] for name in _THINKING_SWITCHES if name in chat.variables), chat.thinking)
    return {**({} if thinking is None else dict.fromkeys(_THINKING_SWITCHES, thinking)), **chat.variables}
