from dataclasses import replace
from functools import partial

import pytest
import torch

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.fp8 import FP8
from snugllm.kernels.matmul.linear import CUBLAS, Linear
from snugllm.spec.step import PAGE_SIZE
from tests.support.batches import ints
from tests.support.latent import DEEPSEEK, latent_error
from tests.support.matrices import BLOCK_KINDS
from tests.support.operations import (
    BLOCK_CASES,
    CASES,
    CUT,
    FP8_ACTIVATIONS,
    SITU,
    UNCUT,
    assert_agrees,
    attention,
    experts,
    latent_rope,
    linear,
    planned_launcher,
    rope,
    sample,
)
from tests.support.parity import relative_error
from tests.support.sparse import index_scores

pytestmark = pytest.mark.gpu

_INDEXED = [(131071, 1), (7, 1), (2000, 101), (30000, 18)]
REAL_SIZE = {
    "decode-32k": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(32767, 1)]),
    "decode-300-spans": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(i, 1) for i in range(300)]),
    "prefill-2k-on-3k": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(3001, 2000), (2212, 2)]),
    **{
        f"{phase}-{name}": partial(attention, spans=spans, **heads)
        for phase, spans in {
            "decode": [(9000, 1)],
            "decodes": [(99 * i, 1) for i in range(40)],
            "prefill": [(1100, 900)],
        }.items()
        for name, heads in {
            "sinks": {"heads": 64, "kv_heads": 8, "head_dim": 64, "sinks": True},
            "gated": {"heads": 16, "kv_heads": 2, "head_dim": 256, "gated": True},
            "512-wide": {"heads": 16, "kv_heads": 2, "head_dim": 512},
        }.items()
    },
    "prefill-256-wide": partial(attention, heads=8, kv_heads=4, head_dim=256, spans=[(100, 600)]),
    **{
        f"experts-{tokens}": partial(experts, tokens=tokens, count=128, top_k=8, hidden=2048, width=768)
        for tokens in (1, 4, 64, 300, 4000)
    },
    "decode-uneven": partial(attention, heads=32, kv_heads=4, head_dim=128, spans=[(99, 1)] * 40 + [(30000, 1)]),
    **{
        f"experts-short-rows-fp8-{tokens}": partial(
            experts, tokens=tokens, count=64, top_k=8, hidden=7168, width=256, kind="fp8-block"
        )
        for tokens in (16, 256, 1100)
    },
    "linear-decoded-in-runs": partial(linear, tokens=300, rows=5000, columns=7168, kind="int4"),
    "linear-router": partial(linear, tokens=100, rows=384, columns=7168, kind="plain", bias=False),
    **{
        f"experts-gpt-oss-{tokens}": partial(
            experts, tokens=tokens, count=16, top_k=4, hidden=2880, width=2880, kind="mxfp4", bias=True
        )
        for tokens in (1, 8, 30, 60, 1100)
    },
    **{
        f"experts-kimi-k3-{tokens}": partial(
            experts, tokens=tokens, count=20, top_k=16, hidden=3584, width=3072, kind="mxfp4", function=SITU
        )
        for tokens in (1, 5, 300)
    },
    **{
        f"index_scores-{heads}-{share_keys}-{name}": partial(
            index_scores, spans=_INDEXED, heads=heads, width=128, top_k=2048, share_keys=share_keys, cache_dtype=cache
        )
        for heads in (32, 64)
        for share_keys in (False, True)
        for name, cache in (("bf16", None), ("fp8", FP8))
    },
    "experts-int4-8": partial(experts, tokens=8, count=128, top_k=8, hidden=2048, width=768, kind="int4"),
    "sample": partial(sample, vocab=151936, rows=CUT + UNCUT, work={}),
    "decode-fp8": partial(attention, heads=96, kv_heads=8, head_dim=128, spans=[(9000, 1)], cache_dtype=FP8),
    "prefill-fp8": partial(attention, heads=96, kv_heads=8, head_dim=128, spans=[(900, 600)], cache_dtype=FP8),
    **{  # The width is 21.5 tiles of 64.
        f"experts-{kind}-{tokens}": partial(
            experts, tokens=tokens, count=48, top_k=6, hidden=2048, width=1376, kind=kind
        )
        for kind in ("fp8-block", "fp8-channel", "int4", "int4-zeros")
        for tokens in (1, 16, 300, 1100)
    },
    **{
        f"linear-{kind}-{tokens}": partial(linear, tokens=tokens, rows=576, columns=7168, kind=kind)
        for kind in ("plain", "fp8-block", "fp8-channel", "int4", "int4-zeros")
        for tokens in (1, 4, 50, 1100)
    },
    **{
        f"linear-{kind}-{tokens}": partial(linear, tokens=tokens, rows=576, columns=7168, kind=kind)
        for kind in BLOCK_KINDS
        for tokens in (1, 50)
    },
    **{
        f"experts-{kind}-{tokens}": partial(
            experts, tokens=tokens, count=48, top_k=6, hidden=2048, width=768, kind=kind
        )
        for kind in ("mxfp4", "nvfp4", "mxfp8", "q4_k", "q6_k", "iq4_xs", "iq2_s")
        for tokens in (1, 16, 200, 1100)
    },
}


@pytest.fixture
def launcher(shared_memory):
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield planned_launcher(shared_memory)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_kernel_agrees_with_its_reference(launcher, case, dtype):
    assert_agrees(CASES[case](dtype), launcher, dtype)


@pytest.mark.parametrize("case", BLOCK_CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernel_agrees_on_a_matrix_in_blocks(launcher, case, dtype):
    assert_agrees(BLOCK_CASES[case](dtype), launcher, dtype)


@pytest.mark.parametrize("case", REAL_SIZE)
def test_kernel_agrees_at_real_size(launcher, case):
    assert_agrees(REAL_SIZE[case](torch.bfloat16), launcher, torch.bfloat16)


@pytest.mark.parametrize("case", [case for case in REAL_SIZE if "fp8" in case])
def test_fp8_as_ampere_decodes_it(launcher, case):
    launcher.gpu = replace(launcher.gpu, arch="sm_80")  # Tiles are still fitted to the real card.
    assert_agrees(REAL_SIZE[case](torch.bfloat16), launcher, torch.bfloat16)
    assert not launcher.quantised_activations


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("heads", [1, 6, 8, 12, 20, 32, 128])
def test_latent_attention_agrees_with_its_definition(launcher, heads, cache_dtype):
    spans = [(2212, 1), (0, 1), (30000 // heads, 1), (2212, 5), (0, 300), (2212, 700)]
    error = latent_error(launcher.run, torch.bfloat16, heads, DEEPSEEK, spans, cache_dtype=cache_dtype, chunk_pages=64)
    assert error < 1e-2


@pytest.mark.parametrize("kind", ["plain", "fp8-block", "int4"])
def test_latent_attention_with_wide_heads_and_many_short_spans(launcher, kind):
    spans = [(i, 16) for i in range(20)] + [(500, 200)]
    error = latent_error(launcher.run, torch.bfloat16, 20, (512, 192, 64, 256), spans, kind=kind, chunk_pages=16)
    assert error < (FP8_ACTIVATIONS if launcher.quantised_activations else 1e-2)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8], ids=str)
def test_latent_cache_offsets_pass_32_bits(launcher, cache_dtype):
    skipped = 2**31 // (PAGE_SIZE * 576) + 1
    spans = [(2212, 1), (100, 30)]
    assert (
        latent_error(launcher.run, torch.bfloat16, 12, DEEPSEEK, spans, cache_dtype=cache_dtype, skipped=skipped) < 1e-2
    )

    write = latent_rope(torch.bfloat16, 12, 512, 128, 64, interleaved=True, cache_dtype=cache_dtype)
    write.locations = ints([0, 1, 2, 3])
    launcher.run(write)
    far = replace(
        write, cache=write.cache.new_empty(skipped + 1, PAGE_SIZE, 576), locations=write.locations + skipped * PAGE_SIZE
    )
    launcher.run(far)
    assert torch.equal(far.cache[skipped, :4].float(), write.cache[0, :4].float())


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
    CUBLAS.run(Linear(x, Matrix.plain(weight), into=out), out, None)
    assert relative_error(out, x.double() @ weight.double().T) < 1e-5
