"""cuDNN through PyTorch. It reads no pages, and has no absorbed latent attention."""

from collections.abc import Callable, Iterator
from functools import partial

from attention_cases import KV_HEADS, Absorbed, Case
from contest import Entry
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from peers.unpaged import unpaged


def entries(case: Case) -> Iterator[Entry]:
    if isinstance(case, Absorbed):
        return
    queries = case.queries.unflatten(0, (case.batch, -1)).transpose(1, 2)
    yield Entry("cuDNN", "unpaged", partial(_attention, case, queries))
    if case.new == 1:
        stacked = case.queries.unflatten(1, (KV_HEADS, -1))
        yield Entry("cuDNN", "unpaged, a group's heads as rows", partial(_attention, case, stacked))


def _attention(case: Case, queries: Tensor) -> Callable[[], Tensor]:
    inputs, causal = unpaged(case), case.new > 1

    def work() -> Tensor:
        keys, values = (each.unflatten(0, (case.batch, -1)).transpose(1, 2) for each in inputs())
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            grouped = queries.shape[1] > keys.shape[1]
            out = scaled_dot_product_attention(
                queries, keys, values, is_causal=causal, scale=case.scale, enable_gqa=grouped
            )
        return out.transpose(1, 2) if causal else out

    return work
