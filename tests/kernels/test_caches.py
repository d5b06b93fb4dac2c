"""The kernels that move rows between the GPU and RAM agree with their references, interpreted and on a GPU."""

import random

import pytest
import torch

from snugllm.kernels.copy_rows import CopyRows, Mirror
from snugllm.kernels.experts.admit import Admit
from snugllm.kernels.experts.divert import Divert
from tests.support.gpus import H100
from tests.support.operations import TestLauncher

on_both = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
LAUNCHER = TestLauncher(lambda launch: next(iter(launch.tiles)), H100)


def tensors_in_one_block(rows, row_sizes, **where):
    block = torch.randint(256, (len(row_sizes), 2**18), dtype=torch.uint8, **where)
    return [room[: rows * size].view(rows, size) for room, size in zip(block, row_sizes, strict=True)]


@on_both
@pytest.mark.parametrize("to_ram", [True, False])
@pytest.mark.parametrize("row_sizes", [(40_000, 16, 16_384), (6, 20_002), (12,)])
def test_the_listed_rows_are_copied_and_no_others(device, row_sizes, to_ram):
    on_device = tensors_in_one_block(5, row_sizes, device=device)[::-1]
    in_ram = tensors_in_one_block(6, row_sizes[::-1], pin_memory=device == "cuda")
    sources, targets = (on_device, in_ram) if to_ram else (in_ram, on_device)
    expected = [each.cpu().clone() for each in targets]
    for source, target in zip(sources, expected, strict=True):
        target[[0, 4, 2]] = source.cpu()[[3, 3, 0]]
    table = torch.empty(Mirror.table_shape(len(row_sizes)), dtype=torch.int64, device=device)
    moves = torch.tensor([3, 3, 0, 3, 4, 0, 2, 1, 1], dtype=torch.int32, device=device)
    CopyRows(Mirror.of(on_device, in_ram, table), moves, to_ram, in_background=to_ram).triton(None, LAUNCHER)
    torch.get_device_module(device).synchronize()
    assert all(torch.equal(target.cpu(), right) for target, right in zip(targets, expected, strict=True))


def admitting(experts, slots, fetch_cost, device="cpu"):
    """The first expert is another rank's, and the last is a shared one that stays on the GPU."""
    homes = torch.tensor([-1, *range(experts - 2), -1], dtype=torch.int32)
    on_gpu = torch.where(homes < slots, homes, -1)
    on_gpu[-1] = slots
    tables = (torch.zeros(experts), homes, on_gpu, torch.where(on_gpu < 0, homes, -1), torch.zeros(99).int())
    return Admit(None, *(table.to(device) for table in tables), fetch_cost=fetch_cost, most=slots)


@on_both
@pytest.mark.parametrize(("experts", "slots", "fetch_cost"), [(12, 4, 2.2), (200, 40, 0.3), (33, 9, 7.0)])
def test_admitting_agrees_with_its_reference(device, experts, slots, fetch_cost):
    rng = random.Random(0)
    ours = admitting(experts, slots, fetch_cost, device)
    theirs = admitting(experts, slots, fetch_cost)
    copies = 0
    for _ in range(20):
        favourites = range(rng.choice([0, experts - 6]), experts)
        tokens = [rng.sample(favourites, 3) for _ in range(rng.choice([1, 1, 7]))]
        theirs.experts = torch.tensor([*tokens, [-1] * 3], dtype=torch.int32)
        ours.experts = theirs.experts.to(device)
        ours.scores.copy_(theirs.scores)
        ours.triton(None, LAUNCHER)
        theirs.reference(None)
        torch.testing.assert_close(ours.scores.cpu(), theirs.scores)
        for table in ("moves", "on_gpu", "on_cpu"):
            assert getattr(ours, table).tolist() == getattr(theirs, table).tolist()
        assert sorted(theirs.on_gpu[theirs.on_gpu >= 0].tolist()) == list(range(slots + 1))
        assert theirs.on_gpu[[0, -1]].tolist() == [-1, slots]
        copies += int(theirs.moves[0])
    assert copies > 1


@pytest.mark.parametrize(("fetch_cost", "copies"), [(0.5, 4), (1.0, 3), (2.0, 2), (4.0, 1), (8.0, 0)])
def test_the_bus_takes_as_many_of_six_misses_as_it_can_while_the_cpu_takes_the_rest(fetch_cost, copies):
    admit = admitting(20, slots=8, fetch_cost=fetch_cost)
    admit.experts = torch.arange(10, 16, dtype=torch.int32)[None]
    admit.reference(None)
    assert admit.moves[0] == copies


def test_even_a_slow_bus_brings_an_expert_that_is_chosen_again_and_again():
    admit = admitting(20, slots=8, fetch_cost=20.0)
    admit.experts = torch.tensor([[15]], dtype=torch.int32)
    for _ in range(20):
        admit.reference(None)
    assert admit.on_gpu[15] >= 0


@on_both
@pytest.mark.parametrize(
    ("admitted", "fetch_cost", "most", "copies"), [(0, 2.0, 9, 4), (3, 2.0, 9, 2), (9, 2.0, 9, 0), (0, 0.1, 5, 5)]
)
def test_the_bus_brings_further_misses_until_it_is_as_busy_as_the_cpu(device, admitted, fetch_cost, most, copies):
    """Twelve misses are left, from expert 4 on."""
    on_cpu = torch.where(torch.arange(16) < 4, -1, torch.arange(16) + 100).int()
    experts = torch.tensor([*range(16), *range(6, 14), -1, -1]).view(-1, 2).int()
    for compute, where in ((Divert.reference, "cpu"), (lambda op, out: op.triton(out, LAUNCHER), device)):
        tables = (experts, on_cpu, torch.tensor([admitted]).int(), *torch.zeros(2, 16).int(), torch.zeros(19).int())
        divert = Divert(*(table.to(where) for table in tables), fetch_cost, most)
        compute(divert, None)
        assert divert.in_buffer.tolist() == [-1] * 4 + list(range(copies)) + [-1] * (12 - copies)
        assert divert.left.tolist() == [-1] * (4 + copies) + on_cpu[4 + copies :].tolist()
        moves = [row for slot in range(copies) for row in (104 + slot, slot)]
        assert divert.moves[: 1 + 2 * copies].tolist() == [copies, *moves]
