"""Refusing options that contradict the model, the machine or each other."""

from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.sizes import round_up
from snugllm.spec.step import PAGE_SIZE

_MOST_SEQS, _MOST_STEP_TOKENS, MOST_POOL_TOKENS = 2**14, 2**20, 2**30  # so that indices fit in 32 bits


def check_bounds(model: ModelSpec, machine: Machine, options: Options) -> None:
    context, seqs = options.max_model_len, options.max_num_seqs
    tokens, pool = options.max_num_batched_tokens, options.kv_cache_tokens
    if options.gpu_experts and (machine.gpu is None or model.moe is None):
        reason = "would run on the CPU" if model.moe else "has no routed experts"
        raise BadInputError(f"--gpu-experts {options.gpu_experts} was given, and the model {reason}. Leave it out.")
    # Each row is a value, its flag, its bound, and what the bound is.
    bounds = (
        (context, "--max-model-len", model.max_positions, "the model's max_position_embeddings"),
        (context, "--max-model-len", pool and round_up(pool, PAGE_SIZE), "--kv-cache-tokens, which must hold it"),
        (seqs, "--max-num-seqs", tokens, "--max-num-batched-tokens, and each request needs a token a step"),
        (seqs, "--max-num-seqs", _MOST_SEQS, "the most that Snug supports"),
        (tokens, "--max-num-batched-tokens", _MOST_STEP_TOKENS, "the most that Snug supports"),
        (pool, "--kv-cache-tokens", MOST_POOL_TOKENS, "the most that Snug supports"),
        (options.gpu_experts, "--gpu-experts", model.moe and model.moe.experts, "a layer's routed experts"),
    )
    for value, name, bound, meaning in bounds:
        if value and bound and value > bound:
            raise BadInputError(f"{name} {value} is more than {meaning}. Lower it to {bound} or less.")
