"""An indexer's operations on random inputs, for steps of awkward shapes."""

from functools import partial
from itertools import accumulate

import torch

from snugllm.kernels.fp8 import FP8
from snugllm.kernels.indexer.keys import CacheIndexKeys
from snugllm.kernels.indexer.scores import ROW_ALIGNMENT, IndexScores
from snugllm.kernels.indexer.top_k import ChooseKeys
from snugllm.spec.sizes import ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE
from tests.support.batches import ints


def index_keys(dtype, heads, width, turned=0, interleaved=False, layer_norm=True, cache_dtype=None):
    return CacheIndexKeys(
        queries=torch.randn(4, heads, width, dtype=dtype),
        keys=torch.randn(4, width, dtype=dtype) + 1,
        cache=torch.randn(3, PAGE_SIZE, width).to(cache_dtype or dtype),
        rotations=torch.randn(50, turned) if turned else None,
        positions=ints([0, 49, 7, 3]),
        locations=ints([47, 0, -1, 17]),
        norm_weight=torch.randn(width),
        norm_bias=torch.randn(width) if layer_norm else None,
        eps=0.1,
        interleaved=interleaved,
    )


def _tables(spans):
    """Return what locates the keys of spans of (cached, new) tokens, and of one token of padding."""
    page_counts = [ceil_div(sum(span), PAGE_SIZE) for span in spans]
    starts = [0, *accumulate(page_counts)]
    return {
        "lengths": ints([cached + 1 + index for cached, new in spans for index in range(new)] + [0]),
        "page_starts": ints([start for start, (_, new) in zip(starts, spans, strict=False) for _ in range(new)] + [0]),
        "pages": torch.randperm(starts[-1], dtype=torch.int32),
    }


def _rows(tables, first):
    return len(tables["lengths"]) - first, round_up(int(tables["lengths"].max()), ROW_ALIGNMENT)


def index_scores(dtype, spans, heads, width, top_k=5, first=0, share_keys=False, cache_dtype=None):
    tables = _tables(spans)
    tokens = len(tables["lengths"])
    return IndexScores(
        queries=torch.randn(tokens, heads, width, dtype=dtype),
        weights=torch.randn(tokens, heads),
        cache=torch.randn(len(tables["pages"]), PAGE_SIZE, width).to(cache_dtype or dtype),
        **tables,
        first_token=first,
        top_k=top_k,
        share_keys=share_keys,
        into=torch.randn(_rows(tables, first)),
    )


SCORES = {
    "normal": lambda noise, _: noise,
    "few values": lambda noise, _: noise.round(),  # Zeros have both signs.
    "equal": lambda noise, _: noise * 0,
    "ascending": lambda _, position: position - 100,
    "negative": lambda noise, _: -noise.exp() * 1e30,
    "close": lambda noise, _: 1 + noise * 1e-6,
    "in few lanes": lambda noise, position: noise + 100 * (position % 128 < 3),
    "infinite": lambda noise, _: torch.where(noise.abs() > 1.5, noise * torch.inf, noise),
}


def choose_keys(spans, top_k, scores="normal", first=0):
    tables = _tables(spans)
    noise = torch.randn(_rows(tables, first))
    return ChooseKeys(
        scores=SCORES[scores](noise, torch.arange(noise.shape[1]).float().expand_as(noise)).contiguous(),
        candidates=torch.empty(noise.numel(), dtype=torch.int32),
        **tables,
        page_size=PAGE_SIZE,
        first_token=first,
        into=torch.full((len(tables["lengths"]), top_k), -1, dtype=torch.int32),
    )


_MIXED = [(3, 1), (300, 1), (2, 7), (20, 3), (260, 4)]

SPARSE_CASES = {
    "index_keys": partial(index_keys, heads=19, width=22, turned=10),
    "index_keys-neighbours-fp8": partial(index_keys, heads=2, width=128, turned=64, interleaved=True, cache_dtype=FP8),
    "index_keys-unturned": partial(index_keys, heads=1, width=20, layer_norm=False),
    "index_scores": partial(index_scores, spans=[(3, 1), (300, 1), (5, 1)], heads=19, width=22),
    "index_scores-shared": partial(index_scores, spans=_MIXED, heads=5, width=40, first=1, share_keys=True),
    "index_scores-fp8": partial(index_scores, spans=[(40, 3)], heads=64, width=128, share_keys=True, cache_dtype=FP8),
}
