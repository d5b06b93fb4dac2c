"""Experts in host memory are pinned in pieces, and the planner times the copies that will really be made."""

import mmap
import platform

import pytest
import torch

from snugllm.engine.startup.speeds import measure_speeds
from snugllm.model.memory import arena as arena_module
from snugllm.model.memory.arena import Arena
from snugllm.model.memory.region import Region
from snugllm.spec.sizes import GIB, KIB, MIB
from tests.support.checkpoints import SMALL, spec_of

SIZES = [300 * KIB + 17, 500 * KIB, 400 * KIB + 1, 3 * MIB, 1000, 900 * KIB, 200 * KIB]


class Driver:
    """It refuses a call of `per_call` bytes or more, and more than `in_all` bytes together."""

    def __init__(self):
        self.per_call, self.in_all = 512 * GIB, 2**63
        self.pinned = {}

    def cudaHostRegister(self, address, size, flags):
        if size >= self.per_call or sum(self.pinned.values()) + size > self.in_all:
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return driver


def filled(sizes):
    """An arena on the CPU with the budget that a trace found, and its tensors."""
    traced = Arena(torch.device("meta"))
    for size in sizes:
        traced.take("experts", (size,), torch.uint8)
    arena = Arena(torch.device("cpu"), traced.taken)
    return arena, [arena.take("experts", (size,), torch.uint8) for size in sizes]


def test_no_tensor_straddles_two_pieces_and_all_are_let_go(driver, monkeypatch):
    monkeypatch.setattr(arena_module, "_PINNED_PIECE", MIB)
    arena, tensors = filled(SIZES)
    assert arena.pin("experts")
    assert len(driver.pinned) == 5
    assert sum(driver.pinned.values()) == len(arena.regions["experts"])
    assert all(address % mmap.PAGESIZE == 0 for address in driver.pinned)
    for start, size in [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]:
        assert any(first <= start and start + size <= first + length for first, length in driver.pinned.items())
    del arena, tensors
    assert not driver.pinned


def test_a_terabyte_of_experts_is_pinned(driver, monkeypatch):
    """The region has addresses and no pages."""

    def untouched(size):
        region = Region(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=mmap.PROT_READ)
        region._pinned = []
        return region

    monkeypatch.setattr(Region, "of", untouched)
    monkeypatch.setattr(Region, "tensor", lambda region: torch.empty(len(region), dtype=torch.uint8, device="meta"))
    arena, _ = filled([11 * GIB, 5 * GIB] * 64)
    assert arena.pin("experts")
    assert sum(driver.pinned.values()) == 1024 * GIB


def test_a_region_that_is_discarded_is_let_go(driver):
    arena, [tensor] = filled([MIB])
    assert arena.pin("experts")
    tensor.fill_(1)
    arena.regions["experts"].discard()
    assert not driver.pinned
    assert not tensor.any()


def test_a_driver_that_pins_little_gets_it_all_back(driver, monkeypatch):
    monkeypatch.setattr(arena_module, "_PINNED_PIECE", MIB)
    driver.in_all = 2 * MIB
    arena, _ = filled(SIZES)
    assert not arena.pin("experts")
    assert not driver.pinned


@pytest.mark.parametrize(("kernel", "pinned"), [("6.8.0-52-generic", True), ("6.6.87-microsoft-standard-WSL2", False)])
def test_on_wsl2_the_bus_is_timed_from_memory_that_is_not_pinned(driver, monkeypatch, kernel, pinned):
    seen = []
    gpu_buffer = type(
        "Buffer", (), {"__len__": lambda _: 1, "copy_": lambda *_, **__: seen.append(bool(driver.pinned))}
    )()
    empty_like = torch.empty_like
    monkeypatch.setattr(
        torch, "empty_like", lambda like, **how: gpu_buffer if how == {"device": "cuda"} else empty_like(like, **how)
    )
    system = platform.uname()._replace(release=kernel)
    monkeypatch.setattr(platform, "uname", lambda: system)
    assert measure_speeds(spec_of(SMALL["qwen3_moe"]), threads=2).measured
    assert set(seen) == {pinned}
