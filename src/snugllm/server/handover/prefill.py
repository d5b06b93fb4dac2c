"""A prefill node's server: it keeps a prompt's pages under a lease, until decode ends that or it runs out."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace
from pydantic import Field

from snugllm.server.engine_process import EngineProcess
from snugllm.server.fields import Body, KvTransferParams, Lease
from snugllm.server.handover.leases import LEASES_ROUTE, NODE_ROUTE, new_lease
from snugllm.server.limits import MOST_ANSWERS
from snugllm.server.link import EngineLink
from snugllm.server.service import Service
from snugllm.spec.handover import Kept, Node, Offer, Release
from snugllm.spec.messages import FromEngine
from snugllm.spec.options import Options
from snugllm.spec.plan import Limits
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from snugllm.text.generation import Generation


class _Held(NamedTuple):
    pages: list[int]
    expiry: asyncio.TimerHandle


class PrefillLink(EngineLink):
    def __init__(self, process: EngineProcess, model_name: str, limits: Limits, options: Options, node: Node) -> None:
        super().__init__(process, model_name, limits, options.max_queued_requests)
        self.node, self._seconds = node, options.lease_timeout
        self._held: dict[str, _Held] = {}
        self._expired = self.metrics.counter("nixl_num_kv_expired_reqs", "Leases that ran out.")

    async def hand_over(self, prompts: Sequence[Generation], params: KvTransferParams) -> dict[str, Any]:
        if not params.do_remote_decode:
            return await super().hand_over(prompts, params)
        # Prompts that overfill the pool would wait for each other's leases. And decode has to run those that it scores.
        pages = sum(ceil_div(len(each.job.prompt) + each.job.max_tokens, PAGE_SIZE) for each in prompts)
        if pages <= self.limits.pages and prompts[0].job.sampling.prompt_logprobs is None:
            for each in prompts:
                each.job = replace(each.job, lease=new_lease(each.job.prompt))
        leases = [each.job.lease for each in prompts]
        receipt = KvTransferParams(do_remote_prefill=True, remote_engine_id=self.node.engine_id, leases=leases)
        return {"kv_transfer_params": receipt.model_dump()}

    def claim(self, leases: Sequence[str]) -> Offer:
        pages = {lease: self._held[lease].pages for lease in leases if lease in self._held}
        for lease in pages:
            self._held[lease].expiry.cancel()
            self._hold(lease, pages[lease])
        return Offer(self._seconds, pages)

    def end(self, lease: str) -> bool:
        """Whether it had lasted until now."""
        if held := self._held.pop(lease, None):
            held.expiry.cancel()
            self.send(Release(lease))
        return held is not None

    def _deliver(self, message: FromEngine) -> None:
        if not isinstance(message, Kept):
            super()._deliver(message)
        elif message.request_id in self._receivers:
            self._hold(message.lease, message.pages)
        else:  # The client has left.
            self.send(Release(message.lease))

    def _hold(self, lease: str, pages: list[int]) -> None:
        self._held[lease] = _Held(pages, asyncio.get_running_loop().call_later(self._seconds, self._expire, lease))

    def _expire(self, lease: str) -> None:
        self._expired.inc()
        self.end(lease)


class _Claim(Body):
    leases: list[Lease] = Field(fail_fast=True, max_length=MOST_ANSWERS)


def lease_routes(service: Service, link: PrefillLink) -> APIRouter:
    """For decode nodes. None is a POST, which a full server would turn away."""
    router = APIRouter()

    @router.get(NODE_ROUTE)
    async def node() -> Response:
        return _json(link.node)

    @router.put(LEASES_ROUTE)
    async def claim(request: Request) -> Response:
        return _json(link.claim((await service.read(request, _Claim)).leases))

    @router.delete(LEASES_ROUTE + "/{lease}")
    async def end(lease: str) -> Response:
        return _json(link.end(lease))

    return router


def _json(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")
