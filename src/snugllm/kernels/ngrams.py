"""An n-gram embedding hashes a token with those before it, and adds the rows that it finds to the residual streams."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.norm import rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.kernels.recent import RecentRows, find_place, find_rows
from snugllm.kernels.streams.gated import stream_norm
from snugllm.spec.sizes import ceil_div

_POSITIVE = tl.constexpr(2**63 - 1)  # No published hash has a sign, and none may lead outside the table.
_LEAST_AGREEMENT = tl.constexpr(1e-6)


@dataclass
class HashNgrams(Operation[Tensor]):
    """The result is each token's row of the table for each head, as int32.

    The first heads take two tokens, the next as many take three, and so on. The `boundary` token stands for itself, for
    all that precede it, and for all before a request's first.
    """

    tokens: RecentRows  # int32, with a width of 1
    multipliers: Tensor  # [the longest n-gram] int64, the newest token's first
    starts: Tensor  # [heads + 1] int32: where each head's rows are
    boundary: int

    def output(self) -> Tensor:
        return self.starts.new_empty(len(self.tokens.step_rows), len(self.starts) - 1)

    def reference(self, out: Tensor) -> None:
        ages = torch.arange(len(self.multipliers), device=out.device)
        tokens = self.tokens.before(torch.arange(len(out), device=out.device)[:, None], ages)[..., 0]
        is_cut = (ages >= self.tokens.places.visible[:, None]) | (tokens == self.boundary) & (ages > 0)
        terms = torch.where(is_cut.cumsum(1) > 0, self.boundary, tokens) * self.multipliers
        for age in range(1, len(ages)):
            terms[:, age] ^= terms[:, age - 1]
        hashes = terms[:, 1:].repeat_interleave(out.shape[1] // (len(ages) - 1), dim=1) & _POSITIVE.value
        out.copy_(hashes % self.starts.diff() + self.starts[:-1])

    def reference_scratch(self) -> int:
        count = len(self.tokens.step_rows)
        return self.tokens.scratch(2 * count * len(self.multipliers)) + 48 * count * len(self.starts)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads = out.shape
        launcher(
            Launch(
                _hash_ngrams,
                grid=lambda _: (tokens,),
                args={
                    "out": out,
                    "rings": self.tokens.rings,
                    "step_rows": self.tokens.step_rows,
                    **self.tokens.places.args,
                    "multipliers": self.multipliers,
                    "starts": self.starts,
                    "boundary": self.boundary,
                },
                constants={"RING": self.tokens.rings.shape[1], "LONGEST": len(self.multipliers), "HEADS": heads},
                tiles=[{"BLOCK": power_of_two(heads), "num_warps": 1}],
            )
        )


@triton.jit(do_not_specialize=["has_prompts", "boundary"])
def _hash_ngrams(
    out: tl.tensor,
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
    multipliers: tl.tensor,
    starts: tl.tensor,
    boundary: int,
    RING: tl.constexpr,
    LONGEST: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0)
    place = find_place(token, visible, token_spans, slots, query_starts, has_prompts)
    head = tl.arange(0, BLOCK)
    start = tl.load(starts + head, head < HEADS, 0)
    size = tl.load(starts + head + 1, head < HEADS, 1) - start
    take_turn(launch_pdl)
    hashes = tl.zeros((BLOCK,), tl.int64)
    is_cut = tl.load(visible + token) == 0
    for age in tl.static_range(LONGEST):
        earlier = tl.load(find_rows(rings, step_rows, place, age, RING, 1))
        if age > 0:
            is_cut |= (age > place[1]) | (earlier == boundary)
        term = tl.where(is_cut, boundary, earlier).to(tl.int64) * tl.load(multipliers + age)
        hashes ^= tl.where(age <= 1 + head // (HEADS // (LONGEST - 1)), term, 0)
    tl.store(out + token * HEADS + head, start + (hashes & _POSITIVE) % size, head < HEADS)


class StreamValues(NamedTuple):
    """Both are [tokens, streams * width]."""

    plain: Tensor
    normed: Tensor


@dataclass
class GateValues(Operation[StreamValues]):
    """Each stream takes the value as far as its key agrees with the stream. Both norms are zero-centred."""

    queries: Tensor  # [tokens, streams, width], normalised
    keys: Tensor  # [tokens, streams * width] float32, since a gate's root magnifies any rounding near 0
    values: Tensor  # [tokens, width]
    key_weight: Tensor  # [streams, width]
    value_weight: Tensor  # [streams, width]
    eps: float

    def output(self) -> StreamValues:
        return StreamValues(*(torch.empty_like(self.queries).flatten(1) for _ in StreamValues._fields))

    def reference(self, out: StreamValues) -> None:
        width = self.values.shape[1]
        keys = rms_norm(self.keys.view_as(self.queries), self.key_weight, self.eps, zero_centred=True)
        agreement = keys.mul_(self.queries).sum(-1, keepdim=True) * width**-0.5
        del keys
        gates = (agreement.abs().clamp(min=_LEAST_AGREEMENT.value).sqrt() * agreement.sign()).sigmoid()
        gated = gates * self.values[:, None]
        out.plain.copy_(gated.flatten(1))
        out.normed.copy_(rms_norm(gated, self.value_weight, self.eps, zero_centred=True).flatten(1))

    def reference_scratch(self) -> int:
        return 4 * (4 * self.keys.numel() + 2 * self.key_weight.numel())

    def triton(self, out: StreamValues, launcher: Launcher) -> None:
        tokens, count, width = self.queries.shape
        block = power_of_two(width)
        launcher(
            Launch(
                _gate_values,
                grid=lambda _: (tokens, count),
                args={
                    **out._asdict(),
                    "queries": self.queries,
                    "keys": self.keys,
                    "values": self.values,
                    "key_weight": self.key_weight,
                    "value_weight": self.value_weight,
                    "eps": float(self.eps),
                },
                constants={"STREAMS": count, "WIDTH": width},
                tiles=[{"BLOCK": block, "num_warps": power_of_two(block // 512, most=16)}],
            )
        )


@triton.jit
def _gate_values(
    plain: tl.tensor,
    normed: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_weight: tl.tensor,
    value_weight: tl.tensor,
    eps: float,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one stream of one token."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    channel = tl.program_id(1) * WIDTH + column
    own = token * (STREAMS * WIDTH) + channel
    key_gain = tl.load(key_weight + channel, inside, 0.0)
    value_gain = tl.load(value_weight + channel, inside, 0.0)
    take_turn(launch_pdl)
    key = stream_norm(tl.load(keys + own, inside, 0.0), key_gain, eps, WIDTH)
    agreement = tl.sum(key * tl.load(queries + own, inside, 0.0)) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(agreement), _LEAST_AGREEMENT))
    gate = tl.sigmoid(tl.where(agreement > 0, root, tl.where(agreement < 0, -root, agreement)))
    gated = gate * tl.load(values + token * WIDTH + column, inside, 0.0)
    tl.store(plain + own, gated, inside)
    tl.store(normed + own, stream_norm(gated, value_gain, eps, WIDTH), inside)


@dataclass
class AddConvolved(Operation[Tensor]):
    """It adds the SiLU of a causal, depthwise and dilated convolution of the rows, in place."""

    rows: RecentRows
    taps: Tensor  # [taps, width] float32, the newest last
    dilation: int
    into: Tensor  # [tokens, width]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        tokens = torch.arange(len(out), device=out.device)
        total = torch.zeros_like(out, dtype=torch.float32)
        for index, tap in enumerate(self.taps):
            age = (len(self.taps) - 1 - index) * self.dilation
            rows = self.rows.before(tokens, torch.full_like(tokens, age))
            total.addcmul_(rows.masked_fill_(self.rows.places.visible[:, None] <= age, 0), tap)
            del rows
        out.copy_(torch.nn.functional.silu(total, inplace=True).add_(out))

    def reference_scratch(self) -> int:
        return self.rows.scratch(len(self.into)) + 4 * 2 * self.into.numel()

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, width = out.shape
        launcher(
            Launch(
                _add_convolved,
                grid=lambda tile: (tokens, ceil_div(width, tile["BLOCK"])),
                args={
                    "out": out,
                    "rings": self.rows.rings,
                    "step_rows": self.rows.step_rows,
                    **self.rows.places.args,
                    "taps": self.taps,
                },
                constants={
                    "RING": self.rows.rings.shape[1],
                    "WIDTH": width,
                    "TAPS": len(self.taps),
                    "DILATION": self.dilation,
                },
                tiles=[{"BLOCK": power_of_two(width, most=1024), "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["has_prompts"])
def _add_convolved(
    out: tl.tensor,
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
    taps: tl.tensor,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0)
    place = find_place(token, visible, token_spans, slots, query_starts, has_prompts)
    end = tl.load(visible + token)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    take_turn(launch_pdl)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        age = (TAPS - 1 - tap) * DILATION
        row = tl.load(find_rows(rings, step_rows, place, age, RING, WIDTH) + column, inside & (age < end), 0.0)
        total += row * tl.load(taps + tap * WIDTH + column, inside, 0.0)
    own = out + token.to(tl.int64) * WIDTH + column
    tl.store(own, total * tl.sigmoid(total) + tl.load(own, inside, 0.0), inside)
