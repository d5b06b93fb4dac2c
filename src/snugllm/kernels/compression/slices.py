"""A group that is longer than a page has one key for several pages, and each of them holds a slice of it.

Those are the pages of the *next* group. Requests share a page by the tokens up to its end, so it must not hold what
depends on later ones. Until the next group is complete, the key is read from its slot's recent rows.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import as_bytes
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import take_turn
from snugllm.kernels.recent import RecentRows, find_place, find_rows
from snugllm.spec.step import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


def slice_width(width: int, ratio: int) -> int:
    """Return how many of a key's channels one page holds. A width is first rounded up to a power of two."""
    slices = ratio // PAGE_SIZE
    return power_of_two(width, least=max(16, slices)) // slices


@dataclass
class StoreSlices(Operation[Tensor]):
    """The first token of each page gives it a slice of the key of the group before its own."""

    keys: RecentRows
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for a token that is to store nothing
    into: Tensor  # [pages, slice width], with zeros past a key's end

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        ratio = self.keys.every
        positions = self.keys.places.visible - 1
        for token in ((self.locations >= 0) & (positions % PAGE_SIZE == 0) & (positions >= ratio)).nonzero():
            offset = positions[token] % ratio
            first = int(offset) // PAGE_SIZE * out.shape[1]
            own = self.keys.before(token, ages=offset + 1)[0, first : first + out.shape[1]]
            page = out[int(self.locations[token]) // PAGE_SIZE]
            page.zero_()[: len(own)] = own

    def reference_scratch(self) -> int:
        return self.keys.scratch(2) + 32 * len(self.locations)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        rings, step_rows, places, ratio = self.keys
        _, ring, width = rings.shape
        launcher(
            Launch(
                _store_slices,
                grid=lambda _: (len(self.locations),),
                args={
                    "out": as_bytes(out),
                    "rings": as_bytes(rings),
                    "step_rows": as_bytes(step_rows),
                    **places.args,
                    "locations": self.locations,
                },
                constants={"RING": ring, "WIDTH": width, "RATIO": ratio, "SLICE": out.shape[1]},
                tiles=[{"num_warps": 1}],
            )
        )


@triton.jit(do_not_specialize=["has_prompts"])
def _store_slices(
    out: tl.tensor,
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
    locations: tl.tensor,
    RING: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    SLICE: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    token = tl.program_id(0)
    location = tl.load(locations + token).to(tl.int64)
    place = find_place(token, visible, token_spans, slots, query_starts, has_prompts)
    position = place[1]
    take_turn(launch_pdl)
    if (location >= 0) & (position % _PAGE_SIZE == 0) & (position >= RATIO):
        key = find_rows(rings, step_rows, place, position % RATIO + 1, RING, WIDTH, RATIO)
        channel = position % RATIO // _PAGE_SIZE * SLICE + tl.arange(0, SLICE)
        tl.store(out + location // _PAGE_SIZE * SLICE + tl.arange(0, SLICE), tl.load(key + channel, channel < WIDTH, 0))
