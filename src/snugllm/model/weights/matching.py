"""This pairs a checkpoint's tensors with a model's parameters, and refuses what would not load as it was meant."""

import re
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from snugllm.checkpoint.stored import StoredTensor
from snugllm.model.spec import ModelSpec
from snugllm.model.weights.sources import Parameter, Source
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import FLOATS, GGUF_FORMATS

_ADVICE = "Check that config.json, and any --hf-overrides, belong to these weights."

# These follow from the config, or are calibrated scales for activations, or for a cache that is not in use.
_REDUNDANT = re.compile(
    r"\.(weight_shape|(weight_)?g_idx|inv_freq|(input|[qkv])_zero_point"
    r"|(input|input_global|activation|[qkv]|kv|prob|[qkv]_proj\.output)_scale)$"
)


class Match(NamedTuple):
    """A match is a checkpoint's tensor, with the source that names it and the parameter's tensor that it fills."""

    stored: StoredTensor
    source: Source
    tensor: Tensor


def _named_sources(parameters: Sequence[Parameter], names: Container[str]) -> Iterator[tuple[Source, Tensor]]:
    """Yield each parameter's sources, in the way that the checkpoint stores it. A missing one is refused."""
    for parameter in parameters:
        likeliest = max(parameter.alternatives(), key=lambda sources: sum(source.name in names for source in sources))
        for source in likeliest:
            if source.name not in names:
                raise BadInputError(f"The model needs the tensor {source.name}, and the checkpoint lacks it. {_ADVICE}")
            yield source, parameter.tensor


def require_names(parameters: Sequence[Parameter], names: Container[str]) -> None:
    """Refuse a checkpoint that lacks a tensor."""
    deque(_named_sources(parameters, names), maxlen=0)


def match(parameters: Sequence[Parameter], stored: Mapping[str, StoredTensor]) -> list[Match]:
    """Return where each of the checkpoint's tensors goes. This reads no weights."""
    found = _named_sources(parameters, stored)
    return [Match(_checked(source, stored[source.name]), source, tensor) for source, tensor in found]


def leftovers(
    model: ModelSpec, parameters: Sequence[Parameter], stored: Mapping[str, StoredTensor | None]
) -> list[str]:
    """Return the tensors that nothing explains. One that would change the meaning of a weight is refused.

    A tensor that is None is known only by its name, so what depends on its values goes unchecked.
    """
    known = {source.name for parameter in parameters for sources in parameter.alternatives() for source in sources}
    layers = tuple(f"{layer.name}." for layer in model.layers)
    modules = {name.rpartition(".")[0] for name in known if not name.startswith(layers)}
    unexplained = []
    for name, tensor in stored.items():
        if name in known or name.startswith(model.skipped):
            continue
        module, _, suffix = name.rpartition(".")
        if suffix.endswith("g_idx") and tensor and not _counts_groups(tensor):
            raise BadInputError(
                f"The tensor {name} asks for activation reordering, which Snug does not support. "
                "Use a checkpoint without it."
            )
        if _REDUNDANT.search(name):
            continue
        if suffix == "bias" and (tensor is None or not tensor.read().any()):  # GPTQ writers add zeros.
            continue
        if (module in modules or name.startswith(layers)) and re.search("scale|zero|^bias$", suffix):
            raise BadInputError(
                f"The checkpoint has {name}, which its config does not account for, and the results would be "
                f"wrong without it. {_ADVICE}"
            )
        unexplained.append(name)
    return unexplained


def _checked(source: Source, tensor: StoredTensor) -> StoredTensor:
    is_decoded = source.dtypes == FLOATS and tensor.dtype in GGUF_FORMATS
    if tensor.dtype not in source.dtypes and not is_decoded:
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


def _counts_groups(tensor: StoredTensor) -> bool:
    """Tell whether columns go to groups of one size, in order."""
    if tensor.dtype not in ("I32", "I64"):
        return False
    groups = tensor.read().view(np.int32 if tensor.dtype == "I32" else np.int64)
    return np.array_equal(groups, np.arange(len(groups)) // max(1, int(np.sum(groups == 0))))
