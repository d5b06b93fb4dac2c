"""Saying what is short, and what would help. Each fix has been planned, and its memory fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from snugllm.planner.attention import with_backends
from snugllm.planner.fitting import Fitted, fit_memory
from snugllm.planner.ledger import UNIFIED_SHARE
from snugllm.planner.plan import Problem
from snugllm.planner.ranks import RANKS_PER_NODE, most_ranks
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options, flag
from snugllm.spec.sizes import GIB, ceil_div, format_size

_RANK_COUNTS = (2, 4, 8, 16, 32, 64)


def shortfalls(model: ModelSpec, machine: Machine, options: Options, fitted: Fitted) -> Iterator[Problem]:
    """They share one list of fixes, each of which mends them all."""
    fixes = list(_Replanner(model, machine, options, fitted).fixes())
    fix = f"It would fit with {'; or with '.join(fixes)}." if fixes else "No one change makes it fit."
    device, host, placement = fitted.ledgers.device, fitted.ledgers.host, fitted.placement
    if device.spare < 0:
        memory = "Host" if machine.gpu is None else "Unified" if machine.gpu.unified else "GPU"
        who = "the fullest rank" if placement.ranks > 1 else "it"
        weights = "weights" + (" other than the experts in RAM" if host.items["experts"] else "")
        parts = f"{weights} {format_size(device.items['weights'])}, KV cache {format_size(device.items['kv_cache'])}"
        yield Problem(_short(memory, who, device.total, parts, device.capacity), fix)
    if host.spare < 0:
        largest = max(host.items, key=host.items.__getitem__)
        parts = f"{largest.replace('_', ' ')} {format_size(host.items[largest])}"
        yield Problem(
            _short("Host", "each node" if placement.nodes > 1 else "it", host.total, parts, host.capacity), fix
        )


def _short(memory: str, who: str, total: int, parts: str, capacity: int) -> str:
    return (
        f"{memory} memory is {format_size(total - capacity)} short: {who} needs {format_size(total)} ({parts}), "
        f"and {format_size(capacity)} is usable."
    )


@dataclass(frozen=True)
class _Replanner:
    model: ModelSpec
    machine: Machine
    options: Options
    fitted: Fitted

    def fixes(self) -> Iterator[str]:
        yield from self._other_options()
        yield from self._more_memory()
        yield from self._more_ranks()

    def _other_options(self) -> Iterator[str]:
        options, model = self.options, self.model
        may_halve_cache = options.kv_cache_dtype == "auto" and not model.quantisation.scales_cache
        if may_halve_cache and self._replanned(kv_cache_dtype="fp8"):
            yield "--kv-cache-dtype fp8"
        if model.dtype == "float32" and self._replanned(dtype="bfloat16"):
            yield "--dtype bfloat16"
        lengths = [name for name in ("max_model_len", "kv_cache_tokens") if getattr(options, name)]
        steps = [name for name in ("max_num_batched_tokens", "max_num_seqs") if getattr(options, name)]
        for names in (lengths, steps):
            if names and (fitted := self._replanned(**dict.fromkeys(names))):
                yield " ".join(f"{flag(name)} {getattr(fitted.limits, name)}" for name in names)
        if options.gpu_experts is not None and self._replanned(gpu_experts=None):
            yield "--gpu-experts left out"

    def _more_memory(self) -> Iterator[str]:
        """In whole GiB, of each memory that is short."""
        machine, gpu, ledgers = self.machine, self.machine.gpu, self.fitted.ledgers
        share, sizes = self.options.gpu_memory_utilization, []
        free = _gib(ledgers.device.total / share + 1)
        if ledgers.device.spare < 0 and gpu and gpu.unified:
            total = max(free, _gib(ledgers.device.total / UNIFIED_SHARE + 1))
            machine = replace(machine, gpu=replace(gpu, memory=total, free_memory=total), host_memory=free)
            of_total = f" in a total of {total // GIB:,} GiB" if total > gpu.memory else ""
            sizes.append(f"{free // GIB:,} GiB of free unified memory{of_total}")
        elif ledgers.device.spare < 0 and gpu:
            machine = replace(machine, gpu=replace(gpu, memory=free, free_memory=free))
            sizes.append(f"{free // GIB:,} GiB of free GPU memory")
        if ledgers.host.spare < 0 or gpu is None:
            ram = _gib(ledgers.host.total if gpu else ledgers.device.total * len(self.fitted.placement.ranks_on(0)))
            machine = replace(machine, host_memory=ram)
            sizes.append(f"{ram // GIB:,} GiB of usable RAM")
        if self._replanned(machine):
            yield " and ".join(sizes)

    def _more_ranks(self) -> Iterator[str]:
        if self.machine.gpu is None:
            return
        ledgers = self.fitted.ledgers
        # What every rank repeats is small, so half of the present total is less than any split holds.
        weights = sum(each.lasting["weights"] + each.lasting.get("experts", 0) for each in ledgers.traced) // 2
        for ranks in _RANK_COUNTS:
            room = ranks * ledgers.device.capacity + ceil_div(ranks, RANKS_PER_NODE) * ledgers.host.capacity
            if not self.options.tensor_parallel_size < ranks <= most_ranks(self.model) or room < weights:
                continue
            if fitted := self._replanned(tensor_parallel_size=ranks, nnodes=None):
                nodes = f" in {fitted.placement.nodes} such machines" if fitted.placement.nodes > 1 else ""
                yield f"--tensor-parallel-size {ranks}, on as many of these GPUs{nodes}"
                return

    def _replanned(self, machine: Machine | None = None, **changes: Any) -> Fitted | None:
        options, machine = replace(self.options, **changes), machine or self.machine
        try:
            model = with_backends(self.model, machine, options)
        except BadInputError:  # The backend that was named does not cover this.
            return None
        return fit_memory(model, machine, options)


def _gib(size: float) -> int:
    return ceil_div(int(size), GIB) * GIB
