"""Dense layers and experts share this GEMM, `x @ matrix.T`, which takes a matrix in any codec."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.fp8 import hardware_type, quantise_rows, readable
from snugllm.kernels.launch import PIPELINES, Choices, Launcher, Tile, doublings, power_of_two, shrinking
from snugllm.kernels.matmul.left import DEALT, can_go_left, deal, deal_inputs, finished
from snugllm.kernels.target import thread_count
from snugllm.spec.machine import Gpu

_NARROW_MEAN = 6  # Up to so many tokens an expert, few experts overflow a block of 8.


def quantised_type(x: Tensor, layout: Layout, gpu: Gpu) -> torch.dtype | None:
    """Return the fp8 type that `x` goes to, if the GPU and the codec allow one. float32 is chosen for its precision."""
    if layout.codec.suits_fp8_instructions and x.dtype != torch.float32:
        return hardware_type(gpu)
    return None


@dataclass(frozen=True)
class GemmOperands:
    """These are a GEMM's inputs as its kernel takes them. `x` has scales where it goes to fp8 instructions."""

    layout: Layout
    x: Tensor
    x_scales: Tensor | None
    values: Tensor
    scales: Tensor | None
    extras: Tensor | None
    has_narrow_dots: bool  # whether the GPU's matrix instructions take as few as 8 tokens
    on_left: bool  # whether `x` has been dealt, for weights on the left

    @classmethod
    def prepare(cls, x: Tensor, matrix: Matrix, launcher: Launcher, *, mean_tokens: float = 0) -> "GemmOperands":
        """Launch what must come before the GEMM. In a stack of experts, each matrix gets about `mean_tokens`."""
        layout = matrix.layout
        on_left = mean_tokens > _NARROW_MEAN and can_go_left(x, layout, launcher.gpu)
        if on_left:
            x = deal_inputs(x, launcher)
        fp8_type = quantised_type(x, layout, launcher.gpu)
        if fp8_type:
            x, x_scales = quantise_rows(x, layout.group, fp8_type, launcher)
            values = matrix.values.view(fp8_type)
        else:
            x_scales = None
            values = readable(matrix.values, launcher.gpu)
        return cls(layout, x, x_scales, values, matrix.scales, matrix.extras, launcher.gpu.is_nvidia, on_left)

    @property
    def args(self) -> dict[str, Tensor | None]:
        """These are the tensors, by the names of the kernels' parameters."""
        return {
            "x": self.x,
            "x_scales": self.x_scales,
            "values": self.values,
            "scales": self.scales,
            "extras": self.extras,
        }

    @property
    def in_fp8(self) -> bool:
        return self.x_scales is not None

    @property
    def decodes(self) -> bool:
        """Tell whether the kernel turns each weight into the type of `x`."""
        return self.layout.codec.needs_decoding and not self.in_fp8

    def tiles(self, *, tokens: float, widest: int, is_mean: bool = False) -> Iterator[Tile]:
        """Return tiles for `tokens` rows of `x` a matrix. One wider than `widest` would leave the GPU idle.

        Where `tokens` is a mean, as for experts, some matrices get more.
        """
        if self.x.dtype == torch.float32:  # It has no matrix instructions, and a large tile would spill.
            best = _tile(m=16, n=64, k=32, warps=4, stages=2)
        elif self.on_left:
            best = _best_on_left(tokens)
        elif widest <= 32:  # The matrix is so small that only many small programs spread it over the GPU.
            best = _tile(m=16, n=widest, k=256, warps=widest // 8, stages=4)
        elif (
            self.has_narrow_dots
            and self.layout.codec.weights_per_element > 1
            and tokens <= (_NARROW_MEAN if is_mean else 8)
        ):
            best = _tile(m=8, n=64 if self.layout.codec.decodes_cheaply else 32, k=256, warps=2, stages=3)
        elif not self.layout.codec.decodes_cheaply:
            best = self._best_for_costly(tokens=tokens, widest=widest)
        elif tokens <= 32:
            best = self._best_for_few(tokens=tokens, widest=widest, is_mean=is_mean)
        else:
            best = self._best_for_many(tokens=tokens, widest=widest)
        best["BLOCK_K"] = self._depth(best["BLOCK_K"])
        return shrinking(best, BLOCK_N=32, BLOCK_K=self._depth(32), BLOCK_M=16)

    def choices(self) -> Choices:
        depths = sorted({self._depth(k) for k in doublings(32, 256)})
        return {"BLOCK_M": doublings(16, 128), "BLOCK_N": doublings(32, 256), "BLOCK_K": depths, **PIPELINES}

    def _best_for_costly(self, *, tokens: float, widest: int) -> dict[str, int]:
        """Where decoding takes many registers, a thread has fewer weights of each step.

        Two planes meet in shared memory, from where the large matrix instructions read them at no further cost.
        """
        codec = self.layout.codec
        if tokens <= 16 and (not codec.high_bits or widest < 256):
            return _tile(m=16, n=64, k=256, warps=4, stages=3)
        return _tile(m=64, n=min(widest, 256 if codec.codebook is None else 128), k=64, warps=4, stages=3)

    def _best_for_few(self, *, tokens: float, widest: int, is_mean: bool) -> dict[str, int]:
        """Few tokens are bound by reading weights, and need many small programs."""
        if self.layout.codec.weights_per_element > 1:  # A row's piece should fill a cache line.
            if tokens > 16:
                return _tile(m=32, n=min(128, widest), k=128, warps=4, stages=3)
            if widest < 128:
                return _tile(m=16, n=widest, k=256, warps=2, stages=4)
            if self.layout.columns > 256:
                return _tile(m=16, n=128, k=256, warps=4, stages=3)
            return _tile(m=16, n=128, k=128, warps=2, stages=3)
        if tokens <= (8 if is_mean else 16):  # A matrix whose tokens overflow a block is read twice.
            if widest < 128:
                return _tile(m=16, n=widest, k=256, warps=4, stages=4)
            return _tile(m=16, n=128, k=256 if self.in_fp8 else 128, warps=4, stages=3)  # Memory likes 256 bytes best.
        if self.layout.codec.needs_decoding:
            return _tile(m=32, n=min(128, widest), k=128, warps=4, stages=3)
        return _tile(m=64, n=min(128, widest), k=64, warps=4, stages=4)

    def _best_for_many(self, *, tokens: float, widest: int) -> dict[str, int]:
        """Many tokens are bound by arithmetic."""
        layout = self.layout
        k = 128 if self.in_fp8 else 64
        if self.decodes and widest < 128:
            return _tile(m=64, n=widest, k=128, warps=4, stages=4)
        if tokens <= 64 or widest < 256:
            is_deep = widest < 128 or not layout.codec.needs_decoding
            return _tile(m=64, n=min(128, widest), k=k, warps=4, stages=4 if is_deep else 3)
        if not layout.codec.needs_decoding or (self.in_fp8 and layout.groups == 1):
            return _tile(m=128, n=256, k=k, warps=8, stages=4)
        # Programs that decode, or scale each group, wait on that: two must share a multiprocessor.
        if not self.in_fp8:
            return _tile(m=64, n=256, k=k, warps=4, stages=3)
        if layout.columns == 256:  # One step takes the whole row.
            return _tile(m=128, n=64, k=256, warps=8, stages=3)
        return _tile(m=64, n=128, k=k, warps=4, stages=3)

    def _depth(self, wanted: int) -> int:
        """Return the BLOCK_K nearest to `wanted` that suits the matrix."""
        if self.on_left:
            wanted = max(wanted, DEALT.value)
        k = min(wanted, power_of_two(self.layout.columns, least=32))
        if self.in_fp8 and self.layout.columns % k:  # Only whole tiles may hold several groups.
            return min(k, self.layout.group)
        return k


def _best_on_left(tokens: float) -> dict[str, int]:
    """Several programs must share a multiprocessor, so that one decodes while another multiplies."""
    if tokens <= 12:
        return _tile(m=16, n=128, k=128, warps=4, stages=3)
    if tokens <= 24:
        return _tile(m=32, n=128, k=128, warps=4, stages=3)
    return _tile(m=64, n=256, k=64, warps=4, stages=4)


def _tile(*, m: int, n: int, k: int, warps: int, stages: int) -> dict[str, int]:
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


@triton.jit
def gemm_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    token: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    row: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PERIOD: tl.constexpr,
    held: tl.tuple = None,
    begin: int = 0,
    end: tl.tensor = None,
    ON_LEFT: tl.constexpr = False,
    used: tl.tensor = None,
) -> tl.tensor:
    """Return the rows `token` of `x` times the rows `row` of the matrix, in float32. All of them must exist.

    The large matrix instructions take at least 64 rows on the left and few on the right, so few tokens go there.
    Weights that are decoded first need the care of left.py for that. Unless they are ON_LEFT, they go there only for 8
    tokens, which fill the right of the small instructions, and in fewer threads than the large ones need.
    Tokens that are not `used` need not be read.
    Where the rows' scales repeat after a PERIOD, saying so halves the arithmetic that applies them.
    """
    DECODES: tl.constexpr = x_scales is None and LAYOUT.codec.needs_decoding
    IS_NARROW: tl.constexpr = token.shape[0] < 16 and thread_count() < 128
    SWAP: tl.constexpr = (ON_LEFT or IS_NARROW) if DECODES else token.shape[0] < 64 and row.shape[0] >= 64
    if end is None:
        end = LAYOUT.columns
    inputs = x + token.to(tl.int64) * LAYOUT.columns
    total = tl.zeros((row.shape[0], token.shape[0]) if SWAP else (token.shape[0], row.shape[0]), tl.float32)
    if x_scales is None:
        IS_SMALL: tl.constexpr = LAYOUT.codec.decode_small_tile is not None and x.dtype.element_ty == tl.bfloat16
        for first in range(begin, end, BLOCK_K):
            a = load_columns(inputs, first, LAYOUT.columns, BLOCK_K, used)
            if IS_SMALL:
                b = LAYOUT.codec.decode_small_tile(values, scales, extras, row, first, a.dtype, LAYOUT, BLOCK_K)
            else:
                b = LAYOUT.codec.decode_tile(values, scales, extras, row, first, a.dtype, LAYOUT, BLOCK_K)
            total = finished(_dot(a, deal(b), total, SWAP)) if ON_LEFT else _dot(a, b, total, SWAP)
        if IS_SMALL:
            total *= 1 / LAYOUT.codec.tile_unit
    else:
        token_scales = x_scales + token.to(tl.int64) * LAYOUT.groups
        scaled_row = row if PERIOD is None else row.reshape(row.shape[0] // PERIOD, PERIOD).min(axis=0)
        row_scales = scales + scaled_row // LAYOUT.scale_rows
        token_scale = tl.load(token_scales + begin // LAYOUT.group)
        row_scale = tl.load(row_scales + begin // LAYOUT.group * LAYOUT.scale_pitch)
        rows = values + row.to(tl.int64) * LAYOUT.pitch
        PIECE: tl.constexpr = min(BLOCK_K, LAYOUT.group)
        for start in range(begin, end, BLOCK_K):
            for piece in tl.static_range(0, BLOCK_K, PIECE):
                a = load_columns(inputs, start + piece, LAYOUT.columns, PIECE) if held is None else held[piece // PIECE]
                b = load_columns(rows, start + piece, LAYOUT.pitch, PIECE)
                if LAYOUT.groups == 1:
                    total = _dot(a, b, total, SWAP)
                else:  # Triton does not fetch the scales ahead, so this does.
                    group = tl.minimum((start + piece + PIECE) // LAYOUT.group, LAYOUT.groups - 1)
                    next_token_scale = tl.load(token_scales + group)
                    next_row_scale = tl.load(row_scales + group * LAYOUT.scale_pitch)
                    total += _scaled(_dot(a, b, None, SWAP), token_scale, row_scale, SWAP)
                    token_scale = next_token_scale
                    row_scale = next_row_scale
        if LAYOUT.groups == 1:
            total = _scaled(total, token_scale, row_scale, SWAP)
        if values.dtype.element_ty == tl.float8e4b8:
            total *= 2  # Read as e4m3fnuz, a weight's byte has half of its value.
    return tl.trans(total) if SWAP else total


@triton.jit
def hold_rows(x: tl.tensor, token: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Load quantised rows that one step covers, for several calls of `gemm_tile`. Each would wait on the L2 cache."""
    PIECE: tl.constexpr = min(BLOCK_K, LAYOUT.group)
    pieces = tl.tuple([])
    for first in tl.static_range(0, BLOCK_K, PIECE):
        pieces += (load_columns(x + token.to(tl.int64) * LAYOUT.columns, first, LAYOUT.columns, PIECE),)
    return pieces


@triton.jit
def _dot(x: tl.tensor, weights: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    left = weights if SWAP else x
    right = x if SWAP else weights
    return tl.dot(left, tl.trans(right), total, input_precision="ieee")


@triton.jit
def _scaled(total: tl.tensor, by_token: tl.tensor, by_row: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Scale a tile by its tokens' scales and its rows'. `by_row` may hold one period of the latter."""
    ROWS: tl.constexpr = total.shape[0] if SWAP else total.shape[1]
    by_row = by_row[None, :].broadcast_to(ROWS // by_row.shape[0], by_row.shape[0]).reshape(ROWS)
    return total * (by_row[:, None] * by_token[None, :] if SWAP else by_token[:, None] * by_row[None, :])
