"""Attention's inputs in bfloat16, which Snug and its peers all read. Pages lie in a random order."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugllm.engine.runner.staging import Staging
from snugllm.engine.startup.probe import probe
from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.backend import Target
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.operation import Run
from snugllm.model.batch import Batch, at_once
from snugllm.model.blocks.attention import AttentionSpec
from snugllm.model.blocks.latent_attention import LatentSpec
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.model.builder import Builder
from snugllm.model.inputs import Inputs, inputs_length
from snugllm.model.memory.arena import Arena
from snugllm.model.parts import Block
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec
from snugllm.planner.tracer import Tracer
from snugllm.spec.limits import Limits
from snugllm.spec.options import Options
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

    def prepare(self, run: Run, backend: str) -> Callable[[], Tensor]:
        """Return the work as an engine with this --attention-backend has it. A library's plan is not timed."""
        builder = self._builder(backend)
        block = self.spec.build(builder, "layer")
        spans = [
            Span(slot, slot, self.context - self.new, [0] * self.new, pages, Sampling(), samples=True)
            for slot, pages in enumerate(self.table.pages.view(self.batch, -1).tolist())
        ]
        shape = Step(spans).shape
        staging = Staging(torch.zeros(inputs_length(builder.limits), dtype=torch.int32), builder.limits)
        bucket = shape.exact_bucket
        staging.write(spans, bucket)
        for backends in builder.attention_backends:
            for library in backends.libraries:
                library.build()
            torch.cuda.synchronize()
            backends.prepare(staging.tensors, bucket, shape)
        builder.listed_pages.copy_(self.table.pages)
        inputs = Inputs.over(staging.tensors.buffer.cuda(), builder.limits).of_bucket(bucket)
        return partial(self.snug, block, Batch(run, bucket, at_once(shape), inputs, self.table))

    def _builder(self, backend: str) -> Builder:
        """Its pool has one page, since all backends read the case's own cache."""
        machine = probe(Options(device="cuda"))
        target = Target(machine.gpu, attention_backend=backend, unusable_libraries=machine.absent_libraries)
        model = ModelSpec("", "bfloat16", "bfloat16", RANK, RANK, self.context, (), PreNormSpec(1e-6), "", "")
        limits = Limits(self.context, self.batch, self.batch * self.new, PAGE_SIZE)
        choose = Tracer(target, keep_launches=False).choose
        return Builder(model, limits, Arena(self.table.pages.device), gpu=machine.gpu, choose=choose)

    @abstractmethod
    def snug(self, block: Block, batch: Batch) -> Tensor: ...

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
        return AttentionSpec("attention", self.heads, KV_HEADS, HEAD_DIM, self.scale, RopeSpec(HEAD_DIM, 1e4))

    def draw(self) -> None:
        super().draw()
        self.queries = normal(self.batch * self.new, self.heads, HEAD_DIM)
        self.cache = normal(len(self.table.pages), 2, PAGE_SIZE, KV_HEADS, HEAD_DIM)
        self.bytes, self.flops = self.cache.nbytes + 2 * self.queries.nbytes, 4 * HEAD_DIM * self.scores

    def snug(self, block: Block, batch: Batch) -> Tensor:
        block.kv.cache = self.cache
        return block.kv.attend(batch, self.queries)


class Latent(Case):
    kind, scale = "MLA", (NOPE + ROPE) ** -0.5

    @property
    def spec(self) -> LatentSpec:
        rope = RopeSpec(ROPE, 1e4)
        return LatentSpec("attention", self.heads, None, RANK, NOPE, VALUE, self.scale, rope, True, False, 1e-6)


class Absorbed(Latent):
    """From absorbed queries to attended latents."""

    def draw(self) -> None:
        super().draw()
        self.queries, self.rotary = (normal(self.batch, self.heads, width) for width in (RANK, ROPE))
        self.cache = normal(len(self.table.pages), PAGE_SIZE, RANK + ROPE)
        self.bytes = self.cache.nbytes + 2 * self.queries.nbytes + self.rotary.nbytes
        self.flops = 2 * (2 * RANK + ROPE) * self.scores

    def snug(self, block: Block, batch: Batch) -> Tensor:
        places = (self.table.lengths, self.table.page_starts[:-1], self.table.pages, self.context)
        operation = AbsorbedAttention(self.queries, self.rotary, self.cache, *places, self.scale)
        return batch.run(operation.by(block.backends.decode))


class Expanded(Latent):
    """From latents to attended values, so the product that expands them counts too."""

    def draw(self) -> None:
        super().draw()
        self.queries = normal(self.batch * self.new, self.heads, NOPE + ROPE)
        self.rotary = self.queries[..., NOPE:].contiguous()
        self.cache = normal(len(self.table.pages), PAGE_SIZE, RANK + ROPE)
        self.expansion = normal(self.heads * (NOPE + VALUE), RANK) * RANK**-0.5
        self.bytes = self.cache.nbytes + self.expansion.nbytes + 2 * self.queries.nbytes
        self.flops = 2 * (NOPE + ROPE + VALUE) * self.scores + 2 * self.batch * self.context * self.expansion.numel()

    def snug(self, block: Block, batch: Batch) -> Tensor:
        block.cache = self.cache
        block.expansion = Matrix.plain(self.expansion)
        return block.attend(batch, self.queries, self.rotary)


CASES = (
    *(Absorbed(heads, batch, context) for batch, context in ((1, 32768), (64, 4096)) for heads in (12, 128)),
    Grouped(32, 1, 32768),
    Grouped(32, 64, 4096),
    Grouped(32, 1, 4096, new=4096),
    Expanded(16, 1, 4096, new=4096),
)
