"""A prefill node's server keeps a prompt's pages and states under a lease, until decode ends that or it runs out."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace
from pydantic import Field

from snugllm.server.engine_process import EngineProcess
from snugllm.server.handover.leases import LEASES_ROUTE, NODE_ROUTE, new_lease
from snugllm.server.limits import MOST_ANSWERS
from snugllm.server.link import EngineLink, Receiver
from snugllm.server.requests.fields import Body, KvTransferParams, Lease
from snugllm.server.service import Service
from snugllm.spec.handover import Leased, LeasedPrefix, Node, Offer, Release
from snugllm.spec.limits import Limits
from snugllm.spec.messages import FromEngine
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from snugllm.text.generation import Generation


class PrefillLink(EngineLink):
    def __init__(
        self, process: EngineProcess, model_name: str, limits: Limits, options: ServerOptions, node: Node
    ) -> None:
        super().__init__(process, model_name, limits, options)
        self.node = node
        self._seconds = options.lease_timeout
        self._prefixes: dict[str, LeasedPrefix] = {}  # by lease
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._unannounced: dict[str, Receiver] = {}  # leases that no reply has named yet
        self._expired = self.metrics.counter("nixl_num_kv_expired_reqs", "Leases that ran out.")

    async def hand_over(self, prompts: Sequence[Generation], params: KvTransferParams) -> dict[str, Any]:
        if not params.do_remote_decode:
            return await super().hand_over(prompts, params)
        # Leases that fill the pool would leave no page for further answers. And decode has to run what it scores.
        pages = sum(ceil_div(len(each.job.prompt) + each.job.max_tokens, PAGE_SIZE) for each in prompts)
        if pages < self.limits.pages and prompts[0].job.sampling.prompt_logprobs is None:
            for each in prompts:
                each.job = replace(each.job, lease=new_lease(each.job))
        leases = [each.job.lease or None for each in prompts]
        receipt = KvTransferParams(
            do_remote_prefill=True, remote_engine_id=self.node.engine_id, leased_at=time.time(), leases=leases
        )
        return {"kv_transfer_params": receipt.model_dump()}

    def claim(self, leases: Sequence[str]) -> Offer:
        prefixes = {lease: self._prefixes[lease] for lease in leases if lease in self._prefixes}
        for lease in prefixes:
            self._restart(lease)
        return Offer(self._seconds, prefixes)

    def end(self, lease: str) -> bool:
        """End a lease, and tell whether it had lasted until now."""
        if lease not in self._expiries:
            return False
        self._expiries.pop(lease).cancel()
        del self._prefixes[lease]
        self._unannounced.pop(lease, None)
        self.send(Release(lease))
        return True

    def release(self, request_id: int) -> None:
        """Stop a job. Its request's leases run from its last prompt's end, as nobody can claim them sooner."""
        receiver = self._receivers[request_id]
        super().release(request_id)
        if receiver not in self._receivers.values():
            announced = [lease for lease, holder in self._unannounced.items() if holder is receiver]
            for lease in announced:
                del self._unannounced[lease]
                self._restart(lease)

    def _deliver(self, message: FromEngine) -> None:
        if not isinstance(message, Leased):
            super()._deliver(message)
        elif message.request_id in self._receivers:
            self._prefixes[message.lease] = message.prefix
            self._unannounced[message.lease] = self._receivers[message.request_id]
            self._restart(message.lease)
        else:  # The client has left.
            self.send(Release(message.lease))

    def _restart(self, lease: str) -> None:
        if lease in self._expiries:
            self._expiries[lease].cancel()
        self._expiries[lease] = asyncio.get_running_loop().call_later(self._seconds, self._expire, lease)

    def _expire(self, lease: str) -> None:
        if lease in self._unannounced and not self._is_deadlocked():
            self._restart(lease)
        else:
            self._expired.inc()
            self.end(lease)

    def _is_deadlocked(self) -> bool:
        """Tell whether the jobs wait for pages, and each lease waits for a job."""
        load = self.metrics.load
        lacks_pages = not load.running or load.held_pages == self.limits.pages
        is_silent = time.monotonic() - self.latest_token >= self._seconds
        return lacks_pages and is_silent and self._prefixes.keys() == self._unannounced.keys()


class _Claim(Body):
    leases: list[Lease] = Field(fail_fast=True, max_length=MOST_ANSWERS)


def lease_routes(service: Service, link: PrefillLink) -> APIRouter:
    """Return the routes for decode nodes. None is a POST, which a full server would turn away."""
    router = APIRouter()

    @router.get(NODE_ROUTE)
    async def node() -> Response:
        return _json(link.node)

    @router.put(LEASES_ROUTE)
    async def claim(request: Request) -> Response:
        body = await service.read(request, _Claim)
        return _json(link.claim(body.leases))

    @router.delete(LEASES_ROUTE + "/{lease}")
    async def end(lease: str) -> Response:
        return _json(link.end(lease))

    return router


def _json(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")
