"""This says what is short, and what would help. Each fix has been planned, and its memory fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from snugllm.planner.deployment import Deployment
from snugllm.planner.ledger import UNIFIED_SHARE, Arrangement
from snugllm.planner.plan import Ledger, Problem
from snugllm.planner.ranks import RANKS_PER_NODE, most_ranks
from snugllm.planner.search import fit_memory
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Machine
from snugllm.spec.options import flag
from snugllm.spec.sizes import GIB, ceil_div, format_size

_RANK_COUNTS = (2, 4, 8, 16, 32, 64)


def shortfalls(deployment: Deployment, miss: Arrangement) -> Iterator[Problem]:
    """Yield a problem for each memory that is short. They share one list of fixes, each of which mends them all."""
    fixes = list(_Replanner(deployment, miss).fixes())
    fix = f"It would fit with {'; or with '.join(fixes)}." if fixes else "No one change makes it fit."
    if miss.device.spare < 0:
        yield Problem(_device_shortfall(deployment.machine, miss), fix)
    if miss.host.spare < 0:
        yield Problem(_host_shortfall(miss), fix)


def _device_shortfall(machine: Machine, miss: Arrangement) -> str:
    memory = "Host"
    if machine.gpu:
        memory = "Unified" if machine.gpu.unified else "GPU"
    items = miss.device.items
    weights = "weights other than the experts in RAM" if miss.host.items["experts"] else "weights"
    parts = f"{weights} {format_size(items['weights'])}, KV cache {format_size(items['kv_cache'])}"
    if miss.limits.has_states:
        parts += f", states and snapshots {format_size(items.get('states', 0) + items.get('snapshots', 0))}"
    return _shortfall(
        memory, who="the fullest rank" if miss.placement.ranks > 1 else "it", parts=parts, ledger=miss.device
    )


def _host_shortfall(miss: Arrangement) -> str:
    items = miss.host.items
    largest = max(items, key=lambda line: items[line])
    parts = f"{largest.replace('_', ' ')} {format_size(items[largest])}"
    return _shortfall("Host", who="each node" if miss.placement.nodes > 1 else "it", parts=parts, ledger=miss.host)


def _shortfall(memory: str, *, who: str, parts: str, ledger: Ledger) -> str:
    return (
        f"{memory} memory is {format_size(-ledger.spare)} short: {who} needs {format_size(ledger.total)} ({parts}), "
        f"and {format_size(ledger.capacity)} is usable."
    )


@dataclass(frozen=True)
class _Replanner:
    deployment: Deployment
    miss: Arrangement

    def fixes(self) -> Iterator[str]:
        yield from self._without_drafter()
        yield from self._other_types()
        yield from self._other_limits()
        yield from self._more_memory()
        yield from self._more_ranks()

    def _without_drafter(self) -> Iterator[str]:
        published = self.deployment.published
        if published.drafter and fit_memory(replace(self.deployment, published=replace(published, drafter=None))):
            yield "--speculative-config left out"

    def _other_types(self) -> Iterator[str]:
        model = self.deployment.model
        if self.deployment.options.kv_cache_dtype == "auto" and self._replanned(kv_cache_dtype="fp8"):
            yield "--kv-cache-dtype fp8"
        if model.dtype == "float32" and self._replanned(dtype="bfloat16"):
            yield "--dtype bfloat16"

    def _other_limits(self) -> Iterator[str]:
        options = self.deployment.options
        for group in (("max_model_len", "kv_cache_tokens"), ("max_num_batched_tokens", "max_num_seqs")):
            given = [name for name in group if getattr(options, name)]
            fitting = self._replanned(**dict.fromkeys(given)) if given else None
            if fitting:
                yield " ".join(f"{flag(name)} {getattr(fitting.limits, name)}" for name in given)
        for name in ("gpu_experts", "max_snapshots", "host_cache"):
            if getattr(options, name) is not None and self._replanned(**{name: None}):
                yield f"{flag(name)} left out"

    def _more_memory(self) -> Iterator[str]:
        """Try enough of each memory that is short, in whole GiB."""
        machine = self.deployment.machine
        gpu = machine.gpu
        miss = self.miss
        free = _whole_gib(miss.device.total / self.deployment.options.gpu_memory_utilization + 1)
        sizes = []
        if miss.device.spare < 0 and gpu and gpu.unified:
            total = max(free, _whole_gib(miss.device.total / UNIFIED_SHARE + 1))
            machine = replace(machine, gpu=replace(gpu, memory=total, free_memory=total), host_memory=free)
            of_total = f" in a total of {total // GIB:,} GiB" if total > gpu.memory else ""
            sizes.append(f"{free // GIB:,} GiB of free unified memory{of_total}")
        elif miss.device.spare < 0 and gpu:
            machine = replace(machine, gpu=replace(gpu, memory=free, free_memory=free))
            sizes.append(f"{free // GIB:,} GiB of free GPU memory")
        if miss.host.spare < 0 or gpu is None:
            ram = _whole_gib(miss.host.total if gpu else miss.device.total * len(miss.placement.ranks_on(0)))
            machine = replace(machine, host_memory=ram)
            sizes.append(f"{ram // GIB:,} GiB of usable RAM")
        if self._replanned(machine):
            yield " and ".join(sizes)

    def _more_ranks(self) -> Iterator[str]:
        if self.deployment.machine.gpu is None:
            return
        miss = self.miss
        # What every rank repeats is small, so half of the present total is less than any split holds.
        weights = sum(each.lasting["weights"] + each.lasting.get("experts", 0) for each in miss.trace.ranks) // 2
        for ranks in _RANK_COUNTS:
            room = ranks * miss.device.capacity + ceil_div(ranks, RANKS_PER_NODE) * miss.host.capacity
            if not miss.placement.ranks < ranks <= most_ranks(self.deployment.model) or room < weights:
                continue
            fitting = self._replanned(tensor_parallel_size=ranks, nnodes=None)
            if fitting:
                nodes = f" in {fitting.placement.nodes} such machines" if fitting.placement.nodes > 1 else ""
                yield f"--tensor-parallel-size {ranks}, on as many of these GPUs{nodes}"
                return

    def _replanned(self, machine: Machine | None = None, **changes: Any) -> Arrangement | None:
        deployment = self.deployment
        changed = replace(
            deployment, machine=machine or deployment.machine, options=replace(deployment.options, **changes)
        )
        try:
            return fit_memory(changed)
        except BadInputError:  # The backend that was named does not cover this.
            return None


def _whole_gib(size: float) -> int:
    return ceil_div(int(size), GIB) * GIB
