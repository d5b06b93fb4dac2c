"""Blocks and streams are made of these dense projections."""

from itertools import groupby

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.operation import Run
from snugllm.model.weights.parameters import Modules, Weights, count_rows
from snugllm.spec.placement import Cut


def in_runs(x: Tensor, width: int) -> Tensor:
    """View the last dimension as runs of this width.

    `unflatten` would give a single token another stride, and so a launch of its own.
    """
    return x.unfold(-1, width, width)


class Projection:
    """A projection joins a checkpoint's `modules` that read one input. Neighbours in one format take one matmul."""

    def __init__(self, weights: Weights, modules: Modules, columns: int | Cut, *, bias: bool = False) -> None:
        # Ranks that split the columns add up their results, so only the first adds the bias.
        has_bias = bias and Cut.of(columns).own.start == 0
        self._matrices: list[Matrix] = []
        self._biases: list[Tensor | None] = []
        self._heights: list[list[int]] = []  # of the modules in each matrix
        for _, names in groupby(modules, key=weights.format_of):
            joined = {name: modules[name] for name in names}
            self._matrices.append(weights.matrix(joined, columns))
            self._heights.append([count_rows(rows) for rows in joined.values()])
            biases = {f"{name}.bias": rows for name, rows in joined.items()}
            self._biases.append(weights.joined(biases, "bias") if has_bias else None)

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        results = self._multiply(run, x)
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def by_module(self, run: Run, x: Tensor) -> list[Tensor]:
        """Return each module's result as a view, which saves joining those of different formats."""
        results = zip(self._multiply(run, x), self._heights, strict=True)
        return [view for result, heights in results for view in result.split(heights, dim=1)]

    def _multiply(self, run: Run, x: Tensor) -> list[Tensor]:
        return [run(Linear(x, matrix, bias)) for matrix, bias in zip(self._matrices, self._biases, strict=True)]
