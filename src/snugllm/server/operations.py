"""Probes, routers and dashboards use these routes."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from snugllm.server.service import Service
from snugllm.spec.errors import EngineDeadError
from snugllm.spec.messages import ResetPrefixCache
from snugllm.spec.sampling import SamplingParams
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.version import __version__

_FRESH_SECONDS = 1  # A token this recent, of any request, shows that the engine generates.
_PROBE_SECONDS = 30


def operations_routes(service: Service, model: str, options: ServerOptions) -> APIRouter:
    router = APIRouter()
    engine = service.engine
    probing = asyncio.Lock()  # The route needs no key, so callers share one job.

    @router.get("/health")
    async def health() -> Response:
        engine.require_alive()
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        asked = time.monotonic()
        try:
            async with asyncio.timeout(_PROBE_SECONDS), probing:
                if engine.latest_token < asked - _FRESH_SECONDS:
                    (generation,) = service.frontend.start([0], SamplingParams(max_tokens=1, seed=0))
                    await engine.probe(generation.job)
        except TimeoutError:
            raise EngineDeadError(f"The engine has made no token in {_PROBE_SECONDS} seconds.") from None
        return await health()

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(engine.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/version")
    async def version() -> dict[str, Any]:
        return {"version": __version__}

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> dict[str, Any]:
        names = {"model_path": model, "tokenizer_path": model, "served_model_name": service.model_name}
        return {**names, "is_generation": True, "max_model_len": engine.limits.max_model_len}

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        public = {option.name: value for option, value in options.flag_values().items() if option.repr}
        return {**public, **vars(engine.limits), **await model_info(), **await version()}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> dict[str, Any]:
        """The engine takes messages in order, so any later request finds the cache empty."""
        engine.require_alive()
        engine.send(ResetPrefixCache())
        return {"success": True}

    return router
