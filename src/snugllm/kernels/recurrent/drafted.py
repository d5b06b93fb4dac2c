"""These kernels take rows with drafts through the delta rule, with a head's state in a program's registers.

Several programs read one key head's ring, so a launch of its own writes the rings afterwards.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, present, switches
from snugllm.kernels.recurrent.convolution import convolve_position, head_offset, keep_row, row_source, to_unit_length
from snugllm.kernels.recurrent.decode import head_by_head, learn
from snugllm.kernels.recurrent.gates import gated_norm, log_decay, output_place

if TYPE_CHECKING:
    from snugllm.kernels.recurrent.delta_rule import DeltaRule


def launch(operation: "DeltaRule", out: Tensor, launcher: Launcher) -> None:
    plain = head_by_head(_delta_drafted, operation, out, rows=len(operation.spans.slots))
    rule = replace(
        plain,
        args={**plain.args, "width": operation.width, **present(accepted_lengths=operation.accepted_lengths)},
        constants={**plain.constants, **switches(KEEPS=operation.keeps_states)},
    )
    launcher(rule)
    if operation.keeps_states:
        launcher(_for_kernel(_keep_drafted_inputs, rule))


def _for_kernel(kernel: triton.JITFunction, other: Launch) -> Launch:
    """Return a launch with those of another's arguments and constants that the kernel has."""
    args = {name: value for name, value in other.args.items() if name in kernel.arg_names}
    constants = {name: value for name, value in other.constants.items() if name in kernel.arg_names}
    return replace(other, kernel=kernel, args=args, constants=constants)


@triton.jit(do_not_specialize=["width"])
def _delta_drafted(
    out: tl.tensor,
    query_x: tl.tensor,
    query_taps: tl.tensor,
    query_rings: tl.tensor,
    key_x: tl.tensor,
    key_taps: tl.tensor,
    key_rings: tl.tensor,
    value_x: tl.tensor,
    value_taps: tl.tensor,
    value_rings: tl.tensor,
    betas: tl.tensor,
    decays: tl.tensor,
    gates: tl.tensor,
    decay_bias: tl.tensor,
    log_rates: tl.tensor,
    gain: tl.tensor,
    states: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    prefill_spans: tl.tensor,
    eps: float,
    width: int,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DECAYS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LEAST_LOG_DECAY: tl.constexpr,
    SIGMOID_GATES: tl.constexpr,
    TAPS: tl.constexpr,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    BETA_STRIDES: tl.constexpr,
    DECAY_STRIDES: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    accepted_lengths: tl.tensor = None,
    KEEPS: tl.constexpr = False,
) -> None:
    """A program takes one head of one row. It either writes the results, or KEEPS the state after what was accepted."""
    KEY_HEADS: tl.constexpr = HEADS // MEMBERS
    head = tl.program_id(0)
    row = tl.program_id(1)
    if row >= tl.load(prefill_spans):
        return
    key_head = head // MEMBERS
    ks = tl.arange(0, BLOCK_K)
    vs = tl.arange(0, BLOCK_V)
    ds = tl.arange(0, 1 if DECAYS == 1 else BLOCK_K) % DECAYS
    in_value = vs < V
    in_state = (ks < K)[:, None] & in_value[None, :]
    slot = tl.load(slots + row)
    first = row * width
    start = tl.load(lengths + row) - width
    end = tl.load(accepted_lengths + row) if KEEPS else start + width
    queries = row_source(
        query_x, query_rings, slot, first, start, key_head, QUERY_STRIDES, KEY_HEADS, 1, K, TAPS, BLOCK_K
    )
    keys = row_source(key_x, key_rings, slot, first, start, key_head, KEY_STRIDES, KEY_HEADS, 1, K, TAPS, BLOCK_K)
    values = row_source(value_x, value_rings, slot, first, start, head, VALUE_STRIDES, HEADS, MEMBERS, V, TAPS, BLOCK_V)
    held = states + (slot.to(tl.int64) * HEADS + head) * K * V + ks[:, None] * V + vs[None, :]
    state = tl.load(held, in_state & (start > 0), 0.0, eviction_policy="evict_first")
    bias = tl.load(decay_bias + head * DECAYS + ds)
    log_rate = tl.load(log_rates + head)
    for position in range(start, end):
        token = first + position - start
        key = to_unit_length(convolve_position(keys, key_taps, position, key_head, KEY_STRIDES[0], KEY_HEADS, K, TAPS))
        value = convolve_position(values, value_taps, position, head, VALUE_STRIDES[0], HEADS, V, TAPS)
        beta = tl.load(betas + head_offset(token, head, BETA_STRIDES, MEMBERS, 1))
        decay = tl.load(decays + head_offset(token, head, DECAY_STRIDES, MEMBERS, DECAYS) + ds)
        state = learn(state, key, value, beta, log_decay(decay, bias, log_rate, LEAST_LOG_DECAY))
        if not KEEPS:
            query = convolve_position(queries, query_taps, position, key_head, QUERY_STRIDES[0], KEY_HEADS, K, TAPS)
            read = tl.sum(state * (to_unit_length(query) * K**-0.5)[:, None], 0)
            gate = tl.load(gates + head_offset(token, head, GATE_STRIDES, MEMBERS, V) + vs, in_value, 0.0)
            result = gated_norm(read, gate, tl.load(gain + vs, in_value, 0.0), eps, V, SIGMOID_GATES)
            place = token.to(tl.int64) * HEADS + output_place(head, MEMBERS, INTERLEAVED)
            tl.store(out + place * V + vs, result, in_value)
    if KEEPS:
        tl.store(held, state, in_state)


@triton.jit(do_not_specialize=["width"])
def _keep_drafted_inputs(
    query_x: tl.tensor,
    query_rings: tl.tensor,
    key_x: tl.tensor,
    key_rings: tl.tensor,
    value_x: tl.tensor,
    value_rings: tl.tensor,
    lengths: tl.tensor,
    accepted_lengths: tl.tensor,
    slots: tl.tensor,
    prefill_spans: tl.tensor,
    width: int,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes one head of one row's values, and the first programs a head of its queries and keys too."""
    KEY_HEADS: tl.constexpr = HEADS // MEMBERS
    head = tl.program_id(0)
    row = tl.program_id(1)
    if row >= tl.load(prefill_spans):
        return
    slot = tl.load(slots + row)
    first = row * width
    start = tl.load(lengths + row) - width
    end = tl.load(accepted_lengths + row)
    values = row_source(value_x, value_rings, slot, first, start, head, VALUE_STRIDES, HEADS, MEMBERS, V, TAPS, BLOCK_V)
    keep_row(values, end, VALUE_STRIDES[0], HEADS, V, TAPS)
    if head < KEY_HEADS:
        queries = row_source(
            query_x, query_rings, slot, first, start, head, QUERY_STRIDES, KEY_HEADS, 1, K, TAPS, BLOCK_K
        )
        keys = row_source(key_x, key_rings, slot, first, start, head, KEY_STRIDES, KEY_HEADS, 1, K, TAPS, BLOCK_K)
        keep_row(queries, end, QUERY_STRIDES[0], KEY_HEADS, K, TAPS)
        keep_row(keys, end, KEY_STRIDES[0], KEY_HEADS, K, TAPS)
