"""A family may keep tensors from one layer to a much later one, and the planner must count them."""

from dataclasses import dataclass, replace

import pytest
import torch

from snugllm.model.parts import Block
from snugllm.model.spec import BlockSpec, Sublayer
from snugllm.model.streams.pre_norm import PreNorm, PreNormSpec
from snugllm.planner.buckets import extreme_shapes
from snugllm.planner.peak import PeakMemory
from snugllm.planner.planner import plan_memory
from snugllm.planner.tracer import Tracer
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100
from tests.support.tracing import meta_program, take_step

LAYERS = 38
TOKENS = 2048
PLAIN = spec_of(REAL_WIDTH["qwen3_moe"], num_hidden_layers=LAYERS, vocab_size=2048)
RESIDUAL_BYTES = TOKENS * PLAIN.hidden_size * 2


@dataclass(frozen=True)
class KeepingSpec(PreNormSpec):
    """Every `period` layers the residual is copied, and each copy is added back `lifetime` layers later."""

    period: int = 1
    lifetime: int = 12

    def build(self, builder):
        return Keeping(builder, self)


class Keeping(PreNorm):
    def begin(self, batch, embeddings):
        super().begin(batch, embeddings)
        self._kept = {}

    def read(self, batch, block):
        layer, place = divmod(block, 2)
        if place == 0 and layer - self._spec.lifetime in self._kept:
            self.residual += self._kept.pop(layer - self._spec.lifetime)
        if place == 0 and block < len(self._norms) - 1 and layer % self._spec.period == 0:
            self._kept[layer] = self.residual.clone()
        return super().read(batch, block)

    def end(self):
        super().end()
        del self._kept


@dataclass(frozen=True)
class HoardingSpec(BlockSpec):
    def build(self, builder, layer):
        return Hoarding(builder.shared("hoard", list), is_last=layer == builder.model.layers[-1].name)


class Hoarding(Block):
    """Each of these leaves a tensor for the last, as an indexer leaves its choice."""

    def __init__(self, hoard, is_last):
        self._hoard = hoard
        self._is_last = is_last

    def __call__(self, batch, x):
        self._hoard.append(x.clone())
        if self._is_last:
            self._hoard.clear()
        return torch.empty_like(x)


def with_hoarding(layer):
    return replace(layer, sublayers=(*layer.sublayers, Sublayer("norm", HoardingSpec())))


def planned(model):
    return plan_memory("model", model, Machine(H100, 64 * GIB), Options(max_num_batched_tokens=TOKENS, max_num_seqs=8))


def true_peak(plan):
    """Compute every block of every layer, on the largest steps."""
    program = meta_program(plan.model, plan.limits, plan.target)
    with PeakMemory() as memory:
        bucket = plan.buckets.mixed[-1]
        for shape in extreme_shapes(bucket):
            take_step(program, Tracer(plan.target, keep_launches=False), bucket, shape)
    return memory.peak


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (replace(PLAIN, stream=KeepingSpec(eps=1e-6, period=1, lifetime=12)), 12),
        (replace(PLAIN, stream=KeepingSpec(eps=1e-6, period=12, lifetime=LAYERS)), 4),
        (replace(PLAIN, layers=tuple(map(with_hoarding, PLAIN.layers))), LAYERS - 1),
    ],
    ids=["each-residual-for-12-layers", "every-12th-to-the-end", "by-a-block"],
)
def test_what_outlives_a_layer_is_planned_at_its_true_peak(model, kept):
    plan = planned(model)
    workspace = plan.device.items["workspace"]
    assert workspace == true_peak(plan)
    assert workspace == planned(PLAIN).device.items["workspace"] + kept * RESIDUAL_BYTES


def test_a_plan_depends_on_the_machines_cores_and_not_on_torchs_threads(monkeypatch):
    def workspace(cores):
        model = spec_of(REAL_WIDTH["llama"], vocab_size=256)
        machine = Machine(None, 64 * GIB, cores=cores, has_native=False)
        return plan_memory("model", model, machine, Options()).device.items["workspace"]

    monkeypatch.setattr(torch, "get_num_threads", lambda: pytest.fail("The planner asked torch."))
    assert workspace(cores=64) > workspace(cores=1)
