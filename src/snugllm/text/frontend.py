"""Checking a request, and filling in its defaults, so that the engine only ever sees valid jobs."""

import itertools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias

from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError
from snugllm.spec.messages import Job
from snugllm.spec.options import Options
from snugllm.spec.sampling import Sampling, SamplingParams
from snugllm.text.generation import Generation
from snugllm.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Message: TypeAlias = Mapping[str, Any]

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_COLDEST = 1e-5  # A lower temperature is greedy.


class Frontend:
    def __init__(self, source: ModelSource, options: Options, max_model_len: int, vocab_size: int) -> None:
        self.max_model_len = max_model_len
        self._vocab_size = vocab_size
        self._ids = itertools.count()
        self.tokenizer = None if options.skip_tokenizer_init else Tokenizer(source.location, options)

        generation = source.generation_config()
        defaults = generation.only(*_MODEL_DEFAULTS)
        if not generation.get("do_sample", bool, True):
            defaults["temperature"] = 0
        try:
            self._defaults = SamplingParams(**defaults, max_tokens=generation.get("max_new_tokens", int, 0) or None)
        except BadInputError as error:
            raise BadInputError(f"In {generation.origin}, {error}") from error
        self._eos = {
            *generation.token_ids("eos_token_id"),
            *source.config(options.hf_overrides).token_ids("eos_token_id"),
        }
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            self._eos.add(self.tokenizer.eos_token_id)

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> list[int]:
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise BadInputError("messages must be a list of at least one message, each with a role and content.")
        plain = [{**message, "content": _text_of(message.get("content"))} for message in messages]
        return self._require_tokenizer("Chat").encode_chat(plain, variables or {})

    def start(self, prompt: Prompt, params: SamplingParams) -> Generation:
        """The answer ends at the end of the context, if `max_tokens` does not end it sooner."""
        if isinstance(prompt, str):
            prompt = self._require_tokenizer("A text prompt").encode(prompt)
        if params.stop_strings:
            self._require_tokenizer("A stop string")
        if len(prompt) == 0:
            raise BadInputError("The prompt is empty.")
        if (room := self.max_model_len - len(prompt)) < 1:
            raise BadInputError(
                f"The prompt has {len(prompt)} tokens, and this model's maximum context length is "
                f"{self.max_model_len} tokens with the answer. Shorten it, or raise --max-model-len."
            )
        params = replace(self._defaults, **{name: value for name, value in vars(params).items() if value is not None})
        stop_token_ids = self._checked(params.stop_token_ids or (), "stop_token_ids")
        job = Job(
            request_id=next(self._ids),
            prompt=self._checked(prompt, "The prompt"),
            max_tokens=min(int(params.max_tokens or room), room),
            sampling=self._sampling(params),
            stop_token_ids=frozenset(stop_token_ids).union(() if params.ignore_eos else self._eos),
        )
        return Generation(job, params, self.tokenizer)

    def _sampling(self, params: SamplingParams) -> Sampling:
        temperature = 1.0 if params.temperature is None else float(params.temperature)
        top_k = int(params.top_k or 0)
        return Sampling(
            temperature=0.0 if temperature < _COLDEST or top_k == 1 else temperature,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            top_p=1.0 if params.top_p is None else float(params.top_p),
            min_p=float(params.min_p or 0),
            repetition_penalty=float(params.repetition_penalty or 1),
            presence_penalty=float(params.presence_penalty or 0),
            frequency_penalty=float(params.frequency_penalty or 0),
            seed=secrets.randbits(63) if params.seed is None else int(params.seed),
            logprobs=None if params.logprobs is None else int(params.logprobs),
            prompt_logprobs=None if params.prompt_logprobs is None else int(params.prompt_logprobs),
        )

    def _checked(self, tokens: Iterable[Any], what: str) -> list[int]:
        checked = []
        for token in tokens:
            if not isinstance(token, int | Integral) or not 0 <= int(token) < self._vocab_size:
                raise BadInputError(f"{what} holds {token!r}, and token ids run from 0 to {self._vocab_size - 1}.")
            checked.append(int(token))
        return checked

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise BadInputError(f"{what} needs the tokeniser, which --skip-tokenizer-init turned off.")
        return self.tokenizer


def _text_of(content: Any) -> str:
    """A message's content is a string or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise BadInputError("A message's content must be a string or a list of parts.")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise BadInputError(f"Snug reads only content parts that hold text, and not this {part.get('type')!r}.")
    return "\n".join(part["text"] for part in content)
