"""In manifold-constrained hyper-connections (mHC), each token weighs its own residual streams for each block.

A projection of the streams gives three sets of weights: for the block's input, for adding its result, and for mixing
the streams with each other. Sinkhorn's iteration makes the last a matrix whose rows and columns all sum to 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, coarse_class, power_of_two, shrinking
from snugllm.kernels.norm import normalised, over_rms, rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start, take_turn
from snugllm.kernels.streams.sinkhorn import balanced, sinkhorn
from snugllm.spec.sizes import ceil_div, round_up

_BLOCK = 64  # columns of each stream


class Mixer(NamedTuple):
    """These float32 tensors give a block's weights. The head's have only those for an input."""

    projection: Tensor  # [streams * (2 + streams), streams * width]
    scales: Tensor  # [3], one for each set
    bias: Tensor


@dataclass
class MixStreams(Operation[Tensor]):
    """It mixes the last block's result into the streams in place, and returns the next block's normalised input."""

    streams: Tensor  # [tokens, streams, width]
    result: Tensor | None  # [tokens, width]
    # A token's first row has the result's share in each stream, and row 1 + i has that of stream i.
    # The last block's are read, and then replaced by the next one's.
    shares: Tensor  # [tokens, 1 + streams, streams] float32
    mixer: Mixer | None  # Without one, the input is the mean of the streams.
    weight: Tensor  # [width], of the input's norm
    eps: float
    mixing_eps: float
    iterations: int

    @property
    def _logits(self) -> int:
        return len(self.mixer.bias) if self.mixer else 0

    def output(self) -> Tensor:
        return self.streams.new_empty(len(self.streams), self.streams.shape[2])

    def reference(self, out: Tensor) -> None:
        count = self.streams.shape[1]
        if self.result is not None:
            sources = torch.cat([self.result[:, None], self.streams], dim=1).float()
            self.streams.copy_(self.shares.mT @ sources)
            del sources
        streams = self.streams.float()
        if self.mixer is None:
            out.copy_(rms_norm(streams.mean(1), self.weight, self.eps))
            return
        projection, scales, bias = self.mixer
        logits = normalised(streams.flatten(1), self.eps) @ projection.T
        inputs = (logits[:, :count] * scales[0] + bias[:count]).sigmoid_().add_(self.mixing_eps)
        out.copy_(rms_norm((inputs[:, None] @ streams)[:, 0], self.weight, self.eps))
        if self._logits > count:
            self.shares[:, 0] = 2 * (logits[:, count : 2 * count] * scales[1] + bias[count : 2 * count]).sigmoid()
            matrices = (logits[:, 2 * count :] * scales[2] + bias[2 * count :]).view(-1, count, count)
            self.shares[:, 1:] = sinkhorn(matrices, self.mixing_eps, self.iterations)

    def reference_scratch(self) -> int:
        tokens, count, width = self.streams.shape
        return 4 * tokens * (4 * (count + 1) * width + 8 * count * (count + 2))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, count, width = self.streams.shape
        size_class = coarse_class(tokens)
        # A program takes a split of the columns, and few tokens need many splits to fill the GPU.
        split = round_up(ceil_div(width, 64 if size_class <= 64 else 16 if size_class <= 512 else 4), _BLOCK)
        splits = ceil_div(width, split)
        pitch = power_of_two(self._logits + 1, least=16)
        partials = out.new_empty(tokens, splits, pitch, dtype=torch.float32)
        projection, scales, bias = self.mixer or (None, None, None)
        shared = {"streams": self.streams, "shares": self.shares, "partials": partials}
        constants = {"STREAMS": count, "WIDTH": width, "LOGITS": self._logits, "SPLITS": splits, "PITCH": pitch}
        args = {**shared, "result": self.result, "projection": projection}
        if size_class <= FEW_TOKENS:
            tile = {"BLOCK_STREAMS": power_of_two(count), "BLOCK": power_of_two(split), "num_warps": 8}
            launcher(Launch(_update_token, lambda _: (tokens, splits), args, {**constants, "SPLIT": split}, [tile]))
        else:
            best = {"BLOCK_TOKENS": 16 if size_class <= 512 else 32, "BLOCK": _BLOCK, "num_warps": 4, "num_stages": 3}
            launcher(
                Launch(
                    _update_streams,
                    grid=lambda tile: (ceil_div(tokens, tile["BLOCK_TOKENS"]), splits),
                    args={**args, "tokens": tokens},
                    constants={**constants, "SPLIT": split},
                    tiles=shrinking(best, BLOCK=16, BLOCK_TOKENS=16),
                )
            )
        block = power_of_two(width)
        launcher(
            Launch(
                _weigh_streams,
                grid=lambda _: (tokens, 2 if self._logits > count else 1),
                args={
                    **shared,
                    "out": out,
                    "scales": scales,
                    "bias": bias,
                    "weight": self.weight,
                    "eps": float(self.eps),
                    "mixing_eps": float(self.mixing_eps),
                },
                constants={**constants, "ITERATIONS": self.iterations},
                tiles=[
                    {
                        "BLOCK_SPLITS": power_of_two(splits),
                        "BLOCK": block,
                        "num_warps": power_of_two(block // 1024, most=8),
                    }
                ],
            )
        )


@triton.jit
def _update_token(
    streams: tl.tensor,
    shares: tl.tensor,
    partials: tl.tensor,
    result: tl.tensor,
    projection: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    SPLITS: tl.constexpr,
    PITCH: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """This is `_update_streams` for one token. A program fetches its weights before its input exists."""
    token = tl.program_id(0)
    lane = tl.arange(0, BLOCK_STREAMS * BLOCK)[None, :]
    stream = lane // BLOCK
    column = tl.program_id(1) * SPLIT + lane % BLOCK
    inside = (stream < STREAMS) & (lane % BLOCK < SPLIT) & (column < WIDTH)
    logit = tl.arange(0, PITCH)[:, None]
    let_next_start(launch_pdl)
    if projection is not None:
        weights = tl.load(projection + (logit * STREAMS + stream) * WIDTH + column, inside & (logit < LOGITS), 0.0)
    await_earlier(launch_pdl)

    own = streams + token * (STREAMS * WIDTH) + column
    if result is None:
        stored = tl.load(own + stream * WIDTH, inside, 0.0)
    else:
        own_shares = shares + token * ((1 + STREAMS) * STREAMS) + stream
        total = tl.load(result + token * WIDTH + column, inside, 0.0) * tl.load(own_shares, inside, 0.0)
        for source in tl.static_range(STREAMS):
            share = tl.load(own_shares + (1 + source) * STREAMS, inside, 0.0)
            total += tl.load(own + source * WIDTH, inside, 0.0) * share
        stored = total.to(streams.dtype.element_ty)
    if projection is not None:
        new = stored.to(tl.float32)
        parts = tl.sum(tl.where(logit == LOGITS, new, weights) * new, axis=1, keep_dims=True)
        tl.store(partials + (token * SPLITS + tl.program_id(1)) * PITCH + logit, parts)
    if result is not None:
        tl.debug_barrier()  # Other threads read the old values too.
        tl.store(own + stream * WIDTH, stored, inside)


@triton.jit(do_not_specialize=["tokens"])
def _update_streams(
    streams: tl.tensor,
    shares: tl.tensor,
    partials: tl.tensor,
    result: tl.tensor,
    projection: tl.tensor,
    tokens: int,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    SPLITS: tl.constexpr,
    PITCH: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one split of some tokens' columns. It leaves its part of their logits and their squares."""
    PRECISION: tl.constexpr = "ieee" if streams.dtype.element_ty == tl.float32 else None
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    is_real = token < tokens
    start = tl.program_id(1) * SPLIT
    logit = tl.arange(0, PITCH)[None, :]
    take_turn(launch_pdl)
    own_shares: tl.tuple = ()
    if result is not None:
        for cell in tl.static_range((1 + STREAMS) * STREAMS):
            own_shares += (tl.load(shares + token * ((1 + STREAMS) * STREAMS) + cell, is_real, 0.0),)

    logits = tl.zeros((BLOCK_TOKENS, PITCH), tl.float32)
    squares = tl.zeros((BLOCK_TOKENS, BLOCK), tl.float32)
    for offset in range(0, SPLIT, BLOCK):
        column = start + offset + tl.arange(0, BLOCK)
        inside = is_real & (column[None, :] < WIDTH)
        own = streams + token * (STREAMS * WIDTH) + column[None, :]
        old: tl.tuple = ()
        for stream in tl.static_range(STREAMS):
            old += (tl.load(own + stream * WIDTH, inside, 0.0),)
        if result is not None:
            added = tl.load(result + token * WIDTH + column[None, :], inside, 0.0)
        for stream in tl.static_range(STREAMS):
            stored = old[stream]
            if result is not None:
                total = added * own_shares[stream]
                for source in tl.static_range(STREAMS):
                    total += old[source] * own_shares[(1 + source) * STREAMS + stream]
                stored = total.to(streams.dtype.element_ty)
                tl.store(own + stream * WIDTH, stored, inside)
            if projection is not None:
                is_weight = (column[:, None] < WIDTH) & (logit < LOGITS)
                weights = tl.load(projection + (logit * STREAMS + stream) * WIDTH + column[:, None], is_weight, 0.0)
                new = stored.to(tl.float32)
                logits = tl.dot(new, weights, logits, input_precision=PRECISION)
                squares += new * new
    parts = tl.where(logit == LOGITS, tl.sum(squares, axis=1, keep_dims=True), logits)
    tl.store(partials + (token * SPLITS + tl.program_id(1)) * PITCH + logit, parts, is_real)


@triton.jit
def _entry(vector: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == INDEX, vector, 0.0))


@triton.jit
def _weigh_streams(
    streams: tl.tensor,
    shares: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    eps: float,
    mixing_eps: float,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    SPLITS: tl.constexpr,
    PITCH: tl.constexpr,
    ITERATIONS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A token's first program makes the block's input, while its second finds the shares for the block's result."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    is_input = tl.program_id(1) == 0
    gain = tl.load(weight + column, inside, 0.0)
    if LOGITS > 0:
        logit = tl.arange(0, PITCH)
        scale = tl.load(scales + tl.minimum(logit // STREAMS, 2), logit < LOGITS, 0.0)
        offset = tl.load(bias + logit, logit < LOGITS, 0.0)
    take_turn(launch_pdl)
    own: tl.tuple = ()
    for stream in tl.static_range(STREAMS):
        own += (tl.load(streams + (token * STREAMS + stream) * WIDTH + column, inside & is_input, 0.0),)
    if LOGITS > 0:
        split = tl.arange(0, BLOCK_SPLITS)[:, None]
        sums = tl.sum(tl.load(partials + (token * SPLITS + split) * PITCH + logit[None, :], split < SPLITS, 0.0), 0)
        logits = sums * tl.rsqrt(_entry(sums, LOGITS) / (STREAMS * WIDTH) + eps) * scale + offset
        gates = tl.sigmoid(logits)

    if is_input:
        total = tl.zeros((BLOCK,), tl.float32)
        for stream in tl.static_range(STREAMS):
            total += own[stream].to(tl.float32) * (_entry(gates, stream) + mixing_eps if LOGITS > 0 else 1 / STREAMS)
        tl.store(out + token * WIDTH + column, over_rms(total, eps, WIDTH) * gain, inside)
    elif LOGITS > STREAMS:
        cells: tl.tuple = ()
        for cell in tl.static_range(STREAMS * STREAMS):
            cells += (_entry(logits, 2 * STREAMS + cell),)
        matrix = balanced(cells, mixing_eps, STREAMS, ITERATIONS)
        own_shares = 2 * gates  # The shares are in the order of the logits that follow the first set.
        for cell in tl.static_range(STREAMS * STREAMS):
            own_shares = tl.where(logit == 2 * STREAMS + cell, matrix[cell], own_shares)
        targets = shares + token * ((1 + STREAMS) * STREAMS) + logit - STREAMS
        tl.store(targets, own_shares, (logit >= STREAMS) & (logit < LOGITS))
