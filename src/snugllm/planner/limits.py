"""Choosing the limits that the options leave open."""

from collections.abc import Iterator
from dataclasses import replace

from snugllm.planner.ledger import add_up
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.plan import Limits
from snugllm.spec.sizes import GIB, round_up
from snugllm.spec.step import PAGE_SIZE

# Tokens and requests a step, most wanted first. A CPU takes seconds over a few hundred tokens.
_GPU_STEPS = ((8192, 256), (2048, 64), (512, 16), (128, 4))
_CPU_STEPS = ((512, 16), (128, 4))

_USEFUL_CONTEXT = 8192  # Steps shrink before the context falls below this.
_SHORTEST_CONTEXT = 256
_CPU_POOL = 2 * GIB
_MOST_SEQS, _MOST_STEP_TOKENS, _MOST_POOL_TOKENS = 2**14, 2**20, 2**30  # so that indices fit in 32 bits


def choose_limits(model: ModelSpec, machine: Machine, options: Options) -> Limits:
    """The best limits that fit, or else the smallest that the options allow."""
    _check(model, options)
    longest = options.max_model_len or min(model.max_positions, options.kv_cache_tokens or _MOST_POOL_TOKENS)
    page_bytes = model.page_bytes(PAGE_SIZE)

    def tokens_in(size: int) -> int:
        return min(size // page_bytes * PAGE_SIZE, _MOST_POOL_TOKENS)

    if not options.max_model_len and not options.kv_cache_tokens:
        ceiling = tokens_in(machine.gpu.memory) if machine.gpu else max(tokens_in(_CPU_POOL), _USEFUL_CONTEXT)
        longest = min(longest, max(ceiling, _SHORTEST_CONTEXT))
    wanted = options.kv_cache_tokens or options.max_model_len or min(longest, _USEFUL_CONTEXT)

    for limits in _step_limits(longest, machine, options):
        ledger = add_up(model, limits, machine, options).device
        room = tokens_in(ledger.spare + ledger.items["kv_cache"])
        if room >= wanted:
            break

    context = longest
    if not options.max_model_len and not options.kv_cache_tokens:
        context = min(longest, max(room, _SHORTEST_CONTEXT))
    if machine.gpu is None:
        # RAM is not ours alone: take what the requests can fill, and by default no more than a modest share.
        share = room // 2 // PAGE_SIZE * PAGE_SIZE
        need = limits.max_num_seqs * round_up(context, PAGE_SIZE)
        room = min(need, share if options.max_num_seqs else min(share, tokens_in(_CPU_POOL)))
    pool = round_up(options.kv_cache_tokens or max(room, context), PAGE_SIZE)
    return replace(limits, max_model_len=context, kv_cache_tokens=pool)


def _step_limits(context: int, machine: Machine, options: Options) -> Iterator[Limits]:
    for default_tokens, default_seqs in _GPU_STEPS if machine.gpu else _CPU_STEPS:
        tokens = options.max_num_batched_tokens or max(default_tokens, options.max_num_seqs or 0)
        seqs = min(options.max_num_seqs or default_seqs, tokens)
        if not options.max_num_batched_tokens:
            tokens = min(tokens, seqs * context)
        yield Limits(context, seqs, tokens, kv_cache_tokens=PAGE_SIZE)


def _check(model: ModelSpec, options: Options) -> None:
    context, seqs = options.max_model_len, options.max_num_seqs
    tokens, pool = options.max_num_batched_tokens, options.kv_cache_tokens
    # Each row is a value, its flag, its bound, and what the bound is.
    bounds = (
        (context, "--max-model-len", model.max_positions, "the model's max_position_embeddings"),
        (
            context,
            "--max-model-len",
            pool and round_up(pool, PAGE_SIZE),
            "--kv-cache-tokens, which must hold it",
        ),
        (seqs, "--max-num-seqs", tokens, "--max-num-batched-tokens, and each request needs a token a step"),
        (seqs, "--max-num-seqs", _MOST_SEQS, "the most that Snug supports"),
        (tokens, "--max-num-batched-tokens", _MOST_STEP_TOKENS, "the most that Snug supports"),
        (pool, "--kv-cache-tokens", _MOST_POOL_TOKENS, "the most that Snug supports"),
    )
    for value, name, bound, meaning in bounds:
        if value and bound and value > bound:
            raise BadInputError(f"{name} {value} is more than {meaning}. Lower it to {bound} or less.")
