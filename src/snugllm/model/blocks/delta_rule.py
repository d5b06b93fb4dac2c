"""A block of the delta rule keeps a state for each request, in place of a KV cache.

This is what such blocks share, between their input projections and their output projection.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.recurrent.convolution import Convolution
from snugllm.kernels.recurrent.delta_rule import DeltaRule
from snugllm.kernels.recurrent.spans import SpanTable
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import StateCost
from snugllm.model.projection import in_runs
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut

MOST_TAPS = 16
WIDEST_HEAD = 256


class Projected(NamedTuple):
    """These are views of [tokens, key heads, all that belongs to one]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor
    betas: Tensor
    decays: Tensor


class DeltaWeights(NamedTuple):
    """These are one rank's, as `Convolution` and `DeltaRule` take them."""

    query_taps: Tensor
    key_taps: Tensor
    value_taps: Tensor
    decay_bias: Tensor
    log_rates: Tensor
    gain: Tensor


class _Convolver:
    """It holds the taps and the rings of the queries, the keys or the values."""

    def __init__(self, builder: Builder, name: str, taps: Tensor, heads: Cut) -> None:
        self._taps = taps
        self._width = taps.shape[1] // len(heads)
        ring = (len(taps), len(heads), self._width)
        self._rings = builder.store(name, Store("request", ring, builder.weights.dtype, heads))
        self._saved_rings = builder.stores[name].snapshots

    def __call__(self, x: Tensor) -> Convolution:
        return Convolution(in_runs(x, self._width), self._taps, self._rings, self._saved_rings)


class _DraftedProjections:
    """It holds the projections of a step with drafts, until it is known which of those the states are to take."""

    def __init__(self, builder: Builder, key_heads: int, widths: list[int]) -> None:
        """The `widths` are those of all but the gates, which change no state."""
        shape = (builder.limits.most_samples, key_heads, sum(widths))
        self._rows = builder.arena.take("drafts", shape, builder.weights.dtype).zero_()
        self._widths = widths

    def write(self, projected: Projected) -> None:
        queries, keys, values, _, betas, decays = projected
        torch.cat([queries, keys, values, betas, decays], dim=2, out=self._rows[: len(queries)])

    def read(self, tokens: int) -> Projected:
        queries, keys, values, betas, decays = self._rows[:tokens].split(self._widths, dim=2)
        return Projected(queries, keys, values, gates=values, betas=betas, decays=decays)


class Recurrence:
    """It holds the states of one rank's heads. Its keyword arguments are those of `DeltaRule`."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        key_heads: Cut,
        weights: DeltaWeights,
        *,
        eps: float,
        interleaved: int = 1,
        least_log_decay: float | None = None,
        sigmoid_gates: bool = False,
    ) -> None:
        heads = key_heads * (len(weights.log_rates) // len(key_heads))
        widths = (weights.key_taps.shape[1] // len(key_heads), len(weights.gain))  # of a key and of a value
        self._queries = _Convolver(builder, f"{name}.queries", weights.query_taps, key_heads)
        self._keys = _Convolver(builder, f"{name}.keys", weights.key_taps, key_heads)
        self._values = _Convolver(builder, f"{name}.values", weights.value_taps, heads)
        self._value_width = len(weights.gain)
        self._decay_width = len(weights.decay_bias) // len(heads)

        state = Store("request", (len(heads), math.prod(widths)), torch.float32, heads)
        states = builder.store(name, state)
        saved = builder.stores[name].snapshots
        self._rule = partial(
            DeltaRule,
            decay_bias=weights.decay_bias,
            log_rates=weights.log_rates,
            gain=weights.gain,
            eps=eps,
            states=states.unflatten(2, widths),
            saved_states=None if saved is None else saved.unflatten(2, widths),
            interleaved=interleaved,
            least_log_decay=least_log_decay,
            sigmoid_gates=sigmoid_gates,
        )
        self.cost = StateCost(bytes=2 * state.row_bytes, flops=6 * math.prod(state.shape))
        if builder.limits.drafts:
            members = len(heads) // len(key_heads)
            values = members * self._value_width
            self._record = _DraftedProjections(
                builder, len(key_heads), [widths[0], widths[0], values, members, members * self._decay_width]
            )
            builder.postludes.append(self._keep_accepted)

    def __call__(self, batch: Batch, projected: Projected) -> Tensor:
        """Advance the spans' states, and return what is read from them, as [tokens, heads * value width]."""
        if batch.bucket.drafts:
            self._record.write(projected)
        return batch.run(self._operation(batch, projected)).flatten(1)

    def _keep_accepted(self, batch: Batch) -> None:
        batch.run(self._operation(batch, self._record.read(batch.bucket.tokens), batch.inputs.decode_lengths))

    def _operation(self, batch: Batch, projected: Projected, accepted_lengths: Tensor | None = None) -> DeltaRule:
        inputs = batch.inputs
        return self._rule(
            queries=self._queries(projected.queries),
            keys=self._keys(projected.keys),
            values=self._values(projected.values),
            betas=projected.betas.unsqueeze(3),
            decays=in_runs(projected.decays, self._decay_width),
            gates=in_runs(projected.gates, self._value_width),
            spans=SpanTable(
                query_starts=inputs.query_starts,
                lengths=inputs.lengths,
                slots=inputs.slots,
                snapshot_rows=inputs.snapshot_rows,
                snapshot_lengths=inputs.snapshot_lengths,
                token_spans=inputs.token_spans,
                prefill_spans=inputs.prefill_spans,
            ),
            has_prompts=batch.bucket.has_prompts,
            width=batch.bucket.width,
            accepted_lengths=accepted_lengths,
        )
