"""What every route does first: read a body within the limits, and prepare its jobs off the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic_core import from_json

from snugllm.server import limits
from snugllm.server.exchange import Exchange
from snugllm.server.fields import Body, GeneratingBody
from snugllm.server.link import EngineLink
from snugllm.spec.errors import BadInputError, SnugError, as_bad_input
from snugllm.spec.sampling import SamplingParams
from snugllm.spec.sizes import format_size
from snugllm.text.frontend import Frontend, Prompt
from snugllm.text.generation import Generation
from snugllm.text.schemas import require_depth

Read = TypeVar("Read", bound=Body)

_SMALL_BODY = 2**14  # bytes, which take less time to check than to hand to a thread


class Service:
    def __init__(self, engine: EngineLink, frontend: Frontend, model_name: str) -> None:
        self.engine, self.frontend, self.model_name = engine, frontend, model_name
        self._largest_body = limits.BODY_BASE + limits.BODY_PER_TOKEN * frontend.max_model_len

    async def read(self, request: Request, kind: type[Read]) -> Read:
        raw = await self._receive(request)
        body = _parse(raw, kind) if len(raw) < _SMALL_BODY else await asyncio.to_thread(_parse, raw, kind)
        self.require_served(body.model or self.model_name)
        return body

    async def exchange(
        self,
        request: Request,
        body: GeneratingBody,
        prompts: Callable[[], Iterable[Prompt]],
        params: SamplingParams,
        *,
        may_shorten: bool = False,
    ) -> Exchange:
        """With `may_shorten`, an answer that would overrun the context is cut there, and not refused."""
        arrived, transfer = time.monotonic(), body.kv_transfer_params
        try:
            generations = await asyncio.to_thread(self._start, prompts, params)
            if not may_shorten:
                self._require_whole(generations, params.max_tokens)
            # A prompt's other answers find its pages in the prefix cache.
            receipt = await self.engine.hand_over(generations[:: params.n], transfer) if transfer else {}
            return Exchange(request, self.engine, generations, arrived, receipt)
        except SnugError:
            if transfer:
                self.engine.decline(transfer)
            raise

    def require_served(self, name: str) -> None:
        if name != self.model_name:
            raise HTTPException(404, f"The model {name!r:.200} is not served here. Ask for {self.model_name!r}.")

    def _require_whole(self, generations: Iterable[Generation], max_tokens: int | None) -> None:
        for job in (generation.job for generation in generations):
            if max_tokens and job.max_tokens < max_tokens:
                raise BadInputError(
                    f"This model's maximum context length is {self.frontend.max_model_len} tokens, and the "
                    f"request has {len(job.prompt)} in the prompt and asks for {max_tokens} more. "
                    f"Shorten the prompt, or lower max_tokens to {job.max_tokens}."
                )

    def _start(self, prompts: Callable[[], Iterable[Prompt]], params: SamplingParams) -> list[Generation]:
        generations: list[Generation] = []
        tokens = 0
        for prompt in prompts():
            generations += self.frontend.start(prompt, params)
            tokens += params.n * len(generations[-1].job.prompt)
            if len(generations) > limits.MOST_ANSWERS or tokens > limits.MOST_PROMPT_TOKENS:
                raise BadInputError(
                    f"A request may ask for {limits.MOST_ANSWERS:,} answers, whose prompts have "
                    f"{limits.MOST_PROMPT_TOKENS:,} tokens in all. Send fewer prompts at once, or lower n."
                )
            if params.prompt_logprobs is not None and tokens * (1 + params.prompt_logprobs) > limits.MOST_PROMPT_SCORES:
                raise BadInputError(
                    f"A request may ask for {limits.MOST_PROMPT_SCORES:,} log-probabilities of its prompts. "
                    "Send fewer prompts at once, or list fewer of the likeliest tokens."
                )
        return generations

    async def _receive(self, request: Request) -> bytes:
        declared, raw = int(request.headers.get("content-length", 0)), bytearray()
        try:
            async with asyncio.timeout(None) as patience:
                chunks = request.stream()
                while max(declared, len(raw)) <= self._largest_body:
                    patience.reschedule(asyncio.get_running_loop().time() + limits.STALL_SECONDS)
                    if (chunk := await anext(chunks, None)) is None:
                        return bytes(raw)
                    raw += chunk
        except TimeoutError:
            raise HTTPException(408, f"Nothing of the request's body came for {limits.STALL_SECONDS} s.") from None
        raise HTTPException(413, f"The request is over {format_size(self._largest_body)}. Send less at once.")


def _parse(raw: bytes, kind: type[Read]) -> Read:
    with as_bad_input("The request is not valid JSON", ValueError):
        fields = from_json(raw, allow_inf_nan=False)
    require_depth(fields, limits.DEEPEST_JSON, "The request's JSON")
    return kind.model_validate(fields)
