"""A bank is some of a block's routed experts, side by side in one memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.codecs.matrix import Matrix
from snugllm.kernels.copy_rows import Mirror
from snugllm.kernels.experts.cpu_worker import Stacks
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.operation import Run
from snugllm.model.memory.arena import Arena
from snugllm.spec.activation import Activation

if TYPE_CHECKING:
    from snugllm.model.batch import Batch


@dataclass(frozen=True, eq=False)
class Bank:
    gate_up: Matrix
    down: Matrix
    # This table is on the device, and has -1 for an expert that is elsewhere. Kernels reach experts only through it,
    # so one can move without a new CUDA graph.
    slot_of: Tensor
    activation: Activation
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    holds_shared: bool = False  # whether the last slot has the shared expert, which is the last in `slot_of` too

    def __len__(self) -> int:
        return len(self.down.parts[0])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Each of these has the slot as its first dimension."""
        biases = (bias for bias in (self.gate_up_bias, self.down_bias) if bias is not None)
        return *self.gate_up.parts, *self.down.parts, *biases

    @property
    def stacks(self) -> Stacks:
        return Stacks(self.gate_up, self.down, self.gate_up_bias, self.down_bias)

    @property
    def routed(self) -> int:
        """This many slots, the first, have routed experts."""
        return len(self) - self.holds_shared

    @property
    def routed_bytes(self) -> int:
        return self.routed * self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) // len(self)

    @property
    def expert_weights(self) -> int:
        """One expert has this many weights, and so takes as many multiply-adds for each token."""
        return sum(matrix.layout.rows * matrix.layout.columns for matrix in (self.gate_up, self.down))

    def over(self, tensors: Sequence[Tensor]) -> "Bank":
        """Return a bank in the same format that has these in place of its `tensors`."""
        remaining = iter(tensors)
        return replace(
            self,
            gate_up=Matrix(self.gate_up.layout, *(next(remaining) for _ in self.gate_up.parts)),
            down=Matrix(self.down.layout, *(next(remaining) for _ in self.down.parts)),
            gate_up_bias=None if self.gate_up_bias is None else next(remaining),
            down_bias=None if self.down_bias is None else next(remaining),
        )

    def mirror(self, hosted: "Bank", arena: Arena) -> Mirror:
        """Return the way by which a kernel copies experts from a bank in RAM to this one."""
        table = arena.take("tables", Mirror.table_shape(len(self.tensors)), torch.int64)
        return Mirror.of(self.tensors, hosted.tensors, table)

    def __call__(
        self, run: Run, x: Tensor, routing: Routing, total: Tensor | None, into: Tensor | None = None
    ) -> Tensor:
        """Return `total`, plus these experts' part of the block's result."""
        return run(
            FusedExperts(
                x=x,
                routing=routing,
                slot_of=self.slot_of,
                shared=total,
                into=into,
                activation=self.activation,
                **self.stacks._asdict(),
            )
        )


class Banks(NamedTuple):
    """One rank has these of a block's experts."""

    resident: Bank | None  # on the device
    hosted: Bank | None  # in host memory, which may have the resident ones too
    top_k: int  # the experts of a token's routing, which may end in the shared one
    router: Callable[["Batch", Tensor], Routing]
    twice: int  # routed experts that are in both banks

    @property
    def repeated_bytes(self) -> int:
        return self.twice * self.hosted.expert_bytes if self.hosted else 0
