"""Kernels in Triton's interpreter, whose bfloat16 arithmetic is wrong: float16 stands in for it."""

import pytest
import torch

from snugllm.kernels.route import Route
from tests.support.operations import CASES, TestLauncher, assert_agrees

pytestmark = pytest.mark.interpreter

BEST = TestLauncher(lambda launch: next(iter(launch.tiles)))
SMALLEST = TestLauncher(lambda launch: list(launch.tiles)[-1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "launcher"), [(torch.float16, BEST), (torch.float32, SMALLEST)], ids=["best", "smallest"]
)
def test_kernel_agrees_with_its_reference(case, dtype, launcher):
    torch.manual_seed(0)
    assert_agrees(CASES[case](dtype), launcher, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_routing_stays_in_range_when_activations_overflow(poison):
    operation = Route(torch.full((1, 7), poison), top_k=3, renormalise=True)
    routing = operation.output()
    operation.triton(routing, BEST)
    assert routing.experts.tolist() == [[0, 1, 2]]
