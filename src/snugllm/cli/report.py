"""This writes a plan as text for people, in 80 columns of ASCII."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from itertools import accumulate

import msgspec

from snugllm.engine.startup.advice import Advice
from snugllm.engine.startup.forecast import Forecast
from snugllm.planner.expected import Speed
from snugllm.planner.plan import Ledger, Plan
from snugllm.planner.survey import store_sizes
from snugllm.spec.formats import PLAIN
from snugllm.spec.machine import Machine
from snugllm.spec.options import BANDWIDTHS, MACHINE_SIZES, flag
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.sizes import format_size
from snugllm.spec.step import PAGE_SIZE

WIDTH = 80
_BAR = WIDTH - 4
_LINE_NAMES = {
    "kv_cache": "KV cache",
    "graphs": "CUDA graphs",
    "experts": "routed experts",
    "ngram_table": "table of n-grams",
    "streaming": "streaming buffers",
    "drafts": "buffers for drafts",
}
_MARKS = {"weights": "#", "experts": "%", "kv_cache": "=", "workspace": "+"}
_OTHER_MARK = ":"


def report(forecast: Forecast, advice: Sequence[Advice], options: ServerOptions) -> str:
    deployment, plan, speed = forecast
    sections = [_verdict(plan)]
    rank = ", fullest rank" if plan.placement.ranks > 1 else ""
    node = ", fullest node" if plan.placement.nodes > 1 else ""
    if plan.gpu and not plan.gpu.unified:
        sections += [_ledger(f"GPU memory{rank}", plan.device), _ledger(f"Host memory{node}", plan.host)]
    else:
        sections.append(_ledger(f"{'Unified' if plan.gpu else 'Host'} memory{rank}", plan.device))
    if plan.fits:
        sections.append(_limits(plan))
    if speed:
        sections.append(_speed(plan, speed))
    if advice:
        sections.append(_advice(advice))
    if plan.warnings:
        sections.append(iter(["Notes", *(wrapped(f"- {warning}", "  ", "  ") for warning in plan.warnings)]))
    if plan.fits and plan.servable:
        sections.append(_command(plan, options, deployment.machine))
    return "\n\n".join("\n".join(section) for section in sections)


def wrapped(text: str, indent: str = "", hanging: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _verdict(plan: Plan) -> Iterator[str]:
    gpu = plan.gpu
    model = plan.model
    placement = plan.placement
    yield f"{plan.name} {'fits' if plan.fits else 'does not fit'} this machine."  # one line, however long the path
    device = f"{gpu.name} ({gpu.arch})" if gpu else "CPU"
    facts = [device if placement.ranks == 1 else f"{placement.ranks} x {device}"]
    if placement.nodes > 1:
        facts.append(f"{placement.nodes} nodes")
    if placement.whole_experts:
        facts.append("whole experts on each rank")
    if plan.role != "both":
        facts.append(f"{plan.role} only")
    facts.append(model.dtype)
    facts += [f"weights in {name}" for name in plan.weight_formats if name != PLAIN.name]
    if model.cache_dtype != model.dtype:
        facts.append("KV cache in fp8")
    yield wrapped(", ".join(facts), "  ")
    if gpu and plan.fits and plan.kernels_checked:
        most = max(launch.shared_memory for launch in plan.launches.values())
        yield f"  {len(plan.launches)} kernels compiled; shared memory at most {most:,} of {gpu.shared_memory:,} bytes"
    yield from (wrapped(reason, "  ") for reason in plan.reasons)


def _ledger(title: str, ledger: Ledger) -> Iterator[str]:
    lines = [
        line for line in (*_MARKS, *(line for line in ledger.items if line not in _MARKS)) if ledger.items.get(line)
    ]
    yield f"{title}: {format_size(ledger.total)} of {format_size(ledger.capacity)}"
    # What passes the capacity goes on beyond the closing bracket.
    unit = max(ledger.total, ledger.capacity) / _BAR
    bar = ""
    for line, end in zip(lines, accumulate(ledger.items[line] for line in lines), strict=True):
        bar = bar.ljust(round(end / unit), _MARKS.get(line, _OTHER_MARK))
    bar = bar.ljust(_BAR, ".")
    capacity = min(round(ledger.capacity / unit), _BAR - (ledger.spare < 0))
    yield f"  [{bar[:capacity]}]{bar[capacity:]}"
    for line in lines:
        name = _LINE_NAMES.get(line, line.replace("_", " "))
        yield _row(f"{_MARKS.get(line, _OTHER_MARK)} {name}", format_size(ledger.items[line]))


def _limits(plan: Plan) -> Iterator[str]:
    limits = plan.limits
    yield "Limits"
    yield _row("longest context", f"{limits.max_model_len:,} tokens")
    yield _row("KV capacity", f"{limits.kv_cache_tokens:,} tokens")
    if limits.ram_pages:
        yield _row("evicted prefixes in RAM", f"{limits.ram_pages * PAGE_SIZE:,} tokens")
    yield _row("one step", f"{limits.max_num_batched_tokens:,} tokens")
    yield _row("at once", f"{limits.max_num_seqs:,} requests")
    if limits.has_states:
        yield _row("a request's states", format_size(store_sizes(plan.model, limits.max_model_len).state))
        yield _row("cached prefixes' states", f"{limits.snapshots:,} snapshots")
    if limits.ram_snapshots:
        yield _row("evicted states in RAM", f"{limits.ram_snapshots:,} snapshots")
    if plan.model.drafter and limits.drafts:
        yield _row(f"drafts by {plan.model.drafter.method}", f"up to {limits.drafts} a step")
    offload = plan.placement.offload
    if offload and plan.model.moe:
        yield _row("a layer's experts on the GPU", f"{plan.gpu_experts} of {plan.model.moe.experts}")
        if offload.caches_experts:
            yield _row("a layer's experts in RAM", f"all {plan.model.moe.experts}")
        if offload.stream_threshold <= limits.max_num_batched_tokens:
            yield _row("the rest are streamed from", f"{offload.stream_threshold:,} tokens")


def _speed(plan: Plan, speed: Speed) -> Iterator[str]:
    yield "Expected speed for one user"
    for phase, rate in speed.of_role(plan.role).items():
        name = f"a prompt of {speed.prompt:,} tokens" if phase == "prefill" else phase
        yield _row(name, f"{format_rate(rate.tokens)} tokens/s") + f"  bound by {rate.bound}"
    if host := speed.host:
        bus = f", and the bus copies {host.bus / 1e9:,.0f} GB/s" if plan.gpu else ""
        basis = f"RAM reads {host.ram / 1e9:,.0f} GB/s{bus}"
        flags = "--ram-bandwidth and --bus-bandwidth give" if plan.gpu else "--ram-bandwidth gives"
        yield wrapped(f"Here, {basis}." if host.measured else f"That is if {basis}. {flags} other figures.", "  ")
    if plan.placement.ranks > 1:
        yield "  This leaves out the time in which the ranks add up their results."
    if plan.limits.drafts:
        yield "  This leaves out what the drafter gains."


def _advice(advice: Sequence[Advice]) -> Iterator[str]:
    yield "What would help most"
    for change, (_, plan, speed) in advice:
        assert speed
        rates = [f"{format_rate(rate.tokens)} tokens/s in {phase}" for phase, rate in speed.of_role(plan.role).items()]
        context = f"a context of {plan.limits.max_model_len:,} tokens"
        yield wrapped(f"- {change} would give {', '.join(rates)}, and {context}.", "  ", "  ")


def format_rate(tokens: float) -> str:
    """Write tokens a second to two digits, which is all that a prediction has."""
    rounded = float(f"{tokens:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def _command(plan: Plan, options: ServerOptions, machine: Machine) -> Iterator[str]:
    """The options that described another machine are no part of the command."""
    describing = (*MACHINE_SIZES, *BANDWIDTHS) if machine.described else ()
    words = [f"snug serve {shlex.quote(plan.name)}"]
    for option, value in options.flag_values().items():
        if value != option.default and option.name not in describing:
            words += _as_flags(option.name, value if option.repr else "YOUR_KEY")
    yield "To run it:"
    line = "  " + words[0]
    for word in words[1:]:
        if len(f"{line} {word} \\") > WIDTH:
            yield line + " \\"
            line = "   "
        line += f" {word}"
    yield line


def _row(name: str, value: str) -> str:
    return f"  {name:<30}{value:>18}"


def _as_flags(name: str, value: object) -> list[str]:
    """Write an option as a shell must get it. A list is a flag for each item."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, dict):
        value = msgspec.json.encode(value).decode()
    items = value if isinstance(value, list | tuple) else [value]
    return [f"{flag(name)} {shlex.quote(str(item))}" for item in items]
