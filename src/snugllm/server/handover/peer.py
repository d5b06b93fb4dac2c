"""A peer is a prefill node that the operator lists. Nothing else is connected to: requests carry no address."""

from collections.abc import Sequence
from typing import Any, TypeVar

import httpx
import msgspec

from snugllm.server.handover.leases import LEASES_ROUTE, NODE_ROUTE
from snugllm.spec.errors import BadInputError
from snugllm.spec.handover import Node, Offer

Answer = TypeVar("Answer")

_PATIENCE = httpx.Timeout(5, pool=None)


class PeerError(Exception):
    """A peer's pages cannot be had, so the prompt has to be computed again."""


class Peer:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self.node: Node | None = None  # when last met
        headers = {b"x-api-key": api_key.strip().encode()} if api_key else {}
        self._client = httpx.AsyncClient(base_url=url, headers=headers, timeout=_PATIENCE, trust_env=False)

    async def meet(self) -> Node:
        self.node = await self._ask("GET", NODE_ROUTE, Node)
        return self.node

    async def claim(self, leases: Sequence[str]) -> Offer:
        return await self._ask("PUT", LEASES_ROUTE, Offer, json={"leases": leases})

    async def end(self, lease: str) -> None:
        """End a lease. If this returns, nothing had written to what the lease held."""
        if not await self._ask("DELETE", f"{LEASES_ROUTE}/{lease}", bool):
            raise PeerError(f"a lease on {self.url} ran out before its pages were read")

    async def _ask(self, method: str, route: str, kind: type[Answer], **body: Any) -> Answer:
        try:
            response = await self._client.request(method, route, **body)
            if not response.is_success:
                raise PeerError(f"{self.url} answered {response.status_code}: it needs --role prefill and the same key")
            return msgspec.json.decode(response.content, type=kind)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise PeerError(f"{self.url} gave no answer ({error!r})") from error


def require_alike(ours: Node, theirs: Node, url: str) -> None:
    if theirs.fingerprint != ours.fingerprint:
        raise BadInputError(
            f"The prefill node {url} has another model: it runs {theirs.model} ({theirs.fingerprint}), and this "
            f"node {ours.model} ({ours.fingerprint}). Give both the same checkpoint and --hf-overrides."
        )
    if theirs.cache_dtype != ours.cache_dtype:
        raise BadInputError(
            f"The prefill node {url} has another cache type: its pages are {theirs.cache_dtype}, and this node's "
            f"{ours.cache_dtype}. Give both the same --dtype and --kv-cache-dtype."
        )
    if theirs.layout != ours.layout:
        raise BadInputError(
            f"The prefill node {url} lays its cache out differently ({theirs.layout}, and this node {ours.layout}). "
            "That happens when only one node's context is longer than the model's sliding window, or when "
            "only one has a drafter with weights. Give both the same --max-model-len and --speculative-config."
        )
