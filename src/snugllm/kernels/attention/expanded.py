"""Latent attention for spans of many tokens, over keys and values that were expanded for one chunk of pages."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.attention.prefill import PREFILL_CHOICES, find_rows
from snugllm.kernels.attention.ragged import square_of
from snugllm.kernels.attention.softmax import LOG2_E, fold
from snugllm.kernels.codecs.matrix import load_columns
from snugllm.kernels.launch import Launch, Launcher, power_of_two, shrinking
from snugllm.kernels.operation import Operation
from snugllm.spec.step import PAGE_SIZE

_REFERENCE_QUERIES = 64


@dataclass
class ExpandedAttention(Operation[Tensor]):
    """Causal attention to a run of the table's pages, merged by log-sum-exp with the runs before it.

    Runs come in order, and `into` is right after the last. Between them, `partials` and `lse` carry the
    results. None of the three needs a first value, but with a `granule`, `RaggedAttention` has written the last two,
    and the runs need hold only the keys before the squares.
    """

    queries: Tensor  # [tokens, heads, nope + rope], of which only nope is read
    rotary: Tensor  # [tokens, heads, rope]
    expanded: Tensor  # [run's entries, heads, nope + value_dim]
    rotary_keys: Tensor  # [run's entries, rope]
    table: PageTable
    first_page: int  # where the run starts in `table.pages`
    spans: range
    scale: float
    partials: Tensor  # like `into`, float32
    lse: Tensor  # [tokens, heads] float32, in base 2
    into: Tensor  # [tokens, heads, value_dim]
    granule: int = 0

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        table = self.table
        for span in self.spans:
            first, last = table.query_starts[span : span + 2].tolist()
            origin = (int(table.page_starts[span]) - self.first_page) * PAGE_SIZE  # its first key's entry
            after = origin + int(table.lengths[span]) - last  # from a token to its own key's entry
            square = first + (last - first) % self.granule if self.granule else last  # its first token
            if origin >= len(self.expanded) or square + after <= max(origin, 0):
                continue
            if origin >= 0:
                self.lse[first:square] = -torch.inf
                self.partials[first:square], self.partials[square:last] = 0, out[square:last]
            for start in range(max(first, -after), last, _REFERENCE_QUERIES):
                tokens = slice(start, min(start + _REFERENCE_QUERIES, last))
                self._attend(out, tokens, slice(max(origin, 0), min(tokens.stop, square) + after), after)

    def _attend(self, out: Tensor, tokens: slice, seen: slice, after: int) -> None:
        nope = self.expanded.shape[2] - out.shape[2]
        keys, values = self.expanded[seen].float().split([nope, out.shape[2]], dim=-1)
        scores = torch.einsum("thd,khd->thk", self.queries[tokens, :, :nope].float(), keys)
        scores += self.rotary[tokens].float() @ self.rotary_keys[seen].float().T
        own = torch.arange(tokens.start, tokens.stop, device=out.device) + after
        later = seen.start + torch.arange(len(keys), device=out.device) > own[:, None, None]
        scores.mul_(self.scale).masked_fill_(later, -torch.inf)

        earlier = self.lse[tokens, :, None] / LOG2_E
        row_lse = torch.logaddexp(scores.logsumexp(-1, keepdim=True), earlier)
        result = torch.einsum("thk,khd->thd", scores.sub_(row_lse).exp_(), values)
        result += self.partials[tokens] * (earlier - row_lse).exp()
        out[tokens], self.partials[tokens], self.lse[tokens] = result, result, row_lse[..., 0] * LOG2_E

    def reference_scratch(self) -> int:
        (entries, heads, width), rope = self.expanded.shape, self.rotary.shape[2]
        rows = _REFERENCE_QUERIES * (heads + 1)
        return 4 * (2 * entries * (heads * width + rope) + 3 * rows * (entries + width + rope))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        (tokens, heads, value_dim), rope, table = out.shape, self.rotary.shape[2], self.table
        nope = self.expanded.shape[2] - value_dim
        inputs = (self.queries, self.rotary, self.expanded, self.rotary_keys)
        places = (table.query_starts, table.lengths, table.page_starts, self.spans.start, self.spans.stop)
        if out.itemsize == 4:  # float32 has no matrix instructions, and a large tile would spill
            best = {"BLOCK_ROWS": 32, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 2}
        else:
            best = {"BLOCK_ROWS": 128, "BLOCK_KEYS": 64 if value_dim <= 128 else 32, "num_warps": 8, "num_stages": 3}
        run = (self.first_page, len(self.expanded))
        launcher(
            Launch(
                _expanded_attention,
                grid=lambda tile: (tokens // tile["BLOCK_ROWS"] + len(self.spans), heads),
                args=(out, self.partials, self.lse, *inputs, *places, *run, self.scale * LOG2_E),
                constants={
                    "HEADS": heads,
                    "NOPE": nope,
                    "ROPE": rope,
                    "VALUE": value_dim,
                    "PAGE_SIZE": PAGE_SIZE,
                    "GRANULE": self.granule,
                    "BLOCK_NOPE": power_of_two(nope, least=16),
                    "BLOCK_ROPE": power_of_two(rope, least=16),
                    "BLOCK_VALUE": power_of_two(value_dim, least=16),
                },
                tiles=shrinking(best, BLOCK_ROWS=16, BLOCK_KEYS=16),
                choices=PREFILL_CHOICES,
            )
        )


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
    GRANULE: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A program takes one head of a block of one span's tokens. Places count entries from the run's start."""
    head = tl.program_id(1)
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # Late blocks have the most keys, so they start first.
    span, first_token, tokens, first_row = find_rows(query_starts, block, first_span, end_span, 1, BLOCK_ROWS)
    origin = (tl.load(page_starts + span) - first_page) * PAGE_SIZE
    first_own = origin + tl.load(lengths + span) - tokens + first_row
    before_square = tokens - square_of(tokens, GRANULE) - first_row  # rows, counted from the block's first
    block_end = first_own + tl.minimum(BLOCK_ROWS, before_square)
    start, end = tl.maximum(origin, 0), tl.minimum(block_end, entries)
    if (first_row < 0) | (first_row >= tokens) | (start >= end):
        return

    row = tl.arange(0, BLOCK_ROWS)
    own = (first_token + tl.minimum(first_row + row, tokens - 1)).to(tl.int64) * HEADS + head
    query = load_columns(queries + own * (NOPE + ROPE), 0, NOPE, BLOCK_NOPE)
    rotary_query = load_columns(rotary + own * ROPE, 0, ROPE, BLOCK_ROPE)
    dim = tl.arange(0, BLOCK_VALUE)[None, :]
    resumed = origin < 0  # The earlier runs count as one key, of weight 1 at their log-sum-exp.
    total = tl.load(partials + own[:, None] * VALUE + dim, resumed & (dim < VALUE), 0.0)
    in_square = row >= before_square if GRANULE else False
    if GRANULE:  # So does the square.
        total += tl.load(out + own[:, None] * VALUE + dim, (in_square & (origin >= 0))[:, None] & (dim < VALUE), 0.0)
    peak = tl.load(lse + own, resumed | in_square, -float("inf"))
    mass = tl.full((BLOCK_ROWS,), 1.0, tl.float32)

    seen_by_all = start + tl.maximum(tl.minimum(first_own, end) - start, 0) // BLOCK_KEYS * BLOCK_KEYS
    last_visible = tl.minimum(first_own + row, end - 1)[:, None]
    for diagonal in tl.static_range(2):
        for first in range(seen_by_all if diagonal else start, end if diagonal else seen_by_all, BLOCK_KEYS):
            place = first + tl.arange(0, BLOCK_KEYS)
            # Past the end, read the last key again: the rest of a page may hold NaN, which a zero weight keeps.
            source = (tl.minimum(place, end - 1) if diagonal else place).to(tl.int64)
            entry = expanded + (source * HEADS + head) * (NOPE + VALUE)
            products = tl.dot(query, tl.trans(load_columns(entry, 0, NOPE, BLOCK_NOPE)), input_precision="ieee")
            rotary_key = load_columns(rotary_keys + source * ROPE, 0, ROPE, BLOCK_ROPE)
            products = tl.dot(rotary_query, tl.trans(rotary_key), products, input_precision="ieee")
            if diagonal:
                products = tl.where(place[None, :] <= last_visible, products, -float("inf"))
            values = load_columns(entry + NOPE, 0, VALUE, BLOCK_VALUE)
            total, mass, peak = fold(total, mass, peak, products, scale_log2, values)

    real = first_row + row < tokens
    result = total / mass[:, None]
    if block_end <= entries:
        tl.store(out + own[:, None] * VALUE + dim, result, real[:, None] & (dim < VALUE))
    else:
        tl.store(partials + own[:, None] * VALUE + dim, result, real[:, None] & (dim < VALUE))
        tl.store(lse + own, peak + tl.log2(mass), real)
