"""The feed-forward half of a layer: dense, or a mixture of experts."""

import torch
from torch import Tensor

from snugllm.experts.resident import ResidentExperts
from snugllm.kernels.activation import GatedSilu
from snugllm.kernels.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.kernels.route import Route
from snugllm.layers.linear import Projection
from snugllm.memory.weights import Weights
from snugllm.spec.model import MlpSpec, MoeSpec


class Mlp:
    def __init__(self, weights: Weights, name: str, spec: MlpSpec, hidden: int) -> None:
        inputs = {f"{name}.gate_proj": spec.width, f"{name}.up_proj": spec.width}
        self.gate_up = Projection(weights, inputs, hidden, bias=spec.bias)
        self.down = Projection(weights, {f"{name}.down_proj": hidden}, spec.width, bias=spec.bias)

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        return self.down(run, run(GatedSilu(self.gate_up(run, x))))


class Moe:
    def __init__(self, weights: Weights, layer: str, spec: MoeSpec, hidden: int) -> None:
        self.spec = spec
        names = [f"{layer}.{name}" for name in spec.names.router]
        self.router = weights.scorer(names, spec.experts, hidden, "router")
        # Its values differ by less than 16 bits can tell.
        correction = [f"{layer}.mlp.gate.e_score_correction_bias"]
        self.bias = weights.plain(correction, (spec.experts,), "bias", torch.float32) if spec.router.sigmoid else None
        self.shared = Mlp(weights, f"{layer}.mlp.shared_experts", spec.shared, hidden) if spec.shared else None
        self.experts = ResidentExperts(weights, layer, spec, hidden)

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        # Logits rounded to 16 bits would often tie, and a tie picks the wrong expert half of the time.
        logits = run(Linear(x, self.router, into=x.new_empty(len(x), self.spec.experts, dtype=torch.float32)))
        routing = run(Route(logits, self.spec.router, self.bias))
        return self.experts(run, x, routing, self.shared(run, x) if self.shared else None)
