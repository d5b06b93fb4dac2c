"""Pages through real NIXL agents in this process, for splits that whole servers would take too long to try."""

import math
from queue import SimpleQueue

import pytest
import torch

from snugllm.engine.transfer import puller as lane
from snugllm.engine.transfer.agent import Agent
from snugllm.engine.transfer.layout import LayerCache
from snugllm.spec.handover import Pull, Source
from snugllm.spec.model import AttentionSpec, RopeSpec
from snugllm.spec.placement import Placement, Shard
from snugllm.spec.step import PAGE_SIZE

LAYERS, PAGES, HEAD = 3, 12, 6
SPEC = AttentionSpec(heads=6, kv_heads=3, head_dim=HEAD, scale=1, rope=RopeSpec(HEAD, 1e4))
THEIRS, OURS = [9, 2, 3, 4, 11, 0, 7], [5, 6, 1, 10, 0, 3, 8]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def heads_by_rank(ranks):
    return [Shard(Placement(ranks), rank).heads(SPEC).kv.own for rank in range(ranks)]


def random_bytes(shape, dtype, device):
    raw = torch.randint(1, 256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8, device=device)
    return raw.view(dtype).view(shape)


def caches_of(pool, heads):
    return [LayerCache.of(layer, heads) if heads else None for layer in pool]


class Reader:
    def __init__(self, pool, heads, rank=0):
        """Its buffer holds a few pages, so a layer takes several reads."""
        buffer = torch.empty(5 * 2 * PAGE_SIZE * HEAD * pool.itemsize, dtype=torch.uint8, device=pool.device)
        (agent := Agent(None, serves=False)).register(buffer.untyped_storage())
        torch.get_device_module(pool.device).synchronize()
        self.lane = lane.Puller(agent, caches_of(pool, heads), buffer, rank)

    def pull(self, pools):
        reports = SimpleQueue()
        self.lane.start(Pull(1, Source(0, pools, THEIRS), OURS), reports.put)
        return reports.get(timeout=60)


def assert_moved(ours, theirs):
    expected = torch.zeros_like(ours.view(torch.uint8))
    expected[:, OURS] = theirs.view(torch.uint8)[:, THEIRS]
    assert torch.equal(ours.view(torch.uint8), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("prefill", "decode", "dtype"),
    [(1, 1, torch.float32), (2, 3, torch.float8_e4m3fn), (7, 2, torch.bfloat16), (1, 7, torch.float16)],
)
def test_each_rank_gets_its_heads_whatever_the_two_splits(prefill, decode, dtype, device):
    """Seven ranks repeat each of the three heads, and the last has none."""
    whole = random_bytes((LAYERS, PAGES, *SPEC.page_shape(PAGE_SIZE)), dtype, device)

    def part(heads):
        return whole[..., heads.start : heads.stop, :].contiguous()

    ranks = [(Agent(None, serves=True), caches_of(part(heads), heads)) for heads in heads_by_rank(prefill)]
    pools = [agent.share(caches) for agent, caches in ranks]
    for rank, heads in enumerate(heads_by_rank(decode)):
        ours = torch.zeros_like(part(heads))
        assert Reader(ours, heads, rank).pull(pools).error is None
        assert_moved(ours, part(heads))


def test_a_stalled_read_is_given_up_and_cannot_touch_the_pool_when_it_ends(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(lane, "STALL_SECONDS", 0.05)
    latents = random_bytes((LAYERS, PAGES, PAGE_SIZE, 7), torch.float8_e4m3fn, "cpu")
    ours, stalled = torch.zeros_like(latents), Agent(None, serves=False)
    reader, pools = Reader(ours, range(1)), [stalled.share(caches_of(latents, range(1)))]
    assert "took over" in reader.pull(pools).error
    assert "has not ended" in reader.pull(pools).error

    monkeypatch.setattr(lane, "STALL_SECONDS", 30)
    restarted = Agent(None, serves=True)
    pools = [restarted.share(caches_of(fresh := random_bytes(latents.shape, latents.dtype, "cpu"), range(1)))]
    while (pulled := reader.pull(pools)).error:
        assert not ours.view(torch.uint8).any()
        stalled._agent.getNotifs({}, [])  # It wakes up, and answers.
    assert pulled.size == fresh[:, THEIRS].nbytes
    assert_moved(ours, fresh)
