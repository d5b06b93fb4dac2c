"""A prefill node's server: it keeps a prompt's pages under a lease, until decode ends that or it runs out."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace
from pydantic import Field

from snugllm.server.engine_process import EngineProcess
from snugllm.server.fields import Body, KvTransferParams, Lease
from snugllm.server.handover.leases import LEASES_ROUTE, NODE_ROUTE, new_lease
from snugllm.server.limits import MOST_ANSWERS
from snugllm.server.link import EngineLink, Receiver
from snugllm.server.service import Service
from snugllm.spec.handover import Kept, Node, Offer, Release
from snugllm.spec.limits import Limits
from snugllm.spec.messages import FromEngine
from snugllm.spec.options import Options
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from snugllm.text.generation import Generation


class PrefillLink(EngineLink):
    def __init__(self, process: EngineProcess, model_name: str, limits: Limits, options: Options, node: Node) -> None:
        super().__init__(process, model_name, limits, options)
        self.node, self._seconds = node, options.lease_timeout
        self._pages: dict[str, list[int]] = {}  # by lease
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
        leases = [each.job.lease for each in prompts]
        receipt = KvTransferParams(
            do_remote_prefill=True, remote_engine_id=self.node.engine_id, leased_at=time.time(), leases=leases
        )
        return {"kv_transfer_params": receipt.model_dump()}

    def claim(self, leases: Sequence[str]) -> Offer:
        pages = {lease: self._pages[lease] for lease in leases if lease in self._pages}
        for lease in pages:
            self._restart(lease)
        return Offer(self._seconds, pages)

    def end(self, lease: str) -> bool:
        """Whether it had lasted until now."""
        if expiry := self._expiries.pop(lease, None):
            expiry.cancel()
            del self._pages[lease]
            self._unannounced.pop(lease, None)
            self.send(Release(lease))
        return expiry is not None

    def release(self, request_id: int) -> None:
        """A request's leases run from the end of its last prompt, since nobody can claim them before the reply."""
        receiver = self._receivers[request_id]
        super().release(request_id)
        if receiver not in self._receivers.values():
            for lease in [lease for lease, holder in self._unannounced.items() if holder is receiver]:
                del self._unannounced[lease]
                self._restart(lease)

    def _deliver(self, message: FromEngine) -> None:
        if not isinstance(message, Kept):
            super()._deliver(message)
        elif receiver := self._receivers.get(message.request_id):
            self._pages[message.lease], self._unannounced[message.lease] = message.pages, receiver
            self._restart(message.lease)
        else:  # The client has left.
            self.send(Release(message.lease))

    def _restart(self, lease: str) -> None:
        if expiry := self._expiries.get(lease):
            expiry.cancel()
        self._expiries[lease] = asyncio.get_running_loop().call_later(self._seconds, self._expire, lease)

    def _expire(self, lease: str) -> None:
        if lease in self._unannounced and not self._is_deadlocked():
            self._restart(lease)
        else:
            self._expired.inc()
            self.end(lease)

    def _is_deadlocked(self) -> bool:
        """Whether the jobs wait for pages, and each lease waits for a job."""
        load = self.metrics.load
        lacks_pages = not load.running or load.held_pages == self.limits.pages
        is_silent = time.monotonic() - self.latest_token >= self._seconds
        return lacks_pages and is_silent and self._pages.keys() == self._unannounced.keys()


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
