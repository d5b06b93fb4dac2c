"""The replies of OpenAI's API, whole and as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from snugllm.server.errors import error_body
from snugllm.spec.errors import EngineDeadError
from snugllm.spec.messages import FinishReason
from snugllm.text.generation import Generation


class Delta(NamedTuple):
    choice: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None


class Reply(ABC):
    """Each generation is one choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, generations: Sequence[Generation], *, with_token_ids: bool) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._generations = generations
        self._with_token_ids = with_token_ids

    @abstractmethod
    def content(self, text: str, *, streamed: bool) -> dict[str, Any]: ...

    def opening(self) -> dict[str, Any] | None:
        """Content that a stream sends before any text."""
        return None

    def whole(self) -> dict[str, Any]:
        deltas = (Delta(i, g.text, g.token_ids, g.finish_reason) for i, g in enumerate(self._generations))
        choices = [self._choice(delta, self.content(delta.text, streamed=False)) for delta in deltas]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self, deltas: AsyncIterator[Delta], *, include_usage: bool) -> AsyncIterator[bytes]:
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if include_usage else {})}
        if opening := self.opening():
            yield _event({**head, "choices": [self._choice(Delta(0, "", [], None), opening)]})
        try:
            async for delta in deltas:
                if delta.text or delta.finish_reason or self._with_token_ids:
                    yield _event({**head, "choices": [self._choice(delta, self.content(delta.text, streamed=True))]})
            if include_usage:
                yield _event({**head, "choices": [], "usage": self._usage()})
        except EngineDeadError as error:  # The status line has gone, so the error is an event.
            yield _event(error_body(503, str(error)))
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta, content: dict[str, Any]) -> dict[str, Any]:
        token_ids = {"token_ids": delta.token_ids} if self._with_token_ids else {}
        return {
            "index": delta.choice,
            **content,
            **token_ids,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }

    def _usage(self) -> dict[str, Any]:
        prompt = sum(len(generation.job.prompt) for generation in self._generations)
        completion = sum(len(generation.token_ids) for generation in self._generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._generations)},
        }


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def content(self, text: str, *, streamed: bool) -> dict[str, Any]:
        return {"text": text}


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def content(self, text: str, *, streamed: bool) -> dict[str, Any]:
        return {"delta": {"content": text}} if streamed else {"message": {"role": "assistant", "content": text}}

    def opening(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}}


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
