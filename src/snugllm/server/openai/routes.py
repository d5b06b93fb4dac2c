"""The routes."""

import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from snugllm.server.openai.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from snugllm.server.openai.replies import ChatReply, CompletionReply
from snugllm.server.responses import json_response, respond
from snugllm.server.service import Service
from snugllm.text.frontend import Prompt


def openai_routes(service: Service) -> APIRouter:
    router, frontend, started = APIRouter(), service.frontend, int(time.time())

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(service.model_name)]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.require_served(name)
        card = {"id": name, "object": "model", "created": started, "owned_by": "snug"}
        return {**card, "max_model_len": frontend.max_model_len}

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await service.read(request, ChatRequest)
        exchange = await service.exchange(
            request, body, lambda: [frontend.encode_chat(body.chat())], body.sampling_params()
        )
        return await respond(exchange, ChatReply(service, body, exchange.generations), stream=body.stream)

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await service.read(request, CompletionRequest)

        def prompts() -> Iterator[Prompt]:
            special = body.add_special_tokens
            for each in body.prompts():
                yield frontend.encode(each, add_special_tokens=special) if isinstance(each, str) else each

        exchange = await service.exchange(request, body, prompts, body.sampling_params())
        return await respond(exchange, CompletionReply(service, body, exchange.generations), stream=body.stream)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await service.read(request, TokenizeRequest)

        def reply() -> dict[str, Any]:
            if body.prompt is None:
                tokens = frontend.encode_chat(body.chat()).tokens
            else:
                tokens = frontend.encode(body.prompt, add_special_tokens=body.add_special_tokens)
            texts = [frontend.decode([token]) for token in tokens] if body.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": frontend.max_model_len}
            return {**counts, "tokens": tokens, "token_strs": texts}

        return await json_response(reply)

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await service.read(request, DetokenizeRequest)
        return await json_response(lambda: {"prompt": frontend.decode(body.tokens)})

    return router
