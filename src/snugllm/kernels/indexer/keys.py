"""One kernel normalises an indexer's keys, applies rotary positions (RoPE) and writes its cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.rope import rotated
from snugllm.kernels.fp8 import as_bytes, narrow, saturated
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import wait_then_yield
from snugllm.spec.sizes import ceil_div


@dataclass
class CacheIndexKeys(Operation[Tensor]):
    """Write each token's normalised and rotated key to the cache. The result is the queries, rotated."""

    queries: Tensor  # [tokens, heads, width]
    keys: Tensor  # [tokens, width]: all heads share one
    cache: Tensor  # [pages, page_size, width]
    rotations: Tensor | None  # [max positions, rope] float32: cosines, then sines. They turn a head's first channels.
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for padding
    norm_weight: Tensor  # [width] float32
    norm_bias: Tensor | None  # With one, the norm is a LayerNorm, and otherwise an RMSNorm.
    eps: float
    interleaved: bool  # whether the pairs that rotate together are neighbours; they come out in halves either way

    def output(self) -> Tensor:
        return torch.empty_like(self.queries)

    def reference(self, out: Tensor) -> None:
        out.copy_(self._rotate(self.queries.float()))
        if self.norm_bias is None:
            keys = rms_norm(self.keys, self.norm_weight, self.eps)
        else:
            keys = torch.layer_norm(self.keys.float(), self.keys.shape[1:], self.norm_weight, self.norm_bias, self.eps)
        keys = self._rotate(keys[:, None])[:, 0]
        is_real = self.locations >= 0
        self.cache.flatten(0, 1)[self.locations[is_real]] = saturated(keys[is_real], self.cache.dtype)

    def _rotate(self, x: Tensor) -> Tensor:
        if self.rotations is None:
            return x
        rope = self.rotations.shape[1]
        turning = torch.cat([x[..., 0:rope:2], x[..., 1:rope:2]], dim=-1) if self.interleaved else x[..., :rope]
        return torch.cat([rotated(turning, self.rotations[self.positions]), x[..., rope:]], dim=-1)

    def reference_scratch(self) -> int:
        return 4 * 6 * (self.queries.numel() + self.keys.numel())

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, width = out.shape
        launcher(
            Launch(
                _cache_index_keys,
                grid=lambda tile: (tokens, ceil_div(heads, tile["BLOCK_HEADS"]) + 1),
                args={
                    "out": out,
                    "queries": self.queries,
                    "keys": self.keys,
                    "cache": as_bytes(self.cache),
                    "rotations": self.rotations,
                    "positions": self.positions,
                    "locations": self.locations,
                    "norm_weight": self.norm_weight,
                    "norm_bias": self.norm_bias,
                    "eps": float(self.eps),
                },
                constants={
                    "HEADS": heads,
                    "WIDTH": width,
                    "ROPE": 0 if self.rotations is None else self.rotations.shape[1],
                    "INTERLEAVED": self.interleaved,
                },
                tiles=[{"BLOCK_HEADS": 16, "BLOCK": power_of_two(width), "num_warps": 4}],
            )
        )


@triton.jit
def _rotate_rows(
    rows: tl.tensor, rotations: tl.tensor, position: tl.tensor, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Turn the first ROPE channels of each row."""
    if ROPE > 0:
        HALF: tl.constexpr = ROPE // 2
        dim = tl.arange(0, rows.shape[1])[None, :]
        pair = dim % HALF
        first = 2 * pair if INTERLEAVED else pair
        second = 2 * pair + 1 if INTERLEAVED else pair + HALF
        x1 = tl.gather(rows, tl.broadcast_to(first, rows.shape), 1)
        x2 = tl.gather(rows, tl.broadcast_to(second, rows.shape), 1)
        cos = tl.load(rotations + position * ROPE + pair)
        sin = tl.load(rotations + position * ROPE + HALF + pair)
        rows = tl.where(dim < HALF, x1 * cos - x2 * sin, tl.where(dim < ROPE, x2 * cos + x1 * sin, rows))
    return rows


@triton.jit
def _cache_index_keys(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    cache: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A token's first program writes its key, and each of the others takes a block of its query heads."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    location = tl.load(locations + token).to(tl.int64)
    dim = tl.arange(0, BLOCK)[None, :]
    inside = dim < WIDTH
    wait_then_yield(launch_pdl)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        own = (token * HEADS + head) * WIDTH + dim
        query = tl.load(queries + own, inside & (head < HEADS), 0.0).to(tl.float32)
        tl.store(out + own, _rotate_rows(query, rotations, position, ROPE, INTERLEAVED), inside & (head < HEADS))
    elif location >= 0:
        key = tl.load(keys + token * WIDTH + dim, inside, 0.0).to(tl.float32)
        if norm_bias is not None:
            key = tl.where(inside, key - tl.sum(key) / WIDTH, 0.0)
        key *= tl.rsqrt(tl.sum(key * key) / WIDTH + eps) * tl.load(norm_weight + dim, inside, 0.0)
        if norm_bias is not None:
            key += tl.load(norm_bias + dim, inside, 0.0)
        key = _rotate_rows(key, rotations, position, ROPE, INTERLEAVED)
        tl.store(cache + location * WIDTH + dim, narrow(key, cache.dtype.element_ty), inside)
