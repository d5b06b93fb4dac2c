"""With gated streams, a block reads a mean of several normalised residuals, with a gate for each of their channels.

The gates come from the streams through a low rank. A block's result is added to each stream through one more gate.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.matmul.reference import matmul, matmul_scratch
from snugllm.kernels.norm import over_rms, rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start, take_turn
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
    return over_rms(stream, eps, WIDTH) * (1 + gain.to(tl.float32))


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
    return torch.nn.functional.silu(latents / count)


@dataclass
class AverageStreams(Operation[Tensor]):
    """The result is a block's input: the mean of the streams, each times the sigmoids of its gates."""

    normed: Tensor  # [tokens, streams, width]
    gates: Tensor  # [tokens, streams * width]

    def output(self) -> Tensor:
        return self.normed.new_empty(len(self.normed), self.normed.shape[2])

    def reference(self, out: Tensor) -> None:
        out.copy_(self.gates.view_as(self.normed).float().sigmoid().mul_(self.normed).mean(1))

    def reference_scratch(self) -> int:
        return 4 * 3 * self.normed.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, count, width = self.normed.shape
        launcher(
            Launch(
                _average_streams,
                grid=lambda tile: (tokens, ceil_div(width, tile["BLOCK"])),
                args={"out": out, "normed": self.normed, "gates": self.gates},
                constants={"STREAMS": count, "WIDTH": width},
                tiles=[{"BLOCK": 512, "num_warps": 2}],
            )
        )


@triton.jit
def _average_streams(
    out: tl.tensor,
    normed: tl.tensor,
    gates: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    take_turn(launch_pdl)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        own = (token * STREAMS + stream) * WIDTH + column
        total += tl.sigmoid(tl.load(gates + own, inside, 0.0).to(tl.float32)) * tl.load(normed + own, inside, 0.0)
    tl.store(out + token * WIDTH + column, total / STREAMS, inside)


@dataclass
class GateStreams(Operation[Tensor]):
    """For few tokens, one launch activates the latents, projects them to gates and does `AverageStreams`."""

    normed: Tensor  # [tokens, streams, width]
    latents: Tensor  # [tokens, rank]; the tokens may be any distance apart
    up: Matrix  # [streams * width, rank]

    def output(self) -> Tensor:
        return self.normed.new_empty(len(self.normed), self.normed.shape[2])

    def reference(self, out: Tensor) -> None:
        gates = matmul(activate_latents(self.latents.float(), self.normed.shape[1]), self.up)
        AverageStreams(self.normed, gates).reference(out)

    def reference_scratch(self) -> int:
        return matmul_scratch(len(self.normed), self.up) + 4 * 3 * (self.normed.numel() + self.latents.numel())

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, count, width = self.normed.shape
        launcher(
            Launch(
                _gate_streams,
                grid=lambda tile: (tokens, ceil_div(width, tile["BLOCK"])),
                args={
                    "out": out,
                    "normed": self.normed,
                    "latents": self.latents,
                    "values": readable(self.up.values, launcher.gpu),
                    "scales": self.up.scales,
                    "extras": self.up.extras,
                },
                constants={"LAYOUT": self.up.layout, "STREAMS": count, "PITCH": self.latents.stride(0)},
                tiles=[
                    {
                        "BLOCK_STREAMS": power_of_two(count),
                        "BLOCK": 4,
                        "BLOCK_RANK": power_of_two(self.up.layout.columns, least=32),
                        "num_warps": 4,
                    }
                ],
            )
        )


@triton.jit
def _gate_streams(
    out: tl.tensor,
    normed: tl.tensor,
    latents: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    LAYOUT: tl.constexpr,
    STREAMS: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes the same columns of all of one token's streams. It fetches its weights before they exist."""
    WIDTH: tl.constexpr = LAYOUT.rows // STREAMS
    token = tl.program_id(0)
    lane = tl.arange(0, BLOCK_STREAMS * BLOCK)
    column = tl.program_id(1) * BLOCK + lane % BLOCK
    is_gate = (lane // BLOCK < STREAMS) & (column < WIDTH)
    row = tl.where(is_gate, lane // BLOCK * WIDTH + column, 0)
    let_next_start(launch_pdl)
    first = tl.zeros((), tl.int32)
    weights = LAYOUT.codec.decode_tile(values, scales, extras, row, first, out.dtype.element_ty, LAYOUT, BLOCK_RANK)
    await_earlier(launch_pdl)

    x = tl.load(normed + token * LAYOUT.rows + row, is_gate, 0.0)
    rank = tl.arange(0, BLOCK_RANK)[None, :]
    scaled = tl.load(latents + token * PITCH + rank, rank < LAYOUT.columns, 0.0).to(tl.float32) / STREAMS
    gates = tl.sum(weights.to(tl.float32) * (scaled * tl.sigmoid(scaled)), axis=1)
    mean = tl.sum((tl.sigmoid(gates) * x).reshape(BLOCK_STREAMS, BLOCK), axis=0) / STREAMS
    own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token * WIDTH + own, mean, own < WIDTH)
