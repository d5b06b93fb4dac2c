"""The requests. Ranges are checked by SamplingParams, and tools by the text layer."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from snugllm.server.fields import Body, Fields, GeneratingBody, Stop, Stops
from snugllm.server.limits import MOST_ANSWERS
from snugllm.spec.errors import BadInputError
from snugllm.spec.sampling import MOST_LOGPROBS, SamplingParams, StructuredOutputsParams
from snugllm.text.chat import Chat
from snugllm.text.tools import ToolUse

_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
_Likeliest = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]
_Schema = dict[str, Any]
_COMPLETION_TOKENS = 16  # OpenAI's default


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Fields):
    schema_: _Schema = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else {}
        if self.json_schema is None or "schema_" not in self.json_schema.model_fields_set:
            raise BadInputError("A response_format of type json_schema needs json_schema.schema.")
        return {"json": self.json_schema.schema_}


class StructuredOutputs(Fields):
    unsupported: ClassVar = {
        **dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern"), ()),
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    }

    json_: _Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None


class Sampled(Fields):
    """The fields that mean the same in SamplingParams."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: _Tokens | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: _Likeliest | None = None
    logit_bias: dict[int, float] | None = None


class GenerationRequest(GeneratingBody, Sampled):
    unsupported: ClassVar = {
        **dict.fromkeys(("guided_grammar", "guided_whitespace_pattern", "ebnf", "structural_tag", "chat_template"), ()),
        **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids", "prompt_embeds", "lora_path"), ()),
        **dict.fromkeys(("audio", "web_search_options", "thinking_token_budget", "custom_logit_processor"), ()),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim", "echo"), (False,)),
        **dict.fromkeys(("functions", "tools", "bad_words", "logits_processors", "documents"), ([],)),
        **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
        **dict.fromkeys(("min_tokens", "top_logprobs"), (0,)),
        **dict.fromkeys(("best_of", "length_penalty"), (1,)),
        "suffix": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Older vLLM's names, and SGLang's.
    guided_json: _Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    json_schema: _Schema | str | None = None
    regex: str | None = None

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("Snug does not stream prompt_logprobs. Leave stream out, or use echo with logprobs.")
        return self

    def _params(self, **changes: Any) -> SamplingParams:
        given = {name: getattr(self, name) for name in Sampled.model_fields}
        return SamplingParams(**given | changes, structured_outputs=self._constraint())

    def _constraint(self) -> StructuredOutputsParams | None:
        kinds = {"json": (self.guided_json, self.json_schema), "regex": (self.guided_regex, self.regex)}
        older: dict[str, tuple[Any, ...]] = {**kinds, "choice": (self.guided_choice,)}
        given = [{kind: value} for kind, values in older.items() for value in values if value is not None]
        if self.response_format and (constraint := self.response_format.constraint()):
            given.append(constraint)
        if outputs := self.structured_outputs:
            given.append(outputs.model_dump(include=set(StructuredOutputs.model_fields), by_alias=True))
        if len(given) > 1:
            raise BadInputError("Give only one of response_format, structured_outputs and their older names.")
        return StructuredOutputsParams(**given[0]) if given else None


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | _Tokens
        | Annotated[list[str], Field(fail_fast=True, max_length=MOST_ANSWERS)]
        | Annotated[list[_Tokens], Field(fail_fast=True, max_length=MOST_ANSWERS)]
    )
    echo: bool = False
    logprobs: _Likeliest | Literal[False] | None = None
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    @property
    def likeliest(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def prompts(self) -> Sequence[str | list[int]]:
        prompt: Any = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    def sampling_params(self) -> SamplingParams:
        """The engine always samples a token, which a reply that only echoes leaves out."""
        max_tokens = _COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens + self.only_echoes
        wanted = [each for each in (self.prompt_logprobs, self.likeliest if self.echo else None) if each is not None]
        return self._params(max_tokens=max_tokens, logprobs=self.likeliest, prompt_logprobs=max(wanted, default=None))


class ChatMessage(Fields):
    unsupported: ClassVar = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"A {self.role} message needs content.")
        return self


class Conversation(Fields):
    messages: list[ChatMessage] = Field(fail_fast=True)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        effort = self.reasoning_effort
        return Chat(
            messages=[message.model_dump() for message in self.messages],
            tools=ToolUse.parse(self.tools, self.tool_choice, parallel=self.parallel_tool_calls),
            variables=({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs,
            thinking=effort != "none" if effort else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatRequest(GenerationRequest, Conversation):
    unsupported: ClassVar = GenerationRequest.unsupported | {"add_special_tokens": (False,)}

    logprobs: StrictBool = False
    top_logprobs: _Likeliest = 0

    def sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise BadInputError("top_logprobs needs logprobs to be true.")
        return self._params(logprobs=self.top_logprobs if self.logprobs else None)


class TokenizeRequest(Body, Conversation):
    messages: list[ChatMessage] = Field([], fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("Give either prompt or messages.")
        return self


class DetokenizeRequest(Body):
    tokens: _Tokens
