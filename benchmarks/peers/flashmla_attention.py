"""These are FlashMLA's sparse kernels, as vLLM ships them. They take heads in 64s, so fewer are padded to that."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from contest import Entry
from torch import Tensor
from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

from snugllm.kernels.attention.absorbed import AbsorbedAttention

_HEADS = 64
_PAGE_SIZE = 64
_SCALES = 4  # of a token's latent in fp8


def entries(operation: AbsorbedAttention, phase: str) -> Iterator[Entry]:
    """Its kernel for prompts reads a 16-bit cache, and its kernel for decodes an fp8 one."""
    if operation.cache.dtype == torch.bfloat16:
        yield Entry("FlashMLA", "prefill kernel", partial(_prefill, operation))
    elif phase == "decode":
        yield Entry("FlashMLA", "decode kernel", partial(_decode, operation))


def _queries(operation: AbsorbedAttention) -> Tensor:
    queries = torch.cat([operation.queries, operation.rotary], dim=2)
    return torch.nn.functional.pad(queries, (0, 0, 0, -queries.shape[1] % _HEADS))


def _prefill(operation: AbsorbedAttention) -> Callable[[], Tensor]:
    tokens, heads, _ = operation.queries.shape
    queries = _queries(operation)
    chosen = operation.pages.view(tokens, 1, -1)
    return lambda: flash_mla_sparse_fwd(queries, operation.cache, chosen, operation.scale)[0][:, :heads]


def _decode(operation: AbsorbedAttention) -> Callable[[], Tensor]:
    """An entry of its cache has the latent in fp8, its scales, and then the rotary key in bfloat16."""
    tokens, heads, rank = operation.queries.shape
    entries = operation.cache[:, 0]
    parts = [entries[:, :rank], torch.ones(len(entries), _SCALES, device="cuda"), entries[:, rank:].bfloat16()]
    cache = torch.cat([part.view(torch.uint8) for part in parts], dim=1).view(
        len(entries) // _PAGE_SIZE, _PAGE_SIZE, 1, -1
    )
    schedule, _ = get_mla_metadata()
    attend = partial(
        flash_mla_with_kvcache,
        _queries(operation)[:, None],
        cache,
        block_table=None,
        cache_seqlens=None,
        head_dim_v=rank,
        tile_scheduler_metadata=schedule,
        softmax_scale=operation.scale,
        is_fp8_kvcache=True,
        indices=operation.pages.view(tokens, 1, -1),
    )
    return lambda: attend()[0][:, 0, :heads]
