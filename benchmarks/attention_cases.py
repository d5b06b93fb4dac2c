"""Attention's inputs in bfloat16, which Snug and its peers all read. Pages lie in a random order."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.engine.startup.probe import probe
from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.operation import Run
from snugllm.model.blocks.attention import Attention
from snugllm.model.blocks.batch import Batch
from snugllm.model.blocks.latent_attention import LatentAttention
from snugllm.model.libraries.chosen import LibraryKernels
from snugllm.model.libraries.kernel import HostTable, Setting, delegated
from snugllm.model.memory.arena import Arena
from snugllm.model.weights.loader import load_dummy
from snugllm.model.weights.parameters import Weights
from snugllm.planner.attention import with_backends
from snugllm.spec.limits import Limits
from snugllm.spec.model import AttentionSpec, LatentSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec
from snugllm.spec.options import Options
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import PAGE_SIZE, Span, Step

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
        places = order.view(self.batch, -1, 1) * PAGE_SIZE + torch.arange(PAGE_SIZE, dtype=torch.int32)
        self._locations = places.flatten(1)[:, -self.new :].flatten()
        layers = (LayerSpec(self.spec, MlpSpec(RANK)),)
        self.model = ModelSpec("", "bfloat16", "bfloat16", RANK, RANK, self.context, 1e-6, False, layers)
        self.weights = Weights(Arena(order.device), self.model.dtype, Quantisation())

    def batch_for(self, run: Run, backend: str) -> Batch:
        """As an engine with this --attention-backend has it. Like a peer's, a library's plan is not timed."""
        table, options = self.table, Options(device="cuda", attention_backend=backend)
        limits = Limits(self.context, self.batch, self.batch * self.new, self.batch * self.context)
        model, pages = with_backends(self.model, probe(options), options), range(self.context // PAGE_SIZE)
        shape = Step([Span(0, 0, self.context - self.new, range(self.new), pages, Sampling(), True)] * self.batch).shape
        setting = Setting(self.weights.arena, model, self.spec, limits, torch.zeros_like(table.pages))
        libraries = LibraryKernels.of(setting)
        for kernel in libraries.kernels:
            kernel.build()
        setting.pages.copy_(table.pages)
        torch.cuda.synchronize()
        places = (table.query_starts, table.page_starts, table.lengths, table.lengths, table.page_starts)
        libraries.prepare(HostTable(*(each.cpu() for each in places)), shape)
        return Batch(run, shape, None, self._locations, None, None, table, len(table.pages), None, libraries)

    @abstractmethod
    def snug(self, batch: Batch) -> Tensor: ...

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

    @property
    def spec(self) -> AttentionSpec:
        return AttentionSpec(self.heads, KV_HEADS, HEAD_DIM, self.scale, RopeSpec(HEAD_DIM, 1e4))

    def draw(self) -> None:
        super().draw()
        self.queries = normal(self.batch * self.new, self.heads, HEAD_DIM)
        self.layer = Attention(self.weights, "attention", self.spec, self.model, torch.empty(0), len(self.table.pages))
        self.cache = self.layer.cache.normal_()
        self.bytes, self.flops = self.cache.nbytes + 2 * self.queries.nbytes, 4 * HEAD_DIM * self.scores

    def snug(self, batch: Batch) -> Tensor:
        return self.layer.attend(batch, self.queries)


class Latent(Case):
    kind, scale = "MLA", (NOPE + ROPE) ** -0.5

    @property
    def spec(self) -> LatentSpec:
        return LatentSpec(self.heads, None, RANK, NOPE, VALUE, self.scale, RopeSpec(ROPE, 1e4), True, False)


class Absorbed(Latent):
    """From absorbed queries to attended latents."""

    def draw(self) -> None:
        super().draw()
        self.queries, self.rotary = (normal(self.batch, self.heads, width) for width in (RANK, ROPE))
        self.cache = normal(len(self.table.pages), PAGE_SIZE, RANK + ROPE)
        self.bytes = self.cache.nbytes + 2 * self.queries.nbytes + self.rotary.nbytes
        self.flops = 2 * (2 * RANK + ROPE) * self.scores

    def snug(self, batch: Batch) -> Tensor:
        places = (self.table.lengths, self.table.page_starts[:-1], self.table.pages, self.context)
        operation = AbsorbedAttention(self.queries, self.rotary, self.cache, *places, self.scale)
        return batch.run(delegated(operation, batch.libraries.decode))


class Expanded(Latent):
    """From latents to attended values, so the product that expands them counts too."""

    def draw(self) -> None:
        super().draw()
        self.queries = normal(self.batch * self.new, self.heads, NOPE + ROPE)
        self.rotary = self.queries[..., NOPE:].contiguous()
        pages = len(self.table.pages)
        self.layer = LatentAttention(self.weights, "attention", self.spec, self.model, torch.empty(0), pages)
        load_dummy(self.weights.parameters)
        self.cache, self.expansion = self.layer.cache.normal_(), self.layer.expansion.values.normal_(0, RANK**-0.5)
        self.bytes = self.cache.nbytes + self.expansion.nbytes + 2 * self.queries.nbytes
        self.flops = 2 * (NOPE + ROPE + VALUE) * self.scores + 2 * self.batch * self.context * self.expansion.numel()

    def snug(self, batch: Batch) -> Tensor:
        return self.layer.attend(batch, self.queries, self.rotary)


CASES = (
    *(Absorbed(heads, batch, context) for batch, context in ((1, 32768), (64, 4096)) for heads in (12, 128)),
    Grouped(32, 1, 32768),
    Grouped(32, 64, 4096),
    Grouped(32, 1, 4096, new=4096),
    Expanded(16, 1, 4096, new=4096),
)
