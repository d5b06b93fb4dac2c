"""Pairing a checkpoint's tensors with a model's parameters, and refusing what would not load as it was meant."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from snugllm.checkpoint.shards import StoredTensor
from snugllm.memory.weights import Parameter, Source
from snugllm.spec.errors import BadInputError
from snugllm.spec.model import ModelSpec

_ADVICE = "Check that config.json, and any --hf-overrides, belong to these weights."

# What follows from the config, and calibrated scales of activations, which Snug measures as it goes.
_REDUNDANT = re.compile(r"\.(weight_shape|(weight_)?g_idx|inv_freq|(input|activation|[qkv]|kv|prob)_scale)$")
_CACHE_SCALES = re.compile(r"\.(k|v|kv)_scale$")


class Match(NamedTuple):
    stored: StoredTensor
    source: Source
    tensor: Tensor


def match(parameters: Sequence[Parameter], stored: Mapping[str, StoredTensor]) -> list[Match]:
    """Where each of the checkpoint's tensors goes. This reads no weights."""
    matches = []
    for parameter in parameters:
        layout = max(parameter.layouts(), key=lambda sources: sum(source.name in stored for source in sources))
        matches += [Match(_checked(source, stored.get(source.name)), source, parameter.tensor) for source in layout]
    return matches


def leftovers(model: ModelSpec, parameters: Sequence[Parameter], stored: Mapping[str, StoredTensor]) -> list[str]:
    """The tensors that nothing explains. One that would change the meaning of a weight is refused."""
    known = {source.name for parameter in parameters for layout in parameter.layouts() for source in layout}
    modules = {name.rpartition(".")[0] for name in known}
    unexplained = []
    for name, tensor in stored.items():
        if name in known or name.startswith(model.skipped):
            continue
        module, _, suffix = name.rpartition(".")
        if suffix.endswith("g_idx") and not _is_sorted(tensor):
            raise BadInputError(
                f"The tensor {name} asks for activation reordering, which Snug does not support. "
                "Use a checkpoint without it."
            )
        if model.cache_dtype != model.dtype and _CACHE_SCALES.search(name):
            raise BadInputError(
                f"The checkpoint calibrates its fp8 KV cache with scales, such as {name}, and Snug's has none. "
                "Leave out --kv-cache-dtype."
            )
        if _REDUNDANT.search(name):
            continue
        if module in modules and re.search("scale|zero", suffix):
            raise BadInputError(
                f"The checkpoint has {name}, which its quantization_config does not account for, and "
                f"the weights would be wrong without it. {_ADVICE}"
            )
        unexplained.append(name)
    return unexplained


def _checked(source: Source, tensor: StoredTensor | None) -> StoredTensor:
    if tensor is None:
        raise BadInputError(f"The model needs the tensor {source.name}, and the checkpoint lacks it. {_ADVICE}")
    if tensor.dtype not in source.dtypes:
        raise BadInputError(
            f"The tensor {source.name} in {tensor.shard} is {tensor.dtype}, and the config and the scales beside it "
            f"call for {' or '.join(source.dtypes)}. {_ADVICE}"
        )
    if tensor.shape not in source.shapes:
        raise BadInputError(
            f"The tensor {source.name} in {tensor.shard} has the shape {list(tensor.shape)}, "
            f"and the config calls for {list(source.shapes[0])}. {_ADVICE}"
        )
    return tensor


def _is_sorted(groups: StoredTensor) -> bool:
    indices = np.fromfile(groups.shard, np.uint8, groups.size, offset=groups.offset)
    return groups.dtype in ("I32", "I64") and bool((np.diff(indices.view(f"i{int(groups.dtype[1:]) // 8}")) >= 0).all())
