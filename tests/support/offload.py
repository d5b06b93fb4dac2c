"""The planner offloads only from a GPU, and moves experts only if it must. Here the CPU can play one."""

from dataclasses import replace
from unittest import mock

from snugllm.planner import planner
from snugllm.planner.ledger import add_up
from snugllm.planner.search import fit_memory


def planning_with(offload):
    def forced(deployment):
        chosen = fit_memory(deployment)
        return add_up(deployment, chosen.limits, replace(chosen.placement, offload=offload))

    return mock.patch.object(planner, "fit_memory", forced if offload else fit_memory)
