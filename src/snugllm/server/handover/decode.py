"""A decode node's server claims a prompt's lease, keeps that alive while the job waits, and then ends it."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from snugllm.server.engine_process import EngineProcess
from snugllm.server.handover.leases import is_for
from snugllm.server.handover.peer import Peer, PeerError, require_alike
from snugllm.server.link import EngineLink, Receiver
from snugllm.server.requests.fields import KvTransferParams
from snugllm.spec.errors import BadInputError
from snugllm.spec.handover import Node, Pulled, RemotePrefix, Settle
from snugllm.spec.limits import Limits
from snugllm.spec.messages import FromEngine, Job
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.step import PAGE_SIZE
from snugllm.text.generation import Generation

logger = logging.getLogger(__name__)

_RENEWALS = 3  # in the time that a lease lasts
_SIZES = [4**power for power in range(7, 19)]


class _ClaimedLease(NamedTuple):
    peer: Peer
    lease: str


class DecodeLink(EngineLink):
    def __init__(
        self, process: EngineProcess, model_name: str, limits: Limits, options: ServerOptions, node: Node
    ) -> None:
        super().__init__(process, model_name, limits, options)
        self._node = node
        self._peers = [Peer(url, options.api_key) for url in options.engine.peers]
        self._claims: dict[int, _ClaimedLease] = {}  # by request, until its pages have been read
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failures = self.metrics.counter("nixl_num_failed_transfers", "Prompts whose pages could not be had.")
        self._sizes = self.metrics.histogram("nixl_bytes_transferred", "Read for a prompt, by all ranks.", _SIZES)
        self._seconds = self.metrics.histogram("nixl_xfer_time_seconds", "That the slowest rank took over a prompt.")

    async def hand_over(self, prompts: Sequence[Generation], params: KvTransferParams) -> dict[str, Any]:
        if not params.do_remote_prefill:
            return await super().hand_over(prompts, params)
        if len(params.leases) != len(prompts):
            raise BadInputError("kv_transfer_params must be what a Snug prefill node gave for these prompts.")
        leased = {lease: prompt for lease, prompt in zip(params.leases, prompts, strict=True) if lease}
        if prompts[0].job.sampling.prompt_logprobs is not None:  # Pages hold no scores.
            self.decline(params)
        elif leased:
            try:
                peer, node = await self._find(params)
                await self._claim(peer, node, leased)
            except PeerError as error:
                self._give_up(error, prompts=len(leased))
        return {}

    def decline(self, params: KvTransferParams) -> None:
        leases = [lease for lease in params.leases if lease]

        async def return_all() -> None:
            with suppress(BadInputError):
                peer, _ = await self._find(params)
                for lease in leases:
                    self._return(peer, lease)

        if leases:
            self._spawn(return_all())

    def submit(self, jobs: Sequence[Job], receiver: Receiver) -> None:
        for job in jobs:
            if job.source:
                self._claims[job.request_id] = _ClaimedLease(self._peers[job.source.peer], job.source.lease)
        super().submit(jobs, receiver)

    def release(self, request_id: int) -> None:
        super().release(request_id)
        claim = self._claims.pop(request_id, None)
        if claim:
            self._return(claim.peer, claim.lease)

    def _deliver(self, message: FromEngine) -> None:
        if isinstance(message, Pulled):
            self._spawn(self._settle(message))
        else:
            super()._deliver(message)

    async def _find(self, params: KvTransferParams) -> tuple[Peer, Node]:
        """Find the peer that gave a lease. A stranger may be a listed node that has started since, so all are asked."""
        engine_id = params.remote_engine_id
        meetings = set()
        if not any(peer.node and peer.node.engine_id == engine_id for peer in self._peers):
            meetings = {self._spawn(peer.meet()) for peer in self._peers}
        silence = None
        while True:
            for peer in self._peers:
                if peer.node and peer.node.engine_id == engine_id:
                    return peer, peer.node
            if not meetings:
                raise silence or self._not_found(params)
            done, meetings = await asyncio.wait(meetings, return_when=asyncio.FIRST_COMPLETED)
            for meeting in done:
                silence = meeting.exception() or silence

    def _not_found(self, params: KvTransferParams) -> Exception:
        """Explain a lease of no listed node. One that started after the lease was given may have given it before."""
        for peer in self._peers:
            if peer.node and params.leased_at is not None and peer.node.started_at > params.leased_at:
                return PeerError(f"{peer.url} has restarted since the prompt's pages were leased")
        return BadInputError(
            "The prompt's pages are on a prefill node that this decode node does not list. "
            "Add that node's URL to --prefill-peers."
        )

    async def _claim(self, peer: Peer, node: Node, leased: dict[str, Generation]) -> None:
        require_alike(self._node, node, peer.url)
        offer = await peer.claim(list(leased))
        for lease, prompt in leased.items():
            prefix = offer.prefixes.get(lease)
            if prefix is None:
                self._give_up(PeerError(f"a lease on {peer.url} ran out before it was claimed"))
            elif not is_for(lease, prompt.job):
                self._give_up(PeerError(f"{peer.url} made other tokens of the prompt, or had another cache_salt"))
                self._return(peer, lease)
            elif len(prompt.job.prompt) - prefix.length > PAGE_SIZE:
                self._give_up(PeerError(f"{peer.url} had no snapshot free for it: raise that node's --max-snapshots"))
                self._return(peer, lease)
            else:
                source = RemotePrefix(self._peers.index(peer), node.memories, lease, prefix)
                prompt.job = replace(prompt.job, source=source)
        self._spawn(self._renew(peer, [prompt.job.request_id for prompt in leased.values()], offer.seconds))

    async def _renew(self, peer: Peer, requests: list[int], seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds / _RENEWALS)
            leases = [self._claims[each].lease for each in requests if each in self._claims]
            if not leases:
                return
            with suppress(PeerError):  # Ending the lease will show whether this mattered.
                await peer.claim(leases)

    async def _settle(self, pulled: Pulled) -> None:
        """End a pull's lease. Only the peer knows whether the pages were still the prompt's when they were read."""
        intact = False
        claim = self._claims.pop(pulled.request_id, None)
        if claim:
            try:
                if pulled.error:
                    self._return(claim.peer, claim.lease)
                    raise PeerError(f"reading from {claim.peer.url} failed: {pulled.error}")
                await claim.peer.end(claim.lease)
                self._sizes.observe(pulled.size)
                self._seconds.observe(pulled.seconds)
                intact = True
            except PeerError as error:
                self._give_up(error)
        self.send(Settle(pulled.request_id, intact=intact))

    def _give_up(self, reason: PeerError, prompts: int = 1) -> None:
        self._failures.inc(prompts)
        logger.warning("A prompt is computed again here, since %s.", reason)

    def _return(self, peer: Peer, lease: str) -> None:
        """End a lease that is of no use. If this fails, the lease runs out."""
        self._spawn(peer.end(lease))

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            with suppress(PeerError):
                task.result()
