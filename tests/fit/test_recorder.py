import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import JITFunction

from snugllm import BadInputError, fit
from tests.fit.test_compiler import matmul

MATRIX = torch.empty(2**20, dtype=torch.bfloat16, device="meta")
STAGE = 2 * 128 * 64 * 2


def test_launches_are_recorded_and_not_run():
    untouched, run = torch.ones(2**20, dtype=torch.bfloat16), JITFunction.run
    with fit.record("RTX 4080") as launches:
        for stages in (4, 5):
            matmul[(1,)](untouched, MATRIX, MATRIX, K=1024, BLOCK=128, num_stages=stages, num_warps=8)
    assert [(each.kernel, each.shared_memory, each.fits) for each in launches] == [
        ("matmul", 3 * STAGE, True),
        ("matmul", 4 * STAGE, False),
    ]
    assert untouched.eq(1).all()
    assert JITFunction.run is run


def test_each_configuration_of_an_autotuned_kernel_is_an_entry():
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 100)], key=[])
    @triton.heuristics({"STEP": lambda args: args["BLOCK"] // 2})
    @triton.jit
    def fill(out, BLOCK: tl.constexpr, STEP: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), STEP)

    with fit.record("mi300x") as launches:
        fill[(1,)](MATRIX)
    assert [(each.settings["STEP"], each.fits) for each in launches] == [(32, True), (50, False)]


@pytest.mark.parametrize(("gpu", "cause"), [("t4", "sm_75"), ("ascend-910b", "cannot compile"), ("h10", "h100")])
def test_a_gpu_that_cannot_be_checked_is_refused(gpu, cause):
    with pytest.raises(BadInputError, match=cause), fit.record(gpu):
        pass


@pytest.mark.hub
def test_the_example_finds_both_public_crashes_to_the_byte():
    printed = subprocess.check_output(
        [sys.executable, Path(__file__).parents[2] / "examples/sglang_crashes.py"], text=True
    )
    assert "rtx-4080 needs 147,456 bytes" in printed
    assert "rtx-pro-6000 needs 106,496 bytes" in printed
