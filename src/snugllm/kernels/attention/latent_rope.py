"""One kernel applies MLA's rotary positions (RoPE), normalises the latent and writes the cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.rope import rotated
from snugllm.kernels.fp8 import as_bytes, narrow, saturated
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import over_rms, rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.sizes import ceil_div


@dataclass
class LatentRopeAndCache(Operation[Tensor]):
    """Write each token's normalised latent and rotated key to the cache.

    The result is the queries' rotary part, rotated, as [tokens, heads, rope].
    """

    queries: Tensor  # [tokens, heads, nope + rope]
    entries: Tensor  # [tokens, rank + rope]: the latent, then the one rotary key that all heads share
    cache: Tensor  # [pages, page_size, rank + rope]
    rotations: Tensor | None  # [max positions, rope] float32: cosines, then sines. None turns nothing.
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for padding
    norm_weight: Tensor  # [rank]
    eps: float
    interleaved: bool  # whether the pairs that rotate together are neighbours; they come out in halves either way
    cache_scale: Tensor | None = None  # one float32, by which the cache's entries are divided

    @property
    def _rope(self) -> int:
        return self.entries.shape[1] - len(self.norm_weight)

    def output(self) -> Tensor:
        tokens, heads, _ = self.queries.shape
        return self.queries.new_empty(tokens, heads, self._rope)

    def reference(self, out: Tensor) -> None:
        rank = len(self.norm_weight)
        rope = out.shape[2]
        out.copy_(self._rotate(self.queries[..., self.queries.shape[2] - rope :]))

        latents = rms_norm(self.entries[:, :rank], self.norm_weight, self.eps)
        rotary_keys = self._rotate(self.entries[:, None, rank:])[:, 0]
        entries = torch.cat([latents, rotary_keys], dim=1)
        if self.cache_scale is not None:
            entries /= self.cache_scale
        is_real = self.locations >= 0
        self.cache.flatten(0, 1)[self.locations[is_real]] = saturated(entries[is_real], self.cache.dtype)

    def _rotate(self, x: Tensor) -> Tensor:
        if self.interleaved:
            x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
        if self.rotations is None:
            return x.float()
        return rotated(x.float(), self.rotations[self.positions])

    def reference_scratch(self) -> int:
        tokens, heads, _ = self.queries.shape
        return 4 * 6 * (tokens * heads * self._rope + self.entries.numel())

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, rope = out.shape
        rank = len(self.norm_weight)
        only_tile = {
            "BLOCK_HEADS": 16,
            "BLOCK_HALF": power_of_two(rope // 2),
            "BLOCK_RANK": power_of_two(rank),
            "num_warps": 2,
        }
        launcher(
            Launch(
                _latent_rope_and_cache,
                grid=lambda tile: (tokens, ceil_div(heads if rope else 0, tile["BLOCK_HEADS"]) + 1),
                args={
                    "out": out if rope else None,
                    "queries": self.queries,
                    "entries": self.entries,
                    "cache": as_bytes(self.cache),
                    "rotations": self.rotations,
                    "positions": self.positions,
                    "locations": self.locations,
                    "norm_weight": self.norm_weight,
                    "eps": float(self.eps),
                    **({} if self.cache_scale is None else {"cache_scale": self.cache_scale}),
                },
                constants={
                    "HEADS": heads,
                    "NOPE": self.queries.shape[2] - rope,
                    "ROPE": rope,
                    "RANK": rank,
                    "INTERLEAVED": self.interleaved,
                },
                tiles=[only_tile],
            )
        )


@triton.jit
def _rotate_rows(
    targets: tl.tensor,
    sources: tl.tensor,
    row_mask: tl.tensor,
    rotations: tl.tensor,
    position: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    scale: tl.tensor = None,
) -> None:
    """Rotate the rows that `sources` points to, divide them by any `scale`, and store them at `targets`."""
    HALF: tl.constexpr = ROPE // 2
    dim = tl.arange(0, BLOCK_HALF)[None, :]
    mask = row_mask[:, None] & (dim < HALF)
    if INTERLEAVED:
        pair_dim = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        pairs = tl.load(sources[:, None] + pair_dim, mask=row_mask[:, None] & (pair_dim < ROPE), other=0.0)
        x1, x2 = pairs.to(tl.float32).reshape(sources.shape[0], BLOCK_HALF, 2).split()
    else:
        x1 = tl.load(sources[:, None] + dim, mask=mask, other=0.0).to(tl.float32)
        x2 = tl.load(sources[:, None] + HALF + dim, mask=mask, other=0.0).to(tl.float32)
    if rotations is not None:
        cos = tl.load(rotations + position * ROPE + dim, mask=dim < HALF, other=0.0)
        sin = tl.load(rotations + position * ROPE + HALF + dim, mask=dim < HALF, other=0.0)
        x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin
    if scale is not None:
        x1 /= tl.load(scale)
        x2 /= tl.load(scale)
    tl.store(targets[:, None] + dim, narrow(x1, targets.dtype.element_ty), mask=mask)
    tl.store(targets[:, None] + HALF + dim, narrow(x2, targets.dtype.element_ty), mask=mask)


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
    cache_scale: tl.tensor = None,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A token's first program writes its entry, and each of the others takes a block of its query heads."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    location = tl.load(locations + token).to(tl.int64)
    take_turn(launch_pdl)
    if ROPE > 0 and tl.program_id(1) > 0:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        row = token * HEADS + head
        sources = queries + row * (NOPE + ROPE) + NOPE
        targets = out + row * ROPE
        _rotate_rows(targets, sources, head < HEADS, rotations, position, ROPE, INTERLEAVED, BLOCK_HALF)
    elif location >= 0:
        source = entries + token * (RANK + ROPE)
        target = cache + location * (RANK + ROPE)
        dim = tl.arange(0, BLOCK_RANK)
        latent = tl.load(source + dim, mask=dim < RANK, other=0.0).to(tl.float32)
        latent = over_rms(latent, eps, RANK)
        latent *= tl.load(norm_weight + dim, mask=dim < RANK, other=0.0).to(tl.float32)
        if cache_scale is not None:
            latent /= tl.load(cache_scale)
        tl.store(target + dim, narrow(latent, cache.dtype.element_ty), mask=dim < RANK)

        if ROPE > 0:
            key_start = tl.full((1,), RANK, tl.int32)  # The rotary key is a block of one row, which is never masked.
            targets = target + key_start
            _rotate_rows(
                targets,
                source + key_start,
                key_start > 0,
                rotations,
                position,
                ROPE,
                INTERLEAVED,
                BLOCK_HALF,
                cache_scale,
            )
