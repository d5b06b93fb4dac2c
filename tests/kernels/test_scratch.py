"""What operations declare as their references' scratch, against the CPU allocator's own record."""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from snugllm.kernels.fp8 import FP8
from snugllm.kernels.sampling.sample import Sample, SampleWork, mask_and_bias_width
from snugllm.kernels.sampling.score import SCORE_WIDTH, Score
from tests.support.latent import DEEPSEEK, latent_error
from tests.support.operations import (
    SITU,
    activation,
    attention,
    copy_to_rings,
    embed,
    experts,
    gate_heads,
    latent_rope,
    linear,
    norm,
    residuals,
    rope,
    route,
    sandwich,
    snapshot_rings,
)
from tests.support.recurrent import delta_rule
from tests.support.sparse import choose_keys, index_keys, index_scores
from tests.support.streams import STREAM_CASES


def sample(dtype, rows):
    settings = torch.tensor([1, 9, 0.9, 0, 1, 0, 0, 0.5]).repeat(rows, 1)
    seen = torch.zeros(rows, 5000, dtype=torch.int32)
    masks_and_biases = (torch.arange(rows), torch.zeros(rows, mask_and_bias_width(5000), dtype=torch.int32))
    return Sample(
        torch.randn(rows, 5000), settings, SampleWork(), torch.arange(rows), seen, *masks_and_biases, torch.arange(rows)
    )


CASES = {
    **STREAM_CASES,
    "norm": partial(norm, tokens=64, width=512),
    "activation": partial(activation, tokens=64, width=512),
    "rope": partial(rope, heads=16, kv_heads=2, head_dim=64, qk_norm=True),
    "decode": partial(attention, heads=16, kv_heads=2, head_dim=64, spans=[(3000, 1)]),
    "prefill": partial(attention, heads=16, kv_heads=2, head_dim=64, spans=[(2000, 600)]),
    "rope-gated": partial(rope, heads=16, kv_heads=2, head_dim=64, qk_norm=True, gated=True, zero_centred=True),
    "sandwich": partial(sandwich, width=2816, readers=3, after_experts=True, ends_layer=True),
    "decode-gated": partial(attention, heads=16, kv_heads=2, head_dim=64, spans=[(2, 1)] * 9, gated=True, sinks=True),
    "prefill-sinks": partial(attention, heads=4, kv_heads=2, head_dim=16, spans=[(2000, 300)], sinks=True),
    "gate_heads": partial(gate_heads, heads=16, head_dim=256),
    "copy_to_rings": partial(copy_to_rings, kv_heads=8, head_dim=256),
    "snapshot_rings": partial(snapshot_rings, window=500, spans=[(9, 1, 0), (100, 900, 960)]),
    "route": partial(route, tokens=64, experts=32, top_k=8, renormalise=True),
    "experts": partial(experts, tokens=256, count=2, top_k=2, hidden=1024, width=768),
    "latent-rope": partial(latent_rope, heads=16, rank=512, nope=128, turned=64, interleaved=True, cache_dtype=FP8),
    "route-groups": partial(
        route, tokens=64, experts=32, top_k=2, renormalise=True, scoring="sigmoid", groups=16, top_groups=8
    ),
    "experts-int4": partial(experts, tokens=2, count=2, top_k=2, hidden=1024, width=768, kind="int4"),
    **{
        f"linear-{kind}-{tokens}": partial(linear, tokens=tokens, rows=5000, columns=520, kind=kind)
        for kind in ("plain", "fp8-block", "int4-zeros")
        for tokens in (1, 300)
    },
    **{
        f"linear-{kind}": partial(linear, tokens=1, rows=1500, columns=768, kind=kind)
        for kind in ("nvfp4", "mxfp8", "q5_1", "q8_0", "q2_k", "q6_k", "iq4_xs", "iq1_m")
    },
    **{f"embed-{kind}": partial(embed, tokens=100, rows=50, columns=768, kind=kind) for kind in ("q6_k", "iq2_s")},
    "delta-rule": partial(delta_rule, spans=[(9, 1), (5, 40)], key_dim=64, value_dim=32, by_channel=True),
    "delta-rule-decode": partial(delta_rule, spans=[(9, 1)], key_dim=128, value_dim=128),
    "activation-situ": partial(activation, tokens=64, width=512, function=SITU),
    "experts-situ": partial(experts, tokens=256, count=2, top_k=2, hidden=64, width=768, function=SITU),
    "residuals": partial(residuals, count=9, width=512, tokens=64),
    "index_keys": partial(index_keys, heads=16, width=128, turned=64, interleaved=True),
    "index_scores": partial(index_scores, spans=[(9000, 2)], heads=64, width=128),
    "choose_keys": lambda _: choose_keys([(9000, 2)], top_k=2048),
    "sample": partial(sample, rows=100),
    "score": lambda _: Score(torch.randn(100, 5000), torch.arange(100), torch.empty(100, SCORE_WIDTH)),
}


def run_within_scratch(operation):
    out = operation.output()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        operation.reference(out)
    events = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert 0 < held.max() <= operation.reference_scratch() + torch.get_num_threads() * operation.scratch_per_thread(), (
        operation.case
    )
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_reference_stays_within_its_declared_scratch(case, dtype):
    run_within_scratch(CASES[case](dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)], ids=str)
@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_latent_references_do_too_and_agree_with_the_definition(dtype, tolerance, kind):
    spans = [(900, 1), (40, 3), (0, 17), (700, 150)]
    assert latent_error(run_within_scratch, dtype, 12, DEEPSEEK, spans, kind=kind, chunk_pages=10) < tolerance
