"""Decode and prefill attention share their arguments, their definition and their inner loop."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.attention.softmax import fold
from snugllm.kernels.fp8 import widen
from snugllm.kernels.launch import power_of_two
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div

REFERENCE_QUERIES = 256
"""The reference takes this many queries at once."""


@dataclass
class PageTable:
    """This says where each span of a step has its queries and its keys. The tensors are int32."""

    query_starts: Tensor  # [spans + 1] into the step's tokens
    lengths: Tensor  # [spans] cached and new tokens together; 0 for padding
    page_starts: Tensor  # [spans] into `pages`
    pages: Tensor
    max_length: int  # of any span that the scheduler may send


@dataclass
class PagedAttention(Operation[Tensor]):
    """Some of a step's spans attend causally to the cache, which holds their new keys already."""

    queries: Tensor  # [tokens, heads, head_dim]
    cache: Tensor  # [pages, 2, page_size, kv_heads, head_dim]
    table: PageTable
    most_spans: int
    scale: float
    into: Tensor  # like `queries`; only those spans' rows are written
    sinks: Tensor | None = field(default=None, kw_only=True)  # [heads] float32: the score of a key with no value

    def output(self) -> Tensor:
        return self.into

    @abstractmethod
    def present_spans(self) -> range:
        """Return the spans that it takes. This reads a tensor's values, so only the reference may ask."""

    @property
    def suits_native(self) -> bool:
        return self.queries.shape[2] <= native.WIDEST_HEAD

    def reference(self, out: Tensor) -> None:
        for span in self.present_spans():
            first, last = self.table.query_starts[span : span + 2].tolist()
            self._attend_span(out, slice(first, last), span, length=int(self.table.lengths[span]))

    def _attend_span(self, out: Tensor, tokens: slice, span: int, length: int) -> None:
        first_page = int(self.table.page_starts[span])
        pages = self.table.pages[first_page : first_page + ceil_div(length, self.cache.shape[2])]
        keys = self.cache[pages, 0].flatten(0, 1)[:length].float()
        values = self.cache[pages, 1].flatten(0, 1)[:length].float()
        self._attend(out[tokens], self.queries[tokens], keys, values, window=length)

    def _attend(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> None:
        """The queries belong to the last keys, and each sees the `window` keys that end with its own."""
        key_positions = torch.arange(len(keys), device=out.device)
        query_positions = key_positions[len(keys) - len(queries) :]
        for start in range(0, len(queries), REFERENCE_QUERIES):
            chunk = slice(start, start + REFERENCE_QUERIES)
            own = query_positions[chunk, None]
            is_visible = key_positions <= own
            if window < len(keys):
                is_visible &= key_positions > own - window
            if self.sinks is not None:
                out[chunk] = self._attend_with_sinks(queries[chunk], keys, values, is_visible, self.sinks)
                continue
            out[chunk] = torch.nn.functional.scaled_dot_product_attention(
                queries[chunk].float().transpose(0, 1)[None],
                keys.transpose(0, 1)[None],
                values.transpose(0, 1)[None],
                attn_mask=is_visible,
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)

    def _attend_with_sinks(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, sinks: Tensor
    ) -> Tensor:
        """A sink takes its share of the softmax from the keys. One head's scores are held at a time."""
        group = queries.shape[1] // keys.shape[1]
        attended = torch.empty_like(queries)
        for head, sink in enumerate(sinks):
            scores = (queries[:, head].float() @ keys[:, head // group].T).mul_(self.scale)
            scores.masked_fill_(~is_visible, -torch.inf)
            lse = torch.logaddexp(scores.logsumexp(dim=1, keepdim=True), sink)
            attended[:, head] = scores.sub_(lse).exp_() @ values[:, head // group]
        return attended

    @property
    def _most_keys(self) -> int:
        """The reference gathers at most this many keys for a span."""
        return self.table.max_length + self.cache.shape[2]

    def reference_scratch(self) -> int:
        _, _, _, kv_heads, head_dim = self.cache.shape
        queries = min(len(self.queries), REFERENCE_QUERIES)
        gathered = 3 * self._most_keys * kv_heads * head_dim
        masks = 2 * self._most_keys * (queries + 1)
        scores = 0 if self.sinks is None else masks
        return 4 * (gathered + masks + scores + 3 * queries * self.queries[0].numel())

    def scratch_per_thread(self) -> int:
        """Each thread has one block of scores, and its running sums."""
        queries = min(len(self.queries), REFERENCE_QUERIES)
        return 4 * (queries * (512 + self.queries.shape[2] + 2) + 512)

    @property
    def constants(self) -> dict[str, int]:
        _, _, page_size, kv_heads, head_dim = self.cache.shape
        return {
            "GROUP": self.queries.shape[1] // kv_heads,
            "KV_HEADS": kv_heads,
            "HEAD_DIM": head_dim,
            "PAGE_SIZE": page_size,
            "BLOCK_DIM": power_of_two(head_dim, least=16),
        }


@triton.jit
def attend_keys(
    acc: tl.tensor,
    exp_sum: tl.tensor,
    running_max: tl.tensor,
    queries: tl.tensor,
    last_visible: tl.tensor,
    head_cache: tl.tensor,
    pages: tl.tensor,
    start: int,
    end: int,
    scale_log2: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in one KV head's keys from `start`, which begins a page, to `end`.

    Without MASKED, they are whole blocks that every row sees.
    """
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * HEAD_DIM
    key = tl.arange(0, BLOCK_KEYS)
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    in_page = head_cache + (key % PAGE_SIZE * TOKEN_STRIDE)[:, None] + dim
    for first in range(start, end, BLOCK_KEYS):
        # Unwritten cache may hold NaN, which a zero weight would keep.
        written = key < (end - first if MASKED else BLOCK_KEYS)
        page = tl.load(pages + first // PAGE_SIZE + key // PAGE_SIZE, mask=written, other=0).to(tl.int64)
        entry = in_page + page[:, None] * (2 * PAGE_SIZE * TOKEN_STRIDE)
        inside = written[:, None] & (dim < HEAD_DIM)
        keys = widen(tl.load(entry, mask=inside, other=0.0), queries.dtype)
        values = widen(tl.load(entry + PAGE_SIZE * TOKEN_STRIDE, mask=inside, other=0.0), queries.dtype)

        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            products = tl.where(key[None, :] <= (last_visible - first)[:, None], products, -float("inf"))
        acc, exp_sum, running_max = fold(acc, exp_sum, running_max, products, scale_log2, values)
    return acc, exp_sum, running_max
