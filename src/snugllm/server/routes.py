"""The HTTP routes."""

import asyncio
import time
from typing import Any, TypeVar

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from snugllm.server.engine_process import EngineProcess
from snugllm.server.errors import HANDLED, error_response
from snugllm.server.exchange import exchange
from snugllm.server.protocol import ChatRequest, CompletionRequest, GenerationRequest
from snugllm.server.replies import ChatReply, CompletionReply, Reply
from snugllm.spec.errors import BadInputError
from snugllm.spec.sizes import MIB, format_size
from snugllm.text.frontend import Frontend
from snugllm.text.generation import Generation

Body = TypeVar("Body", bound=GenerationRequest)

_BODY_BASE, _BODY_PER_TOKEN = 4 * MIB, 32  # Tokenising takes a hundred times a text's size in RAM.
_COMPLETION_TOKENS = 16  # OpenAI's default


class Routes:
    def __init__(self, engine: EngineProcess, frontend: Frontend, model_name: str) -> None:
        self._engine, self._frontend, self._model_name = engine, frontend, model_name
        self._started = int(time.time())
        self._largest_body = _BODY_BASE + _BODY_PER_TOKEN * frontend.max_model_len

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(HANDLED, error_response))
        app.get("/health")(self.health)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.completions)
        return app

    async def health(self) -> Response:
        self._engine.require_alive()
        return Response()

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(self._model_name)]}

    async def model(self, name: str) -> dict[str, Any]:
        self._require_served(name)
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "snug"}
        return {**card, "max_model_len": self._frontend.max_model_len}

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatRequest)

        def start() -> list[Generation]:
            messages = [message.model_dump(exclude_none=True) for message in body.messages]
            prompt = self._frontend.encode_chat(messages, body.chat_template_kwargs)
            return [self._frontend.start(prompt, body.sampling_params())]

        return await self._answer(request, body, await asyncio.to_thread(start), ChatReply)

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionRequest)

        def start() -> list[Generation]:
            params = body.sampling_params(max_tokens=_COMPLETION_TOKENS)
            return [self._frontend.start(prompt, params) for prompt in body.prompts()]

        return await self._answer(request, body, await asyncio.to_thread(start), CompletionReply)

    async def _read(self, request: Request, kind: type[Body]) -> Body:
        raw = bytearray()
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > self._largest_body:
                raise BadInputError(f"The request is over {format_size(self._largest_body)}. Send less at once.")
        body = kind.model_validate_json(raw)
        self._require_served(body.model or self._model_name)
        return body

    async def _answer(
        self, request: Request, body: GenerationRequest, generations: list[Generation], kind: type[Reply]
    ) -> Response:
        for job in (generation.job for generation in generations):
            if body.max_tokens and job.max_tokens < body.max_tokens:
                raise BadInputError(
                    f"This model's maximum context length is {self._frontend.max_model_len} tokens, and the "
                    f"request has {len(job.prompt)} in the prompt and asks for {body.max_tokens} more. "
                    f"Shorten the prompt, or lower max_tokens to {job.max_tokens}."
                )
        self._engine.require_alive()
        with_token_ids = bool(body.return_token_ids) or self._frontend.tokenizer is None
        reply = kind(self._model_name, generations, with_token_ids=with_token_ids)
        deltas = exchange(request, self._engine, generations)
        if body.stream:
            events = reply.events(deltas, include_usage=bool(body.stream_options and body.stream_options.include_usage))
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in deltas:
            pass
        return JSONResponse(reply.whole())

    def _require_served(self, name: str) -> None:
        if name != self._model_name:
            raise HTTPException(404, f"The model {name!r:.200} is not served here. Ask for {self._model_name!r}.")
