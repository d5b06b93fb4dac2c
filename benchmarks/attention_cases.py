"""Attention's inputs in bfloat16, which Snug and its peers all read. Pages lie in a random order."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.absorbed_attention import AbsorbedAttention
from snugllm.kernels.decode_attention import DecodeAttention
from snugllm.kernels.operation import Run
from snugllm.kernels.paged_attention import PageTable
from snugllm.kernels.prefill_attention import PrefillAttention
from snugllm.layers.batch import Batch
from snugllm.layers.latent_attention import LatentAttention
from snugllm.memory.arena import Arena
from snugllm.memory.weights import Weights
from snugllm.runtime.loader import load_dummy
from snugllm.spec.model import LatentSpec, ModelSpec, RopeSpec
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.step import PAGE_SIZE, StepShape

KV_HEADS, HEAD_DIM = 4, 128
RANK, NOPE, ROPE, VALUE = 512, 128, 64, 128


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


@dataclass
class Case(ABC):
    heads: int
    batch: int
    context: int
    new: int = 1  # tokens of each request, which end its context

    def draw(self) -> None:
        spans, pages = torch.arange(self.batch + 1, dtype=torch.int32), self.context // PAGE_SIZE
        lengths = torch.full((self.batch,), self.context, dtype=torch.int32)
        order = torch.randperm(self.batch * pages, dtype=torch.int32)
        self.table = PageTable(spans * self.new, lengths, spans * pages, order, self.context)

    @abstractmethod
    def snug(self, run: Run) -> Tensor: ...

    @property
    def phase(self) -> str:
        return "decode" if self.new == 1 else "prefill"

    @property
    def name(self) -> str:
        return f"{self.kind} {self.phase}, {self.heads} heads, {self.batch} x {self.context}"

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.new * (2 * self.context - self.new + 1) // 2


class Grouped(Case):
    kind, scale = "GQA", HEAD_DIM**-0.5

    def draw(self) -> None:
        super().draw()
        self.queries = normal(self.batch * self.new, self.heads, HEAD_DIM)
        self.cache = normal(len(self.table.pages), 2, PAGE_SIZE, KV_HEADS, HEAD_DIM)
        self.bytes, self.flops = self.cache.nbytes + 2 * self.queries.nbytes, 4 * HEAD_DIM * self.scores

    def snug(self, run: Run) -> Tensor:
        attention, out = DecodeAttention if self.new == 1 else PrefillAttention, torch.empty_like(self.queries)
        return run(attention(self.queries, self.cache, self.table, range(self.batch), self.scale, out))


class Absorbed(Case):
    """From absorbed queries to attended latents."""

    kind, scale = "MLA", (NOPE + ROPE) ** -0.5

    def draw(self) -> None:
        super().draw()
        self.queries, self.rotary = (normal(self.batch, self.heads, width) for width in (RANK, ROPE))
        self.cache = normal(len(self.table.pages), PAGE_SIZE, RANK + ROPE)
        self.bytes = self.cache.nbytes + 2 * self.queries.nbytes + self.rotary.nbytes
        self.flops = 2 * (2 * RANK + ROPE) * self.scores

    def snug(self, run: Run) -> Tensor:
        places = (self.table.lengths, self.table.page_starts[:-1], self.table.pages, self.context)
        return run(AbsorbedAttention(self.queries, self.rotary, self.cache, *places, self.scale))


class Expanded(Case):
    """From latents to attended values, so the product that expands them counts too."""

    kind, scale = Absorbed.kind, Absorbed.scale

    def draw(self) -> None:
        super().draw()
        self.queries = normal(self.batch * self.new, self.heads, NOPE + ROPE)
        self.rotary = self.queries[..., NOPE:].contiguous()
        spec = LatentSpec(self.heads, None, RANK, NOPE, VALUE, self.scale, RopeSpec(ROPE, 1e4), True, False)
        model = ModelSpec("", "bfloat16", "bfloat16", 0, RANK, self.context, 1e-6, False, ())
        weights = Weights(Arena(self.queries.device), model.dtype, Quantisation())
        self.layer = LatentAttention(weights, "attention", spec, model, torch.empty(0), len(self.table.pages))
        load_dummy(weights.parameters)
        self.cache, self.expansion = self.layer.cache.normal_(), self.layer.expansion.values.normal_(0, RANK**-0.5)
        self.bytes = self.cache.nbytes + self.expansion.nbytes + 2 * self.queries.nbytes
        self.flops = 2 * (NOPE + ROPE + VALUE) * self.scores + 2 * self.batch * self.context * self.expansion.numel()

    def snug(self, run: Run) -> Tensor:
        pages = len(self.table.pages)
        shape = StepShape(0, self.batch, len(self.queries), 0, 0, range(pages))
        batch = Batch(run, shape, None, None, None, None, self.table, pages)
        return self.layer.attend(batch, self.queries, self.rotary)


CASES = (
    *(Absorbed(heads, batch, context) for batch, context in ((1, 32768), (64, 4096)) for heads in (12, 128)),
    Grouped(32, 1, 32768),
    Grouped(32, 64, 4096),
    Grouped(32, 1, 4096, new=4096),
    Expanded(16, 1, 4096, new=4096),
)
