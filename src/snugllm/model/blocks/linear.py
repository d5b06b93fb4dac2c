"""Dense projections."""

from itertools import groupby

import torch
from torch import Tensor

from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.model.weights.parameters import Modules, Weights
from snugllm.spec.placement import Cut


class Projection:
    """One product for all of a checkpoint's `modules` (name: rows) that read the same input and share a format."""

    def __init__(self, weights: Weights, modules: Modules, columns: int | Cut, *, bias: bool = False) -> None:
        bias = bias and Cut.of(columns).own.start == 0  # Ranks that split the columns add up, and one adds the bias.
        runs = [dict(run) for _, run in groupby(modules.items(), key=lambda item: weights.format_of(item[0]))]
        self.matrices = [weights.matrix(run, columns) for run in runs]
        self.biases = [
            weights.joined({f"{name}.bias": rows for name, rows in run.items()}, "bias") if bias else None
            for run in runs
        ]

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        results = [run(Linear(x, matrix, bias)) for matrix, bias in zip(self.matrices, self.biases, strict=True)]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)
