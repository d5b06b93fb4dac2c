"""A caller gives prompts and their settings in several forms, which are vLLM's."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NotRequired, TypeAlias, TypedDict

from snugllm.spec.errors import BadInputError
from snugllm.spec.neutral import require_neutral
from snugllm.spec.sampling import SamplingParams
from snugllm.text.chat import ChatPrompt
from snugllm.text.frontend import Prompt

PromptInput: TypeAlias = str | Sequence[int] | Mapping[str, Any]
"""A prompt is text, token ids, a `TextPrompt` or a `TokensPrompt`."""

ParamsInput: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_NOT_TEXT = ("multi_modal_data", "prompt_embeds", "encoder_prompt", "decoder_prompt")


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


def as_list(prompts: PromptInput | Iterable[PromptInput]) -> list[PromptInput]:
    """Return a call's prompts, of which it may give one alone."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def one_each(params: ParamsInput, prompts: int) -> list[SamplingParams]:
    """Return each prompt's settings. They are copies, and so are checked as they now stand."""
    if params is None or isinstance(params, SamplingParams):
        return [(params or SamplingParams()).clone()] * prompts
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise BadInputError("sampling_params must be a SamplingParams from snugllm, or a list of one for each prompt.")
    if len(params) != prompts:
        raise BadInputError(f"There are {prompts} prompts and {len(params)} SamplingParams.")
    return [each.clone() for each in params]


def unwrap(prompt: PromptInput) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list | tuple):
        return list(prompt)
    if isinstance(prompt, Mapping):
        for key in _NOT_TEXT:
            require_neutral(key, prompt.get(key), neutral=({},))
        if prompt.get("answer_form"):
            return ChatPrompt(list(prompt["prompt_token_ids"]), prompt["answer_form"])
        for key in ("prompt_token_ids", "prompt"):
            value = prompt.get(key)
            if value is not None:
                return value if isinstance(value, str) else list(value)
    raise BadInputError(f'A prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}.')


def cache_salt(prompt: PromptInput) -> str:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if salt is not None and not (isinstance(salt, str) and salt):
        raise BadInputError(f"cache_salt must be a string that is not empty, not {salt!r:.80}.")
    return salt or ""
