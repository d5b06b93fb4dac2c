"""DeepSeek-V4's heads attend to a window of recent tokens, to compressed keys of groups before it, and to a sink.

All heads share each key, which is its own value.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.attention.absorbed import fold_latents, latent_tiles
from snugllm.kernels.attention.softmax import LOG2_E, start_with_sinks
from snugllm.kernels.attention.splits import begin_split, find_split, is_surely_spare, store_split
from snugllm.kernels.codecs.loads import load_columns
from snugllm.kernels.fp8 import readable, widen
from snugllm.kernels.launch import FEW_TOKENS, Launch, Launcher, coarse_class, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import let_next_start
from snugllm.kernels.recent import RecentRows, find_place, find_rows
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


class CompressedKeys(NamedTuple):
    """Each token attends to the first keys of its own list of pages."""

    cache: Tensor  # [pages, keys in a page, width], or [pages, 1, slice width] if there are `fresh` keys
    page_starts: Tensor  # [step's tokens] int32, into `pages`
    pages: Tensor
    most: int  # that a token attends to
    fresh: RecentRows | None = None  # the last groups' keys, where pages hold them as `StoreSlices` leaves them


@dataclass
class CompressedAttention(Operation[Tensor]):
    """Some consecutive tokens of a step attend. One call takes at most `splits.MOST_TOKENS`."""

    queries: Tensor  # [tokens, heads, width]
    first_token: int
    lengths: Tensor  # [tokens] int32: the keys of the window and the compressed ones; 0 for padding, which comes last
    recent: RecentRows
    window: int
    compressed: CompressedKeys | None
    sinks: Tensor  # [heads] float32
    scale: float
    into: Tensor  # like `queries`

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        for row, length in enumerate(self.lengths[self.lengths > 0].tolist()):
            token = torch.tensor([self.first_token + row], device=out.device)
            near = min(int(self.recent.places.visible[token]), self.window)
            keys = self.recent.before(token, ages=torch.arange(near, device=out.device)).float()
            if self.compressed:
                keys = torch.cat([keys, *self._compressed_keys(self.compressed, token, count=length - near)])
            scores = torch.cat([self.queries[row].float() @ keys.T * self.scale, self.sinks[:, None]], dim=1)
            out[row] = scores.softmax(-1)[:, :-1] @ keys

    def _compressed_keys(self, compressed: CompressedKeys, token: Tensor, count: int) -> list[Tensor]:
        cache, page_starts, pages, _, fresh = compressed
        pages = pages[int(page_starts[token]) :]
        if fresh is None:
            return [cache[pages[: ceil_div(count, cache.shape[1])]].flatten(0, 1)[:count].float()]
        ratio = fresh.every
        slices = ratio // PAGE_SIZE
        end = int(fresh.places.visible[token])
        paged = max(0, (end - 1) // ratio - 1)
        whole = cache[pages[slices : slices * (paged + 1)]].view(paged, slices * cache.shape[2])
        ages = end - ratio * torch.arange(paged + 1, count + 1, device=token.device)
        return [whole[:, : self.queries.shape[2]].float(), fresh.before(token, ages).float()]

    def reference_scratch(self) -> int:
        _, heads, width = self.queries.shape
        keys = self.window + (self.compressed.most + PAGE_SIZE if self.compressed else 0)
        return self.recent.scratch(self.window + 2) + 4 * (keys + 1) * (5 * width + 4 * heads) + 8 * heads * width

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        _, heads, width = out.shape
        gpu = launcher.gpu
        tiled_for = coarse_class(self.tiled_tokens(len(out)))
        most_heads = 16 if tiled_for <= FEW_TOKENS else 64  # Few tokens have too few keys to fill the GPU.
        splits, tiling = latent_tiles(out, self.lengths, self.recent.rings, tiled_for, gpu, most_heads)
        args: dict[str, Any] = {}
        constants = {"BLOCK": power_of_two(width, least=16)}
        if self.compressed:
            cache, page_starts, pages, _, fresh = self.compressed
            args = {"cache": readable(cache, gpu), "page_starts": page_starts, "pages": pages}
            constants["PAGE_KEYS"] = cache.shape[1]
            if fresh:
                args |= {"fresh_rings": readable(fresh.rings, gpu), "fresh_rows": readable(fresh.step_rows, gpu)}
                constants |= {"FRESH_RING": fresh.rings.shape[1], "RATIO": fresh.every}
                constants["BLOCK"] = cache.shape[2] * fresh.every // PAGE_SIZE
        launcher(
            Launch(
                _compressed_attention,
                grid=lambda tile: (ceil_div(heads, tile["BLOCK_HEADS"]), len(splits.partials)),
                args={
                    **splits.args,
                    "queries": self.queries,
                    "first_token": self.first_token,
                    "rings": readable(self.recent.rings, gpu),
                    "step_rows": readable(self.recent.step_rows, gpu),
                    **self.recent.places.args,
                    "sinks": self.sinks,
                    "scale_log2": self.scale * LOG2_E,
                    **args,
                },
                constants={
                    "HEADS": heads,
                    "WIDTH": width,
                    "WINDOW": self.window,
                    "RING": self.recent.rings.shape[1],
                    **constants,
                },
                **tiling,
            )
        )
        splits.merge(launcher, tiled_for)


@triton.jit
def _load_sliced(
    cache: tl.tensor, pages: tl.tensor, key: tl.tensor, SLICES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Load some groups' keys from the pages of the groups that follow them."""
    SLICE: tl.constexpr = BLOCK // SLICES
    page = tl.load(pages + (key[:, None] + 1) * SLICES + tl.arange(0, SLICES)[None, :]).to(tl.int64)
    slices = tl.load(cache + page[:, :, None] * SLICE + tl.arange(0, SLICE)[None, None, :])
    return slices.reshape(key.shape[0], BLOCK)


@triton.jit(do_not_specialize=["tokens", "wanted", "first_token", "has_prompts"])
def _compressed_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    lengths: tl.tensor,
    tokens: int,
    wanted: int,
    queries: tl.tensor,
    first_token: int,
    rings: tl.tensor,
    step_rows: tl.tensor,
    visible: tl.tensor,
    token_spans: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    has_prompts: int,
    sinks: tl.tensor,
    scale_log2: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    cache: tl.tensor = None,
    page_starts: tl.tensor = None,
    pages: tl.tensor = None,
    PAGE_KEYS: tl.constexpr = 0,
    fresh_rings: tl.tensor = None,
    fresh_rows: tl.tensor = None,
    FRESH_RING: tl.constexpr = 0,
    RATIO: tl.constexpr = 0,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one split of one token's keys, for a block of heads.

    Those keys are the window, from the newest back, then any fresh ones, and then those in pages.
    """
    split = tl.program_id(1)
    if is_surely_spare(split, lengths, wanted):
        return
    row, first_split, split_count, start, end = find_split(split, lengths, tokens=tokens, wanted=wanted)
    token = (first_token + tl.minimum(row, tokens - 1)).to(tl.int32)
    place = find_place(token, visible, token_spans, slots, query_starts, has_prompts)
    position = place[1]
    near = tl.minimum(position + 1, WINDOW)
    unpaged = near
    if fresh_rings is not None:
        paged = tl.maximum(position // RATIO - 1, 0)
        unpaged += (position + 1) // RATIO - paged
    if cache is not None:
        pages += tl.load(page_starts + token)
    head = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    own_sinks = tl.load(sinks + head, head < HEADS, 0.0)
    begin_split(tokens, launch_pdl)
    if end == 0:
        return
    query = load_columns(queries + (row * HEADS + tl.minimum(head, HEADS - 1)) * WIDTH, 0, WIDTH, BLOCK)

    acc = tl.zeros((BLOCK_HEADS, BLOCK), tl.float32)
    exp_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    running_max = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32)
    exp_sum, running_max = start_with_sinks(exp_sum, running_max, own_sinks, is_first=start == 0)
    # Past the end, both loops read the last key again: unwritten memory may hold NaN, which a zero weight keeps.
    stop = tl.minimum(end, unpaged)
    for first in range(start, stop, BLOCK_KEYS):
        key = tl.minimum(first + tl.arange(0, BLOCK_KEYS), stop - 1)
        sources = find_rows(rings, step_rows, place, key, RING, WIDTH)
        if fresh_rings is not None:
            age = position + 1 - (paged + key - near + 1) * RATIO
            sources = tl.where(
                key < near, sources, find_rows(fresh_rings, fresh_rows, place, age, FRESH_RING, WIDTH, RATIO)
            )
        keys = widen(load_columns(sources, 0, WIDTH, BLOCK), query.dtype)
        acc, exp_sum, running_max = fold_latents(acc, exp_sum, running_max, query, keys, stop - first, scale_log2)
    if cache is not None:
        stop = end - unpaged
        for first in range(tl.maximum(start - unpaged, 0), stop, BLOCK_KEYS):
            key = tl.minimum(first + tl.arange(0, BLOCK_KEYS), stop - 1)
            if fresh_rings is not None:
                stored = _load_sliced(cache, pages, key, RATIO // _PAGE_SIZE, BLOCK)
            else:
                entry = tl.load(pages + key // PAGE_KEYS).to(tl.int64) * PAGE_KEYS + key % PAGE_KEYS
                stored = load_columns(cache + entry * WIDTH, 0, WIDTH, BLOCK)
            keys = widen(stored, query.dtype)
            acc, exp_sum, running_max = fold_latents(acc, exp_sum, running_max, query, keys, stop - first, scale_log2)

    let_next_start(launch_pdl)
    store_split(
        out=out,
        partials=partials,
        lse=lse,
        places=places,
        split=split,
        token=row,
        first_split=first_split,
        split_count=split_count,
        head=head,
        head_mask=head < HEADS,
        acc=acc,
        exp_sum=exp_sum,
        running_max=running_max,
        HEADS=HEADS,
        WIDTH=WIDTH,
    )
