"""A failure is reported in the shape that the clients of the route's API expect."""

from typing import Any, NamedTuple

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from snugllm.server.request_log import CLIENT_LEFT
from snugllm.spec.errors import BadInputError, EngineDeadError, OverloadedError, SnugError, TooLongError

HANDLED = (SnugError, ValidationError, HTTPException, ClientDisconnect)

_STATUSES: dict[type, int] = {BadInputError: 400, OverloadedError: 429, EngineDeadError: 503}
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = {**_KINDS, 404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, ValidationError):
            place = error.errors()[0]["loc"]
            return cls(400, _explain(error), param=str(place[0]) if place else None)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, ClientDisconnect):
            return cls(400, CLIENT_LEFT)
        if isinstance(error, TooLongError):  # Agents shorten their conversation when they see this code.
            return cls(400, str(error), code="context_length_exceeded")
        for kind, status in _STATUSES.items():
            if isinstance(error, kind):
                return cls(status, str(error))
        return cls(500, str(error))

    def for_openai(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return JSONResponse(body, status_code=self.status, headers=_HEADERS.get(self.status))


async def error_response(request: Request, error: Exception) -> JSONResponse:
    return Failure.of(error).response(request.scope["path"])


def _explain(error: ValidationError) -> str:
    """Describe the first bad field. One that may have several types has a complaint for each."""
    problems = error.errors(include_url=False, include_input=False)
    first = problems[0]["loc"]
    own = [problem for problem in problems if problem["loc"][:1] == first[:1]]
    reasons = "; or ".join(dict.fromkeys(problem["msg"].removeprefix("Value error, ") for problem in own[:4]))
    path = first if len(own) == 1 else first[:1]
    place = ".".join(str(part) for part in path)
    return f"{place:.200}: {reasons:.800}" if place else reasons
