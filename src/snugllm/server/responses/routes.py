"""This is the route of the Responses API."""

from fastapi import APIRouter, Request, Response

from snugllm.server.errors import Failure
from snugllm.server.replying import respond
from snugllm.server.request_log import record_of
from snugllm.server.responses.protocol import ResponsesRequest
from snugllm.server.responses.replies import ResponseEvents, ResponseReply
from snugllm.server.service import Service
from snugllm.spec.errors import TooLongError

_EVENTS = "text/event-stream"


def responses_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses")
    async def responses(request: Request) -> Response:
        try:
            body, exchange = await service.exchange(request, ResponsesRequest)
        except TooLongError as error:
            if request.headers.get("accept") != _EVENTS:
                raise
            # Codex accepts only events, and shortens its conversation only if the refusal is one.
            record_of(request.scope).reason = str(error)
            events = ResponseEvents(service.model_name, settings={}).fail(Failure.of(error))
            return Response(b"".join(events), media_type=_EVENTS)
        reply = ResponseReply(service.model_name, body, exchange.generations[0])
        return await respond(exchange, reply, stream=body.stream)

    return router
