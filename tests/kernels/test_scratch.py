"""What operations declare as their references' scratch, against the CPU allocator's own record."""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from snugllm.kernels.linear import Linear
from snugllm.kernels.sample import Sample, SampleSettings, SampleWork
from tests.support.operations import activation, attention, experts, norm, rope, route


def linear(dtype, tokens):
    return Linear(torch.randn(tokens, 512, dtype=dtype), torch.randn(5000, 512, dtype=dtype))


def sample(dtype, rows):
    settings = SampleSettings(*torch.ones(8, rows, 1).mul(torch.tensor([1, 9, 0.9, 0, 1, 0, 0, 0.5])[:, None, None]))
    seen = torch.zeros(rows, 5000, dtype=torch.int32)
    return Sample(torch.randn(rows, 5000), settings, SampleWork(), torch.arange(rows), seen)


CASES = {
    "norm": partial(norm, tokens=64, width=512),
    "activation": partial(activation, tokens=64, width=512),
    "rope": partial(rope, heads=16, kv_heads=2, head_dim=64, qk_norm=True),
    "decode": partial(attention, heads=16, kv_heads=2, head_dim=64, spans=[(3000, 1)]),
    "prefill": partial(attention, heads=16, kv_heads=2, head_dim=64, spans=[(2000, 600)]),
    "route": partial(route, tokens=64, experts=32, top_k=8, renormalise=True),
    "experts": partial(experts, tokens=256, count=2, top_k=2, hidden=1024, width=768),
    "linear-1": partial(linear, tokens=1),
    "linear-300": partial(linear, tokens=300),
    "sample": partial(sample, rows=100),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_reference_stays_within_its_declared_scratch(case, dtype):
    operation = CASES[case](dtype)
    out = operation.output()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        operation.reference(out)
    events = [event for event in record.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert 0 < held.max() <= operation.reference_scratch()
