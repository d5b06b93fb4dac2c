"""Which steps get a CUDA graph: those that the GPU would finish before the host had launched them."""

from snugllm.spec.graphs import Graphs
from snugllm.spec.machine import Gpu
from snugllm.spec.model import LatentSpec, ModelSpec
from snugllm.spec.placement import Placement
from snugllm.spec.plan import Limits
from snugllm.spec.step import StepShape

_MIXED_TOKENS, _MIXED_DECODES, _MIXED_PREFILLS = 512, 16, 4  # at most
_ABSORBED_PAGES = 64  # A graph cannot expand latents, since their pages vary. Over more, expanding pays.


def plan_graphs(model: ModelSpec, limits: Limits, placement: Placement, gpu: Gpu | None, role: str) -> Graphs:
    if gpu is None or placement.shares_gpus or role == "prefill":
        return Graphs()
    sizes = _sizes(limits.max_num_seqs)
    if role == "decode" or placement.offload:  # The one seldom meets a prompt, and the other waits for its CPU.
        return Graphs(sizes)
    prefills = max(1, min(_MIXED_PREFILLS, limits.max_num_seqs // 4))
    decodes = min(_MIXED_DECODES, limits.max_num_seqs - prefills)
    tokens = [each for each in _sizes(min(_MIXED_TOKENS, limits.max_num_batched_tokens)) if each >= decodes + 16]
    mixed = tuple(StepShape(decodes, prefills, each, decodes + prefills, each, padded=True) for each in tokens)
    latent = any(isinstance(layer.attention, LatentSpec) for layer in model.layers)
    return Graphs(sizes, mixed, _ABSORBED_PAGES if latent else None)


def _sizes(most: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: padding adds less than half."""
    sizes = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return (*sorted(size for size in sizes if size < most), most)
