"""The feed-forward half of a layer: dense, or a mixture of experts. A result is one rank's part of the sum."""

import torch
from torch import Tensor

from snugllm.kernels.activation import GatedSilu
from snugllm.kernels.experts.route import Route
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.blocks.batch import Batch
from snugllm.model.blocks.linear import Projection
from snugllm.model.experts.bank import Bank
from snugllm.model.weights.parameters import Weights
from snugllm.spec.model import MlpSpec, MoeSpec


class Mlp:
    def __init__(self, weights: Weights, name: str, spec: MlpSpec, hidden: int) -> None:
        width = weights.shard.width(spec.width)
        inputs = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = Projection(weights, inputs, hidden, bias=spec.bias)
        self.down = Projection(weights, {f"{name}.down_proj": hidden}, width, bias=spec.bias)

    @classmethod
    def of(cls, weights: Weights, name: str, spec: MlpSpec | None, hidden: int) -> "Mlp | None":
        """None if this rank's slice is empty."""
        return cls(weights, name, spec, hidden) if spec and weights.shard.width(spec.width) else None

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        return self.down(batch.run, batch.run(GatedSilu(self.gate_up(batch.run, x))))


class Moe:
    def __init__(self, weights: Weights, layer: str, spec: MoeSpec, hidden: int) -> None:
        self.spec = spec
        names = [f"{layer}.{name}" for name in spec.names.router]
        self.router = weights.scorer(names, spec.experts, hidden, "router")
        # Its values differ by less than 16 bits can tell.
        correction = [f"{layer}.mlp.gate.e_score_correction_bias"]
        self.bias = weights.plain(correction, (spec.experts,), "bias", torch.float32) if spec.router.sigmoid else None
        self.shared = Mlp.of(weights, f"{layer}.mlp.shared_experts", spec.shared, hidden)
        self.resident = Bank.of(weights, layer, spec, hidden, in_host=False)
        self.hosted = Bank.of(weights, layer, spec, hidden, in_host=True)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor | None:
        run = batch.run
        # Logits rounded to 16 bits would often tie, and a tie picks the wrong expert half of the time.
        logits = run(Linear(x, self.router, into=x.new_empty(len(x), self.spec.experts, dtype=torch.float32)))
        routing = run(Route(logits, self.spec.router, self.bias))
        finish = None
        if self.hosted and batch.host:
            finish = batch.host.start(run, batch.shape, self.hosted, x, routing, batch.visible)
        total = self.shared(batch, x) if self.shared else None
        if self.resident:
            total = self.resident(run, x, routing, total)
        return finish(total) if finish else total
