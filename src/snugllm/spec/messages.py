"""What a front and the engine say to each other, in one process or across two."""

import struct
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from snugllm.spec.handover import Kept, Node, Pulled, Release, Settle, Source
from snugllm.spec.options import Options
from snugllm.spec.plan import Limits
from snugllm.spec.sampling import Sampling, TokenScore

FinishReason: TypeAlias = Literal["stop", "length", "error"]


class Start(Struct, frozen=True, tag=True):
    model: str
    options: Options


class Vocabulary(Struct, frozen=True):
    """The tokeniser, as grammars need it."""

    size: int  # the model's
    eos: list[int]
    source: str  # a tokenizer.json, or the pattern of a tiktoken encoding
    ranks: dict[bytes, int] | None = None  # tiktoken's
    special: dict[str, int] | None = None


class Prepare(Struct, frozen=True, tag=True):
    """The answer to Planned."""

    vocabulary: Vocabulary | None


class Job(Struct, frozen=True, tag=True):
    """A request that has been checked against the plan's limits."""

    request_id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    grammar: str | None = None
    cache_salt: str = ""  # Only jobs with the same salt share pages.
    lease: str | None = None  # under which a prefill node holds the prompt's pages
    source: Source | None = None  # where a decode node finds them


class Abort(Struct, frozen=True, tag=True):
    request_id: int


class ResetPrefixCache(Struct, frozen=True, tag=True):
    pass


class Stop(Struct, frozen=True, tag=True):
    """The end is orderly, so other nodes' ranks exit with 0."""


class Update(Struct, frozen=True, array_like=True):
    """One new token of one request, or else the error that ends it."""

    request_id: int
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int  # of the prompt, that came from the prefix cache
    score: TokenScore | None = None
    prompt_scores: list[TokenScore] | None = None  # with the first token: of all the prompt's but its first
    queued_seconds: float = 0.0
    error: str | None = None


class Load(Struct, frozen=True, array_like=True):
    """How busy the engine is now, and what it has done since it started."""

    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    pulled_tokens: int = 0


class Updates(Struct, frozen=True, tag=True):
    updates: list[Update]
    load: Load


class Planned(Struct, frozen=True, tag=True):
    """The model fits, and its weights are about to load."""

    limits: Limits
    vocab_size: int


class Ready(Struct, frozen=True, tag=True):
    node: Node | None = None  # if it has one role


class Failed(Struct, frozen=True, tag=True):
    message: str
    bad_input: bool


Order: TypeAlias = Job | Abort | ResetPrefixCache | Release | Settle
"""What an engine takes between its steps."""
ToEngine: TypeAlias = Start | Prepare | Order | Stop
FromEngine: TypeAlias = Planned | Ready | Updates | Kept | Pulled | Failed | Stop

FRAME_HEADER = struct.Struct("<I")
"""On a socket, each message is its length in bytes and then MessagePack."""


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
