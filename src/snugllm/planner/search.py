"""The search chooses what the options leave open, so that the model fits: limits, and the experts on the GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugllm.planner.bounds import MOST_POOL_TOKENS
from snugllm.planner.deployment import Deployment
from snugllm.planner.expert_costs import expert_costs
from snugllm.planner.ledger import Arrangement, add_up, least_host_memory
from snugllm.planner.states import longest_stateless, with_fewest_states, with_states
from snugllm.planner.steps import step_sizes
from snugllm.planner.survey import store_sizes
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload
from snugllm.spec.sizes import GIB, KIB, ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE

_SHORTEST_CONTEXT = 256
USEFUL_CONTEXT = 8192  # Steps shrink, and then experts move out, before the context falls below this.
_TOLERABLE_CONTEXT = 4096  # if the states of any longer one would push experts out
LEAST_OFFLOADED_POOL = 32768  # With experts in RAM, the pool has this many tokens before the GPU has any expert.
AGENTS_CONTEXT = 131072  # It grows up to this,
_MOST_DISPLACED = 0.25  # while the experts in RAM grow by at most this share,
_RAM_KEPT_FREE = 4 * GIB  # and leave this much to other programs. A second copy of the GPU's experts does too.
_POOL_STEP = 4096
_CPU_POOL = 2 * GIB
_EMPTY_POOL = 2**22  # tokens. Where pages hold nothing, they still cost the scheduler a little.

_STREAM_BUFFER_PER_TOKEN = 64 * KIB  # The copies run ahead during attention, which takes longer in a larger step.


def fit_memory(deployment: Deployment) -> Arrangement | None:
    """Return the best arrangement that fits. A token reads little of a large table, so that gives way first."""
    on_device = _fit(deployment)
    if not _may_move_tables(deployment):
        return on_device
    in_ram = _fit(replace(deployment, tables_in_ram=True))
    if on_device and in_ram:
        return max(on_device, in_ram, key=_merits)
    return on_device or in_ram


def _may_move_tables(deployment: Deployment) -> bool:
    machine = deployment.machine
    return deployment.model.has_large_tables and bool(machine.gpu and not machine.gpu.unified) and machine.pins_memory


def _merits(arrangement: Arrangement) -> tuple[int, ...]:
    limits = arrangement.limits
    return -arrangement.host_reads, limits.max_model_len, limits.max_num_batched_tokens, limits.max_num_seqs


def _fit(deployment: Deployment) -> Arrangement | None:
    if least_host_memory(deployment) > deployment.machine.host_memory:
        return None
    longest = _longest_context(deployment)
    best = _Search(deployment, longest).best()
    if deployment.options.max_model_len:
        return best
    # States take the same memory in any context that needs them, so a context that needs none may fare better.
    stateless = longest_stateless(deployment.model, longest)
    if not _SHORTEST_CONTEXT <= stateless < longest:
        return best
    if best is None or not best.limits.has_states:
        return _Search(deployment, stateless).best() or best
    if best.placement.offload and stateless >= _TOLERABLE_CONTEXT:
        shorter = _Search(deployment, stateless).best()
        if shorter and not shorter.placement.offload:
            return shorter
    return best


def nearest_miss(deployment: Deployment) -> Arrangement:
    """Where no arrangement fits, return one that shows what is short."""
    deployment = replace(deployment, tables_in_ram=_may_move_tables(deployment))
    return _Search(deployment, _longest_context(deployment)).nearest_miss()


def _longest_context(deployment: Deployment) -> int:
    """Return the context that was asked for, or else one that no pool could outgrow."""
    model = deployment.model
    options = deployment.options
    gpu = deployment.machine.gpu
    if options.max_model_len:
        return options.max_model_len
    if options.kv_cache_tokens:
        return min(model.max_positions, options.kv_cache_tokens)
    memory = gpu.memory * deployment.placement.ranks if gpu else _CPU_POOL
    ceiling = _tokens_in(memory, store_sizes(model, model.max_positions).page)
    return min(model.max_positions, max(ceiling, _SHORTEST_CONTEXT if gpu else USEFUL_CONTEXT))


def _tokens_in(memory: int, page_bytes: int) -> int:
    return memory // page_bytes * PAGE_SIZE if page_bytes else MOST_POOL_TOKENS


class _Candidate(NamedTuple):
    bare: Arrangement  # with a pool of one page and, if the planner places experts, none on the GPU
    room: int  # the most tokens that its pool could hold

    @property
    def gpu_experts(self) -> int | None:
        offload = self.bare.placement.offload
        return offload.gpu_experts if offload else None

    @property
    def places_experts(self) -> bool:
        offload = self.bare.placement.offload
        return offload is not None and offload.follows_routing


@dataclass(frozen=True)
class _Search:
    deployment: Deployment
    longest: int  # context

    def best(self) -> Arrangement | None:
        for candidate, room in self._promising():
            filled = self._filled(candidate, room)
            if filled.fits:
                return filled
        return None

    def nearest_miss(self) -> Arrangement:
        """If only RAM is short, this is what a useful deployment needs. Otherwise it is the least."""
        useful = self._least_pool(USEFUL_CONTEXT)
        for candidate in self._candidates(endless_ram=True):
            if candidate.room >= useful:
                return self._filled(candidate, useful)
        *_, least = step_sizes(self.deployment, self.longest, offloaded=candidate.gpu_experts is not None)
        if candidate.bare.limits.has_states:
            least = with_fewest_states(self.deployment, least)
        candidate = candidate._replace(bare=self._add_up(least, candidate.gpu_experts))
        return self._filled(candidate, self._least_pool(_SHORTEST_CONTEXT))

    def _promising(self) -> Iterator[tuple[_Candidate, int]]:
        """Yield candidates, each with a pool to try. A room is an estimate, so each has smaller pools too."""
        useful = self._least_pool(USEFUL_CONTEXT)
        shortest = self._least_pool(_SHORTEST_CONTEXT)
        cramped = []
        for candidate in self._candidates():
            if candidate.room >= useful:
                yield candidate, candidate.room
                if candidate.places_experts and useful < LEAST_OFFLOADED_POOL < candidate.room:
                    yield candidate, LEAST_OFFLOADED_POOL
                yield candidate, useful
            elif candidate.room >= shortest:
                cramped.append(candidate)
        for candidate in sorted(cramped, key=lambda each: -each.room):
            yield candidate, candidate.room
            yield candidate, shortest

    def _least_pool(self, context: int) -> int:
        """Return the tokens that the pool must hold for this context, unless the options ask for another."""
        options = self.deployment.options
        return options.kv_cache_tokens or options.max_model_len or min(self.longest, context)

    def _candidates(self, *, endless_ram: bool = False) -> Iterator[_Candidate]:
        """Yield candidates with the experts where the options put them, and then with the planner placing them."""
        gpu = self.deployment.machine.gpu
        moe = self.deployment.model.moe
        given = self.deployment.options.gpu_experts
        offloads = gpu and moe and given is not None and given < moe.experts
        yield from self._ladder(gpu_experts=given if offloads else None, counts_ram=False)
        if gpu and not gpu.unified and moe and given is None:
            yield from self._ladder(gpu_experts=0, counts_ram=not endless_ram)

    def _ladder(self, *, gpu_experts: int | None, counts_ram: bool) -> Iterator[_Candidate]:
        """Yield ever smaller steps. If it `counts_ram`, a room leaves space for the experts that RAM cannot hold."""
        for bare in self._bare_arrangements(gpu_experts):
            experts = self._fewest_gpu_experts(bare) if counts_ram else 0
            yield _Candidate(bare, room=self._room(bare, experts))
            # A smaller step takes a little less RAM, which may spare the GPU an expert.
            fixed = bare.device.items["weights"] + max(0, experts - 1) * bare.trace.ranks[0].expert_bytes
            if self.deployment.options.max_snapshots:
                fixed += bare.device.items.get("snapshots", 0)
            if fixed > bare.device.capacity:
                return

    def _bare_arrangements(self, gpu_experts: int | None) -> Iterator[Arrangement]:
        pool_pages = ceil_div(self._least_pool(USEFUL_CONTEXT), PAGE_SIZE)
        for rung, limits in enumerate(step_sizes(self.deployment, self.longest, offloaded=gpu_experts is not None)):
            bare = self._add_up(limits, gpu_experts)
            if bare.limits.has_states:
                # The largest steps give way before the states do. The others free too little to be worth it.
                limits = with_states(self.deployment, bare, pool_pages=pool_pages, may_have_few=rung > 0)
                bare = self._add_up(limits, gpu_experts)
            yield bare
        if bare.limits.has_states:
            yield self._add_up(with_fewest_states(self.deployment, bare.limits), gpu_experts)

    def _filled(self, candidate: _Candidate, room: int) -> Arrangement:
        """Return the candidate with a pool of at most `room` tokens."""
        options = self.deployment.options
        limits = candidate.bare.limits
        if candidate.places_experts and candidate.bare.device.items["kv_cache"]:
            room = min(room, self._pool_beside_experts(candidate.bare, room))
        context = limits.max_model_len if options.kv_cache_tokens else min(limits.max_model_len, room)
        pool = options.kv_cache_tokens or max(self._worthwhile_pool(candidate, context, room), context)
        limits = replace(limits, max_model_len=context, kv_cache_tokens=round_up(pool, PAGE_SIZE))
        if candidate.places_experts:
            return self._with_most_experts(limits)
        return self._add_up(limits, candidate.gpu_experts)

    def _pool_beside_experts(self, bare: Arrangement, room: int) -> int:
        """Return the tokens that are worth more than the experts whose place they take."""
        # Beside states, few layers have pages, so a quarter of the room holds many tokens.
        cheap = min(room // 4 // PAGE_SIZE * PAGE_SIZE, AGENTS_CONTEXT) if bare.limits.has_states else 0
        least = max(LEAST_OFFLOADED_POOL, cheap)
        if self.deployment.options.max_model_len:
            return max(least, self.longest)
        page_bytes = bare.device.items["kv_cache"]
        neighbours = len(bare.placement.ranks_on(0))
        on_gpu = max(0, bare.device.spare - least // PAGE_SIZE * page_bytes)  # the bytes of one rank's experts
        in_ram = bare.host.items["experts"] // neighbours - on_gpu
        free_ram = (bare.host.spare - _RAM_KEPT_FREE) // neighbours + on_gpu
        further = _tokens_in(max(0, min(int(_MOST_DISPLACED * in_ram), free_ram)), page_bytes)
        return max(least, min(least + further // _POOL_STEP * _POOL_STEP, AGENTS_CONTEXT, self.longest))

    def _worthwhile_pool(self, candidate: _Candidate, context: int, room: int) -> int:
        """Return how many of the `room` tokens are worth their memory."""
        limits = candidate.bare.limits
        page_bytes = store_sizes(self.deployment.model, context).page
        request = round_up(context, PAGE_SIZE)
        if page_bytes == 0:  # Pages still name the prefixes of snapshots.
            return min((limits.max_num_seqs + limits.snapshots) * request, _EMPTY_POOL)
        need = limits.max_num_seqs * request
        if self.deployment.machine.gpu is None:  # RAM is not ours alone: by default, take only a modest share.
            modest = room if self.deployment.options.max_num_seqs else _tokens_in(_CPU_POOL, page_bytes)
            return min(need, modest, room // 2 // PAGE_SIZE * PAGE_SIZE)
        return min(need, room) if candidate.places_experts else room

    def _with_most_experts(self, limits: Limits) -> Arrangement:
        moe = self.deployment.model.moe
        assert moe
        empty = self._add_up(limits, gpu_experts=0)
        ranks = zip(empty.devices, empty.trace.ranks, strict=True)
        per_rank = min(device.spare // memory.expert_bytes for device, memory in ranks if memory.expert_bytes)
        step = empty.placement.ranks if empty.placement.whole_experts else 1
        kept_free = _RAM_KEPT_FREE + self.deployment.ram_for_others
        has_room_for_all = self.deployment.machine.pins_memory and empty.host.spare >= kept_free
        # Buffers and tables vary a little with the count.
        for gpu_experts in range(min(per_rank * step, moe.experts - 1), 0, -step):
            arrangement = self._add_up(limits, gpu_experts, caches_experts=has_room_for_all)
            if arrangement.device.spare >= 0:
                return arrangement
        return empty

    def _fewest_gpu_experts(self, bare: Arrangement) -> int:
        """Return how many of each layer's experts every rank must take, for the rest to fit in host memory."""
        short = -bare.host.spare
        if short <= 0:
            return 0
        nodes = [bare.placement.ranks_on(node) for node in range(bare.placement.nodes)]
        return ceil_div(short, max(sum(bare.trace.ranks[rank].expert_bytes for rank in node) for node in nodes))

    def _room(self, bare: Arrangement, experts: int) -> int:
        """Return the most tokens in the pool, if each rank takes this many more of each layer's experts."""
        rooms = [MOST_POOL_TOKENS]
        for device, memory in zip(bare.devices, bare.trace.ranks, strict=True):
            page_bytes = device.items["kv_cache"]
            spare = device.spare - experts * memory.expert_bytes + page_bytes
            rooms.append(_tokens_in(spare, page_bytes) if page_bytes or spare >= 0 else 0)
        return min(rooms)

    def _add_up(self, limits: Limits, gpu_experts: int | None, *, caches_experts: bool = False) -> Arrangement:
        deployment = self.deployment
        options = deployment.options
        has_states = store_sizes(deployment.model, limits.max_model_len).state > 0
        limits = replace(limits, has_states=has_states, snapshots=limits.snapshots if has_states else 0)
        if gpu_experts is None:
            return add_up(deployment, limits, deployment.placement)
        costs = expert_costs(deployment.model, deployment.speeds)
        buses = deployment.gpus_per_node * deployment.speeds.bus
        offload = Offload(
            gpu_experts=gpu_experts,
            stream_threshold=options.stream_threshold or costs.threshold,
            stream_buffer=_STREAM_BUFFER_PER_TOKEN * limits.max_num_batched_tokens,
            follows_routing=options.gpu_experts is None,
            fetch_cost=deployment.speeds.ram / buses if caches_experts else 0,
        )
        return add_up(deployment, limits, replace(deployment.placement, offload=offload))
