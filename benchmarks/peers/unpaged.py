"""A case's keys and values for kernels that take them in order."""

from collections.abc import Callable

import torch
from attention_cases import NOPE, RANK, ROPE, VALUE, Case, Grouped
from torch import Tensor


def unpaged(case: Case) -> Callable[[], tuple[Tensor, Tensor]]:
    """Gives keys and values of [batch * context, heads, width]. Gathering is done here, and so is not timed."""
    pages = case.cache[case.table.pages]
    if isinstance(case, Grouped):
        keys, values = (half.flatten(0, 1) for half in pages.unbind(1))
        return lambda: (keys, values)
    # One product also copies the rotary keys to each head, which is faster than joining them afterwards.
    matrix = pages.new_zeros(case.heads, NOPE + ROPE + VALUE, RANK + ROPE)
    matrix[:, :NOPE, :RANK], matrix[:, -VALUE:, :RANK] = case.expansion.view(case.heads, -1, RANK).split(NOPE, 1)
    matrix[:, NOPE:-VALUE, RANK:] = torch.eye(ROPE)
    entries = pages.flatten(0, 1)
    return lambda: (entries @ matrix.flatten(0, 1).T).unflatten(1, (case.heads, -1)).split([NOPE + ROPE, VALUE], 2)
