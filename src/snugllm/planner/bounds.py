"""This refuses options that contradict the model, the machine or each other."""

from snugllm.planner.deployment import Deployment
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import flag
from snugllm.spec.sizes import round_up
from snugllm.spec.step import PAGE_SIZE

# With these, indices fit in 32 bits.
_MOST_SEQS = 2**14
_MOST_SNAPSHOTS = 2**16
_MOST_STEP_TOKENS = 2**20
MOST_POOL_TOKENS = 2**30

_SUPPORTED = "the most that Snug supports"


def check_bounds(deployment: Deployment) -> None:
    model = deployment.model
    options = deployment.options
    is_on_cpu = deployment.machine.gpu is None
    if is_on_cpu and options.attention_backend not in ("auto", "triton"):
        named = options.attention_backend
        raise BadInputError(f"--attention-backend {named} needs a GPU, and the model would run on the CPU.")
    if options.gpu_experts and (is_on_cpu or model.moe is None):
        reason = "would run on the CPU" if model.moe else "has no routed experts"
        raise BadInputError(f"--gpu-experts {options.gpu_experts} was given, and the model {reason}. Leave it out.")
    if options.host_cache and not deployment.machine.pins_memory:
        raise BadInputError("--host-cache needs pinned memory, and this driver pins little. Leave it out.")

    def require(name: str, *, at_most: int, meaning: str) -> None:
        value = getattr(options, name)
        if value and value > at_most:
            raise BadInputError(f"{flag(name)} {value} is more than {meaning}. Lower it to {at_most} or less.")

    require("max_model_len", at_most=model.max_positions, meaning="the model's max_position_embeddings")
    if options.kv_cache_tokens:
        pool = round_up(options.kv_cache_tokens, PAGE_SIZE)
        require("max_model_len", at_most=pool, meaning="--kv-cache-tokens, which must hold it")
    if options.max_num_batched_tokens:
        meaning = "--max-num-batched-tokens, and each request needs a token a step"
        require("max_num_seqs", at_most=options.max_num_batched_tokens, meaning=meaning)
    require("max_num_seqs", at_most=_MOST_SEQS, meaning=_SUPPORTED)
    require("max_snapshots", at_most=_MOST_SNAPSHOTS, meaning=_SUPPORTED)
    require("max_num_batched_tokens", at_most=_MOST_STEP_TOKENS, meaning=_SUPPORTED)
    require("kv_cache_tokens", at_most=MOST_POOL_TOKENS, meaning=_SUPPORTED)
    if model.moe:
        require("gpu_experts", at_most=model.moe.experts, meaning="a layer's routed experts")
