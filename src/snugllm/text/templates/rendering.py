"""This module chooses a chat template, tries it out, and runs it in transformers' sandbox."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options
from snugllm.text.templates.shortcuts import with_shortcuts
from snugllm.text.tokenising.escaping import BREAK

# transformers would take these for its own arguments.
_NOT_VARIABLES = {
    "conversation",
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tokenize",
    "return_dict",
    "return_tensors",
    "return_assistant_tokens_mask",
    "sanitize_control_tokens",
}

_PROBE = "31415926"  # No filter of case or of markup changes it.
_QUESTION = {"role": "user", "content": f"What follows {_PROBE}?"}
_AFTER_SYSTEM = [{"role": "system", "content": "Be brief."}, _QUESTION]
_CHOSEN_NAMES = ("default", "tool_use")  # transformers takes no other of a model's named templates by itself.


class GivenTemplate:
    """This is the template that --chat-template holds or names."""

    def __init__(self, option: str) -> None:
        if "{{" in option or "{%" in option or not option.strip():
            self.name = "The text of --chat-template"
            self.source = option
        else:
            self.name = f"The --chat-template file {option}"
            with as_bad_input("--chat-template is neither a Jinja template nor a readable file", OSError, ValueError):
                self.source = Path(option).expanduser().read_text(encoding="utf-8-sig")

    def check(self, backend: Any) -> None:
        fault = _fault(backend, self.source)
        if fault:
            raise BadInputError(f"{self.name} {fault}. Correct it, or leave it out to use the model's own template.")


class ChatTemplate:
    """This is the operator's template, or else the model's. A fault in the model's own refuses only chats."""

    def __init__(self, backend: Any, model: str, given: GivenTemplate | None) -> None:
        self._backend = backend
        self._model = model
        own = _own_templates(backend)
        self.own_source = "".join(str(source) for source in own.values())
        self.source = given.source if given else self.own_source
        self.exists = bool(given or own)
        self.fault: str | None = None
        if given:
            given.check(backend)
            in_use = [given.source]
        else:
            in_use = [own[name] for name in _CHOSEN_NAMES if name in own]
            self.fault = _first_fault(backend, in_use, model=model)
        # Where this is None, transformers chooses among the model's own templates.
        self._override = None
        shortened = with_shortcuts(self.source)
        if given or (len(in_use) == len(own) == 1 and shortened != self.source):
            self._override = shortened
        self._shows_only_first = not self.fault and any(
            _shows_question(backend, source, _AFTER_SYSTEM) is False for source in in_use
        )

    @property
    def is_usable(self) -> bool:
        return self.exists and not self.fault

    def require_usable(self) -> None:
        if not self.is_usable:
            cause = self.fault or f"{self._model} has no chat template."
            raise BadInputError(f"{cause} Give one with --chat-template, or send a raw prompt.")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Write a conversation as a prompt. transformers runs the template in Jinja's immutable sandbox."""
        self.require_usable()
        if self._shows_only_first and len(messages) > 1:
            raise BadInputError(
                "The chat template drops a question that follows another message. "
                "Send one message alone, or give another template with --chat-template."
            )
        reserved = sorted(_NOT_VARIABLES.intersection(variables or ()))
        if reserved:
            raise BadInputError(f"chat_template_kwargs cannot set {reserved[0]}. Leave it out.")
        try:
            text: str = self._backend.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=self._override,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # A template is a program, and may raise anything on messages that surprise it.
            reason = str(error).replace(BREAK, "")
            raise BadInputError(f"The chat template refused the messages: {reason:.400}") from error
        return text

    def try_out(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt for a sample conversation, which is empty if the template refuses it."""
        try:
            return self.render(messages, tools, variables)
        except BadInputError:
            return ""


def check_given_template(options: Options) -> None:
    """Check --chat-template for a model whose tokeniser is not at hand."""
    if options.chat_template is not None:
        from transformers import PreTrainedTokenizerBase  # This takes seconds.

        GivenTemplate(options.chat_template).check(PreTrainedTokenizerBase(bos_token="", eos_token=""))


def _own_templates(backend: Any) -> dict[str, Any]:
    """Return the model's templates by name. Most have only the default one."""
    own = backend.chat_template
    if own is None:
        return {}
    return own if isinstance(own, dict) else {"default": own}


def _first_fault(backend: Any, sources: list[Any], *, model: str) -> str | None:
    for source in sources:
        fault = _fault(backend, source)
        if fault:
            return f"The chat template of {model} {fault}."
    return None


def _fault(backend: Any, source: Any) -> str | None:
    """Say what makes a template useless, if anything does. One may refuse these trials, and take other chats."""
    if not isinstance(source, str):
        return "is not text"
    if not source.strip():
        return "is empty"
    try:
        verdicts = {_shows_question(backend, source, messages) for messages in ([_QUESTION], _AFTER_SYSTEM)}
    except jinja2.TemplateSyntaxError as error:
        return f"is not valid Jinja, at line {error.lineno}: {str(error.message).rstrip('.')}"
    if False in verdicts and True not in verdicts:
        return "does not show the user's message, so every question would get the same prompt"
    return None


def _shows_question(backend: Any, source: str, messages: list[dict[str, str]]) -> bool | None:
    """Say whether the prompt for these messages holds their question, or give None if the template refuses them."""
    try:
        prompt = backend.apply_chat_template(messages, chat_template=source, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateSyntaxError:
        raise
    except Exception:  # A template is a program, and may raise anything.
        return None
    return _PROBE in prompt
