"""This is the mixture of experts. Ranks take whole experts or a slice of each, and some may live in host memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.experts.route import Route
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.builder import Builder
from snugllm.model.experts.bank import Bank, Banks
from snugllm.model.parts import Block
from snugllm.model.spec import BlockSpec
from snugllm.model.weights.parameters import Stack, Weights
from snugllm.spec.activation import SILU, Activation
from snugllm.spec.placement import Cut, Shard
from snugllm.spec.routing import RouterSpec


@dataclass(frozen=True)
class MoeNames:
    """These name a block's tensors within its layer. Where a tuple has several names, a checkpoint has any one."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    correction: tuple[str, ...] = ("mlp.gate.e_score_correction_bias",)  # of a router that takes sigmoids
    gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # all experts in one tensor
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    expert: str = "mlp.experts.{}"  # or else each has a module of its own, with these three projections
    gate_projection: str = "gate_proj"
    up_projection: str = "up_proj"
    down_projection: str = "down_proj"


class ExpertShare(NamedTuple):
    """One rank has this width of these experts."""

    resident: range
    hosted: range
    width: Cut


@dataclass(frozen=True)
class MoeSpec(BlockSpec):
    experts: int
    width: int
    router: RouterSpec
    names: MoeNames = MoeNames()
    shared: MlpSpec | None = None  # experts that every token uses, side by side
    activation: Activation = SILU

    @property
    def moe(self) -> "MoeSpec":
        return self

    @property
    def chosen(self) -> float:
        """One token takes this share of the experts."""
        return self.router.top_k / self.experts

    def split(self, shard: Shard) -> ExpertShare:
        offload = shard.placement.offload
        resident = offload.gpu_experts if offload else self.experts
        if shard.placement.whole_experts:
            own = shard.cut(self.experts).own
            resident = len(shard.cut(resident))
            width = Cut.of(self.width)
        else:
            width = shard.width(self.width)
            own = range(self.experts if width else 0)
        return ExpertShare(resident=own[:resident], hosted=own[resident:], width=width)

    def build(self, builder: Builder, layer: str) -> "Moe":
        return Moe(builder, layer, self)

    def bank(self, weights: Weights, layer: str, hidden: int, *, in_host: bool) -> Bank | None:
        """Build the experts that a rank has in one memory, if it has any there."""
        share = self.split(weights.shard)
        experts = share.hosted if in_host else share.resident
        if not experts:
            return None
        names = self.names
        expert = f"{layer}.{names.expert}"
        stack = Stack(Cut(self.experts, experts), in_host)
        gate_up = {f"{expert}.{names.gate_projection}": share.width, f"{expert}.{names.up_projection}": share.width}
        down = {f"{expert}.{names.down_projection}": hidden}
        slots = [experts.index(each) if each in experts else -1 for each in range(self.experts)]
        return Bank(
            gate_up=weights.stack(stack, gate_up, hidden, _within(layer, names.gate_up)),
            down=weights.stack(stack, down, share.width, _within(layer, names.down)),
            slot_of=weights.arena.take("tables", (self.experts,), torch.int32).copy_(torch.tensor(slots)),
            activation=self.activation,
        )


def _within(layer: str, names: tuple[str, ...]) -> list[str]:
    return [f"{layer}.{name}" for name in names]


class Moe(Block):
    def __init__(self, builder: Builder, layer: str, spec: MoeSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        self._spec = spec
        self._router = weights.scorer(_within(layer, spec.names.router), spec.experts, hidden, "router")
        self._correction = None
        if spec.router.sigmoid:  # Its values differ by less than 16 bits can tell.
            names = _within(layer, spec.names.correction)
            self._correction = weights.plain(names, (spec.experts,), "bias", torch.float32)
        self._shared = spec.shared.build(builder, layer) if spec.shared else None
        self._resident = spec.bank(weights, layer, hidden, in_host=False)
        self._hosted = spec.bank(weights, layer, hidden, in_host=True)
        builder.banks.append(Banks(resident=self._resident, hosted=self._hosted, top_k=spec.router.top_k))

    def __call__(self, batch: Batch, x: Tensor) -> Tensor | None:
        run = batch.run
        # Logits rounded to 16 bits would often tie, and a tie picks the wrong expert half of the time.
        logits = run(Linear(x, self._router, into=x.new_empty(len(x), self._spec.experts, dtype=torch.float32)))
        routing = run(Route(logits, self._spec.router, self._correction, visible=batch.inputs.visible))

        add_hosted = None
        if self._hosted and batch.host_experts:
            add_hosted = batch.host_experts.start(batch, self._hosted, x, routing)
        total = self._shared(batch, x) if self._shared else None
        if self._resident:
            total = self._resident(run, x, routing, total)
        return add_hosted(total) if add_hosted else total
