"""DeepSeek-V4 compresses each group of tokens into one key. A layer reads all such keys, or those that it chooses.

The projections of a group that is not complete wait among the recent rows of their request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from snugllm.kernels.attention.compressed import CompressedKeys
from snugllm.kernels.attention.turn import TurnHeads, Turning
from snugllm.kernels.compression.counts import Reach
from snugllm.kernels.compression.pool import PoolGroups
from snugllm.kernels.compression.slices import StoreSlices, slice_width
from snugllm.model.batch import Batch
from snugllm.model.blocks.indexer import Indexer, IndexerSpec
from snugllm.model.blocks.recent import Recent
from snugllm.model.blocks.rotary import RopeSpec
from snugllm.model.blocks.selection import Selection
from snugllm.model.builder import Builder
from snugllm.model.parts import KeyCost
from snugllm.model.projection import Projection
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.step import PAGE_SIZE

if TYPE_CHECKING:
    from snugllm.model.blocks.compressed_attention import CompressedSpec


def turning_at_end(builder: Builder, rope: RopeSpec, head_dim: int) -> Turning:
    """In this family, the last channels of a head turn, and neighbours are pairs."""
    return Turning(rotations=rope.table(builder), first=head_dim - rope.width, interleaved=True)


class _Compressors:
    """Compressors of one ratio read the same input, so they share a matmul and their recent rows."""

    def __init__(
        self, builder: Builder, widths: dict[str, int], spec: "CompressedSpec", ratio: int, *, overlaps: bool
    ) -> None:
        """The `widths` are those of the keys, by each compressor's name."""
        weights = builder.weights
        self._ratio = ratio
        self._overlaps = overlaps
        self._pools: list[tuple[int, Tensor, Turning]] = []
        modules: dict[str, int] = {}
        for name, width in widths.items():
            values = (1 + overlaps) * width
            position_bias = weights.plain([f"{name}.ape"], (ratio, values), "bias", torch.float32)
            norm_weight = weights.plain([f"{name}.norm.weight"], (width,), "norm", torch.float32)
            turning = turning_at_end(builder, spec.rope, width)._replace(eps=spec.eps, weight=norm_weight)
            self._pools.append((sum(modules.values()), position_bias, turning))
            modules |= {f"{name}.wkv": values, f"{name}.wgate": values}
        self._projection = Projection(weights, modules, builder.model.hidden_size)
        self._recent = Recent(
            builder,
            f"{next(iter(widths))}.recent",
            reach=(1 + overlaps) * ratio,
            width=sum(modules.values()),
            dtype=weights.dtype,
        )

    def __call__(self, batch: Batch, x: Tensor, *targets: Tensor, by_token: bool = False) -> None:
        """Write each compressor's keys to its target, as `PoolGroups` does."""
        with self._recent.including(batch, self._projection(batch.run, x)) as rows:
            for (first_column, position_bias, turning), target in zip(self._pools, targets, strict=True):
                batch.run(
                    PoolGroups(
                        rows=rows,
                        first_column=first_column,
                        ratio=self._ratio,
                        turning=turning,
                        locations=batch.inputs.locations,
                        into=target,
                        by_token=by_token,
                        position_bias=position_bias,
                        overlaps=self._overlaps,
                    )
                )


class AllGroups:
    """A token reads the key of every group that is complete. Groups do not overlap."""

    def __init__(self, builder: Builder, attention: str, spec: "CompressedSpec", ratio: int) -> None:
        name = f"{attention}.compressor"
        self.reach = Reach(ratio, most_groups=builder.limits.max_model_len // ratio, window=spec.window)
        self._width = spec.head_dim
        self._compress = _Compressors(builder, {name: spec.head_dim}, spec, ratio, overlaps=False)
        self._fresh = None
        page = (PAGE_SIZE // ratio, spec.head_dim)
        if ratio > PAGE_SIZE:  # `kernels/compression/slices.py` says where such keys are.
            page = (1, slice_width(spec.head_dim, ratio))
            self._fresh = Recent(
                builder, f"{name}.fresh", reach=ratio, width=spec.head_dim, dtype=builder.cache_dtype, every=ratio
            )
        self._cache = builder.store(name, Store("token", page, builder.cache_dtype, heads=Cut.of(1)))

    def key_costs(self, of_key: KeyCost) -> tuple[KeyCost, ...]:
        return (KeyCost(of_key.bytes / self.reach.ratio, of_key.flops / self.reach.ratio),)

    @contextmanager
    def keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Iterator[CompressedKeys]:
        """Compress the groups that the step completes, and lend the keys that its tokens read."""
        keys = CompressedKeys(self._cache, batch.inputs.first_pages, batch.table.pages, most=self.reach.most_groups)
        if self._fresh is None:
            self._compress(batch, x, self._cache.flatten(0, 1))
            yield keys
            return
        step_keys = self._cache.new_empty(len(x), self._width)
        self._compress(batch, x, step_keys, by_token=True)
        with self._fresh.including(batch, step_keys) as fresh:
            batch.run(StoreSlices(fresh, batch.inputs.locations, into=self._cache.flatten(1)))
            yield keys._replace(fresh=fresh)


class ChosenGroups(Indexer):
    """A token reads the keys that an indexer chooses. Its keys and the indexer's also take in the group before."""

    def __init__(self, builder: Builder, attention: str, spec: "CompressedSpec", ratio: int) -> None:
        indexer = spec.indexer
        assert isinstance(indexer, IndexerSpec)
        selection = Selection.of(builder, Reach(ratio, most_groups=spec.top_k, window=spec.window))
        super().__init__(builder, attention, indexer, spec.query_rank, selection)
        name = f"{attention}.compressor"
        widths = {name: spec.head_dim, f"{self._name}.compressor": indexer.head_dim}
        self.reach = selection.reach
        self._compress = _Compressors(builder, widths, spec, ratio, overlaps=True)
        self._keys = selection.store_keys(builder, name, spec.head_dim).flatten(0, 1)
        self._query_turning = turning_at_end(builder, spec.rope, indexer.head_dim)

    def key_costs(self, of_key: KeyCost) -> tuple[KeyCost, ...]:
        ratio = self.reach.ratio
        return KeyCost(of_key.bytes / ratio, of_key.flops / ratio, self._selection.most_tokens), self.key_cost

    def cache_keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Tensor:
        self._compress(batch, x, self._keys, self.cache.flatten(0, 1))
        queries = self._project_queries(batch, query_inputs)
        return batch.run(TurnHeads(queries, batch.inputs.positions, self._query_turning))

    @contextmanager
    def keys(self, batch: Batch, x: Tensor, query_inputs: Tensor) -> Iterator[CompressedKeys]:
        """Compress the groups that the step completes, and lend the keys that its tokens read."""
        self(batch, x, query_inputs)
        selection = self._selection
        yield CompressedKeys(self._keys[:, None], selection.page_starts, selection.pages, most=self.reach.most_groups)
