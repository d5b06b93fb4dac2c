"""This is the reply of the Responses API, whole and as events."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from snugllm.server.errors import Failure
from snugllm.server.exchange import Delta
from snugllm.server.replying import named_event
from snugllm.server.responses.outputs import (
    CustomCallOutput,
    FunctionCallOutput,
    Happening,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from snugllm.server.responses.protocol import ResponsesRequest
from snugllm.server.responses.tools import NamedTool, full_name
from snugllm.text.generation import Generation
from snugllm.text.pieces import Piece, merged

_ECHOED = {"tools", "tool_choice", "text", "reasoning"}  # as the request gave them


class ResponseEvents:
    """This writes the states of one response, and numbers its events."""

    def __init__(self, model_name: str, settings: dict[str, Any]) -> None:
        self._numbers = itertools.count()
        self._has_started = False
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "store": False,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            **settings,
        }

    def response(self, status: str, **fields: Any) -> dict[str, Any]:
        unknown: dict[str, Any] = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._head, "status": status, **unknown, **fields}

    def write(self, kind: str, fields: dict[str, Any]) -> bytes:
        return named_event(kind, sequence_number=next(self._numbers), **fields)

    def start(self) -> Iterator[bytes]:
        self._has_started = True
        for kind in ("response.created", "response.in_progress"):
            yield self.write(kind, {"response": self.response("in_progress")})

    def fail(self, failure: Failure, output: Iterable[OutputItem] = ()) -> Iterator[bytes]:
        if not self._has_started:
            yield from self.start()
        error = {"code": _code_of(failure), "message": failure.message}
        response = self.response("failed", error=error, output=[item.whole() for item in output])
        yield self.write("response.failed", {"response": response})


class ResponseReply:
    def __init__(self, model_name: str, body: ResponsesRequest, generation: Generation) -> None:
        self._generation = generation
        self._events = ResponseEvents(model_name, _settings(body))
        self._tools = {full_name(tool.namespace, tool.name): tool for tool in body.named_tools()}
        self._seals_reasoning = "reasoning.encrypted_content" in body.include
        self._output: list[OutputItem] = []
        self._kind = ""  # of the piece that began the last item

    @property
    def is_laborious(self) -> bool:
        return False

    def whole(self) -> dict[str, Any]:
        for piece in merged(self._generation.pieces):
            if piece.begins_block(after=self._kind):
                self._add_item(piece)
            if piece.kind != "call":
                self._output[-1].texts.append(piece.text)
        return self._finish()

    def opening(self) -> Iterator[bytes]:
        """The response starts with its first token, so that a client can time that."""
        yield from ()

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.place == 0:
            yield from self._events.start()
        for piece in delta.pieces:
            if piece.begins_block(after=self._kind):
                self._add_item(piece)
                if len(self._output) > 1:
                    yield from self._write(self._output[-2].closing())
                yield from self._write(self._output[-1].opening())
            if piece.kind != "call":
                item = self._output[-1]
                item.texts.append(piece.text)
                if happening := item.delta(piece.text):
                    yield self._events.write(*happening)

    def closing(self, failure: Failure | None) -> Iterator[bytes]:
        if failure:
            self._end_item("incomplete")
            yield from self._events.fail(failure, self._output)
            return
        response = self._finish()
        if self._output:
            yield from self._write(self._output[-1].closing())
        yield self._events.write(f"response.{response['status']}", {"response": response})

    def _write(self, happenings: Iterable[Happening]) -> Iterator[bytes]:
        return itertools.starmap(self._events.write, happenings)

    def _add_item(self, piece: Piece) -> None:
        self._end_item("completed")
        self._output.append(self._item_for(piece, index=len(self._output)))
        self._kind = piece.kind

    def _item_for(self, piece: Piece, index: int) -> OutputItem:
        if piece.kind == "content":
            return MessageOutput(index)
        if piece.kind == "reasoning":
            return ReasoningOutput(index, is_sealed=self._seals_reasoning)
        # A call to a tool that was not offered is passed on, for the client to refuse.
        tool = self._tools.get(piece.text) or NamedTool.model_validate({"type": "function", "name": piece.text})
        kind = CustomCallOutput if tool.type == "custom" else FunctionCallOutput
        return kind(index, piece.call_id, tool)

    def _end_item(self, status: str) -> None:
        if self._output:
            self._output[-1].status = status

    def _finish(self) -> dict[str, Any]:
        """End the last item, and return the finished response."""
        if self._generation.finish_reason == "length":
            status = "incomplete"
            ending: dict[str, Any] = {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            status = "completed"
            ending = {"completed_at": int(time.time())}
        self._end_item(status)
        output = [item.whole() for item in self._output]
        return self._events.response(status, output=output, usage=self._usage(), **ending)

    def _usage(self) -> dict[str, Any]:
        generation = self._generation
        prompt = len(generation.job.prompt)
        answer = len(generation.token_ids)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt + answer,
        }


def _settings(body: ResponsesRequest) -> dict[str, Any]:
    """Return the fields of the request that a response repeats."""
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "temperature": body.temperature,
        "top_p": body.top_p,
        **body.model_dump(include=_ECHOED, exclude_unset=True, by_alias=True),
    }


def _code_of(failure: Failure) -> str:
    if failure.status == 429:
        return "rate_limit_exceeded"
    return failure.code or ("invalid_prompt" if failure.status < 500 else "server_error")
