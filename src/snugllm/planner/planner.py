"""From a model, a machine and options to a plan."""

from collections.abc import Iterator
from dataclasses import replace

from snugllm import fit
from snugllm.planner.ledger import add_up
from snugllm.planner.limits import choose_limits
from snugllm.planner.shapes import covering_shapes, graph_sizes
from snugllm.planner.tiles import choose_tiles
from snugllm.planner.trace import trace_launches
from snugllm.spec.machine import Machine
from snugllm.spec.model import LatentSpec, ModelSpec
from snugllm.spec.options import Options, flag
from snugllm.spec.plan import Plan, Problem
from snugllm.spec.sizes import format_size

_LIMIT_OPTIONS = ("kv_cache_tokens", "max_model_len", "max_num_seqs", "max_num_batched_tokens")


def make_plan(name: str, model: ModelSpec, machine: Machine, options: Options) -> Plan:
    """Memory comes first, because its verdict needs no compiler."""
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    model = replace(model, dtype=dtype, cache_dtype=dtype if options.kv_cache_dtype == "auto" else "float8_e4m3fn")
    limits = choose_limits(model, machine, options)
    device, host, traced = add_up(model, limits, machine, options)
    plan = Plan(
        name, model, machine.gpu, limits, device, host, fit.TRITON_VERSION, traced.weight_formats, traced.read_per_token
    )
    if problems := tuple(_shortfalls(plan, options)):
        return replace(plan, problems=problems)
    plan = replace(plan, warnings=tuple(_warnings(plan, options)))
    if not plan.servable:
        return plan

    backends, launches = trace_launches(model, limits, machine.gpu, device.items)
    planned, refused = choose_tiles(launches, machine.gpu) if machine.gpu else ({}, [])
    return replace(
        plan,
        shapes=covering_shapes(limits),
        graph_sizes=graph_sizes(limits) if machine.gpu else (),
        backends=backends,
        launches=planned,
        kernels_checked=True,
        problems=tuple(refused),
    )


def _shortfalls(plan: Plan, options: Options) -> Iterator[Problem]:
    device, host = plan.device, plan.host
    if device.spare < 0:
        memory = "GPU memory" if plan.gpu else "RAM"
        weights, cache = device.items["weights"], device.items["kv_cache"]
        fixes = [f"It would fit with {format_size(-device.spare)} more usable {memory}"]
        given = [flag(name) for name in _LIMIT_OPTIONS if getattr(options, name)]
        if given and weights < device.capacity:
            fixes.append(f"lower {' or '.join(given)}")
        if plan.model.dtype == "float32":
            fixes.append("try --dtype bfloat16")
        yield Problem(
            f"{'GPU' if plan.gpu else 'Host'} memory: it needs {format_size(device.total)} (weights "
            f"{format_size(weights)}, KV cache {format_size(cache)}), and {format_size(device.capacity)} is usable.",
            "; or ".join(fixes) + ".",
        )
    if host.spare < 0:
        yield Problem(
            f"Host memory: it needs {format_size(host.total)}, and {format_size(host.capacity)} is usable.",
            f"It would fit with {format_size(-host.spare)} more usable RAM.",
        )


def _warnings(plan: Plan, options: Options) -> Iterator[str]:
    if plan.gpu and not plan.servable:
        yield f"Kernels for {plan.gpu.name} are unchecked, and serving on it is not supported. Only memory is planned."
    if plan.model.dtype == "float16" and isinstance(plan.model.layers[0].attention, LatentSpec):
        yield "Models of DeepSeek's kind are known to overflow float16 and write nonsense. --dtype bfloat16 is safe."
    context, longest = plan.limits.max_model_len, plan.model.max_positions
    if not options.max_model_len and context < longest:
        yield (
            f"The context is {context:,} of the model's {longest:,} tokens, which is what the KV pool holds. "
            "--max-model-len asks for another."
        )
