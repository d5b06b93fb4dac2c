"""All of a rank's experts in host memory, and the two ways to run them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.experts.cpu_worker import Worker
from snugllm.kernels.experts.handoff import SIGNALS, Collect, Mailbox, Post
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.experts.bank import Bank
from snugllm.model.experts.mover import Mover
from snugllm.model.experts.streamed import Streamer
from snugllm.model.memory.arena import Arena
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload
from snugllm.spec.step import StepShape

Finish: TypeAlias = Callable[[Tensor | None], Tensor]
"""Adds a bank's part of a layer's result to the rest."""


class HostExperts:
    """Copying a layer's experts costs the same for any step, so the CPU takes small steps and the GPU large ones."""

    def __init__(
        self,
        arena: Arena,
        layers: Sequence[tuple[Bank | None, Bank]],  # resident and hosted
        offload: Offload,
        limits: Limits,
        top_k: int,
        dtype: torch.dtype,
    ) -> None:
        resident, banks = [bank for bank, _ in layers if bank], [bank for _, bank in layers]
        self._banks, self.stacks = banks, [(bank.gate_up, bank.down) for bank in banks]
        self.mover = Mover(arena, resident, banks) if resident and offload.follows_routing else None
        self._threshold, budget = offload.stream_threshold, limits.max_num_batched_tokens
        self.streamer = Streamer(arena, banks, offload.stream_buffer) if budget >= max(self._threshold, 2) else None
        rows, hidden = max(min(budget, self._threshold - 1), limits.max_num_seqs), banks[0].down.layout.rows
        take = partial(arena.take, "mailbox")
        self.mailbox = Mailbox(
            take((SIGNALS,), torch.int32).zero_(),
            take((rows, hidden), dtype),
            take((rows, top_k), torch.int32),
            take((rows, top_k), torch.float32),
            take((rows, hidden), torch.float32),
        )
        self.scratch = arena.take("expert_workspace", (Worker.scratch_bytes(self.mailbox, self.stacks),), torch.uint8)

    def jobs(self, shape: StepShape) -> int:
        """How many times a step hands work to the CPU."""
        return 0 if self._streamer_for(shape) else len(self._banks)

    def begin(self, shape: StepShape) -> None:
        if streamer := self._streamer_for(shape):
            streamer.begin()

    def start(self, run: Run, shape: StepShape, bank: Bank, x: Tensor, routing: Routing, visible: Tensor) -> Finish:
        """The GPU is free for other work until the result is called."""
        if streamer := self._streamer_for(shape):
            return partial(streamer, run, bank, x, routing)
        layer = self._banks.index(bank)
        uses = self.mover.uses[layer] if self.mover else None
        run(Post(x, routing, bank.slot_of, visible, layer, self.mailbox, uses))
        return lambda total: run(Collect(self.mailbox, len(x), total, x.device))

    def _streamer_for(self, shape: StepShape) -> Streamer | None:
        """Decodes alone are a CUDA graph, which holds no copies."""
        return self.streamer if shape.prefills and shape.tokens >= self._threshold else None
