"""This is attention for spans of one token, and for any drafts that follow it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.attention.gates import GateHeads, load_gates
from snugllm.kernels.attention.paged import PagedAttention, attend_keys
from snugllm.kernels.attention.softmax import LOG2_E, start_with_sinks
from snugllm.kernels.attention.splits import (
    MOST_TOKENS,
    PROGRAMS_EACH,
    Splits,
    begin_split,
    find_split,
    is_surely_spare,
    only_split,
    store_split,
)
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.fp8 import readable
from snugllm.kernels.launch import (
    FEW_TOKENS,
    PIPELINES,
    Launch,
    Launcher,
    Tile,
    coarse_class,
    doublings,
    power_of_two,
    present,
    shrinking,
    switches,
)
from snugllm.kernels.overlap import let_next_start
from snugllm.spec.sizes import ceil_div

_MOST_UNSPLIT_KEYS = 128  # One program reads so many sooner than a second launch could merge their splits.
_BELOW_ANY_SCORE = tl.constexpr(-1e30)


class DraftedRows(NamedTuple):
    """With drafts, each span is a row of several tokens, which share the reading of its keys."""

    width: int
    visible: Tensor  # [tokens] how many of its span's keys each token sees
    first_pages: Tensor  # [tokens] its span's entry of `page_starts`


@dataclass
class DecodeAttention(PagedAttention):
    """Its spans are the step's first, so span i is row i. The table gives all that follow them a length of 0."""

    gates: Tensor | None = None  # as `GateHeads` takes them
    drafted: DraftedRows | None = None

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def present_spans(self) -> range:
        return range(int(self.table.lengths[: self.most_spans].count_nonzero()))

    def reference(self, out: Tensor) -> None:
        if self.drafted:
            self._token_by_token(self.drafted).reference(out)
            return
        decodes = len(self.present_spans())
        for span, length in enumerate(self.table.lengths[:decodes].tolist()):
            self._attend_span(out, slice(span, span + 1), span, length)
        if self.gates is not None:
            GateHeads(out[:decodes], self.gates[:decodes]).reference(out[:decodes])

    def _token_by_token(self, drafted: DraftedRows) -> "DecodeAttention":
        """Return the same attention, with each token as a span of its own."""
        table = replace(self.table, lengths=drafted.visible, page_starts=drafted.first_pages)
        return replace(self, table=table, most_spans=self.most_spans * drafted.width, drafted=None)

    def reference_scratch(self) -> int:
        gating = 0 if self.gates is None else GateHeads(self.into, self.gates).reference_scratch()
        return max(super().reference_scratch(), gating)

    def native(self, out: Tensor) -> None:
        if self.drafted:
            self._token_by_token(self.drafted).native(out)
            return
        table = self.table
        _, _, page_size, kv_heads, head_dim = self.cache.shape
        native.call(
            "decode_attention",
            out=out,
            queries=self.queries,
            gates=self.gates,
            sinks=self.sinks,
            lengths=table.lengths,
            page_starts=table.page_starts,
            pages=table.pages,
            cache=self.cache,
            page_size=page_size,
            kv_heads=kv_heads,
            head_dim=head_dim,
            spans=self.most_spans,
            heads=out.shape[1],
            gates_pitch=0 if self.gates is None else self.gates.stride(0),
            scale=self.scale,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        for first in range(0, self.most_spans, MOST_TOKENS):
            self._launch(out, slice(first, min(first + MOST_TOKENS, self.most_spans)), launcher)

    def _launch(self, out: Tensor, spans: slice, launcher: Launcher) -> None:
        constants = self.constants
        width = self.drafted.width if self.drafted else 1
        tokens = slice(spans.start * width, spans.stop * width)
        group = constants["GROUP"] * width
        kv_heads = constants["KV_HEADS"]
        tiled_for = coarse_class(min(self.tiled_tokens(self.most_spans), MOST_TOKENS))
        programs = PROGRAMS_EACH * launcher.gpu.multiprocessors
        by_span = out[tokens].view(-1, width * out.shape[1], out.shape[2])
        splits = Splits.of(by_span, self.table.lengths[spans], programs=programs, programs_per_split=kv_heads)
        may_split = self.table.max_length > _MOST_UNSPLIT_KEYS
        most_splits = len(splits.partials) if may_split else splits.tokens
        best = _best_tile(tiled_for, group, constants["BLOCK_DIM"], out.itemsize, may_split=may_split)
        gates = None
        if self.gates is not None:
            gates = self.gates[tokens]
            constants["GATE_ROWS"] = gates.shape[1]
        visible = None
        if self.drafted:
            visible = self.drafted.visible[tokens]
            constants["WIDTH"] = width
        launcher(
            Launch(
                _decode_attention,
                grid=lambda tile: (kv_heads * ceil_div(group, tile["BLOCK_HEADS"]), most_splits),
                args={
                    **splits.args,
                    "queries": self.queries[tokens],
                    "cache": readable(self.cache, launcher.gpu),
                    "page_starts": self.table.page_starts[spans],
                    "pages": self.table.pages,
                    "scale_log2": self.scale * LOG2_E,
                    **present(sinks=self.sinks, gates=gates, visible=visible),
                },
                constants=constants | switches(UNSPLIT=not may_split),
                tiles=shrinking(best, BLOCK_KEYS=16, BLOCK_HEADS=16),
                size_class=tiled_for,
                choices={"BLOCK_KEYS": doublings(16, 128), **PIPELINES},
            )
        )
        if may_split:
            splits.merge(launcher, tiled_for)


def _best_tile(tokens: int, group: int, block_dim: int, item_size: int, *, may_split: bool) -> Tile:
    heads = power_of_two(group, least=16, most=64)
    if item_size == 4:  # float32 has no matrix instructions, and a large tile would spill.
        return {"BLOCK_HEADS": heads, "BLOCK_KEYS": 16, "num_warps": 4, "num_stages": 3}
    if block_dim > 256:
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 32, "num_warps": 8, "num_stages": 3}
    if block_dim <= 64 and heads == 16 and not may_split:  # All the keys are fetched at once.
        return {"BLOCK_HEADS": heads, "BLOCK_KEYS": _MOST_UNSPLIT_KEYS, "num_warps": 4, "num_stages": 3}
    # Fetching page numbers takes half of the stages. Wider heads have fewer keys in a block of as many bytes.
    keys = 32 if block_dim > 128 and tokens > FEW_TOKENS else 64
    if heads > 16:
        return {"BLOCK_HEADS": heads, "BLOCK_KEYS": keys, "num_warps": 4, "num_stages": 5}
    # Programs stay small where they share a multiprocessor: with the next GEMV for few tokens, and each other for many.
    is_deep = FEW_TOKENS < tokens <= 64
    return {"BLOCK_HEADS": heads, "BLOCK_KEYS": keys, "num_warps": 4, "num_stages": 7 if is_deep else 3}


@triton.jit(do_not_specialize=["tokens", "wanted"])
def _decode_attention(
    out: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    places: tl.tensor,
    lengths: tl.tensor,
    tokens: int,
    wanted: int,
    queries: tl.tensor,
    cache: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    scale_log2: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    sinks: tl.tensor = None,
    gates: tl.tensor = None,
    GATE_ROWS: tl.constexpr = 0,
    UNSPLIT: tl.constexpr = False,
    visible: tl.tensor = None,
    WIDTH: tl.constexpr = 1,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one split of one span, for query heads that share a KV head, of all the span's tokens."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    split = tl.program_id(1)
    if UNSPLIT:
        span, first_split, split_count, start, end = only_split(split, lengths)
    else:
        if is_surely_spare(split, lengths, wanted):
            return
        span, first_split, split_count, start, end = find_split(split, lengths, tokens, wanted)
    span_pages = pages + tl.load(page_starts + span, mask=end > 0, other=0)
    begin_split(tokens, launch_pdl)
    if end == 0:
        return
    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    is_member = member < WIDTH * GROUP
    column = member // GROUP if WIDTH > 1 else 0  # the token's place in its row
    head = kv_head * GROUP + member - column * GROUP
    token = span * WIDTH + column
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = is_member[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (token * HEADS + head)[:, None] * HEAD_DIM + dim, mask=inside, other=0.0)
    if gates is not None:
        gated = token[:, None] if WIDTH > 1 else token
        gate = load_gates(gates, token=gated, head=head[:, None], dim=dim, mask=inside, ROWS=GATE_ROWS, WIDTH=HEAD_DIM)

    exp_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    running_max = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32)
    last_visible = tl.full((BLOCK_HEADS,), end - 1, tl.int32)
    if WIDTH > 1:  # A token may see none of the last split, which then counts as one key of no weight.
        last_visible = tl.minimum(tl.load(visible + token, mask=is_member, other=0), end) - 1
        exp_sum += 1
        running_max = tl.maximum(running_max, _BELOW_ANY_SCORE)
    if sinks is not None:
        own_sinks = tl.load(sinks + head, mask=is_member, other=0.0)
        exp_sum, running_max = start_with_sinks(exp_sum, running_max, own_sinks, is_first=start == 0)
    acc, exp_sum, running_max = attend_keys(
        acc=tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32),
        exp_sum=exp_sum,
        running_max=running_max,
        queries=query,
        last_visible=last_visible,
        head_cache=cache + kv_head * HEAD_DIM,
        pages=span_pages,
        start=start,
        end=end,
        scale_log2=scale_log2,
        KV_HEADS=KV_HEADS,
        HEAD_DIM=HEAD_DIM,
        PAGE_SIZE=PAGE_SIZE,
        BLOCK_DIM=BLOCK_DIM,
        BLOCK_KEYS=BLOCK_KEYS,
        MASKED=True,
    )
    let_next_start(launch_pdl)
    if gates is not None:  # Merging is linear, so each split may be gated by itself.
        acc *= tl.sigmoid(gate.to(tl.float32))
    store_split(
        out=out,
        partials=partials,
        lse=lse,
        places=places,
        split=split,
        token=span,
        first_split=first_split,
        split_count=split_count,
        head=column * HEADS + head,
        head_mask=is_member,
        acc=acc,
        exp_sum=exp_sum,
        running_max=running_max,
        HEADS=WIDTH * HEADS,
        WIDTH=HEAD_DIM,
    )
