"""What an expert in host memory costs, on the CPU and over the bus, decides which steps stream the experts."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from snugllm.kernels import native
from snugllm.model.experts.bank import Bank
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.spec import ModelSpec
from snugllm.model.weights.parameters import Weights
from snugllm.spec.machine import Speeds
from snugllm.spec.placement import Offload, Placement, Shard

_SUPPOSED = Speeds(bus=25e9, ram=100e9, arithmetic=0.5e12)  # PCIe 4 by 16, and a desktop's 16 cores
_SUPPOSED_IN_INT8 = replace(_SUPPOSED, arithmetic=1e12)
_THRESHOLDS = [1 << power for power in range(4, 15)]
_ALL_HOSTED = Shard(Placement(offload=Offload(gpu_experts=0, stream_threshold=1, stream_buffer=1)))


class ExpertCosts(NamedTuple):
    """These give the seconds that one expert takes."""

    speeds: Speeds
    chosen: float  # the share of tokens that choose it
    bytes: int
    weights: int

    @property
    def streamed(self) -> float:
        return self.bytes / self.speeds.bus

    def how_many(self, reads: int) -> float:
        """Return how many experts there are, if one token reads this many bytes of them."""
        return reads / self.chosen / self.bytes

    def on_cpu(self, tokens: int) -> float:
        """Return its average over steps of this many tokens."""
        is_read = 1 - (1 - self.chosen) ** tokens
        return is_read * self.bytes / self.speeds.ram + tokens * self.chosen * self.weights / self.speeds.arithmetic

    @property
    def threshold(self) -> int:
        """This is the last power of two at which the CPU is ahead. Real routing is uneven, and costs it more."""
        return max((tokens for tokens in _THRESHOLDS if self.on_cpu(tokens) < self.streamed), default=_THRESHOLDS[0])


def expert_costs(model: ModelSpec, speeds: Speeds) -> ExpertCosts:
    assert model.moe
    bank = _one_expert(model)
    return ExpertCosts(speeds, model.moe.chosen, bytes=bank.expert_bytes, weights=bank.expert_weights)


def supposed_speeds(model: ModelSpec) -> Speeds:
    """Return a desktop's speeds, which stand in for those of a machine that has not been measured."""
    is_int8 = model.moe and native.quantises_activations(_one_expert(model).gate_up.layout, torch_dtype(model.dtype))
    return _SUPPOSED_IN_INT8 if is_int8 else _SUPPOSED


@lru_cache(maxsize=8)
def _one_expert(model: ModelSpec) -> Bank:
    return sample_bank(model, Arena(torch.device("meta")), experts=1)


def sample_bank(model: ModelSpec, arena: Arena, experts: int) -> Bank:
    """Return experts in host memory, with the size and format of the last layer's. Their weights are not loaded."""
    layer, moe = [(layer, block.moe) for layer, block in model.blocks if block.moe][-1]
    weights = Weights(arena, model.dtype, model.quantisation, _ALL_HOSTED)
    bank = replace(moe, experts=experts).bank(weights, layer, model.hidden_size, in_host=True)
    assert bank
    return bank
