"""Latent attention's rotary positions, with the latent's norm and the cache write."""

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
from snugllm.kernels.overlap import take_turn


@dataclass
class LatentRopeAndCache(Operation[Tensor]):
    """Writes each token's entry to the cache. The result is the queries' rotary part, [tokens, heads, rope]."""

    queries: Tensor  # [tokens, heads, nope + rope]
    entries: Tensor  # [tokens, rank + rope]: the latent, then the one rotary key that all heads share
    cache: Tensor  # [pages, page_size, rank + rope]
    rotations: Tensor  # [max positions, rope] float32: cosines, then sines
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for padding
    norm_weight: Tensor  # [rank]
    eps: float
    interleaved: bool  # whether the pairs that turn together are neighbours. They come out in halves either way

    def output(self) -> Tensor:
        return self.queries.new_empty(*self.queries.shape[:2], self.rotations.shape[1])

    def reference(self, out: Tensor) -> None:
        rank, real = len(self.norm_weight), self.locations >= 0
        out.copy_(self._rotate(self.queries[..., -out.shape[2] :]))
        latent = rms_norm(self.entries[:, :rank], self.norm_weight, self.eps)
        entries = torch.cat([latent, self._rotate(self.entries[:, None, rank:])[:, 0]], dim=1)
        self.cache.flatten(0, 1)[self.locations[real]] = saturated(entries[real], self.cache.dtype)

    def _rotate(self, x: Tensor) -> Tensor:
        halves = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1) if self.interleaved else x
        return rotated(halves.float(), self.rotations[self.positions])

    def reference_scratch(self) -> int:
        return 4 * 6 * (self.queries[..., 0].numel() * self.rotations.shape[1] + self.entries.numel())

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, heads, rope), rank = out.shape, len(self.norm_weight)
        inputs = (self.queries, self.entries, as_bytes(self.cache), self.rotations, self.positions, self.locations)
        blocks = {"BLOCK_HEADS": 16, "BLOCK_HALF": power_of_two(rope // 2), "BLOCK_RANK": power_of_two(rank)}
        launcher(
            Launch(
                _latent_rope_and_cache,
                grid=lambda tile: (tokens, triton.cdiv(heads, tile["BLOCK_HEADS"]) + 1),
                args=(out, *inputs, self.norm_weight, float(self.eps)),
                constants={
                    "HEADS": heads,
                    "NOPE": self.queries.shape[2] - rope,
                    "ROPE": rope,
                    "RANK": rank,
                    "INTERLEAVED": self.interleaved,
                },
                tiles=[{**blocks, "num_warps": 2}],
            )
        )


@triton.jit
def _turn(
    targets: tl.tensor,
    sources: tl.tensor,
    wanted: tl.tensor,
    rotation: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Rotate the rows that `sources` points to, and store them at `targets`."""
    HALF: tl.constexpr = ROPE // 2
    dim = tl.arange(0, BLOCK_HALF)[None, :]
    inside = wanted[:, None] & (dim < HALF)
    if INTERLEAVED:
        both = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        pairs = tl.load(sources[:, None] + both, wanted[:, None] & (both < ROPE), 0.0).to(tl.float32)
        low, high = pairs.reshape(sources.shape[0], BLOCK_HALF, 2).split()
    else:
        low = tl.load(sources[:, None] + dim, inside, 0.0).to(tl.float32)
        high = tl.load(sources[:, None] + HALF + dim, inside, 0.0).to(tl.float32)
    cos = tl.load(rotation + dim, dim < HALF, 0.0)
    sin = tl.load(rotation + HALF + dim, dim < HALF, 0.0)
    tl.store(targets[:, None] + dim, narrow(low * cos - high * sin, targets.dtype.element_ty), inside)
    tl.store(targets[:, None] + HALF + dim, narrow(high * cos + low * sin, targets.dtype.element_ty), inside)


@triton.jit
def _latent_rope_and_cache(
    out: tl.tensor,
    queries: tl.tensor,
    entries: tl.tensor,
    cache: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A token's first program writes its entry, and the others take its query heads."""
    token = tl.program_id(0).to(tl.int64)
    rotation = rotations + tl.load(positions + token).to(tl.int64) * ROPE
    location = tl.load(locations + token).to(tl.int64)
    take_turn(launch_pdl)
    if tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        row = token * HEADS + head
        sources = queries + row * (NOPE + ROPE) + NOPE
        _turn(out + row * ROPE, sources, head < HEADS, rotation, ROPE, INTERLEAVED, BLOCK_HALF)
    elif location >= 0:
        source, target = entries + token * (RANK + ROPE), cache + location * (RANK + ROPE)
        dim = tl.arange(0, BLOCK_RANK)
        latent = tl.load(source + dim, dim < RANK, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps)
        latent *= tl.load(norm_weight + dim, dim < RANK, 0.0).to(tl.float32)
        tl.store(target + dim, narrow(latent, cache.dtype.element_ty), dim < RANK)
        key = tl.full((1,), RANK, tl.int32)
        _turn(target + key, source + key, key > 0, rotation, ROPE, INTERLEAVED, BLOCK_HALF)
