"""The few step shapes that stand for all that the scheduler can send."""

from collections.abc import Iterator

from snugllm.kernels.launch import SIZE_CLASSES
from snugllm.spec.placement import Offload
from snugllm.spec.plan import Limits
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, SHORT_SPAN, SHORT_STEP, StepShape


def covering_shapes(limits: Limits, offload: Offload | None = None) -> tuple[StepShape, ...]:
    """The largest steps of each size class, smallest class first. They reach every launch and the peak."""
    budget = limits.max_num_batched_tokens
    classes = sorted({*(bound for bound in SIZE_CLASSES if bound < budget), *peak_sizes(limits, offload)})
    return tuple(dict.fromkeys(shape for tokens in classes for shape in largest_shapes(tokens, limits)))


def peak_sizes(limits: Limits, offload: Offload | None) -> list[int]:
    """Tokens in the largest step, and in the largest that gives experts in host memory to the CPU."""
    budget = limits.max_num_batched_tokens
    return [budget, offload.stream_threshold - 1] if offload and 1 < offload.stream_threshold <= budget else [budget]


def largest_shapes(tokens: int, limits: Limits) -> Iterator[StepShape]:
    """Decodes alone, then with one more span that counts as short, and then as long."""
    yield StepShape.decoding(min(tokens, limits.max_num_seqs))
    decodes = min(tokens - 2, limits.max_num_seqs - 1)
    if tokens > 1:
        yield StepShape(decodes, 1, tokens, decodes + 1, tokens, scored=range(1))
    if tokens > SHORT_SPAN:
        yield _one_long_span(decodes, tokens, cached=tokens)  # as many keys as latent attention expands at once
    if tokens > SHORT_STEP:
        yield _one_long_span(decodes, tokens, cached=0)  # A library may have another kernel for this.


def _one_long_span(decodes: int, tokens: int, cached: int) -> StepShape:
    pages = range(ceil_div(tokens, PAGE_SIZE))
    return StepShape(decodes, 1, tokens, decodes, decodes, pages, ((cached, tokens - decodes),), scored=range(1))
