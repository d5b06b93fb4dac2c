"""The few step shapes that stand for all that the scheduler can send."""

from collections.abc import Iterator

from snugllm.kernels.launch import SIZE_CLASSES
from snugllm.spec.plan import Limits
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, SHORT_SPAN, StepShape


def covering_shapes(limits: Limits) -> tuple[StepShape, ...]:
    """The largest steps of each size class, smallest class first. They reach every launch and the peak."""
    budget = limits.max_num_batched_tokens
    classes = (*(bound for bound in SIZE_CLASSES if bound < budget), budget)
    return tuple(dict.fromkeys(shape for tokens in classes for shape in largest_shapes(tokens, limits)))


def largest_shapes(tokens: int, limits: Limits) -> Iterator[StepShape]:
    """Decodes alone, then with one more span that counts as short, and then as long."""
    yield StepShape.decoding(min(tokens, limits.max_num_seqs))
    decodes = min(tokens - 2, limits.max_num_seqs - 1)
    if tokens > 1:
        yield StepShape(decodes, 1, tokens, decodes + 1, tokens)
    if tokens > SHORT_SPAN:
        yield StepShape(decodes, 1, tokens, decodes, decodes, range(ceil_div(tokens, PAGE_SIZE)))


def graph_sizes(limits: Limits) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: padding adds less than half to a batch."""
    most = limits.max_num_seqs
    sizes = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return (*sorted(size for size in sizes if size < most), most)
