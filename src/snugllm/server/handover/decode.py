"""A decode node's server: it claims a prompt's lease, keeps that alive while the job waits, and then ends it."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from snugllm.server.engine_process import EngineProcess
from snugllm.server.fields import KvTransferParams
from snugllm.server.handover.leases import is_for
from snugllm.server.handover.peer import Peer, PeerError, require_alike
from snugllm.server.link import EngineLink, Receiver
from snugllm.spec.errors import BadInputError
from snugllm.spec.handover import Node, Pulled, Settle, Source
from snugllm.spec.limits import Limits
from snugllm.spec.messages import FromEngine, Job
from snugllm.spec.options import Options
from snugllm.system.console import warn
from snugllm.text.generation import Generation

_RENEWALS = 3  # in the time that a lease lasts
_SIZES = [4**power for power in range(7, 19)]


class DecodeLink(EngineLink):
    def __init__(self, process: EngineProcess, model_name: str, limits: Limits, options: Options, node: Node) -> None:
        super().__init__(process, model_name, limits, options)
        self._node, self._peers = node, [Peer(url, options.api_key) for url in options.peers]
        self._claims: dict[int, tuple[Peer, str]] = {}  # by request, until its pages have been read
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failures = self.metrics.counter("nixl_num_failed_transfers", "Prompts whose pages could not be had.")
        self._sizes = self.metrics.histogram("nixl_bytes_transferred", "Read for a prompt, by all ranks.", _SIZES)
        self._seconds = self.metrics.histogram("nixl_xfer_time_seconds", "That the slowest rank took over a prompt.")

    async def hand_over(self, prompts: Sequence[Generation], params: KvTransferParams) -> dict[str, Any]:
        if not params.do_remote_prefill:
            return await super().hand_over(prompts, params)
        if len(params.leases) != len(prompts):
            raise BadInputError("kv_transfer_params must be what a Snug prefill node gave for these prompts.")
        if prompts[0].job.sampling.prompt_logprobs is not None:  # Pages hold no scores.
            self.decline(params)
        elif leased := {lease: prompt for lease, prompt in zip(params.leases, prompts, strict=True) if lease}:
            try:
                await self._claim(*await self._find(params), leased)
            except PeerError as error:
                self._give_up(error, len(leased))
        return {}

    def decline(self, params: KvTransferParams) -> None:
        async def return_all() -> None:
            with suppress(BadInputError):
                peer, _ = await self._find(params)
                for lease in filter(None, params.leases):
                    self._return(peer, lease)

        if any(params.leases):
            self._spawn(return_all())

    def submit(self, jobs: Sequence[Job], receiver: Receiver) -> None:
        for job in jobs:
            if job.source and job.lease:
                self._claims[job.request_id] = self._peers[job.source.peer], job.lease
        super().submit(jobs, receiver)

    def release(self, request_id: int) -> None:
        super().release(request_id)
        if claim := self._claims.pop(request_id, None):
            self._return(*claim)

    def _deliver(self, message: FromEngine) -> None:
        if isinstance(message, Pulled):
            self._spawn(self._settle(message))
        else:
            super()._deliver(message)

    async def _find(self, params: KvTransferParams) -> tuple[Peer, Node]:
        """A stranger may be a listed node that has started since, so all are asked who they are."""
        engine_id = params.remote_engine_id
        is_known = any(peer.node and peer.node.engine_id == engine_id for peer in self._peers)
        meetings = {self._spawn(peer.meet()) for peer in self._peers if not is_known}
        silence = None
        while True:
            for peer in self._peers:
                if peer.node and peer.node.engine_id == engine_id:
                    return peer, peer.node
            if not meetings:
                raise silence or self._not_found(params)
            done, meetings = await asyncio.wait(meetings, return_when=asyncio.FIRST_COMPLETED)
            silence = next(filter(None, (meeting.exception() for meeting in done)), silence)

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
            if lease not in offer.pages:
                self._give_up(PeerError(f"a lease on {peer.url} ran out before it was claimed"))
            elif not is_for(lease, prompt.job):
                self._give_up(PeerError(f"{peer.url} made other tokens of the prompt, or had another cache_salt"))
                self._return(peer, lease)
            else:
                source = Source(self._peers.index(peer), node.pools, offer.pages[lease])
                prompt.job = replace(prompt.job, lease=lease, source=source)
        self._spawn(self._renew(peer, [prompt.job.request_id for prompt in leased.values()], offer.seconds))

    async def _renew(self, peer: Peer, requests: list[int], seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds / _RENEWALS)
            if not (leases := [self._claims[each][1] for each in requests if each in self._claims]):
                return
            with suppress(PeerError):  # Ending the lease will show whether this mattered.
                await peer.claim(leases)

    async def _settle(self, pulled: Pulled) -> None:
        """Only the peer knows whether the pages were still the prompt's when they were read."""
        intact = False
        if claim := self._claims.pop(pulled.request_id, None):
            peer, lease = claim
            try:
                if pulled.error:
                    self._return(peer, lease)
                    raise PeerError(f"reading from {peer.url} failed: {pulled.error}")
                await peer.end(lease)
                self._sizes.observe(pulled.size)
                self._seconds.observe(pulled.seconds)
                intact = True
            except PeerError as error:
                self._give_up(error)
        self.send(Settle(pulled.request_id, intact))

    def _give_up(self, reason: PeerError, prompts: int = 1) -> None:
        self._failures.inc(prompts)
        warn(f"A prompt is computed again here, since {reason}.")

    def _return(self, peer: Peer, lease: str) -> None:
        """If this fails, the lease runs out."""
        self._spawn(peer.end(lease))

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            with suppress(PeerError):
                task.result()
