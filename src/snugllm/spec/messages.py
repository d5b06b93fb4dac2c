"""A front and the engine say these things to each other, in one process or across two."""

import struct
from collections.abc import Iterator, Sequence
from typing import Literal, Self, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from snugllm.spec.errors import BadInputError, EngineDeadError, NotFiniteError, SnugError
from snugllm.spec.handover import Leased, Node, Pulled, Release, RemotePrefix, Settle
from snugllm.spec.limits import Limits
from snugllm.spec.options import Options
from snugllm.spec.restrictions import Restrictions
from snugllm.spec.sampling import Sampling, TokenScore

FinishReason: TypeAlias = Literal["stop", "length", "error"]


class Start(Struct, frozen=True, tag=True):
    model: str
    options: Options


class GrammarVocabulary(Struct, frozen=True):
    """This describes the tokeniser, as grammars need it."""

    size: int  # the model's
    eos: list[int]
    source: str  # a tokenizer.json, or the pattern of a tiktoken encoding
    ranks: dict[bytes, int] | None = None  # tiktoken's
    special: dict[str, int] | None = None


class Prepare(Struct, frozen=True, tag=True):
    """The server answers `Planned` with this."""

    vocabulary: GrammarVocabulary | None


class Job(Struct, frozen=True, tag=True):
    """A job asks for one answer, and has been checked against the plan's limits."""

    request_id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    grammar: str | None = None
    restrictions: Restrictions | None = None  # The jobs of one request have the same.
    client: int = 0  # The jobs of one HTTP request, or of one call of `LLM`, have the same. Clients take turns.
    prefix_caching: bool = True
    cache_salt: str = ""  # Only jobs with the same salt share pages and snapshots.
    in_tool_loop: bool = False  # whether its chat ends with a tool's result, and not with a user's message
    lease: str = ""  # under which a prefill node is to hold the prompt
    source: RemotePrefix | None = None  # where a decode node finds the prompt


class _JobPart(Struct, frozen=True, array_like=True):
    """These fields set a job apart from the others of its request."""

    request_id: int
    prompt: int  # its place in `Jobs.prompts`
    grammar: int  # its place in `Jobs.grammars`
    max_tokens: int
    seed: int
    lease: str
    source: RemotePrefix | None


class Jobs(Struct, frozen=True, tag=True):
    """These are one request's jobs. A prompt, grammar or setting is sent and kept once, however many have it."""

    common: Job
    prompts: list[list[int]]
    grammars: list[str | None]
    parts: list[_JobPart]

    @classmethod
    def pack(cls, jobs: Sequence[Job]) -> Self:
        prompts: list[list[int]] = []
        grammars: dict[str | None, int] = {}
        parts = []
        for job in jobs:
            if not prompts or job.prompt is not prompts[-1]:
                prompts.append(job.prompt)
            part = _JobPart(
                request_id=job.request_id,
                prompt=len(prompts) - 1,
                grammar=grammars.setdefault(job.grammar, len(grammars)),
                max_tokens=job.max_tokens,
                seed=job.sampling.seed,
                lease=job.lease,
                source=job.source,
            )
            parts.append(part)
        common = replace(jobs[0], prompt=[], grammar=None, source=None, client=jobs[0].request_id)
        return cls(common, prompts=prompts, grammars=list(grammars), parts=parts)

    def unpack(self) -> Iterator[Job]:
        for part in self.parts:
            yield replace(
                self.common,
                request_id=part.request_id,
                prompt=self.prompts[part.prompt],
                grammar=self.grammars[part.grammar],
                max_tokens=part.max_tokens,
                sampling=replace(self.common.sampling, seed=part.seed),
                lease=part.lease,
                source=part.source,
            )


class Abort(Struct, frozen=True, tag=True):
    request_id: int


class ResetPrefixCache(Struct, frozen=True, tag=True):
    pass


class Stop(Struct, frozen=True, tag=True):
    """The end is orderly, so other nodes' ranks exit with 0."""


class Update(Struct, frozen=True, array_like=True):
    """An update holds one new token of one request, or else the error that ends it."""

    request_id: int
    token: int
    finish_reason: FinishReason | None
    cached_tokens: int  # of the prompt, that came from the prefix cache
    score: TokenScore | None = None
    prompt_scores: list[TokenScore] | None = None  # with the first token: of all the prompt's but its first
    queued_seconds: float = 0.0
    error: str | None = None
    not_finite: bool = False  # whether the error is the model's, and not the request's

    def exception(self) -> SnugError:
        if self.not_finite:
            return NotFiniteError(self.error)
        return BadInputError(self.error)


class Load(Struct, frozen=True, array_like=True):
    """This tells how busy the engine is, and what it has done since it started."""

    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    pulled_tokens: int = 0
    drafted_rows: int = 0
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)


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
    """An error goes from one process to another as this."""

    message: str
    bad_input: bool

    @classmethod
    def of(cls, error: BaseException, message: str) -> "Failed":
        return cls(message, bad_input=isinstance(error, BadInputError))

    def error(self) -> BadInputError | EngineDeadError:
        return BadInputError(self.message) if self.bad_input else EngineDeadError(self.message)


Order: TypeAlias = Job | Jobs | Abort | ResetPrefixCache | Release | Settle
"""An engine takes these between its steps."""
ToEngine: TypeAlias = Start | Prepare | Order | Stop
FromEngine: TypeAlias = Planned | Ready | Updates | Leased | Pulled | Failed | Stop

FRAME_HEADER = struct.Struct("<I")
"""On a socket, each message is its length in bytes and then MessagePack."""


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return FRAME_HEADER.pack(len(body)) + body
