"""One kernel normalises an indexer's keys, applies rotary positions (RoPE) and writes its cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.turn import Turning, turn
from snugllm.kernels.fp8 import as_bytes, narrow, saturated
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import layer_normed, over_rms, rms_norm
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
    interleaved: bool  # whether the pairs that rotate together are neighbours

    def output(self) -> Tensor:
        return torch.empty_like(self.queries)

    @property
    def _turning(self) -> Turning:
        return Turning(rotations=self.rotations, interleaved=self.interleaved)

    def reference(self, out: Tensor) -> None:
        out.copy_(self._turning(self.queries, self.positions))
        if self.norm_bias is None:
            keys = rms_norm(self.keys, self.norm_weight, self.eps)
        else:
            keys = torch.layer_norm(self.keys.float(), self.keys.shape[1:], self.norm_weight, self.norm_bias, self.eps)
        keys = self._turning(keys[:, None], self.positions)[:, 0]
        is_real = self.locations >= 0
        self.cache.flatten(0, 1)[self.locations[is_real]] = saturated(keys[is_real], self.cache.dtype)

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
                constants={"HEADS": heads, "WIDTH": width, **self._turning.constants},
                tiles=[{"BLOCK_HEADS": 16, "BLOCK": power_of_two(width), "num_warps": 4}],
            )
        )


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
    TURNING: tl.constexpr,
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
        tl.store(out + own, turn(query, position, None, rotations, eps, WIDTH, TURNING), inside & (head < HEADS))
    elif location >= 0:
        key = tl.load(keys + token * WIDTH + dim, inside, 0.0).to(tl.float32)
        if norm_bias is None:
            key = over_rms(key, eps, WIDTH) * tl.load(norm_weight + dim, inside, 0.0)
        else:
            key = layer_normed(key, norm_weight, norm_bias, eps, WIDTH)
        key = turn(key, position, None, rotations, eps, WIDTH, TURNING)
        tl.store(cache + location * WIDTH + dim, narrow(key, cache.dtype.element_ty), inside)
