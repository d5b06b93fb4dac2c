"""Kernels convert the 8-bit float e4m3 with these functions, on GPUs that have it and on those that do not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.overlap import take_turn
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import ceil_div

FP8 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)


def hardware_type(gpu: Gpu) -> torch.dtype | None:
    """Return the type that the GPU's fp8 matrix instructions take."""
    return {"e4m3fn": FP8, "e4m3fnuz": torch.float8_e4m3fnuz, None: None}[gpu.fp8]


def as_bytes(tensor: Tensor) -> Tensor:
    """View an fp8 tensor as bytes, which `widen` and `narrow` convert on any GPU. Any other stays as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def readable(tensor: Tensor, gpu: Gpu) -> Tensor:
    """View an fp8 tensor as bytes unless the GPU converts it, since a kernel then cannot even name the type."""
    return tensor if gpu.fp8 == "e4m3fn" else as_bytes(tensor)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)`, where a value too large for fp8 becomes its largest, and not NaN."""
    if dtype == FP8:
        x = x.clamp(-_LARGEST.value, _LARGEST.value)
    return x.to(dtype)


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert floats to `dtype`. The caller knows them to be floats, so bytes are fp8 that `as_bytes` has viewed.

    A byte's fields, moved to their places in a float16, give exactly 1/256 of its value.
    """
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        stored = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return stored.to(dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert float32 as `saturated` does. A `dtype` of bytes is fp8 that `as_bytes` has viewed."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), _LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # ties to even, then the exponent's bias
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # At 2**14, float32 counts in steps of 2**-9.
        x = tl.where(size < 0.015625, subnormal, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)
    return x.to(dtype)


def quantise_rows(x: Tensor, group: int, dtype: torch.dtype, launcher: Launcher) -> tuple[Tensor, Tensor]:
    """Return `x` in fp8, and a float32 scale for each `group` columns of each row."""
    rows, columns = x.shape
    groups = ceil_div(columns, group)
    block = power_of_two(min(group, columns))
    warps = power_of_two(block // 1024, least=4, most=16)
    out = torch.empty_like(x, dtype=dtype)
    scales = x.new_empty(rows, groups, dtype=torch.float32)
    launcher(
        Launch(
            _quantise_rows,
            grid=lambda tile: (ceil_div(rows * groups, tile["BLOCK_GROUPS"]),),
            args={"out": out, "scales": scales, "x": x, "rows": rows},
            constants={"COLUMNS": columns, "GROUPS": groups, "LARGEST": torch.finfo(dtype).max},
            tiles=[{"BLOCK_GROUPS": max(1, 2048 // block), "BLOCK": block, "num_warps": warps}],
        )
    )
    return out, scales


@triton.jit(do_not_specialize=["rows"])
def _quantise_rows(
    out: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    rows: int,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes a run of groups, which may cross rows."""
    group = tl.program_id(0) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    row = group[:, None] // GROUPS
    column = group[:, None] % GROUPS * BLOCK + tl.arange(0, BLOCK)[None, :]
    offsets = row.to(tl.int64) * COLUMNS + column
    inside = (row < rows) & (column < COLUMNS)
    take_turn(launch_pdl)
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-20) / LARGEST
    scaled = tl.clamp(values * (1 / scale)[:, None], -LARGEST, LARGEST)
    tl.store(out + offsets, scaled.to(out.dtype.element_ty), inside)
    tl.store(scales + group, scale, group < rows * GROUPS)
