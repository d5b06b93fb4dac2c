"""Filling a model's parameters, from a checkpoint or at random."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from snugllm.checkpoint.shards import StoredTensor
from snugllm.console import progress_bar
from snugllm.memory.weights import Parameter, Role, Source
from snugllm.spec.errors import BadInputError, as_bad_input

_FLOATS = ("BF16", "F16", "F32")

# Large embeddings keep tokens distinct through the layers, so that routing spreads as in a trained model.
_DUMMY_DEVIATIONS: dict[Role, float] = {
    "embedding": 4,
    "head": 0.02,
    "router": 0.02,
    "matrix": 0.01,
    "bias": 0.01,
}


def match(parameters: Sequence[Parameter], stored: Mapping[str, StoredTensor]) -> dict[str, tuple[Tensor, Source]]:
    """Where each of the checkpoint's tensors goes. This reads no weights, and refuses what would not load."""
    destinations = {}
    for parameter in parameters:
        layout = max(parameter.layouts, key=lambda sources: sum(source.name in stored for source in sources))
        for source in layout:
            _check(source, stored.get(source.name))
            destinations[source.name] = (parameter.tensor, source)
    return destinations


def _check(source: Source, tensor: StoredTensor | None) -> None:
    advice = "Check that config.json, and any --hf-overrides, belong to these weights."
    if tensor is None:
        raise BadInputError(f"The model needs the tensor {source.name}, and the checkpoint lacks it. {advice}")
    if tensor.dtype not in _FLOATS:
        raise BadInputError(
            f"The tensor {source.name} in {tensor.shard} is {tensor.dtype}, and Snug reads only "
            f"{', '.join(_FLOATS)}. Use a checkpoint that is not quantised."
        )
    if tensor.shape != source.shape:
        raise BadInputError(
            f"The tensor {source.name} in {tensor.shard} has the shape {list(tensor.shape)}, "
            f"and the config calls for {list(source.shape)}. {advice}"
        )


def load(parameters: Sequence[Parameter], stored: Mapping[str, StoredTensor]) -> None:
    """Stream the checkpoint in the order of its files, holding one tensor at a time."""
    destinations = match(parameters, stored)
    by_shard: dict[Path, list[str]] = defaultdict(list)
    for name in filter(destinations.__contains__, stored):
        by_shard[stored[name].shard].append(name)
    with progress_bar("Loading weights", sum(parameter.tensor.numel() for parameter in parameters)) as advance:
        for shard, names in by_shard.items():
            # A mapped file would count against the process as a second copy.
            with (
                as_bad_input(f"Cannot read {shard}", SafetensorError, OSError),
                safe_open(shard, "pt", backend="pread") as file,
            ):
                for name in names:
                    tensor, source = destinations[name]
                    tensor[source.region].copy_(file.get_tensor(name))
                    advance(math.prod(source.shape))


def load_dummy(parameters: Sequence[Parameter]) -> None:
    generator = torch.Generator(parameters[0].tensor.device).manual_seed(0)
    with progress_bar("Making weights", sum(parameter.tensor.numel() for parameter in parameters)) as advance:
        for parameter in parameters:
            if parameter.role == "norm":
                parameter.tensor.fill_(1)
            else:
                parameter.tensor.normal_(0, _DUMMY_DEVIATIONS[parameter.role], generator=generator)
            advance(parameter.tensor.numel())
