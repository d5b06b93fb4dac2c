"""A bank is some of a block's routed experts, side by side in one memory."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.spec.activation import Activation


@dataclass(frozen=True, eq=False)
class Bank:
    gate_up: Matrix
    down: Matrix
    # This table is on the device, and has -1 for an expert that is elsewhere. Kernels reach experts only through it,
    # so one can move without a new CUDA graph.
    slot_of: Tensor
    activation: Activation

    def __len__(self) -> int:
        return len(self.down.parts[0])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Each of these has the slot as its first dimension."""
        return self.gate_up.parts + self.down.parts

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes

    @property
    def expert_bytes(self) -> int:
        return self.nbytes // len(self)

    @property
    def expert_weights(self) -> int:
        """One expert has this many weights, and so takes as many multiply-adds for each token."""
        return sum(matrix.layout.rows * matrix.layout.columns for matrix in (self.gate_up, self.down))

    def __call__(
        self, run: Run, x: Tensor, routing: Routing, total: Tensor | None, into: Tensor | None = None
    ) -> Tensor:
        """Return `total`, plus these experts' part of the block's result."""
        return run(
            FusedExperts(
                x=x,
                routing=routing,
                slot_of=self.slot_of,
                gate_up=self.gate_up,
                down=self.down,
                shared=total,
                into=into,
                activation=self.activation,
            )
        )


class Banks(NamedTuple):
    """One rank has these of a block's experts."""

    resident: Bank | None  # on the device
    hosted: Bank | None  # in host memory
    top_k: int
