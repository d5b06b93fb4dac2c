"""This writes a plan as text for people, in 80 columns of ASCII."""

import shlex
import textwrap
from collections.abc import Iterator
from itertools import accumulate

import msgspec

from snugllm.planner.plan import Ledger, Plan
from snugllm.planner.survey import store_sizes
from snugllm.spec.formats import PLAIN
from snugllm.spec.options import SIZES, flag
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.sizes import format_size

WIDTH = 80
_BAR = WIDTH - 4
_LINE_NAMES = {
    "kv_cache": "KV cache",
    "graphs": "CUDA graphs",
    "experts": "routed experts",
    "streaming": "streaming buffers",
    "drafts": "buffers for drafts",
}
_MARKS = {"weights": "#", "experts": "%", "kv_cache": "=", "workspace": "+"}
_OTHER_MARK = ":"


def report(plan: Plan, options: ServerOptions, *, probed: bool) -> str:
    """Where the machine was not `probed`, the sizes in `options` described it, and are no part of the command."""
    sections = [_verdict(plan)]
    rank = ", fullest rank" if plan.placement.ranks > 1 else ""
    node = ", fullest node" if plan.placement.nodes > 1 else ""
    if plan.gpu and not plan.gpu.unified:
        sections += [_ledger(f"GPU memory{rank}", plan.device), _ledger(f"Host memory{node}", plan.host)]
    else:
        sections.append(_ledger(f"{'Unified' if plan.gpu else 'Host'} memory{rank}", plan.device))
    if plan.fits:
        sections.append(_limits(plan))
    if plan.warnings:
        sections.append(iter(["Notes", *(wrapped(f"- {warning}", "  ", "  ") for warning in plan.warnings)]))
    if plan.fits and plan.servable:
        sections.append(_command(plan, options, probed))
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
    yield _row("one step", f"{limits.max_num_batched_tokens:,} tokens")
    yield _row("at once", f"{limits.max_num_seqs:,} requests")
    if limits.has_states:
        yield _row("a request's states", format_size(store_sizes(plan.model, limits.max_model_len).state))
        yield _row("cached prefixes' states", f"{limits.snapshots:,} snapshots")
    if plan.model.drafter and limits.drafts:
        yield _row(f"drafts by {plan.model.drafter.method}", f"up to {limits.drafts} a step")
    offload = plan.placement.offload
    if offload and plan.model.moe:
        yield _row("a layer's experts on the GPU", f"{plan.gpu_experts} of {plan.model.moe.experts}")
        if offload.stream_threshold <= limits.max_num_batched_tokens:
            yield _row("the rest are streamed from", f"{offload.stream_threshold:,} tokens")
    if plan.decode_ceiling and plan.role != "prefill":
        basis = "bandwidth alone"
        if speeds := plan.speeds:
            basis = f"{'as' if speeds.measured else 'if'} RAM reads {speeds.ram / 1e9:.0f} GB/s"
        digits = int(plan.decode_ceiling < 20)
        yield _row("ceiling on one user's decode", f"{plan.decode_ceiling:,.{digits}f} tokens/s") + f"  ({basis})"


def _command(plan: Plan, options: ServerOptions, probed: bool) -> Iterator[str]:
    words = [f"snug serve {shlex.quote(plan.name)}"]
    for option, value in options.flag_values().items():
        if value != option.default and (probed or option.name not in SIZES):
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
