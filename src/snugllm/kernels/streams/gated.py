"""With gated streams, a block reads a mean of several normalised residuals, with a gate for each of their channels.

The gates come from the streams through a low rank. A block's result is added to each stream through one more gate.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import Launch, Launcher, Tile, coarse_class, power_of_two, shrinking
from snugllm.kernels.matmul.reference import matmul, matmul_scratch
from snugllm.kernels.norm import rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.spec.sizes import ceil_div


@dataclass
class AddToStreams(Operation[Tensor]):
    """It adds a result to the streams in place, and returns the zero-centred RMSNorm of each."""

    streams: Tensor  # [tokens, streams, width]
    result: Tensor | None  # [tokens, width], or [tokens, streams * width] if it has no gates
    gates: Tensor | None  # [tokens, streams] before their sigmoid; the tokens may be any distance apart
    weight: Tensor  # [streams, width]
    eps: float

    def output(self) -> Tensor:
        return torch.empty_like(self.streams)

    def reference(self, out: Tensor) -> None:
        tokens, count, width = out.shape
        if self.result is not None:
            added = self.result.view(tokens, -1, width).float()
            if self.gates is not None:
                added = added * (self.gates.float() / count).sigmoid_().mul_(2)[..., None]
            self.streams.copy_(added + self.streams)
            del added
        out.copy_(rms_norm(self.streams, self.weight, self.eps, zero_centred=True))

    def reference_scratch(self) -> int:
        return 4 * (4 * self.streams.numel() + 2 * self.weight.numel())

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, count, width = out.shape
        block = power_of_two(width)
        launcher(
            Launch(
                _add_to_streams,
                grid=lambda _: (tokens, count),
                args={
                    "out": out,
                    "streams": self.streams,
                    "result": self.result,
                    "gates": self.gates,
                    "weight": self.weight,
                    "eps": float(self.eps),
                },
                constants={
                    "STREAMS": count,
                    "WIDTH": width,
                    "GATES_PITCH": 0 if self.gates is None else self.gates.stride(0),
                },
                tiles=[{"BLOCK": block, "num_warps": power_of_two(block // 512, most=16)}],
            )
        )


@triton.jit
def stream_norm(stream: tl.tensor, gain: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the zero-centred RMSNorm of one float32 stream."""
    return stream * tl.rsqrt(tl.sum(stream * stream) / WIDTH + eps) * (1 + gain.to(tl.float32))


@triton.jit
def _add_to_streams(
    out: tl.tensor,
    streams: tl.tensor,
    result: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    eps: float,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES_PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one stream of one token."""
    token = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    own = (token * STREAMS + stream) * WIDTH + column
    gain = tl.load(weight + stream * WIDTH + column, inside, 0.0)
    take_turn(launch_pdl)
    total = tl.load(streams + own, inside, 0.0).to(tl.float32)
    if result is not None:
        if gates is None:
            total += tl.load(result + own, inside, 0.0)
        else:
            gate = 2 * tl.sigmoid(tl.load(gates + token * GATES_PITCH + stream).to(tl.float32) / STREAMS)
            total += gate * tl.load(result + token * WIDTH + column, inside, 0.0)
        stored = total.to(streams.dtype.element_ty)
        tl.store(streams + own, stored, inside)
        total = stored.to(tl.float32)
    tl.store(out + own, stream_norm(total, gain, eps, WIDTH), inside)


def activate_latents(latents: Tensor, count: int) -> Tensor:
    """Return what the gates of `count` streams are projected from."""
    return torch.nn.functional.silu(latents.float() / count).to(latents.dtype)


def gated_mean(normed: Tensor, gates: Tensor) -> Tensor:
    return gates.view_as(normed).float().sigmoid().mul_(normed).mean(1).to(normed.dtype)


@dataclass
class GateStreams(Operation[Tensor]):
    """The result is a block's input. One launch activates the latents, projects them to gates and takes the mean."""

    normed: Tensor  # [tokens, streams, width]
    latents: Tensor  # [tokens, rank]; the tokens may be any distance apart
    up: Matrix  # [streams * width, rank]

    def output(self) -> Tensor:
        return self.normed.new_empty(len(self.normed), self.normed.shape[2])

    def reference(self, out: Tensor) -> None:
        out.copy_(gated_mean(self.normed, matmul(activate_latents(self.latents, self.normed.shape[1]), self.up)))

    def reference_scratch(self) -> int:
        return matmul_scratch(len(self.normed), self.up) + 4 * (3 * self.normed.numel() + 3 * self.latents.numel())

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, count, width = self.normed.shape
        size_class = coarse_class(tokens)
        launcher(
            Launch(
                _gate_streams,
                grid=lambda tile: (ceil_div(width, tile["BLOCK"]), ceil_div(tokens, tile["BLOCK_TOKENS"])),
                args={
                    "out": out,
                    "normed": self.normed,
                    "latents": self.latents,
                    "values": readable(self.up.values, launcher.gpu),
                    "scales": self.up.scales,
                    "extras": self.up.extras,
                    "tokens": tokens,
                },
                constants={
                    "LAYOUT": self.up.layout,
                    "STREAMS": count,
                    "PITCH": self.latents.stride(0),
                    "BLOCK_STREAMS": power_of_two(count, least=2),
                },
                tiles=shrinking(self._best_tile(size_class), BLOCK_RANK=32, BLOCK=8, BLOCK_TOKENS=16),
                size_class=size_class,
            )
        )

    def _best_tile(self, tokens: int) -> Tile:
        if self.normed.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill.
            return {"BLOCK_TOKENS": 16, "BLOCK": 8, "BLOCK_RANK": 32, "num_warps": 4, "num_stages": 1}
        if tokens <= 64:  # All of a program's weights are fetched before its input exists.
            rank = power_of_two(self.up.layout.columns, least=32, most=512)
            return {"BLOCK_TOKENS": 16, "BLOCK": 8, "BLOCK_RANK": rank, "num_warps": 4, "num_stages": 1}
        return {"BLOCK_TOKENS": 64, "BLOCK": 64, "BLOCK_RANK": 64, "num_warps": 8, "num_stages": 3}


@triton.jit
def _load_latents(
    latents: tl.tensor, first: int, STREAMS: tl.constexpr, RANK: tl.constexpr, BLOCK_RANK: tl.constexpr
) -> tl.tensor:
    stored = load_columns(latents, first, RANK, BLOCK_RANK)
    scaled = stored.to(tl.float32) / STREAMS
    return (scaled * tl.sigmoid(scaled)).to(stored.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _gate_streams(
    out: tl.tensor,
    normed: tl.tensor,
    latents: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    tokens: int,
    LAYOUT: tl.constexpr,
    STREAMS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes the same columns of all the streams of some tokens."""
    WIDTH: tl.constexpr = LAYOUT.rows // STREAMS
    dtype: tl.constexpr = out.dtype.element_ty
    token = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    lane = tl.arange(0, BLOCK_STREAMS * BLOCK)
    column = tl.program_id(0) * BLOCK + lane % BLOCK
    is_gate = (lane // BLOCK < STREAMS) & (column < WIDTH)
    row = lane // BLOCK * WIDTH + column
    real_row = tl.where(is_gate, row, 0)
    rows = latents + tl.minimum(token, tokens - 1) * PITCH
    first_weights = LAYOUT.codec.decode_tile(values, scales, extras, real_row, 0, dtype, LAYOUT, BLOCK_RANK)
    take_turn(launch_pdl)

    x = tl.load(normed + token[:, None] * LAYOUT.rows + row[None, :], (token[:, None] < tokens) & is_gate[None, :], 0.0)
    activated = _load_latents(rows, 0, STREAMS, LAYOUT.columns, BLOCK_RANK)
    gates = tl.dot(activated, tl.trans(first_weights), input_precision="ieee")
    for first in range(BLOCK_RANK, LAYOUT.columns, BLOCK_RANK):
        weights = LAYOUT.codec.decode_tile(values, scales, extras, real_row, first, dtype, LAYOUT, BLOCK_RANK)
        activated = _load_latents(rows, first, STREAMS, LAYOUT.columns, BLOCK_RANK)
        gates = tl.dot(activated, tl.trans(weights), gates, input_precision="ieee")
    mean = tl.sum((tl.sigmoid(gates) * x).reshape(BLOCK_TOKENS, BLOCK_STREAMS, BLOCK), axis=1) / STREAMS
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + token[:, None] * WIDTH + own, mean, (token[:, None] < tokens) & (own < WIDTH))
