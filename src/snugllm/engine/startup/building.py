"""This builds one rank's runner from a plan: its memory, its slice of the weights, and its graphs."""

import logging
from collections.abc import Mapping

import torch

from snugllm.checkpoint.stored import StoredTensor
from snugllm.engine.ranks.membership import Ranks
from snugllm.engine.runner.base import Runner
from snugllm.engine.runner.cpu import CpuRunner
from snugllm.engine.runner.dispatch import planned_program
from snugllm.engine.runner.gpu import GpuRunner
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.model.weights.file_cache import release_shards
from snugllm.model.weights.loader import load, load_dummy
from snugllm.model.weights.matching import match
from snugllm.planner.plan import Ledger, Plan
from snugllm.spec.commands import Pinned
from snugllm.spec.errors import DoesNotFitError
from snugllm.spec.sizes import format_size

logger = logging.getLogger(__name__)


@torch.inference_mode()
def load_runner(
    plan: Plan, stored: Mapping[str, StoredTensor] | None, of_drafter: Mapping[str, StoredTensor], ranks: Ranks
) -> Runner:
    """With nothing `stored`, the weights are random, and so are a drafter's."""
    rank = ranks.site.rank
    device = torch.device("cuda", torch.cuda.current_device()) if plan.gpu else torch.device("cpu")
    if plan.gpu and plan.gpu.unified and stored:  # A download or an earlier run may have filled the pool with them.
        release_shards(stored.values())
    free_before = torch.cuda.mem_get_info()[0] if plan.gpu else 0
    ranks.connect(plan)

    arena = Arena(device, plan.budgets[rank])
    program = planned_program(plan, arena, rank, ranks.group)
    for library in program.libraries:
        library.build()
    if plan.gpu:
        _pin(program, ranks)
    if stored is None:
        load_dummy(program.parameters)
    else:
        load(match(program.weights.parameters, stored) + match(program.drafter.parameters, of_drafter), plan.gpu)
    ranks.meet()  # Disks differ by minutes, which is longer than a collective waits.

    runner = GpuRunner(program, plan, ranks.group) if plan.gpu else CpuRunner(program, plan, ranks.group)
    if plan.gpu and not plan.placement.shares_gpus:
        _check_allowances(plan.devices[rank], free_before)
    ranks.meet()
    ranks.begin()
    return runner


def pin_table(arena: Arena) -> None:
    """Let the GPU read the table of n-grams, if that is in RAM."""
    if not arena.pin("ngram_table"):
        raise DoesNotFitError(
            f"The driver would not pin the table of n-grams, {format_size(arena.taken['ngram_table'])}, which the GPU "
            "reads from RAM. Raise the limit of locked memory, or use a checkpoint in a smaller format."
        )


def _pin(program: Program, ranks: Ranks) -> None:
    """No plan can know how much a driver will pin. What a step needs most comes first."""
    arena = program.weights.arena
    pin_table(arena)
    if not arena.pin("experts"):
        logger.warning("The driver would not pin the experts in host memory, so Snug will be slower.")
        assert program.host
        program.host.do_without_pinning()
    if not all(each.has_ram_cache for each in ranks.exchange(Pinned(arena.pin("prefix_cache")))):
        logger.warning("The driver would not pin the prefix cache in RAM, so Snug does without it. Lower --host-cache.")
        program.ram_stores.do_without_pinning()
        if "prefix_cache" in arena.regions:
            arena.regions["prefix_cache"].discard()


def _check_allowances(ledger: Ledger, free_before: int) -> None:
    """Other programs count against free memory too, so an excess is no proof of a fault."""
    taken = free_before - torch.cuda.mem_get_info()[0]
    if taken > ledger.total:
        logger.warning(
            f"Free GPU memory fell by {format_size(taken)} during start-up, and the plan came to "
            f"{format_size(ledger.total)}. Unless another program took the difference, an allowance is too "
            "small for this driver: lower --gpu-memory-utilization."
        )
