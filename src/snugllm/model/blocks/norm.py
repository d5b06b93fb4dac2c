"""The residual stream's norm."""

from torch import Tensor

from snugllm.kernels.norm import AddRmsNorm
from snugllm.kernels.operation import Run
from snugllm.model.weights.parameters import Weights
from snugllm.spec.model import ModelSpec


class AddNorm:
    """Adds `scale` times the previous block's output to the residual, and normalises it for the next."""

    def __init__(self, weights: Weights, name: str, model: ModelSpec, scale: float) -> None:
        self.weight = weights.plain([f"{name}.weight"], (model.hidden_size,), "norm")
        self.eps = model.norm_eps
        self.scale = scale

    def __call__(self, run: Run, x: Tensor, residual: Tensor) -> Tensor:
        return run(AddRmsNorm(x, residual, self.weight, self.eps, self.scale))
