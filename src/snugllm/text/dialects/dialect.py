"""A dialect is how one model reads a conversation, and how it writes reasoning and calls."""

import re
from dataclasses import dataclass, replace
from typing import Protocol

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.text.conversation import Chat
from snugllm.text.dialects import harmony, xtml
from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.dialects.form import AnswerForm, ChannelForm, ReasoningState, TagForm, XtmlForm
from snugllm.text.dialects.harmony import HARMONY, Channels
from snugllm.text.dialects.markup import THINK_TAGS, CallSyntax, ReasoningSyntax
from snugllm.text.dialects.renderer import Renderer
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax
from snugllm.text.dialects.xtml import XTML
from snugllm.text.renderers.built_in import built_in_format
from snugllm.text.renderers.kimi_k3 import declares_tools
from snugllm.text.templates.prompting import TemplateRenderer
from snugllm.text.tokenizer import Tokenizer


class Dialect(Protocol):
    @property
    def renderer(self) -> Renderer: ...

    @property
    def has_calls(self) -> bool:
        """Say whether the model's calls can be read."""

    def form_after(self, chat: Chat, prompt: str) -> AnswerForm:
        """Return the form of the answer to a chat, which was rendered as this prompt."""

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        """Return the form that a grammar follows after a prompt with this ending, which need not be a chat."""

    def split(self, answer: str) -> tuple[str, str]:
        """Return the reasoning and the content of an earlier answer that a client sends back unparsed."""


@dataclass(frozen=True)
class TagDialect:
    """This has a syntax for each thing that the model writes besides content, or None if it writes no such."""

    renderer: Renderer
    calls: CallSyntax | None
    reasoning: ReasoningSyntax | None
    renders_reasoning: bool  # Otherwise an earlier answer's would be dropped, so it stays in the content.

    @property
    def has_calls(self) -> bool:
        return self.calls is not None

    def form_after(self, chat: Chat, prompt: str) -> AnswerForm:
        return TagForm(
            reasoning=None if chat.continue_final_message else self._reasoning_after(prompt),
            syntax=self.calls if chat.tools.has_tools else None,
            tools=chat.tools,
            earlier_calls=chat.earlier_calls,
            thoughts=self.reasoning or THINK_TAGS,
        )

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        if not isinstance(form, TagForm) or form.reasoning:
            return form
        if self.reasoning and self.reasoning.is_opened_by(ending):
            return replace(form, reasoning="open", thoughts=self.reasoning)
        return form

    def split(self, answer: str) -> tuple[str, str]:
        syntax = self.reasoning or THINK_TAGS
        return syntax.split(answer) if self.renders_reasoning else ("", answer)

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

    renderer: Renderer
    has_calls: bool
    reads_reasoning: bool

    def form_after(self, chat: Chat, prompt: str) -> AnswerForm:
        return ChannelForm(
            tools=chat.tools,
            reads_calls=self.has_calls and chat.tools.has_tools,
            reads_reasoning=self.reads_reasoning,
            in_final=chat.continue_final_message,
        )

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        return form

    def split(self, answer: str) -> tuple[str, str]:
        return harmony.split(answer)


@dataclass(frozen=True)
class XtmlDialect:
    """This is Kimi-K3's. The elements around its content are always read, even where the parsers are turned off."""

    renderer: Renderer
    has_calls: bool
    reads_reasoning: bool

    def form_after(self, chat: Chat, prompt: str) -> AnswerForm:
        return XtmlForm(
            opened=xtml.RESPONSE if chat.continue_final_message else xtml.opened_by(prompt),
            tools=chat.tools,
            reads_calls=self.has_calls and declares_tools(chat),
            reads_reasoning=self.reads_reasoning,
        )

    def form_for_grammar(self, form: AnswerForm, ending: str) -> AnswerForm:
        if isinstance(form, TagForm) and xtml.opened_by(ending) == xtml.THINK:
            return XtmlForm(opened=xtml.THINK)
        return form

    def split(self, answer: str) -> tuple[str, str]:
        return xtml.split(answer)


def choose_dialect(options: Options, tokenizer: Tokenizer, source: ModelSource, config: Config) -> Dialect:
    """Return the dialect that the options name, or else the one that the chat templates show.

    The model's own template counts too, since one that the operator gives may say less about the model.
    """
    defaults = options.default_chat_template_kwargs or {}
    built_in = built_in_format(tokenizer, defaults, source, config)
    own_template = built_in.sample if built_in else tokenizer.template.own_source
    template = own_template if options.chat_template is None else tokenizer.template.source
    parser = options.tool_call_parser
    calls = tool_syntax(parser, template=template) or tool_syntax(parser, template=own_template)
    reasoning = reasoning_syntax(options.reasoning_parser, template=template + own_template)

    def renderer(syntax: CallSyntax | None, efforts: tuple[str, ...] | None = None) -> Renderer:
        if built_in and options.chat_template is None:
            return built_in.renderer
        return TemplateRenderer(tokenizer, defaults, calls=syntax, efforts=efforts)

    def speaks(whole: Channels | ElementSyntax, family: str) -> bool:
        """Say whether the model has this format, which holds both calls and reasoning."""
        chosen = [each for each in (calls, reasoning) if each]
        if not chosen:  # With both parsers off, its markup must still be told from the text.
            return bool(re.search(whole.sign, template + own_template))
        if whole in chosen and any(each != whole for each in chosen):
            raise BadInputError(
                f"--tool-call-parser {parser} and --reasoning-parser {options.reasoning_parser} mix tags with the "
                f"format of {family}, which holds both calls and reasoning. "
                f"Leave both flags out, or give {family} to both."
            )
        return whole in chosen

    has_calls = calls is not None or parser == "auto"
    reads_reasoning = reasoning is not None or options.reasoning_parser == "auto"
    if speaks(HARMONY, "gpt-oss"):
        return ChannelDialect(renderer(None, harmony.EFFORTS), has_calls=has_calls, reads_reasoning=reads_reasoning)
    if speaks(XTML, "kimi_k3"):
        return XtmlDialect(renderer(XTML), has_calls=has_calls, reads_reasoning=reads_reasoning)
    assert not isinstance(calls, Channels)
    assert not isinstance(reasoning, Channels | ElementSyntax)
    return TagDialect(
        renderer=renderer(calls),
        calls=calls,
        reasoning=reasoning,
        renders_reasoning=(reasoning or THINK_TAGS).closer in template,
    )
