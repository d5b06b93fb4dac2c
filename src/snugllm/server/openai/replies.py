"""These are the replies of OpenAI's API, whole and as events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from snugllm.server.errors import Failure
from snugllm.server.exchange import Delta
from snugllm.server.openai import logprobs
from snugllm.server.openai.custom_calls import CustomCalls
from snugllm.server.openai.protocol import ChatRequest, CompletionRequest, GenerationRequest
from snugllm.server.replying import event
from snugllm.server.service import Service
from snugllm.spec.sampling import TokenScore
from snugllm.text.generation import Generation
from snugllm.text.pieces import Answer, Piece

Asked = TypeVar("Asked", bound=GenerationRequest)


class _ChoicesReply(ABC, Generic[Asked]):
    """Each generation is one choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Asked, generations: Sequence[Generation]) -> None:
        self._frontend = service.frontend
        self._body = body
        self._generations = generations
        self._with_token_ids = body.return_token_ids or service.frontend.tokenizer is None
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": service.model_name,
        }
        if body.stream_options.include_usage:
            self._head["usage"] = None
        self._prompt_tokens = sum(len(generation.job.prompt) for generation in generations[:: body.n])
        self._answer_tokens = 0

    @property
    def is_laborious(self) -> bool:
        return False

    @abstractmethod
    def _content(self, choice: int, tokens: slice, pieces: list[Piece]) -> dict[str, Any]:
        """Return a choice's own fields, for some of its tokens."""

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, generation in enumerate(self._generations):
            choice = self._choice(index, slice(0, len(generation.token_ids)), generation.pieces, is_last=True)
            # A router puts any scores of prefill's before decode's, which are whole without them.
            if self._body.prompt_logprobs is not None and not self._body.is_for_prefill:
                choice["prompt_logprobs"] = logprobs.for_prompt(
                    self._frontend.token_bytes, generation.job.prompt, generation.prompt_scores
                )
            choices.append(choice)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        yield from ()

    def events(self, delta: Delta) -> Iterator[bytes]:
        choice = self._choice(delta.choice, slice(delta.place, delta.place + 1), delta.pieces, is_last=delta.is_last)
        if delta.pieces or delta.is_last or choice["logprobs"] or choice.get("text") or self._with_token_ids:
            chunk: dict[str, Any] = {**self._head, "choices": [choice]}
            if self._body.stream_options.continuous_usage_stats:
                chunk["usage"] = self._counts()
            yield event(chunk)

    def closing(self, failure: Failure | None) -> Iterator[bytes]:
        if failure:
            yield event(failure.for_openai())
        elif self._body.stream_options.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _choice(self, index: int, tokens: slice, pieces: list[Piece], *, is_last: bool) -> dict[str, Any]:
        generation = self._generations[index]
        self._answer_tokens += tokens.stop - tokens.start
        choice = {"index": index, "logprobs": None, **self._content(index, tokens, pieces), "finish_reason": None}
        if self._with_token_ids:
            choice["token_ids"] = generation.token_ids[tokens]
        if is_last:
            choice["finish_reason"] = "tool_calls" if generation.ends_in_calls else generation.finish_reason
        return choice

    def _counts(self) -> dict[str, Any]:
        prompt = self._prompt_tokens
        answer = self._answer_tokens
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        cached = sum(generation.cached_tokens for generation in self._generations[:: self._body.n])
        return {**self._counts(), "prompt_tokens_details": {"cached_tokens": cached}}


class CompletionReply(_ChoicesReply[CompletionRequest]):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionRequest, generations: Sequence[Generation]) -> None:
        super().__init__(service, body, generations)
        self._logprobs = [logprobs.CompletionLogprobs(self._frontend.token_bytes) for _ in generations]
        self._unechoed = len(generations) if body.echo else 0

    @property
    def is_laborious(self) -> bool:
        return self._unechoed > 0

    def _choice(self, index: int, tokens: slice, pieces: list[Piece], *, is_last: bool) -> dict[str, Any]:
        if self._body.only_echoes:
            return super()._choice(index, slice(0, 0), [], is_last=True) | {"finish_reason": "length"}
        return super()._choice(index, tokens, pieces, is_last=is_last)

    def _content(self, choice: int, tokens: slice, pieces: list[Piece]) -> dict[str, Any]:
        generation = self._generations[choice]
        text = "".join([piece.text for piece in pieces])
        token_ids = generation.token_ids[tokens]
        scores: Sequence[TokenScore | None] = generation.scores[tokens]
        if self._body.echo and tokens.start == 0:
            self._unechoed -= 1
            text = self._prompt_text(choice) + text
            token_ids = generation.job.prompt + token_ids
            scores = [None, *generation.prompt_scores, *scores]
        if self._body.likeliest is None:
            return {"text": text}
        return {"text": text, "logprobs": self._logprobs[choice](token_ids, scores)}

    def _prompt_text(self, choice: int) -> str:
        prompt = self._body.prompts()[choice // self._body.n]
        if isinstance(prompt, str):
            return prompt
        return self._frontend.decode(prompt) if self._frontend.tokenizer else ""


class ChatReply(_ChoicesReply[ChatRequest]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest, generations: Sequence[Generation]) -> None:
        super().__init__(service, body, generations)
        names = {tool["custom"]["name"] for tool in body.tools or () if tool.get("type") == "custom"}
        self._custom_calls = [CustomCalls(names) for _ in generations] if names else []

    def opening(self) -> Iterator[bytes]:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in range(len(self._generations)):
            yield event({**self._head, "choices": [{"index": index, **start}]})

    def _content(self, choice: int, tokens: slice, pieces: list[Piece]) -> dict[str, Any]:
        if not self._body.include_reasoning:
            pieces = [piece for piece in pieces if piece.kind != "reasoning"]
        content = {"delta" if self._body.stream else "message": self._message(choice, tokens, pieces)}
        if self._body.logprobs:
            generation = self._generations[choice]
            token_ids = generation.token_ids[tokens]
            if token_ids[-1] in generation.job.stop_token_ids:
                token_ids = token_ids[:-1]
            scores = generation.scores[tokens][: len(token_ids)]
            content["logprobs"] = logprobs.for_chat(self._frontend.token_bytes, token_ids, scores)
        return content

    def _message(self, choice: int, tokens: slice, pieces: list[Piece]) -> dict[str, Any]:
        """Return the whole message, or in a stream what the pieces add to it."""
        write = _delta if self._body.stream else _whole_message
        if not self._custom_calls:
            return write(pieces)
        generation = self._generations[choice]
        is_last = generation.finish_reason is not None and tokens.stop == len(generation.token_ids)
        custom_calls = self._custom_calls[choice]
        message = write(list(custom_calls.decode(pieces, is_last=is_last)))
        custom_calls.rename(message.get("tool_calls", ()))
        return message


def _whole_message(pieces: list[Piece]) -> dict[str, Any]:
    return Answer.of(pieces).message()


def _delta(pieces: list[Piece]) -> dict[str, Any]:
    delta: dict[str, Any] = {}
    calls: dict[int, dict[str, Any]] = {}
    for kind, text, index, call_id in pieces:
        if kind == "content":
            delta["content"] = delta.get("content", "") + text
        elif kind == "reasoning":
            delta["reasoning"] = delta.get("reasoning", "") + text
            delta["reasoning_content"] = delta["reasoning"]
        elif kind == "call":
            function = {"name": text, "arguments": ""}
            calls[index] = {"index": index, "id": call_id, "type": "function", "function": function}
        else:
            call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
            call["function"]["arguments"] += text
    if calls:
        delta["tool_calls"] = list(calls.values())
    return delta
