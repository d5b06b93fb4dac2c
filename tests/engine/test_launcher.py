"""A launch that skips Triton must start the binary that Triton would choose, with the arguments that it would pass."""

import weakref
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from snugllm.engine.runner.launcher import PlannedLauncher
from snugllm.kernels.launch import Launch
from snugllm.spec.errors import OffPlanError

TILE = {"BLOCK": 64, "num_warps": 1}


@triton.jit
def _add(out, x, count, bias=None, FACTOR: tl.constexpr = 1, BLOCK: tl.constexpr = 16):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = FACTOR * tl.load(x + index, index < count)
    if bias is not None:
        total += tl.load(bias + index, index < count)
    tl.store(out + index, total, index < count)


def adding(x, **more):
    args = {"count": len(x), "x": x, "out": torch.empty_like(x), **more}
    return Launch(_add, grid=lambda tile: (triton.cdiv(len(x), tile["BLOCK"]),), args=args, constants={}, tiles=[TILE])


def launcher_for(*launches):
    planned = {launch.key: SimpleNamespace(tile=TILE) for launch in launches}
    return PlannedLauncher(SimpleNamespace(gpu=None, launches=planned, rank_launches=[planned]))


class Binary:
    def __init__(self):
        self.calls = []

    def __getitem__(self, grid):
        return lambda *args: self.calls.append((grid, *args))


@pytest.fixture
def pretend_triton(monkeypatch):
    """Each launch that reaches Triton gets a binary of its own."""
    monkeypatch.setattr(Launch, "start", lambda launch, tile: Binary())


def test_a_second_launch_passes_every_parameter_in_order(pretend_triton):
    first = adding(torch.ones(64))
    second = adding(torch.ones(128))
    launcher = launcher_for(first)
    launcher(first)
    launcher(second)
    assert launcher.binaries[first.key].calls == [((2, 1, 1), second.args["out"], second.args["x"], 128, None, 1, 64)]


def test_the_launcher_keeps_no_tensor(pretend_triton):
    x = torch.ones(64)
    launcher = launcher_for(adding(x))
    launcher(adding(x))
    kept = weakref.ref(x)
    del x
    assert kept() is None


@pytest.mark.parametrize("part", [slice(1, 65), slice(0, 1), slice(0, 17)], ids=["unaligned", "one", "odd"])
def test_arguments_that_triton_specialises_on_are_not_given_to_another_binary(pretend_triton, part):
    x = torch.ones(128)
    launcher = launcher_for(adding(x))
    launcher(adding(x))
    with pytest.raises(OffPlanError, match="compiled a second time"):
        launcher(adding(x[part]))


@pytest.mark.gpu
def test_on_a_gpu_later_launches_compute_the_same():
    x = torch.arange(256.0, device="cuda")
    launcher = launcher_for(adding(x), adding(x, bias=x))
    for count in (64, 256, 128):
        plain = adding(x[:count])
        biased = adding(x[:count], bias=x)
        launcher(plain)
        launcher(biased)
        assert plain.args["out"].equal(x[:count])
        assert biased.args["out"].equal(2 * x[:count])
    with pytest.raises(OffPlanError, match="compiled a second time"):
        launcher(adding(x[1:65]))
