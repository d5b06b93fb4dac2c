"""These messages take a prompt's pages and states from a prefill node to a decode node.

Prefill's engine has `Leased` them, and its server keeps the lease. Decode's server claims that, which gives a job its
`RemotePrefix`. On admission, every rank carries out a `Pull`. Once all have `Pulled`, the server ends the lease, and
tells the engine to `Settle` the request. Prefill's engine then gets a `Release`.
"""

import time

from msgspec import Struct, field

from snugllm.spec.copies import Copy


class StoreAddress(Struct, frozen=True, array_like=True):
    """One store's pages, or its snapshots, are at this address on one rank. A latent counts as one head."""

    address: int
    first_head: int
    heads: int


class RankMemory(Struct, frozen=True, tag=True):
    """This is all that a peer needs to read one rank's pages and snapshots."""

    agent: bytes  # NIXL's metadata
    gpu: int | None
    stores: dict[str, StoreAddress]  # by name


class Node(Struct, frozen=True):
    """A node tells its peers who it is, and what it runs."""

    engine_id: str  # new at each start
    model: str
    fingerprint: str  # of the architecture and the weights, whatever their name
    cache_dtype: str
    layout: str  # a digest of the stores' names and shapes
    memories: list[RankMemory]  # by rank, on a prefill node
    started_at: float = field(default_factory=time.time)


class LeasedPrefix(Struct, frozen=True):
    """A lease holds the start of a prompt. Decode computes the rest, which is at least the last token, for its logits.

    If the model has states, the prefix ends at a page boundary, or is empty because no snapshot was free.
    """

    length: int  # in tokens
    pages: list[int]
    snapshot: int | None = None


class Offer(Struct, frozen=True):
    """An offer answers a claim, which makes each lease last `seconds` from now."""

    seconds: float
    prefixes: dict[str, LeasedPrefix]  # of the leases that have not ended


class RemotePrefix(Struct, frozen=True):
    """A decode node finds the start of a job's prompt here."""

    peer: int  # its place in --prefill-peers
    memories: list[RankMemory]
    lease: str
    prefix: LeasedPrefix


class Leased(Struct, frozen=True, tag=True):
    request_id: int
    lease: str
    prefix: LeasedPrefix


class Release(Struct, frozen=True, tag=True):
    lease: str


class Pull(Struct, frozen=True, tag=True):
    """A request waits for these copies, whose sources are on a peer. They bring what the prefix cache lacks."""

    request_id: int
    peer: int
    memories: list[RankMemory]
    copies: list[Copy]


class Pulled(Struct, frozen=True, tag=True):
    """One rank is done with a pull, or all are."""

    request_id: int
    size: int  # in bytes
    seconds: float
    error: str | None = None


class Settle(Struct, frozen=True, tag=True):
    request_id: int
    intact: bool  # Every copy came, and the lease outlasted the reading. Otherwise the prompt is computed here.
