"""Once a step, this counts the keys that each token attends to, where not every earlier token has one."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div


class Reach(NamedTuple):
    """A token attends to some of the complete groups up to its own position, and to a window of single tokens."""

    ratio: int  # the tokens in a group
    most_groups: int
    window: int = 0
    reads_tokens: bool = False  # If so, it reads a group's own tokens, and those of the incomplete group as well.


class KeyCounts(NamedTuple):
    """These int32 tables have an entry for each token, which is 0 for padding."""

    groups: Tensor  # that are complete
    tails: Tensor  # the tokens after those
    keys: Tensor  # that it attends to


@dataclass
class CountKeys(Operation[KeyCounts]):
    visible: Tensor  # [tokens] one more than the position; 0 for padding
    reach: Reach
    into: KeyCounts  # They may be longer.

    def output(self) -> KeyCounts:
        return self.into

    def reference(self, out: KeyCounts) -> None:
        ratio, most_groups, window, reads_tokens = self.reach
        groups, tails, keys = (table[: len(self.visible)] for table in out)
        groups.copy_(self.visible // ratio)
        tails.copy_(self.visible % ratio)
        keys.copy_(groups.clamp(max=most_groups))
        if reads_tokens:
            keys.mul_(ratio).add_(tails)
        keys.add_(self.visible.clamp(max=window))

    def reference_scratch(self) -> int:
        return self.visible.nbytes + 64

    def triton(self, out: KeyCounts, launcher: Launcher) -> None:
        tokens = len(self.visible)
        launcher(
            Launch(
                _count_keys,
                grid=lambda tile: (ceil_div(tokens, tile["BLOCK"]),),
                args={
                    **out._asdict(),
                    "visible": self.visible,
                    "tokens": tokens,
                    **{name: int(value) for name, value in self.reach._asdict().items()},
                },
                constants={},
                tiles=[{"BLOCK": 256, "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["tokens", "ratio", "most_groups", "window", "reads_tokens"])
def _count_keys(
    groups: tl.tensor,
    tails: tl.tensor,
    keys: tl.tensor,
    visible: tl.tensor,
    tokens: int,
    ratio: int,
    most_groups: int,
    window: int,
    reads_tokens: int,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    end = tl.load(visible + token, inside, 0)
    taken = tl.minimum(end // ratio, most_groups)
    taken = tl.where(reads_tokens > 0, taken * ratio + end % ratio, taken)
    tl.store(groups + token, end // ratio, inside)
    tl.store(tails + token, end % ratio, inside)
    tl.store(keys + token, taken + tl.minimum(end, window), inside)
