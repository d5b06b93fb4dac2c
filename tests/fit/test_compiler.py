from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from snugllm import fit
from snugllm.kernels.launch import Launch
from snugllm.planner.tiles import choose_tile
from tests.support.gpus import H100, MI300X, RTX_4090


@triton.jit
def matmul(out, a, b, K: tl.constexpr, BLOCK: tl.constexpr):
    rows, depth = tl.arange(0, BLOCK), tl.arange(0, 64)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, 64):
        left = tl.load(a + rows[:, None] * K + k + depth[None, :])
        total = tl.dot(left, tl.load(b + rows[None, :] * K + k + depth[:, None]), total)
    tl.store(out + rows[:, None] * BLOCK + rows[None, :], total)


def measure(gpu, *, offset=0, block=128):
    matrix = torch.empty(2**20, dtype=torch.bfloat16, device="meta")[offset:]
    return fit.measure(matmul, [matrix] * 3, {"K": 1024, "BLOCK": block, "num_stages": 4, "num_warps": 8}, gpu)


def test_the_figure_depends_on_the_architecture():
    stage = 2 * 128 * 64 * 2
    assert measure(H100) == fit.Footprint(4 * stage, 0, None)
    assert measure(RTX_4090) == fit.Footprint(3 * stage, 0, None)


def test_the_figure_depends_on_the_alignment_of_the_arguments():
    assert measure(RTX_4090, offset=1).shared_memory < measure(RTX_4090).shared_memory


def test_a_refusal_gives_the_numbers():
    footprint = measure(replace(H100, shared_memory=101376))
    assert footprint.refusal == "needs 131,072 bytes of shared memory, and the limit is 101,376"


@pytest.mark.parametrize("gpu", [RTX_4090, MI300X], ids=lambda gpu: gpu.arch)
def test_a_tile_that_spills_is_passed_over(gpu):
    """A warp's registers cannot hold a sum of 256 x 256 / 2 numbers."""
    matrix = torch.empty(2**20, dtype=torch.bfloat16, device="meta")
    tiles = [{"BLOCK": block, "num_warps": 2, "num_stages": stages} for block, stages in ((256, 1), (256, 0), (32, 1))]
    args = dict.fromkeys(matmul.arg_names[:3], matrix)
    chosen = choose_tile(Launch(matmul, grid=None, args=args, constants={"K": 1024}, tiles=tiles), gpu)
    assert (chosen.tile, chosen.spills) == (tiles[2], 0)
    assert [(tile, reason.split()[0]) for tile, reason in chosen.passed_over] == [(tiles[0], "spills")]


def test_a_failed_compile_does_not_fit():
    assert "does not compile for sm_90" in measure(H100, block=100).refusal
