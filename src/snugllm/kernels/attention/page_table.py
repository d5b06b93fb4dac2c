"""The page table stays on the device, so that a step brings only its new pages."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation


@dataclass
class ListPages(Operation[Tensor]):
    """Enter each span's new pages in its slot's row of the table, and list all the spans' pages end to end.

    Attention reads that list, in the form that FlashInfer reads too. All the tensors are int32.
    """

    table: Tensor  # [slots, most pages]
    slots: Tensor  # [spans]
    new_starts: Tensor  # [spans + 1] into `new_pages`
    new_pages: Tensor  # the last of each span's pages
    page_starts: Tensor  # [spans + 1] into the list
    into: Tensor

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        new_starts = self.new_starts.tolist()
        page_starts = self.page_starts.tolist()
        for span, slot in enumerate(self.slots.tolist()):
            new = self.new_pages[new_starts[span] : new_starts[span + 1]]
            row = self.table[slot, : page_starts[span + 1] - page_starts[span]]
            row[len(row) - len(new) :] = new
            out[page_starts[span] : page_starts[span + 1]] = row

    def reference_scratch(self) -> int:
        return 0

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        launcher(
            Launch(
                _list_pages,
                grid=lambda _: (len(self.slots),),
                args={
                    "listed": out,
                    "table": self.table,
                    "slots": self.slots,
                    "new_starts": self.new_starts,
                    "new_pages": self.new_pages,
                    "page_starts": self.page_starts,
                    "most_pages": self.table.shape[1],
                },
                constants={},
                tiles=[{"BLOCK": 2048, "num_warps": 8}],
            )
        )


@triton.jit(do_not_specialize=["most_pages"])
def _list_pages(
    listed: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    new_starts: tl.tensor,
    new_pages: tl.tensor,
    page_starts: tl.tensor,
    most_pages: int,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one span."""
    span = tl.program_id(0)
    row = table + tl.load(slots + span).to(tl.int64) * most_pages
    first_listed = tl.load(page_starts + span)
    first_new = tl.load(new_starts + span)
    count = tl.load(page_starts + span + 1) - first_listed
    known = count - (tl.load(new_starts + span + 1) - first_new)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        is_new = (index >= known) & (index < count)
        new = tl.load(new_pages + first_new + index - known, is_new, 0)
        old = tl.load(row + index, index < known, 0)
        tl.store(row + index, new, is_new)
        tl.store(listed + first_listed + index, tl.where(is_new, new, old), index < count)
