"""Caveats say what a plan that fits gave up, and what else its user should know."""

from collections.abc import Iterator

from snugllm.model.spec import ModelSpec
from snugllm.planner.deployment import Deployment
from snugllm.planner.expert_costs import expert_costs
from snugllm.planner.ledger import Arrangement
from snugllm.planner.search import LEAST_OFFLOADED_POOL
from snugllm.planner.states import longest_stateless
from snugllm.planner.steps import step_sizes
from snugllm.planner.survey import store_sizes
from snugllm.spec.sizes import format_size
from snugllm.spec.step import PAGE_SIZE

_SLOWER = 1.5
_USABLE_CONTEXT = 4096


def caveats(deployment: Deployment, chosen: Arrangement) -> Iterator[str]:
    machine = deployment.machine
    gpu = machine.gpu
    offload = chosen.placement.offload
    if gpu and not gpu.has_triton:
        yield (
            f"Triton has no backend for {gpu.arch}, so kernels for {gpu.name} are unchecked, and serving on "
            "it is not supported. Only memory is planned."
        )
    if chosen.placement.shares_gpus:
        yield "Ranks share a GPU, so they add up through host memory and without graphs. That is slower than one rank."
    yield from sorted(chosen.trace.hints.warnings)
    for library, fault in machine.faults:
        yield f"Attention does without {library}, because {fault}. SNUG_TRACEBACK=1 shows more."
    yield from _given_up(deployment, chosen)
    if deployment.options.host_cache and not chosen.limits.ram_pages:
        yield "--host-cache has no effect, since the prefix cache is off, has no snapshots, or would get no whole page."
    if offload and deployment.options.stream_threshold:
        yield from _slow_threshold(deployment, chosen, deployment.options.stream_threshold)
    if (gpu is None and not machine.described) or (offload and machine.probed):
        yield from _slow_cpu(deployment)


def _given_up(deployment: Deployment, chosen: Arrangement) -> Iterator[str]:
    model = deployment.model
    options = deployment.options
    limits = chosen.limits
    offload = chosen.placement.offload
    if offload and model.moe and options.gpu_experts is None:
        experts = model.moe.experts
        yield (
            f"To fit, {experts - offload.gpu_experts} of each layer's {experts} routed experts are in host "
            "memory, which is slower. --gpu-experts asks for another split."
        )
        yield from _price_of_pool(deployment, chosen)
    stateless = longest_stateless(model, model.max_positions)
    if not options.max_model_len and limits.max_model_len < model.max_positions:
        cause = "what the KV pool holds"
        if limits.max_model_len == stateless:
            cause = "the longest in which a request needs no states of its own"
        yield (
            f"The context is {limits.max_model_len:,} of the model's {model.max_positions:,} tokens, which is "
            f"{cause}. --max-model-len asks for another."
        )
    usual = next(step_sizes(deployment, limits.max_model_len, offloaded=offload is not None))
    if limits.max_num_batched_tokens < usual.max_num_batched_tokens:
        yield (
            f"To fit, a step has {limits.max_num_batched_tokens:,} tokens and not {usual.max_num_batched_tokens:,}, "
            "so long prompts are slower."
        )
    if limits.max_num_seqs < usual.max_num_seqs:
        running = "1 request runs" if limits.max_num_seqs == 1 else f"{limits.max_num_seqs} requests run"
        note = f"To fit, {running} at once and not {usual.max_num_seqs}."
        if limits.has_states:
            note += f" {_price_of_states(model, limits.max_model_len)} --max-num-seqs asks for another number."
        if limits.has_states and stateless >= _USABLE_CONTEXT:
            note += f" With --max-model-len {stateless}, a request would hold only the memory that its tokens fill."
        yield note
    if limits.has_states and not limits.snapshots:
        if options.role == "prefill":
            yield "No snapshot of a request's states is kept, so decode nodes compute every prompt again."
        elif options.enable_prefix_caching and options.max_snapshots is None:
            yield "To fit, no snapshot of a request's states is kept, so the prefix cache finds nothing."


def _price_of_pool(deployment: Deployment, chosen: Arrangement) -> Iterator[str]:
    """Say how many experts a pool that the planner chose has displaced."""
    options = deployment.options
    pool = chosen.limits.kv_cache_tokens
    if options.kv_cache_tokens or options.max_model_len:
        return
    further_bytes = chosen.device.items["kv_cache"] * (pool - LEAST_OFFLOADED_POOL) // pool
    displaced = further_bytes // chosen.trace.ranks[0].expert_bytes
    if chosen.placement.whole_experts:
        displaced *= chosen.placement.ranks
    if displaced > 0:
        yield (
            f"For long contexts, the KV pool holds {pool:,} tokens. With --kv-cache-tokens {LEAST_OFFLOADED_POOL}, "
            f"about {displaced} more of each layer's experts would be on the GPU."
        )


def _price_of_states(model: ModelSpec, context: int) -> str:
    sizes = store_sizes(model, context)
    price = f"Each request, and each snapshot, holds {format_size(sizes.state)} of states"
    if not sizes.page:
        return f"{price}."
    return f"{price}, as much as {sizes.state * PAGE_SIZE // sizes.page:,} tokens of the KV cache."


def _slow_threshold(deployment: Deployment, chosen: Arrangement, given: int) -> Iterator[str]:
    """Warn of a threshold that serves some step badly, with the figures of the step that it serves worst."""
    costs = expert_costs(deployment.model, deployment.speeds)
    budget = chosen.limits.max_num_batched_tokens
    experts = costs.how_many(chosen.host_reads)
    streams_too_soon = costs.on_cpu(given) < costs.streamed
    tokens = given if streams_too_soon else min(given - 1, budget)
    streamed = experts * costs.streamed
    on_cpu = experts * costs.on_cpu(tokens)
    is_slow = streamed > _SLOWER * on_cpu if streams_too_soon else on_cpu > _SLOWER * streamed
    if tokens <= budget and is_slow:
        size = round(experts * costs.bytes)
        yield (
            f"A stream threshold of {given:,} is slow: over {tokens:,} tokens, the CPU takes about {on_cpu:.2g} s, and "
            f"streaming {format_size(size)} of experts about {streamed:.2g} s. Snug would choose {costs.threshold:,}."
        )


def _slow_cpu(deployment: Deployment) -> Iterator[str]:
    machine = deployment.machine
    threads = deployment.options.cpu_threads
    if not machine.has_native:
        yield "Snug was installed without a C++ compiler, so the CPU is on the slow path. Install one, then Snug again."
    if threads and threads > machine.cores:
        yield f"--cpu-threads {threads} is slower than {machine.cores}, which is the cores that Snug may use here."
