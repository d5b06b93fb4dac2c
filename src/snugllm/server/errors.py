"""Failures in the shape of OpenAI's errors."""

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from snugllm.spec.errors import BadInputError, EngineDeadError

HANDLED = (BadInputError, EngineDeadError, ValidationError, HTTPException, ClientDisconnect)


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": None}}


async def error_response(_: Request, error: Exception) -> JSONResponse:
    status, message, param = 400, str(error), None
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        message = _explain(error)
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EngineDeadError):
        status = 503
    return JSONResponse(error_body(status, message, param), status)


def _explain(error: ValidationError) -> str:
    """The first bad field. One that may have several types has a complaint for each."""
    problems = error.errors(include_url=False, include_input=False)
    first = problems[0]["loc"]
    own = [problem for problem in problems if problem["loc"][:1] == first[:1]]
    reasons = "; or ".join(dict.fromkeys(problem["msg"].removeprefix("Value error, ") for problem in own[:4]))
    place = ".".join(map(str, first if len(own) == 1 else first[:1]))
    return f"{place}: {reasons}" if place else reasons
