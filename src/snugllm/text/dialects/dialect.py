"""A dialect is the way in which one model writes its reasoning and its tool calls: between tags, or on channels."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.text.dialects import harmony
from snugllm.text.dialects.form import AnswerForm, ChannelForm, ReasoningState, TagForm
from snugllm.text.dialects.harmony import HARMONY, Channels
from snugllm.text.dialects.markup import THINK_TAGS, ReasoningSyntax, ToolSyntax
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax
from snugllm.text.tools import ToolUse


class RenderedChat(NamedTuple):
    """This is what the form of an answer depends on."""

    text: str
    tools: ToolUse | None  # None if the request has none
    earlier_calls: int
    is_continued: bool  # The answer goes on with the last message.


class Dialect(Protocol):
    @property
    def has_calls(self) -> bool:
        """Say whether the model's calls can be read."""

    @property
    def calls(self) -> ToolSyntax | None:
        """Return the syntax in which calls can be written into a message's text, if there is one."""

    @property
    def efforts(self) -> tuple[str, ...] | None:
        """Return the values of `reasoning_effort` that the model knows, or None if only its template can tell."""

    def form_after(self, chat: RenderedChat) -> AnswerForm: ...

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        """Return the form that a grammar follows after a prompt with this ending, which need not be a chat."""

    def split(self, answer: str, template: str) -> tuple[str, str]:
        """Return the reasoning and the content of an earlier answer that a client sends back unparsed."""


@dataclass(frozen=True)
class TagDialect:
    """This has a syntax for each thing that the model writes besides content, or None if it writes no such."""

    calls: ToolSyntax | None
    reasoning: ReasoningSyntax | None
    efforts: None = None

    @property
    def has_calls(self) -> bool:
        return self.calls is not None

    def form_after(self, chat: RenderedChat) -> AnswerForm:
        return TagForm(
            reasoning=None if chat.is_continued else self._reasoning_after(chat.text),
            syntax=self.calls if chat.tools else None,
            tools=chat.tools or ToolUse(),
            earlier_calls=chat.earlier_calls,
            thoughts=self.reasoning or THINK_TAGS,
        )

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        if not isinstance(form, TagForm) or form.reasoning:
            return form
        if self.reasoning and self.reasoning.is_opened_by(ending):
            return replace(form, reasoning="open", thoughts=self.reasoning)
        return form

    def split(self, answer: str, template: str) -> tuple[str, str]:
        """A template that knows nothing of the reasoning would drop it, so there it stays in the content."""
        syntax = self.reasoning or THINK_TAGS
        return syntax.split(answer) if syntax.closer in template else ("", answer)

    def _reasoning_after(self, prompt: str) -> ReasoningState | None:
        syntax = self.reasoning
        if syntax is None:
            return None
        if prompt.rstrip().endswith(syntax.closer):
            return "closed"
        if syntax.is_opened_by(prompt) or syntax.starts_open:
            return "open"
        return "possible"


@dataclass(frozen=True)
class ChannelDialect:
    """This is Harmony. Its headers are always read, even where the options turn off one of the parsers."""

    has_calls: bool
    reads_reasoning: bool
    calls: None = None
    efforts: tuple[str, ...] = harmony.EFFORTS

    def form_after(self, chat: RenderedChat) -> AnswerForm:
        return ChannelForm(
            tools=chat.tools or ToolUse(),
            reads_calls=self.has_calls and chat.tools is not None,
            reads_reasoning=self.reads_reasoning,
            in_final=chat.is_continued,
        )

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        return form

    def split(self, answer: str, template: str) -> tuple[str, str]:
        return harmony.split(answer)


def choose_dialect(options: Options, *, template: str, own_template: str) -> Dialect:
    """Return the dialect that the options name, or else the one that the chat templates show.

    The model's own template counts too, since one that the operator gives may say less about the model.
    """
    parser = options.tool_call_parser
    calls = tool_syntax(parser, template=template) or tool_syntax(parser, template=own_template)
    reasoning = reasoning_syntax(options.reasoning_parser, template=template + own_template)
    # With both parsers off, Harmony's headers must still be told from the text.
    has_only_headers = not calls and not reasoning and re.search(HARMONY.sign, template + own_template)
    if not (isinstance(calls, Channels) or isinstance(reasoning, Channels) or has_only_headers):
        return TagDialect(calls=calls, reasoning=reasoning)
    if isinstance(calls, ToolSyntax) or isinstance(reasoning, ReasoningSyntax):
        raise BadInputError(
            f"--tool-call-parser {parser} and --reasoning-parser {options.reasoning_parser} mix tags with the "
            "channels of gpt-oss, which hold both calls and reasoning. Leave both flags out, or give gpt-oss to both."
        )
    return ChannelDialect(
        has_calls=calls is not None or parser == "auto",
        reads_reasoning=reasoning is not None or options.reasoning_parser == "auto",
    )
