"""DeepSeek-V4's attention reads a window of tokens, and compressed keys of the groups of tokens before them.

All heads share each key, which is its own value. So a head's result carries the keys' rotary positions, and is turned
back by its query's. Ranks split the groups of heads that the output projection has, and each has all the keys.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.attention.compressed import CompressedAttention
from snugllm.kernels.attention.splits import MOST_TOKENS
from snugllm.kernels.attention.turn import TurnHeads, Turning
from snugllm.kernels.compression.counts import Reach
from snugllm.kernels.matmul.per_head import PerHeadMatmul
from snugllm.model.batch import Batch
from snugllm.model.blocks.compressor import AllGroups, ChosenGroups, turning_at_end
from snugllm.model.blocks.indexer import IndexerSpec
from snugllm.model.blocks.recent import Recent
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.model.blocks.selection import key_counts
from snugllm.model.builder import Builder
from snugllm.model.libraries.chosen import AttentionBackends
from snugllm.model.libraries.library import HeadSizes
from snugllm.model.parts import KeyCost, RememberingBlock
from snugllm.model.projection import Projection, in_runs
from snugllm.model.spec import BlockSpec
from snugllm.spec.placement import Cut, Shard


@dataclass(frozen=True)
class CompressedSpec(BlockSpec):
    module: str  # holds the tensors under DeepSeek's names
    heads: int
    head_dim: int
    query_rank: int
    head_groups: int
    group_rank: int  # of each group's result
    window: int
    rope: RopeSpec
    eps: float
    ratio: int | None = None  # the tokens that make one compressed key, if it has any
    indexer: IndexerSpec | None = None  # Without one, a token reads all the compressed keys before it.
    top_k: int = 0  # of those keys, with an indexer

    def split(self, shard: Shard) -> Cut:
        return shard.cut(self.head_groups, unit=shard.fewest_heads(self.group_rank))

    def build(self, builder: Builder, layer: str) -> "Compressed | None":
        if not self.split(builder.shard):
            return None
        return Compressed(builder, f"{layer}.{self.module}", self)


class Compressed(RememberingBlock):
    def __init__(self, builder: Builder, name: str, spec: CompressedSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        groups = spec.split(builder.shard)
        members = spec.heads // spec.head_groups
        heads = groups * members
        self._spec = spec
        self._groups = len(groups)
        self._cache_dtype = builder.cache_dtype
        self._down = Projection(weights, {f"{name}.wq_a": spec.query_rank, f"{name}.wkv": spec.head_dim}, hidden)
        self._queries = Projection(weights, {f"{name}.wq_b": heads * spec.head_dim}, spec.query_rank)
        self._by_group = weights.matrix({f"{name}.wo_a": groups * spec.group_rank}, members * spec.head_dim)
        self._out = Projection(weights, {f"{name}.wo_b": hidden}, groups * spec.group_rank)
        self._sinks = weights.plain([f"{name}.attn_sink"], (heads,), "bias", torch.float32)

        latent_weight = weights.plain([f"{name}.q_norm.weight"], (spec.query_rank,), "norm", torch.float32)
        key_norms = [f"{name}.kv_norm.weight", f"{name}.norm.weight"]  # transformers saves it as the second.
        key_weight = weights.plain(key_norms, (spec.head_dim,), "norm", torch.float32)
        rotary = turning_at_end(builder, spec.rope, spec.head_dim)
        self._latent_norm = Turning(spec.eps, latent_weight)
        self._query_turning = rotary._replace(eps=spec.eps)
        self._key_turning = rotary._replace(eps=spec.eps, weight=key_weight)
        self._result_turning = rotary._replace(backwards=True)

        self._window = Recent(builder, name, reach=spec.window, width=spec.head_dim, dtype=builder.cache_dtype)
        cost = KeyCost(spec.head_dim * builder.cache_dtype.itemsize, 4 * len(heads) * spec.head_dim, spec.window)
        self.key_costs = (cost,)
        self._compressed: AllGroups | ChosenGroups | None = None
        if spec.ratio:
            self._compressed = (ChosenGroups if spec.indexer else AllGroups)(builder, name, spec, spec.ratio)
            self.key_costs += self._compressed.key_costs(cost)
        reach = self._compressed.reach if self._compressed else Reach(ratio=1, most_groups=0, window=spec.window)
        self._lengths = key_counts(builder, reach).keys
        sizes = HeadSizes(len(heads), 1, spec.head_dim, spec.head_dim, spec.head_dim**-0.5, has_sinks=True)
        AttentionBackends.of(builder, sizes._replace(window=spec.window), decode=[], prefill=[])  # No library has it.

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        run = batch.run
        attended = run(TurnHeads(self._attend(batch, x), batch.inputs.positions, self._result_turning))
        by_group = attended.view(len(x), self._groups, -1)
        results = run(PerHeadMatmul(by_group, self._by_group, range(self._spec.group_rank), absorb=False))
        return self._out(run, results.flatten(1))

    def remember(self, batch: Batch, x: Tensor) -> None:
        assert self._compressed is None, "a drafter's layer has only the window"
        _, keys = self._project(batch, x)
        self._window.keep(batch, keys)

    def _project(self, batch: Batch, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries' latents, and the step's keys."""
        run = batch.run
        positions = batch.inputs.positions
        latents, keys = (in_runs(each, each.shape[1]) for each in self._down.by_module(run, x))
        keys = run(TurnHeads(keys, positions, self._key_turning, dtype=self._cache_dtype))
        return run(TurnHeads(latents, positions, self._latent_norm)).flatten(1), keys.flatten(1)

    def _attend(self, batch: Batch, x: Tensor) -> Tensor:
        run = batch.run
        spec = self._spec
        latents, keys = self._project(batch, x)
        compressing = self._compressed.keys(batch, x, latents) if self._compressed else nullcontext()
        with self._window.including(batch, keys) as recent, compressing as compressed:
            queries = self._queries(run, latents).view(len(x), -1, spec.head_dim)
            queries = run(TurnHeads(queries, batch.inputs.positions, self._query_turning, precedes_attention=True))
            attended = torch.empty_like(queries)
            for first in range(0, len(x), MOST_TOKENS):
                tokens = slice(first, min(first + MOST_TOKENS, len(x)))
                attention = CompressedAttention(
                    queries=queries[tokens],
                    first_token=first,
                    lengths=self._lengths[tokens],
                    recent=recent,
                    window=spec.window,
                    compressed=compressed,
                    sinks=self._sinks,
                    scale=spec.head_dim**-0.5,
                    into=attended[tokens],
                )
                run(attention.tiled_for(min(len(x), MOST_TOKENS)))
        return attended
