"""Rows go through real NIXL agents in this process, for splits that whole servers would take too long to try."""

import math
from queue import SimpleQueue

import pytest
import torch

from snugllm.engine.transfer import puller
from snugllm.engine.transfer.agent import Agent
from snugllm.engine.transfer.layout import source_rows, target_rows
from snugllm.model.stores import HeldStore, Store
from snugllm.spec.copies import Copy, InPages, InSlot, InSnapshot
from snugllm.spec.handover import Pull
from snugllm.spec.placement import Cut
from snugllm.spec.step import PAGE_SIZE

LAYERS = 3
PAGES = 12
HEADS = 3
HEAD = 6
THEIRS = [9, 2, 3, 4, 11, 0, 7]
OURS = [5, 6, 1, 10, 0, 3, 8]
PAGE_COPY = Copy(source=InPages(THEIRS), target=InPages(OURS))
STATE_COPY = Copy(source=InSnapshot(2), target=InSlot(1))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HEADS_BY_RANK = {
    1: [range(3)],
    2: [range(2), range(2, 3)],
    3: [range(1), range(1, 2), range(2, 3)],
    7: [range(1), range(1), range(1, 2), range(1, 2), range(2, 3), range(2, 3), range(0)],
}


def random_bytes(shape, dtype, device):
    raw = torch.randint(1, 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8, device=device)
    return raw.view(dtype).view(shape)


def stores_of(heads, pages, states=()):
    """Return a rank's stores. The states serve as its slots, and as its snapshots too."""
    stores = {}
    for layer, rows in enumerate(pages):
        stores[f"pages.{layer}"] = HeldStore(Store("token", rows.shape[1:], rows.dtype, heads), rows)
    for layer, rows in enumerate(states):
        stores[f"states.{layer}"] = HeldStore(Store("request", rows.shape[1:], rows.dtype, heads), rows, snapshots=rows)
    return stores if heads.own else {}


class Reader:
    def __init__(self, stores, like, rank=0):
        """Its buffer holds a few pages, so a layer takes several reads."""
        buffer = torch.empty(7 * 2 * PAGE_SIZE * HEAD * like.itemsize, dtype=torch.uint8, device=like.device)
        agent = Agent(None, serves=False)
        agent.register(buffer.untyped_storage())
        torch.get_device_module(like.device).synchronize()
        self.puller = puller.Puller(agent, target_rows(stores), buffer, rank)

    def pull(self, memories, copies=(PAGE_COPY,)):
        reports = SimpleQueue()
        self.puller.start(Pull(request_id=1, peer=0, memories=memories, copies=list(copies)), reports.put)
        return reports.get(timeout=60)


def assert_moved(ours, theirs, targets=OURS, sources=THEIRS):
    expected = torch.zeros_like(ours.view(torch.uint8))
    expected[:, targets] = theirs.view(torch.uint8)[:, sources]
    assert torch.equal(ours.view(torch.uint8), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("prefill", "decode", "dtype"),
    [(1, 1, torch.float32), (2, 3, torch.float8_e4m3fn), (7, 2, torch.bfloat16), (1, 7, torch.float16)],
)
def test_each_rank_gets_its_heads_whatever_the_two_splits(prefill, decode, dtype, device):
    """Seven ranks repeat each of the three heads, and the last has none."""
    pages = random_bytes((LAYERS, PAGES, 2, PAGE_SIZE, HEADS, HEAD), dtype, device)
    states = random_bytes((LAYERS, 3, 2, 24, HEADS, HEAD), dtype, device)

    def part(whole, heads):
        return whole[..., heads.start : heads.stop, :].contiguous()

    ranks = []
    for heads in HEADS_BY_RANK[prefill]:
        stores = stores_of(Cut(HEADS, heads), pages=part(pages, heads), states=part(states, heads))
        ranks.append((Agent(None, serves=True), stores))
    memories = [agent.share(source_rows(stores)) for agent, stores in ranks]
    for rank, heads in enumerate(HEADS_BY_RANK[decode]):
        our_pages = torch.zeros_like(part(pages, heads))
        our_states = torch.zeros_like(part(states, heads))
        reader = Reader(stores_of(Cut(HEADS, heads), pages=our_pages, states=our_states), like=pages, rank=rank)
        assert reader.pull(memories, [PAGE_COPY, STATE_COPY]).error is None
        assert_moved(our_pages, part(pages, heads))
        assert_moved(our_states, part(states, heads), targets=1, sources=2)


def test_a_stalled_read_is_given_up_and_cannot_touch_the_pool_when_it_ends(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(puller, "STALL_SECONDS", 0.05)
    one_head = Cut.of(1)
    latents = random_bytes((LAYERS, PAGES, PAGE_SIZE, 7), torch.float8_e4m3fn, "cpu")
    ours = torch.zeros_like(latents)
    stalled = Agent(None, serves=False)
    reader = Reader(stores_of(one_head, ours), like=ours)
    memories = [stalled.share(source_rows(stores_of(one_head, latents)))]
    assert "took over" in reader.pull(memories).error
    assert "has not ended" in reader.pull(memories).error

    monkeypatch.setattr(puller, "STALL_SECONDS", 30)
    restarted = Agent(None, serves=True)
    fresh = random_bytes(latents.shape, latents.dtype, "cpu")
    memories = [restarted.share(source_rows(stores_of(one_head, fresh)))]
    pulled = reader.pull(memories)
    while pulled.error:
        assert not ours.view(torch.uint8).any()
        stalled._agent.getNotifs({}, [])  # It wakes up, and answers.
        pulled = reader.pull(memories)
    assert pulled.size == fresh[:, THEIRS].nbytes
    assert_moved(ours, fresh)
