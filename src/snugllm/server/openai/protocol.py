"""These are the requests of OpenAI's API. Ranges are checked by SamplingParams, and tools by the text layer."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from snugllm.server.limits import MOST_ANSWERS, MOST_MESSAGES
from snugllm.server.requests.chatting import ChattingBody
from snugllm.server.requests.fields import Body, Fields
from snugllm.server.requests.generating import GeneratingBody
from snugllm.server.requests.thinking import ThinkingFields
from snugllm.server.requests.unsupported import UNSUPPORTED
from snugllm.spec.errors import BadInputError
from snugllm.spec.sampling import MOST_LOGPROBS, SamplingParams
from snugllm.text.conversation import Chat
from snugllm.text.frontend import Frontend, Prompt
from snugllm.text.messages import Message, read_messages
from snugllm.text.tools import ToolUse

_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
_Likeliest = Annotated[StrictInt, Field(ge=0, le=MOST_LOGPROBS)]
_COMPLETION_TOKENS = 16  # OpenAI's default


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(GeneratingBody):
    n: int = 1
    prompt_logprobs: _Likeliest | None = None
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="after")
    def _refuse_streamed_scores(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("Snug does not stream prompt_logprobs. Leave stream out, or use echo with logprobs.")
        return self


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
        are_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if are_several else [prompt]

    def encode_prompts(self, frontend: Frontend) -> Iterator[Prompt]:
        for prompt in self.prompts():
            if isinstance(prompt, str):
                yield frontend.encode(
                    prompt, add_special_tokens=self.add_special_tokens, most=self.most_tokens(frontend)
                )
            else:
                yield prompt

    def sampling_params(self) -> SamplingParams:
        """The engine always samples a token, which a reply that only echoes leaves out."""
        max_tokens = _COMPLETION_TOKENS if self.max_tokens is None else self.max_tokens
        if self.only_echoes:
            max_tokens = 1
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.likeliest is not None:
            prompt_logprobs = max(self.likeliest, prompt_logprobs or 0)
        return self._params(n=self.n, max_tokens=max_tokens, logprobs=self.likeliest, prompt_logprobs=prompt_logprobs)


class EarlierAudio(Fields):
    transcript: str | None = None

    def part(self) -> dict[str, Any]:
        return {"type": "text", "text": self.transcript} if self.transcript else {"type": "input_audio"}


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None

    # A history that began with another provider may have these.
    audio: EarlierAudio | None = Field(None, exclude=True)
    function_call: dict[str, Any] | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        declares_tools = self.role != "user" and "tools" in (self.model_extra or {})  # as Kimi-K3's may
        if self.content is None and self.role in ("system", "developer", "user") and not declares_tools:
            raise ValueError(f"A {self.role} message needs content.")
        return self

    def message(self) -> Message:
        """Return the message as `read_messages` takes it. A `function_call` has no id, so its name stands for one."""
        message = self.model_dump()
        if self.audio and not self.content:
            message["content"] = [self.audio.part()]
        if self.function_call and not message.get("tool_calls"):
            message["tool_calls"] = [{"id": self.function_call.get("name"), "function": self.function_call}]
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": message.get("name")}
        return message


class Conversation(ThinkingFields):
    messages: list[ChatMessage] = Field(fail_fast=True, max_length=MOST_MESSAGES)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        return Chat(
            items=read_messages([each.message() for each in self.messages]),
            tools=ToolUse.parse(self.tools, self.tool_choice, parallel=self.parallel_tool_calls),
            variables=self.template_variables(),
            thinking=self.thinks(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatRequest(GenerationRequest, Conversation, ChattingBody):
    unsupported: ClassVar = UNSUPPORTED | {"add_special_tokens": (False,)}

    logprobs: StrictBool = False
    top_logprobs: _Likeliest = 0
    include_reasoning: bool = True

    def sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise BadInputError("top_logprobs needs logprobs to be true.")
        logprobs = self.top_logprobs if self.logprobs else None
        return self._params(n=self.n, logprobs=logprobs, prompt_logprobs=self.prompt_logprobs)


class TokenizeRequest(Body, Conversation):
    messages: list[ChatMessage] = Field([], fail_fast=True, max_length=MOST_MESSAGES)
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
