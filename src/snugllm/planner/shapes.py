"""The few step shapes that stand for all that the scheduler can send."""

from snugllm.kernels.launch import SIZE_CLASSES
from snugllm.spec.plan import Limits
from snugllm.spec.step import StepShape


def covering_shapes(limits: Limits) -> tuple[StepShape, ...]:
    """The largest steps of each size class, smallest class first. They reach every launch and the peak."""
    budget = limits.max_num_batched_tokens
    shapes = []
    for tokens in (*(bound for bound in SIZE_CLASSES if bound < budget), budget):
        decodes = min(tokens, limits.max_num_seqs)
        shapes.append(StepShape(decodes, prefills=0, tokens=decodes))
        if tokens > 1:
            shapes.append(StepShape(min(tokens - 2, limits.max_num_seqs - 1), prefills=1, tokens=tokens))
    return tuple(dict.fromkeys(shapes))


def graph_sizes(limits: Limits) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: padding adds less than half to a batch."""
    most = limits.max_num_seqs
    sizes = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return (*sorted(size for size in sizes if size < most), most)
