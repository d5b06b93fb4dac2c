"""The requests of OpenAI's API, with the extra sampling fields that vLLM's clients send."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from snugllm.spec.sampling import SamplingParams
from snugllm.text.frontend import Prompt

# Fields that would change the answer and that Snug lacks, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "chat_template": (),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}

_MOST_STOPS, _LONGEST_STOP, _MOST_PROMPTS = 64, 1024, 2048
_Stop = Annotated[str, Field(max_length=_LONGEST_STOP)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    """Ranges are checked by SamplingParams. Null means the same as absent."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=_MOST_STOPS)] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _UNSUPPORTED or value is None:
                continue
            # Types count, because a logprobs of 0 asks for something and one of false does not.
            if not any(value == idle and type(value) is type(idle) for idle in _UNSUPPORTED[name]):
                raise ValueError(f"Snug does not support {name}. Leave it out.")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def sampling_params(self, **defaults: Any) -> SamplingParams:
        names = {field.name for field in fields(SamplingParams)} - _UNSUPPORTED.keys()
        given = self.model_dump(include=names, exclude_none=True)
        return SamplingParams(**defaults | given)


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | Annotated[list[StrictInt], Field(fail_fast=True)]
        | Annotated[list[str], Field(fail_fast=True, max_length=_MOST_PROMPTS)]
        | Annotated[
            list[Annotated[list[StrictInt], Field(fail_fast=True)]],
            Field(fail_fast=True, max_length=_MOST_PROMPTS),
        ]
    )

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content.")
        return self


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(fail_fast=True)
    chat_template_kwargs: dict[str, Any] | None = None
