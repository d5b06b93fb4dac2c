"""Absorbed attention is the form of multi-head latent attention (MLA) that reads the cache as it is.

The queries have absorbed the matrix that would expand the keys, so each cached latent is both a key and a value, for
any number of heads.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.softmax import LOG2_E, fold
from snugllm.kernels.attention.splits import (
    MOST_TOKENS,
    PROGRAMS_EACH,
    Splits,
    begin_split,
    find_split,
    is_surely_spare,
    store_split,
)
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.fp8 import readable, widen
from snugllm.kernels.launch import (
    FEW_TOKENS,
    PIPELINES,
    SOME_TOKENS,
    Launch,
    Launcher,
    Tile,
    coarse_class,
    doublings,
    power_of_two,
    shrinking,
)
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import let_next_start
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import ceil_div

_MOST_HEADS = 64  # in one program, whose accumulator must stay in registers


@dataclass
class AbsorbedAttention(Operation[Tensor]):
    """Each token attends to the first `lengths` entries of its pages. The result has the shape of `queries`.

    One call takes at most `splits.MOST_TOKENS` tokens.
    """

    queries: Tensor  # [tokens, heads, rank]
    rotary: Tensor  # [tokens, heads, rope] the queries' rotary part, which may be empty
    cache: Tensor  # [pages, page_size, rank + rope]
    lengths: Tensor  # [tokens] int32; 0 for padding, which comes last and gets no result
    page_starts: Tensor  # [tokens] int32, into `pages`
    pages: Tensor
    max_length: int
    scale: float

    def output(self) -> Tensor:
        return torch.empty_like(self.queries)

    def reference(self, out: Tensor) -> None:
        page_size = self.cache.shape[1]
        for token, length in enumerate(self.lengths[self.lengths > 0].tolist()):
            first_page = int(self.page_starts[token])
            pages = self.pages[first_page : first_page + ceil_div(length, page_size)]
            out[token] = self._attend(token, pages, length)

    def _attend(self, token: int, pages: Tensor, length: int) -> Tensor:
        rank = self.queries.shape[2]
        entries = self.cache[pages].flatten(0, 1)[:length].float()
        query = torch.cat([self.queries[token], self.rotary[token]], dim=1).float() * self.scale
        weights = (query @ entries.T).softmax(-1)
        return weights @ entries[:, :rank]

    def reference_scratch(self) -> int:
        _, page_size, width = self.cache.shape
        heads = self.queries.shape[1]
        entries = self.max_length + page_size
        return 4 * (2 * entries * (width + heads) + 4 * heads * width)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        _, heads, rank = out.shape
        rope = self.rotary.shape[2]
        tiled_for = coarse_class(self.tiled_tokens(len(out)))
        splits, tiling = latent_tiles(out, self.lengths, self.cache, tiled_for, launcher.gpu)
        launcher(
            Launch(
                _absorbed_attention,
                grid=lambda tile: (ceil_div(heads, tile["BLOCK_HEADS"]), len(splits.partials)),
                args={
                    **splits.args,
                    "queries": self.queries,
                    "rotary": self.rotary if rope else None,
                    "cache": readable(self.cache, launcher.gpu),
                    "page_starts": self.page_starts,
                    "pages": self.pages,
                    "scale_log2": self.scale * LOG2_E,
                },
                constants={
                    "HEADS": heads,
                    "RANK": rank,
                    "ROPE": rope,
                    "PAGE_SIZE": self.cache.shape[1],
                    "BLOCK_RANK": power_of_two(rank, least=16),
                    "BLOCK_ROPE": power_of_two(rope, least=16),
                },
                **tiling,
            )
        )
        splits.merge(launcher, tiled_for)


def latent_tiles(
    out: Tensor, lengths: Tensor, cache: Tensor, tokens: int, gpu: Gpu, most_heads: int = _MOST_HEADS
) -> tuple[Splits, dict[str, Any]]:
    """Return the splits of attention to keys that all heads share, and the fields of its launch that concern tiles."""
    best = _best_tile(out, cache, tokens, most_heads)
    head_blocks = ceil_div(out.shape[1], best["BLOCK_HEADS"])
    # A program of 8 warps takes long to start, and has a multiprocessor to itself.
    programs = gpu.multiprocessors * (1 if best["num_warps"] == 8 else PROGRAMS_EACH)
    has_own_tile = best != _best_tile(out, cache, MOST_TOKENS, _MOST_HEADS)
    return Splits.of(out, lengths, programs=programs, programs_per_split=head_blocks), {
        "tiles": shrinking(best, BLOCK_KEYS=16, BLOCK_HEADS=16),
        "size_class": tokens if has_own_tile else None,
        "choices": {"BLOCK_KEYS": doublings(16, 128), **PIPELINES},
    }


def _best_tile(out: Tensor, cache: Tensor, tokens: int, most_heads: int) -> Tile:
    if out.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill.
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 2}
    block_heads = power_of_two(out.shape[1], least=16, most=most_heads)
    if block_heads == 16 and cache.shape[1] == 1 and cache.itemsize == 2 and tokens > SOME_TOKENS:
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 64, "num_warps": 4, "num_stages": 3}  # for a prompt's chosen keys
    # Fetching page numbers takes half of the stages.
    if block_heads < _MOST_HEADS and tokens > FEW_TOKENS:
        return {"BLOCK_HEADS": block_heads, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 5}
    if cache.itemsize == 1:
        return {"BLOCK_HEADS": block_heads, "BLOCK_KEYS": 32, "num_warps": 8, "num_stages": 5}
    return {"BLOCK_HEADS": block_heads, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3}


@triton.jit
def _mask_keys(products: tl.tensor, count: int, SELDOM: tl.constexpr) -> tl.tensor:
    """Mask all but the first `count` keys.

    Where one product feeds another, Triton divides it between warps by rows alone, so with 64 heads two groups of
    warps would each compute all of it. SELDOM masks in a branch, which hides that connection.
    """
    key = tl.arange(0, products.shape[1])[None, :]
    if not SELDOM or count < products.shape[1]:
        products = tl.where(key < count, products, -float("inf"))
    return products


@triton.jit
def fold_latents(
    acc: tl.tensor,
    exp_sum: tl.tensor,
    running_max: tl.tensor,
    query: tl.tensor,
    latents: tl.tensor,
    count: int,
    scale_log2: float,
    products: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in the first `count` of a block of keys that are their own values, adding to any earlier `products`."""
    products = tl.dot(query, tl.trans(latents), products, input_precision="ieee")
    products = _mask_keys(products, count, SELDOM=query.shape[0] >= 64)
    acc, exp_sum, running_max = fold(acc, exp_sum, running_max, products, scale_log2, values=latents)
    return acc, exp_sum, running_max


@triton.jit(do_not_specialize=["tokens", "wanted"])
def _absorbed_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    lengths: tl.tensor,
    tokens: int,
    wanted: int,
    queries: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale_log2: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one split of one token's keys, for a block of heads. Neighbours read the same keys."""
    split = tl.program_id(1)
    if is_surely_spare(split, lengths, wanted):
        return
    token, first_split, split_count, start, end = find_split(split, lengths, tokens=tokens, wanted=wanted)
    pages += tl.load(page_starts + token, mask=end > 0, other=0)
    begin_split(tokens, launch_pdl)
    if end == 0:
        return
    head = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    query_row = token * HEADS + tl.minimum(head, HEADS - 1)
    query = load_columns(queries + query_row * RANK, 0, RANK, BLOCK_RANK)
    if ROPE > 0:
        rotary_query = load_columns(rotary + query_row * ROPE, 0, ROPE, BLOCK_ROPE)

    acc = tl.zeros((BLOCK_HEADS, BLOCK_RANK), tl.float32)
    exp_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    running_max = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32)
    key = tl.arange(0, BLOCK_KEYS)
    for first_key in range(start, end, BLOCK_KEYS):
        # Past the end, read the last key again: unwritten cache may hold NaN, which a zero weight keeps.
        source = tl.minimum(first_key + key, end - 1).to(tl.uint32)
        page = tl.load(pages + source // PAGE_SIZE).to(tl.uint32)
        entry = cache + (page * PAGE_SIZE + source % PAGE_SIZE).to(tl.uint64) * (RANK + ROPE)
        latents = widen(load_columns(entry, 0, RANK, BLOCK_RANK), query.dtype)
        products = None
        if ROPE > 0:
            rotary_keys = widen(load_columns(entry + RANK, 0, ROPE, BLOCK_ROPE), query.dtype)
            products = tl.dot(rotary_query, tl.trans(rotary_keys), input_precision="ieee")
            if BLOCK_HEADS >= 64:
                products = _mask_keys(products, end - first_key, SELDOM=True)
        acc, exp_sum, running_max = fold_latents(
            acc, exp_sum, running_max, query, latents, end - first_key, scale_log2, products
        )

    let_next_start(launch_pdl)
    store_split(
        out=out,
        partials=partials,
        lse=lse,
        places=places,
        split=split,
        token=token,
        first_split=first_split,
        split_count=split_count,
        head=head,
        head_mask=head < HEADS,
        acc=acc,
        exp_sum=exp_sum,
        running_max=running_max,
        HEADS=HEADS,
        WIDTH=RANK,
    )
