"""Which steps get a CUDA graph: those that the GPU would finish before the host had launched them."""

from snugllm.spec.graphs import Graphs, padded_sizes
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.model import LatentSpec, ModelSpec
from snugllm.spec.placement import Placement
from snugllm.spec.step import SHORT_STEP, StepShape

_MIXED_DECODES, _MIXED_PREFILLS = 16, 4  # at most
_ABSORBED_PAGES = 64  # A graph cannot expand latents, since their pages vary. Over more, expanding pays.


def plan_graphs(model: ModelSpec, limits: Limits, placement: Placement, gpu: Gpu | None, role: str) -> Graphs:
    if gpu is None or placement.shares_gpus or role == "prefill":
        return Graphs()
    sizes = padded_sizes(limits.max_num_seqs)
    # A decode node seldom meets a prompt, offloading waits for the CPU, and a library's launch varies with the step.
    if role == "decode" or placement.offload or model.libraries.short_steps:
        return Graphs(sizes)
    prefills = max(1, min(_MIXED_PREFILLS, limits.max_num_seqs // 4))
    decodes = min(_MIXED_DECODES, limits.max_num_seqs - prefills)
    tokens = [each for each in padded_sizes(min(SHORT_STEP, limits.max_num_batched_tokens)) if each >= decodes + 16]
    mixed = tuple(StepShape(decodes, prefills, each, decodes + prefills, each, padded=True) for each in tokens)
    latent = any(isinstance(layer.attention, LatentSpec) for layer in model.layers)
    return Graphs(sizes, mixed, _ABSORBED_PAGES if latent else None)
