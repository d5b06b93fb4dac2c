"""Adding up the ranks' parts of a result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.operation import Operation, torch_backend


@dataclass
class SumOverRanks(Operation[Tensor]):
    """In place, over torch's default process group. That library's own buffers are an allowance in the ledger."""

    part: Tensor

    backends = (torch_backend("work on any device", covers=lambda *_: True),)

    def output(self) -> Tensor:
        return self.part

    def reference(self, out: Tensor) -> None:
        torch.distributed.all_reduce(out)

    def reference_scratch(self) -> int:
        return 0
