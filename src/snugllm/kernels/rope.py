"""Rotary positions, with the optional QK norm before them and the cache write after."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import rms_norm
from snugllm.kernels.operation import Operation


@dataclass
class RopeAndCache(Operation[Tensor]):
    """Writes keys and values to the cache. The result is the queries, [tokens, heads, head_dim]."""

    qkv: Tensor  # [tokens, heads + 2 * kv_heads, head_dim]
    cache: Tensor  # [pages, 2, page_size, kv_heads, head_dim]
    rotations: Tensor  # [max positions, head_dim] float32: cosines, then sines
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for padding
    norm_weights: Tensor | None = None  # [2, head_dim] for queries and keys
    eps: float = 0.0

    def output(self) -> Tensor:
        tokens, all_heads, head_dim = self.qkv.shape
        return self.qkv.new_empty(tokens, all_heads - 2 * self.cache.shape[3], head_dim)

    def reference(self, out: Tensor) -> None:
        _, _, page_size, kv_heads, _ = self.cache.shape
        queries, keys, values = self.qkv.split([out.shape[1], kv_heads, kv_heads], dim=1)
        out.copy_(self._rotate(queries, norm=0))
        real = self.locations >= 0
        page, offset = self.locations[real] // page_size, self.locations[real] % page_size
        self.cache[page, 0, offset] = self._rotate(keys, norm=1)[real].to(self.cache.dtype)
        self.cache[page, 1, offset] = values[real]

    def _rotate(self, x: Tensor, norm: int) -> Tensor:
        x = x.float() if self.norm_weights is None else rms_norm(x, self.norm_weights[norm], self.eps)
        cos, sin = self.rotations[self.positions].unsqueeze(1).chunk(2, dim=-1)
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def reference_scratch(self) -> int:
        return 4 * 4 * self.qkv.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, all_heads, head_dim = self.qkv.shape
        _, _, page_size, kv_heads, _ = self.cache.shape
        inputs = (self.qkv, self.cache, self.rotations, self.positions, self.locations, self.norm_weights)
        launcher(
            Launch(
                _rope_and_cache,
                grid=lambda tile: (tokens, triton.cdiv(all_heads, tile["BLOCK_HEADS"])),
                args=(out, *inputs, float(self.eps)),
                constants={
                    "HEADS": out.shape[1],
                    "KV_HEADS": kv_heads,
                    "HEAD_DIM": head_dim,
                    "PAGE_SIZE": page_size,
                },
                tiles=[{"BLOCK_HEADS": 8, "BLOCK_HALF": power_of_two(head_dim // 2), "num_warps": 2}],
            )
        )


@triton.jit
def _rope_and_cache(
    queries: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    norm_weights: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, be they queries, keys or values."""
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dim = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + dim
    raw_low = tl.load(source, inside, 0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if norm_weights is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / HEAD_DIM + eps)
        gain = norm_weights + tl.where(is_query, 0, 1) * HEAD_DIM + dim
        low *= scale * tl.load(gain, inside, 0.0).to(tl.float32)
        high *= scale * tl.load(gain + HALF, inside, 0.0).to(tl.float32)

    rotation = rotations + tl.load(positions + token).to(tl.int64) * HEAD_DIM + dim
    cos = tl.load(rotation, dim < HALF, 0.0)
    sin = tl.load(rotation + HALF, dim < HALF, 0.0)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    query = queries + (token * HEADS + head) * HEAD_DIM + dim
    tl.store(query, new_low, inside & is_query)
    tl.store(query + HALF, new_high, inside & is_query)

    location = tl.load(locations + token).to(tl.int64)
    row = (location // PAGE_SIZE * 2 + is_value.to(tl.int64)) * PAGE_SIZE + location % PAGE_SIZE
    entry = cache + (row * KV_HEADS + (head - HEADS) % KV_HEADS) * HEAD_DIM + dim
    cached = inside & (head >= HEADS) & (location >= 0)
    tl.store(entry, new_low, cached)
    tl.store(entry + HALF, new_high, cached)
