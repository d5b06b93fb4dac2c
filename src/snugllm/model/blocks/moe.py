"""This is the mixture of experts. Ranks take whole experts or a slice of each, and some may live in host memory."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.experts.route import Route, Routing
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.batch import Batch
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.builder import Builder
from snugllm.model.experts.bank import Bank, Banks
from snugllm.model.parts import Block
from snugllm.model.spec import BlockSpec
from snugllm.model.weights.parameters import Modules, Stack, Weights
from snugllm.model.weights.sources import Role
from snugllm.spec.activation import SILU, Activation
from snugllm.spec.placement import Cut, Shard
from snugllm.spec.routing import RouterSpec

_GATE_COPIES = 8  # of the shared expert's gate in the router, whose logits cuBLAS wants in aligned rows


@dataclass(frozen=True)
class MoeNames:
    """These name a block's tensors within its layer. Where a tuple has several names, a checkpoint has any one."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    correction: tuple[str, ...] = ("mlp.gate.e_score_correction_bias",)  # of a router that takes no softmax
    hash_table: str | None = None  # of a router that lists each token's experts
    router_bias: tuple[str, ...] = ()  # of a router that adds one to its logits
    expert_scales: tuple[str, ...] = ()  # of a router that multiplies each expert's weight by a number of its own
    gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # all experts in one tensor
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    interleaved: bool = False  # whether those two are in gpt-oss's order: transposed, with gate and up taking turns
    expert: str = "mlp.experts.{}"  # or else each has a module of its own, with these three projections
    gate_projection: str = "gate_proj"
    up_projection: str = "up_proj"
    down_projection: str = "down_proj"


class ExpertShare(NamedTuple):
    """One rank has this width of these experts."""

    resident: range
    hosted: range
    width: Cut

    @property
    def twice(self) -> int:
        """This many are in both memories."""
        return sum(expert in self.hosted for expert in self.resident)


@dataclass(frozen=True)
class MoeSpec(BlockSpec):
    experts: int
    width: int
    router: RouterSpec
    names: MoeNames = MoeNames()
    shared: MlpSpec | None = None  # experts that every token uses, side by side
    activation: Activation = SILU
    shared_gate: str | None = None  # the tensor of one row whose sigmoid scales the shared expert
    bias: bool = False  # whether the routed experts' projections have one
    latent_size: int | None = None  # of the experts' inputs and results, where that is not the hidden size

    def __post_init__(self) -> None:
        assert not self.shared_gate or (self.shared and not self.shared.bias), "a gate needs an expert without a bias"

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
        is_cached = offload and offload.caches_experts and resident < len(own)
        return ExpertShare(resident=own[:resident], hosted=own if is_cached else own[resident:], width=width)

    def build(self, builder: Builder, layer: str) -> "Moe":
        return Moe(builder, layer, self)

    def bank(self, weights: Weights, layer: str, hidden: int, *, in_host: bool) -> Bank | None:
        """Build the experts that a rank has in one memory, if it has any there."""
        share = self.split(weights.shard)
        experts = share.hosted if in_host else share.resident
        if not experts:
            return None
        names = self.names
        hidden = self.latent_size or hidden
        stack = Stack(Cut(self.experts, experts), in_host, names.interleaved)
        gate_up, down = self._projections(layer, share.width, hidden)
        all_gate_up = _within(layer, names.gate_up)
        all_down = _within(layer, names.down)

        slots = [experts.index(each) if each in experts else -1 for each in range(self.experts)]
        holds_shared = not in_host and self._stacks_shared(weights, layer, hidden)
        shared_gate_up = shared_down = None
        if self.shared and holds_shared:
            shared_gate_up, shared_down = self.shared.projections(layer, share.width, hidden)
        if self.shared_gate:
            slots.append(len(experts) if holds_shared else -1)

        # Ranks that slice the experts add up their results, so only the first adds the second bias.
        has_down_bias = self.bias and share.width.own.start == 0
        return Bank(
            gate_up=weights.stack(stack, gate_up, hidden, all_gate_up, last=shared_gate_up),
            down=weights.stack(stack, down, share.width, all_down, last=shared_down),
            slot_of=weights.arena.take("tables", (len(slots),), torch.int32).copy_(torch.tensor(slots)),
            activation=self.activation,
            gate_up_bias=weights.stacked_biases(stack, gate_up, all_gate_up) if self.bias else None,
            down_bias=weights.stacked_biases(stack, down, all_down) if has_down_bias else None,
            holds_shared=holds_shared,
        )

    def _projections(self, layer: str, width: Cut, hidden: int) -> tuple[Modules, Modules]:
        """Return the modules of an expert's two matmuls, with {} for its number."""
        names = self.names
        expert = f"{layer}.{names.expert}"
        gate_up = {f"{expert}.{names.gate_projection}": width, f"{expert}.{names.up_projection}": width}
        return gate_up, {f"{expert}.{names.down_projection}": hidden}

    def _stacks_shared(self, weights: Weights, layer: str, hidden: int) -> bool:
        """Tell whether a gated shared expert is so like the routed ones that their launches can compute it too."""
        shared = self.shared
        if shared is None or self.shared_gate is None or self.bias or shared.activation != self.activation:
            return False
        width = self.split(weights.shard).width
        if weights.shard.width(shared.width) != width:
            return False
        stacks = (self.names.gate_up, self.names.down)
        matmuls = zip(
            self._projections(layer, width, hidden), stacks, shared.projections(layer, width, hidden), strict=True
        )
        return all(
            weights.format_of(module) == weights.format_of_stack(routed, _within(layer, whole))
            for routed, whole, modules in matmuls
            for module in modules
        )


def _within(layer: str, names: tuple[str, ...]) -> list[str]:
    return [f"{layer}.{name}" for name in names]


class Moe(Block):
    def __init__(self, builder: Builder, layer: str, spec: MoeSpec) -> None:
        weights = builder.weights
        hidden = builder.model.hidden_size
        self._router = _Router(weights, layer, spec, hidden, builder.model.vocab_size)
        self._resident = spec.bank(weights, layer, hidden, in_host=False)
        self._hosted = spec.bank(weights, layer, hidden, in_host=True)
        self._is_gated = spec.shared_gate is not None
        self._shared = None
        if spec.shared and not (self._resident and self._resident.holds_shared):
            self._shared = spec.shared.build(builder, layer)
        builder.banks.append(
            Banks(
                resident=self._resident,
                hosted=self._hosted,
                top_k=spec.router.top_k + self._is_gated,
                router=self._router,
                twice=spec.split(weights.shard).twice,
            )
        )

    def __call__(self, batch: Batch, x: Tensor, router_input: Tensor | None = None) -> Tensor | None:
        """The router reads `x` too, unless it is given an input of its own."""
        router_input = x if router_input is None else router_input
        routing = self._router(batch, router_input)
        add_hosted = None
        if self._hosted and batch.host_experts:
            add_hosted = batch.host_experts.start(batch, self._hosted, x, routing, router_input)
        total = None
        if self._shared:
            total = self._shared(batch, x, routing.weights if self._is_gated else None)
        if self._resident:
            total = self._resident(batch.run, x, routing, total)
        return add_hosted(total) if add_hosted else total


class _Router:
    """It chooses each token's experts. The shared expert's gate is one more row of its matrix."""

    def __init__(self, weights: Weights, layer: str, spec: MoeSpec, hidden: int, vocab_size: int) -> None:
        def by_expert(names: tuple[str, ...], role: Role) -> Tensor | None:
            """A correction's values differ by less than 16 bits can tell, and all of these meet float32."""
            return weights.plain(_within(layer, names), (spec.experts,), role, torch.float32) if names else None

        names = _within(layer, spec.names.router)
        if spec.shared_gate:
            gate = f"{layer}.{spec.shared_gate}"
            self._matrices = weights.scorers(names, spec.experts, hidden, last=gate, copies=_GATE_COPIES)
        else:
            self._matrices = [weights.scorer(names, spec.experts, hidden, "router")]
        self._table = None
        if spec.names.hash_table:
            name = f"{layer}.{spec.names.hash_table}"
            self._table = weights.choices(name, (vocab_size, spec.router.top_k), among=spec.experts)
        self._route = partial(
            Route,
            experts_by_token=self._table,
            spec=spec.router,
            bias=by_expert(() if spec.router.is_softmax else spec.names.correction, "bias"),
            logit_bias=by_expert(spec.names.router_bias, "bias"),
            expert_scales=by_expert(spec.names.expert_scales, "norm"),
            gate_columns=sum(matrix.layout.rows for matrix in self._matrices) - spec.experts,
        )

    def __call__(self, batch: Batch, x: Tensor) -> Routing:
        # Logits rounded to 16 bits would often tie, and a tie picks the wrong expert half of the time.
        parts = [
            batch.run(Linear(x, matrix, into=x.new_empty(len(x), matrix.layout.rows, dtype=torch.float32)))
            for matrix in self._matrices
        ]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        token_ids = None if self._table is None else batch.inputs.tokens
        return batch.run(self._route(logits, visible=batch.inputs.in_use, token_ids=token_ids))
