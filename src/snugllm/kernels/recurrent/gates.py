"""Gates say how much a state forgets at each token, and how much of what is read from it goes on."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.activation import softplus
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import over_rms
from snugllm.kernels.recurrent.convolution import head_offset
from snugllm.spec.sizes import ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.recurrent.delta_rule import DeltaRule

_ROWS = 16


def log_decays(logits: Tensor, bias: Tensor, log_rates: Tensor, least: float | None) -> Tensor:
    """Return the logarithms of the shares that states keep, which lie between any `least` and 0.

    `logits` are [tokens, heads, 1 or key width].
    """
    x = logits.float() + bias.view(logits.shape[1:])
    rates = log_rates.exp()[:, None]
    if least is None:
        return torch.nn.functional.softplus(x).mul_(-rates)
    return x.mul_(rates).sigmoid_().mul_(least)


@triton.jit
def log_decay(logits: tl.tensor, bias: tl.tensor, log_rate: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """Return what `log_decays` does, for one head."""
    x = logits.to(tl.float32) + bias
    rate = tl.exp(log_rate)
    return -rate * softplus(x) if LEAST is None else LEAST * tl.sigmoid(rate * x)


@triton.jit
def gated_norm(
    heads: tl.tensor, gates: tl.tensor, gain: tl.tensor, eps: float, WIDTH: tl.constexpr, SIGMOID: tl.constexpr
) -> tl.tensor:
    """Return the RMSNorm of each head, along the last axis, times the SIGMOID of its gates, or else their SiLU."""
    gates = gates.to(tl.float32)
    normalised = over_rms(heads, eps, WIDTH)
    if SIGMOID:
        return normalised * gain * tl.sigmoid(gates)
    return normalised * gain * gates * tl.sigmoid(gates)


@triton.jit
def output_place(head: tl.tensor, MEMBERS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Return where a value head is in the result, in which the members of so many key heads take turns."""
    key_head = head // MEMBERS
    return (key_head // INTERLEAVED * MEMBERS + head % MEMBERS) * INTERLEAVED + key_head % INTERLEAVED


def norm_and_gate(operation: "DeltaRule", out: Tensor, launcher: Launcher) -> None:
    """Apply `gated_norm` to all of `out`, in place."""
    gates = operation.gates
    tokens, heads, width = out.shape
    launcher(
        Launch(
            _norm_and_gate,
            grid=lambda _: (ceil_div(tokens * heads, _ROWS),),
            args={"out": out, "gates": gates, "gain": operation.gain, "tokens": tokens, "eps": float(operation.eps)},
            constants={
                "HEADS": heads,
                "MEMBERS": gates.shape[2],
                "WIDTH": width,
                "STRIDES": gates.stride()[:2],
                "INTERLEAVED": operation.interleaved,
                "SIGMOID_GATES": operation.sigmoid_gates,
            },
            tiles=[{"ROWS": _ROWS, "BLOCK": power_of_two(width), "num_warps": 4}],
        )
    )


@triton.jit(do_not_specialize=["tokens"])
def _norm_and_gate(
    out: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    tokens: int,
    eps: float,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGMOID_GATES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    used = (rows < tokens * HEADS) & (columns < WIDTH)
    token = rows // HEADS
    head = rows % HEADS
    own = out + (token.to(tl.int64) * HEADS + output_place(head, MEMBERS, INTERLEAVED)) * WIDTH + columns
    gate = tl.load(gates + head_offset(token, head, STRIDES, MEMBERS, WIDTH) + columns, used, 0.0)
    gains = tl.load(gain + columns, columns < WIDTH, 0.0)
    read = tl.load(own, used, 0.0).to(tl.float32)
    tl.store(own, gated_norm(read, gate, gains, eps, WIDTH, SIGMOID_GATES), used)
