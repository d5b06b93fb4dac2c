"""A rank's experts in host memory either run on the CPU or are streamed through the GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.experts.cpu_worker import Worker
from snugllm.kernels.experts.handoff import GUESSES, SIGNALS, Collect, Guess, Mailbox, Post
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.launch import FEW_TOKENS
from snugllm.model.batch import Batch
from snugllm.model.experts.bank import Bank, Banks
from snugllm.model.experts.cache import ExpertCache
from snugllm.model.experts.mover import Mover
from snugllm.model.experts.overflow import Overflow
from snugllm.model.experts.streamed import Streamer
from snugllm.model.hints import Hints
from snugllm.model.memory.arena import Arena
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload
from snugllm.spec.step import Bucket, StepShape

AddHosted: TypeAlias = Callable[[Tensor | None], Tensor]
"""It adds a hosted bank's part of a block's result to the rest."""


class HostExperts:
    """Copying a block's experts costs the same for any step, so the CPU takes small steps and the GPU large ones."""

    def __init__(
        self,
        arena: Arena,
        blocks: Sequence[Banks],
        offload: Offload,
        limits: Limits,
        dtype: torch.dtype,
        drafting: int = 0,
    ) -> None:
        """The last blocks are for `drafting`. Those run once for each draft, and never in a step with prompts."""
        resident = [each.resident for each in blocks if each.resident]
        self._banks = [each.hosted for each in blocks if each.hosted]
        self._routers = [each.router for each in blocks]
        self._drafting = drafting
        self._model_banks = self._banks[: len(self._banks) - drafting]
        self._threshold = offload.stream_threshold
        self.stacks = [bank.stacks for bank in self._banks]
        self.activation = self._banks[0].activation
        self.hints = Hints(step_sizes=frozenset({self._threshold - 1}))

        self._cache = None
        self.mover = None
        if resident and offload.caches_experts:
            self._cache = ExpertCache(arena, resident, self._banks, offload.fetch_cost)
        elif resident and offload.follows_routing:
            self.mover = Mover(arena, resident, self._banks)
        self._streamer = None
        self._has_cache_changed = False  # since the streamer was told what it holds
        budget = limits.max_num_batched_tokens
        if budget >= max(self._threshold, 2):
            self._streamer = Streamer(arena, self._model_banks, offload.stream_buffer)
        self._overflow = None
        if self._cache and self._streamer:
            buffers = [self._streamer.buffer_for(bank) for bank in self._model_banks]
            self._overflow = Overflow(arena, self._model_banks, buffers, offload.fetch_cost)

        tokens = max(min(budget, self._threshold - 1), limits.most_samples)  # the most that the CPU gets
        hidden = self._banks[0].down.layout.rows
        top_k = blocks[0].top_k
        take = partial(arena.take, "mailbox")
        self.mailbox = Mailbox(
            signals=take((SIGNALS,), torch.int32).zero_(),
            x=take((tokens, hidden), dtype),
            slots=take((tokens, top_k), torch.int32),
            weights=take((tokens, top_k), torch.float32),
            out=take((tokens, hidden), torch.float32),
            guesses=take((len(self._banks), GUESSES), torch.int32).fill_(-1),
        )
        self.scratch = arena.take("expert_workspace", (Worker.scratch_bytes(self.mailbox, self.stacks),), torch.uint8)

    @classmethod
    def of(
        cls,
        arena: Arena,
        blocks: Sequence[Banks],
        offload: Offload | None,
        limits: Limits,
        dtype: torch.dtype,
        of_drafter: Sequence[Banks] = (),
    ) -> "HostExperts | None":
        """Return None if the rank has no experts in host memory."""
        hosting = [each for each in blocks if each.hosted]
        if offload is None or not hosting:
            return None
        drafting = [each for each in of_drafter if each.hosted]
        return cls(arena, hosting + drafting, offload, limits, dtype, drafting=len(drafting))

    def jobs(self, bucket: Bucket) -> int:
        """Return how many times a step hands work to the CPU."""
        return 0 if self._streamer_for(bucket) else len(self._model_banks) + bucket.drafts * self._drafting

    def before_step(self, bucket: Bucket) -> None:
        """Let experts change places, or tell the streamer where they are. No graph can hold this.

        A step that streams its experts moves none: it leaves no counts, and takes as long wherever they are.
        """
        streamer = self._streamer_for(bucket)
        if self.mover and not streamer:
            self.mover.before_step()
        if streamer and self._has_cache_changed:
            self._tell_streamer()
        self._has_cache_changed = not streamer

    def reset(self) -> None:
        """Put the experts' places in order, once they are loaded or after an interrupted step. The device is idle."""
        self.mailbox.signals.zero_()
        if self.mover:
            self.mover.reset()
        if self._cache:
            self._cache.reset()
        self._tell_streamer()

    def begin(self, batch: Batch) -> None:
        """Start to copy the first experts, if the step streams them."""
        streamer = self._streamer_for(batch.bucket)
        if streamer:
            batch.on_host(lambda _: streamer.begin())

    def start(self, batch: Batch, bank: Bank, x: Tensor, routing: Routing, router_input: Tensor) -> AddHosted:
        """Start a bank's work. The GPU is free for other work until the result is called."""
        streamer = self._streamer_for(batch.bucket)
        if streamer:
            return partial(_add_streamed, batch, streamer, bank, x, routing)
        run = batch.run
        layer = self._banks.index(bank)
        has_few_tokens = len(x) <= FEW_TOKENS
        overflow = None if has_few_tokens or layer >= len(self._model_banks) else self._overflow
        on_cpu = bank.slot_of
        if self._cache:
            self._cache.admit(run, layer, routing)
            on_cpu = overflow.divert(run, layer, routing, self._cache.moves) if overflow else on_cpu
        run(Post(x, routing, on_cpu, layer, self.mailbox, uses=self.mover.uses[layer] if self.mover else None))
        if has_few_tokens and layer + 1 < len(self._model_banks):
            self._guess(batch, layer + 1, router_input)
        if self._cache:
            self._cache.fetch(run, layer)

        def add_hosted(total: Tensor | None) -> Tensor:
            if overflow:
                total = overflow.add(run, layer, x, routing, total)
            return run(Collect(self.mailbox, len(x), total, x.device))

        return add_hosted

    def do_without_pinning(self) -> None:
        """Let no kernel read the experts in RAM."""
        if self._cache:
            self._cache.do_without_pinning()
        if self._overflow:
            self._overflow.do_without_pinning()

    def _tell_streamer(self) -> None:
        if self._cache and self._streamer:
            self._streamer.cached = self._cache.cached_slots()

    def _guess(self, batch: Batch, layer: int, earlier_input: Tensor) -> None:
        """One layer changes the residual stream little, so the next one's router chooses much the same from either."""
        routing = self._routers[layer](batch, earlier_input)
        batch.run(Guess(routing, self._banks[layer].slot_of, self.mailbox.guesses[layer]))

    def _streamer_for(self, bucket: Bucket) -> Streamer | None:
        if bucket.has_prompts and bucket.tokens >= self._threshold:
            return self._streamer
        return None


def _add_streamed(
    batch: Batch, streamer: Streamer, bank: Bank, x: Tensor, routing: Routing, total: Tensor | None
) -> Tensor:
    """The copies run on another stream and ahead of the layers, so no graph can hold them."""

    def stream(_: StepShape, x: Tensor, experts: Tensor, weights: Tensor, total: Tensor) -> None:
        streamer.add(batch.run, bank, x, Routing(experts, weights), total)

    total = torch.zeros_like(x, dtype=torch.float32) if total is None else total.float()
    batch.on_host(stream, x, routing.experts, routing.weights, total)
    return total.to(x.dtype)
