"""Choosing what the options leave open, so that the model fits: limits, and how many experts stay on the GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from snugllm.planner.bounds import MOST_POOL_TOKENS
from snugllm.planner.ledger import Ledgers, add_up
from snugllm.planner.ranks import place_ranks
from snugllm.planner.speeds import expert_costs
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Machine
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload, Placement
from snugllm.spec.sizes import GIB, KIB, ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE

# Tokens and requests a step, most wanted first. A CPU takes seconds over a few hundred tokens, and over the
# experts of many requests. A decode node meets a prompt only when it recomputes one.
_STEPS = {
    "gpu": ((8192, 256), (2048, 64), (512, 16), (128, 4)),
    "offloaded": ((8192, 32), (2048, 16), (512, 8), (128, 4)),
    "cpu": ((512, 16), (128, 4)),
}
_DECODE_STEP = 256

_SHORTEST_CONTEXT = 256
_USEFUL_CONTEXT = 8192  # Steps shrink, and then experts move out, before the context falls below this.
_OFFLOADED_POOL = 32768  # Beyond this many tokens, GPU memory does more good as experts.
_CPU_POOL = 2 * GIB

_STREAM_BUFFER_PER_TOKEN = 64 * KIB  # The copies run ahead during attention, which takes longer in a larger step.


class Fitted(NamedTuple):
    limits: Limits
    placement: Placement
    ledgers: Ledgers


def fit_memory(model: ModelSpec, machine: Machine, options: Options) -> Fitted | None:
    """The best arrangement that fits."""
    return _Search(model, machine, options).best()


def nearest_miss(model: ModelSpec, machine: Machine, options: Options) -> Fitted:
    """Where none fits, one that shows what is short."""
    return _Search(model, machine, options).nearest_miss()


def step_sizes(machine: Machine, options: Options, context: int, *, offloaded: bool) -> Iterator[Limits]:
    """Most wanted first, each with a pool of one page."""
    for tokens, seqs in _STEPS["cpu" if machine.gpu is None else "offloaded" if offloaded else "gpu"]:
        if options.role == "decode":
            tokens = min(tokens, _DECODE_STEP)
        tokens = options.max_num_batched_tokens or max(tokens, options.max_num_seqs or 0)
        seqs = min(options.max_num_seqs or seqs, tokens)
        if not options.max_num_batched_tokens:
            tokens = min(tokens, seqs * context)
        yield Limits(context, seqs, tokens, kv_cache_tokens=PAGE_SIZE)


class _Candidate(NamedTuple):
    fitted: Fitted  # with a pool of one page and, if the planner places experts, none on the GPU
    room: int  # the most tokens that its pool could hold

    @property
    def gpu_experts(self) -> int | None:
        offload = self.fitted.placement.offload
        return offload.gpu_experts if offload else None

    @property
    def places_experts(self) -> bool:
        offload = self.fitted.placement.offload
        return offload is not None and offload.follows_routing


@dataclass(frozen=True)
class _Search:
    model: ModelSpec
    machine: Machine
    options: Options

    def best(self) -> Fitted | None:
        filled = (self._filled(each, room) for each, room in self._promising())
        return next((fitted for fitted in filled if fitted.ledgers.fits), None)

    def nearest_miss(self) -> Fitted:
        """If only RAM is short, this is what a useful deployment needs. Otherwise it is the least."""
        useful = self._context(_USEFUL_CONTEXT)
        for candidate in self._candidates(endless_ram=True):
            if candidate.room >= useful:
                return self._filled(candidate, useful)
        *_, least = step_sizes(self.machine, self.options, self._longest, offloaded=candidate.gpu_experts is not None)
        fitted = self._add_up(least, candidate.gpu_experts)
        return self._filled(candidate._replace(fitted=fitted), self._context(_SHORTEST_CONTEXT))

    def _promising(self) -> Iterator[tuple[_Candidate, int]]:
        """With pools to try. A room is an estimate where experts are placed, so each has a second, smaller one."""
        useful, shortest = self._context(_USEFUL_CONTEXT), self._context(_SHORTEST_CONTEXT)
        cramped = []
        for candidate in self._candidates():
            if candidate.room >= useful:
                yield from ((candidate, candidate.room), (candidate, useful))
            elif candidate.room >= shortest:
                cramped.append(candidate)
        for candidate in sorted(cramped, key=lambda each: -each.room):
            yield from ((candidate, candidate.room), (candidate, shortest))

    @cached_property
    def placement(self) -> Placement:
        return place_ranks(self.model, self.machine, self.options)

    def _context(self, default: int) -> int:
        """Tokens that the pool must hold."""
        return self.options.kv_cache_tokens or self.options.max_model_len or min(self._longest, default)

    @cached_property
    def _longest(self) -> int:
        model, options, gpu = self.model, self.options, self.machine.gpu
        if options.max_model_len or options.kv_cache_tokens:
            return options.max_model_len or min(model.max_positions, options.kv_cache_tokens or 0)
        memory = gpu.memory * self.placement.ranks if gpu else _CPU_POOL
        ceiling = memory // model.page_bytes(PAGE_SIZE) * PAGE_SIZE
        return min(model.max_positions, max(ceiling, _SHORTEST_CONTEXT if gpu else _USEFUL_CONTEXT))

    def _candidates(self, *, endless_ram: bool = False) -> Iterator[_Candidate]:
        gpu, moe, given = self.machine.gpu, self.model.moe, self.options.gpu_experts
        fixed = given if gpu and moe and given is not None and given < moe.experts else None
        ways = [(fixed, False), (0, True)] if gpu and not gpu.unified and moe and given is None else [(fixed, False)]
        for gpu_experts, places_experts in ways:
            for limits in step_sizes(self.machine, self.options, self._longest, offloaded=gpu_experts is not None):
                fitted = self._add_up(limits, gpu_experts)
                slots = self._fewest_slots(fitted) if places_experts and not endless_ram else 0
                yield _Candidate(fitted, self._room(fitted.ledgers, slots))
                # A smaller step takes a little less RAM, which may spare the GPU a slot.
                device, slot_bytes = fitted.ledgers.device, fitted.ledgers.traced[0].slot_bytes
                if device.items["weights"] + max(0, slots - 1) * slot_bytes > device.capacity:
                    break

    def _filled(self, candidate: _Candidate, room: int) -> Fitted:
        """With a pool of at most `room` tokens."""
        options, limits = self.options, candidate.fitted.limits
        if candidate.places_experts:
            room = min(room, max(_OFFLOADED_POOL, options.max_model_len or 0))
        context = limits.max_model_len if options.kv_cache_tokens else min(limits.max_model_len, room)
        need = limits.max_num_seqs * round_up(context, PAGE_SIZE)
        if self.machine.gpu is None:  # RAM is not ours alone: by default, take no more than a modest share.
            modest = room if options.max_num_seqs else _CPU_POOL // self.model.page_bytes(PAGE_SIZE) * PAGE_SIZE
            room = min(need, modest, room // 2 // PAGE_SIZE * PAGE_SIZE)
        elif candidate.places_experts:
            room = min(need, room)
        pool = round_up(options.kv_cache_tokens or max(room, context), PAGE_SIZE)
        limits = replace(limits, max_model_len=context, kv_cache_tokens=pool)
        if candidate.places_experts:
            return self._with_most_experts(limits)
        return self._add_up(limits, candidate.gpu_experts)

    def _with_most_experts(self, limits: Limits) -> Fitted:
        assert self.model.moe
        empty = self._add_up(limits, 0).ledgers
        ranks = zip(empty.devices, empty.traced, strict=True)
        slots = min(device.spare // traced.slot_bytes for device, traced in ranks if traced.slot_bytes)
        step = self.placement.ranks if self.placement.whole_experts else 1
        # Buffers and tables vary a little with the count.
        for experts in range(min(slots * step, self.model.moe.experts - 1), 0, -step):
            if (fitted := self._add_up(limits, experts)).ledgers.device.spare >= 0:
                return fitted
        return self._add_up(limits, 0)

    def _fewest_slots(self, fitted: Fitted) -> int:
        """That each GPU must take for the rest to fit in host memory."""
        if (short := -fitted.ledgers.host.spare) <= 0:
            return 0
        nodes = map(self.placement.ranks_on, range(self.placement.nodes))
        return ceil_div(short, max(sum(fitted.ledgers.traced[rank].slot_bytes for rank in ranks) for ranks in nodes))

    def _room(self, ledgers: Ledgers, slots: int) -> int:
        """Tokens in the pool, where the ledgers have one page of it and each rank takes `slots` more experts."""
        pages = []
        for device, traced in zip(ledgers.devices, ledgers.traced, strict=True):
            spare, page = device.spare - slots * traced.slot_bytes, device.items["kv_cache"]
            pages.append(spare // page + 1 if page else MOST_POOL_TOKENS * (spare >= 0))
        return min(min(pages) * PAGE_SIZE, MOST_POOL_TOKENS)

    def _add_up(self, limits: Limits, gpu_experts: int | None) -> Fitted:
        placement, options = self.placement, self.options
        if gpu_experts is not None:
            threshold = options.stream_threshold or expert_costs(self.model, self.machine, options).threshold
            buffer = _STREAM_BUFFER_PER_TOKEN * limits.max_num_batched_tokens
            placement = replace(placement, offload=Offload(gpu_experts, threshold, buffer, options.gpu_experts is None))
        return Fitted(limits, placement, add_up(self.model, limits, placement, self.machine, options))
