"""The app has all the routes, behind the log, the guard against web pages and the gate."""

from fastapi import FastAPI
from starlette.types import ASGIApp

from snugllm.server.admission.browsers import Binding, BrowserGuard
from snugllm.server.admission.gate import Gate
from snugllm.server.anthropic.routes import anthropic_routes
from snugllm.server.errors import HANDLED, error_response
from snugllm.server.handover.prefill import PrefillLink, lease_routes
from snugllm.server.openai.routes import openai_routes
from snugllm.server.operations import operations_routes
from snugllm.server.request_log import RequestLog
from snugllm.server.responses.routes import responses_routes
from snugllm.server.service import Service
from snugllm.spec.server_options import ServerOptions


def make_app(service: Service, model: str, options: ServerOptions, binding: Binding | None = None) -> ASGIApp:
    """Return the app. Without a `binding`, it is for loopback."""
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(HANDLED, error_response))
    app.include_router(openai_routes(service))
    app.include_router(responses_routes(service))
    app.include_router(anthropic_routes(service))
    app.include_router(operations_routes(service, model, options))
    if isinstance(service.engine, PrefillLink):
        app.include_router(lease_routes(service, service.engine))
    gate = Gate(app, options.api_key, service.engine.capacity)
    return RequestLog(BrowserGuard(gate, options, binding or Binding()))
