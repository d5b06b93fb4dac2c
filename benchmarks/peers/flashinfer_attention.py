"""FlashInfer's wrappers, with each of its two families of kernels for Hopper. Planning is not timed."""

from collections.abc import Callable, Iterator
from functools import partial

import flashinfer
import torch
from attention_cases import HEAD_DIM, KV_HEADS, NOPE, RANK, ROPE, VALUE, Absorbed, Case, Grouped
from contest import Entry
from torch import Tensor

from peers.unpaged import unpaged
from snugllm.spec.step import PAGE_SIZE

Work = Callable[[], Tensor]


def entries(case: Case) -> Iterator[Entry]:
    if case.new > 1:
        yield Entry("FlashInfer", "fa3, unpaged", partial(_ragged, case))
    if isinstance(case, Absorbed | Grouped):
        for backend in ("fa2", "fa3"):
            yield Entry("FlashInfer", backend, partial(_paged if isinstance(case, Grouped) else _latent, case, backend))


def _workspace() -> Tensor:
    return torch.zeros(2**28, dtype=torch.uint8, device="cuda")


def _latent(case: Absorbed, backend: str) -> Work:
    wrapper, table = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend=backend), case.table
    places = (table.query_starts, table.page_starts, table.pages, table.lengths)
    wrapper.plan(*places, case.heads, RANK, ROPE, PAGE_SIZE, False, case.scale, torch.bfloat16, torch.bfloat16)
    return partial(wrapper.run, case.queries, case.rotary, *case.cache.split([RANK, ROPE], 2))


def _paged(case: Grouped, backend: str) -> Work:
    table, settings = case.table, {"sm_scale": case.scale, "q_data_type": torch.bfloat16}
    places = (table.page_starts, table.pages, torch.full_like(table.lengths, PAGE_SIZE))
    sizes = (case.heads, KV_HEADS, HEAD_DIM, PAGE_SIZE)
    if case.new == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True, backend=backend)
        wrapper.plan(*places, *sizes, **settings)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
        wrapper.plan(table.query_starts, *places, *sizes, causal=True, **settings)
    return partial(wrapper.run, case.queries, case.cache)


def _ragged(case: Case) -> Work:
    wrapper, starts = (
        flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa3"),
        case.table.query_starts,
    )
    sizes = (KV_HEADS, HEAD_DIM, HEAD_DIM) if isinstance(case, Grouped) else (case.heads, NOPE + ROPE, VALUE)
    wrapper.plan(starts, starts, case.heads, *sizes, causal=True, sm_scale=case.scale, q_data_type=torch.bfloat16)
    inputs = unpaged(case)
    return lambda: wrapper.run(case.queries, *inputs())
