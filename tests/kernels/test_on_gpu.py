from functools import partial

import pytest
import torch

from snugllm.kernels.linear import CUBLAS, Linear
from snugllm.planner.probe import probe
from snugllm.planner.tiles import choose_tile
from snugllm.spec.options import Options
from snugllm.spec.step import PAGE_SIZE
from tests.support.operations import CASES, TestLauncher, assert_agrees, attention, experts, ints, rope
from tests.support.parity import relative_error

pytestmark = pytest.mark.gpu

REAL_SIZE = {
    "decode-32k": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(32767, 1)]),
    "decode-300-spans": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(i, 1) for i in range(300)]),
    "prefill-2k-on-3k": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(3001, 2000), (2212, 2)]),
    "prefill-256-wide": partial(attention, heads=8, kv_heads=4, head_dim=256, spans=[(100, 600)]),
    **{
        f"experts-{tokens}": partial(experts, tokens=tokens, count=128, top_k=8, hidden=2048, width=768)
        for tokens in (1, 64, 300, 4000)
    },
}


@pytest.fixture
def launcher(shared_memory):
    gpu = probe(Options(shared_memory=shared_memory)).gpu
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield TestLauncher(lambda launch: choose_tile(launch, gpu).tile, gpu.multiprocessors)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_kernel_agrees_with_its_reference(launcher, case, dtype):
    assert_agrees(CASES[case](dtype), launcher, dtype)


@pytest.mark.parametrize("case", REAL_SIZE)
def test_kernel_agrees_at_real_size(launcher, case):
    assert_agrees(REAL_SIZE[case](torch.bfloat16), launcher, torch.bfloat16)


def test_cache_offsets_pass_32_bits(launcher):
    skipped = 2**31 // (2 * PAGE_SIZE * 4 * 128) + 1

    def moved_up(cache):
        large = cache.new_empty(skipped + len(cache), *cache.shape[1:])
        large[skipped:] = cache
        return large

    for spans in ([(100, 1)], [(100, 30)]):
        operation = attention(torch.bfloat16, 32, 4, 128, spans)
        expected = torch.empty_like(operation.into)
        operation.reference(expected)
        operation.cache = moved_up(operation.cache)
        operation.table.pages += skipped
        operation.triton(operation.into, launcher)
        assert relative_error(operation.into, expected) < 1e-2

    write = rope(torch.bfloat16, 32, 4, 128, qk_norm=False)
    write.cache = moved_up(write.cache)
    write.locations = ints([0, 1, 2, 3]) + skipped * PAGE_SIZE
    write.triton(write.output(), launcher)
    assert torch.equal(write.cache[skipped, 1, :4], write.qkv[:, -4:])


def test_product_into_float32_is_not_rounded():
    x, weight = (torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda") for rows in (3, 128))
    out = torch.empty(3, 128, device="cuda")
    CUBLAS.run(Linear(x, weight, into=out), out, None)
    assert relative_error(out, x.double() @ weight.double().T) < 1e-5
