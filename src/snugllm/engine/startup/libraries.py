"""This finds a library that does not work on this machine, before any weight is read."""

import logging
from dataclasses import replace

import torch

from snugllm.engine.runner.dispatch import planned_program
from snugllm.model.libraries import flashinfer
from snugllm.model.memory.arena import Arena
from snugllm.planner.plan import Plan
from snugllm.planner.survey import stand_ins
from snugllm.system.console import traceback_if_asked

logger = logging.getLogger(__name__)


def try_libraries(plan: Plan, device: torch.device) -> dict[str, str]:
    """Build the plan's libraries on the GPU at hand, and return why any failed. They keep what they compiled."""
    if all(backend.name == "triton" for backend in plan.backends.values()):
        return {}
    faults = _build_each(plan, device)
    torch.cuda.empty_cache()
    return faults


def _build_each(plan: Plan, device: torch.device) -> dict[str, str]:
    ranks = [shard.rank for shard in dict.fromkeys(stand_ins(plan.model, plan.placement))]
    programs = [planned_program(plan, Arena(torch.device("meta")), rank) for rank in ranks]
    traced = [library for program in programs for library in program.libraries]
    if any(library.name == flashinfer.NAME for library in traced):
        logger.info("Loading FlashInfer. The first time, it compiles for a few minutes.")
    faults = {}
    for each in traced:
        pages = torch.zeros(1, dtype=torch.int32, device=device)
        library = type(each)(replace(each.setting, arena=Arena(device), pages=pages))
        library.reserve()
        try:
            library.build()
            torch.cuda.synchronize()
        except Exception as error:
            traceback_if_asked()
            faults[library.name] = f"it failed to build ({type(error).__name__}: {_cause(error)})"
    return faults


def _cause(error: Exception) -> str:
    """Return the line of a build's output that says the most."""
    lines = str(error).strip().splitlines() or [""]
    telling = [line for line in lines if "error" in line.lower() or "not found" in line]
    return (telling or lines)[0].strip()[-200:]
