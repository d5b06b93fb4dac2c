"""The model's tokeniser and chat template."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options


class Tokenizer:
    def __init__(self, location: str, options: Options) -> None:
        self._template = _read_template(options.chat_template) if options.chat_template else None
        advice = "Add its files, or use --skip-tokenizer-init and send token ids."
        try:
            self._backend: Any = _load(location, trusted=options.trust_remote_code)
        except Exception as error:  # transformers has no one type for this
            if "trust_remote_code" in str(error):
                advice = "If you trust the code that came with the model, pass --trust-remote-code."
            reason = " ".join(str(error).split())[:300]
            raise BadInputError(f"Cannot load the tokeniser of {location}. {advice}\n  {reason}") from error
        # With no files at all, transformers makes some families a tokeniser of special tokens alone.
        if not self.decode(self.encode("a 1"), skip_special_tokens=True).strip():
            raise BadInputError(f"{location} has no tokeniser. {advice}")
        self.eos_token_id: int | None = self._backend.eos_token_id
        self.has_chat_template = bool(self._template or self._backend.chat_template)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        with as_bad_input("The prompt is not valid Unicode", UnicodeEncodeError):
            text.encode()
        tokens: list[int] = self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return tokens

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool) -> str:
        text: str = self._backend.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        if not self.has_chat_template:
            raise BadInputError("This model has no chat template. Give one with --chat-template, or send a prompt.")
        # A template is a program, and may raise anything on messages that it did not expect.
        with as_bad_input("The chat template refused the messages", Exception):
            text = self._backend.apply_chat_template(
                list(messages),
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        return self.encode(text, add_special_tokens=False)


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
