"""The planner offloads only from a GPU, and moves experts only if it must. Here the CPU can play one."""

from dataclasses import replace
from unittest import mock

from snugllm.planner import planner
from snugllm.planner.fitting import Fitted, fit_memory
from snugllm.planner.ledger import add_up


def planning_with(offload):
    def forced(model, machine, options):
        limits, placement, _ = fit_memory(model, machine, options)
        placement = replace(placement, offload=offload)
        return Fitted(limits, placement, add_up(model, limits, placement, machine, options))

    return mock.patch.object(planner, "fit_memory", forced if offload else fit_memory)
