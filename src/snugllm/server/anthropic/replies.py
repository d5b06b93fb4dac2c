"""This is the reply of Anthropic's API, whole and as events."""

import uuid
from collections.abc import Iterator
from typing import Any

from snugllm.server.errors import Failure
from snugllm.server.exchange import Delta
from snugllm.server.replying import named_event
from snugllm.text.generation import Generation
from snugllm.text.pieces import Piece, merged
from snugllm.text.tools import read_arguments

# By kind of piece: the type of its event's delta, and the field that holds the text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_SIGNATURE = "unsigned"  # Some clients send back only thinking that has a signature. Snug checks none.


class MessageReply:
    is_laborious = False

    def __init__(self, model_name: str, generation: Generation, max_tokens: int) -> None:
        self._generation = generation
        self._max_tokens = max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model_name}
        self._index = -1  # of the open block
        self._kind = ""

    def whole(self) -> dict[str, Any]:
        blocks: list[dict[str, Any]] = []
        for piece in merged(self._generation.pieces):
            if piece.kind == "arguments":
                blocks[-1]["input"] = read_arguments(piece.text)
            else:
                blocks.append(_block(piece))
        return {**self._head, "content": blocks, **self._ending(), "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        """The message starts with its first token, when the prefix cache's share of the prompt is known."""
        yield from ()

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.place == 0:
            unknown: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield named_event("message_start", message={**self._head, **unknown, "usage": self._usage(output_tokens=1)})
        for piece in delta.pieces:
            if piece.begins_block(after=self._kind):
                yield from self._close_block()
                self._index += 1
                self._kind = piece.kind
                empty = piece if piece.kind == "call" else piece._replace(text="")
                yield named_event("content_block_start", index=self._index, content_block=_block(empty))
            if piece.kind != "call":
                kind, field = _DELTAS[piece.kind]
                yield named_event("content_block_delta", index=self._index, delta={"type": kind, field: piece.text})

    def closing(self, failure: Failure | None) -> Iterator[bytes]:
        if failure:
            yield named_event("error", **failure.for_anthropic())
            return
        yield from self._close_block()
        yield named_event("message_delta", delta=self._ending(), usage=self._usage())
        yield named_event("message_stop")

    def _close_block(self) -> Iterator[bytes]:
        if self._kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield named_event("content_block_delta", index=self._index, delta=signature)
        if self._kind:
            yield named_event("content_block_stop", index=self._index)

    def _ending(self) -> dict[str, Any]:
        return {"stop_reason": self._stop_reason(), "stop_sequence": self._generation.stop_string}

    def _stop_reason(self) -> str:
        generation = self._generation
        if generation.finish_reason == "length":
            return "max_tokens" if generation.job.max_tokens == self._max_tokens else "model_context_window_exceeded"
        if generation.ends_in_calls:
            return "tool_use"
        return "stop_sequence" if generation.stop_string else "end_turn"

    def _usage(self, output_tokens: int | None = None) -> dict[str, int]:
        """The three kinds of input add up to the prompt."""
        generation = self._generation
        return {
            "input_tokens": len(generation.job.prompt) - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens or len(generation.token_ids),
        }


def _block(piece: Piece) -> dict[str, Any]:
    if piece.kind == "call":
        return {"type": "tool_use", "id": piece.call_id, "name": piece.text, "input": {}}
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": piece.text, "signature": _SIGNATURE if piece.text else ""}
    return {"type": "text", "text": piece.text}
