"""Windows, the page table and the norm across heads: by their references, in Triton's interpreter and on a GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from snugllm.kernels.attention.page_table import ListPages
from snugllm.kernels.attention.qk_norm import NormAcrossHeads, SumSquares
from snugllm.kernels.fp8 import FP8
from snugllm.spec.step import PAGE_SIZE
from tests.kernels.test_scratch import run_within_scratch
from tests.support.batches import ints
from tests.support.gpus import H100
from tests.support.grouped import window_error
from tests.support.latent import by_reference
from tests.support.operations import SNAPSHOTS, TOLERANCE, TestLauncher, assert_agrees, planned_launcher, snapshot_rings

# Each has heads, KV heads, their width, the window, and the cached and new tokens of each span.
WINDOWS = {
    "decodes": (4, 2, 24, 37, [(0, 1), (20, 1), (36, 1), (37, 1), (500, 1)]),
    "mixed": (6, 2, 24, 21, [(50, 1), (3, 2), (20, 5), (0, 21), (0, 22), (95, 150)]),
    "whole-pages": (1, 1, 16, 64, [(64, 3), (10, 54), (200, 200)]),
    "one-key": (2, 1, 16, 1, [(5, 1), (0, 3), (7, 40)]),
}
LARGE_WINDOWS = {
    "gpt-oss": (64, 8, 64, 128, [(i * 37, 1) for i in range(40)] + [(1000, 17), (0, 3000)]),
    "mixtral": (32, 8, 128, 4096, [(100, 1), (9000, 1), (4090, 30), (7000, 2500)]),
    "wide": (8, 4, 256, 1024, [(2000, 1), (900, 600)]),
}


def list_pages(_dtype):
    """The spans bring all of their pages, one of them, and none as padding does."""
    return ListPages(
        table=torch.randint(999, (3, 2100), dtype=torch.int32),
        slots=ints([2, 0, 1, 0]),
        new_starts=ints([0, 2060, 2061, 2063, 2063]),
        new_pages=torch.randint(999, (2063,), dtype=torch.int32),
        page_starts=ints([0, 2060, 4150, 4155, 4155]),
        into=torch.zeros(4200, dtype=torch.int32),
    )


def sum_squares(dtype, counts_keys):
    return SumSquares(torch.randn(3, 120 + 2 * 40, dtype=dtype), query_width=120, key_width=40, counts_keys=counts_keys)


def norm_across_heads(dtype, ranks):
    qkv = torch.randn(3, 120 + 2 * 40, dtype=dtype)
    sums = 300 * torch.rand(3, 2) if ranks > 1 else None
    operation = NormAcrossHeads(qkv, torch.randn(160, dtype=dtype), 120, 120 * ranks, 40 * ranks, eps=0.1, sums=sums)
    operation.into = qkv  # It works in place, so the check must not blank its output first.
    return operation


CASES = {
    "list-pages": list_pages,
    "sum-squares": partial(sum_squares, counts_keys=True),
    "sum-squares-of-a-repeated-kv-head": partial(sum_squares, counts_keys=False),
    "norm-across-heads": partial(norm_across_heads, ranks=1),
    "norm-across-ranks": partial(norm_across_heads, ranks=3),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def interpreted(tile):
    return TestLauncher(lambda launch: list(launch.tiles)[tile], replace(H100, multiprocessors=8))


@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["float32", "fp8"])
@pytest.mark.parametrize("case", WINDOWS)
def test_a_windows_references_agree_with_its_definition(case, cache_dtype):
    assert window_error(by_reference, torch.float32, *WINDOWS[case], cache_dtype) < 1e-5


@pytest.mark.parametrize("case", WINDOWS)
def test_a_windows_references_count_each_sink_once(case):
    assert window_error(by_reference, torch.float32, *WINDOWS[case], sinks=True) < 1e-5


@pytest.mark.parametrize("window", [21, 32])
def test_a_snapshot_holds_the_last_keys_before_its_position(window):
    """Here a key and a value are their own position, and what the snapshots held before is -1."""
    operation = snapshot_rings(torch.float32, window, SNAPSHOTS, kv_heads=1, head_dim=1)
    table = operation.table
    for span, (cached, new, _) in enumerate(SNAPSHOTS):
        old = torch.arange(max(0, cached - window), cached)
        tokens = table.query_starts[span] + torch.arange(new)
        ring_pages = table.page_starts[span] + old % window // PAGE_SIZE
        operation.rings[ring_pages, :, old % window % PAGE_SIZE] = old.float().view(-1, 1, 1, 1)
        operation.step_cache[tokens // PAGE_SIZE, :, tokens % PAGE_SIZE] = cached + torch.arange(new).float().view(
            -1, 1, 1, 1
        )
    operation.reference(operation.into.fill_(-1))

    expected = torch.full((len(SNAPSHOTS), 2 * PAGE_SIZE), -1.0)
    for row, (_, _, length) in zip(operation.snapshot_rows, SNAPSHOTS, strict=True):
        for position in range(length):
            expected[row, position % window] = position
    for side in operation.into.unbind(1):
        assert torch.equal(side.reshape(expected.shape), expected)


def test_references_stay_within_their_declared_scratch():
    assert window_error(run_within_scratch, torch.bfloat16, 16, 2, 64, 700, [(3000, 1), (2000, 600)]) < 1e-2
    run_within_scratch(sum_squares(torch.bfloat16, counts_keys=True))
    run_within_scratch(norm_across_heads(torch.bfloat16, ranks=1))


@pytest.mark.interpreter
@pytest.mark.parametrize(("dtype", "tile"), [(torch.float16, 0), (torch.float32, -1)], ids=["best", "smallest"])
@pytest.mark.parametrize("case", WINDOWS)
def test_a_windows_kernels_agree_with_its_definition(case, dtype, tile):
    assert window_error(interpreted(tile).run, dtype, *WINDOWS[case]) < TOLERANCE[dtype]


@pytest.mark.interpreter
def test_a_windows_kernels_count_each_sink_once():
    assert window_error(interpreted(0).run, torch.float16, *WINDOWS["mixed"], sinks=True) < TOLERANCE[torch.float16]


@pytest.mark.interpreter
@pytest.mark.parametrize("case", CASES)
def test_kernel_agrees_with_its_reference(case):
    assert_agrees(CASES[case](torch.float16), interpreted(0), torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["mixed", "gpt-oss"])
def test_on_a_gpu_a_window_counts_each_sink_once(case, shared_memory):
    with torch.device("cuda"):
        run = planned_launcher(shared_memory).run
        assert window_error(run, torch.bfloat16, *(WINDOWS | LARGE_WINDOWS)[case], sinks=True) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("case", WINDOWS | LARGE_WINDOWS)
def test_on_a_gpu_a_window_agrees_with_its_definition(case, cache_dtype, shared_memory):
    with torch.device("cuda"):
        run = planned_launcher(shared_memory).run
        assert window_error(run, torch.bfloat16, *(WINDOWS | LARGE_WINDOWS)[case], cache_dtype) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_kernel_agrees_with_its_reference(case):
    with torch.device("cuda"):
        assert_agrees(CASES[case](torch.bfloat16), planned_launcher(), torch.bfloat16)
