"""What a front and the engine say to each other, in one process or across two."""

import struct
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from snugllm.spec.options import Options
from snugllm.spec.sampling import Sampling, TokenScore

FinishReason: TypeAlias = Literal["stop", "length"]


class Start(Struct, frozen=True, tag=True):
    model: str
    options: Options


class Job(Struct, frozen=True, tag=True):
    """A request that has been checked against the plan's limits."""

    request_id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()


class Abort(Struct, frozen=True, tag=True):
    request_id: int


class Update(Struct, frozen=True, array_like=True):
    """One new token of one request."""

    request_id: int
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int  # of the prompt, that came from the prefix cache
    score: TokenScore | None = None
    prompt_scores: list[TokenScore] | None = None  # with the first token: of all the prompt's but its first


class Updates(Struct, frozen=True, tag=True):
    updates: list[Update]


class Planned(Struct, frozen=True, tag=True):
    """The model fits, and its weights are about to load."""

    max_model_len: int
    vocab_size: int


class Ready(Struct, frozen=True, tag=True):
    pass


class Failed(Struct, frozen=True, tag=True):
    message: str
    bad_input: bool


ToEngine: TypeAlias = Start | Job | Abort
FromEngine: TypeAlias = Planned | Ready | Updates | Failed

FRAME_HEADER = struct.Struct("<I")
"""On a socket, each message is its length in bytes and then MessagePack."""


def frame(message: ToEngine | FromEngine) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
