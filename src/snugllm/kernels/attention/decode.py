"""This is attention for spans of one token."""

from dataclasses import dataclass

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


@dataclass
class DecodeAttention(PagedAttention):
    """Its spans are the step's first, so span i is token i. The table gives all that follow them a length of 0."""

    gates: Tensor | None = None  # as `GateHeads` takes them

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def present_spans(self) -> range:
        return range(int(self.table.lengths[: self.most_spans].count_nonzero()))

    def reference(self, out: Tensor) -> None:
        super().reference(out)
        if self.gates is not None:
            decodes = len(self.present_spans())
            GateHeads(out[:decodes], self.gates[:decodes]).reference(out[:decodes])

    def reference_scratch(self) -> int:
        gating = 0 if self.gates is None else GateHeads(self.into, self.gates).reference_scratch()
        return max(super().reference_scratch(), gating)

    def native(self, out: Tensor) -> None:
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
        group = constants["GROUP"]
        kv_heads = constants["KV_HEADS"]
        tiled_for = coarse_class(min(self.tiled_tokens(self.most_spans), MOST_TOKENS))
        programs = PROGRAMS_EACH * launcher.gpu.multiprocessors
        splits = Splits.of(out[spans], self.table.lengths[spans], programs=programs, programs_per_split=kv_heads)
        may_split = self.table.max_length > _MOST_UNSPLIT_KEYS
        most_splits = len(splits.partials) if may_split else splits.tokens
        best = _best_tile(tiled_for, group, constants["BLOCK_DIM"], out.itemsize, may_split=may_split)
        gates = None
        if self.gates is not None:
            gates = self.gates[spans]
            constants["GATE_ROWS"] = gates.shape[1]
        launcher(
            Launch(
                _decode_attention,
                grid=lambda tile: (kv_heads * ceil_div(group, tile["BLOCK_HEADS"]), most_splits),
                args={
                    **splits.args,
                    "queries": self.queries[spans],
                    "cache": readable(self.cache, launcher.gpu),
                    "page_starts": self.table.page_starts[spans],
                    "pages": self.table.pages,
                    "scale_log2": self.scale * LOG2_E,
                    **present(sinks=self.sinks, gates=gates),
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
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes one split of one span, for query heads that share a KV head."""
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
    head = kv_head * GROUP + member
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (member < GROUP)[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + (span * KV_HEADS * GROUP + head)[:, None] * HEAD_DIM + dim, mask=inside, other=0.0)
    if gates is not None:
        gate = load_gates(gates, token=span, head=head[:, None], dim=dim, mask=inside, ROWS=GATE_ROWS, WIDTH=HEAD_DIM)

    exp_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    running_max = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32)
    if sinks is not None:
        own_sinks = tl.load(sinks + head, mask=member < GROUP, other=0.0)
        exp_sum, running_max = start_with_sinks(exp_sum, running_max, own_sinks, is_first=start == 0)
    acc, exp_sum, running_max = attend_keys(
        acc=tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32),
        exp_sum=exp_sum,
        running_max=running_max,
        queries=query,
        last_visible=tl.full((BLOCK_HEADS,), end - 1, tl.int32),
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
        head=head,
        head_mask=member < GROUP,
        acc=acc,
        exp_sum=exp_sum,
        running_max=running_max,
        HEADS=KV_HEADS * GROUP,
        WIDTH=HEAD_DIM,
    )
