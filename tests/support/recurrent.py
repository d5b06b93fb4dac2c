"""The delta rule on random inputs, for steps of awkward shapes."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from snugllm.kernels.recurrent.convolution import Convolution
from snugllm.kernels.recurrent.delta_rule import DeltaRule
from snugllm.kernels.recurrent.spans import SpanTable
from tests.support.batches import ints


def span_table(spans, padding=0):
    """Each span has its cached tokens, its new ones, and perhaps its snapshot's length. The last slot stays unused."""
    counts = [span[1] for span in spans]
    snapshots = [span[2] if len(span) > 2 else 0 for span in spans] + [0] * padding
    starts = [0, *accumulate(counts)]
    return SpanTable(
        query_starts=ints(starts + starts[-1:] * padding),
        lengths=ints([cached + new for cached, new, *_ in spans] + [0] * padding),
        slots=ints([*reversed(range(len(spans))), *[0] * padding]),
        snapshot_rows=ints([row if length else -1 for row, length in enumerate(snapshots)]),
        snapshot_lengths=ints(snapshots),
        token_spans=ints([span for span, count in enumerate(counts) for _ in range(count)] + [0] * padding),
        prefill_spans=ints([counts.count(1), len(spans)]),
    )


def delta_rule(
    dtype,
    spans,
    key_heads=2,
    members=2,
    key_dim=20,
    value_dim=24,
    taps=4,
    by_channel=False,
    padding=0,
    bias=-1,
    **options,
):
    """Heads forget at rates from nearly nothing to nearly all. Rows of padding, and unused states, hold NaN."""
    heads = key_heads * members
    tokens = sum(span[1] for span in spans)
    slots = len(spans) + 1
    decays = key_dim if by_channel else 1
    widths = [key_dim, key_dim, members * value_dim, members * value_dim]
    projected = torch.randn(tokens + padding, key_heads, sum(widths), dtype=dtype)
    rates = torch.randn(tokens + padding, 2, key_heads, members, decays, dtype=dtype) * 2
    projected[tokens:] = rates[tokens:] = torch.nan
    queries, keys, values, gates = projected.split(widths, dim=2)
    table = span_table(spans, padding)
    fresh = [slot for slot, (cached, *_) in zip(table.slots.tolist(), spans, strict=False) if not cached]

    def saved(rows):
        return torch.randn_like(rows) if table.snapshot_lengths.any() else None

    def convolution(x, width):
        x = x.unflatten(2, (-1, width))
        count = key_heads * x.shape[2]
        rings = torch.randn(slots, taps, count, width, dtype=dtype)
        rings[fresh] = torch.nan
        return Convolution(x, torch.randn(taps, count * width) / 2, rings, saved(rings))

    states = torch.randn(slots, heads, key_dim, value_dim) / 4
    states[fresh] = torch.nan
    return DeltaRule(
        queries=convolution(queries, key_dim),
        keys=convolution(keys, key_dim),
        values=convolution(values, value_dim),
        betas=rates[:, 0, :, :, :1],
        decays=rates[:, 1],
        gates=gates.unflatten(2, (members, value_dim)),
        decay_bias=torch.randn(heads * decays) + bias,
        log_rates=torch.linspace(-7, 2, heads),
        gain=torch.randn(value_dim),
        eps=1e-4,
        states=states,
        saved_states=saved(states),
        spans=table,
        has_prompts=tokens > len(spans),
        **options,
    )


def drafted_delta_rule(dtype, width, cached, accepted=None, **options):
    """Rows with drafts follow these numbers of cached tokens. With the `accepted` tokens of each, they are kept."""
    rule = delta_rule(dtype, [(length, width) for length in cached], **options)
    lengths = None if accepted is None else ints(cached) + ints(accepted)
    spans = rule.spans._replace(prefill_spans=ints([len(cached)] * 2))
    return replace(rule, spans=spans, has_prompts=False, width=width, accepted_lengths=lengths)


KIMI_GATES = {"members": 1, "by_channel": True, "least_log_decay": -5.0, "sigmoid_gates": True}
_MIXED = [(0, 1), (9, 1), (0, 2), (9, 3, 10), (30, 17, 46), (2, 70, 8)]

RECURRENT_CASES = {
    "delta-decodes": partial(delta_rule, spans=[(0, 1), (2, 1), (77, 1)], members=3, interleaved=2),
    "delta-decodes-by-channel": partial(delta_rule, spans=[(5, 1)], members=1, taps=2, by_channel=True),
    "delta-mixed": partial(delta_rule, spans=_MIXED, key_heads=1),
    "delta-mixed-by-channel": partial(delta_rule, spans=[(3, 1), (1, 67)], members=1, taps=3, by_channel=True),
    "delta-bounded": partial(delta_rule, spans=[(3, 1), (1, 19)], key_heads=1, **KIMI_GATES),
    "delta-at-the-bound": partial(delta_rule, spans=[(1, 35)], key_heads=2, bias=40, **KIMI_GATES),
    "delta-drafts": partial(drafted_delta_rule, width=6, cached=[1, 2, 77], members=3, interleaved=2),
    "delta-drafts-kept": partial(drafted_delta_rule, width=6, cached=[1, 2, 77], accepted=[6, 1, 3], members=3),
    "delta-drafts-kept-by-channel": partial(drafted_delta_rule, width=2, cached=[9], accepted=[2], **KIMI_GATES),
    "delta-interleaved": partial(delta_rule, spans=[(0, 9, 5)], interleaved=2),
}
