"""What a plan that fits gave up, and what else its user should know."""

from collections.abc import Iterator

from snugllm.planner.fitting import STREAM_THRESHOLD, step_sizes
from snugllm.spec.machine import Machine
from snugllm.spec.model import LatentSpec
from snugllm.spec.options import Options
from snugllm.spec.plan import Plan
from snugllm.spec.sizes import format_size


def unserved(options: Options) -> str | None:
    """Why the runtime cannot carry out a plan with these options."""
    if options.tensor_parallel_size > 1:
        return "Snug plans for several ranks, but this release serves on one only. Leave out --tensor-parallel-size."
    if options.role != "both":
        return f"Snug plans for a {options.role} node, but this release cannot serve as one. Leave out --role."
    return None


def caveats(plan: Plan, machine: Machine, options: Options) -> Iterator[str]:
    if plan.gpu and not plan.servable:
        yield f"Kernels for {plan.gpu.name} are unchecked, and serving on it is not supported. Only memory is planned."
    elif reason := unserved(options):
        yield reason
    if plan.model.dtype == "float16" and isinstance(plan.model.layers[0].attention, LatentSpec):
        yield "Models of DeepSeek's kind are known to overflow float16 and write nonsense. --dtype bfloat16 is safe."
    yield from _given_up(plan, machine, options)
    if plan.placement.offload and (options.stream_threshold or STREAM_THRESHOLD) < STREAM_THRESHOLD:
        yield (
            f"With a stream threshold of {options.stream_threshold}, even a short prompt waits for "
            f"{format_size(plan.host.items['experts'])} of experts to cross the bus. The default is {STREAM_THRESHOLD}."
        )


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
