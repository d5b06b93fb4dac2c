"""A drafter starts from what the model made of each request's last accepted token."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div


@dataclass
class KeepLastAccepted(Operation[Tensor]):
    """Give each span's slot the row of its last token that stays computed. The step has been accepted."""

    x: Tensor  # [tokens, width]
    slots: Tensor  # [rows]
    query_starts: Tensor  # [rows + 1]
    lengths: Tensor  # [rows] with the rejected drafts; 0 for padding
    slot_lengths: Tensor  # [slots] without them
    into: Tensor  # [slots, width]

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        rows = int(self.lengths.count_nonzero())
        slots = self.slots[:rows]
        rejected = self.lengths[:rows] - self.slot_lengths[slots]
        out[slots] = self.x[self.query_starts[1 : rows + 1] - 1 - rejected]

    def reference_scratch(self) -> int:
        return len(self.slots) * (self.x[0].nbytes + 64)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        width = out.shape[1]
        launcher(
            Launch(
                _keep_last_accepted,
                grid=lambda tile: (len(self.slots), ceil_div(width, tile["BLOCK"])),
                args={
                    "kept": out,
                    "x": self.x,
                    "slots": self.slots,
                    "query_starts": self.query_starts,
                    "lengths": self.lengths,
                    "slot_lengths": self.slot_lengths,
                },
                constants={"WIDTH": width},
                tiles=[{"BLOCK": 1024, "num_warps": 4}],
            )
        )


@triton.jit
def _keep_last_accepted(
    kept: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    slot_lengths: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    length = tl.load(lengths + row)
    if length == 0:
        return
    slot = tl.load(slots + row).to(tl.int64)
    rejected = length - tl.load(slot_lengths + slot)
    token = (tl.load(query_starts + row + 1) - 1 - rejected).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(kept + slot * WIDTH + column, tl.load(x + token * WIDTH + column, column < WIDTH), column < WIDTH)
