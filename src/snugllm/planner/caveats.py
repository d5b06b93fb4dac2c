"""What a plan that fits gave up, and what else its user should know."""

from collections.abc import Iterator

from snugllm.kernels import native
from snugllm.planner.fitting import step_sizes
from snugllm.planner.plan import Plan
from snugllm.planner.speeds import expert_costs
from snugllm.spec.machine import Machine
from snugllm.spec.model import LatentSpec
from snugllm.spec.options import Options
from snugllm.spec.sizes import format_size
from snugllm.system.quotas import usable_cores

_SLOWER = 1.5


def caveats(plan: Plan, machine: Machine, options: Options) -> Iterator[str]:
    if plan.gpu and not plan.servable:
        yield (
            f"Triton has no backend for {plan.gpu.arch}, so kernels for {plan.gpu.name} are unchecked, and serving on "
            "it is not supported. Only memory is planned."
        )
    if plan.placement.shares_gpus:
        yield "Ranks share a GPU, so they add up through host memory and without graphs. That is slower than one rank."
    if plan.model.dtype == "float16" and isinstance(plan.model.layers[0].attention, LatentSpec):
        yield "Models of DeepSeek's kind are known to overflow float16 and write nonsense. --dtype bfloat16 is safe."
    for library, fault in machine.faults:
        yield f"Attention does without {library}, because {fault}. SNUG_TRACEBACK=1 shows more."
    yield from _given_up(plan, machine, options)
    if plan.placement.offload and options.stream_threshold:
        yield from _slow_threshold(plan, machine, options, options.stream_threshold)
    if plan.gpu is None or (plan.placement.offload and machine.probed):
        yield from _slow_cpu(options)


def _slow_threshold(plan: Plan, machine: Machine, options: Options, given: int) -> Iterator[str]:
    """At the step that it serves worst."""
    costs, budget = expert_costs(plan.model, machine, options), plan.limits.max_num_batched_tokens
    size = plan.host.items["experts"] or plan.device.items.get("experts", 0)
    streams = costs.on_cpu(given) < costs.streamed  # too soon, or else too late
    tokens = given if streams else min(given - 1, budget)
    streamed, on_cpu = (size / costs.bytes * seconds for seconds in (costs.streamed, costs.on_cpu(tokens)))
    if tokens <= budget and (streamed > _SLOWER * on_cpu if streams else on_cpu > _SLOWER * streamed):
        yield (
            f"A stream threshold of {given:,} is slow: over {tokens:,} tokens, the CPU takes about {on_cpu:.2g} s, and "
            f"streaming {format_size(size)} of experts about {streamed:.2g} s. Snug would choose {costs.threshold:,}."
        )


def _slow_cpu(options: Options) -> Iterator[str]:
    if not native.available():
        yield "Snug was installed without a C++ compiler, so the CPU is on the slow path. Install one, then Snug again."
    if options.cpu_threads and options.cpu_threads > (cores := usable_cores()):
        yield f"--cpu-threads {options.cpu_threads} is slower than {cores}, which is the cores that Snug may use here."


def _given_up(plan: Plan, machine: Machine, options: Options) -> Iterator[str]:
    limits, offload, moe = plan.limits, plan.placement.offload, plan.model.moe
    if offload and moe and options.gpu_experts is None:
        yield (
            f"To fit, {moe.experts - offload.gpu_experts} of each layer's {moe.experts} routed experts are in host "
            "memory, which is slower. --gpu-experts asks for another split."
        )
    if not options.max_model_len and limits.max_model_len < plan.model.max_positions:
        yield (
            f"The context is {limits.max_model_len:,} of the model's {plan.model.max_positions:,} tokens, which is "
            "what the KV pool holds. --max-model-len asks for another."
        )
    usual = next(step_sizes(machine, options, limits.max_model_len, offloaded=offload is not None))
    if limits.max_num_batched_tokens < usual.max_num_batched_tokens:
        yield (
            f"To fit, a step has {limits.max_num_batched_tokens:,} tokens and not {usual.max_num_batched_tokens:,}, "
            "so long prompts are slower."
        )
    if limits.max_num_seqs < usual.max_num_seqs:
        yield f"To fit, {limits.max_num_seqs} requests run at once and not {usual.max_num_seqs}."
