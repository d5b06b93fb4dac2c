"""These are the routes of Anthropic's API."""

from fastapi import APIRouter, Request, Response

from snugllm.server.anthropic.protocol import CountRequest, MessagesRequest
from snugllm.server.anthropic.replies import PING, MessageReply
from snugllm.server.replying import respond
from snugllm.server.service import Service


def anthropic_routes(service: Service) -> APIRouter:
    router = APIRouter()
    frontend = service.frontend

    @router.post("/v1/messages")
    async def messages(request: Request) -> Response:
        body, exchange = await service.exchange(request, MessagesRequest)
        reply = MessageReply(service.model_name, exchange.generations[0], body.max_tokens)
        return await respond(exchange, reply, stream=body.stream, keep_alive=PING)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        def reply(body: CountRequest) -> dict[str, int]:
            return {"input_tokens": len(frontend.encode_chat(body.chat(), most=service.most_counted).tokens)}

        return await service.answer(request, CountRequest, reply)

    return router
