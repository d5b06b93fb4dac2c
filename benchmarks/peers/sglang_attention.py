"""SGLang's Triton attention, on a cache in its own layout. Decode tries each number of splits that could win."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from attention_cases import RANK, Absorbed, Case
from contest import Entry
from sglang.kernels.jit.utils import is_arch_support_pdl
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from torch import Tensor

from peers.unpaged import unpaged
from snugllm.spec.step import PAGE_SIZE


def entries(case: Case) -> Iterator[Entry]:
    if case.new > 1:
        yield Entry("SGLang", "Triton, unpaged", partial(_extend, case))
        return
    for splits in (1 << power for power in range(9) if 16 <= case.batch << power <= 1024):
        yield Entry("SGLang", f"Triton, {splits} splits", partial(_decode, case, splits))


def _decode(case: Case, splits: int) -> Callable[[], Tensor]:
    if latent := isinstance(case, Absorbed):
        queries, keys = torch.cat([case.queries, case.rotary], 2), case.cache.flatten(0, 1)[:, None]
        values = keys[..., :RANK]
    else:
        queries, (keys, values) = case.queries, (half.flatten(0, 1) for half in case.cache.unbind(1))
    table, out = case.table, torch.empty_like(case.queries)
    slots = table.pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device="cuda")
    partials = out.new_empty(case.batch, case.heads, splits, out.shape[2], dtype=torch.float32)
    scratch = (partials, partials.new_empty(partials.shape[:3]), torch.full_like(table.lengths, splits), splits)
    inputs = (queries, keys, values, out, table.page_starts * PAGE_SIZE, slots.flatten(), *scratch)

    def work() -> Tensor:
        decode_attention_fwd(*inputs, case.scale, 1.0, 1.0, has_mla=latent, use_pdl=is_arch_support_pdl())
        return out

    return work


def _extend(case: Case) -> Callable[[], Tensor]:
    inputs, starts = unpaged(case), case.table.query_starts
    no_prefix = (torch.zeros_like(starts), starts.long())

    def work() -> Tensor:
        keys, values = inputs()
        out = values.new_empty(len(values), case.heads, values.shape[2])
        tensors = (case.queries, keys, values, out, keys, values, starts, *no_prefix)
        extend_attention_fwd(*tensors, None, True, None, case.new, 1.0, 1.0, case.scale)
        return out

    return work
