"""One kernel takes a decode through the whole delta rule. A program holds one head's state in its registers."""

from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.overlap import take_turn
from snugllm.kernels.recurrent.convolution import convolve_token, head_offset, recall, to_unit_length
from snugllm.kernels.recurrent.gates import gated_norm, log_decay, output_place
from snugllm.spec.sizes import ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.recurrent.delta_rule import DeltaRule

_PROGRAMS_PER_MULTIPROCESSOR = 4


def launch(operation: "DeltaRule", out: Tensor, launcher: Launcher) -> None:
    heads = operation.states.shape[1]
    rows = len(operation.spans.slots)
    if operation.has_prompts:  # Most such steps have far fewer decodes than rows, so a program takes several.
        rows = min(rows, ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * launcher.gpu.multiprocessors, heads))
    launcher(head_by_head(_delta_decode, operation, out, rows))


def head_by_head(kernel: Any, operation: "DeltaRule", out: Tensor, rows: int) -> Launch:
    """Return a launch of the recurrent form, with a program for each head of these rows."""
    _, heads, key_width, value_width = operation.states.shape
    convolved = {"query": operation.queries, "key": operation.keys, "value": operation.values}
    block_k = power_of_two(key_width)
    block_v = power_of_two(value_width)
    # With more threads than a key has channels, Triton would have each thread convolve all the channels that it needs.
    warps = power_of_two(block_k // 32)
    return Launch(
        kernel,
        grid=lambda _: (heads, rows),
        args={
            "out": out,
            **{f"{name}_x": each.x for name, each in convolved.items()},
            **{f"{name}_taps": each.taps for name, each in convolved.items()},
            **{f"{name}_rings": each.rings for name, each in convolved.items()},
            "betas": operation.betas,
            "decays": operation.decays,
            "gates": operation.gates,
            "decay_bias": operation.decay_bias,
            "log_rates": operation.log_rates,
            "gain": operation.gain,
            "states": operation.states,
            **operation.spans.named("lengths", "slots", "prefill_spans"),
            "eps": float(operation.eps),
        },
        constants={
            "HEADS": heads,
            "MEMBERS": operation.gates.shape[2],
            "K": key_width,
            "V": value_width,
            "DECAYS": operation.decays.shape[3],
            "INTERLEAVED": operation.interleaved,
            "LEAST_LOG_DECAY": operation.least_log_decay,
            "SIGMOID_GATES": operation.sigmoid_gates,
            "TAPS": operation.keys.rings.shape[1],
            **{f"{name.upper()}_STRIDES": each.x.stride()[:2] for name, each in convolved.items()},
            "BETA_STRIDES": operation.betas.stride()[:2],
            "DECAY_STRIDES": operation.decays.stride()[:2],
            "GATE_STRIDES": operation.gates.stride()[:2],
        },
        tiles=[{"BLOCK_K": block_k, "BLOCK_V": block_v, "num_warps": warps, "num_stages": 1}],
    )


@triton.jit
def learn(state: tl.tensor, key: tl.tensor, value: tl.tensor, beta: tl.tensor, log_decays: tl.tensor) -> tl.tensor:
    """Return a head's state after one token."""
    state *= tl.exp(log_decays)[:, None]
    error = value - tl.sum(state * key[:, None], 0)
    return state + key[:, None] * (tl.sigmoid(beta.to(tl.float32)) * error)[None, :]


@triton.jit
def _delta_decode(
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
    launch_pdl: tl.constexpr = False,
) -> None:
    KEY_HEADS: tl.constexpr = HEADS // MEMBERS
    head = tl.program_id(0)
    key_head = head // MEMBERS
    ks = tl.arange(0, BLOCK_K)
    vs = tl.arange(0, BLOCK_V)
    ds = tl.arange(0, 1 if DECAYS == 1 else BLOCK_K) % DECAYS
    in_key = ks < K
    in_value = vs < V
    in_state = in_key[:, None] & in_value[None, :]
    for row in range(tl.program_id(1), tl.load(prefill_spans), tl.num_programs(1)):
        # No other kernel of the step writes a decode's state and rings, so they can be fetched before the wait.
        token = tl.cast(row, tl.int32)
        slot = tl.load(slots + token)
        position = tl.load(lengths + token) - 1
        held = states + (slot.to(tl.int64) * HEADS + head) * K * V + ks[:, None] * V + vs[None, :]
        state = tl.load(held, in_state & (position > 0), 0.0, eviction_policy="evict_first")
        past_query = recall(query_taps, query_rings, slot, position, key_head, KEY_HEADS, K, TAPS, BLOCK_K)
        past_key = recall(key_taps, key_rings, slot, position, key_head, KEY_HEADS, K, TAPS, BLOCK_K)
        past_value = recall(value_taps, value_rings, slot, position, head, HEADS, V, TAPS, BLOCK_V)
        bias = tl.load(decay_bias + head * DECAYS + ds)
        log_rate = tl.load(log_rates + head)
        gains = tl.load(gain + vs, in_value, 0.0)
        take_turn(launch_pdl)

        query = tl.load(query_x + head_offset(token, key_head, QUERY_STRIDES, 1, K) + ks, in_key, 0.0)
        key = tl.load(key_x + head_offset(token, key_head, KEY_STRIDES, 1, K) + ks, in_key, 0.0)
        value = tl.load(value_x + head_offset(token, head, VALUE_STRIDES, MEMBERS, V) + vs, in_value, 0.0)
        gate = tl.load(gates + head_offset(token, head, GATE_STRIDES, MEMBERS, V) + vs, in_value, 0.0)
        beta = tl.load(betas + head_offset(token, head, BETA_STRIDES, MEMBERS, 1))
        decay = tl.load(decays + head_offset(token, head, DECAY_STRIDES, MEMBERS, DECAYS) + ds)
        query = to_unit_length(convolve_token(query, past_query, in_key)) * K**-0.5
        key = to_unit_length(convolve_token(key, past_key, in_key))
        value = convolve_token(value, past_value, in_value)

        state = learn(state, key, value, beta, log_decay(decay, bias, log_rate, LEAST_LOG_DECAY))
        tl.store(held, state, in_state)
        read = tl.sum(state * query[:, None], 0)
        place = token.to(tl.int64) * HEADS + output_place(head, MEMBERS, INTERLEAVED)
        tl.store(out + place * V + vs, gated_norm(read, gate, gains, eps, V, SIGMOID_GATES), in_value)
    take_turn(launch_pdl)  # A program without a decode has not waited yet.
