"""This applies rotary positions (RoPE) to any run of a head's channels, after an optional RMSNorm."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import as_bytes, narrow, saturated
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import normalised, over_rms
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn, wait_then_yield
from snugllm.spec.sizes import ceil_div

_PROGRAM_ELEMENTS = 1024


class Turning(NamedTuple):
    """This says how a head is normalised and then turned. Each channel keeps its place."""

    eps: float | None = None  # of the RMSNorm, if there is one
    weight: Tensor | None = None  # [width] float32, if that norm has one
    zero_centred: bool = False  # If so, it multiplies by 1 + weight.
    rotations: Tensor | None = None  # [max positions, rope] float32: cosines, then sines
    first: int = 0  # of the channels that turn
    interleaved: bool = False  # whether the pairs that turn together are neighbours, or else half of the run apart
    backwards: bool = False

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return [tokens, heads, width] in float32."""
        x = x.to(torch.float32, copy=True) if self.eps is None else normalised(x, self.eps)
        if self.weight is not None:
            x *= self.weight + 1 if self.zero_centred else self.weight
        if self.rotations is not None:
            cos, sin = self.rotations[positions, None].chunk(2, dim=-1)
            sin = -sin if self.backwards else sin
            run = x[..., self.first : self.first + self.rotations.shape[1]]
            low, high = (run[..., 0::2], run[..., 1::2]) if self.interleaved else run.chunk(2, dim=-1)
            new_low = low * cos - high * sin
            high.mul_(cos).addcmul_(low, sin)
            low.copy_(new_low)
        return x

    @property
    def args(self) -> dict[str, Any]:
        return {"norm_weight": self.weight, "rotations": self.rotations, "eps": float(self.eps or 0)}

    @property
    def constants(self) -> dict[str, "TurningForm"]:
        rope = 0 if self.rotations is None else self.rotations.shape[1]
        norms = self.eps is not None
        return {"TURNING": TurningForm(norms, self.zero_centred, self.first, rope, self.interleaved, self.backwards)}


@dataclass(frozen=True, repr=False)
class TurningForm:
    """Kernels take this part of a `Turning` as a constant."""

    norms: bool
    zero_centred: bool
    first: int
    rope: int
    interleaved: bool
    backwards: bool

    def __repr__(self) -> str:
        """Return the name that launch keys and Triton's cache know it by, which must tell all forms apart."""
        return "_".join([f"{self.rope}_from_{self.first}", *(name for name, on in vars(self).items() if on is True)])


@triton.jit
def turn(
    rows: tl.tensor,
    position: tl.tensor,
    norm_weight: tl.tensor,
    rotations: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TURNING: tl.constexpr,
) -> tl.tensor:
    """Return what a `Turning` does, of float32 rows that have zeros past their width."""
    dim = tl.arange(0, rows.shape[1])[None, :]
    if TURNING.rope > 0:
        HALF: tl.constexpr = TURNING.rope // 2
        channel = dim - TURNING.first
        turns = (channel >= 0) & (channel < TURNING.rope)
        is_low = channel % 2 == 0 if TURNING.interleaved else channel < HALF
        pair = channel // 2 if TURNING.interleaved else channel % HALF
        angles = rotations + position.to(tl.int64) * TURNING.rope + pair
        cos = tl.load(angles, turns, 1.0)
        sin = tl.load(angles + HALF, turns, 0.0)
    if TURNING.norms:
        rows = over_rms(rows, eps, WIDTH)
    if norm_weight is not None:
        rows *= tl.load(norm_weight + dim, dim < WIDTH, 0.0) + (1 if TURNING.zero_centred else 0)
    if TURNING.rope > 0:
        distance: tl.constexpr = 1 if TURNING.interleaved else HALF
        partner = tl.where(turns, tl.where(is_low, dim + distance, dim - distance), dim)
        partners = tl.gather(rows, tl.broadcast_to(partner, rows.shape), 1)
        sin = tl.where(is_low, -sin, sin)
        rows = rows * cos + partners * (-sin if TURNING.backwards else sin)
    return rows


@dataclass
class TurnHeads(Operation[Tensor]):
    """The result is each head, normalised and turned."""

    x: Tensor  # [tokens, heads, width], whose tokens may be any distance apart
    positions: Tensor  # [tokens]
    turning: Turning
    dtype: torch.dtype | None = None  # of the result, if it is not that of `x`
    precedes_attention: bool = False

    def output(self) -> Tensor:
        return self.x.new_empty(self.x.shape, dtype=self.dtype)

    def reference(self, out: Tensor) -> None:
        out.copy_(saturated(self.turning(self.x, self.positions), out.dtype))

    def reference_scratch(self) -> int:
        return 4 * 5 * self.x.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, width = out.shape
        block_heads = power_of_two(_PROGRAM_ELEMENTS // width, most=power_of_two(heads))
        launcher(
            Launch(
                _turn_heads,
                grid=lambda tile: (tokens, ceil_div(heads, tile["BLOCK_HEADS"])),
                args={"out": as_bytes(out), "x": self.x, "positions": self.positions, **self.turning.args},
                constants={
                    "HEADS": heads,
                    "WIDTH": width,
                    "PITCH": self.x.stride(0),
                    "YIELDS_LATE": self.precedes_attention,
                    **self.turning.constants,
                },
                tiles=[{"BLOCK_HEADS": block_heads, "BLOCK": power_of_two(width), "num_warps": min(block_heads, 4)}],
            )
        )


@triton.jit
def _turn_heads(
    out: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    norm_weight: tl.tensor,
    rotations: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    YIELDS_LATE: tl.constexpr,
    TURNING: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (dim < WIDTH)
    if YIELDS_LATE:
        wait_then_yield(launch_pdl)
    else:
        take_turn(launch_pdl)
    rows = tl.load(x + token * PITCH + head * WIDTH + dim, inside, 0.0).to(tl.float32)
    rows = turn(rows, position, norm_weight, rotations, eps, WIDTH, TURNING)
    tl.store(out + (token * HEADS + head) * WIDTH + dim, narrow(rows, out.dtype.element_ty), inside)
