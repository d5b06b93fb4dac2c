"""A key's score is the sum, over an indexer's heads, of a weight times the ReLU of the head's query times the key."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.fp8 import readable, widen
from snugllm.kernels.launch import Launch, Launcher, Tile, power_of_two, shrinking
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import await_earlier, let_next_start
from snugllm.spec.sizes import ceil_div

ROW_ALIGNMENT = 16
"""A row of scores has room for a multiple of this many."""

_PROGRAMS_EACH = 4  # for a multiprocessor, since they are not equally long
_LEAST_SPLITS = 16  # of a lone token's keys, which may be far more than any other token's
_LEAST_SPLIT_KEYS = tl.constexpr(256)
_KEYS_AT_ONCE = 4096  # in the reference


@dataclass
class IndexScores(Operation[Tensor]):
    """Score the keys of some consecutive tokens of a step, each into its own row.

    A token that sees no more than `top_k` keys takes them all, so its row is left as it is.
    """

    queries: Tensor  # [step's tokens, heads, width]
    weights: Tensor  # [step's tokens, heads] float32
    cache: Tensor  # [pages, page_size, width]
    lengths: Tensor  # [step's tokens] int32: the keys that each sees, and 0 for padding
    page_starts: Tensor  # [step's tokens] int32, into `pages`; equal for the tokens of one span
    pages: Tensor
    first_token: int
    top_k: int
    share_keys: bool  # whether most neighbours are of one span, and so gain from reading its keys together
    into: Tensor  # [tokens, at least their greatest length] float32

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        page_size = self.cache.shape[1]
        for token, row in enumerate(out, start=self.first_token):
            length = int(self.lengths[token])
            if length <= self.top_k:
                continue
            pages = self.pages[int(self.page_starts[token]) :]
            for first in range(0, length, _KEYS_AT_ONCE):
                end = min(first + _KEYS_AT_ONCE, length)
                keys = self.cache[pages[first // page_size : ceil_div(end, page_size)]].flatten(0, 1)[: end - first]
                row[first:end] = self.weights[token] @ (self.queries[token].float() @ keys.float().T).relu_()

    def reference_scratch(self) -> int:
        _, heads, width = self.queries.shape
        keys = min(self.into.shape[1], _KEYS_AT_ONCE)
        return 4 * (3 * keys * width + keys * (heads + 1) + heads * width)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, row_length = out.shape
        _, heads, width = self.queries.shape
        programs = _PROGRAMS_EACH * launcher.gpu.multiprocessors

        def grid(tile: Tile) -> tuple[int, int]:
            blocks = ceil_div(tokens, tile["BLOCK_TOKENS"])
            splits = max(ceil_div(programs, blocks), 1 if self.share_keys else _LEAST_SPLITS)
            return blocks, min(splits, ceil_div(row_length, _LEAST_SPLIT_KEYS.value))

        launcher(
            Launch(
                _index_scores,
                grid=grid,
                args={
                    "out": out,
                    "queries": self.queries,
                    "weights": self.weights,
                    "cache": readable(self.cache, launcher.gpu),
                    "lengths": self.lengths,
                    "page_starts": self.page_starts,
                    "pages": self.pages,
                    "first_token": self.first_token,
                    "tokens": tokens,
                    "row_length": row_length,
                },
                constants={
                    "HEADS": heads,
                    "WIDTH": width,
                    "PAGE_SIZE": self.cache.shape[1],
                    "TOP_K": self.top_k,
                    "SHARE_KEYS": self.share_keys,
                    "BLOCK_HEADS": power_of_two(heads, least=16),
                    "BLOCK_WIDTH": power_of_two(width, least=32),
                },
                tiles=shrinking(self._best_tile(), BLOCK_KEYS=16, BLOCK_TOKENS=1),
            )
        )

    def _best_tile(self) -> Tile:
        if self.queries.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill.
            return {"BLOCK_TOKENS": 2 if self.share_keys else 1, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 2}
        if not self.share_keys:
            stages = 7 if self.cache.itemsize == 2 else 5  # Fetching page numbers takes half of them.
            return {"BLOCK_TOKENS": 1, "BLOCK_KEYS": 64, "num_warps": 4, "num_stages": stages}
        block_tokens = power_of_two(128 // power_of_two(self.queries.shape[1], least=16))
        return {"BLOCK_TOKENS": block_tokens, "BLOCK_KEYS": 64, "num_warps": 4, "num_stages": 5}


@triton.jit(do_not_specialize=["first_token", "tokens"])
def _index_scores(
    out: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    first_token: int,
    tokens: int,
    row_length: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARE_KEYS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one split of the keys for a block of tokens, and goes through each span that those are in.

    Keys are the rows of a product and the tokens' heads its columns, so that a thread sums mostly its own registers.
    """
    first_row = tl.program_id(0) * BLOCK_TOKENS
    row = first_row + tl.arange(0, BLOCK_TOKENS)
    length = tl.load(lengths + first_token + row, row < tokens, 0)
    page_start = tl.load(page_starts + first_token + row, row < tokens, 0)
    unscored = tl.where(length > TOP_K, length, 0)
    await_earlier(launch_pdl)
    if tl.max(unscored) == 0:
        return

    column = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    token = first_token + tl.minimum(first_row + column // BLOCK_HEADS, tokens - 1)
    query_row = token.to(tl.int64) * HEADS + tl.minimum(column % BLOCK_HEADS, HEADS - 1)
    query = tl.trans(load_columns(queries + query_row * WIDTH, 0, WIDTH, BLOCK_WIDTH))
    weight = tl.load(weights + query_row, column % BLOCK_HEADS < HEADS, 0.0)
    targets = out + row.to(tl.int64) * row_length

    while tl.max(unscored) > 0:
        span_start = tl.max(tl.where(unscored > 0, page_start, 0))
        wanted = tl.where(page_start == span_start, unscored, 0)
        unscored -= wanted
        longest = tl.max(wanted)
        split_keys = tl.cdiv(longest, tl.num_programs(1) * _LEAST_SPLIT_KEYS) * _LEAST_SPLIT_KEYS
        start = tl.program_id(1) * split_keys
        for first_key in range(start, tl.minimum(start + split_keys, longest), BLOCK_KEYS):
            key = first_key + tl.arange(0, BLOCK_KEYS)
            source = tl.minimum(key, longest - 1).to(tl.uint32)
            page = tl.load(pages + span_start + source // PAGE_SIZE).to(tl.uint32)
            entry = cache + (page * PAGE_SIZE + source % PAGE_SIZE).to(tl.uint64) * WIDTH
            keys = widen(load_columns(entry, 0, WIDTH, BLOCK_WIDTH), query.dtype)
            terms = tl.maximum(tl.dot(keys, query, input_precision="ieee"), 0.0) * weight[None, :]
            scores = tl.sum(terms.reshape(BLOCK_KEYS, BLOCK_TOKENS, BLOCK_HEADS), axis=2)
            tl.store(targets[None, :] + key[:, None], scores, key[:, None] < wanted[None, :])
    let_next_start(launch_pdl)
