"""With unified memory, a checkpoint does not stay in the file cache beside its own weights."""

import ctypes
import mmap
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from snugllm.model.memory.arena import Arena
from snugllm.model.weights import loader
from snugllm.model.weights.matching import match
from snugllm.model.weights.parameters import Weights
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sizes import MIB, ceil_div

NAMES = [f"tensor_{index:02}" for index in range(32)]
SHAPE = (1024, 1024)  # 4 MiB


def cached_bytes(path):
    size = path.stat().st_size
    resident = np.zeros(ceil_div(size, mmap.PAGESIZE), np.uint8)
    mapped = np.memmap(path, mode="r")
    assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(size), resident.ctypes) == 0
    return int((resident & 1).sum()) * mmap.PAGESIZE


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path = tmp_path_factory.mktemp("cached") / "model.safetensors"
    save_file({name: torch.full(SHAPE, float(index)) for index, name in enumerate(NAMES)}, path)
    path.with_name("config.json").write_text("{}")
    yield path
    path.unlink()


@pytest.mark.parametrize(("gpu", "released"), [("dgx-spark", True), ("h100", False)])
def test_the_cache_is_released_while_loading(shard, monkeypatch, gpu, released):
    with shard.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(shard):
        pytest.skip("this file system keeps its files in memory")
    read, seen = loader._read, []

    def watched(*arguments):
        seen.append(cached_bytes(shard))
        return read(*arguments)

    monkeypatch.setattr(loader, "_read", watched)
    weights = Weights(Arena(torch.device("cpu")), "float32", Quantisation())
    tensors = [weights.plain([name], SHAPE, "matrix") for name in NAMES]
    loader.load(match(weights.parameters, list_tensors(find_model(str(shard.parent)))), find_gpu(gpu))
    assert [tensor.unique().item() for tensor in tensors] == list(range(len(NAMES)))
    assert (max(seen) < 96 * MIB) == released  # Each reader holds a piece, and the system reads ahead.
    assert (cached_bytes(shard) == 0) == released
