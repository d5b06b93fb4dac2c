"""Expanded attention is the form of multi-head latent attention (MLA) for spans of many tokens.

It reads keys and values that were expanded from the latents. Those are large, so it takes one chunk of pages at a time.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.attention.prefill import PREFILL_CHOICES, find_rows
from snugllm.kernels.attention.ragged import ragged_length
from snugllm.kernels.attention.softmax import LOG2_E, fold
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.launch import Launch, Launcher, Tile, power_of_two, shrinking
from snugllm.kernels.operation import Operation
from snugllm.spec.step import PAGE_SIZE

_REFERENCE_QUERIES = 64  # that the reference takes at once


@dataclass
class ExpandedAttention(Operation[Tensor]):
    """The spans attend causally to a chunk of the table's pages, and merge the result with that of earlier chunks.

    Chunks come in order, and `into` is right after the last. Between chunks, `partials` carries the result so far, and
    `lse` its log-sum-exp. None of the three needs a first value.

    With a `ragged_multiple`, `RaggedAttention` has already written `into` and `lse`, and the chunks need hold only the
    keys before the ragged parts.
    """

    queries: Tensor  # [tokens, heads, nope + rope], of which only nope is read
    rotary: Tensor  # [tokens, heads, rope] the queries' rotary part
    expanded: Tensor  # [chunk's entries, heads, nope + value_dim] keys, then values
    rotary_keys: Tensor  # [chunk's entries, rope]
    table: PageTable
    first_page: int  # where the chunk starts in `table.pages`
    spans: range
    scale: float
    partials: Tensor  # like `into`, float32
    lse: Tensor  # [tokens, heads] float32, in base 2
    into: Tensor  # [tokens, heads, value_dim]
    ragged_multiple: int = 0

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        for span in self.spans:
            self._attend_span(out, span)

    def _attend_span(self, out: Tensor, span: int) -> None:
        """Tokens are counted from the start of the step, and keys from the start of the chunk."""
        first_token, end_token = self.table.query_starts[span : span + 2].tolist()
        first_key = (int(self.table.page_starts[span]) - self.first_page) * PAGE_SIZE  # negative in a later chunk
        key_offset = first_key + int(self.table.lengths[span]) - end_token  # from a token to its own key
        first_ragged = end_token
        if self.ragged_multiple:
            first_ragged = first_token + (end_token - first_token) % self.ragged_multiple

        chunk_start = max(first_key, 0)
        if first_key >= len(self.expanded) or first_ragged + key_offset <= chunk_start:
            return
        if first_key >= 0:  # This is the span's first chunk.
            self.lse[first_token:first_ragged] = -torch.inf
            self.partials[first_token:first_ragged] = 0
            self.partials[first_ragged:end_token] = out[first_ragged:end_token]
        for start in range(max(first_token, -key_offset), end_token, _REFERENCE_QUERIES):
            tokens = slice(start, min(start + _REFERENCE_QUERIES, end_token))
            visible = slice(chunk_start, min(tokens.stop, first_ragged) + key_offset)
            self._attend(out, tokens=tokens, visible=visible, key_offset=key_offset)

    def _attend(self, out: Tensor, tokens: slice, visible: slice, key_offset: int) -> None:
        value_dim = out.shape[2]
        nope = self.expanded.shape[2] - value_dim
        keys, values = self.expanded[visible].float().split([nope, value_dim], dim=-1)
        scores = torch.einsum("thd,khd->thk", self.queries[tokens, :, :nope].float(), keys)
        scores += self.rotary[tokens].float() @ self.rotary_keys[visible].float().T
        own_keys = torch.arange(tokens.start, tokens.stop, device=out.device) + key_offset
        is_later = visible.start + torch.arange(len(keys), device=out.device) > own_keys[:, None, None]
        scores.mul_(self.scale).masked_fill_(is_later, -torch.inf)

        earlier_lse = self.lse[tokens, :, None] / LOG2_E
        merged_lse = torch.logaddexp(scores.logsumexp(-1, keepdim=True), earlier_lse)
        result = torch.einsum("thk,khd->thd", scores.sub_(merged_lse).exp_(), values)
        result += self.partials[tokens] * (earlier_lse - merged_lse).exp()
        out[tokens] = result
        self.partials[tokens] = result
        self.lse[tokens] = merged_lse[..., 0] * LOG2_E

    def reference_scratch(self) -> int:
        entries, heads, width = self.expanded.shape
        rope = self.rotary.shape[2]
        rows = _REFERENCE_QUERIES * (heads + 1)
        return 4 * (2 * entries * (heads * width + rope) + 3 * rows * (entries + width + rope))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, value_dim = out.shape
        rope = self.rotary.shape[2]
        nope = self.expanded.shape[2] - value_dim
        launcher(
            Launch(
                _expanded_attention,
                grid=lambda tile: (tokens // tile["BLOCK_ROWS"] + len(self.spans), heads),
                args={
                    "out": out,
                    "partials": self.partials,
                    "lse": self.lse,
                    "queries": self.queries,
                    "rotary": self.rotary,
                    "expanded": self.expanded,
                    "rotary_keys": self.rotary_keys,
                    "query_starts": self.table.query_starts,
                    "lengths": self.table.lengths,
                    "page_starts": self.table.page_starts,
                    "first_span": self.spans.start,
                    "end_span": self.spans.stop,
                    "first_page": self.first_page,
                    "entries": len(self.expanded),
                    "scale_log2": self.scale * LOG2_E,
                },
                constants={
                    "HEADS": heads,
                    "NOPE": nope,
                    "ROPE": rope,
                    "VALUE": value_dim,
                    "PAGE_SIZE": PAGE_SIZE,
                    "RAGGED_MULTIPLE": self.ragged_multiple,
                    "BLOCK_NOPE": power_of_two(nope, least=16),
                    "BLOCK_ROPE": power_of_two(rope, least=16),
                    "BLOCK_VALUE": power_of_two(value_dim, least=16),
                },
                tiles=shrinking(_best_tile(out), BLOCK_ROWS=16, BLOCK_KEYS=16),
                choices=PREFILL_CHOICES,
            )
        )


def _best_tile(out: Tensor) -> Tile:
    if out.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill.
        return {"BLOCK_ROWS": 32, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 2}
    return {"BLOCK_ROWS": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3 if out.shape[2] <= 128 else 2}


@triton.jit(do_not_specialize=["first_span", "end_span", "first_page", "entries"])
def _expanded_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    rotary: tl.tensor,
    expanded: tl.tensor,
    rotary_keys: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    first_span: int,
    end_span: int,
    first_page: int,
    entries: int,
    scale_log2: float,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RAGGED_MULTIPLE: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes one head of a block of one span's tokens. Keys are counted from the start of the chunk."""
    head = tl.program_id(1)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # Late blocks have the most keys, so they start first.
    span, first_token, tokens, first_row = find_rows(
        query_starts, block, first_span, end_span, GROUP=1, BLOCK_ROWS=BLOCK_ROWS
    )

    # Find the keys of this chunk that the block attends to.
    first_key = (tl.load(page_starts + span) - first_page) * PAGE_SIZE  # the span's; negative in a later chunk
    first_own_key = first_key + tl.load(lengths + span) - tokens + first_row  # that of the block's first token
    first_ragged_row = tokens - ragged_length(tokens, RAGGED_MULTIPLE) - first_row  # counted from the block's first
    block_end = first_own_key + tl.minimum(BLOCK_ROWS, first_ragged_row)
    start = tl.maximum(first_key, 0)
    end = tl.minimum(block_end, entries)
    if (first_row < 0) | (first_row >= tokens) | (start >= end):
        return

    row = tl.arange(0, BLOCK_ROWS)
    query_row = (first_token + tl.minimum(first_row + row, tokens - 1)).to(tl.int64) * HEADS + head
    # A width such as 192 goes in two blocks, since one would be padded by a third.
    IN_TWO: tl.constexpr = 4 * NOPE == 3 * BLOCK_NOPE and NOPE >= 48
    FIRST: tl.constexpr = BLOCK_NOPE // 2 if IN_TWO else BLOCK_NOPE
    query = load_columns(queries + query_row * (NOPE + ROPE), 0, FIRST if IN_TWO else NOPE, FIRST)
    if IN_TWO:
        rest_of_query = load_columns(queries + query_row * (NOPE + ROPE), FIRST, NOPE, FIRST // 2)
    rotary_query = load_columns(rotary + query_row * ROPE, 0, ROPE, BLOCK_ROPE)

    # The result so far counts as one key, whose score is its log-sum-exp. It comes from the earlier chunks or, in the
    # span's first chunk, from the library that took the ragged part.
    dim = tl.arange(0, BLOCK_VALUE)[None, :]
    is_later_chunk = first_key < 0
    acc = tl.load(partials + query_row[:, None] * VALUE + dim, mask=is_later_chunk & (dim < VALUE), other=0.0)
    is_ragged = False
    if RAGGED_MULTIPLE:
        is_ragged = row >= first_ragged_row
        library_results = out + query_row[:, None] * VALUE + dim
        from_library = is_ragged & (first_key >= 0)
        acc += tl.load(library_results, mask=from_library[:, None] & (dim < VALUE), other=0.0)
    running_max = tl.load(lse + query_row, mask=is_later_chunk | is_ragged, other=-float("inf"))
    exp_sum = tl.full((BLOCK_ROWS,), 1.0, tl.float32)

    # The first pass takes the whole blocks of keys that every row sees. The second takes the rest, under a mask.
    unmasked_end = start + tl.maximum(tl.minimum(first_own_key, end) - start, 0) // BLOCK_KEYS * BLOCK_KEYS
    last_visible = tl.minimum(first_own_key + row, end - 1)[:, None]
    for masked in tl.static_range(2):
        pass_start = unmasked_end if masked else start
        pass_end = end if masked else unmasked_end
        for block_start in range(pass_start, pass_end, BLOCK_KEYS):
            key = block_start + tl.arange(0, BLOCK_KEYS)
            # Past the end, read the last key again: the rest of a page may hold NaN, which a zero weight keeps.
            source = tl.minimum(key, end - 1) if masked else key
            source = source.to(tl.int64)
            entry = expanded + (source * HEADS + head) * (NOPE + VALUE)

            keys = load_columns(entry, 0, FIRST if IN_TWO else NOPE, FIRST)
            products = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if IN_TWO:
                rest_of_keys = load_columns(entry, FIRST, NOPE, FIRST // 2)
                products = tl.dot(rest_of_query, tl.trans(rest_of_keys), products, input_precision="ieee")
            rotary_key = load_columns(rotary_keys + source * ROPE, 0, ROPE, BLOCK_ROPE)
            products = tl.dot(rotary_query, tl.trans(rotary_key), products, input_precision="ieee")
            if masked:
                products = tl.where(key[None, :] <= last_visible, products, -float("inf"))
            values = load_columns(entry + NOPE, 0, VALUE, BLOCK_VALUE)
            acc, exp_sum, running_max = fold(acc, exp_sum, running_max, products, scale_log2, values)

    row_mask = first_row + row < tokens
    result = acc / exp_sum[:, None]
    if block_end <= entries:  # No later chunk has keys for this block.
        tl.store(out + query_row[:, None] * VALUE + dim, result, mask=row_mask[:, None] & (dim < VALUE))
    else:
        tl.store(partials + query_row[:, None] * VALUE + dim, result, mask=row_mask[:, None] & (dim < VALUE))
        tl.store(lse + query_row, running_max + tl.log2(exp_sum), mask=row_mask)
