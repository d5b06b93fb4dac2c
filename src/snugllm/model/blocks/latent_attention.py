"""In dense latent attention, a token attends to all the tokens before it.

Short spans take the absorbed form of `latents.py`. For many new tokens it is cheaper to make each head's keys and
values from the latents (*expanded*).
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from snugllm.kernels.attention.expanded import ExpandedAttention
from snugllm.kernels.attention.gather import EntryParts, GatherKv
from snugllm.kernels.attention.join_rotary import JoinRotary
from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.model.batch import Batch
from snugllm.model.blocks.latents import LatentBlock, VisibleKeys
from snugllm.model.blocks.rotary import NoRope, RopeSpec
from snugllm.model.builder import Builder
from snugllm.model.libraries import cudnn, flashinfer
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.libraries.library import RaggedLibrary
from snugllm.model.parts import KeyCost
from snugllm.model.spec import BlockSpec
from snugllm.spec.placement import Cut, Shard
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, StepShape


@dataclass(frozen=True)
class LatentSpec(BlockSpec):
    module: str  # holds the tensors under DeepSeek's names
    heads: int
    query_rank: int | None  # None where queries come straight from the hidden state
    rank: int
    nope_dim: int  # the part of a query or key head that has no position
    value_dim: int
    scale: float
    rope: RopeSpec | NoRope
    interleaved: bool  # whether a rotary pair is two neighbours
    bias: bool
    norm_eps: float  # of the two latents' norms
    gated: bool = False  # whether the sigmoid of g_proj multiplies what the heads attend to

    def split(self, shard: Shard) -> Cut:
        return shard.cut(self.heads, unit=shard.fewest_heads(self.value_dim))

    def build(self, builder: Builder, layer: str) -> "LatentAttention | None":
        if not self.split(builder.shard):
            return None
        return LatentAttention(builder, f"{layer}.{self.module}", self)


class LatentAttention(LatentBlock):
    def __init__(self, builder: Builder, name: str, spec: LatentSpec) -> None:
        super().__init__(builder, name, spec)
        sizes = self._sizes
        self._entry_parts = EntryParts.latent_and_rotary_key(rank=spec.rank, rope=spec.rope.width)
        # The largest step's worth of keys is expanded at a time, so a small budget has a small workspace.
        self._chunk_pages = ceil_div(builder.limits.max_num_batched_tokens, PAGE_SIZE)
        self.backends = AttentionBackends.of(
            builder, sizes, decode=[flashinfer.Absorbed], prefill=[flashinfer.Ragged, cudnn.CudnnRagged]
        )
        self.key_costs = (KeyCost(bytes=self._entry_bytes, flops=2 * sizes.heads * (sizes.key_dim + sizes.value_dim)),)

    def attend(self, batch: Batch, queries: Tensor, rotary: Tensor) -> Tensor:
        attended = queries.new_empty(len(queries), self._heads, self._spec.value_dim)
        if self.backends.needs_host(batch.bucket):
            batch.on_host(partial(self._attend_by_shape, batch), queries, rotary, attended)
        else:
            self._absorbed(batch, self._all_keys(batch), queries, rotary, attended, self.backends.decode)
        return attended

    def _attend_by_shape(
        self, batch: Batch, shape: StepShape, queries: Tensor, rotary: Tensor, attended: Tensor
    ) -> None:
        short = attended[: shape.short_tokens]
        self._absorbed(batch, self._all_keys(batch), queries, rotary, short, self.backends.decode)
        if shape.long_spans:
            self._expanded(batch, shape, queries, rotary, attended)

    def _all_keys(self, batch: Batch) -> VisibleKeys:
        return VisibleKeys(
            cache=self.cache,
            lengths=batch.inputs.visible,
            page_starts=batch.inputs.first_pages,
            pages=batch.table.pages,
            max_length=batch.table.max_length,
        )

    def _expanded(self, batch: Batch, shape: StepShape, queries: Tensor, rotary: Tensor, attended: Tensor) -> None:
        """Attend to the long spans' pages, cached and new alike, in chunks that keep the workspace small."""
        pages = shape.long_pages
        multiple = 0
        lse = attended.new_empty(attended.shape[:2], dtype=torch.float32)
        library = self.backends.prefill_for(batch.bucket, shape)
        if isinstance(library, RaggedLibrary):
            self._ragged(batch, shape, queries, rotary, lse, attended, library)
            pages = shape.pages_before_ragged(library.multiple)
            multiple = library.multiple
        partials = torch.empty_like(attended, dtype=torch.float32)

        def attend_to(chunk: range) -> None:
            entries = GatherKv(self.cache, batch.table.pages, self._entry_parts, rotary.dtype, pages=chunk)
            expanded, rotary_keys = self._expand(batch.run, entries)
            batch.run(
                ExpandedAttention(
                    queries=queries,
                    rotary=rotary,
                    expanded=expanded,
                    rotary_keys=rotary_keys,
                    table=batch.table,
                    first_page=chunk.start,
                    spans=shape.long_spans,
                    scale=self._spec.scale,
                    partials=partials,
                    lse=lse,
                    into=attended,
                    ragged_multiple=multiple,
                )
            )

        for first in range(0, len(pages), self._chunk_pages):
            attend_to(pages[first : first + self._chunk_pages])

    def _ragged(
        self,
        batch: Batch,
        shape: StepShape,
        queries: Tensor,
        rotary: Tensor,
        lse: Tensor,
        attended: Tensor,
        library: RaggedLibrary,
    ) -> None:
        """Give a library the new tokens' attention to each other."""
        run = batch.run
        spec = self._spec
        entries = GatherKv(self.cache, batch.inputs.locations, self._entry_parts, rotary.dtype)
        expanded, rotary_keys = self._expand(run, entries)
        ragged = RaggedAttention(
            queries=queries,
            keys=run(JoinRotary(queries, rotary, expanded, rotary_keys)),
            values=expanded[..., spec.nope_dim :],
            shape=shape,
            ragged_multiple=library.multiple,
            scale=spec.scale,
            lse=lse,
            into=attended,
        )
        run(ragged.by(library))

    def _expand(self, run: Run, entries: GatherKv) -> tuple[Tensor, Tensor]:
        """Return the entries' keys and values, as [entries, heads, nope + value_dim], and their rotary keys."""
        latents, rotary_keys = run(entries)
        expanded = run(Linear(latents, self.expansion).tiled_for(self._chunk_pages * PAGE_SIZE))
        return expanded.view(len(latents), self._heads, -1), rotary_keys
