"""Dense projections."""

from collections.abc import Mapping

from torch import Tensor

from snugllm.kernels.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.memory.weights import Weights


class Projection:
    """One product for all of a checkpoint's `modules` (name: rows) that read the same input."""

    def __init__(self, weights: Weights, modules: Mapping[str, int], columns: int, *, bias: bool) -> None:
        self.matrix = weights.matrix(modules, columns)
        biases = {f"{name}.bias": rows for name, rows in modules.items()}
        self.bias = weights.joined(biases, "bias") if bias else None

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        return run(Linear(x, self.matrix.values, self.bias))
