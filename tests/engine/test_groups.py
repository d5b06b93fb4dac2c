"""NCCL connects on the rank's own GPU, under each of torch's two backends for it."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from snugllm.engine.ranks.groups import NcclGroup
from snugllm.system.site import ALONE, LOOPBACK


class Legacy:
    """torch's backend up to 2.15, which connects when it is told to."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.device = None

    def eager_connect_single_device(self, device):
        self.device = self.device or device

    def allreduce(self, tensors, options): ...

    def broadcast(self, tensors, options): ...


class Eager(Legacy):
    """torch's backend from 2.16 on, which connects as it is made."""

    def __init__(self, store, rank, size, options, device_id=None):
        self.device = device_id or torch.device("cuda", rank % 8)


@pytest.mark.parametrize("backend", [Legacy, Eager])
def test_nccl_is_given_the_ranks_gpu(backend, monkeypatch):
    """Rank 4 is the first of the second node, where each node uses 4 of its 8 GPUs."""
    monkeypatch.setattr(dist, "ProcessGroupNCCL", backend, raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL2", Eager, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "zeros", lambda size, device: None)
    group = NcclGroup(dist.HashStore(), ALONE._replace(rank=4, ranks=8), LOOPBACK)
    assert group._nccl.device == torch.device("cuda", 0)
