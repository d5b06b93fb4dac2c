"""Latent attention's heads in one piece each, as libraries take them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation


@dataclass
class JoinRotary(Operation[Tensor]):
    """Writes `rotary` over the ends of `queries`. The result is the keys, which are like those."""

    queries: Tensor  # [tokens, heads, nope + rope]
    rotary: Tensor  # [tokens, heads, rope]
    expanded: Tensor  # [tokens, heads, nope + value_dim]
    rotary_keys: Tensor  # [tokens, rope]

    def output(self) -> Tensor:
        return torch.empty_like(self.queries)

    def reference(self, out: Tensor) -> None:
        nope = out.shape[2] - self.rotary.shape[2]
        self.queries[..., nope:] = self.rotary
        out[..., :nope], out[..., nope:] = self.expanded[..., :nope], self.rotary_keys[:, None]

    def reference_scratch(self) -> int:
        return 0

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, heads, rope), nope = self.rotary.shape, out.shape[2] - self.rotary.shape[2]
        launcher(
            Launch(
                _join_rotary,
                grid=lambda tile: (tokens, triton.cdiv(heads, tile["BLOCK_HEADS"])),
                args=(out, self.queries, self.rotary, self.expanded, self.rotary_keys),
                constants={"HEADS": heads, "NOPE": nope, "ROPE": rope, "PITCH": self.expanded.shape[2]},
                tiles=[
                    {
                        "BLOCK_HEADS": 16,
                        "BLOCK_NOPE": power_of_two(nope),
                        "BLOCK_ROPE": power_of_two(rope),
                        "num_warps": 4,
                    }
                ],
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
    PITCH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    own, dim, turned = token * HEADS + head, tl.arange(0, BLOCK_NOPE)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    in_nope, in_rope = (head < HEADS) & (dim < NOPE), (head < HEADS) & (turned < ROPE)
    key = tl.load(expanded + own * PITCH + dim, in_nope)
    rotary_key = tl.load(rotary_keys + token * ROPE + turned + 0 * head, in_rope)
    rotary_query = tl.load(rotary + own * ROPE + turned, in_rope)
    tl.store(keys + own * (NOPE + ROPE) + dim, key, in_nope)
    tl.store(keys + own * (NOPE + ROPE) + NOPE + turned, rotary_key, in_rope)
    tl.store(queries + own * (NOPE + ROPE) + NOPE + turned, rotary_query, in_rope)
