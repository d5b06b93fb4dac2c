"""Operations on random inputs of awkward shapes, and a check of their Triton path against their reference."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from snugllm.engine.startup.probe import probe
from snugllm.kernels.activation import GatedActivation
from snugllm.kernels.attention.decode import DecodeAttention, DraftedRows
from snugllm.kernels.attention.gates import GateHeads
from snugllm.kernels.attention.gather import EntryParts, GatherKv
from snugllm.kernels.attention.join_rotary import JoinRotary
from snugllm.kernels.attention.latent_rope import LatentRopeAndCache
from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.attention.prefill import PrefillAttention
from snugllm.kernels.attention.ring_copies import CopyToRings, SnapshotRings
from snugllm.kernels.attention.rope import RopeAndCache
from snugllm.kernels.attention.scale_heads import ScaleHeads
from snugllm.kernels.backend import Target
from snugllm.kernels.embedding import Embed
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Route, Routing
from snugllm.kernels.fp8 import FP8
from snugllm.kernels.matmul.linear import CUBLAS, Linear
from snugllm.kernels.matmul.per_head import PerHeadMatmul
from snugllm.kernels.norm import AddRmsNorm
from snugllm.kernels.sampling.sample import Sample, SampleWork
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.kernels.soft_cap import SoftCap
from snugllm.kernels.streams.attended import AttendToResiduals
from snugllm.kernels.streams.sandwich import SandwichNorm
from snugllm.planner.tiles import choose_tile
from snugllm.spec.activation import GELU_TANH, SILU, Activation
from snugllm.spec.machine import Gpu
from snugllm.spec.options import Options
from snugllm.spec.routing import RouterSpec
from snugllm.spec.sizes import ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE
from tests.support.batches import ints
from tests.support.matrices import BLOCK_KINDS, KINDS, matrix
from tests.support.parity import relative_error
from tests.support.recurrent import RECURRENT_CASES
from tests.support.rows import ROW_CASES
from tests.support.sparse import SPARSE_CASES
from tests.support.streams import STREAM_CASES

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FP8_ACTIVATIONS = 6e-2
CLAMPED = Activation("clamped_swiglu", slope=1.702, limit=1.25)  # Random inputs often reach this limit.
SITU = Activation("situ", limit=1.5, up_limit=25.0)


def norm(dtype, tokens, width, alone=False, zero_centred=False):
    x, residual, weight = (torch.randn(s, dtype=dtype) for s in ((tokens, width), (tokens, width), width))
    return AddRmsNorm(x, None if alone else residual, weight, eps=0.1, scale=0.22, zero_centred=zero_centred)


def sandwich(dtype, width, readers=1, after_experts=False, ends_layer=False):
    def random(*shape):
        return torch.randn(shape, dtype=dtype)

    return SandwichNorm(
        x=3 * random(3, width),
        residual=random(3, width),
        post_weight=random(width),
        next_weights=random(readers, width),
        eps=0.1,
        from_experts=random(3, width) / 4 if after_experts else None,
        branch_weights=random(2, width) if after_experts else None,
        layer_scalar=torch.tensor([0.6], dtype=dtype) if ends_layer else None,
    )


def soft_cap(dtype, vocab, spread):
    return SoftCap(spread * torch.randn(3, vocab), cap=30.0)


def activation(dtype, tokens, width, function=SILU, weighted=False):
    weights = torch.rand(tokens, 5) if weighted else None
    return GatedActivation(torch.randn(tokens, 2 * width, dtype=dtype), function, weights)


def rope(dtype, heads, kv_heads, head_dim, qk_norm, turned=None, cache_dtype=None, scaled=False, **options):
    query_rows = 2 * heads if options.get("gated") else heads
    kv_rows = kv_heads if options.get("keys_are_values") else 2 * kv_heads
    return RopeAndCache(
        qkv=torch.randn(4, query_rows + kv_rows, head_dim, dtype=dtype),
        cache=torch.randn(3, 2, PAGE_SIZE, kv_heads, head_dim).to(cache_dtype or dtype),
        rotations=torch.randn(50, turned or head_dim),
        positions=ints([0, 49, 7, 3]),
        locations=ints([47, 0, -1, 17]),
        norm_weights=torch.randn(2, head_dim, dtype=dtype) if qk_norm else None,
        eps=0.1,
        cache_scales=0.003 + torch.rand(2, kv_heads) ** 4 if scaled else None,
        **options,
    )


def latent_rope(dtype, heads, rank, nope, turned, interleaved, cache_dtype=None, scaled=False, rotates=True):
    return LatentRopeAndCache(
        queries=torch.randn(4, heads, nope + turned, dtype=dtype),
        entries=torch.randn(4, rank + turned, dtype=dtype),
        cache=torch.randn(3, PAGE_SIZE, rank + turned).to(cache_dtype or dtype),
        rotations=torch.randn(50, turned) if rotates else None,
        positions=ints([0, 49, 7, 3]),
        locations=ints([47, 0, -1, 17]),
        norm_weight=torch.randn(rank, dtype=dtype),
        eps=0.1,
        interleaved=interleaved,
        cache_scale=torch.tensor([[0.003]]) if scaled else None,
    )


def scale_heads(dtype, heads, kv_heads, head_dim, side):
    return ScaleHeads(torch.randn(3, heads, head_dim, dtype=dtype), torch.rand(2, kv_heads), side)


def gate_heads(dtype, heads, head_dim, rows_each=2):
    attended, gates = (torch.randn(3, rows, head_dim, dtype=dtype) for rows in (heads, rows_each * heads + 2))
    return GateHeads(attended, gates, rows_each)


def residuals(dtype, count, width, is_first=False, tokens=3):
    kept = (torch.randn(count, tokens, width) * torch.rand(count, tokens, 1) * 9).to(dtype)
    if is_first:
        kept[-1] = torch.nan
    query, key_weight, weight = torch.randn(3, width, dtype=dtype).unbind()
    x = torch.randn(tokens, width, dtype=dtype)
    return AttendToResiduals(x, kept, is_first, query * width**-0.5, key_weight.clone(), weight.clone(), eps=0.1)


def copy_to_rings(dtype, kv_heads, head_dim, cache_dtype=None):
    step_cache, rings = (torch.randn(n, 2, PAGE_SIZE, kv_heads, head_dim).to(cache_dtype or dtype) for n in (2, 3))
    return CopyToRings(step_cache, ints([47, *[-1] * 15, 0, 17, -1]), into=rings)


def snapshot_rings(dtype, window, spans, kv_heads=3, head_dim=90, cache_dtype=None):
    """`spans` holds the cached tokens, the new ones and the snapshot's length, or 0. The first is a decode."""
    ring_pages = ceil_div(window, PAGE_SIZE)
    starts = ints([0, *(new for _, new, _ in spans)]).cumsum(0).int()
    page_counts = (len(spans) * ring_pages, ceil_div(int(starts[-1]), PAGE_SIZE), len(spans) * ring_pages)
    rings, step_cache, snapshots = (
        torch.randn(pages, 2, PAGE_SIZE, kv_heads, head_dim).to(cache_dtype or dtype) for pages in page_counts
    )
    lengths = ints([cached + new for cached, new, _ in spans])
    slots, rows = (torch.randperm(len(spans), dtype=torch.int32) for _ in range(2))
    table = PageTable(starts, lengths, slots * ring_pages, torch.arange(len(rings), dtype=torch.int32), window)
    taken = ints([length for _, _, length in spans])
    rows[taken == 0] = -1
    return SnapshotRings(rings, step_cache, table, ints([1, len(spans)]), rows, taken, window, into=snapshots)


def linear(dtype, tokens, rows, columns, kind, bias=True):
    weights = matrix(kind, dtype, rows, columns)
    return Linear(torch.randn(tokens, columns, dtype=dtype), weights, torch.randn(rows, dtype=dtype) if bias else None)


def embed(dtype, tokens, rows, columns, kind):
    return Embed(torch.randint(rows, (tokens,), dtype=torch.int32), matrix(kind, dtype, rows, columns), dtype)


def per_head(dtype, tokens, kind, absorb, heads=2, run=70, rows=range(30, 70), rank=150):
    x = torch.randn(tokens, heads, len(rows) + 6 if absorb else rank, dtype=dtype)
    return PerHeadMatmul(x, matrix(kind, dtype, heads * run, rank), rows, absorb)


def attention(dtype, heads, kv_heads, head_dim, spans, first=0, cache_dtype=None, sinks=False, gated=False):
    """`spans` holds (cached, new) tokens. Pages are shuffled, and all that is not in a span is NaN."""
    lengths = [cached + new for cached, new in spans]
    page_counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    pages = torch.randperm(sum(page_counts) + 2, dtype=torch.int32)
    cache = torch.full((len(pages), 2, PAGE_SIZE, kv_heads, head_dim), torch.nan, dtype=dtype)
    for length, own in zip(lengths, pages[:-2].split(page_counts), strict=True):
        position = torch.arange(length)
        entries = torch.randn(length, 2, kv_heads, head_dim, dtype=dtype)
        cache[own[position // PAGE_SIZE], :, position % PAGE_SIZE] = entries
    counts = [max(new, 1) for _, new in spans]  # Padding, which is (0, 0), comes last. It has a query and no keys.
    starts = (ints([0, *values]).cumsum(0).int() for values in (counts, page_counts))
    table = PageTable(next(starts), ints(lengths), next(starts), pages, max(lengths))
    queries = torch.randn(sum(counts), heads, head_dim, dtype=dtype)
    cache = cache.to(cache_dtype or dtype)
    common = (queries, cache, table, len(spans) - first, 2 * head_dim**-0.5, torch.randn_like(queries))
    sinks = 5 + 2 * torch.randn(heads) if sinks else None
    if max(counts) > 1:
        return PrefillAttention(*common, ints([first, len(spans)]), sinks=sinks)
    gates = torch.randn(len(queries), 2 * (heads + kv_heads), head_dim, dtype=dtype) if gated else None
    return DecodeAttention(*common, gates=gates, sinks=sinks)


def gather_kv(dtype, page_shape, parts, pages=None, cache_dtype=None):
    cache = torch.randn(4, *page_shape).to(cache_dtype or dtype)
    return GatherKv(cache, ints([3, 0, 2, 1] if pages else [47, 0, -1, 17, 63]), parts, dtype, pages)


def join_rotary(dtype, tokens, heads, nope, turned, value):
    by_head = (torch.randn(tokens, heads, width, dtype=dtype) for width in (nope + turned, turned, nope + value))
    return JoinRotary(*by_head, torch.randn(tokens, turned, dtype=dtype))


def route(dtype, tokens, experts, gate_columns=0, biased=False, scaled=False, hashed=False, **settings):
    spec = RouterSpec(**settings)
    bias = None if spec.is_softmax else torch.randn(experts) - 1
    return Route(
        3 * torch.randn(tokens, experts + gate_columns),
        spec,
        bias,
        visible=ints([7] * (tokens - 1) + [0]),
        logit_bias=torch.randn(experts) if biased else None,
        expert_scales=torch.rand(experts) if scaled else None,
        gate_columns=gate_columns,
        experts_by_token=torch.rand(9, experts).topk(spec.top_k).indices.int() if hashed else None,
        token_ids=torch.randint(9, (tokens,), dtype=torch.int32) if hashed else None,
    )


def sample(dtype, vocab, rows, work):
    """Each of `rows` changes some settings. Logits are coarse, so that some tie at every cut."""
    neutral = SampleSettings(1, 0, 1, 0, 1, 0, 0, 0)
    settings = torch.tensor([neutral._replace(**{"uniform": torch.rand(()).item()} | row) for row in rows])
    logits = (24 * torch.randn(len(rows), vocab)).round() / 8
    work = SampleWork(penalise=False, mask_and_bias=False)._replace(**work)
    return Sample(logits, settings, work, None, None, None, None, into=torch.full((len(rows),), -9))


def spoilt_sample(dtype, work):
    """Rows with a NaN, with an overflow, with nothing but NaN and with nothing at all, and then a sound one."""
    operation = sample(dtype, 4099, [{}] * 5, work)
    operation.logits[0, 4000], operation.logits[1, 7] = torch.nan, torch.inf
    operation.logits[2], operation.logits[3] = torch.nan, -torch.inf
    return operation


def experts(
    dtype,
    tokens,
    count,
    top_k,
    hidden,
    width,
    slots=None,
    kind="plain",
    shared=False,
    function=SILU,
    padding=0,
    bias=False,
):
    """Low experts are popular. Slots are shuffled, and the experts beyond `slots` are elsewhere."""
    slots = count if slots is None else slots
    weights, chosen = (torch.rand(tokens, count) + torch.linspace(1, 0, count)).topk(top_k)
    chosen[tokens - padding :] = -1
    slot_of = torch.randperm(count, dtype=torch.int32)
    return FusedExperts(
        torch.randn(tokens, hidden, dtype=dtype),
        Routing(chosen.int(), weights),
        slot_of.masked_fill(slot_of >= slots, -1),
        gate_up=matrix(kind, dtype, 2 * width, hidden, stack=(slots,)),
        down=matrix(kind, dtype, hidden, width, stack=(slots,)),
        shared=torch.randn(tokens, hidden, dtype=dtype) if shared else None,
        activation=function,
        gate_up_bias=torch.randn(slots, 2 * width, dtype=dtype) if bias else None,
        down_bias=torch.randn(slots, hidden, dtype=dtype) if bias else None,
    )


def drafted_attention(dtype, width, lengths, is_causal=True, **sizes):
    """Each row has its length, and the tokens of it that are in use. The last row is padding."""
    plain = attention(dtype, spans=[*((length - 1, 1) for length, _ in lengths), (0, 0)], **sizes)
    visible = [
        min(length - used + 1 + column, length) if is_causal else length
        for length, used in [*lengths, (0, 0)]
        for column in range(width)
    ]

    def by_token(rows):
        return None if rows is None else torch.randn(len(visible), *rows.shape[1:], dtype=dtype)

    rows = DraftedRows(width, ints(visible), plain.table.page_starts[: len(lengths) + 1].repeat_interleave(width))
    return replace(
        plain, queries=by_token(plain.queries), into=by_token(plain.into), gates=by_token(plain.gates), drafted=rows
    )


DECODES = [(0, 1), (15, 1), (16, 1), (333, 1), (0, 0)]
PREFILLS = [(20, 1), (0, 1), (0, 2), (0, 37), (150, 3), (77, 70)]

SNAPSHOTS = [(9, 1, 0), (0, 20, 16), (5, 9, 0), (30, 7, 32), (3, 90, 80), (100, 17, 112)]

UNCUT = [{}, {"temperature": 0}, {"temperature": 3, "min_p": 0.1}, {"uniform": 0, "min_p": 0.1}]
CUT = [{"top_k": 1}, {"top_p": 0}, {"top_p": 0.9, "temperature": 2}, {"top_k": 40, "top_p": 0.8, "temperature": 9}]

QUANTISED = [kind for kind in KINDS if kind != "plain"]


def cases_in_blocks(kind):
    """Return a case of each kernel that reads a matrix. No row is a whole number of tiles, if its blocks allow that."""
    columns = partial(round_up, unit=BLOCK_KINDS[kind])
    return {
        f"linear-{kind}": partial(linear, tokens=5, rows=39, columns=columns(290), kind=kind),
        f"vector-{kind}": partial(linear, tokens=1, rows=13, columns=columns(580), kind=kind),
        f"embed-{kind}": partial(embed, tokens=2, rows=9, columns=columns(1030), kind=kind),
        f"linear-decoded-{kind}": partial(linear, tokens=130, rows=45, columns=columns(290), kind=kind),
        **{
            f"experts-{kind}-{tokens}": partial(
                experts, tokens=tokens, count=3, top_k=2, hidden=columns(70), width=columns(40), kind=kind
            )
            for tokens in (1, 9)
        },
        f"absorb-{kind}": partial(per_head, tokens=2, kind=kind, absorb=True, rank=columns(140)),
        f"expand-{kind}": partial(per_head, tokens=19, kind=kind, absorb=False, rank=columns(140)),
    }


BLOCK_CASES = {name: case for kind in BLOCK_KINDS for name, case in cases_in_blocks(kind).items()}

CASES = {
    **RECURRENT_CASES,
    **ROW_CASES,
    **SPARSE_CASES,
    **STREAM_CASES,
    **{  # On Hopper, these have their weights on the left.
        f"experts-left-{tokens}": partial(experts, tokens=tokens, count=3, top_k=2, hidden=192, width=64, kind="mxfp4")
        for tokens in (9, 40)
    },
    "norm-alone": partial(norm, tokens=3, width=77, alone=True),
    "norm-odd": partial(norm, tokens=3, width=577),
    "norm-one": partial(norm, tokens=1, width=2048),
    "norm-zero-centred": partial(norm, tokens=3, width=77, zero_centred=True),
    "sandwich-after-mlp": partial(sandwich, width=77, ends_layer=True),
    "sandwich-before-experts": partial(sandwich, width=2816, readers=3),
    "sandwich-after-experts": partial(sandwich, width=577, after_experts=True, ends_layer=True),
    "residuals-embedding": partial(residuals, count=1, width=77, is_first=True),
    "residuals-new": partial(residuals, count=2, width=577, is_first=True),
    "residuals-nine": partial(residuals, count=9, width=7168),
    "soft_cap": partial(soft_cap, vocab=4099, spread=40),
    "soft_cap-small": partial(soft_cap, vocab=77, spread=0.01),
    "activation": partial(activation, tokens=3, width=1031),
    "activation-gelu": partial(activation, tokens=3, width=1031, function=GELU_TANH),
    "activation-clamped-weighted": partial(activation, tokens=3, width=1031, function=CLAMPED, weighted=True),
    "activation-clamped-silu": partial(
        activation, tokens=3, width=1031, function=Activation("clamped_silu", limit=0.9)
    ),
    "activation-situ": partial(activation, tokens=3, width=1031, function=SITU),
    "rope-9x3": partial(rope, heads=9, kv_heads=3, head_dim=64, qk_norm=False),
    "rope-5x1-norm": partial(rope, heads=5, kv_heads=1, head_dim=22, qk_norm=True),
    "rope-partial": partial(rope, heads=6, kv_heads=2, head_dim=22, qk_norm=True, turned=10),
    "rope-fp8": partial(rope, heads=2, kv_heads=1, head_dim=128, qk_norm=False, turned=64, cache_dtype=FP8),
    "rope-gated": partial(
        rope, heads=6, kv_heads=2, head_dim=256, qk_norm=True, turned=64, gated=True, zero_centred=True
    ),
    "rope-proportional": partial(
        rope, heads=3, kv_heads=3, head_dim=22, qk_norm=True, turned=6, rotary_width=22, norms_values=True
    ),
    "rope-keys-are-values": partial(
        rope,
        heads=4,
        kv_heads=2,
        head_dim=512,
        qk_norm=True,
        turned=128,
        rotary_width=512,
        norms_values=True,
        keys_are_values=True,
    ),
    "gate_heads": partial(gate_heads, heads=35, head_dim=70),
    "gate_heads-own-projection": partial(gate_heads, heads=5, head_dim=18, rows_each=1),
    "copy_to_rings": partial(copy_to_rings, kv_heads=5, head_dim=250),
    "copy_to_rings-fp8": partial(copy_to_rings, kv_heads=1, head_dim=10, cache_dtype=FP8),
    "snapshot_rings": partial(snapshot_rings, window=21, spans=SNAPSHOTS),
    "snapshot_rings-fp8": partial(snapshot_rings, window=32, spans=SNAPSHOTS, head_dim=10, cache_dtype=FP8),
    "latent-rope": partial(latent_rope, heads=20, rank=40, nope=10, turned=6, interleaved=True),
    "latent-rope-halves": partial(latent_rope, heads=1, rank=21, nope=7, turned=12, interleaved=False),
    "latent-rope-none": partial(
        latent_rope, heads=2, rank=21, nope=7, turned=12, interleaved=False, rotates=False, cache_dtype=FP8
    ),
    "latent-rope-fp8": partial(latent_rope, heads=3, rank=512, nope=128, turned=64, interleaved=True, cache_dtype=FP8),
    "rope-fp8-scaled": partial(
        rope, heads=9, kv_heads=3, head_dim=22, qk_norm=True, turned=10, cache_dtype=FP8, scaled=True
    ),
    "latent-rope-fp8-scaled": partial(
        latent_rope, heads=3, rank=40, nope=10, turned=6, interleaved=True, cache_dtype=FP8, scaled=True
    ),
    "scale_heads": partial(scale_heads, heads=15, kv_heads=3, head_dim=70, side=1),
    "gather_kv-grouped": partial(
        gather_kv, page_shape=(2, PAGE_SIZE, 3, 10), parts=EntryParts.key_and_value(30), cache_dtype=FP8
    ),
    "gather_kv-latent": partial(
        gather_kv, page_shape=(PAGE_SIZE, 46), parts=EntryParts.latent_and_rotary_key(rank=40, rope=6)
    ),
    "gather_kv-pages": partial(
        gather_kv,
        page_shape=(PAGE_SIZE, 576),
        parts=EntryParts.latent_and_rotary_key(rank=512, rope=64),
        pages=range(1, 4),
        cache_dtype=FP8,
    ),
    "join-rotary": partial(join_rotary, tokens=3, heads=20, nope=10, turned=6, value=18),
    "decode-fp8": partial(attention, heads=4, kv_heads=2, head_dim=24, spans=DECODES, cache_dtype=FP8),
    "prefill-fp8": partial(attention, heads=2, kv_heads=1, head_dim=64, spans=PREFILLS, first=2, cache_dtype=FP8),
    "decode-12x4": partial(attention, heads=12, kv_heads=4, head_dim=64, spans=DECODES),
    "decode-3x3": partial(attention, heads=3, kv_heads=3, head_dim=10, spans=DECODES),
    "decode-uneven": partial(attention, heads=1, kv_heads=1, head_dim=16, spans=[(70, 1), (900, 1), (200, 1), (0, 0)]),
    "decode-71x1": partial(attention, heads=71, kv_heads=1, head_dim=80, spans=[(200, 1)]),
    "decode-sinks": partial(attention, heads=6, kv_heads=2, head_dim=24, spans=DECODES, sinks=True),
    "decode-gated": partial(attention, heads=6, kv_heads=2, head_dim=24, spans=DECODES, gated=True),
    "decode-unsplit": partial(
        attention, heads=6, kv_heads=2, head_dim=24, spans=[(127, 1), (3, 1), (0, 0)], sinks=True, gated=True
    ),
    "decode-drafts": partial(  # The first tokens of the long rows see nothing of their last split.
        drafted_attention, width=4, lengths=[(130, 4), (5, 2), (65, 3)], heads=6, kv_heads=2, head_dim=24
    ),
    "decode-drafts-wide": partial(
        drafted_attention, width=12, lengths=[(197, 12)], heads=7, kv_heads=1, head_dim=16, sinks=True, gated=True
    ),
    "decode-drafts-both-ways": partial(
        drafted_attention, width=3, lengths=[(40, 3), (9, 1)], is_causal=False, heads=2, kv_heads=2, head_dim=16
    ),
    "decode-512": partial(attention, heads=8, kv_heads=1, head_dim=512, spans=[(140, 1), (3, 1)]),
    "prefill-512": partial(attention, heads=8, kv_heads=1, head_dim=512, spans=[(70, 11)]),
    "prefill-256": partial(attention, heads=2, kv_heads=1, head_dim=256, spans=[(70, 41)]),
    "prefill-sinks": partial(attention, heads=6, kv_heads=2, head_dim=24, spans=[(0, 19), (1100, 2)], sinks=True),
    "prefill-6x2": partial(attention, heads=6, kv_heads=2, head_dim=24, spans=PREFILLS, first=2),
    "prefill-71x1": partial(attention, heads=71, kv_heads=1, head_dim=16, spans=[(70, 3)]),
    "prefill-split": partial(
        attention, heads=6, kv_heads=2, head_dim=24, spans=[(9, 1), (1700, 2), (30, 5), (1024, 19)], first=1
    ),
    "prefill-long": partial(attention, heads=1, kv_heads=1, head_dim=128, spans=[(0, 9), (140, 520)]),
    "route-128": partial(route, tokens=5, experts=128, top_k=8, renormalise=True),
    "route-7": partial(route, tokens=5, experts=7, top_k=3, renormalise=False),
    "route-all": partial(route, tokens=2, experts=3, top_k=3, renormalise=False),
    "route-biased": partial(route, tokens=5, experts=32, top_k=4, renormalise=True, biased=True),
    "route-scaled": partial(route, tokens=5, experts=7, top_k=3, renormalise=True, scaled=True),
    "route-256-gated": partial(route, tokens=5, experts=256, top_k=8, renormalise=True, gate_columns=8),
    "route-512-gated": partial(route, tokens=3, experts=512, top_k=10, renormalise=False, gate_columns=1),
    "route-softplus": partial(route, tokens=3, experts=256, top_k=6, renormalise=True, scoring="sqrtsoftplus"),
    "route-hashed": partial(
        route, tokens=5, experts=30, top_k=3, renormalise=True, scoring="sqrtsoftplus", hashed=True
    ),
    "route-896": partial(route, tokens=2, experts=896, top_k=16, renormalise=True, scoring="sigmoid"),
    "route-sigmoid": partial(route, tokens=5, experts=160, top_k=8, renormalise=True, scoring="sigmoid", scale=2.5),
    "route-groups": partial(
        route, tokens=9, experts=30, top_k=4, renormalise=True, scoring="sigmoid", groups=6, top_groups=2
    ),
    "route-softmax-groups": partial(route, tokens=9, experts=15, top_k=5, renormalise=False, groups=5, top_groups=2),
    "sample-greedy": partial(sample, vocab=4099, rows=[{}, {}], work={"randomise": False}),
    "sample-uncut": partial(sample, vocab=4099, rows=UNCUT, work={"truncate": False}),
    "sample-cut": partial(sample, vocab=2500, rows=CUT + UNCUT[:2], work={}),
    "sample-spoilt": partial(spoilt_sample, work={}),
    "sample-spoilt-greedy": partial(spoilt_sample, work={"randomise": False}),
    "experts-few-ragged": partial(experts, tokens=2, count=7, top_k=3, hidden=70, width=21, slots=4, shared=True),
    "experts-few-gelu": partial(experts, tokens=2, count=3, top_k=2, hidden=70, width=21, function=GELU_TANH),
    "experts-situ": partial(experts, tokens=9, count=3, top_k=2, hidden=70, width=21, function=SITU),
    "experts-gelu": partial(experts, tokens=9, count=3, top_k=2, hidden=70, width=21, function=GELU_TANH),
    **{
        f"experts-biased-{kind}-{tokens}": partial(
            experts,
            tokens=tokens,
            count=5,
            top_k=3,
            hidden=hidden,
            width=width,
            slots=4,
            kind=kind,
            function=CLAMPED,
            padding=1,
            bias=True,
        )
        for kind, hidden, width in (("plain", 38, 21), ("mxfp4", 32, 32))
        for tokens in (2, 9)
    },
    **{
        f"experts-few-and-one-more-{kind}": partial(
            experts, tokens=1, count=10, top_k=top_k, hidden=10, width=96, slots=8, kind=kind
        )
        for kind, top_k in (("plain", 9), ("int4-zeros", 5))
    },
    "experts-one-token": partial(experts, tokens=1, count=16, top_k=4, hidden=256, width=16),
    "experts-ragged": partial(experts, tokens=37, count=7, top_k=3, hidden=70, width=21, shared=True),
    "experts-some-local": partial(experts, tokens=70, count=6, top_k=2, hidden=48, width=40, slots=3),
    "experts-none-local": partial(experts, tokens=3, count=4, top_k=2, hidden=32, width=16, slots=0),
    "experts-only-shared": partial(experts, tokens=3, count=4, top_k=2, hidden=32, width=16, slots=0, shared=True),
    "experts-short-rows": partial(experts, tokens=66, count=2, top_k=1, hidden=140, width=256, kind="fp8-block"),
    "experts-many-tokens": partial(experts, tokens=520, count=3, top_k=1, hidden=24, width=20),
    **{f"linear-{kind}": partial(linear, tokens=5, rows=139, columns=291, kind=kind) for kind in QUANTISED},
    **{f"vector-{kind}": partial(linear, tokens=2, rows=37, columns=611, kind=kind) for kind in KINDS},
    "vector-int4-whole": partial(linear, tokens=1, rows=16, columns=2048, kind="int4"),
    "experts-few-padded": partial(experts, tokens=3, count=4, top_k=2, hidden=32, width=16, padding=1),
    "experts-padded": partial(experts, tokens=16, count=4, top_k=2, hidden=32, width=16, shared=True, padding=5),
    "experts-few-int4-zeros": partial(
        experts, tokens=2, count=5, top_k=3, hidden=150, width=21, kind="int4-zeros", slots=3
    ),
    **{
        f"experts-few-{kind}": partial(experts, tokens=1, count=3, top_k=2, hidden=150, width=40, kind=kind)
        for kind in ("fp8-block", "fp8-channel", "int4")
    },
    "embed-plain": partial(embed, tokens=3, rows=9, columns=160, kind="plain"),
    "expand-whole-runs": partial(per_head, tokens=3, kind="fp8-block", absorb=False, rows=range(64), run=64, rank=256),
    "expand-wide": partial(per_head, tokens=1, kind="fp8-block", absorb=False, rows=range(9), run=9, rank=2100),
    "expand-wide-many": partial(per_head, tokens=70, kind="fp8-block", absorb=False, rows=range(9), run=9, rank=2100),
    "embed-fp8-block": partial(embed, tokens=70, rows=300, columns=150, kind="fp8-block"),
    "embed-int4-zeros": partial(embed, tokens=3, rows=9, columns=291, kind="int4-zeros"),
    "linear-few-rows": partial(linear, tokens=19, rows=21, columns=600, kind="plain"),
    "linear-decoded": partial(linear, tokens=130, rows=45, columns=291, kind="int4-zeros"),
    "linear-fp8-many-tokens": partial(linear, tokens=150, rows=33, columns=40, kind="fp8-small-block", bias=False),
    **{
        f"experts-{kind}": partial(experts, tokens=9, count=3, top_k=2, hidden=150, width=136, kind=kind)
        for kind in QUANTISED
    },
    **{
        f"{'absorb' if absorb else 'expand'}-{kind}-{tokens}": partial(
            per_head, tokens=tokens, kind=kind, absorb=absorb
        )
        for tokens in (2, 19)
        for kind in ("plain", "fp8-block", "int4", "int4-zeros")
        for absorb in (True, False)
    },
}


@dataclass
class TestLauncher:
    __test__ = False

    choose: callable  # a launch's tile
    gpu: Gpu
    quantised_activations: bool = False

    def __call__(self, launch):
        self.quantised_activations |= launch.name == "quantise_rows"
        numbers = [name for name, kind in launch.kernel.fn.__annotations__.items() if kind is float]
        assert None not in [launch.args.get(name, 0.0) for name in numbers]  # The interpreter would not notice.
        launch.start(self.choose(launch))

    def run(self, operation):
        out = operation.output()
        if not hasattr(operation, "triton"):
            operation.backends[0].run(operation, out, self)
        elif isinstance(operation, Linear) and not CUBLAS.refusal(operation, Target(self.gpu)) and out.is_cuda:
            operation.cublas(out)
        else:
            operation.triton(out, self)
        return out


def planned_launcher(shared_memory=None):
    gpu = probe(Options(shared_memory=shared_memory)).gpu
    tiles = {}

    def choose(launch):
        if launch.key not in tiles:
            tiles[launch.key] = choose_tile(launch, gpu).tile
        return tiles[launch.key]

    return TestLauncher(choose, gpu)


def assert_agrees(operation, launcher, dtype):
    """Compares results, and every input too, since some operations write to theirs."""
    twin = copy.deepcopy(operation)
    actual, expected = operation.output(), twin.output()
    if actual is not getattr(operation, "into", None):
        for tensor in tree_leaves(actual):
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    operation.triton(actual, launcher)
    twin.reference(expected)
    tolerance = FP8_ACTIVATIONS if launcher.quantised_activations else TOLERANCE[dtype]
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        _assert_close(ours, theirs, tolerance)
    for ours, theirs in zip(tree_leaves(vars(operation)), tree_leaves(vars(twin)), strict=True):
        if isinstance(ours, torch.Tensor):
            _assert_close(ours.float().nan_to_num(), theirs.float().nan_to_num(), TOLERANCE[dtype])


def _assert_close(ours, theirs, tolerance):
    if torch.equal(ours, theirs):
        return
    assert ours.is_floating_point()
    assert relative_error(ours, theirs) < tolerance
    assert (ours - theirs).abs().max() < 4 * tolerance * theirs.abs().max()
