"""MLA keeps the rotary part of each head apart, and libraries take a head in one piece. This kernel joins the parts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div


@dataclass
class JoinRotary(Operation[Tensor]):
    """Write `rotary` over the end of each head of `queries`. The result is the whole keys, in the same shape."""

    queries: Tensor  # [tokens, heads, nope + rope]
    rotary: Tensor  # [tokens, heads, rope] the queries' rotary part
    expanded: Tensor  # [tokens, heads, nope + value_dim] keys, then values
    rotary_keys: Tensor  # [tokens, rope]

    def output(self) -> Tensor:
        return torch.empty_like(self.queries)

    def reference(self, out: Tensor) -> None:
        nope = out.shape[2] - self.rotary.shape[2]
        self.queries[..., nope:] = self.rotary
        out[..., :nope] = self.expanded[..., :nope]
        out[..., nope:] = self.rotary_keys[:, None]

    def reference_scratch(self) -> int:
        return 0

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, rope = self.rotary.shape
        nope = out.shape[2] - rope
        only_tile = {
            "BLOCK_HEADS": 16,
            "BLOCK_NOPE": power_of_two(nope),
            "BLOCK_ROPE": power_of_two(rope),
            "num_warps": 4,
        }
        launcher(
            Launch(
                _join_rotary,
                grid=lambda tile: (tokens, ceil_div(heads, tile["BLOCK_HEADS"])),
                args={
                    "keys": out,
                    "queries": self.queries,
                    "rotary": self.rotary,
                    "expanded": self.expanded,
                    "rotary_keys": self.rotary_keys,
                },
                constants={"HEADS": heads, "NOPE": nope, "ROPE": rope, "EXPANDED_STRIDE": self.expanded.shape[2]},
                tiles=[only_tile],
            )
        )


@triton.jit
def _join_rotary(
    keys: tl.tensor,
    queries: tl.tensor,
    rotary: tl.tensor,
    expanded: tl.tensor,
    rotary_keys: tl.tensor,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    EXPANDED_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """A program takes a block of one token's heads."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row = token * HEADS + head
    nope_dim = tl.arange(0, BLOCK_NOPE)[None, :]
    rope_dim = tl.arange(0, BLOCK_ROPE)[None, :]
    nope_mask = (head < HEADS) & (nope_dim < NOPE)
    rope_mask = (head < HEADS) & (rope_dim < ROPE)

    key = tl.load(expanded + row * EXPANDED_STRIDE + nope_dim, mask=nope_mask)
    rotary_key = tl.load(rotary_keys + token * ROPE + rope_dim + 0 * head, mask=rope_mask)  # the same for every head
    rotary_query = tl.load(rotary + row * ROPE + rope_dim, mask=rope_mask)
    tl.store(keys + row * (NOPE + ROPE) + nope_dim, key, mask=nope_mask)
    tl.store(keys + row * (NOPE + ROPE) + NOPE + rope_dim, rotary_key, mask=rope_mask)
    tl.store(queries + row * (NOPE + ROPE) + NOPE + rope_dim, rotary_query, mask=rope_mask)
