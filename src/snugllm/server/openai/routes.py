"""These are the routes of OpenAI's API, and vLLM's for tokens."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from snugllm.server.openai.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from snugllm.server.openai.replies import ChatReply, CompletionReply
from snugllm.server.replying import respond
from snugllm.server.requests.intake import require_served
from snugllm.server.service import Service
from snugllm.spec.errors import BadInputError


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter()
    frontend = service.frontend
    started = int(time.time())

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in service.model_names]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        require_served(name, model_names=service.model_names)
        card = {"id": name, "object": "model", "created": started, "owned_by": "snug"}
        return {**card, "max_model_len": frontend.max_model_len}

    @router.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body, exchange = await service.exchange(request, ChatRequest)
        return await respond(exchange, ChatReply(service, body, exchange.generations), stream=body.stream)

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body, exchange = await service.exchange(request, CompletionRequest)
        return await respond(exchange, CompletionReply(service, body, exchange.generations), stream=body.stream)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        def reply(body: TokenizeRequest) -> dict[str, Any]:
            most = service.most_counted
            if body.prompt is None:
                tokens = frontend.encode_chat(body.chat(), most=most).tokens
            else:
                tokens = frontend.encode(body.prompt, add_special_tokens=body.add_special_tokens, most=most)
            texts = frontend.token_texts(tokens) if body.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": frontend.max_model_len}
            return {**counts, "tokens": tokens, "token_strs": texts}

        return await service.answer(request, TokenizeRequest, reply)

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        def reply(body: DetokenizeRequest) -> dict[str, str]:
            if len(body.tokens) > service.most_counted:
                raise BadInputError(f"tokens may hold {service.most_counted:,} tokens. Send fewer at once.")
            return {"prompt": frontend.decode(body.tokens)}

        return await service.answer(request, DetokenizeRequest, reply)

    return router
