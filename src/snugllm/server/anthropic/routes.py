"""The routes."""

from fastapi import APIRouter, Request, Response

from snugllm.server.anthropic.protocol import CountRequest, MessagesRequest
from snugllm.server.anthropic.replies import MessageReply
from snugllm.server.responses import json_response, respond
from snugllm.server.service import Service


def anthropic_routes(service: Service) -> APIRouter:
    router, frontend = APIRouter(), service.frontend

    @router.post("/v1/messages")
    async def messages(request: Request) -> Response:
        body = await service.read(request, MessagesRequest)
        # max_tokens is required here, so agents send a large one whatever the prompt's length.
        exchange = await service.exchange(
            request, body, lambda: [frontend.encode_chat(body.chat())], body.sampling_params(), may_shorten=True
        )
        reply = MessageReply(service.model_name, exchange.generations[0], body.max_tokens)
        return await respond(exchange, reply, stream=body.stream)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await service.read(request, CountRequest)
        return await json_response(lambda: {"input_tokens": len(frontend.encode_chat(body.chat()).tokens)})

    return router
