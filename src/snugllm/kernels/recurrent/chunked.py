"""For prompts, the delta rule becomes matmuls over chunks of tokens (Yang and others, arXiv 2406.06484 and 2412.06464).

Let S be the state before a chunk, and d(i) the decay from there through its token i. Token i adds k(i) u(i)ᵀ to the
state, where its *update* u(i) depends on S and on the updates before it. With a row for each token, that is

    (I + A) U = beta * (V - (d * K) S)      where A(i, j) = beta(i) k(i)ᵀ (d(i) / d(j)) k(j), for j < i

`_solve_chunks` solves this for all chunks at once, as U = base - probes S. `_scan_chunks` then goes through a span's
chunks in order, with the state in float32 registers:

    O = (d * Q) S + M U                     where M(i, j) = q(i)ᵀ (d(i) / d(j)) k(j), for j <= i
    S = d(last) * S + (d(last) / d * K)ᵀ U

No factor is above 1 unless the decay has a bound, so no decay is too strong.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.launch import Launch, Launcher, power_of_two, shrinking
from snugllm.kernels.recurrent.convolution import head_offset
from snugllm.kernels.recurrent.gates import log_decay, output_place
from snugllm.kernels.recurrent.spans import chunk_in_window, piece_bounds, prefills_in_window
from snugllm.spec.sizes import ceil_div

if TYPE_CHECKING:
    from snugllm.kernels.recurrent.delta_rule import DeltaRule

_CHUNK = 64
_CHUNK_IN_FLOAT32 = 16  # Its matmuls have no matrix instructions, and take twice the shared memory.
_RUN = 16
_MOST_UNDONE = 80  # e to this power fits float32 and bfloat16.
_SCANS_PER_MULTIPROCESSOR = 2
_PIECES = ("query_starts", "lengths", "snapshot_rows", "snapshot_lengths", "prefill_spans")  # tables that locate them


class _Solved(NamedTuple):
    """This is all that the scan needs of the chunks. All but the last are [tokens, value heads, width]."""

    base: Tensor
    probes: Tensor
    decayed_queries: Tensor  # d * Q
    decayed_keys: Tensor  # d(last) / d * K
    scores: Tensor  # M
    chunk_decays: Tensor  # d(last), as [windows + pieces, value heads, width] float32, at the sum of the two indices


def read_prefills(operation: "DeltaRule", out: Tensor, launcher: Launcher) -> None:
    """Take the prefills through their states, and write what their queries read into `out`."""
    chunk = _CHUNK_IN_FLOAT32 if out.dtype == torch.float32 else _CHUNK
    _scan(operation, _solve(operation, chunk, launcher), out, launcher)


def _sizes(operation: "DeltaRule", chunk: int) -> dict[str, int]:
    _, heads, key_width, value_width = operation.states.shape
    _, _, members, decays = operation.decays.shape
    return {"HEADS": heads, "MEMBERS": members, "K": key_width, "V": value_width, "DECAYS": decays, "CHUNK": chunk}


def _safe_run(operation: "DeltaRule") -> int:
    """Return how many tokens decay so little, at the worst, that undoing it cannot overflow."""
    least = operation.least_log_decay
    if least is None or operation.gates.dtype == torch.float16:
        return 1
    return _RUN if -least * _RUN <= _MOST_UNDONE else 1


def _solve(operation: "DeltaRule", chunk: int, launcher: Launcher) -> _Solved:
    _, heads, key_width, value_width = operation.states.shape
    spans = operation.spans
    queries = operation.queries.of_prefills(spans, launcher, length=key_width**-0.5)
    keys = operation.keys.of_prefills(spans, launcher, length=1.0)
    values = operation.values.of_prefills(spans, launcher)
    tokens = len(values)
    windows = ceil_div(tokens, chunk)
    solved = _Solved(
        base=values,  # Each chunk's takes the place of its values.
        probes=keys.new_empty(tokens, heads, key_width),
        decayed_queries=keys.new_empty(tokens, heads, key_width),
        decayed_keys=keys.new_empty(tokens, heads, key_width),
        scores=keys.new_empty(tokens, heads, chunk),
        chunk_decays=keys.new_empty(
            windows + 2 * len(spans.slots), heads, operation.decays.shape[3], dtype=torch.float32
        ),
    )
    blocks = {"BLOCK_K": power_of_two(key_width, least=16), "BLOCK_V": power_of_two(value_width, least=16)}
    launcher(
        Launch(
            _solve_chunks,
            grid=lambda _: (windows * heads,),
            args={
                **solved._asdict(),
                "queries": queries,
                "keys": keys,
                "betas": operation.betas,
                "decays": operation.decays,
                "decay_bias": operation.decay_bias,
                "log_rates": operation.log_rates,
                **spans.named(*_PIECES, "token_spans"),
            },
            constants={
                **_sizes(operation, chunk),
                "LEAST_LOG_DECAY": operation.least_log_decay,
                "RUN": _safe_run(operation),
                "BETA_STRIDES": operation.betas.stride()[:2],
                "DECAY_STRIDES": operation.decays.stride()[:2],
            },
            tiles=[{**blocks, "num_warps": warps, "num_stages": 1} for warps in (4, 8)],
        )
    )
    return solved


def _scan(operation: "DeltaRule", solved: _Solved, out: Tensor, launcher: Launcher) -> None:
    _, heads, key_width, value_width = operation.states.shape
    programs = _SCANS_PER_MULTIPROCESSOR * launcher.gpu.multiprocessors
    spans_at_once = min(len(operation.spans.slots), ceil_div(programs, heads))
    best = {
        "BLOCK_K": power_of_two(key_width, least=16),
        "BLOCK_V": power_of_two(value_width, least=16, most=64),
        "num_warps": 4,
        "num_stages": 3,
    }
    launcher(
        Launch(
            _scan_chunks,
            grid=lambda tile: (ceil_div(value_width, tile["BLOCK_V"]), heads, spans_at_once),
            args={
                "out": out,
                **solved._asdict(),
                "states": operation.states,
                "saved_states": operation.saved_states,
                **operation.spans.named(*_PIECES, "slots"),
            },
            constants={
                **_sizes(operation, chunk=solved.scores.shape[2]),
                "INTERLEAVED": operation.interleaved,
                "SAVES": operation.saved_states is not None,
            },
            tiles=shrinking(best, BLOCK_V=16),
            choices={"BLOCK_V": (16, 32, 64), "num_stages": (1, 2, 3)},
        )
    )


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Multiply in the type of the right side."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _across_halves(HALF: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Mark the pairs (i, j) that lie in one run of 2 * HALF tokens, with i in its second half and j in its first.

    Each pair with j < i is marked for exactly one power of two.
    """
    halves = tl.arange(0, CHUNK) // HALF
    return (halves[:, None] == halves[None, :] + 1) & (halves[None, :] % 2 == 0)


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the inverse of I + `lower`, from that of its diagonal blocks, whose size doubles in each round."""
    CHUNK: tl.constexpr = lower.shape[0]
    rows = tl.arange(0, CHUNK)
    inverse = tl.where(rows[:, None] == rows[None, :], 1.0, tl.where(_across_halves(1, CHUNK), -lower, 0.0))
    negated = (-lower).to(dtype)
    for level in tl.static_range(1, _log2(CHUNK)):
        known = inverse.to(dtype)
        corner = _dot(known, _dot(negated, known).to(dtype))
        inverse = tl.where(_across_halves(1 << level, CHUNK), corner, inverse)
    return inverse


@triton.jit
def _summed_logs(
    logits: tl.tensor, bias: tl.tensor, log_rate: tl.tensor, used: tl.tensor, LEAST: tl.constexpr
) -> tl.tensor:
    """Load a chunk's decays, and return the logarithm of d."""
    return tl.cumsum(tl.where(used, log_decay(tl.load(logits, used, 0.0), bias, log_rate, LEAST), 0.0), 0)


@triton.jit
def _pairs_by_head(query: tl.tensor, key: tl.tensor, logs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return M, and A without its betas, given the logarithm of d for each token."""
    rows = tl.arange(0, key.shape[0])
    between = tl.exp(tl.where(rows[:, None] >= rows[None, :], logs[:, None] - logs[None, :], float("-inf")))
    overlaps = tl.where(rows[:, None] > rows[None, :], _dot(key, tl.trans(key)) * between, 0.0)
    return _dot(query, tl.trans(key)) * between, overlaps


@triton.jit
def _pairs_by_channel(
    query: tl.tensor, key: tl.tensor, logs: tl.tensor, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return M, and A without its betas, given the logarithm of d for each token and channel.

    The decay between two tokens is split at a token between them, so that each side of a matmul takes one part.
    Within a RUN of tokens, one split serves all pairs, and so a part may be above 1.
    """
    CHUNK: tl.constexpr = key.shape[0]
    rows = tl.arange(0, CHUNK)
    if RUN == 1:
        scores = tl.where(rows[:, None] == rows[None, :], _dot(query, tl.trans(key)), 0.0)
        overlaps = tl.zeros([CHUNK, CHUNK], tl.float32)
    else:
        run_middles = tl.broadcast_to((rows // RUN * RUN + RUN // 2 - 1)[:, None], logs.shape)
        from_middle = logs - tl.gather(logs, run_middles, 0)
        earlier_keys = tl.trans((key * tl.exp(-from_middle)).to(key.dtype))
        in_run = rows[:, None] // RUN == rows[None, :] // RUN
        scores = _dot(query * tl.exp(from_middle), earlier_keys)
        scores = tl.where(in_run & (rows[:, None] >= rows[None, :]), scores, 0.0)
        overlaps = _dot(key * tl.exp(from_middle), earlier_keys)
        overlaps = tl.where(in_run & (rows[:, None] > rows[None, :]), overlaps, 0.0)
    for level in range(_log2(RUN), _log2(CHUNK)):
        half = 1 << level
        middles = tl.broadcast_to((rows // (2 * half) * 2 * half + half - 1)[:, None], logs.shape)
        to_middle = tl.exp(-tl.abs(logs - tl.gather(logs, middles, 0)))
        near_keys = (key * to_middle).to(key.dtype)
        pairs = _across_halves(half, CHUNK)
        scores = tl.where(pairs, _dot(query * to_middle, tl.trans(near_keys)), scores)
        overlaps = tl.where(pairs, _dot(near_keys, tl.trans(near_keys)), overlaps)
    return scores, overlaps


@triton.jit
def _solve_chunks(
    base: tl.tensor,
    probes: tl.tensor,
    decayed_queries: tl.tensor,
    decayed_keys: tl.tensor,
    scores: tl.tensor,
    chunk_decays: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    betas: tl.tensor,
    decays: tl.tensor,
    decay_bias: tl.tensor,
    log_rates: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    snapshot_rows: tl.tensor,
    snapshot_lengths: tl.tensor,
    prefill_spans: tl.tensor,
    token_spans: tl.tensor,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DECAYS: tl.constexpr,
    CHUNK: tl.constexpr,
    LEAST_LOG_DECAY: tl.constexpr,
    RUN: tl.constexpr,
    BETA_STRIDES: tl.constexpr,
    DECAY_STRIDES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Solve one value head of the chunks that start in a window. Rows past a piece's end change nothing."""
    dtype: tl.constexpr = keys.dtype.element_ty
    # The inverse has no entry above 1, so it can have float16's longer mantissa.
    inverse_dtype: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    window = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    rows = tl.arange(0, CHUNK)
    ks = tl.arange(0, BLOCK_K)[None, :]
    vs = tl.arange(0, BLOCK_V)[None, :]
    first_span, end_span = prefills_in_window(query_starts, token_spans, prefill_spans, window, CHUNK)
    for piece in range(2 * first_span, 2 * end_span):
        start, end = piece_bounds(query_starts, lengths, snapshot_rows, snapshot_lengths, piece)
        first, has_chunk = chunk_in_window(start, end, window, CHUNK)
        if has_chunk:
            used = first + rows < end
            in_key = used[:, None] & (ks < K)
            in_value = used[:, None] & (vs < V)
            first_shared = (first.to(tl.int64) * (HEADS // MEMBERS) + head // MEMBERS) * K
            shared = rows[:, None] * (HEADS // MEMBERS * K) + ks
            query = tl.load(queries + first_shared + shared, in_key, 0.0)
            key = tl.load(keys + first_shared + shared, in_key, 0.0)
            beta = tl.load(betas + head_offset(first + rows, head, BETA_STRIDES, MEMBERS, 1), used, 0.0)
            beta = tl.where(used, tl.sigmoid(beta.to(tl.float32)), 0.0)

            logits = decays + head_offset(first + rows, head, DECAY_STRIDES, MEMBERS, DECAYS)
            log_rate = tl.load(log_rates + head)
            chunk_decay = chunk_decays + ((window + piece) * HEADS + head) * DECAYS
            if DECAYS == 1:
                logs = _summed_logs(logits, tl.load(decay_bias + head), log_rate, used, LEAST_LOG_DECAY)
                last_log = tl.min(logs, 0)
                tl.store(chunk_decay, tl.exp(last_log))
                score, overlaps = _pairs_by_head(query, key, logs)
                logs = logs[:, None]
            else:
                bias = tl.load(decay_bias + head * K + ks, ks < K, 0.0)
                logs = _summed_logs(logits[:, None] + ks, bias, log_rate, in_key, LEAST_LOG_DECAY)
                last_log = tl.min(logs, 0, keep_dims=True)
                tl.store(chunk_decay + ks, tl.exp(last_log), ks < K)
                score, overlaps = _pairs_by_channel(query, key, logs, RUN)

            first_own = first.to(tl.int64) * HEADS + head
            own = rows[:, None] * (HEADS * K) + ks
            own_values = base + first_own * V + rows[:, None] * (HEADS * V) + vs
            own_scores = scores + first_own * CHUNK + rows[:, None] * (HEADS * CHUNK) + rows[None, :]
            tl.store(own_scores, score, used[:, None])
            tl.store(decayed_queries + first_own * K + own, query * tl.exp(logs), in_key)
            tl.store(decayed_keys + first_own * K + own, key * tl.exp(last_log - logs), in_key)
            probing_key = (key * tl.exp(logs)).to(dtype)
            value = tl.load(own_values, in_value, 0.0)
            solver = (_invert(beta[:, None] * overlaps, inverse_dtype) * beta[None, :]).to(dtype)
            tl.store(probes + first_own * K + own, _dot(solver, probing_key), in_key)
            tl.store(own_values, _dot(solver, value), in_value)


@triton.jit
def _scan_chunks(
    out: tl.tensor,
    base: tl.tensor,
    probes: tl.tensor,
    decayed_queries: tl.tensor,
    decayed_keys: tl.tensor,
    scores: tl.tensor,
    chunk_decays: tl.tensor,
    states: tl.tensor,
    saved_states: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    snapshot_rows: tl.tensor,
    snapshot_lengths: tl.tensor,
    prefill_spans: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DECAYS: tl.constexpr,
    CHUNK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SAVES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Scan some columns of one head's state through whole prefills, longest first.

    All is transposed, so that what one matmul leaves in registers is the left side of the next.
    """
    head = tl.program_id(1)
    vs = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    ks = tl.arange(0, BLOCK_K)[None, :]
    ds = 0 if DECAYS == 1 else ks % K
    rows = tl.arange(0, CHUNK)[:, None]
    in_state = (vs[:, None] < V) & (ks < K)
    own = rows * (HEADS * K) + ks
    own_values = rows * (HEADS * V) + vs[None, :]
    own_scores = rows * (HEADS * CHUNK) + tl.trans(rows)
    own_state = head * K * V + ks * V + vs[:, None]
    to_output = (output_place(head, MEMBERS, INTERLEAVED) - head) * V
    spans = tl.load(prefill_spans + 1)
    for turn in range(tl.program_id(2), spans - tl.load(prefill_spans), tl.num_programs(2)):
        span = spans - 1 - turn
        held = states + tl.load(slots + span).to(tl.int64) * HEADS * K * V
        has_state = tl.load(lengths + span) > tl.load(query_starts + span + 1) - tl.load(query_starts + span)
        state = tl.load(held + own_state, in_state & has_state, 0.0)
        snapshot = tl.load(snapshot_rows + span)
        for piece in range(2 * span + tl.where(snapshot < 0, 1, 0), 2 * span + 2):
            start, end = piece_bounds(query_starts, lengths, snapshot_rows, snapshot_lengths, piece)
            chunk_decay = chunk_decays + ((start // CHUNK + piece) * HEADS + head) * DECAYS + ds
            decay = tl.load(chunk_decay)
            for first in range(start, end, CHUNK):
                used = first + rows < end
                in_key = used & (ks < K)
                in_value = used & (vs[None, :] < V)
                first_own = tl.cast(first, tl.int64) * HEADS + head
                probe = tl.load(probes + first_own * K + own, in_key, 0.0)
                query = tl.load(decayed_queries + first_own * K + own, in_key, 0.0)
                key = tl.load(decayed_keys + first_own * K + own, in_key, 0.0)
                score = tl.load(scores + first_own * CHUNK + own_scores, used, 0.0)
                updates = tl.load(base + first_own * V + own_values, in_value, 0.0)
                chunk_decay += HEADS * DECAYS
                next_decay = tl.load(chunk_decay, first + CHUNK < end)  # Triton fetches nothing so small ahead.

                before = state.to(key.dtype)
                updates = (tl.trans(updates) - _dot(before, tl.trans(probe))).to(key.dtype)
                state = _dot(updates, key, state * decay)
                read = _dot(updates, tl.trans(score), _dot(before, tl.trans(query)))
                tl.store(out + first_own * V + to_output + own_values, tl.trans(read.to(key.dtype)), in_value)
                decay = next_decay
            target = held
            if SAVES:
                target = tl.where(piece % 2 == 0, saved_states + snapshot.to(tl.int64) * HEADS * K * V, held)
            tl.store(target + own_state, state, in_state)
