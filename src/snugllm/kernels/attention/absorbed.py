"""Latent attention on the cache as it is, for any number of heads: each latent is both a key and a value."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.softmax import LOG2_E, fold
from snugllm.kernels.attention.splits import Splits, find_split, store_split
from snugllm.kernels.codecs.matrix import load_columns
from snugllm.kernels.fp8 import readable, widen
from snugllm.kernels.launch import PIPELINES, Launch, Launcher, doublings, power_of_two, shrinking
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div

_MOST_HEADS = 64  # in one program, whose running sum of latents must stay in registers


@dataclass
class AbsorbedAttention(Operation[Tensor]):
    """Each of up to MOST_TOKENS attends to the first `lengths` entries of its pages. The result is like `queries`."""

    queries: Tensor  # [tokens, heads, rank]
    rotary: Tensor  # [tokens, heads, rope]
    cache: Tensor  # [pages, page_size, rank + rope]
    lengths: Tensor  # [tokens] int32; 0 for padding
    page_starts: Tensor  # [tokens] int32, into `pages`
    pages: Tensor
    max_length: int
    scale: float

    def output(self) -> Tensor:
        return torch.empty_like(self.queries)

    def reference(self, out: Tensor) -> None:
        for token, (length, first) in enumerate(zip(self.lengths.tolist(), self.page_starts.tolist(), strict=True)):
            out[token] = self._attend(token, self.pages[first : first + ceil_div(length, self.cache.shape[1])], length)

    def _attend(self, token: int, pages: Tensor, length: int) -> Tensor:
        entries = self.cache[pages].flatten(0, 1)[:length].float()
        query = torch.cat([self.queries[token], self.rotary[token]], dim=1).float() * self.scale
        return (query @ entries.T).softmax(-1) @ entries[:, : self.queries.shape[2]]

    def reference_scratch(self) -> int:
        (_, page_size, width), heads = self.cache.shape, self.queries.shape[1]
        return 4 * (2 * (self.max_length + page_size) * (width + heads) + 4 * heads * width)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (_, heads, rank), rope = out.shape, self.rotary.shape[2]
        block_heads = power_of_two(heads, least=16, most=_MOST_HEADS if out.itemsize == 2 else 16)
        splits = Splits.of(out, self.lengths, triton.cdiv(heads, block_heads), launcher.gpu)
        inputs = (self.queries, self.rotary, readable(self.cache, launcher.gpu), self.page_starts)
        if out.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill
            keys, stages = 16, 2
        elif block_heads < 64 or self.cache.itemsize == 1:  # Fetching page numbers takes half of the stages.
            keys, stages = 32, 5
        else:
            keys, stages = 64, 3
        warps = 8 if block_heads == 64 else 4
        best = {"BLOCK_HEADS": block_heads, "BLOCK_KEYS": keys, "num_warps": warps, "num_stages": stages}
        launcher(
            Launch(
                _absorbed_attention,
                grid=lambda tile: (triton.cdiv(heads, tile["BLOCK_HEADS"]), len(splits.partials)),
                args=(*splits, *inputs, self.pages, self.scale * LOG2_E),
                constants={
                    "HEADS": heads,
                    "RANK": rank,
                    "ROPE": rope,
                    "PAGE_SIZE": self.cache.shape[1],
                    "BLOCK_RANK": power_of_two(rank, least=16),
                    "BLOCK_ROPE": power_of_two(rope, least=16),
                },
                tiles=shrinking(best, BLOCK_KEYS=16, BLOCK_HEADS=16),
                choices={"BLOCK_KEYS": doublings(16, 128), **PIPELINES},
            )
        )
        splits.merge(launcher)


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
) -> None:
    """A program takes one split of one token's keys, for a block of heads. Neighbours read the same keys."""
    split = tl.program_id(1)
    token, first, count, start, end = find_split(split, lengths, tokens, wanted)
    if token >= tokens:
        return
    head = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    own = token * HEADS + tl.minimum(head, HEADS - 1)
    pages += tl.load(page_starts + token)
    query = load_columns(queries + own * RANK, 0, RANK, BLOCK_RANK)
    rotary_query = load_columns(rotary + own * ROPE, 0, ROPE, BLOCK_ROPE)

    total = tl.zeros((BLOCK_HEADS, BLOCK_RANK), tl.float32)
    mass = tl.zeros((BLOCK_HEADS,), tl.float32)
    peak = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32)
    for at in range(start, end, BLOCK_KEYS):
        position = at + tl.arange(0, BLOCK_KEYS)
        # Past the end, read the last key again: unwritten cache may hold NaN, which a zero weight keeps.
        source = tl.minimum(position, end - 1)
        page = tl.load(pages + source // PAGE_SIZE).to(tl.int64)
        entry = cache + (page * PAGE_SIZE + source % PAGE_SIZE) * (RANK + ROPE)
        latents = widen(load_columns(entry, 0, RANK, BLOCK_RANK), query.dtype)
        rotary_keys = widen(load_columns(entry + RANK, 0, ROPE, BLOCK_ROPE), query.dtype)
        products = tl.dot(query, tl.trans(latents), input_precision="ieee")
        products = tl.dot(rotary_query, tl.trans(rotary_keys), products, input_precision="ieee")
        products = tl.where(position[None, :] < end, products, -float("inf"))
        total, mass, peak = fold(total, mass, peak, products, scale_log2, latents)
    buffers, place = (out, partials, lse, places), (split, token, first, count)
    store_split(*buffers, *place, head, head < HEADS, total, mass, peak, HEADS, RANK)
