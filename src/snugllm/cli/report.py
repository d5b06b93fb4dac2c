"""A plan as text for people."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from snugllm.spec.formats import PLAIN
from snugllm.spec.plan import Ledger, Plan
from snugllm.spec.sizes import format_size

_WIDTH = 80
_LINE_NAMES = {"kv_cache": "KV cache", "graphs": "CUDA graphs"}


def report(plan: Plan) -> str:
    sections = [_verdict(plan)]
    if plan.gpu:
        sections += [_ledger("GPU memory", plan.device), _ledger("Host memory", plan.host)]
    else:
        sections.append(_ledger("Host memory", plan.device))
    if plan.fits:
        sections.append(_limits(plan))
    if plan.launches:
        sections.append(_kernels(plan))
    sections += [iter([textwrap.fill(warning, _WIDTH, break_on_hyphens=False)]) for warning in plan.warnings]
    return "\n\n".join("\n".join(section) for section in sections)


def _verdict(plan: Plan) -> Iterator[str]:
    yield f"{plan.name} {'fits' if plan.fits else 'does not fit'} this machine."
    yield f"  {f'{plan.gpu.name} ({plan.gpu.arch})' if plan.gpu else 'CPU'}, {plan.model.dtype}"
    if quantised := [name for name in plan.weight_formats if name != PLAIN.name]:
        yield f"  Weights in {' and '.join(quantised)}"
    if plan.model.cache_dtype != plan.model.dtype:
        yield "  KV cache in fp8"
    for problem in plan.problems:
        for text in (problem.message, problem.fix):
            yield textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _ledger(title: str, ledger: Ledger) -> Iterator[str]:
    yield f"{title}: {format_size(ledger.total)} of {format_size(ledger.capacity)}"
    for line, size in ledger.items.items():
        if size:
            yield _row(_LINE_NAMES.get(line, line.replace("_", " ")), format_size(size))


def _limits(plan: Plan) -> Iterator[str]:
    yield "Limits"
    yield _row("longest request, tokens", f"{plan.limits.max_model_len:,}")
    yield _row("KV pool, tokens", f"{plan.limits.kv_cache_tokens:,}")
    yield _row("tokens a step", f"{plan.limits.max_num_batched_tokens:,}")
    yield _row("requests at once", f"{plan.limits.max_num_seqs:,}")


def _kernels(plan: Plan) -> Iterator[str]:
    assert plan.gpu
    shared = defaultdict(list)
    for launch in plan.launches.values():
        shared[launch.kernel].append(launch.shared_memory)
    yield f"Shared memory, most of {len(plan.launches)} Triton launches: limit {plan.gpu.shared_memory:,} bytes"
    for kernel, sizes in shared.items():
        yield _row(kernel, f"{max(sizes):,}")


def _row(name: str, value: str) -> str:
    return f"  {name:<28}{value:>12}"
