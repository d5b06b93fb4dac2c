"""The model's tokeniser and chat template."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.messages import Vocabulary
from snugllm.spec.options import Options
from snugllm.spec.syntaxes import TAG
from snugllm.text.escaping import BREAK, require_unicode
from snugllm.text.length import refuse_if_too_long

# transformers would take these for its own arguments.
_NOT_VARIABLES = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}


class Tokenizer:
    def __init__(self, source: ModelSource, options: Options) -> None:
        location = source.location
        self._template = _read_template(options.chat_template) if options.chat_template else None
        advice = "Add its files, or use --skip-tokenizer-init and send token ids."
        try:
            self._backend: Any = _load(location, trusted=options.trust_remote_code)
        except Exception as error:  # transformers has no one type for this
            if "trust_remote_code" in str(error):
                advice = "If you trust the code that came with the model, pass --trust-remote-code."
            reason = " ".join(str(error).split())[:300]
            raise BadInputError(f"Cannot load the tokeniser of {location}. {advice}\n  {reason}") from error
        self._rust = getattr(self._backend, "backend_tokenizer", None)
        if self._rust:
            self._rust.no_truncation()
            self._rust.no_padding()
        added = self._backend.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special_ids = frozenset({*self._backend.all_special_ids, *(i for i in added if added[i].special)})
        # Several families do not call the tokens of roles, calls and reasoning special.
        self.control_tokens = [t for t, i in self.added_tokens.items() if i in self.special_ids or TAG.fullmatch(t)]
        # With no files at all, transformers makes some families a tokeniser of special tokens alone.
        if not self.decode(self.encode("a 1"), hidden=self.special_ids).strip():
            raise BadInputError(f"{location} has no tokeniser. {advice}")
        self.eos_token_id: int | None = self._backend.eos_token_id
        own = self._backend.chat_template or ""
        self.own_template_source: str = "".join(own.values()) if isinstance(own, dict) else own
        self.template_source = self._template or self.own_template_source

    def encode(self, text: str, *, add_special_tokens: bool = True, most: int | None = None) -> list[int]:
        """Tokenise a text, in which a control token's spelling becomes that token. Other threads run meanwhile.

        A text that has clearly more than `most` tokens is refused, at a cost in proportion to `most`.
        """
        require_unicode(text)
        refuse_if_too_long(text, most, self.encode)
        if self._rust:  # transformers would also keep each token's text, and free them all while other threads wait.
            return list(self._rust.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_escaped(self, text: str, *, most: int | None = None) -> list[int]:
        """Tokenise a rendered chat, in which no token spans a BREAK. `most` is as for `encode`."""
        refuse_if_too_long(text, most, self.encode_escaped)
        first, *others = text.split(BREAK)
        tokens = self.encode(first, add_special_tokens=False)
        # SentencePiece puts a space before a text, so each further part goes behind a line that is then taken off.
        line = self.encode("\n", add_special_tokens=False)
        for part in others:
            behind = self.encode("\n" + part, add_special_tokens=False)
            is_apart = behind[: len(line)] == line
            tokens += behind[len(line) :] if is_apart else self.encode(part, add_special_tokens=False)
        return tokens

    def decode(self, tokens: Sequence[int], *, hidden: Collection[int] = ()) -> str:
        shown = [token for token in tokens if token not in hidden]
        if self._rust:  # Going through transformers takes far longer, and this runs twice for each token.
            return str(self._rust.decode(shown, skip_special_tokens=False))
        return str(self._backend.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """transformers runs the template in Jinja's immutable sandbox."""
        if not self.template_source:
            raise BadInputError("This model has no chat template. Give one with --chat-template, or send a prompt.")
        if reserved := sorted(_NOT_VARIABLES.intersection(variables or ())):
            raise BadInputError(f"chat_template_kwargs cannot set {reserved[0]}. Leave it out.")
        try:
            text: str = self._backend.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=self._template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # A template is a program, and may raise anything on messages that surprise it.
            reason = str(error).replace(BREAK, "")
            raise BadInputError(f"The chat template refused the messages: {reason:.400}") from error
        return text

    def vocabulary(self, size: int, eos: Collection[int]) -> Vocabulary | None:
        """For grammars, if the tokeniser is of a kind that llguidance reads."""
        if self._rust:
            return Vocabulary(size, sorted(eos), self._rust.to_str())
        encoding = getattr(self._backend, "model", None)  # Kimi's is tiktoken's.
        if encoding is None or not hasattr(encoding, "_mergeable_ranks"):
            return None
        return Vocabulary(size, sorted(eos), encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)


def _load(location: str, *, trusted: bool) -> Any:
    # These take seconds, which prompts of token ids need not wait.
    from transformers import AutoTokenizer, PreTrainedConfig
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    if not get_tokenizer_config(location).get("auto_map"):
        return AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    # With the model's own config, transformers would run that config's code too, or swap in a tokeniser of its own.
    tokenizer = AutoTokenizer.from_pretrained(location, config=PreTrainedConfig(), trust_remote_code=trusted)
    logging.getLogger(type(tokenizer).__module__).setLevel(logging.ERROR)  # Kimi's warns on every call.
    return tokenizer


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    with as_bad_input("--chat-template is neither a Jinja template nor a readable file", OSError, ValueError):
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
