"""How a prompt's pages get from a prefill node to a decode node.

Prefill's engine has `Kept` them, and its server holds them under a lease. Decode's server claims that, which gives a
job its `Source`. On admission, every rank carries out a `Pull`. Once all have `Pulled`, the server ends the lease, and
tells the engine to `Settle` the request. Prefill's engine then gets a `Release`.
"""

import time

from msgspec import Struct, field


class Slab(Struct, frozen=True, array_like=True):
    """One layer's pages on one rank. A latent counts as one head."""

    address: int = 0
    first_head: int = 0
    heads: int = 0


class Pool(Struct, frozen=True, tag=True):
    """All that is needed to read one rank's pages."""

    agent: bytes  # NIXL's metadata
    gpu: int | None
    slabs: list[Slab]  # by layer


class Node(Struct, frozen=True):
    engine_id: str  # new at each start
    model: str
    fingerprint: str  # of the architecture and the weights, whatever their name
    cache_dtype: str
    pools: list[Pool]  # by rank, on a prefill node
    started_at: float = field(default_factory=time.time)


class Offer(Struct, frozen=True):
    """The answer to a claim, which makes each lease last `seconds` from now."""

    seconds: float
    pages: dict[str, list[int]]  # of the leases that have not ended


class Source(Struct, frozen=True):
    peer: int  # its place in --prefill-peers
    pools: list[Pool]
    pages: list[int]


class Kept(Struct, frozen=True, tag=True):
    """The pages of all the prompt but its last token, which decode runs to get the logits."""

    request_id: int
    lease: str
    pages: list[int]


class Release(Struct, frozen=True, tag=True):
    lease: str


class Pull(Struct, frozen=True, tag=True):
    request_id: int
    source: Source  # less what the prefix cache has
    pages: list[int]  # one for each of the source's


class Pulled(Struct, frozen=True, tag=True):
    """By one rank, or by all."""

    request_id: int
    size: int  # in bytes
    seconds: float
    error: str | None = None


class Settle(Struct, frozen=True, tag=True):
    request_id: int
    intact: bool  # Every page came, and the lease outlasted the reading. Else the prompt is computed here.
